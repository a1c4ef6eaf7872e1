"""MobileNetV3 (Howard et al., 2019) and EfficientNet (Tan and Le, 2019), laid out so that timm's weights load."""

import dataclasses
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import tensorflow as tf
import tf_keras

from official_ext import replica
from official_ext.backbones import layers
from official_ext.backbones.base import Backbone, BackboneOptions, Features, FeatureShape
from official_ext.backbones.config import BackboneConfig, frozen_level_setting
from official_ext.backbones.factory import register
from official_ext.backbones.pretrained import Names, Tensors, Weights
from official_ext.config import setting


class Stage(NamedTuple):
    """One of timm's stages. The first block of a level has a stride of 2.

    Attributes:
        blocks: The channels of each when expanded, and in its gate, where 0 is no gate.
    """

    level: int
    activation: str
    kernel: int
    filters: int
    blocks: Sequence[tuple[int, int]]


class Architecture(NamedTuple):
    imagenet: Weights
    stem_filters: int
    stem_activation: str
    gate_activations: tuple[str, str]
    stages: Sequence[Stage]


MOBILENET_V3 = Architecture(
    Weights("timm/mobilenetv3_large_100.ra_in1k", "Apache-2.0", "96f46a1c52932f27492dff66c72378eb99b443a7"),
    16,
    "hard_swish",
    ("relu", "relu6_sigmoid"),
    (
        Stage(1, "relu", 3, 16, [(16, 0)]),
        Stage(2, "relu", 3, 24, [(64, 0), (72, 0)]),
        Stage(3, "relu", 5, 40, [(72, 24), (120, 32), (120, 32)]),
        Stage(4, "hard_swish", 3, 80, [(240, 0), (200, 0), (184, 0), (184, 0)]),
        Stage(4, "hard_swish", 3, 112, [(480, 120), (672, 168)]),
        Stage(5, "hard_swish", 5, 160, [(672, 168), (960, 240), (960, 240)]),
    ),
)
EFFICIENTNET_B0 = Architecture(
    Weights("timm/efficientnet_b0.ra_in1k", "Apache-2.0", "1b5383e5f79cc0f7fc067e372f8f26a5fa73f26a"),
    32,
    "swish",
    ("swish", "sigmoid"),
    (
        Stage(1, "swish", 3, 16, [(32, 8)]),
        Stage(2, "swish", 3, 24, [(96, 4), (144, 6)]),
        Stage(3, "swish", 5, 40, [(144, 6), (240, 10)]),
        Stage(4, "swish", 3, 80, [(240, 10), (480, 20), (480, 20)]),
        Stage(4, "swish", 5, 112, [(480, 20), (672, 28), (672, 28)]),
        Stage(5, "swish", 5, 192, [(672, 28), (1152, 48), (1152, 48), (1152, 48)]),
        Stage(5, "swish", 3, 320, [(1152, 48)]),
    ),
)


@dataclasses.dataclass
class _Config(BackboneConfig):
    architecture: ClassVar[Architecture]

    pretrained: str | None = setting(
        "imagenet",
        "`imagenet`, the Hugging Face name of timm's same network, a local safetensors file, or null to train from"
        " scratch.",
    )
    frozen_level: int = frozen_level_setting()

    def weights(self) -> Weights | None:
        return Weights.named(self.pretrained, imagenet=self.architecture.imagenet)


@dataclasses.dataclass
class MobileNetV3Config(_Config):
    """MobileNetV3-Large, with pretrained weights."""

    architecture = MOBILENET_V3


@dataclasses.dataclass
class EfficientNetB0Config(_Config):
    """EfficientNet-B0, with pretrained weights."""

    architecture = EFFICIENTNET_B0


class SqueezeExcitation(tf_keras.layers.Layer):
    """Gates each channel by what the whole image shows (Hu et al., 2018)."""

    def __init__(self, squeezed: int, channels: int, activations: tuple[str, str]) -> None:
        super().__init__(name="gate")
        inner, last = map(layers.activation_named, activations)
        self.squeeze = tf_keras.layers.Conv2D(squeezed, 1, activation=inner, name="squeeze")
        self.excite = tf_keras.layers.Conv2D(channels, 1, activation=last, name="excite")

    def call(self, maps: tf.Tensor) -> tf.Tensor:
        return maps * self.excite(self.squeeze(tf.reduce_mean(maps, [1, 2], keepdims=True)))


