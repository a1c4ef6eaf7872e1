"""Draws a trial's settings: away from those that failed, and never a point that another trial has."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from official_ext.common.errors import import_extra
from official_ext.tuning import space
from official_ext.tuning.sweep_file import SweepFile

optuna = import_extra("optuna", "tune")

Point = dict[str, Any]

_STATES = optuna.trial.TrialState
_MOST_RANDOM_TRIALS = 10
_TPE_DRAWS, _RANDOM_DRAWS = 5, 50


def _taken(file: SweepFile, trials: Sequence[Any]) -> set[tuple[Any, ...]]:
    return {_as_tuple(file, each.params) for each in trials if len(each.params) == len(file.space)}


def _as_tuple(file: SweepFile, point: Point) -> tuple[Any, ...]:
    return tuple(point[dimension.key] for dimension in file.space)


def is_exhausted(file: SweepFile, trials: Sequence[Any]) -> bool:
    """Whether the space is finite, and each of its points has a trial or is being given one."""
    being_drawn = sum(each.state == _STATES.RUNNING and len(each.params) < len(file.space) for each in trials)
    return len(_taken(file, trials)) + being_drawn >= space.size(file.space)


def _for_tpe(stored: Any) -> Any:
    """TPE skips failed trials, so their settings would look unexplored. It ranks last one pruned with no score."""
    if stored.state != _STATES.FAIL:
        return stored
    return optuna.trial.create_trial(state=_STATES.PRUNED, params=stored.params, distributions=stored.distributions)


def _draw(file: SweepFile, sampler: Any, direction: Any, history: Sequence[Any]) -> Point:
    # In a study of its own, since a stored trial cannot give its settings back.
    scratch = optuna.create_study(direction=direction, sampler=sampler)
    scratch.add_trials(history)
    trial = scratch.ask()
    for dimension in file.space:
        dimension.suggest(trial)
    return dict(trial.params)


def _candidates(file: SweepFile, direction: Any, others: Sequence[Any], number: int) -> Iterator[Point]:
    # Seeded for each trial: one seed for the study would draw the first trials again after a restart.
    seeds = ((file.seed * 1_000_003 + number + attempt * 2_654_435_761) % 2**32 for attempt in itertools.count())
    if file.sampler == "tpe":
        # Optuna's default of ten random trials would leave a short sweep nothing but those.
        at_random = min(_MOST_RANDOM_TRIALS, max(2, math.ceil(file.trials / 3)))
        history = [_for_tpe(each) for each in others]
        for seed in itertools.islice(seeds, _TPE_DRAWS):
            sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=at_random, constant_liar=True)
            yield _draw(file, sampler, direction, history)
    for seed in itertools.islice(seeds, _RANDOM_DRAWS):
        yield _draw(file, optuna.samplers.RandomSampler(seed), direction, ())
    if math.isfinite(size := space.size(file.space)):
        yield from (space.grid_point(file.space, place) for place in range(int(size)))


def next_point(file: SweepFile, direction: Any, others: Sequence[Any], number: int) -> Point:
    """The settings of trial `number`, as Optuna stores them. With one `task.seed`, a repeat would teach nothing."""
    if file.sampler == "grid":
        return space.grid_point(file.space, number)
    taken = _taken(file, others)
    for point in _candidates(file, direction, others, number):
        if _as_tuple(file, point) not in taken:
            break
    # A repeat only where two machines asked for the last point at once.
    return point
