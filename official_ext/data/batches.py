"""A plan's batches as a `tf.data` set of (features, labels).

NumPy augments and labels each example; the task's TensorFlow `preprocess`, the one that an export
holds, then makes the features.
"""

import contextlib
import dataclasses
import operator
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from official_ext.common import environment
from official_ext.data.batch_plan import BatchPlan, EvaluationPlan, Row, TrainingPlan

_MOST_BATCHES_AT_ONCE = 8
# Of raw images. Each pixel is copied a few times, twice as float32, before it is shrunk.
_MOST_PIXELS_AT_ONCE = 1 << 25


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


@dataclasses.dataclass(frozen=True)
class Batcher:
    """Feeds plans to TensorFlow.

    Attributes:
        fixed_size: Whether `preprocess` and `targets` give the same shapes for images of any size.
    """

    preprocess: Callable[[tf.Tensor], tf.Tensor]
    fixed_size: bool
    errors: InputErrors

    def for_training(self, plan: TrainingPlan) -> tf.data.Dataset:
        probe = plan.first_row()
        return self._dataset(plan, probe, static=True, most_pixels=probe[0][..., 0].size)

    def for_evaluation(self, plan: EvaluationPlan) -> tf.data.Dataset:
        summary = plan.examples.summary
        most_pixels = max(map(operator.mul, summary.heights, summary.widths))
        return self._dataset(plan, plan.first_row(), static=self.fixed_size, most_pixels=most_pixels)

    def _dataset(self, plan: BatchPlan, probe: Row, static: bool, most_pixels: int) -> tf.data.Dataset:
        """Large photographs are read and shrunk one at a time, and only then made into a batch."""
        (image, labels), batch_size = probe, plan.batch_size
        size = 1 if self.fixed_size and batch_size * most_pixels > _MOST_PIXELS_AT_ONCE else batch_size

        def stacked(number: np.int64, first: np.int64) -> list[np.ndarray]:
            with self.errors.recording():
                made = plan.batch(int(number), range(first, first + size))
                pixels = made.pixels.astype(image.dtype, casting="same_kind", copy=False)
                return [pixels, made.sizes, *(made.labels[name] for name in labels)]

        def shape_of(value: np.ndarray) -> Sequence[int | None]:
            varies = not static and value.ndim >= 2
            return [size, None, None, *value.shape[2:]] if varies else [size, *value.shape]

        def batch(number: tf.Tensor, first: tf.Tensor | int = 0) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
            dtypes = map(tf.as_dtype, [image.dtype, np.int32, *(value.dtype for value in labels.values())])
            pixels, sizes, *values = tf.numpy_function(stacked, [number, first], list(dtypes))
            features = self._features(pixels, tf.ensure_shape(sizes, [size, 2]), image.shape, static)
            named = zip(labels.items(), values, strict=True)
            return features, {name: tf.ensure_shape(value, shape_of(like)) for (name, like), value in named}

        # More threads than this only queue for Python's lock.
        parallel = min(max(1, environment.usable_cores() // 2), _MOST_BATCHES_AT_ONCE)
        options = tf.data.Options()
        options.autotune.enabled = False  # Keeps the memory to a known number of batches.
        options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
        batch = tf.autograph.experimental.do_not_convert(batch)
        numbers = tf.data.Dataset.range(plan.numbers.start, plan.numbers.stop)
        if size < batch_size:
            numbers = numbers.flat_map(lambda number: tf.data.Dataset.range(batch_size).map(lambda at: (number, at)))
        if self.fixed_size:
            parallel = min(parallel, max(1, 2 * _MOST_PIXELS_AT_ONCE // (size * most_pixels)))
        batches = numbers.map(batch, num_parallel_calls=parallel, deterministic=True)
        if size < batch_size:
            batches = batches.rebatch(batch_size, drop_remainder=True)
        return batches.prefetch(2).with_options(options)

    def _features(self, pixels: tf.Tensor, sizes: tf.Tensor, usual: Sequence[int], static: bool) -> tf.Tensor:
        """Preprocesses a batch at once where its images have the `usual` shape, and else one by one."""
        count, channels = sizes.shape[0], usual[2]
        if not self.fixed_size:
            shape = usual if static else [sizes[0, 0], sizes[0, 1], channels]
            return self.preprocess(tf.reshape(pixels, [count, *shape]))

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
