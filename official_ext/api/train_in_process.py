"""The part of `train` that needs TensorFlow: one process's share of a run."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, cast

from official_ext.api import dry_run, max_minutes
from official_ext.api.evaluate import evaluate
from official_ext.api.experiments import load_config
from official_ext.api.train import TrainResult
from official_ext.common import files, logs
from official_ext.common.arguments import as_list
from official_ext.common.errors import UserError
from official_ext.config import ExperimentConfig, RuntimeConfig, auto, check, short_flags
from official_ext.distribute import cluster_env, devices, process_main, restarts, strategies
from official_ext.distribute.cluster import Cluster
from official_ext.reporting.listeners import standard_listeners
from official_ext.reporting.mlflow.server import tracking_uri
from official_ext.reporting.report import writer
from official_ext.reporting.report.history import History
from official_ext.tasks import catalog
from official_ext.training import (
    auto_settings,
    callbacks,
    continuous_eval,
    estimate,
    foreign_files,
    remote,
    run_directory,
    session,
    stored_settings,
)
from official_ext.training.checkpoints import Checkpoints
from official_ext.training.evaluator import Evaluation
from official_ext.training.run_directory import RunDirectory


def _result(run: RunDirectory) -> TrainResult:
    best = Checkpoints(run.best).steps()
    rows = [row for row in run.read_metrics() if row["split"] == "validation" and row["step"] in best[-1:]]
    if not rows:
        return TrainResult(str(run), None, {})
    metrics = {name: value for name, value in rows[-1].items() if name not in ("step", "split", "elapsed_s")}
    evaluation = Evaluation(metrics, History.read(run).details)
    return TrainResult(str(run), rows[-1]["step"], metrics, evaluation=evaluation)


def _locate(model_dir: str | None, experiment: str) -> RunDirectory:
    if not model_dir:
        return RunDirectory(run_directory.new_run_path(experiment))
    if model_dir == run_directory.LATEST:
        return RunDirectory(run_directory.latest_run_path(experiment))
    return remote.working_copy(model_dir) if files.is_remote(model_dir) else RunDirectory(Path(model_dir))


def _require_ours(run: RunDirectory, config: ExperimentConfig) -> None:
    foreign_files.require_ours(run)
    if config.tracking.report and not writer.is_replaceable(run.path / writer.NAME):
        foreign_files.refuse(run, [writer.NAME])


@contextlib.contextmanager
def _as_chief(run: RunDirectory, config: ExperimentConfig) -> Iterator[Callable[[], None]]:
    """Claims the run and opens its log. Yields the function that brings a remote run up to date."""
    if not run.remote:
        _require_ours(run, config)
    with run.claimed():
        upload = remote.synchronise(run) if run.remote else None
        if upload:
            _require_ours(run, config)
        stored_settings.remember(config)
        with logs.logging_to(run.log):
            yield upload or (lambda: None)


def _watch(run: RunDirectory, config: ExperimentConfig, listeners: Sequence[callbacks.Listener]) -> None:
    if run.remote:
        raise UserError("--mode=continuous_eval needs a local --model_dir. Use `official-ext eval` on a remote run.")
    _require_ours(run, config)
    with run.claimed("evaluator"), logs.logging_to(run.log):
        continuous_eval.wait_for(run.params.exists, config.trainer.continuous_eval_timeout)
        run.require_run()
        config = auto_settings.applied(config, auto_settings.of_run(config, run))
        continuous_eval.watch(
            run, config, [*standard_listeners(config, is_evaluator=True), callbacks.Dispatcher(listeners)]
        )


def _existing(model_dir: str | None, config: ExperimentConfig) -> RunDirectory | None:
    """As `_locate`, for reading: it makes no folder, and leaves a remote run's working copy alone."""
    if not model_dir:
        return None
    if files.is_remote(model_dir):
        return remote.open_run(model_dir) if remote.holds_a_run(model_dir) else None
    _require_ours(run := _locate(model_dir, config.experiment), config)
    return run


def _dry_run(
    cluster: Cluster,
    config: ExperimentConfig,
    location: str | None,
    mode: str,
    imported: Sequence[str],
    started: float,
    minutes: float | None,
) -> TrainResult:
    with cluster.working(config.runtime.stall_timeout_s):
        run = cluster.from_chief(lambda: _existing(location, config))
        with logs.console_from(logging.NOTSET if cluster.is_chief else logging.ERROR):
            config = max_minutes.fit(config, run, cluster, mode, imported, started, minutes).config
            estimate = dry_run.estimate(config, run, cluster, mode, imported, started)
    return TrainResult(str(run or location or ""), None, {}, cluster.is_chief, estimate)


def _log_launch(runtime: RuntimeConfig, restart: restarts.Restart | None) -> None:
    if restart:
        logs.log.debug("%s", restart.message)  # For train.log: the launcher has shown it on the console.
        return
    idle = cluster_env.of_restarts(runtime.distribution_strategy, runtime.max_restarts, runtime.min_workers)
    for warning in (*cluster_env.of_binding(), *idle):
        logs.log.warning("%s", warning)


def _tell_of_saves(event: callbacks.Event) -> None:
    if isinstance(event, callbacks.Saved):
        process_main.tell_launcher(has_saved=True)


