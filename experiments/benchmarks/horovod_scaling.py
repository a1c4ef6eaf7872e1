"""ICNet on two Horovod ranks with a core each, against one rank on one core, at the same batch for each rank."""

import os
import tempfile
from pathlib import Path

import harness

BATCH_PER_RANK = 8


def speed(ranks: int, sync_batch_norm: bool = True) -> float:
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:ranks]))
    override = {
        "trainer": {"train_steps": 18, "summary_interval": 3, "checkpoint_interval": 0},
        "task.train_data.global_batch_size": BATCH_PER_RANK * ranks,
        "runtime.sync_batch_norm": sync_batch_norm,
        "tracking.report": False,
    }
    with tempfile.TemporaryDirectory() as scratch:
        flags = ("--strategy=horovod", f"--workers={ranks}", "--mode=train")
        command = harness.train_command("icnet_pets", "demo", Path(scratch), override, *flags)
        harness.run(["taskset", "--cpu-list", cores, *command])
        return harness.steady_speed(Path(scratch))


if __name__ == "__main__":
    one = speed(1)
    for is_synchronised in (True, False):
        two = speed(2, is_synchronised)
        harness.report(sync_batch_norm=is_synchronised, one_rank=one, two_ranks=two, efficiency=two / (2 * one))
