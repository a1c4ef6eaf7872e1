"""This machine's devices."""

import contextlib

import tensorflow as tf

from official_ext.common import environment
from official_ext.common.errors import UserError
from official_ext.config import RuntimeConfig


def usable_gpus(runtime: RuntimeConfig) -> list[tf.config.PhysicalDevice]:
    """The GPUs that the config allows."""
    found = tf.config.list_physical_devices("GPU")
    if runtime.num_gpus is not None and runtime.num_gpus > len(found):
        raise UserError(
            f"runtime.num_gpus: {runtime.num_gpus} were asked for, but TensorFlow finds {len(found)}."
            " Lower it, or install the CUDA libraries with the 'gpu' extra."
        )
    return list(found[: runtime.num_gpus])


def claim_gpus(gpus: list[tf.config.PhysicalDevice], runtime: RuntimeConfig) -> None:
    """Hides every other GPU, takes memory only as it is needed, and sets XLA and determinism."""
    # A notebook may have started TensorFlow already; its devices then stay as they are.
    with contextlib.suppress(RuntimeError):
        tf.config.set_visible_devices(gpus, "GPU")
        for gpu in gpus:
            tf.config.experimental.set_memory_growth(gpu, True)
    # Clustering, unlike compiling the whole step, leaves out the collectives that XLA cannot run.
    tf.config.optimizer.set_jit("autoclustering" if gpus and runtime.enable_xla else False)
    if gpus and runtime.deterministic:
        tf.config.experimental.enable_op_determinism()


def logical_cpus(count: int) -> list[str]:
    """Names of `count` logical CPU devices, which are made if TensorFlow has not started."""
    (cpu,) = tf.config.list_physical_devices("CPU")
    if len(tf.config.get_logical_device_configuration(cpu) or [cpu]) < count:
        try:
            tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * count)
        except RuntimeError:
            raise UserError(
                f"--workers={count}: TensorFlow has started with fewer CPU devices. Train in a new process."
            ) from None
    return [f"/cpu:{index}" for index in range(count)]


def describe(gpus: list[tf.config.PhysicalDevice]) -> str:
    if not gpus:
        return f"the CPU ({environment.usable_cores()} cores)"
    name = tf.config.experimental.get_device_details(gpus[0]).get("device_name", "GPU")
    return f"{len(gpus)} x {name}"
