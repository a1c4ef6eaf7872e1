"""What a loss is: a sum and a weight, a `task.losses` block, and a registered function whose result is checked."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import tensorflow as tf

from official_ext.common.errors import UserError
from official_ext.common.registry import Decorated, Registry
from official_ext.config import Choice, setting


@dataclasses.dataclass(frozen=True)
class Loss:
    """One term: its value is the sum of `total` over the sum of `weight`, both over the global batch.

    Attributes:
        total: [batch] float32, each example's summed loss.
        weight: [batch], each example's number of pixels or boxes; 1 each if None. It has no gradient.
        scale: The term's factor in the loss. With 0 it is only logged, as any mean may be.
    """

    total: tf.Tensor
    weight: tf.Tensor | None = None
    scale: float = 1.0

    @property
    def weights(self) -> tf.Tensor:
        weight = tf.ones_like(self.total) if self.weight is None else self.weight
        return tf.stop_gradient(tf.cast(weight, tf.float32))


_TYPE_DOC = "A registered loss."


@dataclasses.dataclass
class ClassificationLossConfig(Choice):
    """A loss on an image's logits."""

    registry = Registry[Any]("classification loss")
    shared_keys = ("label_smoothing", "class_weights")

    type: str = setting("cross_entropy", _TYPE_DOC)
    label_smoothing: float = setting(0.0, "The share of the target spread over all classes.", minimum=0, maximum=1)
    class_weights: str | list[float] | None = setting(
        None, "A weight for each class, or `balanced`: the inverse square root of its number of training images."
    )


@dataclasses.dataclass
class PixelLossConfig(Choice):
    """A loss over the labelled pixels, taken at each head."""

    registry = Registry[Any]("per-pixel loss")
    shared_keys = ("class_weights", "dice_weight", "auxiliary_weight")

    type: str = setting("cross_entropy", _TYPE_DOC)
    class_weights: str | list[float] | None = setting(
        None,
        "A weight for each class, or `balanced`: the inverse square root of its share of the training pixels.",
    )
    dice_weight: float = setting(0.0, "The factor of a soft Dice term, taken image by image.", minimum=0)
    auxiliary_weight: float = setting(0.4, "The factor of auxiliary heads, such as ICNet's at 1/16 and 1/8.", minimum=0)


@dataclasses.dataclass
class DetectionLossConfig(Choice):
    """A loss on a detector's outputs."""

    registry = Registry[Any]("detection loss")
    shared_keys: ClassVar[tuple[str, ...]] = ("class_weights",)

    type: str = setting("yolo", _TYPE_DOC)
    class_weights: str | list[float] | None = setting(
        None, "A weight for each class, or `balanced`: the inverse square root of its share of the training boxes."
    )


@dataclasses.dataclass
class AnchorLossConfig(DetectionLossConfig):
    """A loss for a head with anchors, to which the task assigns the boxes."""

    shared_keys = ("class_weights", "anchor_threshold")

    anchor_threshold: float = setting(
        2.5, "An anchor learns the boxes whose sides are within this factor of its own.", minimum=1, maximum=4
    )


@dataclasses.dataclass
class AnchorFreeLossConfig(DetectionLossConfig):
    """A loss for the head `anchor_free`, which picks among the slots that the task lists for each box."""


def register(name: str, config: type[Choice]) -> Callable[[Decorated], Decorated]:
    """Registers a function of (config, LossInputs), for the tasks that the base of `config` is for."""
    bases = (ClassificationLossConfig, PixelLossConfig, DetectionLossConfig)
    if not (isinstance(config, type) and issubclass(config, bases)):
        raise UserError(
            f"The config of the loss '{name}' must be ClassificationLossConfig, PixelLossConfig, AnchorLossConfig"
            " or AnchorFreeLossConfig, or a subclass of one."
        )
    return config.registry.register(name, config)


KEY = "task.losses.type"


@dataclasses.dataclass(frozen=True)
class LossInputs:
    """What a loss is given for one batch, on one device.

    Attributes:
        labels: The task's targets, by name. Each has the batch as its first axis.
        logits: float32, with the classes or a slot's values on the last axis.
        classes: The classes' names.
        grid: For a detector, its slots. `grid.decode` turns logits into boxes.
        class_weights: For a detector, `task.losses.class_weights` as numbers, if it is set.
        quality: For a detector, [batch, slots], where a branch judges each slot's fit in place of the boxes' IoU.
    """

    labels: Mapping[str, tf.Tensor]
    logits: tf.Tensor
    classes: Sequence[str]
    grid: Any = None
    class_weights: Sequence[float] | None = None
    quality: tf.Tensor | None = None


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
