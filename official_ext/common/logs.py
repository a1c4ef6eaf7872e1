"""Where messages go: ours to the console and the run's log, TensorFlow's to the log alone."""

import contextlib
import logging
import os
import shutil
import sys
import tempfile
from collections.abc import Container, Iterator
from pathlib import Path
from typing import IO, TextIO

from absl import logging as absl_logging
from tqdm import tqdm

log = logging.getLogger("official_ext")

_terminal: TextIO | None = None
_held_noise: IO[bytes] | None = None


def console() -> TextIO:
    """The stream that the user sees, even while standard error is diverted."""
    return _terminal or sys.stderr


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        # A closed pipe must not end a training.
        with contextlib.suppress(OSError):
            tqdm.write(prefix + record.getMessage(), file=console())
            console().flush()


class _FileHandler(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk is reported by the write that matters, not once a line."""


console_handler = _ConsoleHandler(logging.INFO)
log.addHandler(console_handler)
log.setLevel(logging.DEBUG)
log.propagate = False


@contextlib.contextmanager
def console_from(level: int) -> Iterator[None]:
    """In this block the console shows no message below `level`."""
    before = console_handler.level
    console_handler.setLevel(max(before, level))
    try:
        yield
    finally:
        console_handler.setLevel(before)


@contextlib.contextmanager
def console_without(hidden: Container[str] = ()) -> Iterator[set[str]]:
    """In this block the console leaves out those messages. Yields a set that collects all that come."""
    seen: set[str] = set()

    def is_shown(record: logging.LogRecord) -> bool:
        seen.add(message := record.getMessage())
        return message not in hidden

    console_handler.addFilter(is_shown)
    try:
        yield seen
    finally:
        console_handler.removeFilter(is_shown)


@contextlib.contextmanager
def console_on(stream: TextIO) -> Iterator[None]:
    global _terminal
    before, _terminal = _terminal, stream
    try:
        yield
    finally:
        _terminal = before


def is_diverted() -> bool:
    return _terminal is not None


def divert_noise() -> None:
    """Holds back standard error, where TensorFlow's C++ writes, until `logging_to` names a file.

    For a process that we own: it is never undone.
    """
    global _terminal, _held_noise
    sys.stderr.flush()
    _terminal = os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace")
    _held_noise = tempfile.TemporaryFile()  # noqa: SIM115
    os.dup2(_held_noise.fileno(), 2)
    absl_logging.use_absl_handler()
    absl_logging.set_verbosity(absl_logging.INFO)


@contextlib.contextmanager
def logging_to(path: Path) -> Iterator[None]:
    """Appends our messages, and diverted standard error from the start of the process, to a file."""
    global _held_noise
    if _held_noise is not None:
        with open(path, "ab") as file:
            _held_noise.seek(0)
            shutil.copyfileobj(_held_noise, file)
            os.dup2(file.fileno(), 2)
        _held_noise.close()
        _held_noise = None
    handler = _FileHandler(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(absl_logging.PythonFormatter())
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        with contextlib.suppress(OSError):
            handler.close()


def progress_bar(description: str, unit: str, total: int | None = None, initial: int = 0) -> tqdm:
    """A bar on the console. It draws nothing where that is not a terminal, or is silenced."""
    shown = console().isatty() and console_handler.level <= logging.INFO
    return tqdm(
        desc=description,
        unit=unit,
        total=total,
        initial=initial,
        file=console(),
        disable=not shown,
        leave=False,
        dynamic_ncols=True,
    )
