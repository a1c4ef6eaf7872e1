"""The socket, and uvicorn on it. No client can keep a connection, or all of them, by being slow."""

import asyncio
import contextlib
import functools
import ipaddress
import socket
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from official_ext.common import environment
from official_ext.common.errors import UserError
from official_ext.inference.server.app import TOKEN_VARIABLE

# With those that are being accepted, this stays under the usual limit of 1,024 open files.
MAX_CONNECTIONS, _BACKLOG = 512, 128
_CHECKS_IN_A_TIMEOUT = 8


class _Connection(H11Protocol):
    """uvicorn's own waits forever for a request's headers, and for a client to take its answer."""

    def __init__(self, timeout: float, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._timeout, self.waiting_since = timeout, self.loop.time()

    @property
    def _has_request(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete and not self.flow.write_paused

    @property
    def waits_for_client(self) -> bool:
        return not self._has_request or (self.cycle.more_body and not self.cycle.disconnected)

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._check()
        if len(self.connections) > MAX_CONNECTIONS:
            waiting = (each for each in self.connections if isinstance(each, _Connection) and each.waits_for_client)
            oldest = min(waiting, key=lambda each: each.waiting_since)
            self.connections.discard(oldest)
            oldest.transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def on_response_complete(self) -> None:
        self.waiting_since = self.loop.time()
        super().on_response_complete()

    def _check(self) -> None:
        """A request's body has a deadline of its own, which can answer 408."""
        self._timer = self.loop.call_later(self._timeout / _CHECKS_IN_A_TIMEOUT, self._check)
        if not self.waits_for_client:
            self.waiting_since = self.loop.time()
        elif not self._has_request and self.loop.time() - self.waiting_since > self._timeout:
            self.transport.abort()


def listen(host: str, port: int, has_token: bool) -> socket.socket:
    """Connections wait in it until the model is loaded."""
    try:
        # Of a name's addresses, IPv4's is the one that every client tries.
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM), key=lambda each: each[0])
    except (OSError, UnicodeError) as error:
        raise UserError(f"--host: {host!r} is no address ({error}). Give one such as 127.0.0.1 or 0.0.0.0.") from None
    if not (has_token or ipaddress.ip_address(address[0]).is_loopback):
        raise UserError(
            f"--host: other machines can reach {host}, so it needs a token. Set {TOKEN_VARIABLE}, or give"
            " --token_file. `openssl rand -hex 24` makes one."
        )
    try:
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except OSError as error:
        raise UserError(f"Cannot listen on {host} ({error.strerror}). Give another --port or --host.") from None
    # Or else an answer's body waits 40 ms for its headers to be acknowledged. Each connection inherits this.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextlib.contextmanager
def running(app: ASGIApp, listener: socket.socket, timeout: float, until_signal: bool = False) -> Iterator[None]:
    """Serves on another thread, so also beside a notebook's event loop. At the end it finishes the requests in hand.

    It ends with the block or, with `until_signal`, on SIGTERM or Ctrl-C after that. A second Ctrl-C does not wait.
    """
    protocol: Any = functools.partial(_Connection, timeout)
    settings: dict[str, Any] = {"ws": "none", "lifespan": "off", "proxy_headers": False, "server_header": False}
    config = uvicorn.Config(app, http=protocol, backlog=_BACKLOG, log_config=None, access_log=False, **settings)
    server = uvicorn.Server(config)

    def stop(_: object = None) -> None:
        server.should_exit = True

    signals = environment.deferred_signals(stop) if until_signal else contextlib.nullcontext()
    with signals, ThreadPoolExecutor(1, "serve-http") as thread:
        served = thread.submit(server.run, [listener])
        try:
            yield
            if not until_signal:
                stop()
            served.result()
        finally:
            server.should_exit = server.force_exit = True
            for connection in list(server.server_state.connections):
                with contextlib.suppress(RuntimeError):  # The loop has just ended.
                    connection.loop.call_soon_threadsafe(connection.transport.abort)
