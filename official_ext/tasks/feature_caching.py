"""Decides whether a task's features fit in the cache, and stores them."""

from __future__ import annotations

from typing import TYPE_CHECKING

import tf_keras

from official_ext.data.feature_cache import CachedFeatures, FeatureCache, Views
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

    @property
    def size_gb(self) -> float:
        values = self._backbone.values_per_image
        view = 2 * values + sum(each.nbytes for each in self._views(0).values())
        return float(self.views * len(self._views.examples) * view + 4 * values * len(self._validation or ())) / 1e9

    @property
    def needed_limit_gb(self) -> float:
        return self.size_gb / _SHARE_OF_THE_LIMIT

    def store(self, rank: int = 0) -> CachedFeatures:
        data = self._task.task_config.data
        cache = FeatureCache(data.cache_dir, data.cache_limit_gb, self._backbone.extractor(), rank)
        train = cache.for_training(self._views, self.views)
        return CachedFeatures(train, None if self._validation is None else cache.for_validation(self._validation))
