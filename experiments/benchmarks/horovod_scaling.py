"""ICNet on two Horovod ranks with a core each, against one rank on one core, at the same batch for each rank."""

import os
import tempfile
from pathlib import Path

import harness

BATCH_PER_RANK = 8


def speed(ranks: int) -> float:
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:ranks]))
    override = {
        "trainer": {"train_steps": 30, "summary_interval": 5, "checkpoint_interval": 0},
        "task.train_data.global_batch_size": BATCH_PER_RANK * ranks,
        "tracking.report": False,
    }
    with tempfile.TemporaryDirectory() as scratch:
        flags = ("--strategy=horovod", f"--workers={ranks}", "--mode=train")
        harness.run(
            [
                "taskset",
                "--cpu-list",
                cores,
                *harness.train_command("icnet_pets", "demo", Path(scratch), override, *flags),
            ]
        )
        return harness.steady_speed(Path(scratch))


if __name__ == "__main__":
    one, two = speed(1), speed(2)
    harness.report(one_rank=one, two_ranks=two, efficiency=two / (2 * one))
