"""Calls the loss that a config names, and checks what it returns."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from official_ext.common.errors import UserError
from official_ext.config import Choice
from official_ext.losses.terms import Loss

KEY = "task.losses.type"


@dataclasses.dataclass(frozen=True)
class LossInputs:
    """What a loss is given for one batch, on one device.

    Attributes:
        labels: The task's targets, by name. Each has the batch as its first axis.
        logits: float32, with the classes or a slot's values on the last axis.
        classes: The classes' names.
        grid: For a detector, its slots. `grid.decode` turns logits into boxes.
    """

    labels: Mapping[str, tf.Tensor]
    logits: tf.Tensor
    classes: Sequence[str]
    grid: Any = None


def compute_loss(base: type[Choice], settings: Any, inputs: LossInputs) -> Loss | dict[str, Loss]:
    """One term, or several by name. A block that is no subclass of `base` gets its default loss."""
    name = settings.type if isinstance(settings, base) else base.type
    result = base.registry.require(name, KEY).part(settings, inputs)
    terms = list(result.values()) if isinstance(result, Mapping) else [result]
    for term in terms:
        if not isinstance(term, Loss):
            raise UserError(f"{KEY}: '{name}' must return a losses.Loss or a dict of them, not {type(term).__name__}.")
        if not all(each.shape.is_compatible_with(inputs.logits.shape[:1]) for each in (term.total, term.weights)):
            raise UserError(
                f"{KEY}: '{name}' gave a total of shape {term.total.shape} and a weight of {term.weights.shape}."
                " Each must be [batch]: sum over every other axis, and leave the mean to the trainer."
            )
    if not any(term.scale for term in terms):
        raise UserError(f"{KEY}: '{name}' gave no term with a scale above 0, so nothing would be learned.")
    return dict(result) if isinstance(result, Mapping) else result


def named_terms(result: Loss | dict[str, Loss], name: str = "loss") -> dict[str, Loss]:
    """A loss's result as terms. A single one is logged under `name`."""
    return {name: result} if isinstance(result, Loss) else result
