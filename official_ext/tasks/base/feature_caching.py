"""Runs a model's frozen backbone by itself, and stores its features if they fit in the cache."""

import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras

from official_ext import replica
from official_ext.backbones import Backbone, replay
from official_ext.common.errors import UserError
from official_ext.config import TaskConfig
from official_ext.data.cache.features import PREFIX, CachedFeatures, Extractor, FeatureCache, Views
from official_ext.data.examples import Examples
from official_ext.data.source import Example
from official_ext.data.workers import threads

_PIXELS_AT_ONCE = 1 << 19
_PROBE_SIZE = (45, 61)
_TRACED_BATCH = 4  # Batch norm warns of a smaller one.
SHARE_OF_THE_LIMIT = 0.5  # The rest of the cache's limit is left to the decoded images.


def _refuse(reason: str) -> UserError:
    return UserError(f"task.feature_cache.views: {reason}, so its features cannot be cached. Set it to 0.")


def _needed_inputs(function: Any) -> set[str]:
    """The names of the ops that a traced function's outputs depend on."""
    found, pending = set(), [tensor.op for tensor in function.outputs]
    while pending:
        if (op := pending.pop()).name not in found:
            found.add(op.name)
            pending += [tensor.op for tensor in op.inputs]
    return found


class FrozenBackbone:
    """The part of a float32 model on one device that leads from raw images to its backbone's features.

    Attributes:
        values_per_image: The numbers that are stored for one image: only the outputs that the model uses.
    """

    def __init__(
        self, model: tf_keras.Model, preprocess: Callable[[tf.Tensor], tf.Tensor], image: tf.TensorSpec
    ) -> None:
        if not isinstance(getattr(model, "backbone", None), Backbone):
            raise _refuse("this model has no registered backbone")
        self._model, self._image = model, image
        self._preprocess = tf.function(preprocess).get_concrete_function(tf.TensorSpec([1, *image.shape], image.dtype))
        shape = self._preprocess.output_shapes
        if not (isinstance(shape, tf.TensorShape) and shape.is_fully_defined()):
            raise _refuse("this model's input has no one size")
        self._batch_size = max(1, _PIXELS_AT_ONCE // shape[1:3].num_elements())
        inputs = tf.TensorSpec([None, *shape[1:]])
        self._features = tf.function(self._record, autograph=False).get_concrete_function(inputs)
        shapes = {name: each[1:] for name, each in self._features.output_shapes.items()}
        self._used = self._used_outputs(shape, shapes)
        self.values_per_image = sum(shapes[name].num_elements() for name in self._used)

    def _record(self, inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        # Through the whole model, which may change the images first. What follows the backbone is pruned.
        with replay.recording(self._model) as calls:
            self._model(inputs, training=False)
        if len(calls) != 1:
            raise _refuse(f"this model calls its backbone {len(calls)} times")
        return {PREFIX + name: value for name, value in calls[0].items()}

    def _used_outputs(self, input_shape: tf.TensorShape, shapes: dict[str, tf.TensorShape]) -> list[str]:
        def outputs(inputs: tf.Tensor, *features: tf.Tensor) -> Any:
            labels = dict(zip(shapes, features, strict=True))
            with replay.replaying(self._model, labels), replica.keyed(tf.zeros([_TRACED_BATCH, 3], tf.int64)):
                return [self._model(inputs, training=training) for training in (False, True)]

        specs = [tf.TensorSpec([_TRACED_BATCH, *shape]) for shape in (input_shape[1:], *shapes.values())]
        traced = tf.function(outputs, autograph=False).get_concrete_function(*specs)
        needed = _needed_inputs(traced)
        return [name for name, tensor in zip(shapes, traced.inputs[1:], strict=False) if tensor.op.name in needed]

    def _extract(self, images: Iterable[np.ndarray], batch_size: int = 1) -> Iterator[Example]:
        def of_batch(batch: list[np.ndarray]) -> list[Example]:
            features = self._features(tf.concat([self._preprocess(tf.constant(image[None])) for image in batch], 0))
            rows = zip(*(features[name].numpy() for name in self._used), strict=True)
            return [dict(zip(self._used, values, strict=True)) for values in rows]

        pending = iter(images)
        batches = iter(lambda: list(itertools.islice(pending, batch_size)), [])
        # One small image does not keep all the cores busy.
        is_small = batch_size < self._batch_size
        return itertools.chain.from_iterable(
            threads.in_order(of_batch, batches, items_per_job=1) if is_small else map(of_batch, batches)
        )

    def extractor(self, is_batched: bool = False) -> Extractor:
        """Its identity is the weights and the features of a probe image, which show any change of code or settings.

        On a CPU, an image's place in a batch changes the last bits of its features. So each image goes through alone,
        and a cache that was filled in several rounds holds the same bits as one that is made again.
        """
        digest = hashlib.sha256(repr(self._used).encode())
        probe = np.random.default_rng(0).integers(0, 256, (*_PROBE_SIZE, self._image.shape[2]))
        features = next(self._extract([probe.astype(self._image.dtype.as_numpy_dtype)]))
        for values in [*self._model.backbone.get_weights(), *features.values()]:
            digest.update(np.ascontiguousarray(values).data)
        is_alone = not (is_batched or tf.config.get_visible_devices("GPU"))
        extract = self._extract if is_alone else functools.partial(self._extract, batch_size=self._batch_size)
        return Extractor(digest.hexdigest(), extract, is_batched)


class FeatureCaching:
    """One run's features, not yet stored."""

    def __init__(
        self, backbone: FrozenBackbone, train: Views, validation: Examples | None, settings: TaskConfig
    ) -> None:
        self._backbone, self._views, self._validation, self._data = backbone, train, validation, settings.data
        self.views: int = settings.feature_cache.views

    def seed_by_position(self) -> None:
        """Makes the features those of format 2: an example's position seeds its views, which are taken in batches."""
        self._views = dataclasses.replace(self._views, by_position=True)

    @property
    def size_gb(self) -> float:
        values = self._backbone.values_per_image
        view = 2 * values + sum(each.nbytes for each in self._views(0).values())
        return float(self.views * len(self._views.examples) * view + 4 * values * len(self._validation or ())) / 1e9

    @property
    def needed_limit_gb(self) -> float:
        return self.size_gb / SHARE_OF_THE_LIMIT

    @functools.cached_property
    def _extractor(self) -> Extractor:
        return self._backbone.extractor(is_batched=self._views.by_position)

    def _cache(self, rank: int = 0) -> FeatureCache:
        return FeatureCache(self._data.cache_dir, self._data.cache_limit_gb, self._extractor, rank)

    def store(self, rank: int = 0, limit: int | None = None) -> CachedFeatures:
        """With a `limit`, so many images of each split stand in for the rest. That serves only to time a step."""
        cache, validation = self._cache(rank), self._validation
        train = cache.for_training(self._views, self.views, limit)
        return CachedFeatures(train, None if validation is None else cache.for_validation(validation, limit))

    def seconds_for_view(self, view: int) -> float:
        """An estimate of the backbone's time for those images of one view that are not cached yet."""
        count = len(self._views.examples)
        return self._cache().estimate("training", lambda index: self._views(view * count + index), count)

    def seconds_for_validation(self) -> float:
        examples = self._validation
        return 0.0 if examples is None else self._cache().estimate("validation", examples.__getitem__, len(examples))
