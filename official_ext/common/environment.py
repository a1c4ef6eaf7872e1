"""The process and its machine: start-up settings, what the processor offers, and signals that ask it to stop."""

import contextlib
import contextvars
import ctypes
import functools
import gc
import importlib.metadata
import os
import platform
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

# The package is the first thing that the command imports, so this is when its process began.
STARTED = time.monotonic()
_PR_SET_PDEATHSIG = 1

T = TypeVar("T")


def set_tensorflow_defaults() -> None:
    """Sets the environment variables that the user has not."""
    # Model Garden and Horovod are written for Keras 2.
    os.environ.setdefault("TF_USE_LEGACY_KERAS", "1")
    if platform.machine().lower() in ("x86_64", "amd64"):
        # TensorFlow leaves oneDNN off on AVX2-only processors, where it nearly doubles the speed.
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    # Batches are made side by side already; OpenCV's own threads would only compete with TensorFlow's.
    os.environ.setdefault("OPENCV_FOR_THREADS_NUM", "1")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    # ONNX Runtime reads this once, as it starts. Its own switch leaves the uploader and the device id on.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    # Without this, TensorFlow's gs:// client asks the Compute Engine metadata host for credentials.
    os.environ.setdefault("NO_GCE_CHECK", "true")


def installed_version(name: str) -> str | None:
    return next((each.version for each in importlib.metadata.distributions(name=name)), None)


def collect_garbage_rarely() -> None:
    """For a process of our own. Importing and tracing make millions of objects that stay, which each sweep visits."""
    gc.set_threshold(100_000)


def onednn_instructions() -> set[str]:
    """The processor's features, as Linux names them. Empty where oneDNN is off, or Linux cannot tell."""
    description = Path("/proc/cpuinfo")
    is_known = os.environ.get("TF_ENABLE_ONEDNN_OPTS") == "1" and description.exists()
    return set(description.read_text().split()) if is_known else set()


@functools.cache
def uses_avx2_kernels() -> bool:
    """Whether oneDNN is on, and AVX2 is the widest that the processor offers it. False where Linux cannot tell."""
    features = onednn_instructions()
    return "avx2" in features and "avx512f" not in features


def usable_core_numbers() -> set[int]:
    """The cores that this process may run on."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def usable_cores() -> int:
    return len(usable_core_numbers())


def child_command(module: str, *arguments: object) -> list[str]:
    """Calls a module's `main` with the arguments as text, in a new interpreter that never runs the user's script."""
    # The package may be running from a checkout that is not installed.
    home = str(Path(__file__).resolve().parents[2])
    program = f"import sys; sys.path.insert(0, {home!r}); from {module} import main; main(*sys.argv[1:])"
    return [sys.executable, "-P", "-c", program, *map(str, arguments)]


def how_it_ended(status: int) -> str:
    """A child process's `returncode`, in words that follow its name."""
    if status >= 0:
        return f"ended with status {status}"
    name = next((each.name for each in signal.Signals if each == -status), f"signal {-status}")
    return f"was killed by {name}" + ", which the system sends when memory runs out" * (name == "SIGKILL")


def die_with_parent_thread() -> None:
    """Has Linux kill this process when the thread that started it ends, even if it is stopped or stuck."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))


@contextlib.contextmanager
def holding(variable: contextvars.ContextVar[Any], value: T) -> Iterator[T]:
    """In this block, and in this thread, the variable has that value."""
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


@contextlib.contextmanager
def starting_batch_threads() -> Iterator[None]:
    """Threads that this block starts interrupt no other when they wake, but keep their fair share of a core.

    They inherit Linux's batch policy. A policy of the user's own is left as it is.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(AttributeError, OSError):  # Other systems, and some sandboxes, have no such policy.
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def exit_on_sigterm() -> None:
    """For a process that we own: SIGTERM unwinds it, and it ends with status 143."""

    def terminate(number: int, _: Any) -> None:
        # Not an Exception, which a library's import or callback might swallow.
        raise SystemExit(128 + number)

    signal.signal(signal.SIGTERM, terminate)


@contextlib.contextmanager
def deferred_signals(pass_on: Callable[[int], object] = lambda number: None) -> Iterator[list[int]]:
    """Yields a list that gains SIGTERM or SIGINT when one arrives. A second Ctrl-C interrupts at once."""
    received: list[int] = []

    def note(number: int, _: Any) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)
        pass_on(number)

    # Python lets only the main thread handle signals.
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
