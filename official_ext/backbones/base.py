"""The contract between a backbone and the models that use it."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import tensorflow as tf
import tf_keras

from official_ext.backbones import layers, pretrained, replay
from official_ext.backbones.config import IMAGENET

POOLED = "pooled"

Features = dict[str, tf.Tensor]


@dataclasses.dataclass(frozen=True)
class FeatureShape:
    """One output of a backbone.

    Attributes:
        stride: Input pixels for each of its cells; None for the `pooled` vector.
        size: Its height and width. `build` fills it in.
    """

    channels: int
    stride: int | None = None
    size: tuple[int, ...] = ()


@dataclasses.dataclass(frozen=True)
class BackboneOptions:
    """What a model asks of its backbone. A backbone may ignore any of it: `build` sees to the first five.

    Attributes:
        input_size: The model's input height and width.
        downscale: The factor by which the model shrinks its input before the backbone.
        levels: Levels that must be there, at stride 2 ** level. A missing one is resampled from the nearest.
        last_level: Coarser levels are not used, so they need not be made.
        pooled: Whether a `pooled` vector, such as a class token, is used.
        dilated_levels: Stages that should use dilation in place of their stride.
        halve_before: A dilated stage whose input should first be resized to half, as in ICNet.
        width: `task.model.width`, a factor on the filters.
        dropout: A classifier's `task.model.dropout`.
        activation: `task.model.activation`.
    """

    input_size: tuple[int, ...]
    downscale: int = 1
    levels: tuple[int, ...] = ()
    last_level: int = 5
    pooled: bool = False
    dilated_levels: tuple[int, ...] = ()
    halve_before: int | None = None
    width: float = 1.0
    dropout: float = 0.0
    activation: str = "relu"

    @property
    def image_size(self) -> tuple[int, ...]:
        """The height and width that the backbone itself sees."""
        return tuple(-(-side // self.downscale) for side in self.input_size[:2])


class Backbone(tf_keras.layers.Layer):
    """Maps normalised images to features by level. Set `output_shapes` in `__init__`, and implement `features`.

    Attributes:
        output_shapes: Each output by its level, "1" and up, where level n has a stride near 2 ** n; and
            "pooled", if there is a vector for the whole image.
        own_shapes: What `features` returns, once `output_shapes` has become what the model asked for.
        pretrained: What `load_pretrained` loads. `build` sets it from the config.
        normalisation: What its images must have had. `build` sets that too.
    """

    def __init__(self, name: str = "backbone", **kwargs: Any) -> None:
        super().__init__(name=name, **kwargs)
        self.output_shapes: Mapping[str, FeatureShape] = {}
        self.own_shapes: Mapping[str, FeatureShape] = {}
        self.pretrained: pretrained.Weights | None = None
        self.normalisation = IMAGENET
        self._selection: Mapping[str, _Source] = {}

    def features(self, images: tf.Tensor, training: bool | None = None) -> Features:
        """A tensor for each key of `output_shapes`: [batch, height, width, channels], or [batch, channels]."""
        raise NotImplementedError

    def weight_names(self) -> pretrained.Names:
        """The layers and variables that pretrained weights fill, by their names in the file."""
        return {}

    def convert_tensors(self, tensors: pretrained.Tensors) -> pretrained.Tensors:
        """Drops, splits or reshapes the file's tensors before they are matched to `weight_names`."""
        return tensors

    def load_pretrained(self) -> None:
        """Loads the weights that the backbone was made with, if any. It must be built."""
        if self.pretrained:
            pretrained.load(self.pretrained, self.weight_names(), self.convert_tensors, self.weights)

    def learning_rate_scale(self, variable: tf.Variable) -> float:
        """A factor on one of its variables' learning rate, on top of `task.backbone_learning_rate_scale`."""
        return 1.0

    def select(self, sources: Mapping[str, str], shapes: Mapping[str, FeatureShape]) -> None:
        """Makes a call return `shapes`, each resampled if need be from the output that `sources` names."""
        own = self.own_shapes = self.output_shapes
        self._selection = {
            name: _Source(source, None if shapes[name].size == own[source].size else shapes[name].size)
            for name, source in sources.items()
        }
        self.output_shapes = dict(shapes)

    def call(self, images: tf.Tensor, training: bool | None = None) -> Features:
        found = replay.features_of(self, functools.partial(self.features, images, training=training))
        replay.keep(replay.BACKBONE, found.values())
        return {name: source.read(found) for name, source in self._selection.items()} if self._selection else found


@dataclasses.dataclass(frozen=True)
class _Source:
    name: str
    size: tuple[int, ...] | None

    def read(self, features: Features) -> tf.Tensor:
        return layers.resize(features[self.name], self.size) if self.size else features[self.name]


def coarsest(features: Mapping[str, Any]) -> Any:
    """The value at the highest level, of features or of their shapes."""
    return features[max([name for name in features if name.isdecimal()], key=int)]
