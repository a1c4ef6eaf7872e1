"""A plan's batches as a `tf.data` set, and the compact form in which they travel to the device.

NumPy augments and labels each example, in worker processes or on threads. The task's TensorFlow `preprocess`, the
one that an export holds, then makes the features: here, or in the step that unpacks a `Packed` batch.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from official_ext.common import environment
from official_ext.common.errors import UserError
from official_ext.common.logs import log
from official_ext.data.loader.batch_plan import Batch, BatchPlan, EvaluationPlan, Row, TrainingPlan
from official_ext.data.workers.pool import Workers

Features = tuple[tf.Tensor, dict[str, tf.Tensor]]


_MOST_BATCHES_AT_ONCE = 8
# Of raw images. Each pixel is copied a few times, twice as float32, before it is shrunk.
_MOST_PIXELS_AT_ONCE = 1 << 25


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


class InputErrors:
    """What Python raised while it made a batch, of which TensorFlow passes on only the text."""

    def __init__(self) -> None:
        self._errors: list[Exception] = []

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._errors.append(error)
            raise

    @contextlib.contextmanager
    def unwrapping(self) -> Iterator[None]:
        """Raises the recorded error in place of TensorFlow's. Prefetching may have met it in an earlier block."""
        try:
            yield
        except tf.errors.OpError:
            if not self._errors:
                raise
            first, self._errors = self._errors[0], []
            raise first from None


def _warn_of_threads(reason: str) -> None:
    log.warning(
        "Batches are made on threads, which is slower: the task cannot be sent to worker processes (%s). Define it"
        " in a module or an --import file, with all its randomness from `draw`; or set task.train_data.num_workers=0.",
        reason.rstrip("."),
    )


