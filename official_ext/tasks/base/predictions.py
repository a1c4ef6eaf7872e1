"""Predictions for single validation examples, whole or from tiles: to score, audit, draw and check an export with."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import tensorflow as tf
import tf_keras

from official_ext.backbones import replay
from official_ext.backbones.base import POOLED, Backbone, coarsest
from official_ext.common.errors import UserError
from official_ext.data import sampling
from official_ext.data.images.resizing import SizeLimit
from official_ext.data.sampling import Tiles
from official_ext.data.source import Example
from official_ext.kinds import Resize, TileMerger, warp_labels
from official_ext.kinds.tiler import FLAG, Tiler
from official_ext.tasks.base import image_ops

EMBEDDINGS = "embeddings"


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
        logs[EMBEDDINGS] = features[POOLED] if POOLED in features else tf.reduce_mean(coarsest(features), axis=[1, 2])


def embedding_of(step_logs: dict[str, Any], index: int) -> np.ndarray | None:
    """An observed validation runs on one device, so its logs have one replica's values."""
    if EMBEDDINGS not in step_logs:
        return None
    return np.array(np.asarray(step_logs[EMBEDDINGS][0])[np.asarray(step_logs["index"][0]) == index][0], np.float32)


if TYPE_CHECKING:
    from official_ext.tasks.base.task import Task


class Predicted(NamedTuple):
    """A validation example, or a tile of one. `losses` is [terms, 2]: totals and weights."""

    example_index: int
    losses: np.ndarray
    example: Example
    prediction: Example


def tiler_of(task: Task) -> Tiler | None:
    """Raises UserError if the task is given a tile size, and cannot work in tiles."""
    settings = task.task_config
    if not settings.tile_size:
        return None
    if not task.input_size:
        fix = "Set task.patch_size instead." if hasattr(settings, "patch_size") else "Leave it out."
        raise UserError(f"{FLAG}: this model takes its input at full resolution already, at any size. {fix}")
    if not (task.packs_inputs and task.merges_scores):
        raise UserError(f"{FLAG}: this task has its own `build_inputs` or `aggregate_logs`, so it cannot be tiled.")
    return Tiler.of(settings.tile_size, settings.tile_overlap, task.input_size, task.output_kinds or ())


def tiles_of(task: Task, split: str) -> Tiles:
    """Training tiles overlap no more than they must, so that an epoch sees each pixel about once."""
    tiler = task.tiler
    assert tiler
    return Tiles(task.dataset[split], tiler.shape, 0 if split == "train" else tiler.overlap, task.label_kinds)


class Assembly:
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
        """It travels with its Tally to the other processes, once there is nothing more to add."""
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


if TYPE_CHECKING:
    from official_ext.tasks.base.task import Task

# Bounds the memory of full-resolution outputs while a batch is scored.
_MOST_PIXELS_AT_ONCE = 1 << 20
_SIZE_FOR_DRAWING = SizeLimit(640, "longest")


def first_of(batch: dict[str, tf.Tensor]) -> Example:
    return {name: value.numpy()[0] for name, value in batch.items()}


def of_batch(task: Task, logs: dict[str, Any]) -> Iterator[Predicted]:
    """Each real example or tile in one replica's logs, with its prediction. Neighbours of one size go together."""
    examples, indices, outputs = task.fed_examples("validation"), logs["index"], logs["outputs"]
    heights, widths = examples.summary.heights, examples.summary.widths
    real = np.flatnonzero(indices != sampling.PADDING).tolist()
    for size, group in itertools.groupby(real, lambda place: (heights[indices[place]], widths[indices[place]])):
        while places := list(itertools.islice(group, max(1, _MOST_PIXELS_AT_ONCE // (size[0] * size[1])))):
            own = tf.nest.map_structure(functools.partial(np.take, indices=places, axis=0), outputs)
            for place, prediction in zip(places, task.postprocess_for_scoring(own, size), strict=True):
                yield Predicted(int(indices[place]), logs["losses"][place], examples[indices[place]], prediction)


def for_drawing(task: Task, model: tf_keras.Model, indices: Sequence[int]) -> list[tuple[Example, Example]]:
    """Eager, and in one batch where the features stack.

    The model sees each whole image, but a large one is kept only at a size for drawing, and so are its masks.
    """
    if isinstance(tiles := task.fed_examples("validation"), Tiles):
        return [_merged_for_drawing(task, model, tiles, index) for index in indices]
    examples, features, sizes, served = [], [], [], []
    for index in indices:
        whole = task.dataset["validation"][index]
        examples.append(small := _SIZE_FOR_DRAWING.apply(whole, task.label_kinds) if task.input_size else whole)
        image = tf.constant(whole["image"][None])
        if not task.serves_through_hooks:
            served.append(_drawn(task, task.serve(model, image)))
            continue
        has_masks = any(np.shape(small[name]) != np.shape(whole[name]) for name in whole if name != "image")
        features.append(task.preprocess(image))
        sizes.append((small if has_masks else whole)["image"].shape[:2])
    stored = task.cached_features.validation if task.cached_features and features else None
    with replay.replaying(model, stored.features(indices) if stored else {}):
        served = served or [_drawn(task, each) for each in _served(task, model, features, sizes)]
    return list(zip(examples, served, strict=True))


def _merged_for_drawing(task: Task, model: tf_keras.Model, tiles: Tiles, index: int) -> tuple[Example, Example]:
    stored, numbers = task.cached_features.validation if task.cached_features else None, iter(tiles.of_image(index))

    def run(batch: list[np.ndarray]) -> list[Example]:
        own = list(itertools.islice(numbers, len(batch)))
        with replay.replaying(model, stored.features(own) if stored else {}):
            served = task.serve(model, tf.constant(np.stack(batch)))
        return [{name: value[row].numpy() for name, value in served.items()} for row in range(len(batch))]

    whole, tiler = tiles.whole(index), task.tiler
    assert tiler
    merged, small = tiler.predict(whole["image"], run), _SIZE_FOR_DRAWING.apply(whole, task.label_kinds)
    drawn = {name: merged[name] for kind in tiler.kinds for name in kind.output_fields if name in merged}
    drawn = warp_labels({**drawn, "image": whole["image"]}, Resize(small["image"].shape[:2]), tiler.kinds)
    return small, {name: value for name, value in drawn.items() if name != "image"}


def _drawn(task: Task, served: dict[str, tf.Tensor]) -> Example:
    # At the image's resolution the logits are large, so they are kept only for a kind that has them.
    unused = {"logits"}.difference(*(kind.output_fields for kind in task.output_kinds or ()))
    return first_of({name: value for name, value in served.items() if name not in unused})


def _served(task: Task, model: tf_keras.Model, features: list[Any], sizes: list[Any]) -> Iterator[dict[str, tf.Tensor]]:
    stacks = all(tf.is_tensor(each) and each.shape == features[0].shape for each in features)
    for batch, own_sizes in [(tf.concat(features, 0), sizes)] if stacks else zip(features, zip(sizes), strict=True):
        outputs = image_ops.as_float32(task.inference_step(batch, model))
        for row, size in enumerate(own_sizes):
            own = tf.nest.map_structure(lambda tensor, row=row: tensor[row : row + 1], outputs)
            yield task.postprocess(own, tf.constant(size))
