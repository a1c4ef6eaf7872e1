"""This machine's devices, and the settings to suggest when one runs out of memory."""

import contextlib
import re
from collections.abc import Iterator

import tensorflow as tf

from official_ext.common import environment
from official_ext.common.errors import UserError
from official_ext.common.logs import log
from official_ext.config import ExperimentConfig, RuntimeConfig
from official_ext.distribute import cluster_env, compute_capability


def usable_gpus(runtime: RuntimeConfig) -> list[tf.config.PhysicalDevice]:
    """The GPUs that the config allows."""
    found = tf.config.list_physical_devices("GPU")
    if runtime.num_gpus is not None and runtime.num_gpus > len(found):
        raise UserError(
            f"runtime.num_gpus: {runtime.num_gpus} were asked for, but TensorFlow finds {len(found)}."
            " Lower it, or install the CUDA libraries with the 'gpu' extra."
        )
    return list(found[: runtime.num_gpus])


def one_gpu(runtime: RuntimeConfig, local_rank: int) -> list[tf.config.PhysicalDevice]:
    """The GPU of one of this machine's processes; none where training is on the CPU."""
    gpus = usable_gpus(runtime)
    if len(gpus) == 1 and cluster_env.is_bound_to_a_gpu():
        return gpus
    if gpus and local_rank >= len(gpus):
        raise UserError(
            f"--workers: each process needs a GPU of its own, and this machine has {len(gpus)}."
            " Start no more than that, or set runtime.num_gpus=0."
        )
    return gpus[local_rank : local_rank + 1]


def claim_gpus(gpus: list[tf.config.PhysicalDevice], runtime: RuntimeConfig) -> None:
    """Hides every other GPU, takes memory only as it is needed, and sets XLA and determinism."""
    # A notebook may have started TensorFlow already; its devices then stay as they are.
    with contextlib.suppress(RuntimeError):
        tf.config.set_visible_devices(gpus, "GPU")
        for gpu in gpus:
            tf.config.experimental.set_memory_growth(gpu, True)
    for warning in dict.fromkeys(filter(None, (_warning_for(gpu, runtime) for gpu in gpus))):
        log.warning("%s", warning)
    uses_xla = bool(gpus and runtime.enable_xla)
    if gpus and runtime.deterministic:
        tf.config.experimental.enable_op_determinism()
        if uses_xla:
            log.warning("runtime.deterministic turns runtime.enable_xla off: XLA has no repeatable max-pool gradient.")
        uses_xla = False
    # Clustering, unlike compiling the whole step, leaves out the collectives that XLA cannot run.
    tf.config.optimizer.set_jit("autoclustering" if uses_xla else False)


def _warning_for(gpu: tf.config.PhysicalDevice, runtime: RuntimeConfig) -> str | None:
    details = tf.config.experimental.get_device_details(gpu)
    if not (capability := details.get("compute_capability")):
        return None
    built_for = tf.sysconfig.get_build_info().get("cuda_compute_capabilities", ())
    name, dtype = details.get("device_name", "The GPU"), runtime.mixed_precision_dtype
    problem = compute_capability.mismatch(name, capability, built_for)
    return " ".join(problem) if problem else compute_capability.slow_precision(name, capability, dtype)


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
        cores = environment.usable_cores()
        return f"the CPU ({cores} core{'s' * (cores > 1)})"
    name = tf.config.experimental.get_device_details(gpus[0]).get("device_name", "GPU")
    return f"{len(gpus)} x {name}"


# By text: a full disk has the allocator's error class too, and cuDNN and XLA raise theirs under other classes.
_OUT_OF_MEMORY = re.compile(r"OOM when allocating|out.of.memory|failed to allocate memory", re.IGNORECASE)
_SMALLER_MODEL = "Lower task.model.input_size, or choose a smaller model."


@contextlib.contextmanager
def _explain_oom(doing: str, fix: str) -> Iterator[None]:
    try:
        yield
    except tf.errors.OpError as error:
        if not _OUT_OF_MEMORY.search(error.message):
            raise
        log.debug("The cause:", exc_info=True)
        raise UserError(f"The device ran out of memory {doing}. {fix}") from error


def explain_training_oom(
    config: ExperimentConfig, replicas: int, can_accumulate: bool = True
) -> contextlib.AbstractContextManager[None]:
    size, parts = config.task.train_data.global_batch_size, config.trainer.gradient_accumulation_steps
    at_once = size // (replicas * parts)
    doing = f"in a training step, with {at_once} image{'s' * (at_once > 1)} at a time"
    if at_once < 2:
        return _explain_oom(doing, _SMALLER_MODEL)
    fixes = [f"task.train_data.global_batch_size={at_once // 2 * replicas * parts}"]
    if can_accumulate:
        share = size // replicas
        more = next(count for count in range(2 * parts, share + 1) if share % count == 0)
        fixes.insert(0, f"trainer.gradient_accumulation_steps={more}, which keeps the batch of {size}")
    return _explain_oom(doing, f"To halve the need, set {', or '.join(fixes)}.")


def explain_validation_oom(config: ExperimentConfig) -> contextlib.AbstractContextManager[None]:
    size = config.task.validation_data.global_batch_size
    fix = f"To halve the need, set task.validation_data.global_batch_size={size // 2}; the scores stay the same."
    return _explain_oom(f"in validation, at a batch of {size}", fix if size > 1 else _SMALLER_MODEL)
