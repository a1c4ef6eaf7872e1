"""The program of a worker process: it loads the functions that it is sent, and calls them when asked."""

import dataclasses
import hashlib
import io
import logging
import os
import pickle
import queue
import signal
import sys
import traceback
from collections.abc import Callable
from logging.handlers import QueueHandler
from multiprocessing import reduction
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from official_ext.common import environment, logs, plugins
from official_ext.data.workers import shared_memory


@dataclasses.dataclass(frozen=True)
class Parcel:
    """A function for a worker, with what it takes to load it there.

    Attributes:
        pickled: The function, and a probe that gives bytes.
        digest: Of the probe's bytes in the sender. Where they differ, the function depends on state that was not sent.
        files: The path of each module that `--import` loaded from a file. Only those that the pickle names are run.
        gin_bindings: The sender's.
    """

    pickled: bytes
    digest: bytes
    search_path: list[str]
    files: dict[str, str]
    gin_bindings: str


@dataclasses.dataclass(frozen=True)
class Reply:
    """A call's result, or else the traceback of its `error`; and what it logged, as levels and messages."""

    stored: shared_memory.Stored | None
    error: str
    is_loaded: bool
    logged: list[tuple[int, str]]


def digest_of(probe: Callable[[], bytes]) -> bytes:
    return hashlib.sha256(probe()).digest()


def _load(parcel: Parcel) -> Callable[..., Any]:
    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if module in parcel.files:
                plugins.load([parcel.files[module]])
            return super().find_class(module, name)

    sys.path[:] = parcel.search_path
    function: Callable[..., Any]
    function, probe = Unpickler(io.BytesIO(parcel.pickled)).load()
    if parcel.gin_bindings and (gin := sys.modules.get("gin")):
        gin.parse_config(parcel.gin_bindings, skip_unknown=True)
    if digest_of(probe) != parcel.digest:
        raise RuntimeError("the first example comes out differently in another process")
    return function


def main(name: str, descriptor: str) -> NoReturn:
    """`name` is for lists of processes."""
    environment.die_with_parent_thread()  # Where that does nothing, the closed connection ends it.
    # A scheduler signals every process, and the trainer needs batches until it has saved.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    environment.collect_garbage_rarely()
    os.set_inheritable(int(descriptor), False)
    records: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()
    logs.log.handlers[:] = [QueueHandler(records)]
    conn, functions = Connection(int(descriptor)), {}
    try:
        while True:
            key, parcel, arguments = conn.recv()
            file, stored, error = reduction.recv_handle(conn), None, ""
            try:
                if parcel:
                    functions[key] = _load(parcel)
                stored = shared_memory.write(file, functions[key](*arguments))
            except Exception:
                error = traceback.format_exc()
            os.close(file)
            logged = [records.get() for _ in range(records.qsize())]
            conn.send(Reply(stored, error, key in functions, [(each.levelno, each.getMessage()) for each in logged]))
    except (EOFError, OSError):
        os._exit(0)
