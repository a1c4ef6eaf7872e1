"""The one training step and the one validation step, with each loss term's mean over the global batch."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras

from official_ext import replica
from official_ext.backbones import replay
from official_ext.losses.base import Loss as Loss
from official_ext.tasks.base import image_ops

Losses = Mapping[str, Loss]
Labels = dict[str, tf.Tensor]
LossFunction = Callable[[Labels, Any], Losses]

TOTAL = "loss"


def summed_weights(terms: Losses) -> tf.Tensor:
    """[terms]: each term's weight on this replica."""
    return tf.stack([tf.reduce_sum(term.weights) for term in terms.values()])


def means(terms: Losses, weights: tf.Tensor) -> dict[str, tf.Tensor]:
    """Each term's total over its entry in `weights`; 0 where that is 0."""
    pairs = zip(terms.items(), tf.unstack(weights, len(terms)), strict=True)
    return {name: tf.math.divide_no_nan(tf.reduce_sum(term.total), weight) for (name, term), weight in pairs}


def combined(terms: Losses, values: Mapping[str, tf.Tensor]) -> tf.Tensor:
    return tf.add_n([term.scale * values[name] for name, term in terms.items() if term.scale])


def _forward(model: tf_keras.Model, features: tf.Tensor, labels: Labels) -> Any:
    keyed = replica.keyed(labels["key"]) if "key" in labels else contextlib.nullcontext()
    with keyed, replay.replaying(model, labels):
        return image_ops.as_float32(model(features, training=True))


def _split_tensor(tensor: tf.Tensor, parts: int) -> list[tf.Tensor]:
    """A GPU has no kernel that splits these integers, so their bits are split as floats."""
    if tensor.dtype not in (tf.int32, tf.int64):
        return tf.split(tensor, parts)
    bits = tf.bitcast(tensor, tf.float32 if tensor.dtype == tf.int32 else tf.float64)
    return [tf.bitcast(part, tensor.dtype) for part in tf.split(bits, parts)]


def _split(batch: Any, parts: int) -> list[Any]:
    if parts == 1:
        return [batch]
    pieces = [_split_tensor(tensor, parts) for tensor in tf.nest.flatten(batch)]
    return [tf.nest.pack_sequence_as(batch, list(part)) for part in zip(*pieces, strict=True)]


def _sum(total: Any, value: Any) -> Any:
    if isinstance(total, tf.IndexedSlices):
        # A sparse gradient stays sparse, as optimizers leave the rows that it does not name alone.
        rows, indices = tf.concat([total.values, value.values], 0), tf.concat([total.indices, value.indices], 0)
        return tf.IndexedSlices(rows, indices, total.dense_shape)
    return None if total is None else tf.add(total, value)


def _add(totals: Any, values: Any) -> Any:
    return values if totals is None else tf.nest.map_structure(_sum, totals, values)


def train_step(
    batch: tuple[tf.Tensor, Labels],
    model: tf_keras.Model,
    optimizer: Any,
    compute_losses: LossFunction,
    observe: Callable[[Labels, Any], None],
    parts: int,
    weight_decay: float,
) -> dict[str, tf.Tensor]:
    """Updates the model once, from this replica's share of the batch, taken in `parts` pieces.

    Returns the loss and its terms, such that their mean over the replicas is the global batch's value.
    """
    variables = model.trainable_variables
    scales_loss = isinstance(optimizer, tf_keras.mixed_precision.LossScaleOptimizer)
    # tf.distribute adds the replicas' gradients. Horovod averages them, and counts as one replica here.
    summed_over = tf.distribute.get_strategy().num_replicas_in_sync
    weights = logs = None
    gradients: Any = None
    if parts > 1:
        # Only the weights are read, so the graph drops this pass unless they depend on the outputs.
        with replay.replaying(model, batch[1]):
            whole = compute_losses(batch[1], image_ops.as_float32(model(batch[0], training=False)))
        weights = replica.sum_across(summed_weights(whole))
    for features, labels in _split(batch, parts):
        # A part waits for the one before, or they would all be in memory at once.
        with tf.control_dependencies([each for each in gradients or () if each is not None]):
            features = tf.identity(features)
        with tf.GradientTape() as tape:
            outputs = _forward(model, features, labels)
            terms = compute_losses(labels, outputs)
            if weights is None:
                weights = replica.sum_across(summed_weights(terms))
            values = means(terms, weights / replica.count())
            values[TOTAL] = combined(terms, values) + sum(model.losses) / parts
            objective = values[TOTAL] / summed_over
            objective = optimizer.get_scaled_loss(objective) if scales_loss else objective
        gradients, logs = _add(gradients, tape.gradient(objective, variables)), _add(logs, values)
        observe(labels, outputs)
    gradients = optimizer.get_unscaled_gradients(gradients) if scales_loss else gradients
    optimizer.apply_gradients(_decayed(gradients, variables, weight_decay / summed_over))
    return dict(logs or {})


def _decayed(gradients: Any, variables: Sequence[tf.Variable], rate: float) -> list[tuple[tf.Tensor, tf.Variable]]:
    pairs = [pair for pair in zip(gradients, variables, strict=True) if pair[0] is not None]
    if not rate:
        return pairs
    # Decay reaches every row of an embedding, so its sparse gradient becomes dense.
    return [
        (tf.convert_to_tensor(gradient) + rate * variable if variable.shape.rank > 1 else gradient, variable)
        for gradient, variable in pairs
    ]


@dataclasses.dataclass(frozen=True)
class LogLayout:
    """Carries a validation step's results to the host, which scores them example by example."""

    outputs: Any
    scales: dict[str, float]

    @classmethod
    def of(cls, outputs: Any, terms: Losses) -> "LogLayout":
        return cls(tf.nest.map_structure(lambda _: None, outputs), {name: term.scale for name, term in terms.items()})

    def pack(self, labels: Labels, outputs: Any, terms: Losses) -> dict[str, Any]:
        table = [tf.stack([term.total, term.weights], axis=1) for term in terms.values()]
        return {
            TOTAL: combined(terms, means(terms, summed_weights(terms))),
            "index": labels["index"],
            "losses": tf.stack(table, axis=1),
            "outputs": tf.nest.flatten(outputs),
        }

    def per_replica(self, logs: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """Each replica's logs in NumPy, from logs whose leaves are tuples over the replicas."""
        if not isinstance(logs["index"], tuple):
            logs = tf.nest.map_structure(lambda leaf: (leaf,), logs)
        for index, table, *outputs in zip(logs["index"], logs["losses"], *logs["outputs"], strict=True):
            packed = tf.nest.pack_sequence_as(self.outputs, [np.asarray(each) for each in outputs])
            yield {"index": np.asarray(index), "losses": np.asarray(table), "outputs": packed}
