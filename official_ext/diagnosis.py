"""The doctor's checks: what is installed, and whether a tiny model trains on each set of devices as on the CPU.

Their work with TensorFlow is in `api.doctor_stages`, run in other processes: a broken driver can crash or hang one.
"""

import contextlib
import csv
import dataclasses
import json
import math
import os
import platform
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from official_ext.common import __version__, environment
from official_ext.data.workers import shared_memory
from official_ext.distribute import compute_capability, install_horovod

TIMEOUT_S = 300
TIMED_OUT = "The process timed out"
_TAIL_LINES, _LONGEST_LINE = 6, 400

# The name of a function in `api.doctor_stages`, and its arguments.
Stage = tuple[str, dict[str, Any]]

REINSTALL = "Install again in a new virtual environment: pip install '.[all]' in a clone, or '.[all,gpu]' for a GPU."
INSTALL_CUDA = "Install CUDA's libraries: pip install '.[gpu]' in a clone. Take other copies off LD_LIBRARY_PATH."
MORE_SHARED_MEMORY = "Make /dev/shm larger; in Docker, pass --shm-size=1g."

_RELEASED_TOGETHER = ("tensorflow", "tf-keras", "tf-models-official")
# The oldest driver for each major version of CUDA.
_OLDEST_DRIVER = {"12": 525, "13": 580}
_SHM_FOR_NCCL_GB = 1
_NVIDIA_SMI_S = 30

# On a CPU, float16 changes the update by 2%. A GPU's float32 convolutions may round as much, in TF32.
LOSS_TOLERANCE, UPDATE_TOLERANCE = 0.01, 0.2

_LEAST_BATCH = 16
_BETWEEN_GPUS = (
    "If one GPU passed, the link between them is at fault. Try NCCL_P2P_DISABLE=1; if that helps, turn off IOMMU or"
    " ACS in the BIOS. NCCL_DEBUG=INFO shows more."
)
# The first that matches an error replaces the trial's own fix.
_KNOWN_ERRORS = {
    r"INVALID_PTX|no kernel image|NO_BINARY_FOR_GPU": "Install a TensorFlow that is built for this GPU's generation.",
    r"libdevice|ptxas": (
        "XLA lacks CUDA's compiler. Run pip install '.[gpu]' in a clone, or set XLA_FLAGS=--xla_gpu_cuda_data_dir=CUDA."
    ),
    r"out.of.memory|OOM when": "Free the device's memory; nvidia-smi shows the processes that hold it.",
    r"driver version is insufficient|INSUFFICIENT_DRIVER": "Update NVIDIA's driver.",
    r"DNN library|CuDNN library|No DNN|CUDNN_STATUS|CUBLAS_STATUS|cannot open shared object": INSTALL_CUDA,
    r"/dev/shm|shared memory segment": MORE_SHARED_MEMORY,
    r"No space left|Read-only file": "Free some space in the temporary folder, or point TMPDIR at another.",
}


@dataclasses.dataclass(frozen=True)
class Check:
    """One finding. Each that has failed, or is a warning, has a `fix`."""

    name: str
    status: Literal["ok", "warning", "failed", "skipped"]
    detail: str
    fix: str = ""


@dataclasses.dataclass(frozen=True)
class Diagnosis:
    """`machine` has the facts behind the checks: versions, cores, GPUs and the driver."""

    machine: dict[str, Any]
    checks: list[Check]

    @property
    def ok(self) -> bool:
        return all(check.status != "failed" for check in self.checks)

    def __repr__(self) -> str:
        faults = [f"  {each.status}: {each.name}: {each.detail} Fix: {each.fix}" for each in self.checks if each.fix]
        return "\n".join([f"Diagnosis(ok={self.ok}, {len(self.checks)} checks)", *faults])

    def as_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, **dataclasses.asdict(self)}


@dataclasses.dataclass(frozen=True)
class Outcome:
    """What a stage returned, or else its `error`. It has neither if an earlier stage ended the process."""

    value: Any = None
    error: str = ""


def _tail(text: str) -> str:
    return "\n".join(line[:_LONGEST_LINE] for line in text.strip().splitlines()[-_TAIL_LINES:])


@contextlib.contextmanager
def started(stages: Sequence[Stage], folder: Path) -> Iterator[Callable[[], list[Outcome]]]:
    """Yields the function that waits for each stage's outcome. The process ends with the block."""
    variables = {**os.environ, "OFFICIAL_EXT_CACHE_DIR": str(folder / "cache"), "MLFLOW_TRACKING_URI": ""}
    with tempfile.TemporaryFile() as output, tempfile.NamedTemporaryFile("r", dir=folder) as results:
        command = environment.child_command("official_ext.api.doctor_stages", json.dumps(stages), results.name)
        process = subprocess.Popen(command, env=variables, stdin=subprocess.DEVNULL, stdout=output, stderr=output)

        def outcomes() -> list[Outcome]:
            try:
                ending = f"The process {environment.how_it_ended(process.wait(TIMEOUT_S))}."
            except subprocess.TimeoutExpired:
                process.kill()
                ending = f"{TIMED_OUT} after {TIMEOUT_S} s."
            found = [Outcome(**json.loads(line)) for line in results if line.endswith("\n")]
            output.seek(0)
            found.append(Outcome(error=f"{ending}\n{_tail(output.read().decode(errors='replace'))}".strip()))
            return [*found, *[Outcome()] * len(stages)][: len(stages)]

        try:
            yield outcomes
        finally:
            process.kill()
            process.wait()


