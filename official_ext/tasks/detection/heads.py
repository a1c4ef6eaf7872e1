"""Detection heads, chosen by name. This is the API for a head of your own."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf
import tf_keras

from official_ext.common.registry import Registry
from official_ext.config import Choice, setting
from official_ext.data.examples import Examples
from official_ext.losses import DetectionLossConfig
from official_ext.tasks import Example, InitCheckpoint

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

    type: str = setting("", "A registered head: see [Decoders](extending/decoders.md#detection-heads).")

    def suits(self, losses: Any) -> bool:
        return isinstance(losses, self.loss_base)


class DetectionHead(abc.ABC):
    """What a detector predicts at each place, and how boxes are assigned to those places and read from them.

    Attributes:
        settings: Its own block.
        task_config: The whole `task` block.
        size: The input's height and width.
    """

    def __init__(self, settings: Any, task_config: Any) -> None:
        self.settings, self.task_config = settings, task_config
        self.size: tuple[int, int] = tuple(task_config.model.input_size[:2])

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
        """From the decoder's three maps to [batch, slots, values] logits."""

    @abc.abstractmethod
    def decode(self, grid: Any, logits: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """[batch, slots, 4] corners in input pixels, top left first, and [batch, slots, classes] scores."""
