"""Worker processes that call pure functions for this one, and their number. It needs no TensorFlow.

A call blocks its thread, so the caller's threads set how many run at once. Because the functions are pure, a call
that fails in a worker is simply made again: in a new worker after a death, and here after an error, which is then
raised as itself.
"""

import collections
import contextlib
import io
import itertools
import math
import os
import pickle
import subprocess
import sys
import threading
import types
import weakref
from collections.abc import Callable, Collection, Sequence
from concurrent import futures
from multiprocessing import connection, reduction
from pathlib import Path
from typing import Any

from official_ext.common import environment, plugins
from official_ext.common.errors import ReportedError
from official_ext.common.logs import log
from official_ext.data.workers import worker_main
from official_ext.data.workers.shared_memory import SharedFile, SharedFiles

_MOST_FOR_A_GPU = 8
# A step on the CPU costs at least twenty times its input, and a thread is enough for a few cores.
_CORES_FOR_A_CPU_WORKER = 8
_QUOTA = Path("/sys/fs/cgroup/cpu.max")


_ATTEMPTS = 3
# For the results that wait in a prefetch buffer, or are in use.
_SPARE_FILES = 8
# One thread each. Freed memory is kept for the next batch, which would otherwise fault it all in again.
_DEFAULTS = {
    **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TF_NUM_INTRAOP_THREADS"), "1"),
    **dict.fromkeys(("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_"), str(1 << 28)),
    "TF_CPP_MIN_LOG_LEVEL": "3",
}
_ADVICE = "If memory is short, lower task.train_data.num_workers. With 0, a crash shows in the trainer itself."
NAME = "official-ext-input-worker"


def cpu_quota() -> float:
    """The cores' worth of time that this container may use, as `docker --cpus` sets it."""
    with contextlib.suppress(OSError, ValueError):  # It says "max" where there is no limit.
        allowed, period = map(int, _QUOTA.read_text().split())
        return allowed / period
    return math.inf


def fair_share(own: Collection[int], machine: Sequence[Collection[int]], quota: float) -> int:
    """A rank's cores, from those that it may run on and those of every rank of its `machine`, itself included."""
    users = collections.Counter(core for cores in machine for core in cores)
    return max(1, int(min(math.fsum(1 / users[core] for core in own), quota / len(machine)) + 1e-6))


