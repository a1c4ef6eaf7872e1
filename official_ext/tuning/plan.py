"""A sweep file joined to its experiment: the config of any trial, and the checks before the first."""

import contextlib
import copy
import dataclasses
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from official_ext.common.errors import UserError, suggest
from official_ext.common.logs import log
from official_ext.config import ExperimentConfig, check, keys, locations
from official_ext.config.assign import assign
from official_ext.data import findings
from official_ext.distribute import rendezvous
from official_ext.tasks import Task
from official_ext.training import metric_sums, models, session
from official_ext.training.evaluator import Evaluation
from official_ext.training.stopping import Scoreboard
from official_ext.tuning.space import Dimension
from official_ext.tuning.sweep_file import SweepFile

_LENGTHS = {"trainer.train_steps": "epochs", "trainer.epochs": "train_steps"}


@dataclasses.dataclass(frozen=True)
class Plan:
    """`base` is every trial's config before its own settings; it picks the best checkpoint by the sweep's metric."""

    file: SweepFile
    base: ExperimentConfig = dataclasses.field(repr=False)
    imports: list[str]
    data_fingerprint: list[str] = dataclasses.field(default_factory=list)

    @classmethod
    def checked(cls, file: SweepFile, base: ExperimentConfig, imports: Sequence[str]) -> "Plan":
        """Raises UserError for whatever would fail every trial: a key, a value, the data or the metric."""
        trainer = base.trainer
        if file.metric not in ("", trainer.best_checkpoint_eval_metric):
            trainer.best_checkpoint_eval_metric, trainer.best_checkpoint_metric_comp = file.metric, ""
        scoreboard = Scoreboard.of(base, task := models.make_task(base))
        is_higher = file.direction == "maximize" if file.direction else scoreboard.higher_is_better
        trainer.best_checkpoint_eval_metric = scoreboard.metric
        trainer.best_checkpoint_metric_comp = "higher" if is_higher else "lower"
        plan = cls(file, base, list(imports))
        if _LENGTHS.keys() <= {dimension.key for dimension in file.space}:
            raise UserError(f"{file.path}: space: has both trainer.train_steps and trainer.epochs; keep one.")
        for dimension in file.space:
            try:
                plan._check_dimension(dimension)
            except UserError as error:
                raise UserError(f"{file.path}: space: {error}") from None
        if base.runtime.distribution_strategy == "horovod":
            rendezvous.import_horovod("runner")
        with _off_the_gpu():
            fingerprint = _check_data(task)
            if plan.metric not in ("validation_loss", getattr(task, "best_metric", None)):
                plan._check_metric(task)
        return dataclasses.replace(plan, data_fingerprint=fingerprint)

    @property
    def metric(self) -> str:
        return self.base.trainer.best_checkpoint_eval_metric

    @property
    def higher_is_better(self) -> bool:
        return self.base.trainer.best_checkpoint_metric_comp == "higher"

    def config(self, settings: Mapping[str, Any]) -> ExperimentConfig:
        """A trial's config. Raises UserError if its settings do not fit together."""
        config = copy.deepcopy(self.base)
        for key in assign(config, settings) & _LENGTHS.keys():
            setattr(config.trainer, _LENGTHS[key], None)
        check.check_config(config)
        return locations.with_data(config, None)

    def _check_dimension(self, dimension: Dimension) -> None:
        others = {other.key: other.probes()[0] for other in self.file.space}
        configs = [self.config({**others, dimension.key: value}) for value in dimension.probes()]
        for config in configs:
            if config.runtime.distribution_strategy != "parameter_server":
                session.check_batch_size(config, config.runtime.workers or 1)
        parent, _, name = dimension.key.rpartition(".")
        # A key of a branch that is not chosen drops out of the config, unless the choice is searched too.
        may_be_chosen = any(key.endswith(".type") and parent.startswith(key.removesuffix("type")) for key in others)
        is_idle = len(configs) > 1 and not may_be_chosen and not keys.differences(configs[0], configs[-1])
        if is_idle or check.has_no_effect(keys.lookup(configs[0], parent), name):
            raise UserError(
                f"{dimension.key} has no effect on this experiment, so every trial would be alike."
                " `official-ext config` prints the keys in use."
            )

    def _check_metric(self, task: Any) -> None:
        names = _score_names(task)
        if self.metric not in names:
            raise UserError(f"{self.file.path}: metric: no score '{self.metric}'. {suggest(self.metric, names)}")

    def check_shared_parts(self) -> None:
        """A slower check, for when a trial is refused: raises UserError if the cause is common to all trials."""
        with _off_the_gpu(), _quiet():
            _check_data(task := models.make_task(self.base))
            task.initialize(models.build_model(task))


@contextlib.contextmanager
def _off_the_gpu() -> Iterator[None]:
    """TensorFlow would otherwise reserve the GPUs' memory, which the trials need."""
    for gpu in tf.config.list_physical_devices("GPU"):
        with contextlib.suppress(RuntimeError):
            tf.config.experimental.set_memory_growth(gpu, True)
    with tf.device("/CPU:0"):
        yield


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)


def _check_data(task: Any) -> list[str]:
    """Fills the cache for the trials, too. Returns the fingerprints of the splits that they use."""
    if not isinstance(task, Task):
        return []
    used = ["train", "validation"]
    names = list(dict.fromkeys([*used, *task.dataset.splits]))
    findings.require_usable(task.dataset, names, task.task_config.data.skip_bad_files)
    return [task.dataset[name].summary.fingerprint[:16] for name in used]


def _score_names(task: Any) -> set[str]:
    """What a validation reports, found by scoring one batch with an untrained model."""
    model, metrics = models.build_model(task), task.build_metrics(training=False)
    batch = next(iter(task.build_inputs(task.task_config.validation_data)))
    logs = task.validation_step(batch, model=model, metrics=metrics)
    results = metric_sums.results(metrics, metric_sums.drain(metrics))
    if (state := task.aggregate_logs(None, tf.nest.map_structure(lambda each: (each,), logs))) is not None:
        results.update(task.reduce_aggregated_logs(state, global_step=tf.constant(0, tf.int64)))
    return set(Evaluation.of(results).metrics)
