"""Errors that are reported as a message and an exit status, with no traceback."""

import difflib
import importlib
import types
from collections.abc import Iterable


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


def import_extra(module: str, extra: str) -> types.ModuleType:
    """Imports an optional dependency, or raises a UserError with the command that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(
            f"This needs the '{extra}' extra ({error}). Install it with: pip install 'official-ext[{extra}]'"
            f" (from a checkout: pip install '.[{extra}]')"
        ) from None
