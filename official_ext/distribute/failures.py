"""How one process's error reaches the others, and the user."""

import atexit
import contextlib
import dataclasses
import faulthandler
import functools
import os
import signal
import sys
from collections.abc import Callable, Iterator
from typing import NoReturn

from official_ext.common import errors, logs

_EXIT_S = 10


class RankFailedError(errors.ReportedError):
    """A process of the job died, got stuck, or met an error that is not the user's.

    Attributes:
        ranks: Those at fault, where that is known.
    """

    ranks: tuple[int, ...] = ()


@dataclasses.dataclass(frozen=True)
class Failure:
    """An error in a form that any process can load, whatever it has imported."""

    message: str
    kind: type[errors.ReportedError] = RankFailedError
    exit_status: int = 1
    ranks: tuple[int, ...] = ()

    @classmethod
    def of(cls, error: BaseException, who: str, rank: int) -> "Failure":
        if isinstance(error, RankFailedError):
            return cls(str(error), ranks=error.ranks)
        if isinstance(error, errors.ReportedError):
            known = (errors.UserError, errors.DivergedError, errors.StoppedBySignalError)
            kind = next((each for each in known if isinstance(error, each)), errors.ReportedError)
            return cls(str(error), kind, error.exit_status)
        if isinstance(error, KeyboardInterrupt):
            return cls("Interrupted.", errors.StoppedBySignalError, 128 + signal.SIGINT)
        if isinstance(error, SystemExit) and error.code == 128 + signal.SIGTERM:
            return cls("Stopped by SIGTERM.", errors.StoppedBySignalError, 128 + signal.SIGTERM)
        return cls(f"{who} failed:\n{logs.error_text(error)}", ranks=(rank,))

    def error(self) -> errors.ReportedError:
        error = self.kind.__new__(self.kind, self.message)
        error.exit_status = self.exit_status
        if isinstance(error, RankFailedError):
            error.ranks = self.ranks
        return error


def _show(failure: Failure) -> None:
    logs.log.error("%s", failure.message)


# A process that our launcher started tells the launcher instead, so that the user gets one message.
on_fatal_error: Callable[[Failure], None] = _show


@contextlib.contextmanager
def native_errors_shown() -> Iterator[None]:
    """Lets native code write to the console again. Before there is a train.log, an abort would leave no message."""
    if logs.console() is sys.stderr:
        yield
        return
    diverted = os.dup(2)
    os.dup2(logs.console().fileno(), 2)
    try:
        yield
    finally:
        os.dup2(diverted, 2)
        os.close(diverted)


@functools.cache
def limit_exit() -> None:
    """For after a failure: an engine that shuts down at exit waits for its peers, a stuck one included."""

    def start_countdown() -> None:
        # Unlike a timer's thread, this one keeps running while Python shuts down. It exits with status 1.
        faulthandler.dump_traceback_later(_EXIT_S, exit=True, file=os.open(os.devnull, os.O_WRONLY))

    atexit.register(start_countdown)


def end_process(failure: Failure) -> NoReturn:
    """Ends this process from any thread. Nothing else frees one that waits inside a collective."""
    try:
        on_fatal_error(failure)
    finally:
        os._exit(failure.exit_status)
