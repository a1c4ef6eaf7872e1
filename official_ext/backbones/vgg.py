"""VGG16's convolutions (Simonyan and Zisserman, 2015), with batch norm and dropout."""

import dataclasses
from collections.abc import Iterator

import tensorflow as tf

from official_ext import replica
from official_ext.backbones.base import Backbone, BackboneOptions, Features, FeatureShape
from official_ext.backbones.config import KEY, BackboneConfig
from official_ext.backbones.factory import register
from official_ext.backbones.layers import ConvNorm
from official_ext.backbones.pretrained import Names, Tensors, Weights
from official_ext.common.errors import UserError
from official_ext.config import setting

_BLOCKS = ((2, 64), (2, 128), (3, 256), (3, 512), (3, 512))
_IMAGENET = Weights("timm/vgg16_bn.tv_in1k", "BSD-3-Clause")


@dataclasses.dataclass
class VGG16Config(BackboneConfig):
    """VGG16 with batch norm."""

    type: str = "vgg16"
    pretrained: str | None = setting(
        None, "At full width: `imagenet`, or timm's `vgg16_bn` as a safetensors file. Null trains from scratch."
    )
    filter_size_scale: float | None = setting(
        None,
        "A factor on the filters. Null follows `task.model.width` in a classifier, and is 1 elsewhere.",
        minimum=0.01,
    )

    @property
    def model_keys(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("width",) if self.filter_size_scale is None else ()

    def weights(self) -> Weights | None:
        return Weights.named(self.pretrained, imagenet=_IMAGENET)


class VGG16(Backbone):
    """Maps standardised images to the features after each block's pooling, by level: "1" to `last_level`.

    Args:
        width: A factor on every layer's filters.
        first_dropout: The rate inside the first block.
        dropout: The rate inside the others. None follows a block's last convolution.
    """

    def __init__(
        self, width: float = 1.0, first_dropout: float = 0.3, dropout: float = 0.4, last_level: int = 5
    ) -> None:
        super().__init__()
        self.blocks, shapes = [], {}
        for level, (count, filters) in enumerate(_BLOCKS[:last_level], start=1):
            block, scaled = [], max(1, round(filters * width))
            for index in range(count):
                if index:
                    block.append(replica.Dropout(first_dropout if level == 1 else dropout))
                block.append(ConvNorm(scaled, name=f"level{level}_conv{index}"))
            self.blocks.append(block)
            shapes[str(level)] = FeatureShape(scaled, 2**level)
        self.output_shapes = shapes

    def features(self, images: tf.Tensor, training: bool | None = None) -> Features:
        maps, features = images, {}
        for level, block in enumerate(self.blocks, start=1):
            for layer in block:
                maps = layer(maps, training=training)
            maps = features[str(level)] = tf.nn.max_pool2d(maps, 2, 2, "SAME")
        return features

    def _timm_places(self) -> Iterator[tuple[int, ConvNorm]]:
        """Each convolution's place in timm's one list of convolutions, norms, ReLUs and poolings."""
        place = 0
        for block in self.blocks:
            for layer in block[::2]:
                yield place, layer
                place += 3
            place += 1

    def weight_names(self) -> Names:
        names = {}
        for place, layer in self._timm_places():
            names.update({f"features.{place}": layer.conv, f"features.{place + 1}": layer.norm})
        return names

    def convert_tensors(self, tensors: Tensors) -> Tensors:
        """Folds each convolution's bias into its norm's mean, and leaves out the blocks that were not made."""
        for place, _ in self._timm_places():
            mean = f"features.{place + 1}.running_mean"
            tensors[mean] = tensors[mean] - tensors.pop(f"features.{place}.bias")
        if len(self.blocks) == len(_BLOCKS):
            return tensors
        names = self.weight_names()
        return {key: value for key, value in tensors.items() if key.rpartition(".")[0] in names}


@register("vgg16", VGG16Config)
def build_vgg16(config: VGG16Config, options: BackboneOptions) -> VGG16:
    width = config.filter_size_scale or options.width
    if config.weights() == _IMAGENET and width != 1:
        key = f"{KEY}.filter_size_scale" if config.filter_size_scale else "task.model.width"
        raise UserError(f"{KEY}.pretrained: VGG16's weights need {key}=1, not {width}. Set that, or this key to null.")
    return VGG16(width, 0.6 * options.dropout, 0.8 * options.dropout, options.last_level)
