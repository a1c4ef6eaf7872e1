"""Keeps TensorFlow's chatter out of a notebook or a script while one of our functions runs. All else passes."""

import contextlib
import logging
import os
import subprocess
import sys
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path

from absl import logging as absl_logging

from official_ext.common import logs

VERBOSE = "OFFICIAL_EXT_VERBOSE"

_LOGGERS = ("tensorflow", "absl", "tf2onnx")
_WARNERS = r"(tensorflow\w*|tf_keras|keras|official|orbit|tf2onnx|ai_edge_litert|tqdm)(\.|$)"
_LAST_LINES_S = 1.0

_lock = threading.Lock()
_calls = 0
_undo = contextlib.ExitStack()


def _errors_only(record: logging.LogRecord) -> bool:
    if record.levelno < logging.ERROR:
        logs.log.debug("%s: %s", record.name, record.getMessage())  # For a run's log.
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
            with logs.console_on(original) if sys.stderr is sys.__stderr__ else contextlib.nullcontext():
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


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Also a decorator. Calls may nest, and overlap in threads. The command line has `logs.divert_noise` instead."""
    global _calls, _undo
    if os.environ.get(VERBOSE, "0") not in ("", "0") or (logs.is_diverted() and not _calls) or sys.stderr is None:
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