def versions() -> dict[str, str | None]:
    own = {"official-ext": __version__, "python": platform.python_version()}
    return {**own, **{name: environment.installed_version(name) for name in (*_RELEASED_TOGETHER, "numpy")}}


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
        return {**found, "error": _tail(done.stdout + done.stderr) or "it lists no GPU"}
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


@dataclasses.dataclass(frozen=True)
class Trial:
    """`fix` is for a failure whose error is not a known one."""

    name: str
    stage: Stage
    fix: str


def plan_trials(gpus: int, has_horovod: bool, folder: Path) -> list[list[Trial]]:
    """The trials, in a list for each process. The very first is the CPU's, which the others are compared with."""
    batch = math.ceil(_LEAST_BATCH / max(gpus, 1)) * max(gpus, 1)

    def training(name: str, fix: str, **runtime: Any) -> Trial:
        settings = {"task.train_data.global_batch_size": batch, "runtime": runtime}
        return Trial(name, ("train", {"run": str(folder / re.sub(r"\W+", "_", name)), "settings": settings}), fix)

    def resumed_and_exported(trial: Trial) -> list[Trial]:
        run = {"run": trial.stage[1]["run"]}
        return [trial, *(Trial(name, (name, run), trial.fix) for name in ("resume", "export"))]

    on_cpu = training("train on the CPU", REINSTALL, num_gpus=0)
    if not gpus:
        groups = [resumed_and_exported(on_cpu)]
    else:
        fix = "Train with runtime.enable_xla=false, or else with runtime.mixed_precision_dtype=float32."
        half = {"mixed_precision_dtype": "float16", "loss_scale": 128, "enable_xla": True}
        fast = training("train with float16 and XLA", fix, num_gpus=1, **half)
        fix = f"Update NVIDIA's driver. {INSTALL_CUDA}"
        plain = training("train on one GPU", fix, num_gpus=1, deterministic=True)
        # Determinism comes last, as a process cannot turn it off.
        groups = [[on_cpu], [fast, *resumed_and_exported(plain)]]
    if gpus > 1:
        mirrored = {"distribution_strategy": "mirrored", "num_gpus": gpus, "workers": gpus}
        groups.append([training(f"train on {gpus} GPUs", _BETWEEN_GPUS, **mirrored)])
    if has_horovod:
        fix = f"Build it again: {install_horovod.COMMAND} --force." + f" {_BETWEEN_GPUS}" * (gpus > 1)
        ranks = {"distribution_strategy": "horovod", "num_gpus": gpus, "workers": gpus or 2}
        groups.append([training("train with Horovod", fix, **ranks)])
    return groups


def _compare(own: dict[str, Any], reference: dict[str, Any]) -> tuple[bool, str]:
    loss = np.max(np.abs(np.divide(own["losses"], reference["losses"]) - 1))
    update = np.linalg.norm(np.subtract(own["update"], reference["update"])) / np.linalg.norm(reference["update"])
    detail = f"It differs from one CPU's by {loss:.2%} in the loss, and {update:.2%} in the weights' update."
    return bool(loss <= LOSS_TOLERANCE and update <= UPDATE_TOLERANCE), detail


def _judge(trial: Trial, outcome: Outcome, reference: Outcome) -> Check:
    if outcome.error:
        known = (fix for pattern, fix in _KNOWN_ERRORS.items() if re.search(pattern, outcome.error, re.IGNORECASE))
        first = "If the machine is busy, try again when it is idle. " * outcome.error.startswith(TIMED_OUT)
        return Check(trial.name, "failed", outcome.error, first + next(known, trial.fix))
    if outcome.value is None:
        return Check(trial.name, "skipped", "It needs what failed above.")
    if trial.stage[0] == "export":
        passed, detail = True, "The SavedModel agrees with the evaluated model."
    elif trial.stage[0] == "resume":
        passed = outcome.value == 0
        detail = f"The weights {'equal' if passed else f'differ by {outcome.value:.2g} from'} an unbroken run's."
    elif outcome is reference or reference.value is None:
        passed, detail = True, f"{len(outcome.value['losses'])} steps, with a finite loss."
    else:
        passed, detail = _compare(outcome.value, reference.value)
    return Check(trial.name, "ok" if passed else "failed", detail, "" if passed else trial.fix)


def _judge_group(group: list[Trial], outcomes: list[Outcome], reference: Outcome) -> Iterator[Check]:
    lacks_run = False
    for trial, outcome in zip(group, outcomes, strict=True):
        if trial.stage[0] == "train":
            lacks_run = outcome.value is None
        elif lacks_run:
            outcome = Outcome()
        yield _judge(trial, outcome, reference)


def check_training(gpus: int, has_horovod: bool, folder: Path) -> Iterator[Check]:
    groups = plan_trials(gpus, has_horovod, folder)
    with contextlib.ExitStack() as stack:

        def start(group: list[Trial]) -> Callable[[], list[Outcome]]:
            return stack.enter_context(started([trial.stage for trial in group], folder))

        # The CPU trains beside the first of the others. Those take turns, as they use the same devices.
        early = [start(group) for group in groups[:2]]
        for place, group in enumerate(groups):
            outcomes = (early[place] if place < len(early) else start(group))()
            if place == 0:
                reference = outcomes[0]
            yield from _judge_group(group, outcomes, reference)