class Block(tf_keras.layers.Layer):
    """An inverted residual block: it expands the channels, filters each alone, and projects them back."""

    def __init__(self, stage: Stage, index: int, stride: int, gate_activations: tuple[str, str], name: str) -> None:
        super().__init__(name=name)
        (level, activation, kernel, filters, _), (expanded, squeezed) = stage, stage.blocks[index]
        self.level, self._activation = level, layers.activation_named(activation)
        self._is_strided, self._margin = stride > 1, kernel // 2
        self.expand = layers.ConvNorm(expanded, 1, activation=activation, name="expand") if level > 1 else None
        self.depthwise = tf_keras.layers.DepthwiseConv2D(
            kernel, stride, "valid" if stride > 1 else "same", use_bias=False, name="depthwise"
        )
        self.norm = replica.BatchNorm(name="norm")
        self.gate = SqueezeExcitation(squeezed, expanded, gate_activations) if squeezed else None
        self.project = layers.ConvNorm(filters, 1, activation=None, name="project")

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        maps = self.expand(inputs, training=training) if self.expand else inputs
        maps = layers.pad(maps, self._margin) if self._is_strided else maps
        maps = self._activation(self.norm(self.depthwise(maps), training=training))
        maps = self.project(self.gate(maps) if self.gate else maps, training=training)
        return maps + inputs if not self._is_strided and maps.shape[-1] == inputs.shape[-1] else maps

    def timm_names(self) -> Names:
        convs, norms = {"conv_dw": self.depthwise, "conv_pw": self.project.conv}, [self.norm, self.project.norm]
        if self.expand:
            convs |= {"conv_pw": self.expand.conv, "conv_pwl": self.project.conv}
            norms.insert(0, self.expand.norm)
        gate = {"se.conv_reduce": self.gate.squeeze, "se.conv_expand": self.gate.excite} if self.gate else {}
        return convs | gate | {f"bn{number}": norm for number, norm in enumerate(norms, start=1)}


@register("mobilenet_v3", MobileNetV3Config)
@register("efficientnet_b0", EfficientNetB0Config)
class InvertedResidualNetwork(Backbone):
    """Levels "2" to "5" are the last block's output at each stride. The classifier's wide last layers are left out."""

    def __init__(self, settings: _Config, options: BackboneOptions) -> None:
        super().__init__()
        own, frozen_level = settings.architecture, settings.frozen_level if settings.weights() else 0
        self.stem = layers.ConvNorm(own.stem_filters, 3, 2, activation=own.stem_activation, name="stem")
        self.stem.trainable = not frozen_level
        self.stages: list[list[Block]] = []
        reached, shapes = 1, {}
        for number, stage in enumerate(each for each in own.stages if each.level <= max(options.last_level, 2)):
            self.stages.append([])
            for index in range(len(stage.blocks)):
                stride, reached = 2 if stage.level > reached else 1, stage.level
                block = Block(stage, index, stride, own.gate_activations, f"stage{number}_block{index}")
                block.trainable = stage.level > frozen_level
                self.stages[-1].append(block)
            shapes[stage.level] = FeatureShape(stage.filters, 2**stage.level)
        self.output_shapes = {str(level): shape for level, shape in shapes.items() if level > 1}

    def _blocks(self) -> dict[str, Block]:
        """In order, by timm's names."""
        stages = enumerate(self.stages)
        return {f"blocks.{stage}.{index}": block for stage, blocks in stages for index, block in enumerate(blocks)}

    def features(self, images: tf.Tensor, training: bool | None = None) -> Features:
        maps, found = self.stem(images, training=training), {}
        for block in self._blocks().values():
            maps = found[block.level] = block(maps, training=training)
        return {str(level): maps for level, maps in found.items() if level > 1}

    def weight_names(self) -> Names:
        names = {"conv_stem": self.stem.conv, "bn1": self.stem.norm}
        for prefix, block in self._blocks().items():
            names.update({f"{prefix}.{name}": part for name, part in block.timm_names().items()})
        return names

    def convert_tensors(self, tensors: Tensors) -> Tensors:
        """Leaves out the stages that were not made."""
        made = tuple(f"blocks.{number}." for number in range(len(self.stages)))
        return {key: value for key, value in tensors.items() if key.startswith(made) or not key.startswith("blocks.")}
