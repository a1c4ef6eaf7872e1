"""Turns a task's examples into batches: the pipeline's label swaps, the plan, and the processes that follow it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from official_ext import kinds
from official_ext.common import environment
from official_ext.common.errors import UserError, suggest
from official_ext.config import TaskConfig, auto, keys
from official_ext.data.augment.operations import LabelSwaps
from official_ext.data.augment.pipeline import Pipeline
from official_ext.data.cache.features import CachedFeatures, TargetsWithFeatures
from official_ext.data.examples import Examples
from official_ext.data.loader.batch_plan import EvaluationPlan, Shard, TrainingPlan
from official_ext.data.loader.batches import Batcher, InputErrors
from official_ext.data.sampling import Tiles
from official_ext.data.workers import pool
from official_ext.data.workers.pool import Workers

KINDS_WITH_CLASSES = (kinds.Class, kinds.MultiLabel, kinds.Mask, kinds.Boxes)
SWAPS = {auto.FLIP_HORIZONTAL: auto.SWAP_HORIZONTAL, auto.FLIP_VERTICAL: auto.SWAP_VERTICAL}


class PipelineMethod:
    """A task's method that is its example pipeline's own, until a subclass replaces it.

    So `task.augment` pickles without the task, and without TensorFlow, wherever it can.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, task: Any, owner: type | None = None) -> Callable[..., Any]:
        name = self._name
        if task is None:  # As in `SegmentationTask.augment(self, example, draw)`.
            with_signature = functools.wraps(getattr(Pipeline, name))
            return with_signature(lambda self, *args, **kwargs: getattr(self.example_pipeline, name)(*args, **kwargs))
        method: Callable[..., Any] = getattr(task.example_pipeline, name)
        return method


def follows_swaps(label_kinds: kinds.Declared, augment: Any) -> bool:
    """Whether those labels, and a task's unbound `augment`, are ones that follow a pipeline's swaps."""
    types = [type(kind) for kind in label_kinds or () if not isinstance(kind, kinds.Values)]
    return len(types) == 1 and types[0] in KINDS_WITH_CLASSES and isinstance(augment, PipelineMethod)


def _given_pairs(settings: TaskConfig, key: str) -> list[list[str]]:
    return [[str(name) for name in pair] for pair in keys.lookup(settings, key.removeprefix("task.")) or ()]


def swapped_pairs(settings: TaskConfig, key: str, classes: Sequence[str]) -> tuple[tuple[int, int], ...]:
    """The pairs of classes that one of the `SWAPS` keys names, as indices."""
    pairs = _given_pairs(settings, key)
    listed = [name for pair in pairs for name in pair]
    if any(len(pair) != 2 for pair in pairs) or len(set(listed)) != len(listed):
        raise UserError(f"{key}: give pairs of class names, each name once, as [[left, right]]; found {pairs}.")
    for name in listed:
        if name not in classes:
            raise UserError(f"{key}: the data has no class '{name}'. {suggest(name, classes)}")
    return tuple((classes.index(first), classes.index(second)) for first, second in pairs)


def with_swaps(
    pipeline: Pipeline, settings: TaskConfig, follows: bool, classes: Callable[[], Sequence[str]]
) -> Pipeline:
    """The pipeline with the pairs that `task.augmentation` names. `classes` may open the data, so it is asked last."""
    if not (given := [key for key in SWAPS.values() if _given_pairs(settings, key)]):
        return pipeline
    if not (pipeline.swaps_labels and follows):
        raise UserError(f"{given[0]}: this task's own `augment` or labels cannot follow it. Turn the flip off instead.")
    return pipeline.with_swaps(LabelSwaps(*(swapped_pairs(settings, key, classes()) for key in SWAPS.values())))


@dataclasses.dataclass(frozen=True)
class Inputs:
    """What a task's batches are made from.

    Attributes:
        examples: A split by its name, as the model is given it.
        features: What stands in for a frozen backbone, if anything.
        steps: Those to make training batches for.
        cores: This process's share of the machine's; None for all that it may run on.
    """

    settings: TaskConfig
    examples: Callable[[str], Examples]
    pipeline: Pipeline
    augment: Callable[..., Any]
    targets: Callable[..., Any]
    preprocess: Callable[[tf.Tensor], tf.Tensor]
    input_size: tuple[int, int] | None
    augments_to_one_size: bool
    features: CachedFeatures | None
    steps: range
    cores: int | None

    def training_plan(self, batch_size: int, steps: range, shard: Shard) -> TrainingPlan:
        examples, targets, augment = self.examples("train"), self.targets, self.augment
        if self.features:
            examples, targets, augment = self.features.train, TargetsWithFeatures(targets), self.pipeline.augment_cached
        return TrainingPlan(examples, targets, batch_size, augment, self.settings.seed, steps, shard)

    def evaluation_plan(self, global_batch_size: int, shard: Shard) -> EvaluationPlan:
        examples, targets = self.examples("validation"), self.targets
        tiles = examples if isinstance(examples, Tiles) else None
        if self.features and self.features.validation:
            examples, targets = self.features.validation, TargetsWithFeatures(targets)
        return EvaluationPlan.of(examples, targets, global_batch_size, shard, self.input_size is not None, tiles)

    def num_workers(self, params: Any) -> int:
        for count in (getattr(params, "num_workers", None), self.settings.train_data.num_workers):
            if count is not None:
                return int(count)
        gpus = len(tf.config.get_visible_devices("GPU"))
        return pool.default_count(self.cores or environment.usable_cores(), gpus)


class Feeder:
    """What one task's training and validation inputs share: the worker processes, and the errors that they met."""

    def __init__(self) -> None:
        self.errors = InputErrors()

    @functools.cached_property
    def _workers(self) -> Workers:
        return Workers()

    def batches(self, inputs: Inputs, params: Any, context: tf.distribute.InputContext, packs: bool) -> tf.data.Dataset:
        """The split that `params` describes. With `packs`, in the compact form that `unpack_batch` undoes."""
        shard = Shard(context.input_pipeline_id, context.num_input_pipelines, context.num_replicas_in_sync)
        count, sparse = inputs.num_workers(params), inputs.pipeline.sparse_labels
        batcher = Batcher(
            inputs.preprocess, inputs.input_size is not None, self.errors, self._workers, count, packs, sparse
        )
        if not params.is_training:
            return batcher.for_evaluation(inputs.evaluation_plan(params.global_batch_size, shard))
        size = context.get_per_replica_batch_size(params.global_batch_size)
        plan = inputs.training_plan(size, inputs.steps, shard)
        return batcher.for_training(plan, inputs.input_size if inputs.augments_to_one_size else None)

    def close(self) -> None:
        if workers := self.__dict__.pop("_workers", None):
            workers.close()
