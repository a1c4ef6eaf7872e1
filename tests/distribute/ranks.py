"""Jobs for the launcher that load no TensorFlow, so that faults are cheap to try."""

import dataclasses
import functools
import os
import pickle
import resource
import signal
import socket
import sys
import time
from pathlib import Path

from official_ext.common import files
from official_ext.common.errors import UserError
from official_ext.common.logs import log
from official_ext.distribute import cluster_env, hub, launcher


@dataclasses.dataclass(frozen=True)
class Event:
    step: int
    model: object


def wait_for(is_ready, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not is_ready():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def _join(folder, rank, size, stall_timeout_s):
    path = Path(folder, "endpoint")

    def share(endpoint):
        if endpoint:
            # A stranger, who must neither get in nor keep the ranks out.
            with socket.create_connection((endpoint.host, endpoint.port)) as stranger:
                stranger.sendall(b"\0\0\0\5hello")
            with files.atomic_path(path) as partial:
                partial.write_bytes(pickle.dumps(endpoint))
        wait_for(path.exists)
        return pickle.loads(path.read_bytes())

    return hub.Hub.join(rank, size, "127.0.0.1", share, stall_timeout_s)


def _abort_from_depth(depth):
    return _abort_from_depth(depth - 1) if depth else os.abort()


def work(folder, fault="", faulty_rank=1, stall_timeout_s=60, listeners=()):
    """Three ranks gather their numbers; then `faulty_rank` has the fault while the others wait for it."""
    rank = cluster_env.local_rank()
    files.write_text(Path(folder, f"pid-{rank}"), str(os.getpid()))
    own = _join(folder, rank, 3, stall_timeout_s)
    with own.watching():
        gathered = own.gather(rank)
        log.info("rank %d is here", rank)
        for listener in listeners:
            listener(Event(7, model=lambda: "does not pickle"))
        if fault == "stuck":
            own.batches = lambda: 0
        if fault == "endless":
            Path(folder, f"ready-{rank}").touch()
        if rank == faulty_rank:
            if fault == "crash":
                raise ZeroDivisionError("a bug in the task")
            if fault == "mistake":
                raise UserError("task.seed: fix it.")
            if fault == "frozen":
                os.kill(os.getpid(), signal.SIGSTOP)
            if fault == "abort":
                print("free(): invalid pointer", flush=True)
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                _abort_from_depth(40)
            if fault == "exit":
                print("out of disk", flush=True)
                os._exit(3)
            while fault in ("stuck", "endless"):
                time.sleep(0.05)
        own.gather(None)
    return gathered


def launch(folder, listeners=(), **arguments):
    arguments = {"folder": folder, **arguments}
    return launcher.launch("multi_worker_mirrored", 3, functools.partial(work, **arguments), listeners)


if __name__ == "__main__":
    from tests.distribute import ranks  # The workers cannot load a function of __main__.

    try:
        ranks.launch(sys.argv[1], fault="endless", faulty_rank=0)
    except Exception as error:
        sys.exit(error.exit_status)
