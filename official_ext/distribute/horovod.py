"""Horovod: a process a device, each running single-device code, with averaged gradients."""

import contextlib
import itertools
import os
import socket
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from official_ext import replica
from official_ext.common import environment
from official_ext.common.errors import UserError
from official_ext.common.logs import log
from official_ext.config import RuntimeConfig
from official_ext.distribute import cluster_env, devices, failures, hub, install_horovod, rendezvous
from official_ext.distribute.cluster import DatasetFunction, Peers, own_gpu, prefetched

_BUCKET_BYTES = 16 << 20
# Horovod pairs up the ranks' collectives by name, and TensorFlow's own names depend on all else that a rank built.
_numbers = itertools.count()


def _named(kind: str) -> dict[str, Any]:
    return {"name": f"official_ext_{kind}_{next(_numbers)}", "ignore_name_scope": True}


def buckets(tensors: Sequence[Any]) -> Iterator[list[int]]:
    """The tensors' places, in groups of one type that are each sent as one message."""
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        places, size = [], 0
        for place, tensor in enumerate(tensors):
            if tensor.dtype == dtype:
                places.append(place)
                size += tensor.shape.num_elements() * dtype.size
            if size >= _BUCKET_BYTES:
                yield places
                places, size = [], 0
        if places:
            yield places


def _in_buckets(exchange: Any, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Fixed buckets, unlike Horovod's own fusion, add in the same order in every run."""
    results = list(tensors)
    for places in buckets(tensors):
        whole = exchange(tf.concat([tf.reshape(tensors[place], [-1]) for place in places], 0))
        parts = tf.split(whole, [tensors[place].shape.num_elements() for place in places])
        for place, part in zip(places, parts, strict=True):
            results[place] = tf.reshape(part, tensors[place].shape)
    return results


class _Collectives(replica.Collectives):
    def __init__(self, hvd: Any, sync_batch_norm: bool) -> None:
        super().__init__(sync_batch_norm)
        self._hvd = hvd

    def count(self) -> int:
        return int(self._hvd.size())

    def add(self, value: tf.Tensor, kind: str) -> tf.Tensor:
        # hvd.allreduce would put the op in a name scope and add a division that is not needed.
        total = self._hvd.mpi_ops._allreduce(value, op=self._hvd.Sum, **_named(kind))
        return tf.ensure_shape(total, value.shape)

    def sum_across(self, value: tf.Tensor) -> tf.Tensor:
        @tf.custom_gradient
        def summed(value: tf.Tensor) -> Any:
            return self.add(value, "sum"), lambda gradient: self.add(tf.convert_to_tensor(gradient), "sum_gradient")

        return summed(value)


class HorovodCluster(Peers):
    collectives: _Collectives

    def __init__(self, hvd: Any, runtime: RuntimeConfig, device: str) -> None:
        self._hvd, self._compresses = hvd, runtime.gradient_compression == "float16"
        self.rank, self.size = hvd.rank(), hvd.size()
        engine = "NCCL" if hvd.nccl_built() and tf.config.get_visible_devices("GPU") else "Gloo"
        engine = "MPI" if engine == "Gloo" and hvd.mpi_enabled() else engine
        description = f"{self.size} Horovod rank{'s' * (self.size > 1)} ({engine}), each with {device}"
        super().__init__(tf.distribute.get_strategy(), _Collectives(hvd, runtime.sync_batch_norm), description)
        if hvd.local_size() < self.size:
            self.chief_host = _own_address()

    @property
    def replicas(self) -> int:
        return self.size

    def share(self, endpoint: hub.Endpoint | None) -> hub.Endpoint:
        shared: hub.Endpoint = self._hvd.broadcast_object(endpoint, name=_named("endpoint")["name"])
        return shared

    def distribute(self, dataset_function: DatasetFunction) -> Any:
        return prefetched(dataset_function, tf.distribute.InputContext(self.size, self.rank, self.size), own_gpu())

    def prepare_optimizer(self, optimizer: Any) -> None:
        # Both hooks come before clipping, and before the check of a float16 loss scale, so all ranks decide alike.
        own = getattr(optimizer, "inner_optimizer", optimizer)
        setattr(
            own, "gradient_aggregator" if hasattr(own, "gradient_aggregator") else "aggregate_gradients", self._mean
        )

    def _mean(self, pairs: Any) -> list[tuple[tf.Tensor | None, tf.Variable]]:
        def exchange(values: tf.Tensor) -> tf.Tensor:
            share = values / self.size  # Divided first, so that a float16 sum does not overflow.
            share = tf.cast(share, tf.float16) if self._compresses else share
            return tf.cast(self.collectives.add(share, "gradients"), values.dtype)

        pairs = list(pairs)
        dense = [tf.ensure_shape(tf.convert_to_tensor(each), var.shape) for each, var in pairs if each is not None]
        means = iter(_in_buckets(exchange, dense))
        return [(None if gradient is None else next(means), variable) for gradient, variable in pairs]

    def synchronise(self, variables: Sequence[tf.Variable]) -> None:
        values = [tf.convert_to_tensor(variable) for variable in variables]
        values = _in_buckets(lambda whole: self._hvd.broadcast(whole, 0, **_named("state")), values)
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)


