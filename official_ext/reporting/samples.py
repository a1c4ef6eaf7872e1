"""A few predictions from a live model, cheaply: eager, in one batch, and on this process alone."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras

from official_ext.data.resizing import SizeLimit
from official_ext.data.source import Example, is_photograph
from official_ext.kinds.canvas import thumbnail
from official_ext.kinds.overlay import Overlay
from official_ext.serving import drawing
from official_ext.tasks import Task, image_ops

# At the input's resolution they are large, and nothing draws them.
_UNUSED_OUTPUTS = ("logits",)
_SIZE_FOR_DRAWING = SizeLimit(640, "longest")


@dataclasses.dataclass(frozen=True)
class Sample:
    """A validation example, and what the model makes of it."""

    name: str
    example: Example
    prediction: Example

    def overlays(self, task: Task) -> tuple[Overlay, Overlay]:
        """The truth and the prediction."""
        return Overlay.of_labels(self.example, task.label_kinds), Overlay.of_outputs(self.prediction, task.output_kinds)


@contextlib.contextmanager
def on_first_replica(model: tf_keras.Model) -> Iterator[None]:
    """Outside a replica, reading batch-norm statistics is an all-reduce, which only the chief would join."""
    strategy = model.distribute_strategy
    if strategy is tf.distribute.get_strategy():
        yield
        return
    with strategy.scope(), tf.distribute.ReplicaContext(strategy, replica_id_in_sync_group=0):
        yield


def _served(task: Task, model: tf_keras.Model, features: list[Any], sizes: list[Any]) -> Iterator[dict[str, tf.Tensor]]:
    """The served outputs of each batch of one, running the model once where their features stack."""
    stacks = all(tf.is_tensor(each) and each.shape == features[0].shape for each in features)
    for batch, own_sizes in [(tf.concat(features, 0), sizes)] if stacks else zip(features, zip(sizes), strict=True):
        outputs = image_ops.as_float32(task.inference_step(batch, model))
        for row, size in enumerate(own_sizes):
            own = tf.nest.map_structure(lambda tensor, row=row: tensor[row : row + 1], outputs)
            yield task.postprocess(own, tf.constant(size))


def _drawn_outputs(served: dict[str, tf.Tensor]) -> Example:
    return {name: value.numpy()[0] for name, value in served.items() if name not in _UNUSED_OUTPUTS}


def predict(task: Task, model: tf_keras.Model, indices: Sequence[int]) -> list[Sample]:
    """The model's predictions for those validation examples. Nothing is traced.

    The model sees each whole image, but a large one is kept only at a size for drawing, and so are its masks.
    """
    split = task.dataset["validation"]
    examples, features, sizes, predictions = [], [], [], []
    with on_first_replica(model):
        for index in indices:
            whole = split[index]
            examples.append(small := _SIZE_FOR_DRAWING.apply(whole, task.label_kinds) if task.input_size else whole)
            image = tf.constant(whole["image"][None])
            if type(task).serve is not Task.serve:
                predictions.append(_drawn_outputs(task.serve(model, image)))
                continue
            has_masks = any(np.shape(small[name]) != np.shape(whole[name]) for name in whole if name != "image")
            features.append(task.preprocess(image))
            sizes.append((small if has_masks else whole)["image"].shape[:2])
        if features:
            predictions = list(map(_drawn_outputs, _served(task, model, features, sizes)))
    return list(map(Sample, [split.summary.names[index] for index in indices], examples, predictions))


def thumbnails(images: Sequence[np.ndarray], side: int) -> list[np.ndarray]:
    """uint8 RGB pictures whose longer side is `side`. A small image keeps its square pixels."""
    if not is_photograph(images[0]):
        # Rasters are stretched together. Alone, a patch of calm water would be all noise.
        steps = [max(1, max(image.shape[:2]) // side) for image in images]
        images = [image[::step, ::step] for image, step in zip(images, steps, strict=True)]
        columns = [image.reshape(image.shape[0] * image.shape[1], 1, -1) for image in images]
        parts = np.split(drawing.picture(np.concatenate(columns)), np.cumsum(list(map(len, columns))))[:-1]
        images = [part.reshape(*image.shape[:2], 3) for part, image in zip(parts, images, strict=True)]
    return [thumbnail(image, side) for image in images]
