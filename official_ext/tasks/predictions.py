"""A task's predictions for single validation examples: to score, to check an export against, and to draw."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf
import tf_keras

from official_ext.backbones import replay
from official_ext.data import order
from official_ext.data.resizing import SizeLimit
from official_ext.data.source import Example
from official_ext.data.tiles import Tiles
from official_ext.kinds import Resize, warp_labels
from official_ext.tasks import image_ops
from official_ext.tasks.tiled import Predicted

if TYPE_CHECKING:
    from official_ext.tasks.base import Task

# Bounds the memory of full-resolution outputs while a batch is scored.
_MOST_PIXELS_AT_ONCE = 1 << 20
_SIZE_FOR_DRAWING = SizeLimit(640, "longest")


def first_of(batch: dict[str, tf.Tensor]) -> Example:
    return {name: value.numpy()[0] for name, value in batch.items()}


def of_batch(task: Task, logs: dict[str, Any]) -> Iterator[Predicted]:
    """Each real example or tile in one replica's logs, with its prediction. Neighbours of one size go together."""
    examples, indices, outputs = task.fed_examples("validation"), logs["index"], logs["outputs"]
    heights, widths = examples.summary.heights, examples.summary.widths
    real = np.flatnonzero(indices != order.PADDING).tolist()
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
