"""What is installed, and whether its parts fit together."""

import csv
import importlib.metadata
import os
import platform
import shutil
import subprocess
from collections.abc import Iterator
from typing import Any

import numpy as np

import official_ext
from official_ext.common import environment
from official_ext.data.workers import shared_memory
from official_ext.diagnosis.checks import Check, Outcome, tail
from official_ext.distribute import compute_capability, install_horovod

REINSTALL = "Install again in a new virtual environment: pip install '.[all]' in a clone, or '.[all,gpu]' for a GPU."
INSTALL_CUDA = "Install CUDA's libraries: pip install '.[gpu]' in a clone. Take other copies off LD_LIBRARY_PATH."
MORE_SHARED_MEMORY = "Make /dev/shm larger; in Docker, pass --shm-size=1g."

_RELEASED_TOGETHER = ("tensorflow", "tf-keras", "tf-models-official")
# The oldest driver for each major version of CUDA.
_OLDEST_DRIVER = {"12": 525, "13": 580}
_SHM_FOR_NCCL_GB = 1
_NVIDIA_SMI_S = 30


def versions() -> dict[str, str | None]:
    def version(name: str) -> str | None:
        return next((each.version for each in importlib.metadata.distributions(name=name)), None)

    own = {"official-ext": official_ext.__version__, "python": platform.python_version()}
    return {**own, **{name: version(name) for name in (*_RELEASED_TOGETHER, "numpy")}}


def check_versions(found: dict[str, str | None]) -> Check:
    detail = ", ".join(f"{name} {version or 'missing'}" for name, version in found.items())
    releases = {tuple(version.split(".")[:2]) for name in _RELEASED_TOGETHER if (version := found[name])}
    if len(releases) > 1:
        return Check(
            "versions", "failed", detail, f"{', '.join(_RELEASED_TOGETHER)} must be of one release. {REINSTALL}"
        )
    return Check("versions", "ok", detail)


def driver() -> dict[str, Any]:
    """What nvidia-smi says: the driver's `version` and its `gpus`, or an `error`."""
    found: dict[str, Any] = {"version": None, "gpus": [], "error": None}
    if not (program := shutil.which("nvidia-smi")):
        return found
    command = [program, "--query-gpu=name,driver_version,memory.total", "--format=csv,noheader"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_NVIDIA_SMI_S)
    except (OSError, subprocess.TimeoutExpired) as error:
        return {**found, "error": str(error)}
    rows = [row for row in csv.reader(done.stdout.splitlines(), skipinitialspace=True) if len(row) == 3]
    if done.returncode or not rows:
        return {**found, "error": tail(done.stdout + done.stderr) or "it lists no GPU"}
    return {**found, "version": rows[0][1], "gpus": [f"{name} ({memory})" for name, _, memory in rows]}


def check_driver(found: dict[str, Any], cuda: str | None) -> Check:
    if found["error"]:
        fix = "If this machine has a GPU, install NVIDIA's driver again and reboot; in Docker, pass --gpus=all."
        return Check("driver", "warning", f"nvidia-smi failed: {found['error']}", fix)
    if not found["version"]:
        return Check("driver", "skipped", "There is no nvidia-smi.")
    detail = f"NVIDIA {found['version']}, with {_counted(found['gpus'])}"
    oldest, major = _OLDEST_DRIVER.get((cuda or "").partition(".")[0], 0), found["version"].partition(".")[0]
    if major.isdigit() and int(major) < oldest:
        return Check("driver", "failed", detail, f"TensorFlow's CUDA {cuda} needs driver {oldest} or later. Update it.")
    return Check("driver", "ok", detail)


def _counted(names: list[str]) -> str:
    return ", ".join(f"{names.count(name)} x {name}" for name in dict.fromkeys(names))


def check_devices(survey: dict[str, Any], known_to_driver: int) -> Iterator[Check]:
    gpus, cores = survey["gpus"], environment.usable_cores()
    names = [gpu.get("device_name", "GPU") for gpu in gpus]
    build = f"CUDA {survey['cuda']} and cuDNN {survey['cudnn']}" if survey["cuda"] else "the CPU alone"
    detail = f"{cores} core{'s' * (cores > 1)} and {_counted(names) or 'no GPU'}; TensorFlow is built for {build}"
    hidden = f"The driver has {known_to_driver}, but TensorFlow finds {len(gpus)} of the GPUs."
    if len(gpus) >= known_to_driver:
        yield Check("devices", "ok", detail)
    elif (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None and (gpus or chosen in ("", "-1")):
        yield Check("devices", "warning", f"{detail}. {hidden}", "Unset CUDA_VISIBLE_DEVICES to use them all.")
    elif gpus:
        fix = (
            "TensorFlow leaves out a GPU that is too old, or much smaller than the rest. `--verbose` on a run says why."
        )
        yield Check("devices", "warning", f"{detail}. {hidden}", fix)
    else:
        yield Check("devices", "failed", f"{detail}. {hidden}", INSTALL_CUDA)
    kinds = {
        name: gpu["compute_capability"] for name, gpu in zip(names, gpus, strict=True) if "compute_capability" in gpu
    }
    for name, capability in kinds.items():
        if problem := compute_capability.mismatch(name, capability, survey["built_for"]):
            yield Check("compute capability", "warning", *problem)


def check_horovod(outcome: Outcome, gpus: int) -> Check:
    rebuild = f"{install_horovod.COMMAND} --force"
    if outcome.error:
        return Check("Horovod", "failed", f"It does not load. {outcome.error}", f"Build it again: {rebuild}")
    if not outcome.value["version"]:
        return Check("Horovod", "skipped", f"Not installed. `{install_horovod.COMMAND}` adds that strategy.")
    libraries = outcome.value["libraries"]
    detail = f"{outcome.value['version']}, with {', '.join(libraries)}"
    if "Gloo" not in libraries:
        return Check("Horovod", "failed", detail, f"--workers needs Gloo. Build it again: {rebuild}")
    if gpus > 1 and "NCCL" not in libraries:
        fix = f"Without NCCL, gradients travel through the CPU. With the gpu extra and nvcc installed, run: {rebuild}"
        return Check("Horovod", "warning", detail, fix)
    return Check("Horovod", "ok", detail)


def check_shared_memory(gpus: int) -> Check:
    try:
        shared = shared_memory.SharedFiles()
        file = shared.take()
        shared.read(file, shared_memory.write(file.descriptor, np.zeros(1 << 24, np.uint8)))
    except OSError as error:
        fix = "Raise the limits on memory and file size (ulimit -f), or set task.train_data.num_workers=0."
        return Check("shared memory", "failed", f"Workers cannot pass on a batch: {error}", fix)
    size_gb = shutil.disk_usage("/dev/shm").total / 2**30 if os.path.isdir("/dev/shm") else 0
    detail = f"Workers can pass on batches. /dev/shm, which only NCCL uses, has {size_gb:.2f} GB."
    if gpus > 1 and size_gb < _SHM_FOR_NCCL_GB:
        return Check("shared memory", "warning", detail, MORE_SHARED_MEMORY)
    return Check("shared memory", "ok", detail)
