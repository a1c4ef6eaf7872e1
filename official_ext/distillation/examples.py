"""A student's training examples and targets, from the teacher's stored outputs. It needs no TensorFlow."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from official_ext.data.cache.store import Records
from official_ext.data.examples import Examples
from official_ext.data.images.resizing import SizeLimit
from official_ext.data.source import Example
from official_ext.kinds import Declared, placements

# Of the keys under which the teacher's maps travel. `<key>_known` marks the cells of a view that have a value.
FEATURES, PROBABILITIES = MAPS = "teacher/features", "teacher/probabilities"
KNOWN = "_known"
# However many the unlabelled images are, the labelled ones repeat until they are this share of an epoch.
_LEAST_LABELLED_SHARE = 0.2


def repeats(labelled: int, unlabelled: int) -> int:
    """How often each labelled image is in an epoch."""
    return max(1, math.ceil(round(_LEAST_LABELLED_SHARE / (1 - _LEAST_LABELLED_SHARE) * unlabelled / labelled, 6)))


class StudentExamples(Examples):
    """The labelled examples, then the unlabelled images with the teacher's labels. `records` has one for each.

    Args:
        num_classes: None where augmentation cannot move placements, so that the examples get none.
    """

    def __init__(
        self,
        labelled: Examples,
        unlabelled: Examples | None,
        records: Records,
        limit: SizeLimit | None,
        kinds: Declared,
        num_classes: int | None,
    ) -> None:
        self._labelled, self._unlabelled, self._records = labelled, unlabelled, records
        self._limit, self._kinds, self._num_classes = limit, kinds, num_classes
        self._repeats = repeats(len(labelled), len(unlabelled or ()))
        columns = {
            name: getattr(labelled.summary, name) * self._repeats
            + (getattr(unlabelled.summary, name) if unlabelled else [])
            for name in ("names", "heights", "widths", "identities", "top_labels")
        }
        self.summary = dataclasses.replace(labelled.summary, **columns)

    def __len__(self) -> int:
        return len(self._labelled) * self._repeats + len(self._unlabelled or ())

    def _example(self, index: int, read: Callable[[Examples, int], Example]) -> Example:
        if not 0 <= index < len(self):
            raise IndexError(index)
        count, own = len(self._labelled), index - len(self._labelled) * self._repeats
        if own < 0:
            example = read(self._labelled, row := index % count)
        else:
            assert self._unlabelled
            row = count + own
            labels = {name: each for name, each in self._records[row].items() if name not in MAPS}
            example = {**read(self._unlabelled, own), **labels}
            example = self._limit.apply(example, self._kinds) if self._limit else example
        return example if self._num_classes is None else {**example, **placements.whole(row, self._num_classes)}

    def __getitem__(self, index: int) -> Example:
        return self._example(index, lambda examples, at: examples[at])

    def mapped(self, index: int) -> Example:
        return self._example(index, lambda examples, at: examples.mapped(at))


@dataclasses.dataclass(frozen=True)
class TargetsWithMaps:
    """A task's `targets`, and beside them the teacher's maps as the augmented view shows them.

    Attributes:
        grids: The cells of each map that is used. None stands for one at each of the view's pixels.
        mean, deviation: Of each channel of the features, which they standardise.
    """

    targets: Callable[[Example], Example]
    records: Records
    grids: Mapping[str, Sequence[int] | None]
    mean: np.ndarray
    deviation: np.ndarray

    def __call__(self, example: Example) -> Example:
        labels = self.targets({name: value for name, value in example.items() if name not in placements.NAMES})
        if placements.IMAGE not in example:  # Validation's.
            return labels
        stored = [self.records[row] for row in example[placements.IMAGE].tolist()]
        for name, grid in self.grids.items():
            maps, is_features = [each[name] for each in stored], name == FEATURES
            values, known = placements.sample(example, maps, grid or example["image"].shape, by_class=not is_features)
            labels[name] = (values - self.mean) / self.deviation if is_features else values
            labels[name + KNOWN] = known.astype(np.float32)
        return labels
