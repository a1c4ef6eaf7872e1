"""ResNet (He et al., 2016), laid out as timm's so that its weights load."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf
import tf_keras

from official_ext.backbones import layers
from official_ext.backbones.base import Backbone, BackboneOptions, Features, FeatureShape
from official_ext.backbones.config import BackboneConfig, frozen_level_setting
from official_ext.backbones.factory import register
from official_ext.backbones.pretrained import Names, Weights
from official_ext.config import setting

_BLOCKS = {10: (1, 1, 1, 1), 18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3)}
_FIRST_WITH_BOTTLENECKS = 50
_EXPANSION = 4


def _weights(depth: int, name: str | None) -> Weights | None:
    return Weights.named(name, imagenet=Weights(f"timm/resnet{depth}.a1_in1k", "Apache-2.0"))


@dataclasses.dataclass
class ResNetConfig(BackboneConfig):
    """A ResNet, among the registered backbones."""

    model_keys = ("dilated",)

    type: str = "resnet"
    model_id: int = setting(18, "The depth.", choices=(10, 18, 34, 50, 101))
    width: int = setting(64, "Filters of the first stage. Pretrained weights need 64.", minimum=1)
    pretrained: str | None = setting(
        "imagenet",
        "`imagenet`, a timm ResNet's name on Hugging Face, a local safetensors file, or null to train from scratch.",
    )
    frozen_level: int = frozen_level_setting()

    def weights(self) -> Weights | None:
        return _weights(self.model_id, self.pretrained)


class Block(tf_keras.layers.Layer):
    """A residual block. `dilations` are those of its first and of any later 3 x 3 convolution."""

    def __init__(
        self,
        width: int,
        bottleneck: bool,
        stride: int,
        dilations: tuple[int, int],
        projects: bool,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        filters = width * _EXPANSION if bottleneck else width
        # A block that starts as the identity trains faster from scratch.
        last: dict[str, Any] = {"activation": None, "gamma_initializer": "zeros"}
        if bottleneck:
            self.path = [
                layers.ConvNorm(width, 1, name="first"),
                layers.ConvNorm(width, 3, stride, dilations[0], name="second"),
                layers.ConvNorm(filters, 1, name="third", **last),
            ]
        else:
            self.path = [
                layers.ConvNorm(width, 3, stride, dilations[0], name="first"),
                layers.ConvNorm(filters, 3, 1, dilations[1], name="second", **last),
            ]
        self.shortcut = layers.ConvNorm(filters, 1, stride, activation=None, name="shortcut") if projects else None

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        maps = inputs
        for layer in self.path:
            maps = layer(maps, training=training)
        return tf.nn.relu(maps + (self.shortcut(inputs, training=training) if self.shortcut else inputs))


class ResNet(Backbone):
    """Maps standardised images to the features after each stage, by level: "2" to `last_level`.

    Args:
        dilated_levels: Stages that use dilation in place of their stride, and so keep the resolution.
        halve_before: A stage whose input is first resized to half, as in ICNet.
        weights: What `load_pretrained` loads; see ResNetConfig.
    """

    def __init__(
        self,
        depth: int = 18,
        width: int = 64,
        dilated_levels: Sequence[int] = (),
        halve_before: int | None = None,
        weights: str | None = None,
        last_level: int = 5,
        name: str = "backbone",
    ) -> None:
        super().__init__(name=name)
        self._halve_before, self.pretrained = halve_before, _weights(depth, weights)
        bottleneck = depth >= _FIRST_WITH_BOTTLENECKS
        self.stem = layers.ConvNorm(width, 7, 2, name="stem")
        self.stages = []
        dilation, total_stride, shapes = 1, 4, {}
        for level, count in enumerate(_BLOCKS[depth][: last_level - 1], start=2):
            stride = 1 if level == 2 or level in dilated_levels else 2
            entry, dilation = dilation, dilation * 2 if level in dilated_levels else dilation
            filters, name = width << (level - 2), f"level{level}_block"
            first = Block(filters, bottleneck, stride, (entry, dilation), level > 2 or bottleneck, name=f"{name}0")
            rest = [
                Block(filters, bottleneck, 1, (dilation, dilation), False, name=f"{name}{i}") for i in range(1, count)
            ]
            self.stages.append([first, *rest])
            total_stride *= stride * (2 if level == halve_before else 1)
            shapes[str(level)] = FeatureShape(filters * _EXPANSION if bottleneck else filters, total_stride)
        self.output_shapes = shapes

    @classmethod
    def from_settings(cls, config: ResNetConfig, **options: Any) -> "ResNet":
        network = cls(config.model_id, config.width, weights=config.pretrained, **options)
        if config.frozen_level and config.weights():
            network.stem.trainable = False
            for block in itertools.chain.from_iterable(network.stages[: config.frozen_level - 1]):
                block.trainable = False
        return network

    def features(self, images: tf.Tensor, training: bool | None = None) -> Features:
        # After a ReLU, padding with zeros does not change a maximum.
        maps = tf.nn.max_pool2d(layers.pad(self.stem(images, training=training), 1), 3, 2, "VALID")
        features = {}
        for level, blocks in enumerate(self.stages, start=2):
            if level == self._halve_before:
                maps = layers.resize(maps, [(side + 1) // 2 for side in maps.shape[1:3]])
            for block in blocks:
                maps = block(maps, training=training)
            features[str(level)] = maps
        return features

    def _timm_names(self) -> Iterator[tuple[layers.ConvNorm, str, str]]:
        yield self.stem, "conv1", "bn1"
        for stage, blocks in enumerate(self.stages, start=1):
            for index, block in enumerate(blocks):
                prefix = f"layer{stage}.{index}"
                for number, layer in enumerate(block.path, start=1):
                    yield layer, f"{prefix}.conv{number}", f"{prefix}.bn{number}"
                if block.shortcut:
                    yield block.shortcut, f"{prefix}.downsample.0", f"{prefix}.downsample.1"

    def weight_names(self) -> Names:
        names = {}
        for layer, conv, norm in self._timm_names():
            names.update({conv: layer.conv, norm: layer.norm})
        return names


@register("resnet", ResNetConfig)
def build_resnet(config: ResNetConfig, options: BackboneOptions) -> ResNet:
    return ResNet.from_settings(
        config,
        dilated_levels=options.dilated_levels,
        halve_before=options.halve_before,
        last_level=max(options.last_level, 2),
    )
