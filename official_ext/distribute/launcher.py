"""Starts a strategy's processes on this machine, ends them together, and restarts a job that loses a rank.

It does not load TensorFlow.
"""

import contextlib
import dataclasses
import functools
import json
import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing import connection
from typing import IO, Any, TypeVar, cast

from official_ext.common import files, logs
from official_ext.common.environment import child_command, deferred_signals, how_it_ended
from official_ext.common.errors import DivergedError, UserError
from official_ext.common.logs import log
from official_ext.distribute import cluster_env, rendezvous
from official_ext.distribute.failures import Failure, RankFailedError
from official_ext.distribute.process_main import Job

_LOOPBACK = "127.0.0.1"
# After a failure the chief gets this long to close its logs, and every process to say what it knows.
_GRACE_S = 5
_TAIL_BYTES, _TAIL_LINES, _LONGEST_LINE = 100_000, 20, 400

Listener = Callable[[Any], object]
T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class ProcessSpec:
    """A process to start. The first of a layout is the chief.

    Attributes:
        cores: Those that it may run on; all if empty.
        may_fail: Whether the job goes on without it, while another such process is left.
    """

    name: str
    environment: dict[str, str]
    cores: tuple[int, ...] = ()
    may_fail: bool = False


def cores_for(cores: list[int], index: int, count: int) -> tuple[int, ...]:
    """Equal shares, since the slowest rank sets the pace. With too few cores, the system shares them out."""
    size = len(cores) // count
    return tuple(cores[index * size : (index + 1) * size])


