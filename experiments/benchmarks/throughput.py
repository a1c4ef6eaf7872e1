"""Training images/s of each task against a bare `tf.function` loop of the same model on one batch in memory.

The two take turns inside one run, so that a change in the machine's speed affects both.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import harness

import official_ext
from official_ext.config import ExperimentConfig
from official_ext.training import callbacks, learner, models

# Steps in a turn: a second or two.
TURNS = {"icnet_pets": 10, "vgg16_cifar10": 30, "fcn_land_cover": 30, "yolo_custom": 10}
ROUNDS = 15


def bare_loop(config: ExperimentConfig, task: Any) -> Callable[[int], float]:
    """A function that takes some steps, with the same loss and optimizer, and returns images/s."""
    import tensorflow as tf

    model = models.build_model(task, config.runtime.mixed_precision_dtype)
    optimizer = learner.create_optimizer(task, config)
    learner.create_slots(optimizer, model.trainable_variables)
    batch = next(iter(task.build_inputs(config.task.train_data)))
    step = tf.function(lambda inputs: task.train_step(inputs, model, optimizer)["loss"])
    step(batch)

    def speed(steps: int) -> float:
        started = time.perf_counter()
        for _ in range(steps):
            step(batch).numpy()
        return float(steps * config.task.train_data.global_batch_size / (time.perf_counter() - started))

    return speed


def compare(experiment: str, data: str) -> None:
    steps, ours, bare, loops, sizes = TURNS[experiment], [], [], [], []

    def take_turn(event: callbacks.Event) -> None:
        if isinstance(event, callbacks.Started):
            loops.append(bare_loop(event.config, event.task))
            sizes.append(4e-6 * sum(weight.shape.num_elements() for weight in event.model.trainable_weights))
        elif isinstance(event, callbacks.Stepped) and event.step > steps:
            ours.append(event.images_per_second)
            bare.append(loops[0](steps))

    intervals = {"steps_per_loop": steps, "summary_interval": steps, "checkpoint_interval": 0}
    override = {"trainer": {"train_steps": steps * (ROUNDS + 1), **intervals}, "tracking.report": False}
    with tempfile.TemporaryDirectory() as folder:
        official_ext.train(
            experiment, data=data, model_dir=folder, params_override=override, mode="train", listeners=[take_turn]
        )
    ratio = statistics.median(mine / theirs for mine, theirs in zip(ours, bare, strict=True))
    speeds = {"ours": statistics.median(ours), "bare": statistics.median(bare)}
    harness.report(experiment=experiment, **speeds, ratio=ratio, gradient_mb=sizes[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", nargs="+", metavar="EXPERIMENT=DATA", help=f"Experiments: {', '.join(TURNS)}")
    for pair in parser.parse_args().pairs:
        compare(*pair.split("=", 1))


if __name__ == "__main__":
    main()
