"""A light neck that takes what things are from the backbone, and where their edges lie from the image."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import tensorflow as tf
import tf_keras

from official_ext import decoders, replica
from official_ext.backbones import BackboneOptions, ConvNorm, resize
from official_ext.config import setting
from official_ext.decoders.factory import IMAGE
from official_ext.tasks.detection.grid import level_of
from official_ext.tasks.detection.model import doubled

_BLOCK = 4


@dataclasses.dataclass
class DetailConfig(decoders.DetectionDecoderConfig):
    """The backbone's levels at their own strides, merged and refined with the image."""

    takes_image = True

    filters: int = setting(96, "Filters at strides 16 and 32.", minimum=1)
    fine_filters: int = setting(48, "Filters at stride 8.", minimum=2)
    feature_dropout: float = setting(
        0.1, "The share of the narrowed features' channels to drop in training.", minimum=0, maximum=0.95
    )

    def backbone_options(self, options: BackboneOptions) -> BackboneOptions:
        """It is cheaper to resample the levels once they are narrowed."""
        return dataclasses.replace(options, levels=())


class Intake(tf_keras.layers.Layer):
    """Narrows some of the backbone's levels to one map of `size`."""

    def __init__(self, levels: Sequence[str], size: Sequence[int], filters: int, dropout: float, name: str) -> None:
        super().__init__(name=name)
        self._levels, self._size, self._dropout = tuple(levels), tuple(size), dropout
        self.narrow = ConvNorm(filters, 1, name="narrow")

    def call(self, features: Mapping[str, tf.Tensor], training: bool | None = None) -> tf.Tensor:
        own_size = features[self._levels[0]].shape[1:3]
        joined = tf.concat([resize(features[level], own_size) for level in self._levels], axis=-1)
        maps = self.narrow(joined, training=training)
        if training and self._dropout:
            kept = replica.uniform(tf.stack([tf.shape(maps)[0], 1, 1, maps.shape[-1]])) >= self._dropout
            maps *= tf.cast(kept, maps.dtype) / (1 - self._dropout)
        return resize(maps, self._size)


class Residuals(tf_keras.layers.Layer):
    """Convolutions that each add to their input."""

    def __init__(self, filters: int, count: int, name: str) -> None:
        super().__init__(name=name)
        self.convs = [ConvNorm(filters, name=f"conv{index}") for index in range(count)]

    def call(self, maps: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        for conv in self.convs:
            maps += conv(maps, training=training)
        return maps


class Edges(tf_keras.layers.Layer):
    """From the image to a map at stride 8, for a backbone that has none so fine."""

    def __init__(self, filters: int, name: str) -> None:
        super().__init__(name=name)
        self.blocks = ConvNorm(2 * filters // 3, 1, name="blocks")
        self.halve = ConvNorm(filters, stride=2, name="halve")
        self.mix = Residuals(filters, 1, "mix")

    def call(self, features: Mapping[str, tf.Tensor], training: bool | None = None) -> tf.Tensor:
        blocks = self.blocks(tf.nn.space_to_depth(features[IMAGE], _BLOCK), training=training)
        return self.mix(self.halve(blocks, training=training), training=training)


@decoders.register("detail", DetailConfig)
class Detail(tf_keras.layers.Layer):
    """Goes from stride 8 down to 32 and back, as a U-Net does. Each of the backbone's levels joins at the nearest."""

    def __init__(self, settings: DetailConfig, inputs: decoders.DecoderInputs) -> None:
        super().__init__(name="decoder")
        filters, fine = settings.filters, settings.fine_filters
        finest, coarsest = level_of(settings.strides[0]), level_of(settings.strides[-1])
        own = {name: math.log2(each.stride or 1) for name, each in inputs.shapes.items() if name != IMAGE}
        used = {name: round(level) for name, level in own.items() if round(level) >= finest} or own

        def intake(level: int, count: int) -> Intake | None:
            names = [name for name in used if min(max(used[name], finest), coarsest) == level]
            size = [side // 2**level for side in inputs.shapes[IMAGE].size]
            return Intake(names, size, count, settings.feature_dropout, f"intake{level}") if names else None

        self.fine_intake = intake(3, fine) or Edges(fine, "edges")
        self.middle_intake, self.coarse_intake = intake(4, filters), intake(5, filters)
        self.to_middle = ConvNorm(filters, 1, activation=None, name="to_middle")
        self.middle_down = Residuals(filters, 1, "middle_down")
        self.to_coarse = ConvNorm(filters, stride=2, name="to_coarse")
        self.coarse = Residuals(filters, 3, "coarse")
        self.middle_up = Residuals(filters, 1, "middle_up")
        self.split = ConvNorm(4 * fine, 1, activation=None, name="split")
        self.fine_up = Residuals(fine, 2, "fine_up")

    def call(self, features: Mapping[str, tf.Tensor], training: bool | None = None) -> list[tf.Tensor]:
        def joined(maps: tf.Tensor, intake: Intake | None) -> tf.Tensor:
            return maps if intake is None else maps + intake(features, training=training)

        fine = self.fine_intake(features, training=training)
        middle = joined(self.to_middle(tf.nn.space_to_depth(fine, 2), training=training), self.middle_intake)
        middle = self.middle_down(middle, training=training)
        coarse = self.coarse(joined(self.to_coarse(middle, training=training), self.coarse_intake), training=training)
        middle = self.middle_up(middle + doubled(coarse), training=training)
        # A cell knows where in it an edge runs, so each of its quarters gets values of its own.
        context = tf.nn.depth_to_space(self.split(middle, training=training), 2)
        return [self.fine_up(fine + context, training=training), middle, coarse]
