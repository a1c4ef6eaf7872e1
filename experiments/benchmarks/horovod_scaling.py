"""ICNet on two Horovod ranks with a core each, against one rank on one core, at the same batch for each rank.

The jobs take turns of a few steps, frozen in between, so that a change in the machine's speed affects them all.
Two unconnected jobs side by side show the most that the machine allows: cores share caches and memory.
"""

import contextlib
import multiprocessing
import os
import statistics
import tempfile
from collections.abc import Sequence
from multiprocessing.connection import Connection

import harness
import psutil  # Horovod depends on it.

import official_ext

BATCH_PER_RANK, STEPS_PER_TURN, ROUNDS = 8, 3, 15


def train(cores: Sequence[int], sync_batch_norm: bool, line: Connection) -> None:
    from official_ext.training import callbacks

    def end_turn(event: callbacks.Event) -> None:
        if isinstance(event, callbacks.Stepped):
            line.send(event.images_per_second)
            line.recv()

    os.sched_setaffinity(0, cores)
    override = {
        "trainer": {"train_steps": 1000, "summary_interval": STEPS_PER_TURN, "checkpoint_interval": 0},
        "task.train_data.global_batch_size": BATCH_PER_RANK * len(cores),
        "runtime": {"sync_batch_norm": sync_batch_norm},
        "tracking.report": False,
    }
    official_ext.train(
        "icnet_pets",
        data="demo",
        model_dir=line.recv(),
        params_override=override,
        mode="train",
        strategy="horovod",
        workers=len(cores),
        listeners=[end_turn],
    )


class Job(contextlib.AbstractContextManager):
    """A training that runs only during its turns. Its start, tracing included, is over when it has been made."""

    def __init__(self, cores: Sequence[int], sync_batch_norm: bool = True) -> None:
        self._folder = tempfile.TemporaryDirectory()
        self._line, theirs = multiprocessing.Pipe()
        process = multiprocessing.Process(target=train, args=(cores, sync_batch_norm, theirs))
        with theirs:
            process.start()
        self._line.send(self._folder.name)
        self._line.recv()
        launcher = psutil.Process(process.pid)
        self._processes = [*launcher.children(recursive=True), launcher]
        self._freeze()

    def _freeze(self) -> None:
        for process in self._processes:
            process.suspend()

    def begin_turn(self) -> None:
        for process in self._processes:
            process.resume()
        self._line.send(None)

    def end_turn(self) -> float:
        speed = float(self._line.recv())
        self._freeze()
        return speed

    def __exit__(self, *error: object) -> None:
        for process in self._processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._folder.cleanup()


def speed(jobs: Sequence[Job]) -> float:
    """The images/s of one turn of the jobs, side by side."""
    for job in jobs:
        job.begin_turn()
    return sum(job.end_turn() for job in jobs)


def main() -> None:
    pair = sorted(os.sched_getaffinity(0))[:2]
    with Job(pair[:1]) as first, Job(pair[1:]) as second, Job(pair) as synchronised, Job(pair, False) as apart:
        cases = {"sync_batch_norm": [synchronised], "no_sync_batch_norm": [apart], "unconnected": [first, second]}
        alone, speeds = [], {name: [] for name in cases}
        for number in range(ROUNDS):
            alone.append(speed([(first, second)[number % 2]]))
            for name, jobs in cases.items():
                speeds[name].append(speed(jobs))
    for name, two in speeds.items():
        efficiency = statistics.median(both / (2 * one) for both, one in zip(two, alone, strict=True))
        harness.report(case=name, one=statistics.median(alone), two=statistics.median(two), efficiency=efficiency)


if __name__ == "__main__":
    main()
