"""The config blocks of decoders and of whole models, and the joining of a config's backbone and decoder."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import tensorflow as tf
import tf_keras

from official_ext import backbones
from official_ext.backbones import BackboneConfig, BackboneOptions, factory
from official_ext.common.errors import UserError
from official_ext.common.registry import Decorated, Registry
from official_ext.config import Choice, ModelConfig, setting

KEY = "task.model.decoder"


@dataclasses.dataclass
class DecoderConfig(Choice):
    """What the decoders of every task share.

    Attributes:
        model_keys: The keys of `task.model` that this decoder follows.
    """

    model_keys: ClassVar[tuple[str, ...]] = ()

    type: str = setting("", "A registered decoder. Empty is the model's own.")

    @classmethod
    def block_class(cls, name: str, key: str = "type") -> Any:
        return (
            super().block_class(name, key) if name else next(each for each in cls.__mro__ if "registry" in vars(each))
        )

    def backbone_options(self, options: BackboneOptions) -> BackboneOptions:
        """What this decoder asks of the backbone, given what the task asks."""
        return options


@dataclasses.dataclass
class ClassificationDecoderConfig(DecoderConfig):
    """The base of the blocks of decoders that return a vector, [batch, channels]."""

    registry = Registry[Any]("classification decoder")


@dataclasses.dataclass
class SegmentationDecoderConfig(DecoderConfig):
    """The base of the blocks of decoders that return one map, [batch, height, width, channels], of any size."""

    registry = Registry[Any]("segmentation decoder")


@dataclasses.dataclass
class DetectionDecoderConfig(DecoderConfig):
    """The base of the blocks of necks, which return a list of maps.

    Attributes:
        takes_image: Whether the model's input is among its features.
        strides: Those of its maps: powers of two, the finest first. The head predicts on each.
    """

    registry = Registry[Any]("detection decoder")
    takes_image: ClassVar[bool] = False
    strides: ClassVar[tuple[int, ...]] = (8, 16, 32)


def register(name: str, config: type[DecoderConfig]) -> Callable[[Decorated], Decorated]:
    """Registers a class or function of (config, DecoderInputs), for the task that the base of `config` is for."""
    if not (isinstance(config, type) and issubclass(config, DecoderConfig) and hasattr(config, "registry")):
        raise UserError(
            f"The config of the decoder '{name}' must be ClassificationDecoderConfig, SegmentationDecoderConfig or"
            " DetectionDecoderConfig, or a subclass of one."
        )
    return config.registry.register(name, config)


@dataclasses.dataclass
class NetworkConfig(ModelConfig):
    """A model whose subclass has the blocks `backbone` and `decoder`.

    Attributes:
        part_keys: Its keys that only some backbones and decoders follow.
    """

    part_keys: ClassVar[tuple[str, ...]] = ()

    def _set(self, name: str, value: Any) -> None:
        if name == "backbone" and isinstance(value, dict) and name not in vars(self):
            # Keys given to the constructor are for this model's default backbone, not for the bare base.
            default = self.__dataclass_fields__[name].default_factory
            if callable(default):
                super()._set(name, default())
        super()._set(name, value)

    def default_decoder(self) -> str:
        """The decoder that an empty `decoder.type` stands for."""
        raise NotImplementedError

    def task_options(self) -> BackboneOptions:
        """What the task asks of the backbone."""
        raise NotImplementedError

    def decoder_config(self) -> DecoderConfig:
        return self.decoder if self.decoder.type else self.decoder.of(self.default_decoder())

    def backbone_options(self) -> BackboneOptions:
        return self.decoder_config().backbone_options(self.task_options())

    def _has_registered_parts(self) -> bool:
        """False for a subclass that puts parts of its own under these keys, and builds them itself."""
        if not (isinstance(self.backbone, BackboneConfig) and isinstance(self.decoder, DecoderConfig)):
            return False
        return bool(self.input_size) and (self.decoder.type or self.default_decoder()) in self.decoder.registry

    def check_keys(self) -> None:
        if self._has_registered_parts():
            factory.check(self.backbone, self.backbone_options())

    def unused_keys(self) -> dict[str, str]:
        if not self._has_registered_parts():
            return {}
        decoder = self.decoder_config()
        used = {*self.backbone.model_keys, *decoder.model_keys}
        reason = f"with the backbone {self.backbone.type} and the decoder {decoder.type}"
        return {key: reason for key in self.part_keys if key not in used}


IMAGE = "image"

# Of a tensor, less its batch axis; None stands for any length.
Shape = tuple[int | None, ...]


@dataclasses.dataclass(frozen=True)
class DecoderInputs:
    """What a decoder is made from, beside its own config.

    Attributes:
        shapes: The channels, stride and size of each of the features that it will be called on.
        model: The `task.model` block.
        backbone: For a builder that returns the whole model.
    """

    shapes: Mapping[str, backbones.FeatureShape]
    num_classes: int
    model: Any
    backbone: backbones.Backbone


def build_model(
    name: str,
    model: NetworkConfig,
    num_classes: int,
    assemble: Callable[[backbones.Backbone, tf_keras.layers.Layer], tf_keras.Model],
    returns: Shape | list[Shape],
    takes_image: bool = False,
) -> tf_keras.Model:
    """The config's backbone and decoder, which `assemble` gives the task's head.

    Args:
        name: The model's name, which its variables' names start with.
        returns: What the head needs of the decoder: a tensor of this shape, or a list of them.
        takes_image: Whether the assembled model puts its input among the decoder's features.
    """
    name = re.sub(r"[^A-Za-z0-9_]", "_", name).lstrip("_")  # A registered name may not be valid for a scope.
    config, options = model.decoder_config(), model.backbone_options()
    builder = config.registry.require(config.type, f"{KEY}.type").part
    with tf.name_scope(name):
        backbone = backbones.build(model.backbone, options)
    image = {IMAGE: backbones.FeatureShape(3, 1, options.input_size)} if takes_image else {}
    shapes = {**backbone.output_shapes, **image}
    decoder = builder(config, DecoderInputs(shapes, num_classes, model, backbone))
    if isinstance(decoder, tf_keras.Model) and getattr(decoder, "backbone", None) is backbone:
        return decoder
    prefix = f"{KEY}.type: the decoder {config.type}"
    if not isinstance(decoder, tf_keras.layers.Layer):
        raise UserError(f"{prefix} is a {type(decoder).__name__}. Make it a tf_keras layer.")
    if options.downscale != 1:
        raise UserError(f"{prefix} asks for a downscaled input, so it must return the whole model that makes it.")
    with tf.name_scope(name):
        zeros = {key: tf.zeros([1, *shape.size, shape.channels]) for key, shape in shapes.items()}
        outputs = decoder(zeros, training=False)
    if not _fits(outputs, returns):
        raise UserError(f"{prefix} must return {_describe(returns)}, but returns {_describe(outputs)}.")
    return assemble(backbone, decoder)


def _fits(outputs: Any, shape: Shape | list[Shape]) -> bool:
    if isinstance(shape, list):
        return isinstance(outputs, Sequence) and len(outputs) == len(shape) and all(map(_fits, outputs, shape))
    return bool(tf.is_tensor(outputs) and outputs.shape.is_compatible_with([1, *shape]))


def _describe(value: Any) -> str:
    if tf.is_tensor(value):
        value = tuple(value.shape[1:])
    if isinstance(value, tuple) and all(isinstance(side, int | None) for side in value):
        return f"[{', '.join(['batch', *(str(side or 'any') for side in value)])}]"
    if isinstance(value, list | tuple):
        return f"a list of {', '.join(map(_describe, value))}"
    return f"a {type(value).__name__}"
