"""The program of each process that `launcher` starts. It runs one function, and tells the launcher how that went."""

import contextlib
import dataclasses
import faulthandler
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from official_ext.common import environment, logs
from official_ext.common.errors import ReportedError
from official_ext.distribute import failures


@dataclasses.dataclass(frozen=True)
class Job:
    """What a process is to do.

    Attributes:
        work: The pickled function. It is loaded last, since that may import TensorFlow or the user's modules.
        relays: Whether the function also gets `listeners`, holding one that passes events to the launcher.
    """

    work: bytes
    name: str
    rank: int
    search_path: list[str]
    console_level: int
    diverts_noise: bool
    relays: bool


_send_note: Callable[[dict[str, Any]], None] | None = None


def tell_launcher(**notes: Any) -> None:
    """Sends fields of `launcher.Notes`. It does nothing but in a chief that our launcher started."""
    if _send_note:
        _send_note(notes)


def _exit_with_launcher() -> None:
    environment.die_with_parent_thread()
    # The launcher holds the other end of standard input, and never writes to it.
    parent_pipe = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def wait() -> None:
        os.read(parent_pipe, 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=wait, daemon=True).start()


def main(name: str, descriptor: str, *cores: str) -> NoReturn:
    """`name` is for lists of processes."""
    global _send_note
    if cores:
        os.sched_setaffinity(0, set(map(int, cores)))  # TensorFlow sizes its thread pools by this.
    _exit_with_launcher()
    os.set_inheritable(int(descriptor), False)
    conn, send_lock = Connection(int(descriptor)), threading.Lock()
    job: Job = conn.recv()

    def send(kind: str, value: Any) -> None:
        with send_lock:
            conn.send((kind, value))

    def relay(event: Any) -> Any:
        local_only = {name: None for name in ("task", "model") if hasattr(event, name)}
        send("event", dataclasses.replace(event, **local_only))
        if (answers := conn.recv()) is None:
            raise ReportedError("A listener ended the run.")
        return answers

    failures.on_fatal_error = lambda failure: send("failure", failure)
    _send_note = None if job.rank else lambda notes: send("note", notes)
    outcome: tuple[str, Any]
    try:
        environment.exit_on_sigterm()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.path[:] = job.search_path
        logs.console_handler.setLevel(job.console_level)
        if job.diverts_noise:
            logs.divert_noise()
        faulthandler.enable()
        environment.collect_garbage_rarely()
        work = pickle.loads(job.work)
        outcome = "result", work(listeners=[relay]) if job.relays else work()
    except BaseException as error:
        outcome = "failure", failures.Failure.of(error, job.name, job.rank)
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    send(*outcome)
    # An orderly exit would wait on peers that may be gone.
    os._exit(0)
