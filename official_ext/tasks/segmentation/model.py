"""A backbone, a registered decoder and a classifier for each pixel; and `detail`, the light default decoder."""

import dataclasses
from collections.abc import Mapping

import tensorflow as tf
import tf_keras

from official_ext import decoders, replica
from official_ext.backbones import ConvNorm, FeatureShape, resize
from official_ext.config import setting
from official_ext.decoders.factory import IMAGE


class Segmenter(tf_keras.Model):
    """Returns `logits` at the resolution of the decoder, which is given the image beside the backbone's features."""

    def __init__(
        self, backbone: tf_keras.layers.Layer, decoder: tf_keras.layers.Layer, num_classes: int, dropout: float = 0.0
    ) -> None:
        super().__init__(name="segmenter")
        self.backbone, self.decoder = backbone, decoder
        self.dropout = replica.Dropout(dropout, name="dropout")
        self.head = tf_keras.layers.Conv2D(num_classes, 1, name="head")

    def call(self, images: tf.Tensor, training: bool | None = None) -> dict[str, tf.Tensor]:
        maps = self.decoder({**self.backbone(images, training=training), IMAGE: images}, training=training)
        return {"logits": self.head(self.dropout(maps, training=training))}


_STRIDE = 4


@dataclasses.dataclass
class DetailConfig(decoders.SegmentationDecoderConfig):
    """The backbone's levels, merged and refined with the image at stride 4."""

    filters: int = setting(96, "Filters at the backbone's strides.", minimum=1)
    fine_filters: int = setting(32, "Filters at stride 4.", minimum=1)
    feature_dropout: float = setting(
        0.2, "The share of the merged levels' channels to drop in training.", minimum=0, maximum=0.95
    )


class Stage(tf_keras.layers.Layer):
    """Merges the levels of one size with what the coarser stage gave."""

    def __init__(self, levels: list[str], filters: int, dropout: float, name: str) -> None:
        super().__init__(name=name)
        self._levels, self._dropout = tuple(levels), dropout
        self.narrow = ConvNorm(filters, 1, name="narrow")
        self.mix = ConvNorm(filters, name="mix")

    def call(self, features: Mapping[str, tf.Tensor], coarser: tf.Tensor | None, training: bool | None) -> tf.Tensor:
        maps = self.narrow(tf.concat([features[level] for level in self._levels], axis=-1), training=training)
        if training and self._dropout:
            # Whole channels: neighbouring cells are too alike for single values to matter.
            kept = replica.uniform(tf.stack([tf.shape(maps)[0], 1, 1, maps.shape[-1]])) >= self._dropout
            maps *= tf.cast(kept, maps.dtype) / (1 - self._dropout)
        if coarser is not None:
            maps += resize(coarser, maps.shape[1:3])
        return maps + self.mix(maps, training=training)


@decoders.register("detail", DetailConfig)
class Detail(tf_keras.layers.Layer):
    """Returns one map at stride 4."""

    def __init__(self, settings: DetailConfig, inputs: decoders.DecoderInputs) -> None:
        super().__init__(name="decoder")
        shapes: dict[str, FeatureShape] = {name: each for name, each in inputs.shapes.items() if name != IMAGE}
        coarse = {name: each for name, each in shapes.items() if (each.stride or 0) > _STRIDE} or shapes
        self._size = tuple(-(-side // _STRIDE) for side in inputs.shapes[IMAGE].size)
        self._fine_levels = tuple(name for name in shapes if name not in coarse and shapes[name].stride == _STRIDE)
        groups = [
            [name for name in coarse if coarse[name].size == size]
            for size in sorted({each.size for each in coarse.values()})
        ]
        filters, fine = settings.filters, settings.fine_filters
        self.stages = [Stage(group, filters, settings.feature_dropout, f"stage{group[0]}") for group in groups]
        self.split = ConvNorm(4 * fine, 1, activation=None, name="split")
        self.pixels = ConvNorm(fine, 1, name="pixels")
        self.edges = ConvNorm(fine, activation=None, name="edges")
        self.fuse = ConvNorm(fine, name="fuse")

    def call(self, features: Mapping[str, tf.Tensor], training: bool | None = None) -> tf.Tensor:
        context = None
        for stage in self.stages:
            context = stage(features, coarser=context, training=training)
        # A cell knows where in it an edge runs, so each of its quarters gets values of its own.
        context = resize(tf.nn.depth_to_space(self.split(context, training=training), 2), self._size)
        blocks = tf.nn.space_to_depth(resize(features[IMAGE], [_STRIDE * side for side in self._size]), _STRIDE)
        fine = tf.concat([blocks, *(resize(features[level], self._size) for level in self._fine_levels)], axis=-1)
        edges = self.edges(self.pixels(fine, training=training), training=training)
        return self.fuse(tf.nn.relu(context + edges), training=training)
