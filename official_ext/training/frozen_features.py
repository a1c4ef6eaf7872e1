"""Puts a run on cached features, where its config asks for that and they fit."""

import time
from typing import Any

import tf_keras

from official_ext.common.errors import UserError
from official_ext.common.logs import log
from official_ext.config import ExperimentConfig, keys
from official_ext.distribute.cluster import Cluster
from official_ext.tasks.interface import AnyTask
from official_ext.training import models
from official_ext.training.learner import Learner

_IS_CACHED = "trains_on_cached_features"


def _on_one_device(task: AnyTask, learner: Learner, cluster: Cluster) -> tf_keras.Model:
    """A float32 model with the run's backbone, which one process can call without the others."""
    if cluster.replicas == 1 and not cluster.is_asynchronous and learner.model.compute_dtype == "float32":
        return learner.model
    model = models.build_model(task)
    model.backbone.set_weights(learner.model.backbone.get_weights())
    return model


def attach(
    config: ExperimentConfig,
    task: AnyTask,
    learner: Learner,
    cluster: Cluster,
    metadata: dict[str, Any],
    validates: bool,
) -> AnyTask:
    """The task to train. `metadata` keeps whether the features fitted, because a resume must do as the start did."""
    if not keys.lookup(config, "task.feature_cache.views") or metadata.get(_IS_CACHED) is False:
        return task
    if not (config.task.init_checkpoint or keys.lookup(config, "task.model.backbone.pretrained")):
        log.warning("The frozen backbone has no pretrained weights. Set task.freeze_backbone=false to train it.")
    caching = task.feature_caching(_on_one_device(task, learner, cluster), validates)
    needed = caching.needed_limit_gb
    fits = all(cluster.gather(needed <= config.task.data.cache_limit_gb))
    if metadata.setdefault(_IS_CACHED, fits) and not fits:
        raise UserError(
            f"task.data.cache_limit_gb: this run trains on cached features, which need a limit of {needed:.3g} GB."
            " Raise it to resume."
        )
    if not fits:
        log.warning(
            "The backbone runs at every step, which is much slower: its features need task.data.cache_limit_gb=%.3g.",
            needed,
        )
        return task
    log.info(
        "Training on the frozen backbone's cached features: %d view(s) of each image, %.2g GB.",
        caching.views,
        caching.size_gb,
    )
    return task.with_features(caching.store(cluster.rank))


def cache_more_views(
    config: ExperimentConfig,
    task: AnyTask,
    learner: Learner,
    cluster: Cluster,
    view_s: float | None,
    most: int,
    deadline: float,
    validates: bool,
) -> tuple[int, float]:
    """Adds views to those that `attach` stored in `view_s` seconds, while each is likely to be done by `deadline`.

    Returns their number, up to `most`, and the seconds that a run will take to open them.
    """
    if view_s is None:
        return keys.lookup(config, "task.feature_cache.views") or 0, 0.0
    caching = task.feature_caching(_on_one_device(task, learner, cluster), validates)

    def store() -> float:
        began = time.monotonic()
        caching.store(cluster.rank)
        return time.monotonic() - began

    while caching.views < most:
        caching.views += 1
        fits = caching.needed_limit_gb <= config.task.data.cache_limit_gb
        if not all(cluster.gather(fits and time.monotonic() + view_s < deadline)):
            caching.views -= 1
            break
        view_s = store()
    return caching.views, store()
