"""How many worker processes make batches, where the config leaves it open."""

import collections
import contextlib
import math
from collections.abc import Collection, Sequence
from pathlib import Path

_MOST_FOR_A_GPU = 8
# A step on the CPU costs at least twenty times its input, and a thread is enough for a few cores.
_CORES_FOR_A_CPU_WORKER = 8
_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def cpu_quota() -> float:
    """The cores' worth of time that this container may use, as `docker --cpus` sets it."""
    with contextlib.suppress(OSError, ValueError):  # It says "max" where there is no limit.
        allowed, period = map(int, _QUOTA.read_text().split())
        return allowed / period
    return math.inf


def fair_share(own: Collection[int], machine: Sequence[Collection[int]], quota: float) -> int:
    """A rank's cores, from those that it may run on and those of every rank of its `machine`, itself included."""
    users = collections.Counter(core for cores in machine for core in cores)
    return max(1, int(min(math.fsum(1 / users[core] for core in own), quota / len(machine)) + 1e-6))


def default_count(cores: int, gpus: int) -> int:
    """For one rank, with its fair share of `cores`. Each GPU keeps a core for the thread that launches its kernels."""
    if not gpus:
        return cores // _CORES_FOR_A_CPU_WORKER
    return min(max(cores - gpus, cores // 2), _MOST_FOR_A_GPU * gpus)
