"""The part of `train` that needs TensorFlow: one process's share of a run."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast

from official_ext.api.evaluate import evaluate
from official_ext.api.experiments import load_config
from official_ext.api.train import TrainResult
from official_ext.common import files, logs
from official_ext.common.arguments import as_list
from official_ext.common.errors import UserError
from official_ext.config import ExperimentConfig, check, loading
from official_ext.distribute import launcher, strategies
from official_ext.distribute.cluster import Cluster
from official_ext.reporting.listeners import standard_listeners
from official_ext.tasks import catalog
from official_ext.training import events, remote, run_directory, session, trained, watching
from official_ext.training.checkpoints import Checkpoints
from official_ext.training.run_directory import RunDirectory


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
        watching.watch(run, config, [*standard_listeners(config, is_evaluator=True), *listeners])


@contextlib.contextmanager
def _only_errors() -> Iterator[None]:
    level = logs.console_handler.level
    logs.console_handler.setLevel(max(level, logging.ERROR))
    try:
        yield
    finally:
        logs.console_handler.setLevel(level)


def _train(
    cluster: Cluster,
    config: ExperimentConfig,
    location: str | None,
    mode: str,
    listeners: Sequence[events.Listener],
    imported: Sequence[str],
    started: float,
) -> TrainResult:
    with cluster.working(config.runtime.stall_timeout_s):
        run = cluster.from_chief(lambda: _locate(location, config.experiment))
        if not cluster.is_chief:
            with _only_errors():
                session.train(config, run, cluster, mode, [], imported, started)
            return TrainResult(str(run), None, {}, is_chief=False)
        with _as_chief(run, config) as standard:
            session.train(config, run, cluster, mode, [*standard, *listeners], imported, started)
        return _result(run)


def run(call: dict[str, Any], listeners: Sequence[events.Listener] = (), has_warned: bool = False) -> TrainResult:
    """`call` holds the arguments of `train`, less the listeners. `has_warned`: a launcher has read the config too."""
    experiment, location, mode = call["experiment"], call["model_dir"], call["mode"]
    imported = catalog.register(as_list(call["imports"]))
    config_files = [*loading.from_flag("--recipe", "recipe", call.get("recipe")), *as_list(call["config_file"])]
    if location and not (experiment or call["config_file"]):
        stored = remote.open_run(location)
        location, experiment = str(stored), trained.stored_config(stored).experiment
        config_files.insert(0, stored.params)
    layers = {"config_file": config_files, "params_override": call["params_override"], "data": call["data"]}
    flags = {name: call[name] for name in ("strategy", "workers", "gin_file", "gin_params")}
    with _only_errors() if has_warned else contextlib.nullcontext():
        config = load_config(experiment, **layers, **flags)
    if mode in ("eval", "continuous_eval"):
        if flags["strategy"] or flags["workers"]:
            logs.log.info("--mode=%s scores on one device, which gives the same scores as any strategy.", mode)
        run = _locate(location, config.experiment)
        if mode == "eval":
            return TrainResult(str(run), None, evaluate(str(run), **layers).metrics)
        _watch(run, config, listeners)
        return _result(run)
    if missing := check.missing_setting(config):
        raise UserError(missing)
    runtime = config.runtime
    if workers := strategies.processes_to_start(runtime):
        strategy, servers = runtime.distribution_strategy, runtime.parameter_servers
        arguments = {"call": call, "has_warned": True}
        return cast(TrainResult, launcher.launch(strategy, workers, f"{__name__}:run", arguments, listeners, servers))
    cluster = strategies.connect(runtime)
    if cluster is None:
        return TrainResult(location or "", None, {}, is_chief=False)
    return _train(cluster, config, location, mode, listeners, imported, call["started"])
