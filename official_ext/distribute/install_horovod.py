"""Builds Horovod's released source against the installed TensorFlow, with CUDA and NCCL if found, and installs it.

TensorFlow is loaded only in child processes.
"""

import dataclasses
import hashlib
import importlib.metadata
import importlib.util
import json
import os
import platform
import re
import runpy
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import filelock
import platformdirs

from official_ext.common import environment, files
from official_ext.common.errors import ReportedError, UserError, install_command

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
        fix = install_command("gpu")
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


COMMAND = "official-ext install-horovod"
VERSION = "0.28.1"
SOURCE_SHA256 = "92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0"

_PIP = (sys.executable, "-m", "pip")
_STAMP = "horovod/official_ext_build.txt"
# The variables of Horovod's build that a user may set. They win over what is detected.
_USER_OPTIONS = re.compile(r"HOROVOD_(WITH(OUT)?_MPI|GPU.*|NCCL_.*|CUDA_HOME|BUILD_.*)")
_LOAD_CHECK = """import os
os.environ["TF_USE_LEGACY_KERAS"] = "1"
import horovod.tensorflow as hvd
assert hvd.gloo_built(), "built without Gloo"
"""

_CMAKE_ARGUMENTS = [
    # CMake 4 refuses the old policy version that Gloo asks for.
    "-DCMAKE_POLICY_VERSION_MINIMUM=3.5",
    # Debug information only slows the build.
    "-DCMAKE_CXX_FLAGS_RELWITHDEBINFO=-O2 -DNDEBUG",
    # A cached wheel must load the TensorFlow of whichever environment it is installed in.
    "-DCMAKE_BUILD_WITH_INSTALL_RPATH=ON",
    "-DCMAKE_INSTALL_RPATH=$ORIGIN/../../tensorflow;$ORIGIN/../../tensorflow/python",
    "-DCMAKE_INSTALL_RPATH_USE_LINK_PATH=ON",
]
_STREAM_HEADER = "xla/stream_executor/stream.h"
# Each is a file, a text in it, and what replaces that text.
PATCHES = [
    # The opt-in XLA ops do not compile against this TensorFlow.
    (
        "horovod/tensorflow/CMakeLists.txt",
        'list(APPEND TF_SOURCES "${PROJECT_SOURCE_DIR}/horovod/tensorflow/xla_mpi_ops.cc")',
        "",
    ),
    # For GPU builds: XLA's headers have moved, and a stream now gives out its own handle.
    ("horovod/tensorflow/mpi_ops.cc", f'"tensorflow/compiler/{_STREAM_HEADER}"', f'"{_STREAM_HEADER}"'),
    (
        "horovod/tensorflow/mpi_ops.cc",
        "// Forward declaration of AsGpuStreamValue",
        f'#include "{_STREAM_HEADER}"',
    ),
    (
        "horovod/tensorflow/mpi_ops.cc",
        "GpuStreamHandle AsGpuStreamValue(Stream* stream);",
        "static GpuStreamHandle AsGpuStreamValue(Stream* stream) {\n"
        "  return static_cast<GpuStreamHandle>(stream->platform_specific_handle().stream);\n}",
    ),
    # Gloo's second set of connections ignores the chosen interface, and takes the address of the host's name.
    # That opens a local job to the network, and breaks a cluster whose hosts' names resolve to loopback.
    (
        "horovod/common/gloo/gloo_context.cc",
        "  }\n\n  attr device_attr;\n  device_attr.iface = gloo_iface_;",
        "  }\n\n  attr device_attr;\n  device_attr.iface = global_context.gloo_iface_;",
    ),
    ("setup.py", "cmake_args = [", f"cmake_args = {_CMAKE_ARGUMENTS!r} + ["),
    # The default target also compiles a second copy of Gloo, which nothing links.
    ("setup.py", "['--config', config]", "['--config', config, '--target', 'tensorflow']"),
    # These are needed to run Horovod, not to build it.
    (
        "setup.py",
        "require_list if is_build_action() else [],",
        f"[], package_data={{'': ['{Path(_STAMP).name}']}},",
    ),
]
# pip's NCCL has only this file, and not the libnccl.so link that CMake looks for.
NCCL_PATCH = ("cmake/Modules/FindNCCL.cmake", 'set(NCCL_LIBNAME "nccl")', 'set(NCCL_LIBNAME "libnccl.so.2" "nccl")')


