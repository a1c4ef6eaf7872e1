"""Where messages go: ours to the console and the run's log, TensorFlow's to the log alone, or nowhere in a notebook."""

import contextlib
import logging
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import traceback
import warnings
from collections.abc import Container, Iterator
from pathlib import Path
from typing import IO, TextIO

from absl import logging as absl_logging
from tqdm import tqdm

from official_ext.common import plugin_errors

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


VERBOSE = "OFFICIAL_EXT_VERBOSE"

_LOGGERS = ("tensorflow", "absl", "tf2onnx")
_WARNERS = r"(tensorflow\w*|tf_keras|keras|official|orbit|tf2onnx|ai_edge_litert|tqdm)(\.|$)"
_LAST_LINES_S = 1.0

_lock = threading.Lock()
_calls = 0
_undo = contextlib.ExitStack()


def _errors_only(record: logging.LogRecord) -> bool:
    if record.levelno < logging.ERROR:
        log.debug("%s: %s", record.name, record.getMessage())  # For a run's log.
    return record.levelno >= logging.ERROR


@contextlib.contextmanager
def _filtered_stderr() -> Iterator[None]:
    """C++ writes straight to the descriptor. The filter is a process, so that it can pass on a crash's last words."""
    sys.stderr.flush()
    command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("noise_filter.py"))]
    # In a session of its own, it outlasts Ctrl-C.
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True)
    assert process.stdin
    with open(os.dup(2), "w", buffering=1, errors="backslashreplace") as original:
        with process.stdin:
            os.dup2(process.stdin.fileno(), 2)
        try:
            # The progress bar needs the terminal itself.
            with console_on(original) if sys.stderr is sys.__stderr__ else contextlib.nullcontext():
                yield
        finally:
            sys.stderr.flush()
            os.dup2(original.fileno(), 2)
            # A child that outlives the call keeps the pipe open, and the filter ends with it.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_LAST_LINES_S)


def _begin() -> contextlib.ExitStack:
    with contextlib.ExitStack() as stack:
        stack.enter_context(_filtered_stderr())
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module=_WARNERS)
        for logger in map(_logger, _LOGGERS):
            logger.addFilter(_errors_only)
            stack.callback(logger.removeFilter, _errors_only)
        return stack.pop_all()


def _logger(name: str) -> logging.Logger:
    return absl_logging.get_absl_logger() if name == "absl" else logging.getLogger(name)


def _is_verbose() -> bool:
    return os.environ.get(VERBOSE, "0") not in ("", "0")


@contextlib.contextmanager
def _without_noise() -> Iterator[None]:
    """Calls may nest, and overlap in threads. The command line has `divert_noise` instead."""
    global _calls, _undo
    if _is_verbose() or (is_diverted() and not _calls) or sys.stderr is None:
        yield
        return
    with _lock:
        if not _calls:
            _undo = _begin()
        _calls += 1
    try:
        yield
    finally:
        with _lock:
            _calls -= 1
            if not _calls:
                _undo.close()


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Wraps or decorates each public call: it hides TensorFlow's chatter, and notes a plug-in's part in an error."""
    with plugin_errors.noted(), _without_noise():
        yield


def error_text(error: BaseException) -> str:
    """How an unexpected error is shown: by the plug-in's own frames if it came from one, or else whole."""
    if (own := plugin_errors.describe(error)) and not _is_verbose():
        return own
    plugin_errors.add_note(error)
    return "".join(traceback.format_exception(error)).rstrip()
