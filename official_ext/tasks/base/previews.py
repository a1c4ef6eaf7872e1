"""What the report and TensorBoard draw: a run's first batch, and predictions at a size for drawing."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras

from official_ext.backbones import replay
from official_ext.data.cache.features import without_features
from official_ext.data.images.resizing import SizeLimit
from official_ext.data.loader.batch_plan import Shard
from official_ext.data.sampling import Tiles
from official_ext.data.source import Example
from official_ext.kinds import Resize, warp_labels
from official_ext.tasks.base import image_ops
from official_ext.tasks.base.interface import AnyTask
from official_ext.tasks.base.predictions import first_of
from official_ext.tasks.base.task import Task

_SIZE_FOR_DRAWING = SizeLimit(640, "longest")


def first_batch(task: AnyTask, total_steps: int, limit: int) -> list[Example]:
    """The first examples of a run, augmented exactly as they were. Empty for a task that feeds itself."""
    if not isinstance(task, Task):
        return []
    plan = task.batch_inputs.training_plan(task.task_config.train_data.global_batch_size, range(total_steps), Shard())
    return [without_features(plan.augmented(0, place)[1]) for place in range(min(plan.batch_size, limit))]


def predictions(task: AnyTask, model: tf_keras.Model, indices: Sequence[int]) -> list[tuple[Example, Example]]:
    """Those validation examples with their predictions: eager, and in one batch where the features stack.

    The model sees each whole image, but a large one is kept only at a size for drawing, and so are its masks.
    """
    if not isinstance(task, Task):
        return []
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
