"""`train`, in each of its modes."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from official_ext.api.evaluate import evaluate
from official_ext.api.experiments import OverrideLayers, Paths, as_list, load_config
from official_ext.common import files, logs
from official_ext.common.errors import UserError, suggest
from official_ext.config import ExperimentConfig
from official_ext.distribute import strategies
from official_ext.reporting.listeners import standard_listeners
from official_ext.tasks import catalog
from official_ext.training import events, remote, run_directory, session, trained, watching
from official_ext.training.checkpoints import Checkpoints
from official_ext.training.run_directory import RunDirectory

MODES = ("train_and_eval", "train", "eval", "continuous_eval", "train_and_post_eval")


@dataclasses.dataclass(frozen=True)
class TrainResult:
    """Where a run is, and its best validation: `step` and `metrics` are None and empty if it has had none."""

    model_dir: str
    step: int | None
    metrics: dict[str, Any]


def _result(run: RunDirectory) -> TrainResult:
    best = Checkpoints(run.best).steps()
    rows = [row for row in run.read_metrics() if row["split"] == "validation" and row["step"] in best[-1:]]
    if not rows:
        return TrainResult(str(run), None, {})
    metrics = {name: value for name, value in rows[-1].items() if name not in ("step", "split", "elapsed_s")}
    return TrainResult(str(run), rows[-1]["step"], metrics)


def _locate(model_dir: str | None, experiment: str) -> RunDirectory:
    if not model_dir:
        return RunDirectory(run_directory.new_run_path(experiment))
    if model_dir == run_directory.LATEST:
        return RunDirectory(run_directory.latest_run_path(experiment))
    return remote.working_copy(model_dir) if files.is_remote(model_dir) else RunDirectory(Path(model_dir))


@contextlib.contextmanager
def _as_chief(run: RunDirectory, config: ExperimentConfig) -> Iterator[list[events.Listener]]:
    """Claims the run and opens its log. Yields the listeners, which keep a remote run up to date."""
    with run.claimed():
        listeners = standard_listeners(config)
        if run.remote:
            remote.fetch(run)
            upload = remote.Uploader(run)
            listeners.append(
                lambda event: upload() if isinstance(event, events.Started | events.Saved | events.Ended) else None
            )
        with logs.logging_to(run.log):
            yield listeners


def _watch(run: RunDirectory, config: ExperimentConfig, listeners: Sequence[events.Listener]) -> None:
    if run.remote:
        raise UserError("--mode=continuous_eval needs a local --model_dir. Use `official-ext eval` on a remote run.")
    with run.claimed("evaluator"), logs.logging_to(run.log):
        watching.wait_for(run.params.exists, config.trainer.continuous_eval_timeout)
        run.require_run()
        watching.watch(run, config, [*standard_listeners(config), *listeners])


def train(
    experiment: str | None = None,
    *,
    data: files.PathLike | None = None,
    model_dir: files.PathLike | None = None,
    config_file: Paths = (),
    params_override: OverrideLayers = (),
    mode: str = "train_and_eval",
    strategy: str | None = None,
    workers: int | None = None,
    gin_file: Paths = (),
    gin_params: str | Sequence[str] = (),
    imports: Paths = (),
    listeners: Sequence[events.Listener] = (),
    started: float | None = None,
) -> TrainResult:
    """Trains an experiment, or resumes the run in `model_dir`. The arguments are the command line's flags.

    With neither `experiment` nor `config_file`, the run in `model_dir` goes on with its own settings.

    Args:
        listeners: Further callables, which the chief calls with each event of the run.
        started: The `time.monotonic()` from which `elapsed_s` counts; by default now.

    Raises:
        UserError: The config, data or arguments are wrong.
        DivergedError: The loss stopped being finite.
        StoppedBySignalError: SIGTERM or Ctrl-C came; the run is saved.
    """
    started = time.monotonic() if started is None else started
    if mode not in MODES:
        raise UserError(f"--mode: '{mode}' is not valid. {suggest(mode, MODES)}")
    location, config_files = model_dir and os.fspath(model_dir), as_list(config_file)
    if mode in ("eval", "continuous_eval") and not location:
        raise UserError(f"--mode={mode} needs the --model_dir of a run.")
    imported = catalog.register(as_list(imports))
    if location and not (experiment or config_files):
        stored = remote.open_run(location)
        location, config_files, experiment = (
            str(stored),
            [stored.params],
            trained.stored_config(stored).experiment,
        )
    config = load_config(
        experiment,
        config_file=config_files,
        params_override=params_override,
        data=data,
        strategy=strategy,
        workers=workers,
        gin_file=gin_file,
        gin_params=gin_params,
    )
    run = _locate(location, config.experiment)
    if mode == "eval":
        evaluation = evaluate(str(run), data=data, config_file=config_files, params_override=params_override)
        return TrainResult(str(run), None, evaluation.metrics)
    if mode == "continuous_eval":
        _watch(run, config, listeners)
        return _result(run)
    cluster = strategies.connect(config.runtime)
    with _as_chief(run, config) if cluster.is_chief else contextlib.nullcontext([]) as standard:
        session.train(
            config, run, cluster, mode, [*standard, *listeners] if cluster.is_chief else [], imported, started
        )
    return _result(run)