def _train(
    cluster: Cluster,
    config: ExperimentConfig,
    location: str | None,
    mode: str,
    listeners: Sequence[callbacks.Listener],
    imported: Sequence[str],
    started: float,
    minutes: float | None,
    restart: restarts.Restart | None,
) -> TrainResult:
    with cluster.working(config.runtime.stall_timeout_s):
        run = cluster.from_chief(lambda: _locate(location, config.experiment))
        process_main.tell_launcher(model_dir=str(run))
        if not cluster.is_chief:
            with logs.console_from(logging.ERROR):
                config = max_minutes.fit(config, run, cluster, mode, imported, started, minutes).config
                session.train(config, run, cluster, mode, [], imported, started)
            return TrainResult(str(run), None, {}, is_chief=False)
        with _as_chief(run, config) as upload:
            catalog.point_to_successor(config.experiment)
            _log_launch(config.runtime, restart)
            logs.log.info("%s runs on %s, in %s", config.experiment, cluster.description, run)
            with logs.console_without() as said:
                config, notes = max_minutes.fit(config, run, cluster, mode, imported, started, minutes)
            listeners = [*standard_listeners(config), _tell_of_saves, callbacks.Dispatcher(listeners)]
            # A timed trial has gone through the start of a run, with all that it says of the data.
            with logs.console_without(said):
                session.train(config, run, cluster, mode, listeners, imported, started, upload, notes)
        return _result(run)


def _config_of(call: dict[str, Any], stored: RunDirectory | None) -> ExperimentConfig:
    """From the arguments, on top of the settings of `stored` if that is given."""
    flags = {name: call[name] for name in ("recipe", "data", "strategy", "workers", "gin_file", "gin_params")}
    flags.update(short_flags.given(call))
    overrides = as_list(call["params_override"])
    if call["max_minutes"] is not None:
        if lengths := stored_settings.given_keys((), overrides) & {auto.STEPS, "trainer.epochs"}:
            raise UserError(f"--max_minutes contradicts {min(lengths)} in --params_override. Keep one of them.")
        overrides.append({auto.STEPS: estimate.STAND_IN_STEPS})
    if stored is None:
        return load_config(call["experiment"], config_file=call["config_file"], params_override=overrides, **flags)
    if call["recipe"]:
        raise UserError(f"--recipe: {stored} goes on with its own settings. Leave it out, or pass --experiment too.")
    resets = stored_settings.resets(stored, (), overrides, resuming=True)
    config = load_config(config_file=stored.params, params_override=[resets, *overrides], **flags)
    if not (call["gin_file"] or call["gin_params"]):
        stored_settings.check_gin(stored, config, (), overrides)
    if call["mode"] != "eval":
        stored_settings.warn_of_unused_server(stored, tracking_uri(config))
    return config


def _read_call(call: dict[str, Any], has_warned: bool) -> tuple[ExperimentConfig, str | None, list[str]]:
    """The config, the run's place, and the modules that were imported."""
    location, imported, stored = call["model_dir"], catalog.register(as_list(call["imports"])), None
    if location and not (call["experiment"] or as_list(call["config_file"])):
        stored = remote.open_run(location)
        location = str(stored)
    with logs.console_from(logging.ERROR) if has_warned else contextlib.nullcontext():
        return _config_of(call, stored), location, imported


def _restart_policy(config: ExperimentConfig) -> restarts.Policy:
    runtime = config.runtime
    batch_size = config.task.train_data.global_batch_size // config.trainer.gradient_accumulation_steps
    # A parameter server's job needs no restart to go on with fewer workers.
    min_workers = None if runtime.distribution_strategy == "parameter_server" else runtime.min_workers
    return restarts.Policy(runtime.max_restarts, min_workers, batch_size, len(devices.usable_gpus(runtime)))


def read_restart_policy(call: dict[str, Any]) -> restarts.Policy:
    return _restart_policy(_read_call(call, has_warned=True)[0])


def run(
    call: dict[str, Any],
    listeners: Sequence[callbacks.Listener] = (),
    has_warned: bool = False,
    restart: restarts.Restart | None = None,
) -> TrainResult:
    """`call` holds the arguments of `train`, less the listeners. `has_warned`: a launcher has read the config too."""
    if restart:
        call = {**call, "model_dir": restart.model_dir or call["model_dir"], "started": restart.started}
    config, location, imported = _read_call(call, has_warned or restart is not None)
    mode = call["mode"]
    if mode in ("eval", "continuous_eval"):
        if call["strategy"] or call["workers"]:
            logs.log.info("--mode=%s scores on one device, which gives the same scores as any strategy.", mode)
        run = _locate(location, config.experiment)
        if mode == "eval":
            overrides = [*as_list(call["params_override"]), *([{"gin": list(config.gin)}] if config.gin else [])]
            overrides += [short_flags.settings(config, *flag) for flag in short_flags.given(call).items()]
            scored = evaluate(str(run), data=call["data"], config_file=call["config_file"], params_override=overrides)
            return TrainResult(str(run), None, scored.metrics, evaluation=scored)
        _watch(run, config, listeners)
        return _result(run)
    if missing := check.missing_setting(config):
        raise UserError(missing)
    runtime, policy = config.runtime, _restart_policy(config)
    if workers := strategies.processes_to_start(runtime):
        strategy, servers = runtime.distribution_strategy, runtime.parameter_servers
        arguments = {"call": call, "has_warned": True}
        listeners = callbacks.for_launcher(listeners)
        result = restarts.launch(strategy, workers, f"{__name__}:run", arguments, lambda: policy, listeners, servers)
        return cast(TrainResult, result)
    process_main.tell_launcher(policy=policy)
    cluster = strategies.connect(runtime)
    if cluster is None:
        return TrainResult(location or "", None, {}, is_chief=False)
    if call["dry_run"]:
        return _dry_run(cluster, config, location, mode, imported, call["started"], call["max_minutes"])
    return _train(cluster, config, location, mode, listeners, imported, call["started"], call["max_minutes"], restart)
