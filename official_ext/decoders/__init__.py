"""What joins a backbone to a head, chosen by name. This is the API for a decoder of your own."""

from official_ext.decoders.config import (
    ClassificationDecoderConfig,
    DetectionDecoderConfig,
    SegmentationDecoderConfig,
    register,
)
from official_ext.decoders.factory import DecoderInputs

__all__ = [
    "ClassificationDecoderConfig",
    "DecoderInputs",
    "DetectionDecoderConfig",
    "SegmentationDecoderConfig",
    "register",
]
