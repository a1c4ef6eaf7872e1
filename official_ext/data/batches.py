"""Examples as `tf.data` batches of (features, labels).

NumPy augments and labels each example; the task's TensorFlow `preprocess`, the one that an export
holds, then makes the features. The labels gain `index`, the example's index or PADDING, and in
training `key`, for `replica.keyed`.
"""

import contextlib
import dataclasses
import operator
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from official_ext.common import environment
from official_ext.data import order
from official_ext.data.examples import Examples
from official_ext.data.source import Example

Row = tuple[np.ndarray, Example]

_MOST_BATCHES_AT_ONCE = 8
# Of raw images. Each pixel is copied a few times, twice as float32, before it is shrunk.
_MOST_PIXELS_AT_ONCE = 1 << 25
_failures: list[Exception] = []


@contextlib.contextmanager
def original_errors() -> Iterator[None]:
    """Raises what Python raised while it made a batch, in place of TensorFlow's wrapping of it."""
    try:
        yield
    except tf.errors.OpError:
        if _failures:
            raise _failures[0] from None
        raise
    finally:
        _failures.clear()


@dataclasses.dataclass(frozen=True)
class Batcher:
    """Makes one split's batches.

    Attributes:
        fixed_size: Whether `preprocess` and `targets` give the same shapes for images of any size.
    """

    examples: Examples
    preprocess: Callable[[tf.Tensor], tf.Tensor]
    targets: Callable[[Example], Example]
    fixed_size: bool

    def for_training(
        self,
        augment: Callable[[Example, order.Draw], Example],
        seed: int,
        steps: range,
        global_batch_size: int,
        context: tf.distribute.InputContext,
    ) -> tf.data.Dataset:
        """Endless batches from `steps.start` on, for each of this pipeline's replicas in turn."""
        size = context.get_per_replica_batch_size(global_batch_size)
        local = context.num_replicas_in_sync // context.num_input_pipelines

        def row(step: int, place: int) -> Row:
            index = order.training_index(seed, step * global_batch_size + place, len(self.examples))
            example = augment(self.examples[index], order.Draw.at(seed, step, place, steps.stop, self.examples))
            return self._row(example, index, key=np.array([seed, step, place], np.int64))

        def row_of_batch(number: int, place: int) -> Row:
            step, replica = divmod(number, local)
            return row(step, (context.input_pipeline_id * local + replica) * size + place)

        numbers, probe = tf.data.Dataset.range(steps.start * local, np.iinfo(np.int64).max), row(0, 0)
        return self._dataset(numbers, row_of_batch, probe, size, static=True, most_pixels=probe[0][..., 0].size)

    def for_evaluation(self, global_batch_size: int, context: tf.distribute.InputContext) -> tf.data.Dataset:
        """This pipeline's share of one pass. Every replica gets the same number of full batches."""
        replicas = context.num_replicas_in_sync
        size = -(-min(global_batch_size, len(self.examples)) // replicas)
        batches = order.evaluation_batches(self.examples, size, replicas, mix_sizes=self.fixed_size)
        mine = batches[context.input_pipeline_id :: context.num_input_pipelines]

        def row_of_batch(number: int, place: int) -> Row:
            index = int(mine[number, place])
            filler = max(int(mine[number, 0]), 0)
            return self._row(self.examples[filler if index == order.PADDING else index], index)

        numbers, probe = tf.data.Dataset.range(len(mine)), self._row(self.examples[0], 0)
        most_pixels = max(map(operator.mul, self.examples.summary.heights, self.examples.summary.widths))
        return self._dataset(numbers, row_of_batch, probe, size, static=self.fixed_size, most_pixels=most_pixels)

    def _row(self, example: Example, index: int, **extra: np.ndarray) -> Row:
        labels = {name: np.asarray(value) for name, value in self.targets(example).items()}
        return example["image"], {**labels, "index": np.array(index, np.int64), **extra}

    def _dataset(
        self,
        numbers: tf.data.Dataset,
        row_of_batch: Callable[[int, int], Row],
        probe: Row,
        batch_size: int,
        static: bool,
        most_pixels: int,
    ) -> tf.data.Dataset:
        """Large photographs are read and shrunk one at a time, and only then made into a batch."""
        image, labels = probe
        size = 1 if self.fixed_size and batch_size * most_pixels > _MOST_PIXELS_AT_ONCE else batch_size

        def stacked(number: np.int64, first: np.int64) -> list[np.ndarray]:
            try:
                rows = [row_of_batch(int(number), place) for place in range(first, first + size)]
                images, targets = zip(*rows, strict=True)
                # Images may differ in size, so they travel as one list of pixels.
                pixels = np.concatenate([each.reshape(-1, each.shape[2]) for each in images], dtype=image.dtype)
                sizes = np.array([each.shape[:2] for each in images], np.int32)
                return [pixels, sizes, *(np.stack([each[name] for each in targets]) for name in labels)]
            except Exception as error:
                _failures.append(error)
                raise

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
