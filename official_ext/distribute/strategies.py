"""Picks the strategy that the config names. Those of one process, one_device and mirrored, are here."""

import functools

import tensorflow as tf

from official_ext import replica
from official_ext.common.errors import UserError
from official_ext.config import RuntimeConfig
from official_ext.distribute import cluster_env, devices, horovod, multi_worker_mirrored, parameter_server
from official_ext.distribute.cluster import Cluster


@functools.cache
def _collective_strategy(*names: str) -> tf.distribute.Strategy:
    """One for all of a process's runs: a second would number its all-reduces from the start, which aborts them."""
    return tf.distribute.MirroredStrategy(list(names))


def _cpu_strategy(*names: str) -> tf.distribute.Strategy:
    return tf.distribute.MirroredStrategy(list(names), tf.distribute.ReductionToOneDevice())


def connect_mirrored(runtime: RuntimeConfig) -> Cluster:
    if runtime.distribution_strategy == "one_device" and (runtime.workers or 1) > 1:
        raise UserError(f"--workers={runtime.workers}: one_device has one replica. Use --strategy=mirrored.")
    gpus = devices.usable_gpus(runtime)
    count = 1 if runtime.distribution_strategy == "one_device" else runtime.workers or max(len(gpus), 1)
    if gpus and count > len(gpus):
        raise UserError(f"--workers={count}: there are {len(gpus)} GPUs. Lower it, or set runtime.num_gpus=0.")
    gpus = gpus[:count]
    devices.claim_gpus(gpus, runtime)
    collectives = replica.Collectives(runtime.sync_batch_norm)
    if count == 1:
        return Cluster(tf.distribute.get_strategy(), collectives, devices.describe(gpus))
    if gpus:
        strategy = _collective_strategy(*(f"/gpu:{index}" for index in range(count)))
    else:
        strategy = _cpu_strategy(*devices.logical_cpus(count))
    return Cluster(strategy, collectives, f"{devices.describe(gpus)}, as {count} mirrored replicas")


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
            return connect_mirrored(runtime)


def this_machine(runtime: RuntimeConfig) -> Cluster:
    """One process, for scoring and exporting a run whichever strategy trained it."""
    on_cpu = runtime.num_gpus == 0
    return connect_mirrored(RuntimeConfig(distribution_strategy="one_device", num_gpus=0 if on_cpu else None))
