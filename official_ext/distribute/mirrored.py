"""One process: a single device, all of the machine's GPUs, or several logical CPU devices."""

import functools

import tensorflow as tf

from official_ext import replica
from official_ext.common.errors import UserError
from official_ext.config import RuntimeConfig
from official_ext.distribute import devices
from official_ext.distribute.cluster import Cluster


@functools.cache
def _collective_strategy(*names: str) -> tf.distribute.Strategy:
    """One for all of a process's runs: a second would number its all-reduces from the start, which aborts them."""
    return tf.distribute.MirroredStrategy(list(names))


def _cpu_strategy(*names: str) -> tf.distribute.Strategy:
    return tf.distribute.MirroredStrategy(list(names), tf.distribute.ReductionToOneDevice())


def connect(runtime: RuntimeConfig) -> Cluster:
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
