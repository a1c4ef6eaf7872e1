"""A control connection from each rank to the chief: it carries small values, heartbeats and errors.

Gradients never pass here. The engines' collectives cannot say which rank is missing, or why, and
wait for a stuck one for ever.
"""

import contextlib
import dataclasses
import ipaddress
import queue
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing import AuthenticationError, connection
from typing import Any

from official_ext.common.errors import DivergedError, ReportedError, StoppedBySignalError, UserError
from official_ext.distribute import failures
from official_ext.distribute.failures import Failure

KEY_BYTES = 32

_HEARTBEAT_S = 0.5
_UNREACHABLE_MS = 15_000
_JOIN_S = 60
_GRACE_S = 10
_CLOSING_S = 2
_SILENT_S = 8


@dataclasses.dataclass(frozen=True)
class Endpoint:
    """Where the chief listens. A connection needs `key`, so it travels by the engine's collectives."""

    host: str
    port: int
    key: bytes


def is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


class _Link:
    """The connection to one other rank. Sending never blocks, and heartbeats carry this rank's position."""

    def __init__(self, hub: "Hub", rank: int, conn: connection.Connection) -> None:
        self._hub, self.rank, self._conn = hub, rank, conn
        self._outbox: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
        self.values: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.last_seen, self.position = time.monotonic(), (0, 0)
        with socket.fromfd(conn.fileno(), socket.AF_INET, socket.SOCK_STREAM) as own:
            own.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if hasattr(socket, "TCP_USER_TIMEOUT"):  # A machine that loses power closes nothing.
                own.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNREACHABLE_MS)
        self.threads = [threading.Thread(target=work, daemon=True) for work in (self._read, self._write)]

    def send(self, kind: str, value: Any = None) -> None:
        self._outbox.put((kind, value))

    def _write(self) -> None:
        kind = ""
        with contextlib.suppress(OSError):
            while kind != "close":
                try:
                    kind, value = self._outbox.get(timeout=_HEARTBEAT_S)
                except queue.Empty:
                    kind, value = "heartbeat", None
                self._conn.send((kind, value, self._hub.position))

    def _read(self) -> None:
        kind = ""
        try:
            while kind != "close":
                kind, value, self.position = self._conn.recv()
                self.last_seen = time.monotonic()
                if kind == "value":
                    self.values.put(value)
                elif kind == "failure":
                    self._hub.fail(value)
        except (EOFError, OSError):
            message = f"Rank {self.rank} died, or cannot be reached. Its own output, with --verbose, may say why."
            self._hub.fail(Failure(message, ranks=(self.rank,)))
        self.send("close")


