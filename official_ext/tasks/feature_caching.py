"""Decides whether a task's features fit in the cache, and stores them."""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING

import tf_keras

from official_ext.data.feature_cache import CachedFeatures, Extractor, FeatureCache, Views
from official_ext.tasks.feature_extraction import FrozenBackbone

if TYPE_CHECKING:
    from official_ext.tasks.base import Task

# The rest of the limit is left to the decoded images.
_SHARE_OF_THE_LIMIT = 0.5


class FeatureCaching:
    """One run's features, not yet stored. `model` is in float32, on one device."""

    def __init__(self, task: Task, model: tf_keras.Model, validates: bool) -> None:
        self._task, self._views = task, Views(task.fed_examples("train"), task.augment)
        self._validation = task.fed_examples("validation") if validates else None
        self._backbone = FrozenBackbone(model, task.preprocess, task.served_input())
        self.views: int = task.task_config.feature_cache.views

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
        return self.size_gb / _SHARE_OF_THE_LIMIT

    @functools.cached_property
    def _extractor(self) -> Extractor:
        return self._backbone.extractor(is_batched=self._views.by_position)

    def _cache(self, rank: int = 0) -> FeatureCache:
        data = self._task.task_config.data
        return FeatureCache(data.cache_dir, data.cache_limit_gb, self._extractor, rank)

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
