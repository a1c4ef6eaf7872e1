"""TensorFlow's collectives across processes, each mirroring its variables over its own devices."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from official_ext import replica
from official_ext.common.errors import UserError
from official_ext.config import RuntimeConfig
from official_ext.distribute import cluster, cluster_env, devices, hub


class _Strategy(tf.distribute.MultiWorkerMirroredStrategy):
    """Reads a metric or a moving statistic from this process's replicas alone, as under the other strategies.

    TensorFlow makes that read a collective, so a chief that saved or called the model by itself would hang.
    """

    def reduce(self, reduce_op: Any, value: Any, axis: Any) -> Any:
        if not isinstance(value, tf.Variable) or axis is not None:
            return super().reduce(reduce_op, value, axis)
        parts = [tf.convert_to_tensor(part) for part in self.experimental_local_results(value)]
        if len(parts) == 1:
            return parts[0]
        return tf.add_n(parts) / len(parts) if reduce_op == tf.distribute.ReduceOp.MEAN else tf.add_n(parts)


class MultiWorkerCluster(cluster.Peers):
    def __init__(self, config: cluster_env.TfConfig, runtime: RuntimeConfig, device: str) -> None:
        self.rank, self.size = config.ranks.index(config.address), len(config.ranks)
        self.chief_host = cluster_env.host_and_port(config.ranks[0])[0]
        description = f"{self.size} mirrored worker{'s' * (self.size > 1)}, each with {device}"
        strategy = _strategy(on_gpus=bool(tf.config.get_visible_devices("GPU")))
        super().__init__(strategy, replica.Collectives(runtime.sync_batch_norm), description)

    def share(self, endpoint: hub.Endpoint | None) -> hub.Endpoint:
        numbers = [endpoint.port, *endpoint.key] if endpoint else [0] * (1 + hub.KEY_BYTES)
        with self.scope():  # A mirrored variable starts with the chief's value.
            port, *key = tf.Variable(numbers, dtype=tf.int64, trainable=False).numpy().tolist()
        return hub.Endpoint(self.chief_host, port, bytes(key))

    def synchronise(self, variables: Sequence[tf.Variable]) -> None:
        values = self.from_chief(lambda: [np.asarray(variable.numpy()) for variable in variables])
        for variable, value in zip(variables, values, strict=True):
            for copy in self.strategy.experimental_local_results(variable):
                copy.assign(value)


@functools.cache
def _strategy(on_gpus: bool) -> tf.distribute.Strategy:
    """A process can join one cluster, once."""
    # Left to itself, TensorFlow sends GPUs' gradients round a ring over gRPC.
    kinds = tf.distribute.experimental.CommunicationImplementation
    options = tf.distribute.experimental.CommunicationOptions(implementation=kinds.NCCL if on_gpus else kinds.AUTO)
    try:
        strategy = _Strategy(communication_options=options)
    except RuntimeError as error:
        raise UserError(
            f"--strategy=multi_worker_mirrored: {error}. Train before anything else in the process uses TensorFlow."
        ) from None
    # All workers have equally many batches, so they need not ask each other at every step whether one has run out.
    strategy.extended.experimental_enable_get_next_as_optional = False
    return strategy


def connect(runtime: RuntimeConfig) -> MultiWorkerCluster:
    config = cluster_env.tf_config()
    assert config is not None
    if config.jobs.get("ps"):
        raise UserError("TF_CONFIG: the cluster has a 'ps' job. Remove it, or use --strategy=parameter_server.")
    local_rank = cluster_env.local_rank()
    gpus = (
        devices.usable_gpus(runtime)
        if local_rank is None
        else devices.one_gpu(runtime, cluster_env.gpu_index(local_rank))
    )
    devices.claim_gpus(gpus, runtime)
    if config.address == config.ranks[0]:
        cluster.warn_of_open_ports("multi_worker_mirrored")
    return MultiWorkerCluster(config, runtime, devices.describe(gpus))
