"""What `runtime.mixed_precision_dtype=auto` stands for on this machine."""

import tensorflow as tf

from official_ext.common import environment
from official_ext.config import RuntimeConfig
from official_ext.distribute import devices
from official_ext.distribute.compute_capability import TENSOR_CORES
from official_ext.tasks.choosing import Chosen

KEY, AUTO = "runtime.mixed_precision_dtype", "auto"

_BFLOAT16_INSTRUCTIONS = ("amx_bf16", "avx512_bf16")


def choose(runtime: RuntimeConfig) -> Chosen:
    if gpus := devices.usable_gpus(runtime):
        oldest = min(tf.config.experimental.get_device_details(gpu).get("compute_capability", (0, 0)) for gpu in gpus)
        reason = f"the GPU has compute capability {oldest[0]}.{oldest[1]}"
        if oldest >= TENSOR_CORES["bfloat16"]:
            return Chosen("bfloat16", reason)
        can_scale_loss = runtime.distribution_strategy != "parameter_server"
        return Chosen("float16" if oldest >= TENSOR_CORES["float16"] and can_scale_loss else "float32", reason)
    if found := [name for name in _BFLOAT16_INSTRUCTIONS if name in environment.onednn_instructions()]:
        return Chosen("bfloat16", f"the CPU has {found[0]}")
    return Chosen("float32", "oneDNN has no bfloat16 instructions on this CPU")
