"""`train --dry_run` and `train --max_minutes`. Both time a short trial of the run in a temporary folder."""

import contextlib
import dataclasses
import gc
import logging
import math
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from official_ext.common import logs
from official_ext.common.errors import UserError
from official_ext.common.logs import log
from official_ext.config import ExperimentConfig, auto, check, keys, length
from official_ext.distillation import distiller
from official_ext.distribute.cluster import Cluster
from official_ext.reporting import console, listeners
from official_ext.training import auto_settings, callbacks, estimate, frozen_features, models, session
from official_ext.training.checkpoints import Checkpoints
from official_ext.training.estimate import Estimate, Timing, duration
from official_ext.training.evaluator import Evaluator
from official_ext.training.request import TrainRequest
from official_ext.training.run_directory import RunDirectory
from official_ext.training.session import Prepared
from official_ext.training.trainer import INPUT_WAIT

INPUT_S, STEPS_S, VALIDATION_S, WARM_UP_S = 1.5, 6.0, 1.0, 0.5
# XLA compiles, and cuDNN picks its kernels, in the steps after the first.
_WARM_UP_STEPS = 2
_HARMFUL_WAIT_SHARE = 0.1
# Shares of the time: what the trial's steps take, and what is held back because a machine's speed varies.
_TRIAL_SHARE, _RESERVE_SHARE = 0.03, 0.05
# Of the time that is left for caching and training, what further views of the features may take.
_CACHING_SHARE = 0.6
# The trial's steps repeat so many images, so that it need not wait for the feature cache.
_TRIAL_IMAGES = 8
_LEAST_TRIAL_S, _MOST_TRIAL_S = 2.0, 60.0


class _Timed(NamedTuple):
    units: int
    seconds: float

    def each(self, otherwise: "_Timed") -> float:
        """Seconds a unit. A very short run may have no steps left to time."""
        timed = self if self.units else otherwise
        return timed.seconds / timed.units


def _seconds(cluster: Cluster, action: Callable[[], object]) -> float:
    """The slowest process's time, so that all of them decide alike."""
    started = time.perf_counter()
    action()
    return max(cluster.gather(time.perf_counter() - started))


def _repeat(cluster: Cluster, action: Callable[[int], object], seconds: float, most: int, at_once: int) -> _Timed:
    """Calls `action` with growing counts of up to `at_once`, for about `seconds` or until they add up to `most`."""
    done, spent, count = 0, 0.0, 1
    while done < most and spent < seconds:
        count = min(count, at_once, most - done)
        spent += _seconds(cluster, lambda: action(count))  # noqa: B023
        done += count
        count = math.ceil(min(4 * count, (seconds - spent) * done / spent))
    return _Timed(done, spent)


