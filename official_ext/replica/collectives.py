"""Sums across the replicas of a training step, whichever strategy runs it."""

import contextlib
from collections.abc import Iterator

import tensorflow as tf

from official_ext.common.logs import log


class Collectives:
    """The collectives of the current `tf.distribute` strategy. Other engines subclass it."""

    def __init__(self, sync_batch_norm: bool = True) -> None:
        self.sync_batch_norm = sync_batch_norm
        self.warned: set[str] = set()

    def count(self) -> int:
        return int(tf.distribute.get_strategy().num_replicas_in_sync)

    def sum_across(self, value: tf.Tensor) -> tf.Tensor:
        return tf.distribute.get_replica_context().all_reduce(tf.distribute.ReduceOp.SUM, value)


# Not thread-local: MirroredStrategy traces each replica in a thread of its own.
_stack = [Collectives()]


@contextlib.contextmanager
def using(collectives: Collectives) -> Iterator[None]:
    """Steps traced in this block use the given collectives."""
    _stack.append(collectives)
    try:
        yield
    finally:
        _stack.pop()


def is_inferring_shapes() -> bool:
    """Whether Keras is calling a layer only to learn its output's shape.

    A Sequential model does that again when it meets a new batch size: inside a step, and on one replica alone.
    """
    return not tf.executing_eagerly() and getattr(tf.compat.v1.get_default_graph(), "name", "").endswith(
        "_scratch_graph"
    )


def count() -> int:
    """The number of replicas that share each batch."""
    return _stack[-1].count()


def sum_across(value: tf.Tensor) -> tf.Tensor:
    """The sum of `value` over all replicas. It has a gradient, and every replica must call it."""
    return value if count() == 1 or is_inferring_shapes() else _stack[-1].sum_across(value)


def batch_norm_is_synchronised() -> bool:
    return _stack[-1].sync_batch_norm and count() > 1


def warn_once(message: str) -> None:
    """Once a run, however many layers and replicas ask."""
    if message not in _stack[-1].warned:
        _stack[-1].warned.add(message)
        log.warning("%s", message)
