"""A batch in the compact form in which it travels to the device, and the way back."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import tensorflow as tf

Features = tuple[tf.Tensor, dict[str, tf.Tensor]]


class SparseLabel(NamedTuple):
    """The `values` at some flat `places` of a label that is otherwise `usual`. `shape` is empty: [0, *its shape]."""

    places: tf.Tensor
    values: tf.Tensor
    usual: tf.Tensor
    shape: tf.Tensor


class Packed(NamedTuple):
    """`inputs` holds either the raw `images` or, where their sizes differ, the preprocessed `features`."""

    inputs: Mapping[str, tf.Tensor]
    labels: Mapping[str, tf.Tensor]
    sparse: Mapping[str, SparseLabel]


def _dense(label: SparseLabel) -> tf.Tensor:
    shape = label.shape.shape[1:]
    # On a GPU, the host would do this for int32.
    dtype = tf.int64 if label.values.dtype == tf.int32 else label.values.dtype
    flat = tf.fill([shape.num_elements()], tf.cast(label.usual, dtype))
    flat = tf.tensor_scatter_nd_update(flat, label.places[:, None], tf.cast(label.values, dtype))
    return tf.cast(tf.reshape(flat, shape), label.values.dtype)


def unpack(batch: Packed, preprocess: Callable[[tf.Tensor], tf.Tensor]) -> Features:
    # Grappler adds gradients in the order of their ops' names. The scope keeps those, and so the bits, as they are.
    with tf.name_scope("unpack_batch"):
        return _unpack(batch, preprocess)


def _unpack(batch: Packed, preprocess: Callable[[tf.Tensor], tf.Tensor]) -> Features:
    inputs, labels = dict(batch.inputs), dict(batch.labels)
    dense = {name: _dense(label) for name, label in batch.sparse.items()}
    if dense:
        # A strategy forgets the batch's size where any tensor's first axis varies.
        size = next(iter(dense.values())).shape[:1]
        inputs, labels = tf.nest.map_structure(
            lambda each: tf.ensure_shape(each, size + each.shape[1:]), (inputs, labels)
        )
    return preprocess(inputs["images"]) if "images" in inputs else inputs["features"], {**labels, **dense}
