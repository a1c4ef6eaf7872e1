"""Losses, chosen by name. This is the API for a loss of your own."""

from official_ext.losses import classification, pixels  # noqa: F401  (registers them)
from official_ext.losses.base import (
    AnchorFreeLossConfig,
    AnchorLossConfig,
    ClassificationLossConfig,
    DetectionLossConfig,
    Loss,
    LossInputs,
    PixelLossConfig,
    register,
)
from official_ext.losses.boxes import iou_and_ciou

__all__ = [
    "AnchorFreeLossConfig",
    "AnchorLossConfig",
    "ClassificationLossConfig",
    "DetectionLossConfig",
    "Loss",
    "LossInputs",
    "PixelLossConfig",
    "iou_and_ciou",
    "register",
]