def install(force: bool = False) -> None:
    """Installs Horovod into the running environment, unless a working build is there already.

    Built wheels are kept in the user's cache folder. `force` builds anew in any case.
    """
    options = build_options(os.environ)
    if warning := choose(os.environ).warning:
        print(f"Warning: {warning}", file=sys.stderr)
    key = build_key(options, importlib.metadata.version("tensorflow"))
    if not force and installed_key() == key:
        print(f"Horovod {VERSION} is already installed, with {describe(options)}.")
        return
    if not force and _other_build_loads():
        print(f"A working Horovod from elsewhere is installed. To replace it, run: {COMMAND} --force")
        return
    if importlib.util.find_spec("pip") is None:
        raise UserError(f"Installing Horovod needs pip. Add it with: {sys.executable} -m ensurepip")
    folder = platformdirs.user_cache_path("official-ext") / "horovod" / key
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(folder / "lock").acquire()
    except OSError as error:
        raise UserError(f"{folder}: cannot be written ({error.strerror}). Set XDG_CACHE_HOME.") from None
    with lock:
        log = folder / "install.log"
        log.write_text("")
        cached = None if force else next(folder.glob("horovod-*.whl"), None)
        wheel = cached or _build_wheel(options, folder, log)
        print(f"Installing {wheel}", flush=True)
        # Forced, or pip would keep any other build of this version, such as the system's under a venv.
        _run("Installing Horovod", [*_PIP, "install", "--force-reinstall", "--no-deps", str(wheel)], log)
        _run("Installing Horovod's dependencies", [*_PIP, "install", str(wheel)], log)
        _run("Loading Horovod", [sys.executable, "-c", _LOAD_CHECK], log)
        # Written last, so that a build which does not load is never taken for a working one.
        files.write_text(_stamp_path(), key)
    print(f"Horovod {VERSION} is installed, with {describe(options)}.")


def build_options(environ: Mapping[str, str]) -> dict[str, str]:
    """Horovod's build variables: Gloo always, MPI and NCCL where present or asked for."""
    options = {name: value for name, value in environ.items() if _USER_OPTIONS.fullmatch(name) and value}
    for part in ("WITH_TENSORFLOW", "WITH_GLOO", "WITHOUT_PYTORCH", "WITHOUT_MXNET"):
        options[f"HOROVOD_{part}"] = "1"
    path = environ.get("PATH", os.defpath)
    if "1" not in (options.get("HOROVOD_WITH_MPI"), options.get("HOROVOD_WITHOUT_MPI")):
        options["HOROVOD_WITH_MPI" if _has_mpi(path) else "HOROVOD_WITHOUT_MPI"] = "1"
    return {**choose(environ).options, **options}


def _has_mpi(path: str) -> bool:
    """Debian's openmpi-bin has the compiler's wrapper, but not the headers."""
    if not (compiler := shutil.which("mpicxx", path=path)):
        return False
    probe = subprocess.run([compiler, "-E", "-x", "c++", "-"], input=b"#include <mpi.h>\n", capture_output=True)
    return probe.returncode == 0


def patches_for(options: Mapping[str, str]) -> list[tuple[str, str, str]]:
    return [*PATCHES, *([NCCL_PATCH] if "NCCL" in options.values() else [])]


def describe(options: Mapping[str, str]) -> str:
    """The communication libraries of a build, such as "Gloo, MPI"."""
    mpi = ["MPI"] if options.get("HOROVOD_WITH_MPI") == "1" else []
    return ", ".join(["Gloo", *mpi, *(["NCCL"] if "NCCL" in options.values() else [])])


def build_key(options: Mapping[str, str], tensorflow_version: str) -> str:
    """A folder name that differs between any two builds that cannot stand in for each other."""
    recipe = json.dumps([SOURCE_SHA256, patches_for(options), dict(options), platform.libc_ver()], sort_keys=True)
    digest = hashlib.sha256(recipe.encode()).hexdigest()[:12]
    return f"{sysconfig.get_config_var('SOABI')}-tensorflow-{tensorflow_version}-{digest}"


def installed_key() -> str | None:
    """The key of the build that was installed here and seen to load, if it is still in place."""
    try:
        stamp = _stamp_path()
        return stamp.read_text() if any(stamp.parent.glob("tensorflow/mpi_lib*")) else None
    except (importlib.metadata.PackageNotFoundError, OSError):
        return None