def _worker(
    name: str, index: int, devices: Sequence[int], environment: dict[str, str], may_fail: bool = False
) -> ProcessSpec:
    count = len(devices)
    environment = {**environment, cluster_env.LOCAL_RANK: str(index), cluster_env.GPU_INDEX: str(devices[index])}
    if hasattr(os, "sched_getaffinity"):
        return ProcessSpec(name, environment, cores_for(sorted(os.sched_getaffinity(0)), index, count), may_fail)
    threads = os.environ.get("TF_NUM_INTRAOP_THREADS", str(max(1, (os.cpu_count() or 1) // count)))
    return ProcessSpec(name, {**environment, "TF_NUM_INTRAOP_THREADS": threads}, (), may_fail)


def free_addresses(**counts: int) -> dict[str, list[str]]:
    with contextlib.ExitStack() as held:

        def address() -> str:
            return f"{_LOOPBACK}:{held.enter_context(socket.create_server((_LOOPBACK, 0))).getsockname()[1]}"

        return {job: [address() for _ in range(count)] for job, count in counts.items()}


def _tf_config(jobs: dict[str, list[str]], job: str, index: int) -> dict[str, str]:
    return {
        "TF_CONFIG": json.dumps({"cluster": jobs, "task": {"type": job, "index": index}}),
        "no_grpc_proxy": _LOOPBACK,
        cluster_env.LOCAL_RANK: str(index),
    }


@contextlib.contextmanager
def process_specs(
    strategy: str, workers: int, parameter_servers: int = 1, devices: Sequence[int] = ()
) -> Iterator[list[ProcessSpec]]:
    """The layout, with whatever it needs kept running. `devices` are the workers' GPUs, by default the first."""
    ranks = range(workers)
    devices = devices or ranks
    if strategy == "horovod":
        with rendezvous.on_loopback(workers) as environments:
            yield [_worker(f"Rank {rank}", rank, devices, environments[rank]) for rank in ranks]
    elif strategy == "multi_worker_mirrored":
        jobs = free_addresses(worker=workers)
        yield [_worker(f"Rank {rank}", rank, devices, _tf_config(jobs, "worker", rank)) for rank in ranks]
    else:
        jobs = free_addresses(chief=1, worker=workers, ps=parameter_servers)
        yield [
            ProcessSpec("The chief", _tf_config(jobs, "chief", 0)),
            *(_worker(f"Worker {rank}", rank, devices, _tf_config(jobs, "worker", rank), True) for rank in ranks),
            *(
                ProcessSpec(f"Parameter server {each}", _tf_config(jobs, "ps", each))
                for each in range(parameter_servers)
            ),
        ]


class _Process:
    """A started process. `outcome` is its last message, or ("died", Failure) if it went without one."""

    def __init__(self, spec: ProcessSpec, rank: int) -> None:
        self.spec, self.rank, self.is_chief = spec, rank, rank == 0
        self.outcome: tuple[str, Any] | None = None
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self.conn, theirs = connection.Pipe()
        console = logs.console() if logs.console().isatty() else subprocess.PIPE
        with theirs:
            self.process = subprocess.Popen(
                child_command(Job.__module__, spec.name, theirs.fileno(), *spec.cores),
                env={**os.environ, **spec.environment},
                stdin=subprocess.PIPE,
                stdout=None if self.is_chief else self._output,
                stderr=console if self.is_chief else self._output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C reaches the launcher alone, which passes it on once.
            )
        self._pump = threading.Thread(target=_copy_to_console, args=(self.process.stderr or (),), daemon=True)
        self._pump.start()

    def exit_failure(self) -> Failure:
        how = how_it_ended(self.process.wait())
        last_output = files.read_tail(self._output, _TAIL_BYTES).decode(errors="replace")
        tail = "".join(f"\n  {line}" for line in _output_tail(last_output))
        output = " Its output is in the run's train.log." if self.is_chief else tail and f" Its last output:{tail}"
        return Failure(f"{self.spec.name} {how}.{output}", ranks=(self.rank,))

    def end(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self._pump.join(_GRACE_S)
        for opened in (self.conn, self._output, self.process.stdin):
            if opened:
                opened.close()


def _output_tail(output: str) -> list[str]:
    """A crash's cause comes before Python's long dump of every thread, of which only the top is kept."""
    before, crash, dump = output.partition("Fatal Python error")
    stack = dump.partition("Current thread")[2].splitlines()[1:6]
    lines = [*before.splitlines()[-_TAIL_LINES:], *(crash + dump).splitlines()[:1], *stack]
    return [line[:_LONGEST_LINE] for line in lines]


def _copy_to_console(stream: IO[bytes]) -> None:
    for line in stream:
        with contextlib.suppress(OSError, ValueError):
            print(line.decode(errors="replace"), end="", file=logs.console(), flush=True)


class _Supervisor:
    """Waits for the processes, passes on the chief's events, and picks the error to raise."""

    def __init__(self, processes: list[_Process], listeners: Sequence[Listener], on_note: Listener) -> None:
        self._processes, self._listeners, self._on_note = processes, listeners, on_note
        self._failed: list[_Process] = []
        self._listener_error: Exception | None = None

    def result(self, signals: list[int]) -> Any:
        chief, deadline = self._processes[0], float("inf")
        while not self._is_settled() and time.monotonic() < deadline:
            self._poll(0.2)
            if self._failed:
                deadline = min(deadline, time.monotonic() + _GRACE_S)
        if chief.outcome and chief.outcome[0] == "result":
            return chief.outcome[1]
        if self._listener_error:
            raise self._listener_error
        outcomes = [each.outcome for each in sorted(self._failed, key=lambda each: not each.is_chief) if each.outcome]
        deaths = [failure for kind, failure in outcomes if kind == "died"]
        # These would come again after a restart, and a rank that left with one can take its peers with it.
        lasting = [failure for _, failure in outcomes if failure.kind in (UserError, DivergedError)]
        cause: Failure = (lasting or deaths or [outcomes[0][1]])[0]
        if signals and cause.kind is RankFailedError:  # The signal came before the chief could handle it.
            raise SystemExit(128 + signals[0]) if signals[0] == signal.SIGTERM else KeyboardInterrupt
        raise cause.error()

    def _is_settled(self) -> bool:
        """Whether the chief has ended, and why is known. Ranks can report a peer's loss before its death shows here."""
        outcomes = [each.outcome for each in self._processes]
        if outcomes[0] is None:
            return False
        failures = [each.outcome for each in self._failed if each.outcome]
        has_cause = any(kind == "died" or failure.kind is not RankFailedError for kind, failure in failures)
        return outcomes[0][0] == "result" or has_cause or all(outcomes)

    def _poll(self, timeout_s: float) -> None:
        running = [each for each in self._processes if each.outcome is None]
        ready = connection.wait([each.conn for each in running], timeout_s)
        for process in (each for each in running if each.conn in ready):
            try:
                kind, value = process.conn.recv()
            except (EOFError, OSError):
                kind, value = "died", process.exit_failure()
            if kind == "event":
                self._relay(process, value)
                continue
            if kind == "note":
                self._on_note(value)
                continue
            process.outcome = kind, value
            if kind == "result":
                continue
            survivors = sum(each.spec.may_fail and each.outcome is None for each in self._processes)
            is_user_error = value.exit_status == 2
            if process.spec.may_fail and survivors and not is_user_error:
                logs.log.warning("%s Training goes on with the other workers.", value.message.partition(" Its last")[0])
            else:
                self._failed.append(process)

    def _relay(self, chief: _Process, event: Any) -> None:
        """Sends back the items of the lists that the listeners return, or None if one raised."""
        answers: list[Any] | None
        try:
            returned = [listener(event) for listener in self._listeners]
            answers = [item for each in returned if isinstance(each, list) for item in each]
        except Exception as error:
            self._listener_error, answers = self._listener_error or error, None
        with contextlib.suppress(OSError):
            chief.conn.send(answers)


def launch(
    strategy: str,
    workers: int,
    work: Callable[..., T],
    listeners: Sequence[Listener] = (),
    parameter_servers: int = 1,
    devices: Sequence[int] = (),
    on_note: Listener = lambda notes: None,
) -> T:
    """Calls `work`, which must pickle, in each of the strategy's processes, and returns the chief's result.

    `listeners` stay in this process, and get the chief's events. No process is left when this returns or raises,
    or if this process is killed.

    Args:
        devices: Each worker's GPU, where that is not the one of its own number.
        on_note: Gets what the chief gives to `process_main.tell_launcher`.

    Raises:
        ReportedError: The one that `work` raised, or a RankFailedError that names the process at fault.
    """
    pickled, layout = pickle.dumps(work), process_specs(strategy, workers, parameter_servers, devices)
    with layout as specs, contextlib.ExitStack() as stack:
        processes: list[_Process] = []
        for rank, spec in enumerate(specs):
            processes.append(process := _Process(spec, rank))
            stack.callback(process.end)
        for process in processes:
            job = Job(
                pickled,
                process.spec.name,
                process.rank,
                list(sys.path),
                console_level=logs.console_handler.level if process.is_chief else logging.INFO,
                diverts_noise=process.is_chief and "--verbose" not in sys.argv,
                relays=process.is_chief and bool(listeners),
            )
            with contextlib.suppress(OSError):  # Its death is reported next.
                process.conn.send(job)
        # The chief decides for all ranks when to stop.
        with deferred_signals(processes[0].process.send_signal) as signals:
            return cast(T, _Supervisor(processes, listeners, on_note).result(signals))


@dataclasses.dataclass(frozen=True)
class RestartPolicy:
    """What the config allows.

    Attributes:
        min_workers: None never uses fewer ranks.
        batch_size: The examples that the ranks share in one forward pass.
        gpus: How many a process finds.
    """

    max_restarts: int = 0
    min_workers: int | None = None
    batch_size: int = 1
    gpus: int = 0

    def ranks_within(self, most: int) -> int | None:
        """The most ranks, up to `most`, that are allowed and that divide the batch."""
        allowed = range(most, self.min_workers - 1, -1) if self.min_workers else ()
        return next((count for count in allowed if self.batch_size % count == 0), None)


@dataclasses.dataclass
class Notes:
    """What the chief has told the launcher, with `process_main.tell_launcher`."""

    policy: RestartPolicy | None = None
    model_dir: str | None = None
    has_saved: bool = False


@dataclasses.dataclass(frozen=True)
class Restart:
    """The `restart` argument of a restarted job's function. `model_dir` is None if the chief had not chosen one."""

    message: str
    model_dir: str | None
    started: float


class Ranks:
    """The devices of a job's ranks, by their index on this machine."""

    def __init__(self, count: int) -> None:
        self._trusted, self._count = list(range(count)), count
        self._lost_before: set[int] | None = None

    @property
    def devices(self) -> list[int]:
        return self._trusted[: self._count]

    def lose(self, ranks: Sequence[int], policy: RestartPolicy, has_saved: bool) -> None:
        """Gives up a device only if restarting with it has not helped: it is lost again, or nothing was saved since."""
        lost = {device for rank, device in enumerate(self.devices) if rank in ranks}
        before, self._lost_before = self._lost_before, lost
        if before is not None and (lost & before or not has_saved):
            dropped = lost & before or lost or {self.devices[-1]}
            if self._keep([device for device in self._trusted if device not in dropped], policy):
                self._lost_before = None

    def fit_gpus(self, policy: RestartPolicy) -> bool:
        """Whether GPUs have gone from the machine, and the job can go on with those that are left."""
        return 0 < policy.gpus <= self.devices[-1] and self._keep(list(range(policy.gpus)), policy)

    def _keep(self, devices: list[int], policy: RestartPolicy) -> bool:
        if count := policy.ranks_within(min(len(devices), self._count)):
            self._trusted, self._count = devices, count
        return bool(count)


def launch_with_restarts(
    strategy: str,
    workers: int,
    work: Callable[..., T],
    read_policy: Callable[[], RestartPolicy],
    listeners: Sequence[Callable[[Any], object]] = (),
    parameter_servers: int = 1,
) -> T:
    """As `launch`, but a job that raises RankFailedError starts again. No other error is retried.

    Args:
        read_policy: Called only if a rank is lost before the chief has read the config.
    """
    ranks, notes, restarts = Ranks(workers), Notes(), 0
    while True:
        try:
            devices, on_note = ranks.devices, vars(notes).update
            return launch(strategy, len(devices), work, listeners, parameter_servers, devices, on_note)
        except UserError:
            if not (restarts and notes.policy and ranks.fit_gpus(notes.policy)):
                raise
            cause = f"Only {notes.policy.gpus} GPUs are left."
        except RankFailedError as error:
            notes.policy = notes.policy or read_policy()
            if restarts >= notes.policy.max_restarts:
                if restarts:
                    log.warning("Giving up: runtime.max_restarts is %d.", restarts)
                raise
            restarts, cause = restarts + 1, str(error)
            ranks.lose(error.ranks, notes.policy, notes.has_saved)
        count = len(ranks.devices)
        message = (
            f"{cause}\nRestart {restarts} of {notes.policy.max_restarts}: going on from the last checkpoint"
            f" with {count} worker{'s' * (count > 1)}."
        )
        log.warning("%s", message)
        notes.has_saved = False
        work = functools.partial(work, restart=Restart(message, notes.model_dir, time.monotonic()))
