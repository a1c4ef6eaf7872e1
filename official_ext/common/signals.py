"""SIGTERM and Ctrl-C as requests to stop, to be honoured at a safe moment."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any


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
