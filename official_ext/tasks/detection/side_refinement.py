"""Box refinement for large objects: each side moves to where the object is seen to end.

A slot at the centre of a large object is far from its sides, and places them loosely. So the finest map also says, at
each cell, whether it shows an object. That is learned from boxes alone, by its projections onto the rows and the
columns, as in BoxInst (Tian et al., 2021). Lengths are cells of that map.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf
import tf_keras

from official_ext.losses import Loss
from official_ext.tasks.boxes import letterbox

NAME = "sides"

# As shares of the box's length: how far a side is looked for, how far off it usually is, and what is looked at beside.
_REACH, _USUAL_ERROR, _MARGIN = 0.3, 0.06, 0.1
# Over this last share of the reach, a move fades to nothing.
_FADE = 0.3
# Logits: the most that one row or column counts for, and one that outweighs all others.
_SUREST, _OVERRIDING = 4.0, 20.0
# Few large objects fit in an input, and the loss holds a map for each.
_MOST_BOXES = 16
_LOSS_WEIGHT = 2.0


class Foreground(tf_keras.layers.Layer):
    """Gives [batch, rows, columns, 2] logits on the finest map: one for the rows' projection, one for the columns'."""

    def __init__(self, name: str = NAME) -> None:
        super().__init__(name=name)
        start = tf_keras.initializers.RandomNormal(stddev=0.01)
        self.predictor = tf_keras.layers.Conv2D(2, 1, kernel_initializer=start, name="predictor")

    def call(self, maps: Sequence[tf.Tensor], training: bool | None = None) -> tf.Tensor:
        return self.predictor(maps[0])


def _covered(start: tf.Tensor, end: tf.Tensor, count: int) -> tf.Tensor:
    """[batch, boxes, count]: the share of each cell that lies between the two, which are [batch, boxes, 1]."""
    cells = np.arange(count, dtype=np.float32)
    return tf.nn.relu(tf.minimum(end, cells + 1) - tf.maximum(start, cells))


def _projections(logits: tf.Tensor, boxes: tf.Tensor) -> Iterator[tuple[tf.Tensor, tf.Tensor, tf.Tensor]]:
    """For the rows, then the columns: [batch, boxes, cells], the greatest logit across each box; its start; its end."""
    corners = tf.split(boxes, 4, axis=-1)
    for axis, own in enumerate(tf.unstack(logits, 2, axis=-1)):
        own = tf.transpose(own, [0, 2, 1]) if axis else own
        start, end = corners[1 - axis], corners[3 - axis]
        margin = _MARGIN * (end - start) + 0.5
        ceiling = _OVERRIDING * (2 * _covered(start - margin, end + margin, own.shape[2]) - 1)
        seen = tf.minimum(tf.expand_dims(own, 1), tf.expand_dims(ceiling, 2))
        yield tf.reduce_max(seen, axis=3), corners[axis], corners[axis + 2]


def loss(logits: tf.Tensor, labels: Mapping[str, tf.Tensor], stride: int) -> Loss:
    """The cross-entropy of the rows and columns in reach of each box. The labels are those of `anchor_free_targets`."""
    slots = tf.cast(labels["box_slots"], tf.int64)[:, :_MOST_BOXES, 0]
    boxes = tf.gather(tf.transpose(labels["slot_boxes"], [0, 2, 1]), tf.maximum(slots, 0), batch_dims=1) / stride
    centres, sides = tf.split(boxes, 2, axis=-1)
    is_box, totals, counts = tf.cast(slots >= 0, tf.float32)[..., None], [], []
    for profile, start, end in _projections(logits, tf.concat([centres - sides / 2, centres + sides / 2], axis=-1)):
        reach, count = _REACH * (end - start), profile.shape[2]
        counted = is_box * _covered(start - reach, end + reach, count)
        errors = tf.nn.softplus(profile) - _covered(start, end, count) * profile
        totals.append(tf.reduce_sum(errors * counted, axis=[1, 2]))
        counts.append(tf.reduce_sum(counted, axis=[1, 2]))
    return Loss(totals[0] + totals[1], tf.maximum(counts[0] + counts[1], 1), _LOSS_WEIGHT)


def _move(evidence: tf.Tensor, side: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
    """The mean move to a border between cells, where `evidence` is the log-likelihood of each.

    If the object seems to go on out of reach, as where another touches it, the side stays. No step is sudden, so that
    a rounding error cannot make a box jump.
    """
    moves, reach = np.arange(evidence.shape[2], dtype=np.float32) - side, _REACH * length
    spare = reach - tf.abs(moves)
    prior = -tf.abs(moves) / tf.maximum(_USUAL_ERROR * length, 1.0) - _OVERRIDING * tf.nn.relu(-1 - spare)
    trust = tf.clip_by_value(spare / (_FADE * reach + 1e-6), 0.0, 1.0)
    return tf.reduce_sum(tf.nn.softmax(evidence + prior) * trust * moves, axis=2, keepdims=True)


def refined(logits: tf.Tensor, boxes: tf.Tensor, image_size: tf.Tensor, size: Sequence[int]) -> tf.Tensor:
    """`boxes` are [batch, rows, 4], in fractions of the raw image. `size` is the input's. Rows of zeros stay so."""
    stride = size[0] / logits.shape[1]
    origin, next_cell = (letterbox.points_out(tf.fill([4], float(at)), image_size, size) for at in (0, stride))
    cell, starts, ends = next_cell - origin, [], []
    for profile, start, end in _projections(logits, (boxes - origin) / cell):
        count = profile.shape[2]
        # The sums before each border, as a product: not every export format has a cumulative sum.
        is_before = np.triu(np.ones((count, count + 1), np.float32), 1)
        sums = tf.matmul(tf.reshape(tf.clip_by_value(profile, -_SUREST, _SUREST), [-1, count]), is_before)
        sums = tf.reshape(sums, [-1, boxes.shape[1], count + 1])
        starts.append(_move(-sums, start, end - start))
        ends.append(_move(sums, end, end - start))
    return tf.clip_by_value(boxes + tf.concat([*starts, *ends], axis=-1) * cell, 0.0, 1.0)
