"""The part of `train` that needs TensorFlow: one process's share of a run."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from official_ext.api import timed_runs
from official_ext.api.evaluate import evaluate
from official_ext.api.experiments import load_config
from official_ext.common import files, logs, manifest
from official_ext.common.errors import UserError
from official_ext.config import ExperimentConfig, RuntimeConfig, auto, check, short_flags
from official_ext.distillation import distiller
from official_ext.distribute import cluster_env, devices, launcher, process_main, strategies
from official_ext.distribute.cluster import Cluster
from official_ext.reporting.listeners import standard_listeners
from official_ext.reporting.mlflow_logging import tracking_uri
from official_ext.reporting.report.history import History
from official_ext.tasks import catalog
from official_ext.training import (
    auto_settings,
    callbacks,
    continuous_eval,
    estimate,
    foreign_files,
    models,
    remote,
    run_directory,
    session,
    stored_settings,
)
from official_ext.training.checkpoints import Checkpoints
from official_ext.training.evaluator import Evaluation
from official_ext.training.request import TrainRequest, TrainResult
from official_ext.training.run_directory import REPORT, RunDirectory


def _result(run: RunDirectory) -> TrainResult:
    best = Checkpoints(run.best).steps()
    rows = [row for row in run.read_metrics("validation") if row["step"] in best[-1:]]
    if not rows:
        return TrainResult(str(run), None, {})
    metrics = {name: value for name, value in rows[-1].items() if name not in run_directory.ROW_KEYS}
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
    if config.tracking.report and not manifest.may_replace_report(run.path / REPORT):
        foreign_files.refuse(run, [REPORT])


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


def _dry_run(request: TrainRequest, config: ExperimentConfig, cluster: Cluster) -> TrainResult:
    with cluster.working(config.runtime.stall_timeout_s):
        run = cluster.from_chief(lambda: _existing(request.model_dir, config))
        with logs.console_from(logging.NOTSET if cluster.is_chief else logging.ERROR):
            config = timed_runs.fit_max_minutes(request, config, run, cluster).config
            estimate = timed_runs.dry_run(request, config, run, cluster)
    return TrainResult(str(run or request.model_dir or ""), None, {}, cluster.is_chief, estimate)


def _log_launch(runtime: RuntimeConfig, restart: launcher.Restart | None) -> None:
    if restart:
        logs.log.debug("%s", restart.message)  # For train.log: the launcher has shown it on the console.
        return
    idle = cluster_env.restart_warnings(runtime.distribution_strategy, runtime.max_restarts, runtime.min_workers)
    for warning in (*cluster_env.binding_warnings(), *idle):
        logs.log.warning("%s", warning)


def _tell_of_saves(event: callbacks.Event) -> None:
    if isinstance(event, callbacks.Saved):
        process_main.tell_launcher(has_saved=True)


@models.preserving_random_state()
def _train(
    request: TrainRequest,
    config: ExperimentConfig,
    cluster: Cluster,
    listeners: Sequence[callbacks.Listener],
    restart: launcher.Restart | None,
) -> TrainResult:
    with cluster.working(config.runtime.stall_timeout_s):
        run = cluster.from_chief(lambda: _locate(request.model_dir, config.experiment))
        process_main.tell_launcher(model_dir=str(run))
        if not cluster.is_chief:
            with logs.console_from(logging.ERROR):
                config = timed_runs.fit_max_minutes(request, config, run, cluster).config
                session.prepare(request, config, run, cluster, distiller.for_run(config, cluster), []).train()
            return TrainResult(str(run), None, {}, is_chief=False)
        with _as_chief(run, config) as upload:
            catalog.point_to_successor(config.experiment)
            _log_launch(config.runtime, restart)
            logs.log.info("%s runs on %s, in %s", config.experiment, cluster.description, run)
            with logs.console_without() as said:
                config, notes = timed_runs.fit_max_minutes(request, config, run, cluster)
            listeners = [*standard_listeners(config), _tell_of_saves, callbacks.Dispatcher(listeners)]
            # A timed trial has gone through the start of a run, with all that it says of the data.
            with logs.console_without(said):
                session.prepare(
                    request, config, run, cluster, distiller.for_run(config, cluster), listeners, upload, notes
                ).train()
        return _result(run)


def _config_of(request: TrainRequest, stored: RunDirectory | None) -> ExperimentConfig:
    """From the request, on top of the settings of `stored` if that is given."""
    load = functools.partial(
        load_config,
        recipe=request.recipe,
        data=request.data,
        strategy=request.strategy,
        workers=request.workers,
        gin_file=request.gin_files,
        gin_params=request.gin_params,
        **short_flags.given(request.short_flags),
    )
    overrides = list(request.overrides)
    if request.max_minutes is not None:
        if lengths := stored_settings.given_keys((), overrides) & {auto.STEPS, "trainer.epochs"}:
            raise UserError(f"--max_minutes contradicts {min(lengths)} in --params_override. Keep one of them.")
        overrides.append({auto.STEPS: estimate.STAND_IN_STEPS})
    if stored is None:
        return load(experiment=request.experiment, config_file=request.config_files, params_override=overrides)
    if request.recipe:
        raise UserError(f"--recipe: {stored} goes on with its own settings. Leave it out, or pass --experiment too.")
    resets = stored_settings.resets(stored, (), overrides, resuming=True)
    config = load(config_file=stored.params, params_override=[resets, *overrides])
    if not (request.gin_files or request.gin_params):
        stored_settings.check_gin(stored, config, (), overrides)
    if request.mode != "eval":
        stored_settings.warn_of_unused_server(stored, tracking_uri(config))
    return config


def _resolve(request: TrainRequest, has_warned: bool) -> tuple[TrainRequest, ExperimentConfig]:
    """Imports the plug-ins and reads the config. The request comes back with their full paths, and a resumed run's."""
    request, stored = dataclasses.replace(request, imports=catalog.register(request.imports)), None
    if request.model_dir and not (request.experiment or request.config_files):
        stored = remote.open_run(request.model_dir)
        request = dataclasses.replace(request, model_dir=str(stored))
    with logs.console_from(logging.ERROR) if has_warned else contextlib.nullcontext():
        return request, _config_of(request, stored)


