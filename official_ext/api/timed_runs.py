"""`train --dry_run` and `train --max_minutes`. Both time a short trial of the run in a temporary folder."""

import contextlib
import gc
import logging
import math
import shutil
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from official_ext.common import logs
from official_ext.common.errors import UserError
from official_ext.config import ExperimentConfig, auto, check, keys, length
from official_ext.distribute.cluster import Cluster
from official_ext.reporting import console, listeners
from official_ext.training import auto_settings, estimate, frozen_features, models, session, timed_trial
from official_ext.training.checkpoints import Checkpoints
from official_ext.training.estimate import Estimate, Timing, duration
from official_ext.training.request import TrainRequest
from official_ext.training.run_directory import RunDirectory

_HARMFUL_WAIT_SHARE = 0.1
# Shares of the time: what the trial's steps take, and what is held back because a machine's speed varies.
_TRIAL_SHARE, _RESERVE_SHARE = 0.03, 0.05
# Of the time that is left for caching and training, what further views of the features may take.
_CACHING_SHARE = 0.6
# The trial's steps repeat so many images, so that it need not wait for the feature cache.
_TRIAL_IMAGES = 8
_LEAST_TRIAL_S, _MOST_TRIAL_S = 2.0, 60.0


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


def _summary(prepared: session.Prepared, timing: Timing, earlier_s: float) -> Estimate:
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


@models.preserved()
def dry_run(request: TrainRequest, config: ExperimentConfig, run: RunDirectory | None, cluster: Cluster) -> Estimate:
    """Every process of the cluster calls this. `run` is where the real run would be; it is only read."""
    earlier_s = time.monotonic() - request.started
    logs.log.info("A dry run of %s, on %s", config.experiment, cluster.description)
    with contextlib.ExitStack() as stack:

        def make_run() -> RunDirectory:
            return _stand_in(run, Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="official-ext-"))))

        # These only write in the run's folder, and their time is part of a run's.
        own = listeners.file_listeners() if cluster.is_chief else []
        prepared = session.prepare(request, config, cluster.from_chief(make_run), cluster, own)
        if not prepared.steps:
            raise UserError(f"{run} has done all its steps, so there is nothing to time. Raise trainer.train_steps.")
        logs.log.info("Timing the input, the step and the rest.")
        with logs.console_from(logging.WARNING):
            timing = timed_trial.measure(prepared)
    if timing.compute_s < (1 - _HARMFUL_WAIT_SHARE) * timing.step_s:
        logs.log.warning("The step will wait for input. %s", console.input_advice(config))
    if not prepared.steps.start:
        listeners.point_to_gpu_recipe(prepared.loop.config)
    return _summary(prepared, timing, earlier_s)


class Fitted(NamedTuple):
    """A config with its length, and what a new run's metadata says of how it came about."""

    config: ExperimentConfig
    record: dict[str, Any]


class _Trial(NamedTuple):
    timing: Timing
    views: int


def _no_time(minutes: float, needed_s: float, caching_s: float = 0.0) -> UserError:
    caching = f", of which {duration(caching_s)} to cache the backbone's features" if caching_s >= 1 else ""
    return UserError(
        f"--max_minutes: {minutes:g} leaves no time to train. Starting, caching and validating take about"
        f" {needed_s / (1 - _RESERVE_SHARE) / 60:.2g} minutes here{caching}. Raise it, or lower --image_size."
    )


@models.preserved()
def _try(request: TrainRequest, config: ExperimentConfig, cluster: Cluster, minutes: float, most_views: int) -> _Trial:
    """Times the run's parts. Then it caches up to `most_views` views of the features, unless there is no time."""
    seconds = 60 * minutes
    with tempfile.TemporaryDirectory(prefix="official-ext-") as folder:
        run = cluster.from_chief(lambda: RunDirectory(Path(folder)))
        own = listeners.file_listeners() if cluster.is_chief else []
        prepared = session.prepare(request, config, run, cluster, own, cached_images=_TRIAL_IMAGES)
        with logs.console_from(logging.WARNING):
            timing = timed_trial.measure(prepared, min(max(_TRIAL_SHARE * seconds, _LEAST_TRIAL_S), _MOST_TRIAL_S))
    if prepared.caching is None:
        return _Trial(timing, min(most_views, 1))
    caching_s = frozen_features.seconds_to_store(prepared.caching, cluster)
    fixed_s = max(
        cluster.gather(time.monotonic() - request.started + estimate.seconds_of(config, timing, 1, request.mode))
    )
    free_s = (1 - _RESERVE_SHARE) * seconds - fixed_s
    if caching_s > free_s:
        raise _no_time(minutes, fixed_s + caching_s, caching_s)
    deadline = time.monotonic() + _CACHING_SHARE * free_s
    views, reopening_s = frozen_features.store_within(config, prepared.caching, cluster, most_views, deadline)
    return _Trial(timing.with_more_once(reopening_s), views)


def _pick(
    request: TrainRequest, config: ExperimentConfig, chosen: dict[str, Any], cluster: Cluster, minutes: float
) -> dict[str, Any]:
    seconds, most_views = 60 * minutes, chosen.get(auto.VIEWS, 0)
    logs.log.info("Timing a trial, to find the length that fits in --max_minutes=%g.", minutes)
    tried = auto_settings.applied(config, {**chosen, **({auto.VIEWS: 1} if most_views else {})})
    timing, views = _try(request, tried, cluster, minutes, most_views)
    gc.collect()  # The trial's model leaves the devices before the run's is built.
    spent = max(cluster.gather(time.monotonic() - request.started))
    timing = cluster.from_chief(lambda: timing)
    steps = estimate.steps_within(config, timing, (1 - _RESERVE_SHARE) * seconds - spent, request.mode)
    if not steps:
        raise _no_time(minutes, spent + estimate.seconds_of(config, timing, 1, request.mode))
    if views < most_views:
        logs.log.info("Chose %s=%d instead: there is no time to cache more.", auto.VIEWS, views)
    reason = f"{duration(spent)} of --max_minutes={minutes:g} are spent, and a step takes {timing.step_s:.3g} s"
    logs.log.info("Chose %s=%d: %s.", auto.STEPS, steps, reason)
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
    chosen = {**chosen, **(earlier or _pick(request, config, chosen, cluster, minutes))}
    config = auto_settings.applied(config, chosen)
    if longer := check.schedule_past_the_end(config):
        logs.log.warning("--max_minutes: %s", longer)
    return Fitted(config, {"chosen": chosen, estimate.METADATA_KEY: minutes})
