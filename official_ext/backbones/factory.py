"""Makes a config's backbone, and holds it to what it declares."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from official_ext.backbones.base import POOLED, Backbone, BackboneOptions, FeatureShape
from official_ext.backbones.config import BACKBONES, IMAGENET, KEY, BackboneConfig, Normalisation
from official_ext.common.errors import UserError
from official_ext.common.logs import log

register = BACKBONES.register


def normalisation_of(model_config: Any) -> Normalisation:
    """What the block's `backbone` declares; ImageNet's where it has no registered one."""
    config = getattr(model_config, "backbone", None)
    return config.normalisation() if isinstance(config, BackboneConfig) else IMAGENET


def check(config: BackboneConfig, options: BackboneOptions) -> None:
    """Raises UserError if the backbone cannot take the input size, or has no such weights."""
    config.weights()
    sizes, size = config.input_sizes(), list(options.image_size)
    if (nearest := sizes.nearest(size)) != size:
        scale = options.downscale
        needs = [f"a multiple of {sizes.multiple * scale}"] if sizes.multiple > 1 else []
        needs += [f"{sizes.minimum * scale} or more"] if sizes.minimum > sizes.multiple else []
        raise UserError(
            f"task.model.input_size: the backbone {config.type} cannot take {list(options.input_size)}."
            f" Each side must be {' and '.join(needs)}, such as {[side * scale for side in nearest]}."
        )


def check_start(backbone: Any, normalisation: Normalisation, learning_rate_scale: float | None) -> None:
    """Tells of settings that do not suit the backbone of a run that is starting.

    Args:
        normalisation: What the task applies to its images.
        learning_rate_scale: The backbone's share of the rate; None if it is frozen, or a checkpoint fills it.
    """
    if not isinstance(backbone, Backbone):
        return
    if backbone.normalisation != normalisation:
        log.warning(
            "The backbone declares %s, but the task's is %s. Keep the backbone's config at %s, or override the task's"
            " `normalisation`.",
            backbone.normalisation,
            normalisation,
            KEY,
        )
    if not backbone.pretrained and learning_rate_scale is not None and 0 < learning_rate_scale < 1:
        log.info(
            "The backbone starts from random weights, at %g of the learning rate."
            " task.backbone_learning_rate_scale=1 may train it faster.",
            learning_rate_scale,
        )


def build(config: BackboneConfig, options: BackboneOptions) -> Backbone:
    """The backbone with its variables made, and with the outputs that `options` asks for.

    Its pretrained weights are not loaded yet: a task does that when a run starts.
    """
    builder = BACKBONES.require(config.type, f"{KEY}.type").part
    check(config, options)
    backbone = builder(config, options)
    try:
        backbone.output_shapes = _checked_shapes(backbone, options.image_size)
        backbone.pretrained, backbone.normalisation = config.weights(), config.normalisation()
        if backbone.pretrained and not backbone.weight_names() and _uses_default(backbone, "load_pretrained"):
            raise _ContractError("declares pretrained weights, but no weight_names() for them to fill")
    except _ContractError as error:
        raise UserError(f"{KEY}.type: the backbone {config.type} {error}.") from None
    _select_outputs(backbone, options)
    return backbone


class _ContractError(Exception):
    """Its text completes the sentence "the backbone NAME ..."."""


def _uses_default(backbone: Backbone, method: str) -> bool:
    return getattr(type(backbone), method) is getattr(Backbone, method)


def _checked_shapes(backbone: Any, size: tuple[int, ...]) -> dict[str, FeatureShape]:
    """The declared shapes with their sizes, once one image has shown them to be true."""
    if not isinstance(backbone, Backbone):
        raise _ContractError(f"is a {type(backbone).__name__}. Subclass official_ext.backbones.Backbone")
    if _uses_default(backbone, "features"):
        raise _ContractError("has no method features(images, training). Implement that, in place of call")
    declared = backbone.output_shapes
    for name, shape in declared.items():
        is_level = isinstance(name, str) and name.isdecimal() and int(name) > 0
        if not (isinstance(shape, FeatureShape) and (name == POOLED or (is_level and (shape.stride or 0) > 0))):
            raise _ContractError(
                f'declares {name!r}: {shape!r}. In output_shapes, give each level, such as "3",'
                " a FeatureShape(channels, stride)"
            )
    if not declared.keys() - {POOLED}:
        raise _ContractError("declares no levels. Set self.output_shapes in its __init__")
    found = backbone(tf.zeros([1, *size, 3]), training=False)
    if not isinstance(found, Mapping) or set(found) != set(declared):
        returned = list(found) if isinstance(found, Mapping) else "no dict"
        raise _ContractError(f"declares {list(declared)} in output_shapes, but returns {returned}")
    for name, shape in declared.items():
        actual, stride = list(found[name].shape[1:]), shape.stride
        # Padding decides whether a part of a cell counts.
        sides = [] if name == POOLED or not stride else [(side // stride, -(-side // stride)) for side in size]
        allowed = [*sides, (shape.channels,)]
        if len(actual) != len(allowed) or any(each not in valid for each, valid in zip(actual, allowed, strict=True)):
            raise _ContractError(
                f'declares {shape.channels} channels at stride {stride} for "{name}", which is'
                f" {[valid[-1] for valid in allowed]} for an image of {list(size)}, but returns {actual}."
                " Correct its output_shapes"
            )
    return {name: dataclasses.replace(shape, size=tuple(found[name].shape[1:-1])) for name, shape in declared.items()}


def _select_outputs(backbone: Backbone, options: BackboneOptions) -> None:
    own = backbone.output_shapes
    levels = sorted(int(name) for name in own if name != POOLED)
    sources = {level: level for level in levels if level <= max(options.last_level, levels[0])}
    shapes = {level: own[str(level)] for level in sources}
    for level in options.levels:
        source = sources[level] = min(levels, key=lambda each: abs(each - level))
        size = tuple(-(-side // 2**level) for side in options.image_size)
        shapes[level] = FeatureShape(own[str(source)].channels, 2**level, size)
    pooled = [POOLED] if options.pooled and POOLED in own else []
    backbone.select(
        {**{str(level): str(sources[level]) for level in sorted(sources)}, **{name: name for name in pooled}},
        {**{str(level): shapes[level] for level in sorted(shapes)}, **{name: own[name] for name in pooled}},
    )
