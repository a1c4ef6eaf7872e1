"""What a task does to each example, in NumPy, as a value that can be sent to another process."""

import copy
import dataclasses
import types
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np

from official_ext import kinds
from official_ext.data.augment import operations
from official_ext.data.augment.operations import NO_SWAPS, LabelSwaps
from official_ext.data.images.resizing import resize_mask
from official_ext.data.sampling import Draw
from official_ext.data.source import Example


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """A task's `augment` and `targets`, apart from the task. Its fields must pickle, and need no TensorFlow.

    Attributes:
        augments_to_one_size: Whether `augment` gives every image the model's input size, so that it can travel to
            the device raw. A subclass that replaces `augment` must declare it again.
        swaps_labels: Whether `augment` follows `swaps`. A subclass that replaces `augment` must declare it again.
        swaps: What `task.augmentation.swap_horizontal` and `swap_vertical` say.
        sparse_labels: For targets that nearly everywhere have one value, that value. Only the others travel.
    """

    augments_to_one_size: ClassVar[bool] = False
    swaps_labels: ClassVar[bool] = False
    swaps = NO_SWAPS
    sparse_labels: ClassVar[Mapping[str, float]] = {}

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for claim in ("augments_to_one_size", "swaps_labels"):
            if claim not in next(vars(each) for each in cls.__mro__ if vars(each).keys() & {"augment", claim}):
                setattr(cls, claim, False)

    def with_swaps(self, swaps: LabelSwaps) -> Self:
        # Not a field, which would come first among every subclass's.
        vars(changed := copy.copy(self))["swaps"] = swaps
        return changed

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


# By the number of quarter turns.
_TURNS = {1: kinds.Flip(True, False, True), 2: kinds.Flip(True, True, False), 3: kinds.Flip(False, True, True)}


@dataclasses.dataclass(frozen=True)
class MaskPipeline(Pipeline):
    """The target is the mask at the model's input size, if it has one. There is no augmentation."""

    size: tuple[int, int] | None

    def targets(self, example: Example) -> Example:
        mask = resize_mask(example["mask"], self.size) if self.size else example["mask"]
        return {"mask": mask.astype(np.int32)}


@dataclasses.dataclass(frozen=True)
class PhotographPipeline(MaskPipeline):
    """`augmentation` has the attributes of an AugmentationConfig.

    Cached views from number `upright_views` on are also turned at random.
    """

    size: tuple[int, int]
    augmentation: Any
    label_kinds: kinds.Declared = (kinds.Mask(),)
    upright_views: int | None = None
    augments_to_one_size = swaps_labels = True

    def augment(self, example: Example, draw: Draw) -> Example:
        if draw.view == 0:
            return operations.stretch(example, self.size, self.label_kinds)
        if draw.view is not None and self.upright_views is not None and draw.view >= self.upright_views:
            turns = int(draw.rng.integers(1, 4))
            # A view that is not square would be squeezed by a quarter turn.
            flip = _TURNS[turns if self.size[0] == self.size[1] else 2]
            example = operations.flipped(example, flip, self.label_kinds, self.swaps)
        return operations.augment(example, self.size, self.augmentation, draw.rng, self.label_kinds, self.swaps)
