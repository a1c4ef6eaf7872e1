"""Trains a tiny model on each set of devices, and compares it with the CPU's."""

import contextlib
import dataclasses
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from official_ext.diagnosis import checks, machine
from official_ext.diagnosis.checks import Check, Outcome, Stage
from official_ext.distribute import install_horovod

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
    r"DNN library|CuDNN library|No DNN|CUDNN_STATUS|CUBLAS_STATUS|cannot open shared object": machine.INSTALL_CUDA,
    r"/dev/shm|shared memory segment": machine.MORE_SHARED_MEMORY,
    r"No space left|Read-only file": "Free some space in the temporary folder, or point TMPDIR at another.",
}


@dataclasses.dataclass(frozen=True)
class Trial:
    """`fix` is for a failure whose error is not a known one."""

    name: str
    stage: Stage
    fix: str


def plan(gpus: int, has_horovod: bool, folder: Path) -> list[list[Trial]]:
    """The trials, in a list for each process. The very first is the CPU's, which the others are compared with."""
    batch = math.ceil(_LEAST_BATCH / max(gpus, 1)) * max(gpus, 1)

    def training(name: str, fix: str, **runtime: Any) -> Trial:
        settings = {"task.train_data.global_batch_size": batch, "runtime": runtime}
        return Trial(name, ("train", {"run": str(folder / re.sub(r"\W+", "_", name)), "settings": settings}), fix)

    def resumed_and_exported(trial: Trial) -> list[Trial]:
        run = {"run": trial.stage[1]["run"]}
        return [trial, *(Trial(name, (name, run), trial.fix) for name in ("resume", "export"))]

    on_cpu = training("train on the CPU", machine.REINSTALL, num_gpus=0)
    if not gpus:
        groups = [resumed_and_exported(on_cpu)]
    else:
        fix = "Train with runtime.enable_xla=false, or else with runtime.mixed_precision_dtype=float32."
        half = {"mixed_precision_dtype": "float16", "loss_scale": 128, "enable_xla": True}
        fast = training("train with float16 and XLA", fix, num_gpus=1, **half)
        fix = f"Update NVIDIA's driver. {machine.INSTALL_CUDA}"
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


def judge(trial: Trial, outcome: Outcome, reference: Outcome) -> Check:
    if outcome.error:
        known = (fix for pattern, fix in _KNOWN_ERRORS.items() if re.search(pattern, outcome.error, re.IGNORECASE))
        first = "If the machine is busy, try again when it is idle. " * outcome.error.startswith(checks.TIMED_OUT)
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
        yield judge(trial, outcome, reference)


def run(gpus: int, has_horovod: bool, folder: Path) -> Iterator[Check]:
    groups = plan(gpus, has_horovod, folder)
    with contextlib.ExitStack() as stack:

        def start(group: list[Trial]) -> Callable[[], list[Outcome]]:
            return stack.enter_context(checks.started([trial.stage for trial in group], folder))

        # The CPU trains beside the first of the others. Those take turns, as they use the same devices.
        early = [start(group) for group in groups[:2]]
        for place, group in enumerate(groups):
            outcomes = (early[place] if place < len(early) else start(group))()
            if place == 0:
                reference = outcomes[0]
            yield from _judge_group(group, outcomes, reference)
