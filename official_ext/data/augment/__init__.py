"""Augmentation that moves labels with the pixels. It needs no TensorFlow."""

from typing import TYPE_CHECKING

from official_ext.common import lazy
from official_ext.data.augment.operations import augment, flip_and_turn, random_crop, size_limit
from official_ext.data.augment.operations import stretch as stretch

if TYPE_CHECKING:
    from official_ext.config.schema import AugmentationConfig, FlipsConfig

__all__ = ["AugmentationConfig", "FlipsConfig", "augment", "flip_and_turn", "random_crop", "size_limit"]

# The config classes import TensorFlow.
__getattr__ = lazy.attributes(__name__, dict.fromkeys(["AugmentationConfig", "FlipsConfig"], "config.schema"))
