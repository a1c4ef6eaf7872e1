"""`train --max_minutes`: a timed trial in a temporary folder picks the run's length."""

import gc
import logging
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from official_ext.common import logs
from official_ext.common.errors import UserError
from official_ext.config import ExperimentConfig, auto, check, length
from official_ext.distribute.cluster import Cluster
from official_ext.reporting import listeners
from official_ext.training import auto_settings, estimate, frozen_features, models, session, timed_trial
from official_ext.training.estimate import Timing, duration
from official_ext.training.run_directory import RunDirectory

# Shares of the time: what the trial's steps take, and what is held back because a machine's speed varies.
_TRIAL_SHARE, _RESERVE_SHARE = 0.03, 0.05
# Of the time that is left for caching and training, what further views of the features may take.
_CACHING_SHARE = 0.6
# The trial's steps repeat so many images, so that it need not wait for the feature cache.
_TRIAL_IMAGES = 8
_LEAST_TRIAL_S, _MOST_TRIAL_S = 2.0, 60.0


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
def _try(
    config: ExperimentConfig,
    cluster: Cluster,
    mode: str,
    imports: Sequence[str],
    started: float,
    minutes: float,
    most_views: int,
) -> _Trial:
    """Times the run's parts. Then it caches up to `most_views` views of the features, unless there is no time."""
    seconds = 60 * minutes
    with tempfile.TemporaryDirectory(prefix="official-ext-") as folder:
        run = cluster.from_chief(lambda: RunDirectory(Path(folder)))
        own = listeners.file_listeners() if cluster.is_chief else []
        prepared = session.prepare(config, run, cluster, mode, own, imports, started, cached_images=_TRIAL_IMAGES)
        with logs.console_from(logging.WARNING):
            timing = timed_trial.measure(prepared, min(max(_TRIAL_SHARE * seconds, _LEAST_TRIAL_S), _MOST_TRIAL_S))
    if prepared.caching is None:
        return _Trial(timing, min(most_views, 1))
    caching_s = frozen_features.seconds_to_store(prepared.caching, cluster)
    fixed_s = max(cluster.gather(time.monotonic() - started + estimate.seconds_of(config, timing, 1, mode)))
    free_s = (1 - _RESERVE_SHARE) * seconds - fixed_s
    if caching_s > free_s:
        raise _no_time(minutes, fixed_s + caching_s, caching_s)
    deadline = time.monotonic() + _CACHING_SHARE * free_s
    views, reopening_s = frozen_features.store_within(config, prepared.caching, cluster, most_views, deadline)
    return _Trial(timing.with_more_once(reopening_s), views)


def _pick(
    config: ExperimentConfig,
    chosen: dict[str, Any],
    cluster: Cluster,
    mode: str,
    imports: Sequence[str],
    started: float,
    minutes: float,
) -> dict[str, Any]:
    seconds, most_views = 60 * minutes, chosen.get(auto.VIEWS, 0)
    logs.log.info("Timing a trial, to find the length that fits in --max_minutes=%g.", minutes)
    tried = auto_settings.applied(config, {**chosen, **({auto.VIEWS: 1} if most_views else {})})
    timing, views = _try(tried, cluster, mode, imports, started, minutes, most_views)
    gc.collect()  # The trial's model leaves the devices before the run's is built.
    spent = max(cluster.gather(time.monotonic() - started))
    timing = cluster.from_chief(lambda: timing)
    steps = estimate.steps_within(config, timing, (1 - _RESERVE_SHARE) * seconds - spent, mode)
    if not steps:
        raise _no_time(minutes, spent + estimate.seconds_of(config, timing, 1, mode))
    if views < most_views:
        logs.log.info("Chose %s=%d instead: there is no time to cache more.", auto.VIEWS, views)
    reason = f"{duration(spent)} of --max_minutes={minutes:g} are spent, and a step takes {timing.step_s:.3g} s"
    logs.log.info("Chose %s=%d: %s.", auto.STEPS, steps, reason)
    return {auto.STEPS: steps, **({auto.VIEWS: views} if most_views else {})}


def fit(
    config: ExperimentConfig,
    run: RunDirectory | None,
    cluster: Cluster,
    mode: str,
    imports: Sequence[str],
    started: float,
    minutes: float | None,
) -> Fitted:
    """Every process of the cluster calls this, and gets the same length. `run` is only read."""
    if minutes is None:
        return Fitted(config, {})
    if run and cluster.from_chief(lambda: session.has_checkpoint(run)):
        steps = cluster.from_chief(lambda: estimate.kept_steps(run, minutes))
        return Fitted(length.with_settings(config, {auto.STEPS: steps}), {})
    chosen = cluster.from_chief(lambda: auto_settings.for_new_run(config))
    earlier = cluster.from_chief(lambda: run and estimate.earlier_choice(run, config, chosen, minutes))
    chosen = {**chosen, **(earlier or _pick(config, chosen, cluster, mode, imports, started, minutes))}
    config = auto_settings.applied(config, chosen)
    if longer := check.schedule_past_the_end(config):
        logs.log.warning("--max_minutes: %s", longer)
    return Fitted(config, {"chosen": chosen, estimate.METADATA_KEY: minutes})
