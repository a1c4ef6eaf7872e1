"""What `train` asks of the trainer, and what it gets back. A launcher handles both, so this loads no TensorFlow."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from official_ext.common import display, files
from official_ext.common.arguments import MODES, Overrides
from official_ext.common.errors import UserError, suggest

if TYPE_CHECKING:
    from official_ext.training.estimate import Estimate
    from official_ext.training.evaluator import Evaluation


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainRequest:
    """The arguments of `train`, less its listeners. Every process of a job gets the same one.

    Attributes:
        short_flags: `--epochs`, `--batch_size` and the like, by name; None where one is not given.
        started: `time.monotonic()` when this attempt began.

    Raises:
        UserError: The arguments contradict each other.
    """

    experiment: str | None
    data: files.PathLike | None
    model_dir: str | None
    recipe: str | None
    config_files: Sequence[files.PathLike]
    overrides: Sequence[Overrides]
    short_flags: Mapping[str, Any]
    max_minutes: float | None
    mode: str
    strategy: str | None
    workers: int | None
    gin_files: Sequence[files.PathLike]
    gin_params: Sequence[str]
    imports: Sequence[str]
    started: float
    dry_run: bool

    def __post_init__(self) -> None:
        if self.mode not in MODES:
            raise UserError(f"--mode: '{self.mode}' is not valid. {suggest(self.mode, MODES)}")
        if not (self.trains or self.model_dir):
            raise UserError(f"--mode={self.mode} needs the --model_dir of a run.")
        if self.dry_run and not self.trains:
            raise UserError(f"--dry_run times a training, and --mode={self.mode} has none. Leave one of them out.")
        if self.max_minutes is not None:
            self._check_max_minutes(self.max_minutes)

    def _check_max_minutes(self, minutes: Any) -> None:
        if isinstance(minutes, bool) or not isinstance(minutes, numbers.Real) or not 0 < float(minutes) < math.inf:
            raise UserError(f"--max_minutes: expected a number above 0, but found {minutes!r}.")
        if any(self.short_flags.get(name) is not None for name in ("epochs", "steps")):
            raise UserError("--max_minutes picks the length of the run, so leave out --epochs and --steps.")
        if not self.trains:
            raise UserError(f"--max_minutes limits a training, and --mode={self.mode} has none. Leave one of them out.")

    @property
    def trains(self) -> bool:
        """False in the modes that only evaluate."""
        return self.mode.startswith("train")


@dataclasses.dataclass(frozen=True)
class TrainResult(display.Shown):
    """Where a run is, and its best validation: `step` and `metrics` are None and empty if it has had none.

    They are also so in every process of a cluster but its chief, and after a dry run, which alone has an `estimate`.
    `evaluation` is that validation whole, with its confidence intervals and the scores of the unseen examples.
    """

    model_dir: str
    step: int | None
    metrics: dict[str, Any]
    is_chief: bool = True
    estimate: Estimate | None = None
    evaluation: Evaluation | None = dataclasses.field(default=None, compare=False)

    def __repr__(self) -> str:
        if self.estimate:
            return repr(self.estimate)
        best = [] if self.step is None else [f"step={self.step}"]
        unseen = [f"unseen={self.evaluation.unseen!r}"] if self.evaluation and self.evaluation.unseen else []
        return f"TrainResult({', '.join([repr(self.model_dir), *best, *display.scores(self.metrics), *unseen])})"

    def picture(self) -> display.Picture:
        """The run's losses and scores over its steps."""
        from official_ext.training.run_directory import RunDirectory

        rows = [] if self.estimate or not self.model_dir else RunDirectory(Path(self.model_dir)).read_metrics()

        def line(split: str, name: str) -> display.Points:
            return [(row["step"], row[name]) for row in rows if row["split"] == split and name in row]

        losses = {"training": line("train", "training_loss"), "validation": line("validation", "validation_loss")}
        scores = {name: line("validation", name) for name in display.headline(self.metrics)[:3] if "loss" not in name}
        return display.curves({"loss": losses, "validation scores": scores})
