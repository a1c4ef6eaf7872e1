"""Turns a task's examples into batches: which plan to follow, and which processes make them."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from official_ext.common import environment
from official_ext.data.cache.features import TargetsWithFeatures
from official_ext.data.loader.batch_plan import EvaluationPlan, Shard, TrainingPlan
from official_ext.data.loader.batches import Batcher, InputErrors
from official_ext.data.sampling import Tiles
from official_ext.data.workers import pool
from official_ext.data.workers.pool import Workers

if TYPE_CHECKING:
    from official_ext.tasks.base.task import Task


def training_plan(task: Task, batch_size: int, steps: range, shard: Shard) -> TrainingPlan:
    examples, targets, augment = task.fed_examples("train"), task.targets, task.augment
    if task.cached_features:
        examples, targets = task.cached_features.train, TargetsWithFeatures(targets)
        augment = task.example_pipeline.augment_cached
    return TrainingPlan(examples, targets, batch_size, augment, task.task_config.seed, steps, shard)


def _evaluation_plan(task: Task, global_batch_size: int, shard: Shard) -> EvaluationPlan:
    examples, targets = task.fed_examples("validation"), task.targets
    tiles = examples if isinstance(examples, Tiles) else None
    if task.cached_features and task.cached_features.validation:
        examples, targets = task.cached_features.validation, TargetsWithFeatures(targets)
    return EvaluationPlan.of(examples, targets, global_batch_size, shard, task.input_size is not None, tiles)


def _num_workers(task: Task, params: Any) -> int:
    for count in (getattr(params, "num_workers", None), task.task_config.train_data.num_workers):
        if count is not None:
            return int(count)
    gpus = len(tf.config.get_visible_devices("GPU"))
    return pool.default_count(task.cores or environment.usable_cores(), gpus)


class Feeder:
    """What one task's training and validation inputs share: the worker processes, and the errors that they met."""

    def __init__(self) -> None:
        self.errors = InputErrors()

    @functools.cached_property
    def _workers(self) -> Workers:
        return Workers()

    def batches(self, task: Task, params: Any, context: tf.distribute.InputContext, packs: bool) -> tf.data.Dataset:
        """The split that `params` describes. With `packs`, in the compact form that `unpack_batch` undoes."""
        shard = Shard(context.input_pipeline_id, context.num_input_pipelines, context.num_replicas_in_sync)
        count, sparse = _num_workers(task, params), task.example_pipeline.sparse_labels
        batcher = Batcher(
            task.preprocess, task.input_size is not None, self.errors, self._workers, count, packs, sparse
        )
        if not params.is_training:
            return batcher.for_evaluation(_evaluation_plan(task, params.global_batch_size, shard))
        size = context.get_per_replica_batch_size(params.global_batch_size)
        plan = training_plan(task, size, task.remaining_steps, shard)
        return batcher.for_training(plan, task.input_size if task.augments_to_one_size else None)

    def close(self) -> None:
        if workers := self.__dict__.pop("_workers", None):
            workers.close()
