"""Predictions for single validation examples, whole or from tiles: to score, audit and check an export with."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tf_keras

from official_ext.backbones import replay
from official_ext.backbones.base import POOLED, Backbone, coarsest
from official_ext.data import sampling
from official_ext.data.dataset import Dataset
from official_ext.data.examples import Examples
from official_ext.data.sampling import Tiles
from official_ext.data.source import Example
from official_ext.evaluation.metric_accumulator import MetricAccumulator, Origin
from official_ext.kinds import Declared, TileMerger, count_labels
from official_ext.kinds.tiler import Tiler
from official_ext.tasks.base.steps import LogLayout

_EMBEDDINGS = "embeddings"
# Bounds the memory of full-resolution outputs while a batch is scored.
_MOST_PIXELS_AT_ONCE = 1 << 20


@dataclasses.dataclass(frozen=True)
class Observed:
    """One example of the split.

    Attributes:
        measures: What the task's `measure` gave.
        embedding: The backbone's vector for the image, if that was asked for and there is one.
    """

    index: int
    example: Example
    prediction: Example
    loss: float
    measures: dict[str, Any]
    embedding: np.ndarray | None


@dataclasses.dataclass(frozen=True)
class Observer:
    """`hear` gets the examples in the order of the batches, which is not that of their indices."""

    hear: Callable[[Observed], None]
    wants_embeddings: bool = False


@contextlib.contextmanager
def embedding(observer: Observer | None, model: tf_keras.Model) -> Iterator[dict[str, tf.Tensor]]:
    """Yields further logs for a step: once the block has called the model, the embeddings, if they are wanted."""
    logs: dict[str, tf.Tensor] = {}
    if not (observer and observer.wants_embeddings and isinstance(getattr(model, "backbone", None), Backbone)):
        yield logs
        return
    with replay.recording(model) as calls:
        yield logs
    if len(calls) == 1:
        (features,) = calls
        logs[_EMBEDDINGS] = features[POOLED] if POOLED in features else tf.reduce_mean(coarsest(features), axis=[1, 2])


def _embedding_of(step_logs: dict[str, Any], index: int) -> np.ndarray | None:
    """An observed validation runs on one device, so its logs have one replica's values."""
    if _EMBEDDINGS not in step_logs:
        return None
    return np.array(np.asarray(step_logs[_EMBEDDINGS][0])[np.asarray(step_logs["index"][0]) == index][0], np.float32)


class Predicted(NamedTuple):
    """A validation example, or a tile of one. `losses` is [terms, 2]: totals and weights."""

    example_index: int
    losses: np.ndarray
    example: Example
    prediction: Example


class TileAssembler:
    """Puts validation images together from their tiles' predictions, which come image by image and in order.

    Attributes:
        stand_in: A tile to score, for a timed trial that ends within the first image. None once that is whole.
    """

    def __init__(self, tiler: Tiler, tiles: Tiles) -> None:
        self._tiler, self._tiles = tiler, tiles
        self._merger: TileMerger | None = None
        self._losses: Any = 0
        self.stand_in: Predicted | None = None

    def __getstate__(self) -> dict[str, Any]:
        """It travels with its accumulator to the other processes, once there is nothing more to add."""
        return {"stand_in": self.stand_in}

    def add(self, tiles: Iterable[Predicted]) -> Iterator[Predicted]:
        """Yields each image that those tiles complete. Its losses are the sums of theirs."""
        summary = self._tiles.images.summary
        for tile in tiles:
            image, number = self._tiles.place(tile.example_index)
            if not number:
                self._merger, self._losses = self._tiler.merger((summary.heights[image], summary.widths[image])), 0
            assert self._merger is not None
            self._merger.add(number, tile.prediction)
            self._losses += tile.losses.astype(np.float64)
            if number == len(self._merger.windows) - 1:
                merged, self._merger, self.stand_in = self._merger.result(), None, None
                yield Predicted(image, self._losses, self._tiles.whole(image), merged)
            elif not tile.example_index:
                self.stand_in = tile


def first_of(batch: dict[str, tf.Tensor]) -> Example:
    return {name: value.numpy()[0] for name, value in batch.items()}


@dataclasses.dataclass
class ValidationState(MetricAccumulator):
    """The sums so far; and for a task in tiles, the image that is under way."""

    assembler: TileAssembler | None = None


@dataclasses.dataclass(frozen=True)
class Scorer:
    """Scores the logs of validation steps, example by example.

    Attributes:
        examples: The validation split as the model is given it: its images, or their tiles.
        postprocess: From a batch's outputs and its images' size to a prediction for each.
    """

    dataset: Dataset
    examples: Examples
    tiler: Tiler | None
    label_kinds: Declared
    postprocess: Callable[[Any, tuple[int, int]], Iterator[Example]]
    measure: Callable[[Example, Example], dict[str, Any]]
    observer: Observer | None

    @functools.cached_property
    def _origins(self) -> tuple[np.ndarray, np.ndarray]:
        """Each example's group, numbered in the order of their first examples, and whether it was seen."""
        _, firsts, groups = np.unique(self.dataset.groups("validation"), return_index=True, return_inverse=True)
        return np.argsort(np.argsort(firsts))[groups], self.dataset.seen("validation")

    def new_assembler(self) -> TileAssembler | None:
        return TileAssembler(self.tiler, self.examples) if self.tiler and isinstance(self.examples, Tiles) else None

    def add(self, state: ValidationState | None, layout: LogLayout, step_logs: dict[str, Any]) -> ValidationState:
        (groups, seen), scales = self._origins, dict(layout.scales)
        if state is None:
            unseen = MetricAccumulator(scales) if seen.any() else None
            state = ValidationState(scales, unseen=unseen, assembler=self.new_assembler())
        for index, table, example, prediction in self.predicted(layout, step_logs, state.assembler):
            origin = Origin(int(groups[index]), bool(seen[index]), count_labels(example, self.label_kinds))
            state.add(index, table, measures := self.measure(example, prediction), origin)
            if self.observer:
                loss, vector = float(state.loss_of(table)), _embedding_of(step_logs, index)
                self.observer.hear(Observed(index, example, prediction, loss, measures, vector))
        return state

    def predicted(
        self, layout: LogLayout, step_logs: dict[str, Any], assembler: TileAssembler | None
    ) -> Iterator[Predicted]:
        """The examples that a step finishes."""
        for logs in layout.per_replica(step_logs):
            yield from assembler.add(self._of_replica(logs)) if assembler else self._of_replica(logs)

    def _of_replica(self, logs: dict[str, Any]) -> Iterator[Predicted]:
        """Each real example or tile in one replica's logs, with its prediction. Neighbours of one size go together."""
        examples, indices, outputs = self.examples, logs["index"], logs["outputs"]
        heights, widths = examples.summary.heights, examples.summary.widths
        real = np.flatnonzero(indices != sampling.PADDING).tolist()
        for size, group in itertools.groupby(real, lambda place: (heights[indices[place]], widths[indices[place]])):
            while places := list(itertools.islice(group, max(1, _MOST_PIXELS_AT_ONCE // (size[0] * size[1])))):
                own = tf.nest.map_structure(functools.partial(np.take, indices=places, axis=0), outputs)
                for place, prediction in zip(places, self.postprocess(own, size), strict=True):
                    yield Predicted(int(indices[place]), logs["losses"][place], examples[indices[place]], prediction)
