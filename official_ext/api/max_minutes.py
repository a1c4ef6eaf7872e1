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
from official_ext.training import choices, frozen_features, seeds, session, time_budget, timed_trial
from official_ext.training.estimate import Timing, duration
from official_ext.training.run_directory import RunDirectory

# Shares of the time: by when further views of the features must be cached, what the trial's steps take, and what
# is held back because a machine's speed varies.
_CACHING_SHARE, _TRIAL_SHARE, _RESERVE_SHARE = 0.5, 0.03, 0.05
_LEAST_TRIAL_S, _MOST_TRIAL_S = 2.0, 60.0


class Fitted(NamedTuple):
    """A config with its length, and what a new run's metadata says of how it came about."""

    config: ExperimentConfig
    record: dict[str, Any]


class _Trial(NamedTuple):
    timing: Timing
    views: int


@seeds.preserved()
def _try(
    config: ExperimentConfig,
    cluster: Cluster,
    mode: str,
    imports: Sequence[str],
    started: float,
    seconds: float,
    most_views: int,
) -> _Trial:
    """Times the run's parts. First it caches up to `most_views` views of the features, while there is time."""
    with tempfile.TemporaryDirectory(prefix="official-ext-") as folder:
        run = cluster.from_chief(lambda: RunDirectory(Path(folder)))
        own = listeners.file_listeners() if cluster.is_chief else []
        prepared = session.prepare(config, run, cluster, mode, own, imports, started)
        views, reopening_s = frozen_features.cache_more_views(
            config,
            prepared.task,
            prepared.loop.learner,
            cluster,
            prepared.caching_s,
            most_views,
            deadline=started + _CACHING_SHARE * seconds,
            validates=mode != "train",
        )
        with logs.console_from(logging.WARNING):
            timing = timed_trial.measure(prepared, min(max(_TRIAL_SHARE * seconds, _LEAST_TRIAL_S), _MOST_TRIAL_S))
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
    tried = choices.applied(config, {**chosen, **({auto.VIEWS: 1} if most_views else {})})
    timing, views = _try(tried, cluster, mode, imports, started, seconds, most_views)
    gc.collect()  # The trial's model leaves the devices before the run's is built.
    spent = max(cluster.gather(time.monotonic() - started))
    timing = cluster.from_chief(lambda: timing)
    steps = time_budget.steps_within(config, timing, (1 - _RESERVE_SHARE) * seconds - spent, mode)
    if not steps:
        least = (spent + time_budget.seconds_of(config, timing, 1, mode)) / (1 - _RESERVE_SHARE)
        raise UserError(
            f"--max_minutes: {minutes:g} leaves no time to train. Starting, caching and validating take about"
            f" {least / 60:.2g} minutes here, or less now that the caches are full. Raise it, or lower --image_size."
        )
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
        steps = cluster.from_chief(lambda: time_budget.kept_steps(run, minutes))
        return Fitted(length.with_settings(config, {auto.STEPS: steps}), {})
    chosen = cluster.from_chief(lambda: choices.for_new_run(config))
    earlier = cluster.from_chief(lambda: run and time_budget.earlier_choice(run, config, chosen, minutes))
    chosen = {**chosen, **(earlier or _pick(config, chosen, cluster, mode, imports, started, minutes))}
    config = choices.applied(config, chosen)
    if longer := check.schedule_past_the_end(config):
        logs.log.warning("--max_minutes: %s", longer)
    return Fitted(config, {"chosen": chosen, time_budget.METADATA_KEY: minutes})
