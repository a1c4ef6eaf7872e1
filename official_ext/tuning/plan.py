"""A sweep file joined to its experiment: the config of any trial, and the checks before the first."""

import contextlib
import dataclasses
import logging
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from official_ext.common import files, safe_yaml
from official_ext.common.errors import UserError, suggest
from official_ext.common.logs import log
from official_ext.config import ExperimentConfig, auto, check, keys, loading, locations, migrations, saving
from official_ext.config.schema import HOLDOUT_KEYS
from official_ext.distribute import rendezvous
from official_ext.evaluation import keras_metrics, metric_direction
from official_ext.tasks.base.interface import AnyTask
from official_ext.training import auto_settings, early_stopping, models, session
from official_ext.training.evaluator import Evaluation
from official_ext.tuning import sweep_file
from official_ext.tuning.sweep_file import Dimension, SweepFile

METRIC_KEY, DIRECTION_KEY = "trainer.best_checkpoint_eval_metric", "trainer.best_checkpoint_metric_comp"

_LENGTHS = {"trainer.train_steps", "trainer.epochs"}
_DIRECTIONS = {"maximize": metric_direction.HIGHER, "minimize": metric_direction.LOWER}


@dataclasses.dataclass(frozen=True)
class Layers:
    """What a trial's settings are put on top of. Files are read once, so editing one does not alter a sweep."""

    experiment: str | None
    config_files: Sequence[loading.Settings]
    overrides: Sequence[loading.Settings]
    data: files.PathLike | None

    @classmethod
    def read(cls, file: SweepFile, overrides: Sequence[Any], data: files.PathLike | None) -> "Layers":
        config_files = [*loading.from_flag("recipe", "recipe", file.recipe), *map(loading.read_file, file.config_files)]
        layers = [
            *map(loading.read_override, [file.params_override, *overrides]),
            *loading.from_flag("strategy", "runtime.distribution_strategy", file.strategy),
            *loading.from_flag("workers", "runtime.workers", file.workers),
        ]
        return cls(file.experiment, config_files, layers, data or file.data)

    def plus(self, settings: Mapping[str, Any]) -> "Layers":
        data = None if "task.data.path" in settings else self.data
        return dataclasses.replace(self, overrides=[*self.overrides, loading.Settings("", settings)], data=data)

    def continuing(self, trial_config: Path | None) -> "Layers":
        """As the trials that have run: those of earlier formats drew their hold-out otherwise, and chose fewer keys."""
        if trial_config is None:
            return self
        stored = saving.as_settings(safe_yaml.read_mapping(trial_config), str(trial_config))
        with quiet():
            base, kept = self.build(), dict[str, Any]()
        for key in HOLDOUT_KEYS:
            if keys.flatten(stored).get(key) is False and keys.lookup(base, key) is None:
                kept[key] = False
        task = migrations.block_at(stored, "task")
        if keys.lookup(base, auto.USE_BEST_THRESHOLD) and not task.get("use_best_threshold", "threshold" not in task):
            kept[auto.USE_BEST_THRESHOLD] = False
        if keys.lookup(base, auto.LARGE_OBJECT_SIDE) and keys.flatten(stored).get(auto.LARGE_OBJECT_SIDE, 1) is None:
            kept[auto.LARGE_OBJECT_SIDE] = None
        newer = set(auto.SINCE_FORMAT_3) - set(migrations.block_at(stored, "task.auto").get("keys", ()))
        if newer & set(listed := keys.lookup(base, auto.KEYS) or ()):
            kept[auto.KEYS] = [key for key in listed if key not in newer]
        return self.plus(kept) if kept else self

    def build(self) -> ExperimentConfig:
        """The config that `train` would build from the same flags."""
        config = loading.build_config(self.experiment, self.config_files, self.overrides)
        return locations.with_data(config, self.data)


