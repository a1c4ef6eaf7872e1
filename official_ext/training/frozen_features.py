"""Puts a run on cached features, where its config asks for that and they fit."""

import socket
import time
from typing import Any

import tf_keras

from official_ext.backbones import Weights
from official_ext.common.errors import UserError
from official_ext.common.logs import log
from official_ext.config import ExperimentConfig, keys
from official_ext.distribute.cluster import Cluster
from official_ext.tasks.base.feature_caching import FeatureCaching
from official_ext.tasks.base.interface import AnyTask
from official_ext.training import models
from official_ext.training.learner import Learner

_IS_CACHED, _SEEDS = "trains_on_cached_features", "views_seeded_by"


def _on_one_device(task: AnyTask, learner: Learner, cluster: Cluster) -> tf_keras.Model:
    """A float32 model with the run's backbone, which one process can call without the others."""
    if cluster.replicas == 1 and not cluster.is_asynchronous and learner.model.compute_dtype == "float32":
        return learner.model
    model = models.build_model(task)
    model.backbone.set_weights(learner.model.backbone.get_weights())
    return model


def plan(
    config: ExperimentConfig,
    task: AnyTask,
    learner: Learner,
    cluster: Cluster,
    metadata: dict[str, Any],
    validates: bool,
) -> FeatureCaching | None:
    """The features to train on, if any. `metadata` keeps the choice, because a resume must do as the start did."""
    if not keys.lookup(config, "task.feature_cache.views") or metadata.get(_IS_CACHED) is False:
        return None
    if not (config.task.init_checkpoint or Weights.named(keys.lookup(config, "task.model.backbone.pretrained"))):
        log.warning("The frozen backbone has no pretrained weights. Set task.freeze_backbone=false to train it.")
    caching = task.feature_caching(_on_one_device(task, learner, cluster), validates)
    # A run that began in format 2 has only the first of the two keys.
    if metadata.setdefault(_SEEDS, "position" if _IS_CACHED in metadata else "identity") == "position":
        caching.seed_by_position()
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
        return None
    log.info(
        "Training on the frozen backbone's cached features: %d view(s) of each image, %.2g GB.",
        caching.views,
        caching.size_gb,
    )
    return caching


def _shared(seconds: float, cluster: Cluster) -> float:
    """The time that work takes when the processes of each machine share it, from each one's estimate for all of it."""
    hosts = cluster.gather(socket.gethostname())
    return max(cluster.gather(seconds / hosts.count(socket.gethostname())))


def seconds_to_store(caching: FeatureCaching, cluster: Cluster) -> float:
    """An estimate, from a few images. What the cache already has costs nothing."""
    return _shared(sum(map(caching.seconds_for_view, range(caching.views))) + caching.seconds_for_validation(), cluster)


def store_within(
    config: ExperimentConfig, caching: FeatureCaching, cluster: Cluster, most: int, deadline: float
) -> tuple[int, float]:
    """Stores the planned views, then adds more, up to `most`, while each is likely to be done by `deadline`.

    Returns their number, and the seconds that a run will take to open them.
    """
    caching.store(cluster.rank)
    while caching.views < most:
        view_s = _shared(caching.seconds_for_view(caching.views), cluster)
        caching.views += 1
        fits = caching.needed_limit_gb <= config.task.data.cache_limit_gb
        if not all(cluster.gather(fits and time.monotonic() + view_s < deadline)):
            caching.views -= 1
            break
        caching.store(cluster.rank)
    began = time.monotonic()
    caching.store(cluster.rank)
    return caching.views, time.monotonic() - began
