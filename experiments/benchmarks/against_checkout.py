"""The CPU time and wall time of each default recipe's steps, against those of another checkout of this package.

Both train at once but take turns, so that a change in the machine's speed affects both.
The other checkout runs in this environment, which must hold its dependencies too.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time

import harness

# Steps in a turn: about a second.
TURNS = {"icnet_pets": 2, "vgg16_cifar10": 10, "fcn_land_cover": 15, "yolo_custom": 1}
ROUNDS = 9


def train_in_turns(experiment: str, data: str) -> None:
    """Prints each turn's CPU and wall seconds, and waits for a line before the next."""
    import official_ext
    from official_ext import callbacks

    steps, began = TURNS[experiment], [0.0, 0.0]

    def take_turn(event: callbacks.Event) -> None:
        if isinstance(event, callbacks.Stepped):
            wall_s = time.monotonic() - began[1]
            print("turn", wall_s, time.process_time() - began[0], flush=True)
            began[0] = time.process_time()  # Batches that are made ahead meanwhile count too.
            if not sys.stdin.readline():
                os._exit(0)
            began[1] = time.monotonic()

    intervals = {"steps_per_loop": steps, "summary_interval": 1000 * steps, "checkpoint_interval": 0}
    override = {"trainer": {"train_steps": 1000 * steps, **intervals}, "tracking.report": False}
    official_ext.train(
        experiment, data=data, model_dir="run", params_override=override, mode="train", listeners=[take_turn]
    )


def turn(process: subprocess.Popen[str]) -> list[float]:
    assert process.stdin and process.stdout
    print(file=process.stdin, flush=True)
    return list(map(float, next(line for line in process.stdout if line.startswith("turn")).split()[1:]))


def compare(pair: str, checkout: str) -> None:
    experiment, data = pair.split("=", 1)
    with contextlib.ExitStack() as stack:
        processes = []
        for root in (harness.HERE.parents[1], os.path.abspath(checkout)):
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            process = subprocess.Popen(
                [sys.executable, os.path.abspath(__file__), f"{experiment}={os.path.abspath(data)}"],
                cwd=folder,
                env={**os.environ, "PYTHONPATH": str(root), "OFFICIAL_EXT_CACHE_DIR": f"{folder}/cache"},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            processes.append(stack.enter_context(process))
            assert process.stdout
            next(line for line in process.stdout if line.startswith("turn"))  # It includes tracing.
        rounds = [[turn(each) for each in processes] for _ in range(ROUNDS)]
    wall, cpu = (statistics.median(ours[kind] / theirs[kind] for ours, theirs in rounds) for kind in range(2))
    harness.report(experiment=experiment, cpu_time_ratio=cpu, wall_time_ratio=wall)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", nargs="+", metavar="EXPERIMENT=DATA", help=f"Experiments: {', '.join(TURNS)}")
    parser.add_argument("--checkout", help="The other checkout's folder. Without it, this is one of the two trainings.")
    arguments = parser.parse_args()
    for each in arguments.pairs:
        compare(each, arguments.checkout) if arguments.checkout else train_in_turns(*each.split("=", 1))