def _time_input(prepared: Prepared, share: float) -> float:
    cluster, left = prepared.loop.cluster, len(prepared.steps)
    with prepared.task.input_errors():
        batches = iter(prepared.loop.trainer.train_dataset)

        def take(count: int) -> None:
            for _ in range(count):
                next(batches)

        # The workers' start is in the first batch, and those that they made meanwhile come at once after it.
        first = _repeat(cluster, take, math.inf, 1, 1)
        warm = _repeat(cluster, take, share * WARM_UP_S, (left - 1) // 2, left)
        return _repeat(cluster, take, share * INPUT_S, left - 1 - warm.units, left).each(first)


def _time_steps(prepared: Prepared, seconds: float) -> tuple[float, float, float]:
    """The seconds of a step, those that it waits for input, and what the first steps take on top."""
    loop, left = prepared.loop, len(prepared.steps)
    at_once = loop.config.trainer.steps_per_loop or 1
    first = _repeat(loop.cluster, loop.train, math.inf, max(1, min(1 + _WARM_UP_STEPS, left - 1)), 1)
    loop.summarise()
    timed = _repeat(loop.cluster, loop.train, seconds, left - first.units, at_once)
    waited = float(loop.progress.window[INPUT_WAIT]) / timed.units if timed.units else 0.0
    step = timed.each(first)
    return step, waited, max(0.0, first.seconds - first.units * step)


def _time_validation(prepared: Prepared, evaluator: Evaluator) -> tuple[float | None, float]:
    """The seconds of a whole validation, and what the first takes on top."""
    loop, config, task = prepared.loop, prepared.loop.config, prepared.task
    # With its pictures and records, which cost the same for one batch as for all.
    first, one_batch = (_seconds(loop.cluster, lambda: loop.validate(evaluator, batches=1)) for _ in range(2))
    size = config.task.validation_data.global_batch_size
    total = math.ceil(len(task.fed_examples("validation")) / size) if task.dataset else config.trainer.validation_steps
    if total < 1:
        log.warning("The estimate leaves out validation, whose size is unknown. Set trainer.validation_steps.")
        return None, first
    count = min(total - 1, max(4, math.ceil(VALIDATION_S / one_batch)))
    rest = count and (total - 1) / count * _seconds(loop.cluster, lambda: evaluator.score(loop.progress.step, count))
    return one_batch + rest, max(0.0, first - one_batch)


def measure(prepared: Prepared, steps_s: float = STEPS_S) -> Timing:
    """Every process of the cluster calls this. It trains and saves, so give it a run that will be thrown away.

    Args:
        steps_s: For how long steps are timed. The input's time is in proportion.
    """
    loop, cluster = prepared.loop, prepared.loop.cluster
    validation = None
    try:
        once = prepared.build_s + _seconds(cluster, prepared.start)
        input_s = _time_input(prepared, steps_s / STEPS_S)
        step, waited, first_steps = _time_steps(prepared, steps_s)
        first_save = _seconds(cluster, lambda: loop.checkpoint(is_interim=False))
        if loop.evaluator:
            validation, first_validation = _time_validation(prepared, loop.evaluator)
            once += first_validation
        once += first_steps + _seconds(cluster, lambda: loop.emit(callbacks.Ended(loop.progress.step, "stopped")))
    finally:
        loop.trainer.release_input()
    # Batches that were made while the step was traced can hide a slow input for the whole trial.
    return Timing(input_s, step - waited, max(step, input_s), validation, first_save, once)


def _stand_in(run: RunDirectory | None, folder: Path) -> RunDirectory:
    """A run in `folder` that resumes as `run` would. Messages give the name of `run`."""
    if run is None:
        return RunDirectory(folder)
    copy, checkpoints = RunDirectory(folder, str(run)), Checkpoints(run.path)
    if checkpoints.steps():
        run.require_run()
        for path in (run.params, run.metadata):
            shutil.copy(path, folder)
        checkpoints.restore_newest(
            lambda step: Checkpoints(folder).copy_from(checkpoints, step, checkpoints.state(step), keep=1)
        )
    return copy


def _summary(prepared: Prepared, timing: Timing, earlier_s: float) -> Estimate:
    loop, config, model = prepared.loop, prepared.loop.config, prepared.loop.learner.model
    size, backbone = config.task.train_data.global_batch_size, keys.lookup(config, "task.model.backbone.type")
    parts = timing.of_run(prepared.steps, loop.validation_interval, config.trainer.checkpoint_interval or 0)
    parts["start_and_end"] += earlier_s
    return Estimate(
        experiment=config.experiment,
        devices=loop.cluster.description,
        data=prepared.findings.as_dict() if prepared.findings else None,
        model=type(model).__name__ + (f" on {backbone}" if backbone else ""),
        parameters=model.count_params(),
        trainable_parameters=sum(math.prod(each.shape) for each in model.trainable_variables),
        input_size=prepared.task.input_size,
        precision=config.runtime.mixed_precision_dtype or "float32",
        batch_size=size,
        train_steps=prepared.steps.stop,
        steps=len(prepared.steps),
        input_images_per_second=size / timing.input_s,
        step_images_per_second=size / timing.compute_s,
        images_per_second=size / timing.step_s,
        seconds=sum(parts.values()),
        seconds_by_part=parts,
    )


@models.preserving_random_state()
def dry_run(request: TrainRequest, config: ExperimentConfig, run: RunDirectory | None, cluster: Cluster) -> Estimate:
    """Every process of the cluster calls this. `run` is where the real run would be; it is only read."""
    earlier_s = time.monotonic() - request.started
    log.info("A dry run of %s, on %s", config.experiment, cluster.description)
    with contextlib.ExitStack() as stack:

        def make_run() -> RunDirectory:
            return _stand_in(run, Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="official-ext-"))))

        # These only write in the run's folder, and their time is part of a run's.
        own = listeners.file_listeners() if cluster.is_chief else []
        prepared = session.prepare(
            request, config, cluster.from_chief(make_run), cluster, distiller.for_run(config, cluster), own
        )
        if not prepared.steps:
            raise UserError(f"{run} has done all its steps, so there is nothing to time. Raise trainer.train_steps.")
        log.info("Timing the input, the step and the rest.")
        with logs.console_from(logging.WARNING):
            timing = measure(prepared)
    if timing.compute_s < (1 - _HARMFUL_WAIT_SHARE) * timing.step_s:
        log.warning("The step will wait for input. %s", console.input_advice(config))
    if not prepared.steps.start:
        listeners.point_to_gpu_recipe(prepared.loop.config)
    return _summary(prepared, timing, earlier_s)


