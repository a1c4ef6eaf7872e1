"""YOLO: a backbone, a path-aggregation neck and a head, after Scaled-YOLOv4 (Wang et al., 2021)."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf
import tf_keras

from official_ext import decoders
from official_ext.backbones import ConvNorm, replay
from official_ext.backbones.darknet import CrossStage
from official_ext.decoders.factory import IMAGE
from official_ext.tasks.detection.grid import level_name, level_of

_FIRST_OBJECTNESS = 0.01
USUAL_STRIDES = decoders.DetectionDecoderConfig.strides
# Of a model with branches, the output that holds the head's own logits.
LOGITS = "logits"


def doubled(maps: tf.Tensor) -> tf.Tensor:
    """Nearest-neighbour upsampling. TensorFlow's own has no repeatable gradient on a GPU."""
    return tf.nn.depth_to_space(tf.concat([maps] * 4, axis=-1), 2)


def by_slot(maps: Sequence[tf.Tensor], values: int) -> tf.Tensor:
    """Each level's [batch, rows, columns, slots of a cell * values] as one [batch, slots, values]."""
    levels = [tf.reshape(each, [each.shape[0] or -1, each.shape[1:].num_elements() // values, values]) for each in maps]
    return tf.concat(levels, axis=1)


class Neck(tf_keras.layers.Layer):
    """Pools the coarsest level over wide windows, then merges the levels from the top down and from the bottom up."""

    def __init__(
        self,
        filters: Sequence[int],
        blocks: int,
        activation: str,
        name: str = "decoder",
        strides: Sequence[int] = USUAL_STRIDES,
    ) -> None:
        super().__init__(name=name)
        self._levels = tuple(str(level_of(stride)) for stride in strides)

        def conv(count: int, name: str, size: int = 1, stride: int = 1) -> ConvNorm:
            return ConvNorm(count, size, stride, activation=activation, name=name)

        def merge(count: int, name: str) -> CrossStage:
            return CrossStage(count, blocks, activation, residual=False, name=name)

        self.before_pooling = conv(filters[-1] // 2, "before_pooling")
        self.after_pooling = conv(filters[-1], "after_pooling")
        self.top_down = [merge(count, f"top_down{i}") for i, count in enumerate(filters[:-1])]
        self.halve = [conv(count, f"halve{i}", 3, 2) for i, count in enumerate(filters[:-1])]
        self.bottom_up = [merge(count, f"bottom_up{i}") for i, count in enumerate(filters[1:])]

    def call(self, features: dict[str, tf.Tensor], training: bool | None = None) -> list[tf.Tensor]:
        maps = [features[level] for level in self._levels]
        pooled = [self.before_pooling(maps[-1], training=training)]
        for _ in range(3):  # Windows of 5, 9 and 13.
            pooled.append(tf.nn.max_pool2d(pooled[-1], 5, 1, "SAME"))
        maps[-1] = self.after_pooling(tf.concat(pooled, axis=-1), training=training)
        for i in reversed(range(len(maps) - 1)):
            maps[i] = self.top_down[i](tf.concat([maps[i], doubled(maps[i + 1])], axis=-1), training=training)
        for i in range(len(maps) - 1):
            halved = self.halve[i](maps[i], training=training)
            maps[i + 1] = self.bottom_up[i](tf.concat([maps[i + 1], halved], axis=-1), training=training)
        return maps


@dataclasses.dataclass
class PanConfig(decoders.DetectionDecoderConfig):
    """The path-aggregation neck."""

    model_keys = ("neck_filters", "neck_blocks", "activation")


@decoders.register("pan", PanConfig)
def build_neck(config: PanConfig, inputs: decoders.DecoderInputs) -> Neck:
    return Neck(inputs.model.neck_filters, inputs.model.neck_blocks, inputs.model.activation, strides=config.strides)


class Head(tf_keras.layers.Layer):
    """Gives [batch, slots, 5 + classes] logits: four of the box, objectness, and one for each class."""

    def __init__(
        self, num_classes: int, anchors_per_level: int, name: str = "head", strides: Sequence[int] = USUAL_STRIDES
    ) -> None:
        super().__init__(name=name)
        self._anchors, self._values = anchors_per_level, 5 + num_classes
        # Starting at the base rates spares the first updates from unlearning "an object everywhere".
        prior = [0, 0, 0, 0, math.log(_FIRST_OBJECTNESS), *[-math.log(num_classes)] * num_classes]
        self.predictors = [
            tf_keras.layers.Conv2D(
                self._anchors * self._values,
                1,
                kernel_initializer=tf_keras.initializers.RandomNormal(stddev=0.01),
                bias_initializer=tf_keras.initializers.Constant(np.tile(prior, self._anchors).tolist()),
                name=level_name(stride),
            )
            for stride in strides
        ]

    def channel_names(self, classes: Sequence[str]) -> list[tuple[int, int | str]]:
        """A name for each output channel of a predictor, by which `task.init_checkpoint` matches it."""
        values: list[int | str] = [*range(5), *classes]
        return [(anchor, value) for anchor in range(self._anchors) for value in values]

    def call(self, maps: Sequence[tf.Tensor]) -> tf.Tensor:
        return by_slot([predictor(each) for predictor, each in zip(self.predictors, maps, strict=True)], self._values)


class BranchLayer(tf_keras.layers.Layer):
    """Gives [batch, slots, values] from a 3 x 3 and a 1 x 1 convolution on each level."""

    def __init__(self, values: int, slots_per_cell: int, strides: Sequence[int], filters: int, name: str) -> None:
        super().__init__(name=name)
        self._values, start = values, tf_keras.initializers.RandomNormal
        self.hidden = [ConvNorm(filters, name=f"{level_name(stride)}_hidden") for stride in strides]
        self.predictors = [
            tf_keras.layers.Conv2D(
                slots_per_cell * values, 1, kernel_initializer=start(stddev=0.01), name=level_name(stride)
            )
            for stride in strides
        ]

    def call(self, maps: Sequence[tf.Tensor], training: bool | None = None) -> tf.Tensor:
        levels = zip(self.predictors, self.hidden, maps, strict=True)
        return by_slot([last(first(each, training=training)) for last, first, each in levels], self._values)


class Yolo(tf_keras.Model):
    """Maps letterboxed images to the head's logits. `backbone` returns features by level, which the image may join.

    With `branches`, layers by the name of their field, it returns a dictionary of theirs and the head's `logits`.
    A branch with `takes_image` is given the images after the neck's maps.
    """

    def __init__(
        self,
        backbone: tf_keras.layers.Layer,
        decoder: tf_keras.layers.Layer,
        head: tf_keras.layers.Layer,
        takes_image: bool = False,
        branches: Mapping[str, tf_keras.layers.Layer] | None = None,
    ) -> None:
        super().__init__(name="yolo")
        self.backbone, self.decoder, self.head = backbone, decoder, head
        self._takes_image = takes_image
        self.branches = dict(branches) if branches else None

    def call(self, images: tf.Tensor, training: bool | None = None) -> tf.Tensor | dict[str, tf.Tensor]:
        features = self.backbone(images, training=training)
        if self._takes_image:
            features = {**features, IMAGE: images}
        maps = self.decoder(features, training=training)
        replay.keep(replay.NECK, maps)
        if not self.branches:
            return self.head(maps)
        outputs = {LOGITS: self.head(maps)}
        for name, own in self.branches.items():
            outputs[name] = own(maps, *[images] * getattr(own, "takes_image", False), training=training)
        return outputs