def _restart_policy(config: ExperimentConfig) -> launcher.RestartPolicy:
    runtime = config.runtime
    batch_size = config.task.train_data.global_batch_size // config.trainer.gradient_accumulation_steps
    # A parameter server's job needs no restart to go on with fewer workers.
    min_workers = None if runtime.distribution_strategy == "parameter_server" else runtime.min_workers
    return launcher.RestartPolicy(runtime.max_restarts, min_workers, batch_size, len(devices.usable_gpus(runtime)))


def read_restart_policy(request: TrainRequest) -> launcher.RestartPolicy:
    return _restart_policy(_resolve(request, has_warned=True)[1])


def _evaluate_only(
    request: TrainRequest, config: ExperimentConfig, listeners: Sequence[callbacks.Listener]
) -> TrainResult:
    if request.strategy or request.workers:
        logs.log.info("--mode=%s scores on one device, which gives the same scores as any strategy.", request.mode)
    run = _locate(request.model_dir, config.experiment)
    if request.mode == "continuous_eval":
        _watch(run, config, listeners)
        return _result(run)
    overrides = [*request.overrides, *([{"gin": list(config.gin)}] if config.gin else [])]
    overrides += [short_flags.settings(config, *flag) for flag in short_flags.given(request.short_flags).items()]
    scored = evaluate(str(run), data=request.data, config_file=request.config_files, params_override=overrides)
    return TrainResult(str(run), None, scored.metrics, evaluation=scored)


def run(
    given: TrainRequest,
    listeners: Sequence[callbacks.Listener] = (),
    restart: launcher.Restart | None = None,
    has_warned: bool = False,
) -> TrainResult:
    """Trains or evaluates here, or launches the workers that do. `has_warned`: a launcher has read the config too."""
    if restart:
        given = dataclasses.replace(given, model_dir=restart.model_dir or given.model_dir, started=restart.started)
    request, config = _resolve(given, has_warned or restart is not None)
    if not request.trains:
        return _evaluate_only(request, config, listeners)
    if missing := check.missing_setting(config):
        raise UserError(missing)
    runtime, policy = config.runtime, _restart_policy(config)
    if workers := strategies.processes_to_start(runtime):
        strategy, servers = runtime.distribution_strategy, runtime.parameter_servers
        work = functools.partial(run, given, has_warned=True)
        return launcher.launch_with_restarts(
            strategy, workers, work, lambda: policy, callbacks.for_launcher(listeners), servers
        )
    process_main.tell_launcher(policy=policy)
    cluster = strategies.connect(runtime)
    if cluster is None:
        return TrainResult(request.model_dir or "", None, {}, is_chief=False)
    if request.dry_run:
        return _dry_run(request, config, cluster)
    return _train(request, config, cluster, listeners, restart)
