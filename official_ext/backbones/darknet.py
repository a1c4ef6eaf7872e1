"""CSP-Darknet (Wang et al., 2020), from a size that suits a CPU to the full 53-layer network."""

import dataclasses
from typing import Any

import tensorflow as tf
import tf_keras

from official_ext.backbones.base import Backbone, BackboneOptions, Features, FeatureShape
from official_ext.backbones.config import BackboneConfig
from official_ext.backbones.factory import register
from official_ext.backbones.layers import ConvNorm
from official_ext.config import setting

STANDARD_WIDTH = 64


@dataclasses.dataclass(frozen=True)
class Size:
    """Filters and residual blocks at levels 1 to 5. `stem` is the filters of a first layer at full resolution."""

    filters: tuple[int, ...]
    blocks: tuple[int, ...]
    stem: int = 0


SIZES = {
    "darknet_tiny": Size((16, 32, 64, 128, 192), (0, 0, 1, 1, 1)),
    "darknet_small": Size((32, 64, 128, 256, 512), (0, 1, 2, 3, 1)),
    "darknet_medium": Size((48, 96, 192, 384, 768), (0, 2, 4, 6, 2)),
    "darknet53": Size((64, 128, 256, 512, 1024), (1, 2, 8, 8, 4), stem=32),
}


@dataclasses.dataclass
class DarknetConfig(BackboneConfig):
    """A CSP-Darknet. Its `type` gives the size."""

    model_keys = ("activation",)

    width: int = setting(STANDARD_WIDTH, "Scales every layer's filters; 64 is standard.", minimum=1)


class Chain(tf_keras.layers.Layer):
    """Layers in a row. With `residual`, the input is added to their output."""

    def __init__(self, links: list[tf_keras.layers.Layer], residual: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.links, self._residual = links, residual

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        maps = inputs
        for link in self.links:
            maps = link(maps, training=training)
        return inputs + maps if self._residual else maps


class CrossStage(tf_keras.layers.Layer):
    """A cross-stage partial block: half of the channels go through `blocks` bottlenecks, and half go round them."""

    def __init__(self, filters: int, blocks: int, activation: str, residual: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        half = max(1, filters // 2)

        def conv(count: int, size: int, name: str) -> ConvNorm:
            return ConvNorm(count, size, activation=activation, name=name)

        self.entry = conv(2 * half, 1, "entry")
        path = [Chain([conv(half, 1, "mix"), conv(half, 3, "look")], residual, name=f"block{i}") for i in range(blocks)]
        self.path = Chain(path, name="path")
        self.exit = conv(filters, 1, "exit")

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        through, around = tf.split(self.entry(inputs, training=training), 2, axis=-1)
        return self.exit(tf.concat([self.path(through, training=training), around], axis=-1), training=training)


class Darknet(Backbone):
    """Maps standardised images to the features after each stage, by level: "1" to `last_level`.

    Args:
        size: A key of SIZES.
        width: Scales every layer's filters; STANDARD_WIDTH leaves them as they are.
    """

    def __init__(
        self,
        size: str = "darknet53",
        width: int = STANDARD_WIDTH,
        activation: str = "mish",
        name: str = "backbone",
        last_level: int = 5,
    ) -> None:
        super().__init__(name=name)
        plan = SIZES[size]

        def scaled(filters: int) -> int:
            return max(2, filters * width // STANDARD_WIDTH)

        self.stem = ConvNorm(scaled(plan.stem), activation=activation, name="stem") if plan.stem else None
        self.stages = []
        stages = list(zip(map(scaled, plan.filters), plan.blocks, strict=True))[:last_level]
        self.output_shapes = {str(level): FeatureShape(stage[0], 2**level) for level, stage in enumerate(stages, 1)}
        for level, (filters, blocks) in enumerate(stages, start=1):
            links = [ConvNorm(filters, 3, 2, activation=activation, name="down")]
            if blocks:
                links.append(CrossStage(filters, blocks, activation, name="cross"))
            self.stages.append(Chain(links, name=f"level{level}"))

    def features(self, images: tf.Tensor, training: bool | None = None) -> Features:
        maps = self.stem(images, training=training) if self.stem else images
        features = {}
        for level, stage in enumerate(self.stages, start=1):
            maps = features[str(level)] = stage(maps, training=training)
        return features


def build_darknet(config: DarknetConfig, options: BackboneOptions) -> Darknet:
    return Darknet(config.type, config.width, options.activation, last_level=options.last_level)


for _size in SIZES:
    register(_size, DarknetConfig)(build_darknet)
