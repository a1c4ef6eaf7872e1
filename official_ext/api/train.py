"""`train`, in each of its modes. This module does not load TensorFlow, which a launcher of workers never needs."""

from __future__ import annotations

import dataclasses
import importlib
import math
import numbers
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from official_ext.common import display, files
from official_ext.common.arguments import MODES, ImageSize, OverrideLayers, Paths
from official_ext.common.errors import UserError, suggest
from official_ext.common.logs import quietly
from official_ext.distribute import cluster_env, restarts
from official_ext.training import callbacks
from official_ext.training.estimate import Estimate

if TYPE_CHECKING:
    from official_ext.training.evaluator import Evaluation

_HERE = "official_ext.api.train_in_process"


@dataclasses.dataclass(frozen=True)
class TrainResult(display.Shown):
    """Where a run is, and its best validation: `step` and `metrics` are None and empty if it has had none.

    They are also so in every process of a cluster but its chief, and after a dry run, which alone has an `estimate`.
    `evaluation` is that validation whole, with its intervals and the scores of the unseen examples.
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


def _check_max_minutes(minutes: Any, mode: str, has_length: bool) -> None:
    if isinstance(minutes, bool) or not isinstance(minutes, numbers.Real) or not 0 < float(minutes) < math.inf:
        raise UserError(f"--max_minutes: expected a number above 0, but found {minutes!r}.")
    if has_length:
        raise UserError("--max_minutes picks the length of the run, so leave out --epochs and --steps.")
    if not mode.startswith("train"):
        raise UserError(f"--max_minutes limits a training, and --mode={mode} has none. Leave one of them out.")


@quietly()
def train(
    experiment: str | None = None,
    *,
    data: files.PathLike | None = None,
    model_dir: files.PathLike | None = None,
    recipe: str | None = None,
    config_file: Paths = (),
    params_override: OverrideLayers = (),
    epochs: float | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    image_size: ImageSize | None = None,
    learning_rate: float | None = None,
    tile_size: int | None = None,
    backbone: str | None = None,
    seed: int | None = None,
    init: files.PathLike | None = None,
    max_minutes: float | None = None,
    mode: str = "train_and_eval",
    strategy: str | None = None,
    workers: int | None = None,
    gin_file: Paths = (),
    gin_params: str | Sequence[str] = (),
    imports: Paths = (),
    listeners: Sequence[callbacks.Listener] = (),
    started: float | None = None,
    dry_run: bool = False,
) -> TrainResult:
    """Trains an experiment, or resumes the run in `model_dir`. The arguments are the command line's flags.

    With neither `experiment` nor `config_file`, the run in `model_dir` goes on with its own settings.

    Args:
        epochs, steps, batch_size, image_size, learning_rate, tile_size, backbone, seed: Short for their keys.
        init: A run or checkpoint to start from. What it learned from is never held out for validation.
        max_minutes: Picks the length from a timed trial, so that the call takes about this long. A resume keeps it.
        listeners: Callbacks for this run alone, which hear each event after the registered ones. Where `workers`
            starts processes, they are still called in this one, and `Started` has no task or model.
        started: The `time.monotonic()` from which `elapsed_s` counts; by default now.
        dry_run: Only time the run's parts, for the result's `estimate`. No run is kept, and no callback is called.

    Raises:
        UserError: The config, data or arguments are wrong.
        DivergedError: The loss stopped being finite.
        RankFailedError: Another process of the job died or got stuck, and `runtime.max_restarts` is used up.
        StoppedBySignalError: SIGTERM or Ctrl-C came; the run is saved.
    """
    started = time.monotonic() if started is None else started
    if mode not in MODES:
        raise UserError(f"--mode: '{mode}' is not valid. {suggest(mode, MODES)}")
    if mode in ("eval", "continuous_eval") and not model_dir:
        raise UserError(f"--mode={mode} needs the --model_dir of a run.")
    if dry_run and not mode.startswith("train"):
        raise UserError(f"--dry_run times a training, and --mode={mode} has none. Leave one of them out.")
    if max_minutes is not None:
        _check_max_minutes(max_minutes, mode, steps is not None or epochs is not None)
    call = {
        "experiment": experiment,
        "data": data,
        "model_dir": model_dir and os.fspath(model_dir),
        "recipe": recipe,
        "config_file": config_file,
        "params_override": params_override,
        "epochs": epochs,
        "steps": steps,
        "batch_size": batch_size,
        "image_size": image_size,
        "learning_rate": learning_rate,
        "tile_size": tile_size,
        "backbone": backbone,
        "seed": seed,
        "init": init and os.fspath(init),
        "max_minutes": None if max_minutes is None else float(max_minutes),
        "mode": mode,
        "strategy": strategy,
        "workers": workers,
        "gin_file": gin_file,
        "gin_params": gin_params,
        "imports": imports,
        "started": started,
        "dry_run": dry_run,
    }
    # Where the flags alone settle the processes, the config is left for them to read.
    if strategy in ("horovod", "multi_worker_mirrored") and mode.startswith("train"):
        is_launcher = not cluster_env.is_launched_process(cluster_env.strategy_for(strategy))
        if is_launcher and isinstance(workers, int) and workers > 0:

            def read_policy() -> Any:
                return importlib.import_module(_HERE).read_restart_policy(call)

            listeners = callbacks.for_launcher(listeners)
            result = restarts.launch(strategy, workers, _HERE + ":run", {"call": call}, read_policy, listeners)
            return cast(TrainResult, result)
    return cast(TrainResult, importlib.import_module(_HERE).run(call, listeners))