def default_count(cores: int, gpus: int) -> int:
    """For one rank, with its fair share of `cores`. Each GPU keeps a core for the thread that launches its kernels."""
    if not gpus:
        return cores // _CORES_FOR_A_CPU_WORKER
    return min(max(cores - gpus, cores // 2), _MOST_FOR_A_GPU * gpus)


class WorkerDiedError(ReportedError):
    """One call has ended several workers in a row."""


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | types.FunctionType) and value.__module__ == "__main__":
            raise pickle.PicklingError(f"{value.__qualname__} is defined in a notebook or in the main script")
        return NotImplemented


def _parcel(function: Callable[..., Any], probe: Callable[[], bytes]) -> worker_main.Parcel:
    _Pickler(pickled := io.BytesIO(), 5).dump((function, probe))
    bindings = gin.config_str() if (gin := sys.modules.get("gin")) else ""
    digest = worker_main.digest_of(probe)
    return worker_main.Parcel(pickled.getvalue(), digest, list(sys.path), plugins.imported_files(), bindings)


class _Worker:
    def __init__(self, number: int) -> None:
        self._loaded: set[int] = set()
        self._conn, theirs = connection.Pipe()
        started: futures.Future[subprocess.Popen[bytes]] = futures.Future()
        with theirs:
            threading.Thread(target=self._parent_thread, args=(theirs.fileno(), started), daemon=True).start()
            self._process = started.result()
        self.name = f"Input worker {number} (process {self._process.pid})"

    @staticmethod
    def _parent_thread(descriptor: int, started: futures.Future[subprocess.Popen[bytes]]) -> None:
        """Linux kills a worker when the thread that started it ends, so that thread waits for it."""
        try:
            process = subprocess.Popen(
                environment.child_command(worker_main.__name__, NAME, descriptor),
                env={**_DEFAULTS, **os.environ, "CUDA_VISIBLE_DEVICES": ""},
                stdin=subprocess.DEVNULL,
                pass_fds=[descriptor],
                process_group=0,  # Ctrl-C is for the trainer.
            )
        except OSError as error:
            started.set_exception(error)
            return
        started.set_result(process)
        process.wait()

    def call(self, key: int, parcel: worker_main.Parcel, arguments: Any, file: SharedFile) -> worker_main.Reply:
        self._conn.send((key, None if key in self._loaded else parcel, arguments))
        reduction.send_handle(self._conn, file.descriptor, self._process.pid)
        reply: worker_main.Reply = self._conn.recv()
        if reply.is_loaded:
            self._loaded.add(key)
        return reply

    def end(self) -> str:
        """Returns how it ended."""
        self._process.kill()
        return environment.how_it_ended(self._process.wait())


def _end_all(workers: list[_Worker]) -> None:
    while workers:
        workers.pop().end()


class Workers:
    """Processes that its functions share. They start when first needed, and end with `close` or with this process.

    Args:
        advice: What to tell the user when one call keeps killing workers.
    """

    def __init__(self, advice: str = _ADVICE) -> None:
        self.is_closed, self._advice = False, advice
        self._most = 0
        self._all: list[_Worker] = []
        self._idle: list[_Worker] = []
        self.files = SharedFiles()
        self._changed = threading.Condition()
        self._numbers, self._keys = itertools.count(1), itertools.count()
        self._logged: set[str] = set()
        weakref.finalize(self, _end_all, self._all)

    def function(
        self, function: Callable[..., Any], count: int, on_failure: Callable[[str], None], probe: Callable[[], bytes]
    ) -> Callable[..., Any]:
        """`function`, run in up to `count` workers at once.

        Args:
            on_failure: Told why, once, if it cannot run there. It then runs in the calling thread.
            probe: A sample of its work, which a worker must give exactly as this process does.
        """
        try:
            parcel = _parcel(function, probe)
        except Exception as error:  # A class's own pickling may raise anything.
            on_failure(str(error))
            return function
        self._most = max(self._most, count)
        self.files.most_lent += 2 * count + _SPARE_FILES
        return _Remote(self, next(self._keys), function, parcel, count, on_failure)

    def close(self) -> None:
        """Later calls run in the calling thread."""
        with self._changed:
            self.is_closed = True
            self._idle.clear()
            _end_all(self._all)
            self.files.close()
            self._changed.notify_all()

    def _take(self) -> _Worker | None:
        with self._changed:
            self._changed.wait_for(lambda: self.is_closed or self._idle or len(self._all) < self._most)
            if self.is_closed:
                return None
            if self._idle:
                return self._idle.pop()
            self._all.append(worker := _Worker(next(self._numbers)))
            return worker

    def call(self, key: int, parcel: worker_main.Parcel, arguments: Any, file: SharedFile) -> worker_main.Reply | None:
        """None once they are closed."""
        for attempt in itertools.count(1):
            if (worker := self._take()) is None:
                break
            try:
                reply = worker.call(key, parcel, arguments, file)
            except (EOFError, OSError):
                self._replace(worker, is_last=attempt == _ATTEMPTS)
                continue
            with self._changed:
                self._idle.append(worker)
                self._changed.notify()
                news = [(level, text) for level, text in reply.logged if text not in self._logged]
                self._logged.update(text for _, text in news)
            for level, text in news:
                log.log(level, "%s", text)
            return reply
        return None

    def _replace(self, worker: _Worker, is_last: bool) -> None:
        death = f"{worker.name} {worker.end()}"
        with self._changed:
            if self.is_closed:
                return
            self._all.remove(worker)
            self._changed.notify()
        if is_last:
            raise WorkerDiedError(f"{death}. The same examples have ended {_ATTEMPTS} workers. {self._advice}")
        log.warning("%s. Another takes its place.", death)


class _Remote:
    def __init__(
        self,
        workers: Workers,
        key: int,
        function: Callable[..., Any],
        parcel: worker_main.Parcel,
        count: int,
        on_failure: Callable[[str], None],
    ) -> None:
        self._workers, self._key, self._function, self._parcel = workers, key, function, parcel
        self._on_failure, self._turns = on_failure, threading.Semaphore(count)
        self._failures, self._lock = 0, threading.Lock()

    def __call__(self, *arguments: Any) -> Any:
        if self._failures >= _ATTEMPTS:
            return self._function(*arguments)
        try:
            with self._turns:
                file = self._workers.files.take()
                reply = self._workers.call(self._key, self._parcel, arguments, file)
            if reply and reply.stored:
                return self._workers.files.read(file, reply.stored)
        except OSError as error:  # No more processes or open files are allowed.
            reply = worker_main.Reply(None, str(error), False, [])
        result = self._function(*arguments)
        if reply:
            self._note_failure(reply)
        return result

    def _note_failure(self, reply: worker_main.Reply) -> None:
        """A call failed only in the worker. That may pass, unless the function could not even be loaded."""
        log.debug("In an input worker: %s", reply.error)
        with self._lock:
            before = self._failures
            self._failures += 1 if reply.is_loaded else _ATTEMPTS
            if before < _ATTEMPTS <= self._failures:
                self._on_failure(reply.error.strip().splitlines()[-1])
