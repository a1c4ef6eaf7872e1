"""The input of a GPU recipe, with no model: what an image costs, how much of that holds Python's lock, how it scales.

`cost` is the CPU time of this process and its worker, up to the batch that would be copied to the device. `lock` needs
py-spy on the PATH. In `scaling` the step only sleeps, and one and two workers take turns.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import harness
import psutil

import official_ext
from official_ext.training import models

SAMPLES_A_SECOND = 1000
STEP_S = 0.005
TURNS = 3


def cpu_seconds() -> float:
    return time.process_time() + sum(sum(each.cpu_times()[:2]) for each in psutil.Process().children())


@contextlib.contextmanager
def feed(arguments: argparse.Namespace, experiment: str, data: str, workers: int) -> Iterator[Callable[..., int]]:
    """A function that takes batches for some seconds, and returns the number of images."""
    import tensorflow as tf

    overrides = [arguments.params_override, {"task.train_data.num_workers": workers}]
    task = models.make_task(official_ext.load_config(experiment, recipe="gpu", data=data, params_override=overrides))
    params = task.task_config.train_data
    task = task.for_training(range(10**6), 1)
    iterator = [iter(task.build_packed_inputs(params, tf.distribute.InputContext()))]

    @tf.function
    def take(batches: Iterator[object], count: tf.Tensor) -> None:
        for _ in tf.range(count):
            next(batches)

    def images_in(seconds: float, step_s: float = 0) -> int:
        """Like the trainer, it stays in the graph for about a loop's worth of steps."""
        started, taken, count = time.monotonic(), 0, 1
        while (spent := time.monotonic() - started) < seconds:
            count = 1 if step_s else min(2 * count, 1 + int(0.2 * taken / spent))
            take(iterator[0], tf.constant(count))
            time.sleep(step_s)
            taken += count
        return int(taken * params.global_batch_size)

    take(iterator[0], tf.constant(4 + 2 * workers))
    try:
        yield images_in
    finally:
        iterator.clear()
        task.close_inputs()


def cost(images_in: Callable[..., int], seconds: float) -> dict[str, float]:
    images_in(0.3)  # Empties the batches that were made ahead.
    own, total = time.process_time(), cpu_seconds()
    images = images_in(seconds)
    own, total = time.process_time() - own, cpu_seconds() - total
    return {"cpu_ms_an_image": 1000 * total / images, "share_in_the_trainer": own / total}


def lock(images_in: Callable[..., int], seconds: float) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        output, duration = Path(folder, "samples"), max(1, round(seconds))
        flags = f"--gil --nonblocking --format=raw --rate={SAMPLES_A_SECOND} --duration={duration} --pid={os.getpid()}"
        workers = psutil.Process().children()

        def used() -> float:
            return time.process_time() + sum(sum(each.cpu_times()[:2]) for each in workers)

        with subprocess.Popen(
            ["py-spy", "record", f"--output={output}", *flags.split()], stdout=subprocess.PIPE
        ) as spy:
            images_in(0.5)
            started, before = time.monotonic(), used()
            images = images_in(duration)
            wall_s, cpu_s = time.monotonic() - started, used() - before
            spy.communicate()
        samples = sum(int(line.rpartition(" ")[2]) for line in output.read_text().splitlines())
    held_s = max(samples, 1) / SAMPLES_A_SECOND * wall_s / duration
    return {"lock_share": held_s / cpu_s, "lock_ceiling_images_a_second": images / held_s, "lock_samples": samples}


def scaling(one: Callable[..., int], two: Callable[..., int], seconds: float) -> dict[str, float]:
    def speed(images_in: Callable[..., int]) -> float:
        images_in(1.0, STEP_S)  # Meanwhile the other feed fills up and stops, and this one's reserve runs out.
        started = time.monotonic()
        return images_in(seconds, STEP_S) / (time.monotonic() - started)

    turns = [(speed(one), speed(two)) for _ in range(TURNS)]
    ones, twos = zip(*turns, strict=True)
    ratio = statistics.median(second / first for first, second in turns)
    return {"one_worker": statistics.median(ones), "two_workers": statistics.median(twos), "two_against_one": ratio}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", nargs="+", metavar="EXPERIMENT=DATA")
    parser.add_argument("--measure", nargs="+", default=["cost", "lock"], choices=["cost", "lock", "scaling"])
    parser.add_argument("--seconds", type=float, default=4, help="Of each measurement.")
    parser.add_argument("--params_override", default="")
    parser.add_argument("--peer_python", help="Also times Ultralytics' loader on the same data YAML.")
    arguments = parser.parse_args()
    for experiment, data in (pair.split("=", 1) for pair in arguments.pairs):
        figures: dict[str, float] = {}
        with feed(arguments, experiment, data, 1) as one:
            for name, measure in (("cost", cost), ("lock", lock)):
                figures |= measure(one, arguments.seconds) if name in arguments.measure else {}
            if "scaling" in arguments.measure:
                with feed(arguments, experiment, data, 2) as two:
                    figures |= scaling(one, two, arguments.seconds)
        if arguments.peer_python:
            peer = harness.peer(arguments.peer_python, "yolo_loader.py", f"--data={data}")["cpu_ms_an_image"]
            figures |= {"peer_cpu_ms_an_image": peer, "share_of_the_peers": figures["cpu_ms_an_image"] / peer}
        harness.report(experiment=experiment, **figures)


if __name__ == "__main__":
    main()
