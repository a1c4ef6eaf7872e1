"""Starts or resumes a run: checks it, builds its parts, and hands them to the loop."""

import abc
import dataclasses
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from official_ext.backbones import pretrained
from official_ext.common.errors import UserError
from official_ext.common.logs import log
from official_ext.config import ExperimentConfig, auto, length, saving
from official_ext.data.checks import Findings
from official_ext.data.splits.record import History
from official_ext.distribute.cluster import Cluster
from official_ext.tasks.base.auto_settings import train_steps
from official_ext.tasks.base.feature_caching import FeatureCaching
from official_ext.tasks.base.interface import AnyTask
from official_ext.training import auto_settings, callbacks, foreign_files, frozen_features, models, run_metadata, seen
from official_ext.training.checkpoints import Checkpoints
from official_ext.training.early_stopping import Scoreboard, announce
from official_ext.training.evaluator import Evaluator
from official_ext.training.learner import Learner
from official_ext.training.loop import Loop, Progress
from official_ext.training.request import TrainRequest
from official_ext.training.run_directory import RunDirectory
from official_ext.training.trainer import Trainer

DISTILLATION, EPOCH_GROWTH = "distillation", "epoch_growth"


class Distiller(abc.ABC):
    """Sets a run up with its teacher. It reads videos and rasters as `predict` does, so it lives above this package."""

    @abc.abstractmethod
    def plan(self, task: AnyTask) -> dict[str, Any]:
        """A new run's notes for the other two, as JSON. Their `EPOCH_GROWTH` is the factor on an epoch's images."""

    @abc.abstractmethod
    def student(self, task: AnyTask, notes: dict[str, Any]) -> AnyTask:
        """The task to build and train the model with. It needs no teacher."""

    @abc.abstractmethod
    def taught(self, task: AnyTask, notes: dict[str, Any]) -> AnyTask:
        """The task whose training examples have the teacher's outputs."""


def check_batch_size(config: ExperimentConfig, replicas: int) -> None:
    size, parts = config.task.train_data.global_batch_size, config.trainer.gradient_accumulation_steps
    unit = replicas * parts
    if size % unit:
        nearest = [str(each) for each in (size - size % unit, size - size % unit + unit) if each]
        among = f"{replicas} replicas" + (f" and {parts} accumulation steps" if parts > 1 else "")
        raise UserError(
            f"task.train_data.global_batch_size: {size} does not divide among {among}. Use {' or '.join(nearest)}."
        )


def has_checkpoint(run: RunDirectory) -> bool:
    return bool(Checkpoints(run.path).steps() or Checkpoints(run.best).steps())


def _chosen_settings(run: RunDirectory, config: ExperimentConfig) -> dict[str, Any]:
    return auto_settings.of_run(config, run) if has_checkpoint(run) else auto_settings.for_new_run(config)


def _stored_metadata(run: RunDirectory, config: ExperimentConfig, task: AnyTask) -> dict[str, Any] | None:
    """The metadata of the run to resume, or None where there is nothing to lose by starting afresh."""
    if not has_checkpoint(run):
        return None
    run.require_run()
    run_metadata.check_same_settings(run, config, task)
    return run.read_metadata()


def _restore_or_initialise(
    run: RunDirectory, config: ExperimentConfig, task: AnyTask, learner: Learner, metadata: dict[str, Any]
) -> Progress:
    checkpoints, best = Checkpoints(run.path), Checkpoints(run.best)
    if not checkpoints.steps():
        # Starting afresh would replace the best checkpoint with a worse one.
        best.restore_newest(lambda step: checkpoints.copy_from(best, step, best.state(step), keep=1))
    state = checkpoints.restore_newest(lambda step: checkpoints.restore(learner.checkpoint, step))
    if state is not None:
        progress, current = Progress.from_state(state), Scoreboard.of(config, task)
        if progress.scoreboard.is_reverse_of(current):
            log.warning("best/ held %s. From this step on it holds %s.", progress.scoreboard.goal, current.goal)
            progress.validation_due |= progress.validated_step == progress.step
            progress.scoreboard, progress.validated_step = current, None
        checkpoints.keep_newest(progress.step, config.trainer.max_to_keep)
        return progress
    with pretrained.listing() as metadata["pretrained_weights"]:
        task.initialize(learner.model)
    learner.start_average()
    return Progress(Scoreboard.of(config, task))


def _rewind(run: RunDirectory, progress: Progress, resumes: bool) -> float:
    """Drops what was logged after the checkpoint. Returns the wall time that earlier attempts took."""
    rows = run.read_metrics() if resumes else []
    redone = (progress.step, "validation") if progress.validation_due else None
    run.replace_metrics([row for row in rows if row["step"] <= progress.step and (row["step"], row["split"]) != redone])
    return float(max([progress.elapsed_s, *(row["elapsed_s"] for row in rows)]))


@dataclasses.dataclass(frozen=True)
class Prepared:
    """A run that is ready for `steps`.

    Attributes:
        build_s: The seconds that its model and optimizer took to build.
        caching: The features that it trains on, if any.
    """

    loop: Loop
    task: AnyTask
    findings: Findings | None
    steps: range
    build_s: float
    caching: FeatureCaching | None

    def start(self) -> None:
        loop, steps = self.loop, self.steps
        if loop.evaluator:
            announce(loop.config, self.task)
        model = loop.learner.scored_model
        loop.emit(callbacks.Started(loop.run, loop.config, self.task.as_written, model, steps.start, steps.stop))

    def train(self) -> None:
        self.start()
        self.loop.finish()


