"""The processes that each strategy needs on one machine. It does not load TensorFlow."""

import contextlib
import dataclasses
import json
import os
import socket
from collections.abc import Iterator, Sequence

from official_ext.distribute import cluster_env, rendezvous

_LOOPBACK = "127.0.0.1"


@dataclasses.dataclass(frozen=True)
class ProcessSpec:
    """A process to start. The first of a layout is the chief.

    Attributes:
        cores: Those that it may run on; all if empty.
        may_fail: Whether the job goes on without it, while another such process is left.
    """

    name: str
    environment: dict[str, str]
    cores: tuple[int, ...] = ()
    may_fail: bool = False


def cores_for(cores: list[int], index: int, count: int) -> tuple[int, ...]:
    """Equal shares, since the slowest rank sets the pace. With too few cores, the system shares them out."""
    size = len(cores) // count
    return tuple(cores[index * size : (index + 1) * size])


def _worker(
    name: str, index: int, devices: Sequence[int], environment: dict[str, str], may_fail: bool = False
) -> ProcessSpec:
    count = len(devices)
    environment = {**environment, cluster_env.LOCAL_RANK: str(index), cluster_env.GPU_INDEX: str(devices[index])}
    if hasattr(os, "sched_getaffinity"):
        return ProcessSpec(name, environment, cores_for(sorted(os.sched_getaffinity(0)), index, count), may_fail)
    threads = os.environ.get("TF_NUM_INTRAOP_THREADS", str(max(1, (os.cpu_count() or 1) // count)))
    return ProcessSpec(name, {**environment, "TF_NUM_INTRAOP_THREADS": threads}, (), may_fail)


def free_addresses(**counts: int) -> dict[str, list[str]]:
    with contextlib.ExitStack() as held:

        def address() -> str:
            return f"{_LOOPBACK}:{held.enter_context(socket.create_server((_LOOPBACK, 0))).getsockname()[1]}"

        return {job: [address() for _ in range(count)] for job, count in counts.items()}


def _tf_config(jobs: dict[str, list[str]], job: str, index: int) -> dict[str, str]:
    return {
        "TF_CONFIG": json.dumps({"cluster": jobs, "task": {"type": job, "index": index}}),
        "no_grpc_proxy": _LOOPBACK,
        cluster_env.LOCAL_RANK: str(index),
    }


@contextlib.contextmanager
def process_specs(
    strategy: str, workers: int, parameter_servers: int = 1, devices: Sequence[int] = ()
) -> Iterator[list[ProcessSpec]]:
    """The layout, with whatever it needs kept running. `devices` are the workers' GPUs, by default the first."""
    ranks = range(workers)
    devices = devices or ranks
    if strategy == "horovod":
        with rendezvous.on_loopback(workers) as environments:
            yield [_worker(f"Rank {rank}", rank, devices, environments[rank]) for rank in ranks]
    elif strategy == "multi_worker_mirrored":
        jobs = free_addresses(worker=workers)
        yield [_worker(f"Rank {rank}", rank, devices, _tf_config(jobs, "worker", rank)) for rank in ranks]
    else:
        jobs = free_addresses(chief=1, worker=workers, ps=parameter_servers)
        yield [
            ProcessSpec("The chief", _tf_config(jobs, "chief", 0)),
            *(_worker(f"Worker {rank}", rank, devices, _tf_config(jobs, "worker", rank), True) for rank in ranks),
            *(
                ProcessSpec(f"Parameter server {each}", _tf_config(jobs, "ps", each))
                for each in range(parameter_servers)
            ),
        ]
