"""Asynchronous training: servers hold the variables, and each worker takes a whole step whenever it is free.

The chief makes the batches, because they come from Python, which a remote worker cannot run. It also scores and saves.
"""

import collections
import functools
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from official_ext import replica
from official_ext.common import environment
from official_ext.common.errors import ReportedError, UserError
from official_ext.common.logs import log
from official_ext.config import RuntimeConfig
from official_ext.distribute import cluster, cluster_env, devices
from official_ext.distribute.cluster import DatasetFunction
from official_ext.distribute.failures import RankFailedError

_POLL_S = 0.25
_CHIEF_GONE_S = 3
# A scheduler signals every process at once, and the chief needs the others in order to save.
_SIGNAL_GRACE_S = 30


class ParameterServerCluster(cluster.Peers):
    is_asynchronous = True
    checkpoint_device = "/job:chief/replica:0/task:0/device:CPU:0"

    def __init__(self, config: cluster_env.TfConfig) -> None:
        self._coordinator, self._workers = _coordinator(), len(config.jobs["worker"])
        self._compiled = functools.cache(functools.partial(tf.function, reduce_retracing=True))
        servers = len(config.jobs["ps"])
        description = (
            f"{self._workers} asynchronous worker{'s' * (self._workers > 1)}"
            f" and {servers} parameter server{'s' * (servers > 1)}"
        )
        super().__init__(self._coordinator.strategy, replica.Collectives(), description)

    def distribute(self, dataset_function: DatasetFunction) -> Any:
        return dataset_function(tf.distribute.InputContext())

    def schedule(self, step: Callable[[Any], None], batches: Iterable[Any]) -> None:
        waiting: collections.deque[Any] = collections.deque()
        try:
            for batch in batches:
                waiting.append(self._coordinator.schedule(self._compiled(step), args=(batch,)))
                if len(waiting) > 2 * self._workers:  # Bounds the batches in memory.
                    waiting.popleft().get()
            self._coordinator.join()
        except tf.errors.CancelledError:
            self._coordinator.join()  # Raises the error that cancelled the steps.
            raise
        except tf.errors.UnavailableError as error:
            raise RankFailedError(
                f"A parameter server was lost; the run resumes from its last checkpoint. {error.message[:500]}"
            ) from None


def _cluster() -> cluster_env.TfConfig:
    config = cluster_env.tf_config()
    assert config is not None
    if len(config.jobs.get("chief", ())) != 1 or not (config.jobs.get("worker") and config.jobs.get("ps")):
        raise UserError("TF_CONFIG: parameter_server needs one 'chief', and at least one 'worker' and one 'ps'.")
    # Makes a call to a lost process fail, so that its step goes to another.
    os.environ.setdefault("GRPC_FAIL_FAST", "use_caller")
    return config


def _cluster_spec(config: cluster_env.TfConfig) -> tf.train.ClusterSpec:
    return tf.train.ClusterSpec({job: config.jobs[job] for job in ("chief", "worker", "ps")})


@functools.cache
def _coordinator() -> Any:
    """A process can join one cluster, once."""
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        _cluster_spec(_cluster()), task_type="chief", task_id=0, rpc_layer="grpc"
    )
    return tf.distribute.coordinator.ClusterCoordinator(tf.distribute.ParameterServerStrategy(resolver))


def _serve(config: cluster_env.TfConfig, runtime: RuntimeConfig) -> None:
    """Does what the chief asks, until it has come and gone."""
    gpus = devices.one_gpu(runtime, cluster_env.gpu_index(0)) if config.job == "worker" else []
    options = tf.compat.v1.ConfigProto(device_count={"GPU": len(gpus)})
    # A remote call holds one of these threads while it waits, so with one a core a small server deadlocks.
    options.inter_op_parallelism_threads = environment.usable_cores() + sum(map(len, config.jobs.values()))
    options.gpu_options.allow_growth = True
    options.gpu_options.visible_device_list = ",".join(gpu.name.rpartition(":")[2] for gpu in gpus)
    try:
        server = tf.distribute.Server(_cluster_spec(config), config.job, config.index, "grpc", options)
    except tf.errors.OpError as error:
        raise UserError(f"TF_CONFIG: cannot serve at {config.address} ({error.message}). Is the port free?") from None
    log.info("Serving as %s %d at %s", config.job, config.index, server.target)
    signalled: list[float] = []
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, lambda *_: signalled.append(time.monotonic()))
    chief, seen, since = config.jobs["chief"][0], False, time.monotonic()
    while not signalled or time.monotonic() - signalled[0] < _SIGNAL_GRACE_S * seen:
        if cluster_env.is_listening(*cluster_env.host_and_port(chief)):
            seen, since = True, time.monotonic()
        elif seen and time.monotonic() - since > _CHIEF_GONE_S:
            return
        elif time.monotonic() - since > runtime.stall_timeout_s:
            raise ReportedError(f"The chief did not start at {chief} in {runtime.stall_timeout_s:g} s.")
        time.sleep(_POLL_S)
    raise SystemExit(128 + signal.SIGTERM)


def connect(runtime: RuntimeConfig) -> ParameterServerCluster | None:
    """On a worker or a server, this returns None once the job is over."""
    config = _cluster()
    if runtime.run_eagerly:
        raise UserError("runtime.run_eagerly: a parameter server's workers run only compiled steps. Turn it off.")
    if runtime.mixed_precision_dtype == "float16":
        raise UserError(
            "runtime.mixed_precision_dtype: Keras has no float16 loss scaling under a parameter server."
            " Use bfloat16, or null."
        )
    cluster.warn_of_open_ports("parameter_server")
    if config.job != "chief":
        _serve(config, runtime)
        return None
    devices.claim_gpus(devices.usable_gpus(runtime)[:1], runtime)
    return ParameterServerCluster(config)
