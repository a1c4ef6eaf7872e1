"""A detector's branch for masks, and the task that has it.

As in YOLACT (Bolya et al., 2019), a mask is a weighted sum of maps that all objects share. Two more terms depend on the
place within the box, and so tell touching objects of one class apart: a coarse shape that the slot predicts, and a
vector at each pixel, which counts for the object if it points to the box's centre.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras
from official.core import task_factory

from official_ext import config, kinds
from official_ext.backbones import ConvNorm, resize
from official_ext.config import section, setting
from official_ext.kinds import instance_masks
from official_ext.losses import Loss, LossInputs
from official_ext.tasks import Example
from official_ext.tasks.detection import heads
from official_ext.tasks.detection.config import DetectionTaskConfig
from official_ext.tasks.detection.grid import Grid
from official_ext.tasks.detection.task import DetectionTask
from official_ext.tasks.instance_segmentation.targets import mask_targets

MASKS = kinds.InstanceMasks()

_SHAPE_SIDE = 8
# Training takes each mask at this many points a side.
_TRAINING_SIDE = 40
# Bounds the memory of the weighted sums, however many rows the outputs have.
_ROWS_AT_ONCE = 256


@dataclasses.dataclass
class MaskConfig(config.Config):
    """The branch that gives each object its mask."""

    filters: int = setting(32, "The shared maps that masks are made of, at half the neck's finest stride.", minimum=1)
    size: int = setting(64, "A predicted mask has this many cells a side, over its box.", minimum=8, maximum=256)
    samples: int = setting(48, "How many masks each input teaches, spread evenly over its objects.", minimum=1)
    loss_weight: float = setting(2.0, "The factor of their cross-entropy and Dice term.", minimum=0.001)


class MaskLayer(tf_keras.layers.Layer):
    """Gives `weights` [batch, slots, values], and `maps` [batch, rows, columns, filters + 2] that end in the vector."""

    takes_image = True

    def __init__(self, weights: tf_keras.layers.Layer, filters: int, stride: int) -> None:
        super().__init__(name="masks")
        self.slots, self._stride = weights, stride
        self.split = ConvNorm(4 * filters, 1, activation=None, name="split")
        self.edges = ConvNorm(filters, 1, name="edges")
        self.mix = ConvNorm(filters, name="mix")
        self.maps = tf_keras.layers.Conv2D(filters + 2, 1, name="maps")

    def call(self, maps: Sequence[tf.Tensor], images: tf.Tensor, training: bool | None = None) -> dict[str, tf.Tensor]:
        context = tf.nn.depth_to_space(self.split(maps[0], training=training), 2)
        blocks = tf.nn.space_to_depth(images, self._stride) if self._stride > 1 else images
        mixed = self.mix(context + self.edges(blocks, training=training), training=training)
        return {"weights": self.slots(maps, training=training), "maps": self.maps(mixed + context)}


def _places(windows: tf.Tensor, axis: int, side: int) -> tf.Tensor:
    """[windows, side]: the centres of their cells along one axis."""
    start, end = windows[:, axis : axis + 1], windows[:, axis + 2 : axis + 3]
    return start + (end - start) * ((np.arange(side, dtype=np.float32) + 0.5) / side)


def _interpolation(places: tf.Tensor, cells: int) -> tf.Tensor:
    """[windows, side, cells]: linear interpolation as a product, which every format has and a GPU repeats exactly."""
    at = tf.clip_by_value(places * cells - 0.5, 0.0, cells - 1.0)
    return tf.nn.relu(1 - tf.abs(at[:, :, None] - np.arange(cells, dtype=np.float32)))


def _from_maps(maps: tf.Tensor, weights: tf.Tensor, windows: tf.Tensor, side: int) -> tf.Tensor:
    """[batch * rows, side, side] logits, from `weights` [batch, rows, filters] and `windows` [batch, rows, 4]."""
    _, height, width, channels = maps.shape
    places = ((np.indices((height, width)).transpose(1, 2, 0) + 0.5) / (height, width)).astype(np.float32)
    # vector . (centre - place) / half a side, expanded so that it is one more weighted sum of maps.
    maps = tf.reshape(tf.concat([maps, maps[..., -2:] * places], axis=-1), [-1, height * width, channels + 2])
    gains = 2 / tf.maximum(windows[..., 2:] - windows[..., :2], np.array([2 / height, 2 / width], np.float32))
    weights = tf.concat([weights, gains * (windows[..., :2] + windows[..., 2:]) / 2, -gains], axis=-1)
    sums = tf.reshape(tf.matmul(weights, maps, transpose_b=True), [-1, height, width])
    flat = tf.reshape(windows, [-1, 4])
    down, across = (_interpolation(_places(flat, axis, side), cells) for axis, cells in enumerate((height, width)))
    return tf.matmul(tf.matmul(down, sums), across, transpose_b=True)


def _from_shapes(shapes: tf.Tensor, side: int) -> tf.Tensor:
    coarse = tf.reshape(shapes, [-1, _SHAPE_SIDE, _SHAPE_SIDE, 1])
    return tf.reshape(resize(coarse, (side, side)), [-1, side, side])


@dataclasses.dataclass(frozen=True)
class MaskBranch(heads.Branch):
    """A slot's values are its weights for the maps, then its coarse shape."""

    field: kinds.InstanceMasks
    settings: MaskConfig = dataclasses.field(default_factory=MaskConfig)

    @classmethod
    def of(cls, field: kinds.InstanceMasks, settings: MaskConfig) -> "MaskBranch":
        return cls(field, settings.filters + _SHAPE_SIDE**2, settings=settings)

    def layer(self, grid: Grid) -> MaskLayer:
        return MaskLayer(super().layer(grid), self.settings.filters, int(grid.strides[0]) // 2)

    def targets(self) -> Callable[[kinds.Instances, np.ndarray], Example]:
        return functools.partial(mask_targets, self.field, self.settings.samples, _TRAINING_SIDE)

    def _parts(self, logits: Any, grid: Grid) -> tuple[tf.Tensor, tf.Tensor]:
        """The maps and the slots' values, with static shapes."""
        batch, (rows, columns) = logits["maps"].shape[0] or -1, (2 * grid.shapes[0]).tolist()
        maps = tf.reshape(logits["maps"], [batch, rows, columns, self.settings.filters + 2])
        return maps, tf.reshape(logits["weights"], [batch, int(grid.starts[-1]), self.values])

    def loss(self, inputs: LossInputs) -> Loss:
        labels, side, (maps, values) = inputs.labels, _TRAINING_SIDE, self._parts(inputs.logits, inputs.grid)
        # A product, since the gradient of a gather is not repeatable on a GPU.
        picked = tf.matmul(tf.one_hot(labels["mask_slots"], values.shape[1]), values)
        weights, shapes = tf.split(picked, [self.settings.filters, _SHAPE_SIDE**2], axis=-1)
        logits = _from_maps(maps, weights, labels["mask_windows"], side) + _from_shapes(shapes, side)
        windows, truth = tf.reshape(labels["mask_windows"], [-1, 4]), tf.reshape(labels["mask_truth"], [-1, side, side])
        down, across = (tf.cast(tf.abs(_places(windows, axis, side) - 0.5) <= 0.5, tf.float32) for axis in (0, 1))
        in_view, probabilities = down[:, :, None] * across[:, None], tf.sigmoid(logits)

        def summed(values: tf.Tensor) -> tf.Tensor:
            return tf.reduce_sum(values * in_view, axis=[1, 2])

        entropy = summed(tf.nn.softplus(logits) - truth * logits) / (tf.reduce_sum(in_view, axis=[1, 2]) + 1)
        dice = 1 - (2 * summed(probabilities * truth) + 1) / (summed(probabilities + truth) + 1)
        known, losses = labels["mask_known"], tf.reshape(entropy + dice, [-1, self.settings.samples])
        return Loss(tf.reduce_sum(losses * known, axis=1), tf.reduce_sum(known, axis=1), self.settings.loss_weight)

    def decode(self, logits: Any, found: heads.Detections) -> tf.Tensor:
        """[batch, rows, size, size] probabilities, over each box and its margin."""
        side, rows, (maps, values) = self.settings.size, found.slots.shape[1], self._parts(logits, found.grid)
        weights, shapes = tf.split(found.gather(values), [self.settings.filters, _SHAPE_SIDE**2], axis=-1)
        origin, far = found.to_image(tf.zeros(2)), found.to_image(tf.ones(2))
        starts, ends = ((corner - origin) / (far - origin) for corner in tf.split(found.boxes, 2, axis=-1))
        margins = instance_masks.MARGIN * (ends - starts)
        windows = tf.concat([starts - margins, ends + margins], axis=-1)

        def of_image(arrays: Sequence[tf.Tensor]) -> tf.Tensor:
            own_maps, own_weights, own_windows = (each[None] for each in arrays)
            parts = [slice(first, first + _ROWS_AT_ONCE) for first in range(0, rows, _ROWS_AT_ONCE)]
            return tf.concat([_from_maps(own_maps, own_weights[:, at], own_windows[:, at], side) for at in parts], 0)

        if maps.shape[0] == 1:  # As for TFLite, which is spared the loop.
            sums = of_image([maps[0], weights[0], windows[0]])
        else:
            signature = tf.TensorSpec([rows, side, side], tf.float32)
            sums = tf.map_fn(of_image, (maps, weights, windows), parallel_iterations=1, fn_output_signature=signature)
        masks = tf.sigmoid(tf.reshape(sums, [-1, side, side]) + _from_shapes(shapes, side))
        return tf.reshape(masks, [maps.shape[0] or -1, rows, side, side])


@dataclasses.dataclass
class InstanceSegmentationConfig(DetectionTaskConfig):
    """Detection with a mask for each object."""

    masks: MaskConfig = section(MaskConfig)


@task_factory.register_task_cls(InstanceSegmentationConfig)
class InstanceSegmentationTask(DetectionTask):
    best_metric = "mask_AP"
    inference_keys = ("nms", "masks.size")
    label_kinds = output_kinds = (kinds.Boxes(fields=[MASKS]),)

    def __init__(self, params: InstanceSegmentationConfig, *args: Any, **kwargs: Any) -> None:
        self.branches = (MaskBranch.of(MASKS, params.masks), *type(self).branches)
        super().__init__(params, *args, **kwargs)
