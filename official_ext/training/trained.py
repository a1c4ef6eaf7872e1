"""A run's model with the weights that were scored, for `eval`, `export`, `predict` and the report."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import tf_keras

from official_ext.common import files
from official_ext.common.arguments import Overrides
from official_ext.common.errors import UserError
from official_ext.common.logs import log
from official_ext.config import ExperimentConfig, loading, locations
from official_ext.data import run_changes
from official_ext.data.examples import Summary
from official_ext.distribute import strategies
from official_ext.distribute.cluster import Cluster
from official_ext.evaluation import thresholds
from official_ext.kinds import tiler
from official_ext.tasks.base.interface import AnyTask
from official_ext.training import early_stopping, models, seen, stored_settings
from official_ext.training.checkpoints import Checkpoints, DamagedCheckpointError
from official_ext.training.evaluator import Evaluation, Evaluator
from official_ext.training.run_directory import RunDirectory


def stored_config(
    run: RunDirectory,
    config_files: Sequence[files.PathLike] = (),
    overrides: Sequence[Overrides] = (),
    unused: Collection[str] = (),
) -> ExperimentConfig:
    """The run's config, with further layers on top. It names no code to import, and no cache but this machine's.

    Args:
        unused: Blocks, such as `stored_settings.LOSS`, whose plug-ins the caller can do without.
    """
    stored = stored_settings.without(run, stored_settings.absent_parts(run, unused))
    resets = stored_settings.resets(run, config_files, overrides)
    config = loading.build_config(None, [stored, *config_files], [resets, *overrides])
    stored_settings.check_gin(run, config, config_files, overrides)
    return config


@dataclasses.dataclass
class Trained:
    """A task and its float32 model on one device.

    Attributes:
        which: `best`, `last` or `chosen`: how the checkpoint of `step` was picked.
        state: The trainer's state at that checkpoint; the best one's holds its `evaluation`.
        absent_reader: The name of the run's reader, if its plug-in is not here.
    """

    run: RunDirectory
    config: ExperimentConfig
    metadata: dict[str, Any]
    task: AnyTask
    model: tf_keras.Model
    cluster: Cluster
    step: int = 0
    which: str = ""
    state: dict[str, Any] = dataclasses.field(default_factory=dict)
    absent_reader: str | None = None

    @classmethod
    def build(cls, run: RunDirectory, config: ExperimentConfig, cluster: Cluster | None = None) -> "Trained":
        """With no weights restored yet. It needs none of the run's data."""
        cluster = cluster or strategies.this_machine(config.runtime)
        metadata = run.read_metadata()
        task = models.make_task(config, str(run.path)).for_stored_run(metadata)
        task = task.with_history(seen.own_history(run, config))
        return cls(run, config, metadata, task, models.build_model(task), cluster)

    def restore(self, checkpoints: Checkpoints, step: int, which: str = "chosen") -> "Trained":
        self.state = checkpoints.restore_scored(self.model, step)
        self.step, self.which = step, which
        return self

    def describe(self) -> str:
        averaged = ", averaged weights" if self.config.trainer.optimizer_config.ema else ""
        return f"the {self.which} checkpoint (step {self.step}{averaged}) of {self.run}"

    def scores(self) -> dict[str, Any]:
        """What the run's validation gave for this checkpoint. Empty if it had none at this step."""
        logged = [row for row in self.run.read_metrics("validation") if row["step"] == self.step]
        return dict(self.state["evaluation"]["metrics"] if "evaluation" in self.state else (logged or [{}])[-1])

    def use_threshold(self, best: float | None) -> None:
        """Scores and serves at a validation's best threshold, unless the config has one of its own."""
        self.task = self.task.at_threshold(self.task.default_threshold(best))

    def open_data(self, split: str | None = None) -> None:
        """Checks one split, and makes it `task.dataset["validation"]`. By default it is the validation split."""
        if self.absent_reader:  # Another reader might find the files, and read them otherwise.
            raise UserError(f"Its reader '{self.absent_reader}' is not registered. Pass --import with its file.")
        self.task = self.task.for_scoring(split)
        if self.task.dataset:
            run_changes.warn_if_misread(self.task.dataset, self.metadata)
            self._warn_of_large_images(self.task.dataset["validation"].summary)

    def require_unseen(self) -> None:
        """Refuses data with no splits that holds nothing but what the model learned from."""
        dataset = self.task.dataset
        is_unsplit = dataset and (dataset.scored, dataset.validation_origin) == ("validation", "train")
        if dataset and is_unsplit and dataset.seen("validation").all():
            raise UserError(
                f"{dataset.location}: the model learned from all of these images, or from others of their groups, so a"
                " score would say nothing of new ones. Give other data, or --split=train to score them as they are."
            )

    def _warn_of_large_images(self, summary: Summary) -> None:
        *size, name = max(zip(summary.heights, summary.widths, summary.names, strict=True), key=lambda x: x[0] * x[1])
        metadata = {**self.metadata, "network_input_size": self.task.input_size}
        if not self.task.tiler and (warning := tiler.warning(size, self.task.output_kinds or (), metadata)):
            log.warning("%s: %s", name, warning)

    def evaluator(self) -> Evaluator:
        """Call `open_data` first."""
        return Evaluator(self.config, self.task, self.model, self.cluster)

    def evaluate(self) -> Evaluation:
        try:
            return self.evaluator().score(self.step)
        finally:
            self.task.close_inputs()


def load(
    run: RunDirectory,
    checkpoint: str | int | None = None,
    data: files.PathLike | None = None,
    overrides: Sequence[Overrides] = (),
    config_files: Sequence[files.PathLike] = (),
    unused: Collection[str] = (),
    cluster: Cluster | None = None,
) -> Trained:
    """Restores `best`, `last` or a step; by default the best where there is one. See `stored_config` for `unused`.

    A process that has its `cluster` already gives it, so that its devices and XLA stay as they are.
    """
    last, best = Checkpoints(run.path), Checkpoints(run.best)
    if not (last.steps() or best.steps()):
        raise UserError(f"{run} has no checkpoint. Train it first: official-ext train --model_dir={run}")
    config = locations.with_data(stored_config(run, config_files, overrides, unused), data)
    choice = str(checkpoint if checkpoint is not None else "best" if best.steps() else "last")
    holders = {str(step): folder for folder in (best, last) for step in folder.steps()}
    named = {name: folder for name, folder in (("best", best), ("last", last)) if folder.steps()}
    if choice not in named and choice not in holders:
        raise UserError(
            f"--checkpoint: {run} has no checkpoint '{choice}'. Choose from: {', '.join([*named, *holders])}."
        )
    trained = Trained.build(run, config, cluster)
    trained.absent_reader = stored_settings.absent_parts(run, unused).get(stored_settings.READER)
    try:
        if choice == "last":
            last.restore_newest(lambda step: trained.restore(last, step, choice))
        elif choice == "best":
            trained.restore(best, best.steps()[-1], choice)
            early_stopping.warn_if_reversed(trained.state, config, trained.task)
        else:
            trained.restore(holders[choice], int(choice))
    except DamagedCheckpointError as error:
        raise UserError(f"{error} Pick another with --checkpoint: last, {', '.join(holders)}.") from None
    trained.use_threshold(trained.scores().get(thresholds.BEST))
    return trained