@dataclasses.dataclass(frozen=True)
class Plan:
    """`base` is every trial's config before its own settings; it picks the best checkpoint by the sweep's metric."""

    file: SweepFile
    layers: Layers = dataclasses.field(repr=False)
    base: ExperimentConfig = dataclasses.field(repr=False)
    imports: list[str]
    data_fingerprint: list[str] = dataclasses.field(default_factory=list)

    @classmethod
    def checked(cls, file: SweepFile, layers: Layers, imports: Sequence[str]) -> "Plan":
        """Raises UserError for whatever would fail every trial: a key, a value, the data or the metric."""
        with file.naming_errors():
            plan = cls(file, layers, layers.build(), list(imports))
        task = models.make_task(auto_settings.settled(plan.base))
        with file.naming_errors("space"):
            if {dimension.key for dimension in file.space} >= _LENGTHS:
                raise UserError("has both trainer.train_steps and trainer.epochs; keep one.")
            for dimension in file.space:
                plan._check_dimension(dimension)
        if plan.base.runtime.distribution_strategy == "horovod":
            rendezvous.import_horovod("runner")
        trainer, default = plan.base.trainer, task.best_metric
        metric = file.metric or trainer.best_checkpoint_eval_metric or default
        with _off_the_gpu():
            fingerprint = _check_data(task)
            if metric not in ("validation_loss", default):
                plan._check_metric(metric, task)
            # The config's direction is for the config's metric.
            is_same = metric == (trainer.best_checkpoint_eval_metric or default)
            configured = trainer.best_checkpoint_metric_comp if is_same else ""
            direction = _choose_direction(metric, task, _DIRECTIONS.get(file.direction, configured))
        if plan.most_trials < file.trials:
            log.info("The space has only %d points, so that is the number of trials.", plan.most_trials)
        layers = layers.plus({METRIC_KEY: metric, DIRECTION_KEY: direction})
        with quiet():
            return cls(file, layers, layers.build(), list(imports), fingerprint)

    @property
    def metric(self) -> str:
        return self.base.trainer.best_checkpoint_eval_metric

    @property
    def higher_is_better(self) -> bool:
        return self.base.trainer.best_checkpoint_metric_comp == metric_direction.HIGHER

    @property
    def most_trials(self) -> int:
        return int(min(self.file.trials, sweep_file.size(self.file.space)))

    def config(self, settings: Mapping[str, Any]) -> ExperimentConfig:
        """A trial's config. Raises UserError if its settings do not fit together."""
        # The base has given its warnings, and a setting of a part that this trial does not choose is no mistake.
        with quiet():
            return self.layers.plus(settings).build()

    def _contexts(self, dimension: Dimension) -> Iterator[dict[str, Any]]:
        """Settings of the other keys: their first values, then each choice of a part that `dimension` may be in."""
        first = {other.key: other.probes()[0] for other in self.file.space}
        yield first
        for other in self.file.space:
            if other is not dimension and dimension.key.startswith(f"{other.key.removesuffix('.type')}."):
                yield from ({**first, other.key: value} for value in other.probes()[1:])

    def _check_dimension(self, dimension: Dimension) -> None:
        parent, _, name = dimension.key.rpartition(".")
        for others in self._contexts(dimension):
            configs = [self.config({**others, dimension.key: value}) for value in dimension.probes()]
            for config in configs:
                if config.runtime.distribution_strategy != "parameter_server":
                    session.check_batch_size(config, config.runtime.workers or 1)
            # A key of a part that is not chosen drops out of the config.
            is_idle = len(configs) > 1 and not keys.differences(configs[0], configs[-1])
            if not (is_idle or check.has_no_effect(keys.lookup(configs[0], parent), name)):
                return
        raise UserError(
            f"{dimension.key} has no effect on this experiment, so every trial would be alike."
            " `official-ext config` prints the keys in use."
        )

    def _check_metric(self, metric: str, task: AnyTask) -> None:
        names = _score_names(task)
        if metric not in names:
            raise UserError(f"{self.file.path}: metric: no score '{metric}'. {suggest(metric, names)}")

    def check_shared_parts(self) -> None:
        """A slower check, for when a trial is refused: raises UserError if the cause is common to all trials."""
        with _off_the_gpu(), quiet():
            _check_data(task := models.make_task(auto_settings.settled(self.base)))
            task.initialize(models.build_model(task))


def _choose_direction(metric: str, task: AnyTask, given: str) -> str:
    """The user's direction, or else the score's own. Says which, before any trial has run."""
    own = early_stopping.own_direction(metric, task)
    direction = given or own or metric_direction.HIGHER
    advice = "" if given or own else " If lower is better, put `direction: minimize` in the sweep file."
    best = "highest" if direction == metric_direction.HIGHER else "lowest"
    log.info("The best trial is the one with the %s %s.%s", best, metric, advice)
    if own and own != direction:
        log.warning("%s is better when %s. Remove the sweep's direction unless you mean it.", metric, own)
    return direction


@contextlib.contextmanager
def _off_the_gpu() -> Iterator[None]:
    """TensorFlow would otherwise reserve the GPUs' memory, which the trials need."""
    for gpu in tf.config.list_physical_devices("GPU"):
        with contextlib.suppress(RuntimeError):
            tf.config.experimental.set_memory_growth(gpu, True)
    with tf.device("/CPU:0"):
        yield


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Keeps this thread's notes and warnings out of the log."""
    thread = threading.get_ident()

    def is_wanted(record: logging.LogRecord) -> bool:
        return record.thread != thread or record.levelno >= logging.ERROR

    log.addFilter(is_wanted)
    try:
        yield
    finally:
        log.removeFilter(is_wanted)


def _check_data(task: AnyTask) -> list[str]:
    """Fills the cache for the trials, too. Returns the fingerprints of the splits that they use."""
    task.check_data()
    return [task.dataset[name].summary.fingerprint[:16] for name in ("train", "validation")] if task.dataset else []


def _score_names(task: AnyTask) -> set[str]:
    """What a validation reports, found by scoring one batch with an untrained model."""
    model, metrics = models.build_model(task), task.build_metrics(training=False)
    batch = next(iter(task.build_inputs(task.task_config.validation_data)))
    logs = task.validation_step(batch, model=model, metrics=metrics)
    results = keras_metrics.results(metrics, keras_metrics.drain(metrics))
    if (state := task.aggregate_logs(None, tf.nest.map_structure(lambda each: (each,), logs))) is not None:
        results.update(task.reduce_aggregated_logs(state, global_step=tf.constant(0, tf.int64)))
    return set(Evaluation.of(results).metrics)