def prepare(
    request: TrainRequest,
    config: ExperimentConfig,
    run: RunDirectory,
    cluster: Cluster,
    distiller: Distiller | None,
    listeners: Sequence[callbacks.Listener],
    upload: Callable[[], None] = lambda: None,
    notes: Mapping[str, Any] | None = None,
    cached_images: int | None = None,
) -> Prepared:
    """All that comes before the first step, in every process of the cluster. It seeds the global generators.

    Args:
        run: The chief must have claimed it.
        upload: Copies the run to its remote place.
        notes: For a new run's metadata.
        cached_images: For a run that is only timed, how many images of the feature cache stand in for the rest.
    """
    mode = request.mode
    check_batch_size(config, cluster.replicas)
    chosen = cluster.from_chief(lambda: _chosen_settings(run, config))
    config = auto_settings.applied(config, chosen)
    task = models.make_task(config, str(run.path))
    stored = cluster.from_chief(lambda: _stored_metadata(run, config, task))
    if stored:
        task = task.for_stored_run(stored)
    if task.checks_data and (stored or config.task.init_checkpoint or distiller):
        # Only the chief needs to reach the runs.
        before = cluster.from_chief(seen.own_history(run, config).load if stored else lambda: seen.inherited(config))
        task = task.with_history(History(lambda: before, is_own=bool(stored)))
    found, dataset = task.check_data(validates=mode != "train", resumes=stored is not None), task.dataset
    if dataset and stored:
        run_metadata.check_same_data(run, stored, dataset)
    elif config.task.init_checkpoint:
        # Some statistics come from that run, which only the chief needs to reach.
        task = task.with_info(cluster.from_chief(lambda: task.info))
    teaching = {} if not distiller else stored[DISTILLATION] if stored else distiller.plan(task)
    count = round(len(task.fed_examples("train")) * teaching.get(EPOCH_GROWTH, 1)) if dataset else 0
    if not stored and auto.STEPS in chosen and teaching.get(EPOCH_GROWTH, 1) > 1:
        chosen[auto.STEPS] = (longer := train_steps(config.task, count)).value
        log.info("With the unlabelled images: %s", auto_settings.describe(auto.STEPS, longer))
        config = length.with_settings(config, {auto.STEPS: longer.value})
    derived = length.derived_settings(config, count if dataset else None)
    params, config = saving.to_yaml(config, derived), length.with_settings(config, derived)
    total = config.trainer.train_steps
    if total is None:
        raise UserError("trainer.epochs: this task's number of examples is unknown. Set trainer.train_steps.")
    metadata = stored or {
        **run_metadata.new_metadata(config, task, found, request.imports),
        "chosen": chosen,
        **({DISTILLATION: teaching} if teaching else {}),
        **(notes or {}),
    }
    run_metadata.require_agreement(cluster, config, mode, dataset)
    if cluster.is_chief:
        # Under --mode=train, best/ belongs to an evaluator beside this process.
        foreign_files.remove_leftovers(run, in_best=mode != "train")
        foreign_files.require_free_steps(run, range(max([1, *Checkpoints(run.path).steps()]), total + 1))

    def for_learning(task: AnyTask) -> AnyTask:
        return distiller.student(task, teaching) if distiller else task

    building = time.monotonic()
    learner = Learner(config, for_learning(task), cluster)
    build_s = time.monotonic() - building
    progress = cluster.from_chief(lambda: _restore_or_initialise(run, config, task, learner, metadata))
    cluster.synchronise(learner.variables())
    run_metadata.note_length(run, metadata, total, progress.step)
    if any(extension["at_step"] == progress.step for extension in metadata["extensions"]):
        progress.scoreboard.validations_without_gain = 0  # A run that stopped early may be given more time.
    caching = None
    if distiller and progress.step < total:
        task = distiller.taught(task, teaching)
    if progress.step < total or progress.validation_due:
        caching = frozen_features.plan(config, task, learner, cluster, metadata, validates=mode != "train")
    if caching:
        task = task.with_features(caching.store(cluster.rank, cached_images))
    with run.writing("its record"):
        if cluster.is_chief:
            run_metadata.write(run, params, metadata, dataset)
        earlier_s = cluster.from_chief(lambda: _rewind(run, progress, resumes=stored is not None))

    task = task.for_training(range(progress.step, total), config.trainer.gradient_accumulation_steps)
    task = task.with_cores(cluster.own_cores())
    loop = Loop(
        config=config,
        run=run,
        cluster=cluster,
        learner=learner,
        trainer=Trainer(config, for_learning(task), learner, cluster),
        evaluator=None if mode == "train" else Evaluator(config, task, learner.scored_model, cluster),
        validation_interval=config.trainer.validation_interval or 0 if mode == "train_and_eval" else 0,
        progress=progress,
        listeners=listeners,
        elapsed=lambda: earlier_s + time.monotonic() - request.started,
        upload=upload,
    )
    return Prepared(loop, task, found, range(progress.step, total), build_s, caching)