@dataclasses.dataclass(frozen=True)
class Batcher:
    """Feeds plans to TensorFlow.

    Attributes:
        fixed_size: Whether `preprocess` and `targets` give the same shapes for images of any size.
        num_workers: How many of the `workers` make batches. With 0, threads of this process do.
        packs: Whether to give `Packed` batches, and not (features, labels).
        sparse_labels: The usual value of each label that is packed sparsely.
    """

    preprocess: Callable[[tf.Tensor], tf.Tensor]
    fixed_size: bool
    errors: InputErrors
    workers: Workers = dataclasses.field(default_factory=Workers)
    num_workers: int = 0
    packs: bool = False
    sparse_labels: Mapping[str, float] = dataclasses.field(default_factory=dict)

    def for_training(self, plan: TrainingPlan, augmented_size: tuple[int, int] | None = None) -> tf.data.Dataset:
        """`augmented_size` is that of all the images, where the task promises one."""
        probe = plan.first_row()
        # Known to be endless, so that a strategy does not ask at every step whether it has ended.
        numbers = tf.data.Dataset.counter(plan.numbers.start)
        return self._dataset(plan, numbers, probe, True, probe[0][..., 0].size, probe[0].shape[:2] == augmented_size)

    def for_evaluation(self, plan: EvaluationPlan) -> tf.data.Dataset:
        summary = plan.examples.summary
        sizes = set(zip(summary.heights, summary.widths, strict=True))
        numbers, most_pixels = tf.data.Dataset.range(len(plan.numbers)), max(map(math.prod, sizes))
        return self._dataset(plan, numbers, plan.first_row(), self.fixed_size, most_pixels, len(sizes) == 1)

    def _dataset(
        self, plan: BatchPlan, numbers: tf.data.Dataset, probe: Row, static: bool, most_pixels: int, one_size: bool
    ) -> tf.data.Dataset:
        """Large photographs are read and shrunk one at a time, and only then made into a batch."""
        (image, labels), batch_size = probe, plan.batch_size
        is_large = self.fixed_size and batch_size * most_pixels > _MOST_PIXELS_AT_ONCE
        # Raw images that take more room than their features are preprocessed here.
        is_raw = self.packs and (not self.fixed_size or (one_size and not (is_large and self._shrinks(image))))
        size = 1 if is_large and not is_raw else batch_size
        may_be_sparse = self.packs and static and size == batch_size
        usual = {name: value for name, value in self.sparse_labels.items() if may_be_sparse and name in labels}
        dtypes = {name: value.dtype for name, value in labels.items()} | {f"{name}@": np.int64 for name in usual}
        make, parallel = self._maker(plan, usual)
        if self.fixed_size and not is_raw:
            most = max(1, 2 * _MOST_PIXELS_AT_ONCE // (size * most_pixels))
            parallel = min(parallel, most if is_large else max(most, self.num_workers))

        def stacked(number: np.int64, first: np.int64) -> list[np.ndarray]:
            with self.errors.recording():
                made = make(int(number), range(first, first + size))
                if is_raw and static and (made.sizes != image.shape[:2]).any():
                    raise UserError(
                        f"The task's augment must give images of one size, {image.shape[:2]}, but gave"
                        f" {sorted(set(map(tuple, made.sizes.tolist())))}. Crop or resize them there."
                    )
                pixels = made.pixels.astype(image.dtype, casting="same_kind", copy=False)
                return [pixels, made.sizes, *(made.labels[name] for name in dtypes)]

        def shape_of(value: np.ndarray) -> Sequence[int | None]:
            varies = not static and value.ndim >= 2
            return [size, None, None, *value.shape[2:]] if varies else [size, *value.shape]

        def batch(number: tf.Tensor, first: tf.Tensor | int = 0) -> Packed | Features:
            types = list(map(tf.as_dtype, [image.dtype, np.int32, *dtypes.values()]))
            # A stateful function would make the whole input serial under runtime.deterministic.
            pixels, sizes, *values = tf.numpy_function(stacked, [number, first], types, stateful=False)
            sizes, named = tf.ensure_shape(sizes, [size, 2]), dict(zip(dtypes, values, strict=True))
            dense = {n: tf.ensure_shape(named[n], shape_of(like)) for n, like in labels.items() if n not in usual}
            if is_raw or not self.fixed_size:
                shape = image.shape if static else [sizes[0, 0], sizes[0, 1], image.shape[2]]
                images = tf.reshape(pixels, [size, *shape])
                inputs = {"images": images} if is_raw else {"features": self.preprocess(images)}
            else:
                inputs = {"features": self._features(pixels, sizes, image.shape)}
            sparse = {
                name: SparseLabel(
                    tf.ensure_shape(named[f"{name}@"], [None]),
                    tf.ensure_shape(named[name], [None]),
                    tf.constant(labels[name].dtype.type(value)),
                    tf.zeros([0, size, *labels[name].shape]),
                )
                for name, value in usual.items()
            }
            return Packed(inputs, dense, sparse) if self.packs else (inputs["features"], dense)

        options = tf.data.Options()
        options.autotune.enabled = False  # Keeps the memory to a known number of batches.
        options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
        if self.num_workers:
            # A call that waits for a worker holds a thread, which must not be one that the step needs.
            options.threading.private_threadpool_size = parallel + 1
        batch = tf.autograph.experimental.do_not_convert(batch)
        if size < batch_size:
            numbers = numbers.flat_map(lambda number: tf.data.Dataset.range(batch_size).map(lambda at: (number, at)))
        batches = numbers.map(batch, num_parallel_calls=parallel, deterministic=True)
        if size < batch_size:
            batches = batches.rebatch(batch_size, drop_remainder=True)
        return batches.prefetch(2).with_options(options)

    def _shrinks(self, image: np.ndarray) -> bool:
        features = tf.function(self.preprocess).get_concrete_function(tf.TensorSpec([1, *image.shape], image.dtype))
        return bool(image.nbytes > 4 * (features.output_shapes.num_elements() or 0))

    def _maker(self, plan: BatchPlan, usual: Mapping[str, float]) -> tuple[Callable[[int, range], Batch], int]:
        """The function that makes a batch, and how many calls of it should be under way."""
        here = functools.partial(plan.batch, usual=usual)
        if self.num_workers:
            remote = self.workers.function(here, self.num_workers, _warn_of_threads, plan.first_row_bytes)
            if remote is not here:
                # The spare calls keep the workers busy while a finished batch waits for an earlier one.
                return remote, self.num_workers + 1 + self.num_workers // 2
        # More threads than this only queue for Python's lock.
        return here, min(max(1, environment.usable_cores() // 2), _MOST_BATCHES_AT_ONCE)

    def _features(self, pixels: tf.Tensor, sizes: tf.Tensor, usual: Sequence[int]) -> tf.Tensor:
        """Preprocesses a batch at once where its images have the `usual` shape, and else one by one."""
        count, channels = sizes.shape[0], usual[2]

        def one_by_one() -> tf.Tensor:
            ends = tf.cumsum(tf.reduce_prod(tf.cast(sizes, tf.int64), axis=1))

            def one(place: tf.Tensor) -> tf.Tensor:
                height, width = sizes[place, 0], sizes[place, 1]
                own = pixels[ends[place] - tf.cast(height * width, tf.int64) : ends[place]]
                return self.preprocess(tf.reshape(own, [1, height, width, channels]))[0]

            return tf.map_fn(one, tf.range(count), fn_output_signature=tf.float32)

        at_once = tf.function(lambda flat: self.preprocess(tf.reshape(flat, [count, *usual])))
        features = tf.cond(tf.reduce_all(sizes == usual[:2]), lambda: at_once(pixels), one_by_one)
        return tf.ensure_shape(features, at_once.get_concrete_function(pixels).output_shapes)
