"""Times each part of a run for a few seconds, with the run's own loop."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

from official_ext.common.logs import log
from official_ext.distribute.cluster import Cluster
from official_ext.training import callbacks
from official_ext.training.estimate import Timing
from official_ext.training.evaluator import Evaluator
from official_ext.training.session import Prepared
from official_ext.training.trainer import INPUT_WAIT

INPUT_S, STEPS_S, VALIDATION_S, WARM_UP_S = 1.5, 6.0, 1.0, 0.5
# XLA compiles, and cuDNN picks its kernels, in the steps after the first.
_WARM_UP_STEPS = 2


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