class Hub:
    """One rank's end. Use it inside `watching()`.

    Attributes:
        batches: Counts the batches that this rank has taken. Until it is set no lack of progress is a fault,
            because checking the data may take any time.
    """

    def __init__(self, rank: int, conns: dict[int, connection.Connection], stall_timeout_s: float) -> None:
        self.rank, self._timeout_s = rank, stall_timeout_s
        self.batches: Callable[[], int] | None = None
        self.position = (0, 0)  # Gathers entered, and batches taken.
        self._gathers = 0
        self._failure: Failure | None = None
        self._failed, self._done = threading.Event(), threading.Event()
        self._links = [_Link(self, other, conns[other]) for other in sorted(conns)]

    @classmethod
    def join(
        cls, rank: int, size: int, host: str, share: Callable[[Endpoint | None], Endpoint], stall_timeout_s: float
    ) -> "Hub":
        """Connects the ranks. `host` is the chief's; `share` returns the chief's argument on every rank."""
        if rank:
            endpoint = share(None)
            try:
                conn = connection.Client((endpoint.host, endpoint.port), authkey=endpoint.key)
            except (OSError, AuthenticationError) as error:
                raise ReportedError(
                    f"Rank {rank} cannot reach the chief at {endpoint.host}:{endpoint.port} ({error})."
                    " The ranks must be able to open any TCP port of the chief's machine."
                ) from None
            conn.send(rank)
            return cls(rank, {0: conn}, stall_timeout_s)
        key, conns = secrets.token_bytes(KEY_BYTES), dict[int, connection.Connection]()
        with connection.Listener(("127.0.0.1" if is_loopback(host) else "", 0), backlog=size, authkey=key) as listener:

            def accept_all() -> None:
                while len(conns) < size - 1 and not closed.is_set():
                    with contextlib.suppress(AuthenticationError, EOFError, OSError, AssertionError):
                        conn = listener.accept()
                        conns[conn.recv()] = conn

            closed, accept_thread = threading.Event(), threading.Thread(target=accept_all, daemon=True)
            accept_thread.start()
            try:
                share(Endpoint("127.0.0.1" if is_loopback(host) else host, int(listener.address[1]), key))
                accept_thread.join(_JOIN_S)
            finally:
                closed.set()
        if missing := sorted(set(range(1, size)) - set(conns)):
            raise failures.RankFailedError(f"{_rank_list(missing)} did not reach the chief at {host} in {_JOIN_S} s.")
        return cls(0, conns, stall_timeout_s)

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, on every rank. Raises the job's failure, if there is one."""
        self._gathers += 1
        if self.rank:
            self._links[0].send("value", value)
            return list(self._receive(self._links[0]))
        values = [value, *map(self._receive, self._links)]
        for link in self._links:
            link.send("value", values)
        return values

    def _receive(self, link: _Link) -> Any:
        while True:
            with contextlib.suppress(queue.Empty):
                return link.values.get(timeout=0.1)
            if self._failure and link.values.empty():
                raise self._failure.error()

    def fail(self, failure: Failure) -> None:
        """Tells every rank. The first failure is the cause, and later ones its effects."""
        if self._failure is None:
            self._failure = failure
            if self._links and failure.kind is failures.RankFailedError:
                failures.limit_exit()
            for link in self._links:
                link.send("failure", failure)
            self._failed.set()

    @contextlib.contextmanager
    def watching(self, names_ranks: bool = False) -> Iterator[None]:
        """Every rank leaves this block in the same way. One that cannot, within a grace period, has its process ended.

        Args:
            names_ranks: Whether a UserError says where it arose, as it must where the machines may differ.
        """
        for thread in (each for link in self._links for each in link.threads):
            thread.start()
        threading.Thread(target=self._watch, daemon=True).start()
        try:
            yield
            self.gather(None)
        except (StoppedBySignalError, DivergedError):
            # All ranks decided this together, and the chief may still be writing.
            if self._failure is None:
                self.gather(None)
            raise
        except BaseException as error:
            if self._links and type(error).__module__.startswith(("tensorflow", "horovod")):
                self._find_cause()
            if self._failure:
                raise self._failure.error() from None
            failure = Failure.of(error, f"Rank {self.rank}", self.rank)
            if names_ranks and self.rank and isinstance(error, UserError):
                failure = dataclasses.replace(failure, message=f"On rank {self.rank}: {error}")
            self.fail(failure)
            raise
        finally:
            self._close()

    def _find_cause(self) -> None:
        """A collective breaks when a peer goes, so the engine's error may be only an effect. The chief looks first."""
        self._failed.wait(_CLOSING_S * (2 if self.rank else 1))
        if silent := [link.rank for link in self._links if time.monotonic() - link.last_seen > _SILENT_S]:
            message = f"{_rank_list(silent)} stopped answering. The run resumes from its last checkpoint."
            self.fail(Failure(message, ranks=tuple(silent)))

    def _close(self) -> None:
        self._done.set()
        deadline = time.monotonic() + _CLOSING_S
        for link in self._links:
            link.send("close")
        for thread in (each for link in self._links for each in link.threads):
            thread.join(max(0, deadline - time.monotonic()))

    def _watch(self) -> None:
        before, since = None, time.monotonic()
        while self._failure is None:
            if self._done.wait(_HEARTBEAT_S):
                return
            self.position = (self._gathers, self.batches() if self.batches else 0)
            positions = {self.rank: self.position, **{link.rank: link.position for link in self._links}}
            now = time.monotonic()
            if positions != before or self.batches is None:
                before, since = positions, now
            quiet = {link.rank: now - link.last_seen for link in self._links}
            # Only the chief knows every position, so only it can tell who is behind.
            if max([*quiet.values(), 0 if self.rank else now - since]) > self._timeout_s:
                silent = [rank for rank, seconds in quiet.items() if seconds > self._timeout_s / 2]
                behind = [rank for rank, position in positions.items() if position == min(positions.values())]
                self.fail(self._stall(silent or (behind if len(behind) < len(positions) else [])))
        if not self._done.wait(_GRACE_S):
            failures.end_process(self._failure)

    def _stall(self, ranks: list[int]) -> Failure:
        return Failure(
            f"{_rank_list(ranks) if ranks else 'The job'} got stuck: no progress for {self._timeout_s:g} s."
            " If the work is only slow, raise runtime.stall_timeout_s. The run resumes from its last checkpoint.",
            ranks=tuple(ranks),
        )


def _rank_list(ranks: list[int]) -> str:
    return f"Rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"