def _own_address() -> str:
    import psutil  # Horovod depends on it.

    addresses = psutil.net_if_addrs().get(os.environ.get("HOROVOD_GLOO_IFACE", ""), ())
    return next((str(each.address) for each in addresses if each.family == socket.AF_INET), socket.gethostname())


def connect(runtime: RuntimeConfig) -> HorovodCluster:
    hvd = rendezvous.import_horovod("tensorflow")
    if not hvd.is_initialized():
        _initialise(hvd, runtime)
    gpus = devices.one_gpu(runtime, cluster_env.gpu_index(hvd.local_rank()))
    devices.claim_gpus(gpus, runtime)
    if gpus and hvd.size() > 1 and hvd.rank() == 0 and not hvd.nccl_built():
        log.warning(
            "This Horovod was built without NCCL, so gradients travel through the CPU, slowly. Run: %s --force",
            install_horovod.COMMAND,
        )
    return HorovodCluster(hvd, runtime, devices.describe(gpus))


def _initialise(hvd: Any, runtime: RuntimeConfig) -> None:
    if "HOROVOD_SIZE" not in os.environ:
        wants_mpi = cluster_env.mpi_size() or os.environ.get("HOROVOD_CONTROLLER", "").lower() == "mpi"
        if cluster_env.slurm_size() and not wants_mpi:
            rendezvous.join_slurm_step(runtime.stall_timeout_s)
        elif not hvd.mpi_built():
            raise UserError(
                "This Horovod was built without MPI, so each process of mpirun would train alone. Use horovodrun,"
                f" or install MPI's headers and run: {install_horovod.COMMAND}"
            )
    # Gloo's limit, 30 s by default, covers the ranks' start too. Faults are the hub's to find, so it comes second.
    os.environ.setdefault("HOROVOD_GLOO_TIMEOUT_SECONDS", str(int(runtime.stall_timeout_s) + 60))
    os.environ.setdefault("HOROVOD_FUSION_THRESHOLD", "0")
    # A rank that waits while the chief saves is not stalled.
    os.environ.setdefault("HOROVOD_STALL_CHECK_DISABLE", "1")
    on_cpu = not devices.usable_gpus(runtime)
    # Horovod's threads poll every millisecond, on the cores that compute the step.
    if on_cpu and not runtime.sync_batch_norm:
        os.environ.setdefault("HOROVOD_CYCLE_TIME", "5")
    with failures.native_errors_shown(), environment.starting_batch_threads() if on_cpu else contextlib.nullcontext():
        hvd.init()
