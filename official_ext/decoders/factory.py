"""Makes a config's backbone and decoder, and checks what the decoder returns."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf
import tf_keras

from official_ext import backbones
from official_ext.common.errors import UserError
from official_ext.decoders.config import KEY, NetworkConfig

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
