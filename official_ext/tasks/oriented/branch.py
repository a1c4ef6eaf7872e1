"""The branch that predicts oriented boxes, and its loss.

No number that it predicts is an angle, so none jumps where the angle wraps round. A box's code is its centre's y and
x, the log of its size, its elongation (half the log of width over height) times the cosine and the sine of twice the
angle, and the cosine and the sine of four times the angle. A square has no elongation: the last two give its angle.
"""

import dataclasses
import functools
import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from official_ext.kinds import Instances
from official_ext.kinds.oriented_boxes import UNIT_CORNERS
from official_ext.losses import Loss, LossInputs
from official_ext.tasks import Example
from official_ext.tasks.detection import heads
from official_ext.tasks.detection.losses import with_class_weights
from official_ext.tasks.oriented import pipeline

CODE_SIZE = 7
# The first boxes are this many cells across.
_FIRST_CELLS = 4.0
# Beyond this elongation, about 1.8 to 1, the long side says more of the angle than the last two numbers do.
_CLEARLY_LONG = 0.3
_SQUARE_WEIGHT = 0.5
_LARGEST_LOG, _TINY = 10.0, 1e-6


def codes(logits: tf.Tensor, grid: heads.Grid) -> tf.Tensor:
    """[batch, slots, CODE_SIZE], in the input's pixels."""
    shift = np.zeros((len(grid.slot_strides), CODE_SIZE), np.float32)
    scale = np.ones_like(shift)
    scale[:, :2] = grid.slot_strides[:, None]
    shift[:, :2], shift[:, 2] = grid.slot_centres, np.log(_FIRST_CELLS * grid.slot_strides)
    return grid.with_static_slots(logits) * scale + shift


def _unit(cos: tf.Tensor, sin: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    length = tf.sqrt(cos * cos + sin * sin)
    return cos / length, sin / length


def rectangles(code: tf.Tensor) -> tf.Tensor:
    """[..., 6]: the centre's y and x, half the width, half the height, and the angle's cosine and sine.

    The angle is halved twice by algebra, since ONNX has no atan2.
    """
    y, x, size, long_cos, long_sin, cos, sin = tf.unstack(code, CODE_SIZE, axis=-1)
    trust = (long_cos * long_cos + long_sin * long_sin) / _CLEARLY_LONG**4
    cos, sin = cos + trust * (long_cos * long_cos - long_sin * long_sin), sin + trust * 2 * long_cos * long_sin
    length, sign = tf.sqrt(cos * cos + sin * sin), 2 * tf.cast(sin >= 0, tf.float32) - 1
    # The sum of the two half-angle formulas, each of which vanishes where the other is exact.
    cos, sin = _unit(length + cos + tf.abs(sin) + _TINY, sin + sign * (length - cos))
    elongation = long_cos * cos + long_sin * sin
    logs = (tf.clip_by_value(size + each * elongation, -_LARGEST_LOG, _LARGEST_LOG) for each in (1, -1))
    return tf.stack([y, x, *(tf.exp(each) / 2 for each in logs), *_unit(cos + 1, sin)], axis=-1)


def corners(boxes: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The y and the x, each [..., 4], of the corners of `rectangles`, clockwise from the top left."""
    y, x, width, height, cos, sin = tf.split(boxes, 6, axis=-1)
    across, down = width * UNIT_CORNERS.real.astype(np.float32), height * UNIT_CORNERS.imag.astype(np.float32)
    return y + across * sin + down * cos, x + across * cos - down * sin


def errors(code: tf.Tensor, truth: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """How far each code is from a row of `pipeline.field_targets`; and how far its angle is, if that is a square.

    The first is measured along the true box's own sides, as shares of them, so that it is near -log(IoU).
    """
    y, x, size, long_cos, long_sin, square_cos, square_sin = tf.unstack(code, CODE_SIZE, axis=-1)
    true_y, true_x, log_width, log_height, cos, sin = tf.unstack(truth, 6, axis=-1)
    cos2, sin2 = cos * cos - sin * sin, 2 * cos * sin
    elongation, skew = long_cos * cos2 + long_sin * sin2, long_sin * cos2 - long_cos * sin2
    log_aspect = tf.abs(log_width - log_height) + 1e-3
    # A turn costs a long box more of its overlap. For a square, this factor makes all directions alike.
    leverage = (tf.exp(log_aspect) - tf.exp(-log_aspect)) / (2 * log_aspect)
    squares = [
        tf.square(2 * ((x - true_x) * cos + (y - true_y) * sin) * tf.exp(-log_width)),
        tf.square(2 * ((y - true_y) * cos - (x - true_x) * sin) * tf.exp(-log_height)),
        tf.square(size + elongation - log_width),
        tf.square(size - elongation - log_height),
        tf.square(skew) * (1 + tf.square(leverage)),
    ]
    turn = tf.square(square_cos - (cos2 * cos2 - sin2 * sin2)) + tf.square(square_sin - 2 * cos2 * sin2)
    return tf.sqrt(sum(squares) + _TINY), tf.sqrt(turn + _TINY) * tf.exp(-log_aspect)


@dataclasses.dataclass(frozen=True)
class OrientedBranch(heads.Branch):
    """`size` is the input's height and width, and `weight` the factor of the loss."""

    values: int = CODE_SIZE
    size: tuple[int, ...] = dataclasses.field(kw_only=True)
    weight: float = dataclasses.field(default=1.0, kw_only=True)

    def targets(self) -> Callable[[Instances, np.ndarray], Example]:
        return functools.partial(pipeline.field_targets, self.field.name, self.size)

    def _errors(self, inputs: LossInputs) -> tuple[tf.Tensor, tf.Tensor]:
        return errors(codes(inputs.logits, inputs.grid), inputs.labels[f"slot_{self.field.name}"])

    def quality(self, inputs: LossInputs) -> tf.Tensor:
        distance, turn = self._errors(inputs)
        # A square that is turned by 45 degrees has a `turn` of 2, and an IoU of the root of a half.
        return tf.exp(-distance - turn * math.log(2) / 4)

    def loss(self, inputs: LossInputs) -> Loss:
        (distance, turn), known = self._errors(inputs), inputs.labels[f"slot_{self.field.name}_known"][..., 0]
        losses = with_class_weights((tf.math.log1p(distance) + _SQUARE_WEIGHT * turn) * known, inputs)
        return Loss(tf.reduce_sum(losses, axis=1), tf.reduce_sum(known, axis=1), self.weight)

    def decode(self, logits: tf.Tensor, found: heads.Detections) -> tf.Tensor:
        """Suppression has already voted on the boxes."""
        points = tf.stack(corners(found.voted[self.field.output_name]), axis=-1)
        return found.to_image(points / np.array(self.size, np.float32))
