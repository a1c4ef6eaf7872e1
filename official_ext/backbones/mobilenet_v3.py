"""MobileNetV3-Large (Howard et al., 2019), laid out as timm's so that its weights load."""

import dataclasses
from typing import NamedTuple

import tensorflow as tf
import tf_keras

from official_ext import replica
from official_ext.backbones import layers
from official_ext.backbones.base import Backbone, BackboneOptions, Features, FeatureShape
from official_ext.backbones.config import BackboneConfig
from official_ext.backbones.factory import register
from official_ext.backbones.pretrained import Names, Tensors, Weights
from official_ext.config import setting

_IMAGENET = Weights("timm/mobilenetv3_large_100.ra_in1k", "Apache-2.0", "96f46a1c52932f27492dff66c72378eb99b443a7")
_STEM_FILTERS = 16
_FIRST_LEVEL_WITH_HARD_SWISH = 4


class _Layout(NamedTuple):
    """A block: its kernel's side, and its channels when expanded, in the gate (0 is none) and at the end."""

    kernel: int
    expanded: int
    squeezed: int
    filters: int


# Each of timm's stages, with its level. A level's first block has a stride of 2.
_STAGES = (
    (1, [(3, 16, 0, 16)]),
    (2, [(3, 64, 0, 24), (3, 72, 0, 24)]),
    (3, [(5, 72, 24, 40), (5, 120, 32, 40), (5, 120, 32, 40)]),
    (4, [(3, 240, 0, 80), (3, 200, 0, 80), (3, 184, 0, 80), (3, 184, 0, 80)]),
    (4, [(3, 480, 120, 112), (3, 672, 168, 112)]),
    (5, [(5, 672, 168, 160), (5, 960, 240, 160), (5, 960, 240, 160)]),
)


@dataclasses.dataclass
class MobileNetV3Config(BackboneConfig):
    """MobileNetV3-Large, with pretrained weights."""

    type: str = "mobilenet_v3"
    pretrained: str | None = setting(
        "imagenet",
        "`imagenet`, the name of a timm `mobilenetv3_large_100` on Hugging Face, a local safetensors file, or null to"
        " train from scratch.",
    )
    frozen_level: int = setting(
        0, "Pretrained layers up to this level stay as they are, which saves time: 1 is the stem.", minimum=0, maximum=4
    )

    def weights(self) -> Weights | None:
        return Weights.named(self.pretrained, imagenet=_IMAGENET)


class SqueezeExcitation(tf_keras.layers.Layer):
    """Gates each channel by what the whole image shows (Hu et al., 2018)."""

    def __init__(self, squeezed: int, channels: int) -> None:
        super().__init__(name="gate")
        self.squeeze = tf_keras.layers.Conv2D(squeezed, 1, activation="relu", name="squeeze")
        self.excite = tf_keras.layers.Conv2D(channels, 1, name="excite")

    def call(self, maps: tf.Tensor) -> tf.Tensor:
        return maps * layers.hard_sigmoid(self.excite(self.squeeze(tf.reduce_mean(maps, [1, 2], keepdims=True))))


class Block(tf_keras.layers.Layer):
    """An inverted residual block: it expands the channels, filters each alone, and projects them back."""

    def __init__(self, channels: int, layout: _Layout, stride: int, level: int, name: str) -> None:
        super().__init__(name=name)
        kernel, expanded, squeezed, filters = layout
        activation = "hard_swish" if level >= _FIRST_LEVEL_WITH_HARD_SWISH else "relu"
        self.level, self._activation = level, layers.activation_named(activation)
        self._margin, self._is_residual = kernel // 2 * (stride > 1), stride == 1 and channels == filters
        self.expand = layers.ConvNorm(expanded, 1, activation=activation, name="expand") if level > 1 else None
        self.depthwise = tf_keras.layers.DepthwiseConv2D(
            kernel, stride, "valid" if stride > 1 else "same", use_bias=False, name="depthwise"
        )
        self.norm = replica.BatchNorm(name="norm")
        self.gate = SqueezeExcitation(squeezed, expanded) if squeezed else None
        self.project = layers.ConvNorm(filters, 1, activation=None, name="project")

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        maps = self.expand(inputs, training=training) if self.expand else inputs
        maps = self._activation(self.norm(self.depthwise(layers.pad(maps, self._margin)), training=training))
        maps = self.project(self.gate(maps) if self.gate else maps, training=training)
        return maps + inputs if self._is_residual else maps

    def timm_names(self) -> Names:
        convs, norms = {"conv_dw": self.depthwise, "conv_pw": self.project.conv}, [self.norm, self.project.norm]
        if self.expand:
            convs |= {"conv_pw": self.expand.conv, "conv_pwl": self.project.conv}
            norms.insert(0, self.expand.norm)
        gate = {"se.conv_reduce": self.gate.squeeze, "se.conv_expand": self.gate.excite} if self.gate else {}
        return convs | gate | {f"bn{number}": norm for number, norm in enumerate(norms, start=1)}


@register("mobilenet_v3", MobileNetV3Config)
class MobileNetV3(Backbone):
    """Levels "2" to "5" are the last block's output at each stride. The classifier's wide last layers are left out."""

    def __init__(self, settings: MobileNetV3Config, options: BackboneOptions) -> None:
        super().__init__()
        frozen_level = settings.frozen_level if settings.weights() else 0
        self.stem = layers.ConvNorm(_STEM_FILTERS, 3, 2, activation="hard_swish", name="stem")
        self.stem.trainable = not frozen_level
        self.stages: list[list[Block]] = []
        channels, reached, shapes = _STEM_FILTERS, 1, {}
        for stage, (level, layouts) in enumerate(each for each in _STAGES if each[0] <= max(options.last_level, 2)):
            self.stages.append([])
            for index, layout in enumerate(map(_Layout._make, layouts)):
                block = Block(channels, layout, 2 if level > reached else 1, level, f"stage{stage}_block{index}")
                block.trainable = level > frozen_level
                self.stages[-1].append(block)
                channels, reached = layout.filters, level
            shapes[level] = FeatureShape(channels, 2**level)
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
        later = tuple(f"blocks.{stage}." for stage in range(len(self.stages), len(_STAGES) + 1))
        return {key: value for key, value in tensors.items() if not key.startswith(later)}
