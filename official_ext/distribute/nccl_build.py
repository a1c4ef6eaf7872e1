"""Finds the CUDA toolkit and the NCCL to build Horovod with. It does not load TensorFlow."""

import dataclasses
import importlib.metadata
import os
import re
import runpy
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

SYSTEM_PREFIXES = ("/usr/local", "/usr")


@dataclasses.dataclass(frozen=True)
class NcclBuild:
    """Horovod's build variables for NCCL, empty for a build without it, and what the user should know of the choice."""

    options: dict[str, str] = dataclasses.field(default_factory=dict)
    warning: str = ""


def tensorflow_cuda() -> str:
    """The CUDA version that TensorFlow was built with, such as "12.5"; empty for a CPU-only build."""
    path = importlib.metadata.distribution("tensorflow").locate_file("tensorflow/python/platform/build_info.py")
    return ".".join(runpy.run_path(str(path))["build_info"].get("cuda_version", "").split(".")[:2])


def choose(environ: Mapping[str, str]) -> NcclBuild:
    """NCCL is used where it is installed, and nvcc has TensorFlow's major version. The user's own variables win."""
    asked = {value for name, value in environ.items() if name.startswith("HOROVOD_GPU_") and value}
    wanted = tensorflow_cuda()
    if not wanted or (asked and "NCCL" not in asked):
        return NcclBuild()
    major = wanted.partition(".")[0]
    toolkits = {home: _nvcc_version(home) for home in _toolkits(environ, major)}
    matching = [home for home, version in toolkits.items() if version.partition(".")[0] == major]
    cuda = next(iter(matching or toolkits), None)
    nccl = _nccl_options(environ, cuda, major)
    if nccl is None:
        has_gpu = cuda and shutil.which("nvidia-smi", path=environ.get("PATH", os.defpath))
        fix = "pip install 'official-ext[gpu]'"
        return NcclBuild(
            warning=f"NCCL was not found, so GPUs will exchange gradients slowly. Run: {fix}" * bool(has_gpu)
        )
    fix = f"Install the CUDA {major} toolkit, and set HOROVOD_CUDA_HOME to its folder"
    if cuda is None:
        return NcclBuild(warning=f"NCCL cannot be used without nvcc, so GPUs will exchange gradients slowly. {fix}.")
    options = {**nccl, "HOROVOD_CUDA_HOME": str(cuda), **({} if asked else {"HOROVOD_GPU_OPERATIONS": "NCCL"})}
    if matching:
        return NcclBuild(options)
    mismatch = f"{cuda}/bin/nvcc is CUDA {toolkits[cuda]}, but TensorFlow was built with {wanted}"
    if asked:
        return NcclBuild(options, f"{mismatch}. The driver and the GPUs must support both versions.")
    return NcclBuild(
        warning=f"{mismatch}, so NCCL is left out and GPUs will exchange gradients slowly. {fix};"
        " or set HOROVOD_GPU_OPERATIONS=NCCL to build with this one."
    )


def _toolkits(environ: Mapping[str, str], major: str) -> list[Path]:
    """The folders that hold `bin/nvcc`, the preferred first."""
    if environ.get("HOROVOD_CUDA_HOME"):
        homes = [Path(environ["HOROVOD_CUDA_HOME"])]
    else:
        default = Path(environ.get("CUDA_HOME") or "/usr/local/cuda")
        on_path = shutil.which("nvcc", path=environ.get("PATH", os.defpath))
        homes = [default, *([Path(on_path).resolve().parent.parent] if on_path else [])]
        homes += sorted(default.parent.glob(f"cuda-{major}*"))
    return [home for home in homes if shutil.which(home / "bin" / "nvcc")]


def _nvcc_version(home: Path) -> str:
    output = subprocess.run([home / "bin" / "nvcc", "--version"], capture_output=True, text=True).stdout
    found = re.search(r"release (\d+\.\d+)", output)
    return found[1] if found else "of an unknown version"


def _nccl_options(environ: Mapping[str, str], cuda: Path | None, major: str) -> dict[str, str] | None:
    """None where there is no NCCL. pip's comes before the system's, because TensorFlow loads that one."""
    if environ.get("HOROVOD_NCCL_INCLUDE"):
        return {}
    from_pip = [
        each.locate_file("nvidia/nccl") for each in importlib.metadata.distributions(name=f"nvidia-nccl-cu{major}")
    ]
    named = [environ.get("HOROVOD_NCCL_HOME"), environ.get("NCCL_HOME")]
    for home in (Path(str(each)) for each in (*named, *from_pip, cuda, *SYSTEM_PREFIXES) if each):
        if (home / "include" / "nccl.h").is_file():
            # Horovod prefers a static library, and would pair pip's header with the system's.
            is_shared_only = (home / "lib" / "libnccl.so.2").exists() and not (home / "lib" / "libnccl.so").exists()
            return {"HOROVOD_NCCL_HOME": str(home), **({"HOROVOD_NCCL_LINK": "SHARED"} if is_shared_only else {})}
    return None
