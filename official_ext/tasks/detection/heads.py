"""Detection heads, chosen by name, and their branches for further fields. This is the API for your own."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf
import tf_keras

from official_ext.common.registry import Registry
from official_ext.config import Choice, setting
from official_ext.data.examples import Examples
from official_ext.kinds import FieldKind, Instances
from official_ext.losses import DetectionLossConfig, Loss, LossInputs
from official_ext.tasks import Example, InitCheckpoint
from official_ext.tasks.boxes import letterbox
from official_ext.tasks.detection import assigners, model
from official_ext.tasks.detection.grid import Grid

KEY = "task.model.head"
HEADS: Registry[Any] = Registry("detection head")
register = HEADS.register

Statistics = dict[str, Any]
# From one image's boxes in input pixels, their classes and their `is_crowd`, to its labels for the loss.
Assigner = Callable[[np.ndarray, np.ndarray, np.ndarray], Example]


@dataclasses.dataclass
class HeadConfig(Choice):
    """The base of every head's block.

    Attributes:
        model_keys: The keys of `task.model` that this head follows.
        default_loss: The registered loss that it takes while `task.losses` is left as another head's.
        loss_base: What the blocks of the losses that suit it subclass.
    """

    registry = HEADS
    model_keys: ClassVar[tuple[str, ...]] = ()
    default_loss: ClassVar[str] = ""
    loss_base: ClassVar[Any] = DetectionLossConfig

    type: str = setting("", "A registered head.")

    def suits(self, losses: Any) -> bool:
        return isinstance(losses, self.loss_base)


class DetectionHead(abc.ABC):
    """What a detector predicts at each place, and how boxes are assigned to those places and read from them.

    Attributes:
        settings: Its own block.
        task_config: The whole `task` block.
        size: The input's height and width.
        strides: Those of the neck's maps.
    """

    def __init__(self, settings: Any, task_config: Any) -> None:
        self.settings, self.task_config = settings, task_config
        self.size: tuple[int, int] = tuple(task_config.model.input_size[:2])
        self.strides: tuple[int, ...] = task_config.model.strides

    def fit(self, examples: Examples) -> Statistics:
        """What it needs to know of the training split, as JSON. The run keeps it."""
        return {}

    def inherit_statistics(self, statistics: Statistics, start: InitCheckpoint, classes: list[str]) -> Statistics:
        """What `fit` gave, with those replaced that the head's weights in `task.init_checkpoint` depend on."""
        return statistics

    @abc.abstractmethod
    def grid(self, statistics: Statistics) -> Any:
        """A description of its slots, which the loss and the methods below are given."""

    @abc.abstractmethod
    def assigner(self, grid: Any, losses: Any) -> Assigner:
        """It runs in NumPy, and should pickle without TensorFlow. `losses` is the block of the loss in use."""

    @abc.abstractmethod
    def layer(self, num_classes: int) -> tf_keras.layers.Layer:
        """From the neck's maps to [batch, slots, values] logits."""

    @abc.abstractmethod
    def decode(self, grid: Any, logits: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """[batch, slots, 4] corners in input pixels, top left first, and [batch, slots, classes] scores."""


@dataclasses.dataclass(frozen=True)
class Detections:
    """A batch's rows that suppression kept, for a branch to decode. Rows of padding are zeroed afterwards.

    Attributes:
        slots: [batch, rows], the slot that each came from.
        boxes: [batch, rows, 4], in fractions of the raw image.
        image_size: The raw image's height and width.
        voted: All that the task's `suppress` gave, by name.
    """

    grid: Grid
    slots: tf.Tensor
    boxes: tf.Tensor
    image_size: tf.Tensor
    voted: Mapping[str, tf.Tensor] = dataclasses.field(default_factory=dict)

    def gather(self, values: tf.Tensor) -> tf.Tensor:
        """[batch, rows, ...] from [batch, slots, ...]."""
        # Without `batch_dims`, which not every export format has.
        firsts = tf.range(tf.shape(values)[0])[:, None] * int(self.grid.starts[-1])
        return tf.gather(tf.reshape(values, [-1, *values.shape[2:]]), self.slots + firsts)

    def to_image(self, points: tf.Tensor) -> tf.Tensor:
        """[..., 2] as (y, x), from fractions of the model's input to fractions of the raw image."""
        return letterbox.points_out(points * np.array(self.grid.size, np.float32), self.image_size, self.grid.size)


@dataclasses.dataclass(frozen=True)
class Branch(abc.ABC):
    """Predicts one further field of the objects, beside any head whose assigner gives `slot_objects`.

    Attributes:
        values: How many numbers its layer gives for each slot.
        filters: Those of that layer's hidden convolutions.
    """

    field: FieldKind
    values: int
    filters: int = 48

    def layer(self, grid: Grid) -> tf_keras.layers.Layer:
        """From the neck's maps to the logits that `loss` and `decode` get: by default, [batch, slots, values]."""
        return model.BranchLayer(self.values, grid.anchors.shape[1], grid.strides.tolist(), self.filters, "branch")

    def targets(self) -> Callable[[Instances, np.ndarray], Example]:
        """From one input's objects and `slot_objects`, to labels of fixed shapes. It should pickle without TensorFlow.

        Places are in fractions of the input. By default the labels are those of `assigners.field_targets`.
        """
        return functools.partial(assigners.field_targets, self.field.name)

    def quality(self, inputs: LossInputs) -> tf.Tensor | None:
        """[batch, slots], from 0 to 1: how well each fits its object. Scores then learn that, not the boxes' IoU."""
        return None

    @abc.abstractmethod
    def loss(self, inputs: LossInputs) -> Loss | dict[str, Loss]:
        """One term, or several by name. `inputs` has this branch's logits, and the head's labels beside its own."""

    @abc.abstractmethod
    def decode(self, logits: tf.Tensor, found: Detections) -> tf.Tensor:
        """[batch, rows, ...]: the field's values, with places in fractions of the raw image."""