def require_build_tools(environ: Mapping[str, str]) -> None:
    """Raises a UserError that names each missing build tool."""
    tools = {
        "cmake": [environ.get("HOROVOD_CMAKE", "cmake")],
        "make": ["make", "gmake"],
        "a C++ compiler": environ.get("CXX", "").split()[:1] or ["c++", "g++", "clang++"],
    }
    path = environ.get("PATH", os.defpath)
    missing = [tool for tool, names in tools.items() if not any(shutil.which(n, path=path) for n in names)]
    if missing:
        raise UserError(
            f"Building Horovod needs {' and '.join(missing)}, not found on PATH. On Debian or Ubuntu, run"
            f" 'sudo apt-get install cmake build-essential', then '{COMMAND}' again."
        )


def unpack(archive: Path, folder: Path) -> Path:
    """Unpacks the source into `folder` and returns its root. Refuses any file but the released one."""
    digest = hashlib.sha256(archive.read_bytes()).hexdigest()
    if digest != SOURCE_SHA256:
        raise UserError(
            f"{archive.name} is not Horovod's released source: its sha256 is {digest}, not {SOURCE_SHA256}."
            " Check pip's index settings with: pip config list"
        )
    with tarfile.open(archive) as tar:
        tar.extraction_filter = getattr(tarfile, "data_filter", None)  # New in Python 3.11.4.
        tar.extractall(folder)
    return folder / f"horovod-{VERSION}"


def apply_patches(source: Path, patches: Sequence[tuple[str, str, str]] = PATCHES) -> None:
    """Patches an unpacked source tree. Each patch must match exactly once."""
    for name, old, new in patches:
        text = (source / name).read_text(encoding="utf-8")
        if text.count(old) != 1:
            raise ReportedError(f"Cannot patch Horovod's {name}: expected exactly one {old!r}.")
        (source / name).write_text(text.replace(old, new), encoding="utf-8")


def _stamp_path() -> Path:
    return Path(str(importlib.metadata.distribution("horovod").locate_file(_STAMP)))


def _other_build_loads() -> bool:
    """Whether a Horovod that this module did not build is installed and works."""
    try:
        if _stamp_path().exists():
            return False
    except importlib.metadata.PackageNotFoundError:
        return False
    return subprocess.run([sys.executable, "-c", _LOAD_CHECK], capture_output=True).returncode == 0


def _build_wheel(options: Mapping[str, str], folder: Path, log: Path) -> Path:
    # The environment's own programs count, such as a cmake from pip, even if it is not activated.
    path = os.pathsep.join([os.environ.get("PATH", os.defpath), sysconfig.get_path("scripts")])
    require_build_tools({**os.environ, "PATH": path})
    cores = environment.usable_cores()
    variables = {**options, "PATH": path, "MAKEFLAGS": f"-j{cores}", "CMAKE_GENERATOR": "Unix Makefiles"}
    print(f"Building Horovod {VERSION} with {describe(options)}. This takes minutes; see {log}", flush=True)
    with tempfile.TemporaryDirectory(prefix="official-ext-horovod-") as name:
        scratch = Path(name)
        # pip runs setup.py even to download, so it too is given the hash, which it checks first.
        pinned = scratch / "requirements.txt"
        pinned.write_text(f"horovod=={VERSION} --hash=sha256:{SOURCE_SHA256}\n")
        flags = ["--no-deps", "--no-build-isolation", "--no-cache-dir"]
        download = [*_PIP, "download", *flags, "--no-binary=horovod", f"--dest={scratch}", "-r", str(pinned)]
        _run("Downloading Horovod", download, log, variables)
        source = unpack(next(scratch.glob("horovod-*.tar.gz")), scratch)
        apply_patches(source, patches_for(options))
        # Shipped empty in the wheel, so that uninstalling Horovod removes it.
        (source / _STAMP).touch()
        build = [*_PIP, "wheel", "--verbose", *flags, f"--wheel-dir={scratch}", str(source)]
        _run("Building Horovod", build, log, variables)
        wheel = next(scratch.glob("horovod-*.whl"))
        with files.atomic_path(folder / wheel.name) as partial:
            shutil.copyfile(wheel, partial)
    return folder / wheel.name


def _run(step: str, command: list[str], log: Path, variables: Mapping[str, str] | None = None) -> None:
    environ = {**os.environ, **(variables or {})}
    with log.open("a") as output:
        result = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environ)
    if result.returncode:
        lines = log.read_text(errors="replace").splitlines()
        compiler_errors = [line for line in lines[:-20] if re.search(r"error:|CMake Error", line)]
        shown = "\n".join(line[:300] for line in [*compiler_errors[:5], *lines[-20:]])
        raise ReportedError(f"{shown}\n{step} failed; see {log}. To build anew, run: {COMMAND} --force")
