"""What a task does to each example, in NumPy, as a value that can be sent to another process."""

import dataclasses
import types
from collections.abc import Mapping
from typing import Any, ClassVar

from official_ext.data.order import Draw
from official_ext.data.source import Example


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """A task's `augment` and `targets`, apart from the task. Its fields must pickle, and need no TensorFlow.

    Attributes:
        augments_to_one_size: Whether `augment` gives every image the model's input size, so that it can travel to
            the device raw. A subclass that replaces `augment` must declare it again.
        sparse_labels: For targets that nearly everywhere have one value, that value. Only the others travel.
    """

    augments_to_one_size: ClassVar[bool] = False
    sparse_labels: ClassVar[Mapping[str, float]] = {}

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        nearest = next(vars(each) for each in cls.__mro__ if vars(each).keys() & {"augment", "augments_to_one_size"})
        if "augments_to_one_size" not in nearest:
            cls.augments_to_one_size = False

    def augment(self, example: Example, draw: Draw) -> Example:
        """A training example, changed at random. All randomness must come from `draw`."""
        return example

    def augment_cached(self, example: Example, draw: Draw) -> Example:
        """A view from the feature cache, changed further at each step. Its `features/<level>` must follow the image."""
        return example

    def targets(self, example: Example) -> Example:
        """The labels for the loss: arrays whose shapes are the same for every example."""
        return {name: value for name, value in example.items() if name != "image"}


def plain_settings(block: Any) -> Any:
    """A config block's values under the same attributes. The block's own class would import TensorFlow."""

    def convert(value: Any) -> Any:
        if not isinstance(value, Mapping):
            return value
        return types.SimpleNamespace(**{name: convert(item) for name, item in value.items()})

    return convert(block.as_dict())
