"""The `task.losses` block of each kind of task. A loss's own block is a subclass of one of these."""

import dataclasses
from collections.abc import Callable
from typing import Any

from official_ext.common.errors import UserError
from official_ext.common.registry import Decorated, Registry
from official_ext.config import Choice, setting

_TYPE_DOC = "A registered loss: see [Losses](extending/losses.md)."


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

    type: str = setting("yolo", _TYPE_DOC)


@dataclasses.dataclass
class AnchorLossConfig(DetectionLossConfig):
    """A loss for a head with anchors, to which the task assigns the boxes."""

    shared_keys = ("anchor_threshold",)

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