class Fitted(NamedTuple):
    """A config with its length, and what a new run's metadata says of how it came about."""

    config: ExperimentConfig
    record: dict[str, Any]


def _no_time(minutes: float, needed_s: float, caching_s: float = 0.0) -> UserError:
    caching = f", of which {duration(caching_s)} to cache the backbone's features" if caching_s >= 1 else ""
    return UserError(
        f"--max_minutes: {minutes:g} leaves no time to train. Starting, caching and validating take about"
        f" {needed_s / (1 - _RESERVE_SHARE) / 60:.2g} minutes here{caching}. Raise it, or lower --image_size."
    )


@models.preserving_random_state()
def _run_trial(
    request: TrainRequest, config: ExperimentConfig, cluster: Cluster, minutes: float, most_views: int
) -> tuple[Timing, int]:
    """Times the run's parts. Then it caches up to `most_views` views of the features, and returns how many."""
    seconds = 60 * minutes
    with tempfile.TemporaryDirectory(prefix="official-ext-") as folder:
        run = cluster.from_chief(lambda: RunDirectory(Path(folder)))
        own = listeners.file_listeners() if cluster.is_chief else []
        prepared = session.prepare(
            request, config, run, cluster, distiller.for_run(config, cluster), own, cached_images=_TRIAL_IMAGES
        )
        with logs.console_from(logging.WARNING):
            timing = measure(prepared, min(max(_TRIAL_SHARE * seconds, _LEAST_TRIAL_S), _MOST_TRIAL_S))
    if prepared.caching is None:
        return timing, min(most_views, 1)
    caching_s = frozen_features.seconds_to_store(prepared.caching, cluster)
    fixed_s = max(
        cluster.gather(time.monotonic() - request.started + estimate.seconds_of(config, timing, 1, request.mode))
    )
    free_s = (1 - _RESERVE_SHARE) * seconds - fixed_s
    if caching_s > free_s:
        raise _no_time(minutes, fixed_s + caching_s, caching_s)
    deadline = time.monotonic() + _CACHING_SHARE * free_s
    views, reopening_s = frozen_features.store_within(config, prepared.caching, cluster, most_views, deadline)
    return dataclasses.replace(timing, once_s=timing.once_s + reopening_s), views


def _pick_length(
    request: TrainRequest, config: ExperimentConfig, chosen: dict[str, Any], cluster: Cluster, minutes: float
) -> dict[str, Any]:
    seconds, most_views = 60 * minutes, chosen.get(auto.VIEWS, 0)
    log.info("Timing a trial, to find the length that fits in --max_minutes=%g.", minutes)
    tried = auto_settings.applied(config, {**chosen, **({auto.VIEWS: 1} if most_views else {})})
    timing, views = _run_trial(request, tried, cluster, minutes, most_views)
    gc.collect()  # The trial's model leaves the devices before the run's is built.
    spent = max(cluster.gather(time.monotonic() - request.started))
    timing = cluster.from_chief(lambda: timing)
    steps = estimate.steps_within(config, timing, (1 - _RESERVE_SHARE) * seconds - spent, request.mode)
    if not steps:
        raise _no_time(minutes, spent + estimate.seconds_of(config, timing, 1, request.mode))
    if views < most_views:
        log.info("Chose %s=%d instead: there is no time to cache more.", auto.VIEWS, views)
    reason = f"{duration(spent)} of --max_minutes={minutes:g} are spent, and a step takes {timing.step_s:.3g} s"
    log.info("Chose %s=%d: %s.", auto.STEPS, steps, reason)
    return {auto.STEPS: steps, **({auto.VIEWS: views} if most_views else {})}


def fit_max_minutes(
    request: TrainRequest, config: ExperimentConfig, run: RunDirectory | None, cluster: Cluster
) -> Fitted:
    """Every process of the cluster calls this, and gets the same length. `run` is only read."""
    if request.max_minutes is None:
        return Fitted(config, {})
    minutes = float(request.max_minutes)
    if run and cluster.from_chief(lambda: session.has_checkpoint(run)):
        steps = cluster.from_chief(lambda: estimate.kept_steps(run, minutes))
        return Fitted(length.with_settings(config, {auto.STEPS: steps}), {})
    chosen = cluster.from_chief(lambda: auto_settings.for_new_run(config))
    earlier = cluster.from_chief(lambda: run and estimate.earlier_choice(run, config, chosen, minutes))
    chosen = {**chosen, **(earlier or _pick_length(request, config, chosen, cluster, minutes))}
    config = auto_settings.applied(config, chosen)
    if longer := check.schedule_past_the_end(config):
        log.warning("--max_minutes: %s", longer)
    return Fitted(config, {"chosen": chosen, estimate.METADATA_KEY: minutes})
