"""What joins a backbone to a head, chosen by name. This is the API for a decoder of your own."""

from official_ext.decoders.factory import (
    ClassificationDecoderConfig,
    DecoderInputs,
    DetectionDecoderConfig,
    SegmentationDecoderConfig,
    register,
)

__all__ = [
    "ClassificationDecoderConfig",
    "DecoderInputs",
    "DetectionDecoderConfig",
    "SegmentationDecoderConfig",
    "register",
]
