"""Errors that are reported as a message and an exit status, with no traceback."""

import difflib
import importlib
import shlex
import types
from collections.abc import Iterable

# As in setup.cfg, which a test holds it to. A checkout that is not installed has no metadata to read them from.
EXTRAS = {
    "gpu": ("tensorflow[and-cuda]>=2.20,<2.21", "nvidia-cudnn-cu12<9.11"),
    "raster": ("pyogrio", "rasterio"),
    "heic": ("pi-heif",),
    "onnx": ("onnx", "tf2onnx", "onnxruntime"),
    "tflite": ("ai-edge-litert",),
    "video": ("av>=18",),
    "serve": ("fastapi", "fastapi-offline", "python-multipart", "uvicorn"),
    "tune": ("optuna",),
    "mlflow": ("mlflow",),
}


class ReportedError(Exception):
    """A failure whose message says all that the user needs."""

    exit_status = 1


class UserError(ReportedError):
    """The config, data or arguments are wrong. The message names the key or file, and the fix."""

    exit_status = 2


class DivergedError(ReportedError):
    """The loss or the weights stopped being finite."""


class StoppedBySignalError(ReportedError):
    """A run saved its state and ended because a signal asked it to."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_status = 128 + signal_number


def suggest(name: str, valid: Iterable[str]) -> str:
    """A sentence that points from a wrong name to the nearest valid one, or else lists them."""
    names = sorted(valid)
    nearest = difflib.get_close_matches(name, names, n=1, cutoff=0.5)
    if nearest:
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(names)}."


def install_command(extra: str) -> str:
    """It names the extra's libraries, because official-ext itself is not on PyPI."""
    return shlex.join(["pip", "install", *EXTRAS[extra]])


def import_extra(module: str, extra: str) -> types.ModuleType:
    """Imports an optional dependency, or raises a UserError with the command that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(
            f"This needs the '{extra}' extra ({error}). Install it with: {install_command(extra)}"
        ) from None
