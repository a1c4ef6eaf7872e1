"""Picks the strategy that the config names."""

from official_ext.config import RuntimeConfig
from official_ext.distribute import cluster_env, devices, horovod, mirrored, multi_worker_mirrored, parameter_server
from official_ext.distribute.cluster import Cluster

_WORKERS_ON_A_CPU = 2


def processes_to_start(runtime: RuntimeConfig) -> int:
    """The workers that this process must launch; 0 if it is to train by itself, or is one of them already."""
    name = cluster_env.strategy_for(runtime.distribution_strategy)
    if name not in cluster_env.MULTI_PROCESS_STRATEGIES or cluster_env.is_launched_process(name):
        return 0
    return runtime.workers or len(devices.usable_gpus(runtime)) or _WORKERS_ON_A_CPU


def connect(runtime: RuntimeConfig) -> Cluster | None:
    """Sets up the devices and joins the other processes. Call it before any TensorFlow op runs.

    In a process that only serves a chief, it returns None when the job is over.
    """
    match cluster_env.strategy_for(runtime.distribution_strategy):
        case "horovod":
            return horovod.connect(runtime)
        case "multi_worker_mirrored":
            return multi_worker_mirrored.connect(runtime)
        case "parameter_server":
            return parameter_server.connect(runtime)
        case _:
            return mirrored.connect(runtime)


def this_machine(runtime: RuntimeConfig) -> Cluster:
    """One process, for scoring and exporting a run whichever strategy trained it."""
    on_cpu = runtime.num_gpus == 0
    return mirrored.connect(RuntimeConfig(distribution_strategy="one_device", num_gpus=0 if on_cpu else None))
