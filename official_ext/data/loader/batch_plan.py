"""Which examples make each batch of one input pipeline, and how. A plan pickles, and needs no TensorFlow."""

import abc
import dataclasses
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from official_ext.data import sampling, serialization
from official_ext.data.examples import Examples
from official_ext.data.sampling import Tiles
from official_ext.data.source import Example

# An image, and its labels for the loss.
Row = tuple[np.ndarray, Example]

_FEWEST_SPARSE_VALUES = 1024


@dataclasses.dataclass(frozen=True)
class Shard:
    """One input pipeline's place among `count`. Together they feed `replicas` replicas, an equal number each."""

    index: int = 0
    count: int = 1
    replicas: int = 1


@dataclasses.dataclass(frozen=True)
class Batch:
    """Images may differ in size, so they travel as one list of `pixels` [n, channels], with their `sizes`."""

    pixels: np.ndarray
    sizes: np.ndarray
    labels: Example


def sparse(labels: Sequence[np.ndarray], usual: float) -> tuple[np.ndarray, np.ndarray]:
    """The flat places where the stacked labels are not `usual`, and their values there.

    Some repeat, to fill a power of two: XLA and the device's allocator then see few different sizes.
    """
    flat = [label.reshape(-1) for label in labels]
    # With each example's first place, so that there is always one to repeat.
    own = [np.append(0, np.flatnonzero(each != usual)) for each in flat]
    places = np.concatenate([each + row * len(flat[0]) for row, each in enumerate(own)])
    values = np.concatenate([label[each] for label, each in zip(flat, own, strict=True)])
    count = max(_FEWEST_SPARSE_VALUES, 1 << (len(places) - 1).bit_length())
    return np.resize(places, count), np.resize(values, count)


@dataclasses.dataclass(frozen=True)
class BatchPlan(abc.ABC):
    """A batch is a pure function of its number. Each is one replica's share of a global batch.

    The labels gain `index`, the example's index or PADDING, and in training `key`, for `replica.keyed`.
    """

    examples: Examples
    targets: Callable[[Example], Example]
    batch_size: int

    @property
    @abc.abstractmethod
    def numbers(self) -> range:
        """The batches to make, in order."""

    @abc.abstractmethod
    def row(self, number: int, place: int) -> Row:
        """One example of a batch."""

    @abc.abstractmethod
    def first_row(self) -> Row:
        """A row that shows the types and shapes. It is the same on every shard."""

    def batch(self, number: int, places: range | None = None, usual: Mapping[str, float] | None = None) -> Batch:
        """A batch, or the part of it at `places`.

        Each label with a `usual` value comes as two: `name` has its other values, and `name@` their places.
        """
        images, rows = zip(*(self.row(number, place) for place in places or range(self.batch_size)), strict=True)
        labels = {}
        for name in rows[0]:
            values = [row[name] for row in rows]
            if usual and name in usual:
                labels[f"{name}@"], labels[name] = sparse(values, usual[name])
            else:
                labels[name] = np.stack(values)
        pixels = np.concatenate([image.reshape(-1, image.shape[2]) for image in images])
        return Batch(pixels, np.array([image.shape[:2] for image in images], np.int32), labels)

    def first_row_bytes(self) -> bytes:
        image, labels = self.first_row()
        return serialization.encode({**dict(sorted(labels.items())), "": image})

    def _row(self, example: Example, index: int, **extra: np.ndarray) -> Row:
        labels = {name: np.asarray(value) for name, value in self.targets(example).items()}
        return example["image"], {**labels, "index": np.array(index, np.int64), **extra}


@dataclasses.dataclass(frozen=True)
class TrainingPlan(BatchPlan):
    """Endless batches from `steps.start` on, for each of the shard's replicas in turn."""

    augment: Callable[[Example, sampling.Draw], Example]
    seed: int
    steps: range
    shard: Shard

    @property
    def _own_replicas(self) -> int:
        return self.shard.replicas // self.shard.count

    @property
    def numbers(self) -> range:
        return range(self.steps.start * self._own_replicas, np.iinfo(np.int64).max)

    def augmented(self, step: int, place: int) -> tuple[int, Example]:
        """The example at a place in a step's global batch: its index, and what augmentation makes of it."""
        position = step * self.batch_size * self.shard.replicas + place
        index = sampling.training_index(self.seed, position, len(self.examples))
        draw = sampling.Draw.at(self.seed, step, place, self.steps.stop, self.examples)
        return index, self.augment(draw.example(index), draw)

    def row(self, number: int, place: int) -> Row:
        step, replica = divmod(number, self._own_replicas)
        return self._global_row(step, (self.shard.index * self._own_replicas + replica) * self.batch_size + place)

    def first_row(self) -> Row:
        return self._global_row(0, 0)

    def _global_row(self, step: int, place: int) -> Row:
        index, example = self.augmented(step, place)
        return self._row(example, index, key=np.array([self.seed, step, place], np.int64))


@dataclasses.dataclass(frozen=True)
class EvaluationPlan(BatchPlan):
    """A shard's share of one pass. `indices` is [batches, batch_size], and every replica gets as many batches."""

    indices: np.ndarray

    @classmethod
    def of(
        cls,
        examples: Examples,
        targets: Callable[[Example], Example],
        global_batch_size: int,
        shard: Shard,
        mix_sizes: bool,
        tiles: Tiles | None = None,
    ) -> "EvaluationPlan":
        """Where the examples are tiles, `tiles` says of which images."""
        size = -(-min(global_batch_size, len(examples)) // shard.replicas)
        if tiles:
            return cls(
                examples, targets, size, sampling.tile_batches(tiles, size, shard.replicas, shard.count)[shard.index]
            )
        batches = sampling.evaluation_batches(examples, size, shard.replicas, mix_sizes)
        return cls(examples, targets, size, batches[shard.index :: shard.count])

    @property
    def numbers(self) -> range:
        return range(len(self.indices))

    def row(self, number: int, place: int) -> Row:
        index, filler = int(self.indices[number, place]), max(int(self.indices[number, 0]), 0)
        return self._row(self.examples[filler if index == sampling.PADDING else index], index)

    def first_row(self) -> Row:
        return self._row(self.examples[0], 0)
