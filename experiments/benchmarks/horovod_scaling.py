"""ICNet on two Horovod ranks with a core each, against one rank on one core, at the same batch for each rank.

Two unconnected runs side by side show the most that the machine allows: cores share caches and memory.
"""

import os
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import harness

BATCH_PER_RANK = 8


def speed(cores: Sequence[int], sync_batch_norm: bool = True) -> float:
    ranks = len(cores)
    override = {
        "trainer": {"train_steps": 18, "summary_interval": 3, "checkpoint_interval": 0},
        "task.train_data.global_batch_size": BATCH_PER_RANK * ranks,
        "runtime.sync_batch_norm": sync_batch_norm,
        "tracking.report": False,
    }
    with tempfile.TemporaryDirectory() as scratch:
        flags = ("--strategy=horovod", f"--workers={ranks}", "--mode=train")
        command = harness.train_command("icnet_pets", "demo", Path(scratch), override, *flags)
        harness.run(["taskset", "--cpu-list", ",".join(map(str, cores)), *command])
        return harness.steady_speed(Path(scratch))


if __name__ == "__main__":
    pair = sorted(os.sched_getaffinity(0))[:2]
    with ThreadPoolExecutor() as pool:
        harness.report(unconnected=list(pool.map(speed, [pair[:1], pair[1:]])))
    before = speed(pair[:1])
    for is_synchronised in (True, False):
        # One rank runs before and after, as the machine's speed drifts.
        two, after = speed(pair, is_synchronised), speed(pair[:1])
        one, before = (before + after) / 2, after
        harness.report(sync_batch_norm=is_synchronised, one_rank=one, two_ranks=two, efficiency=two / (2 * one))
