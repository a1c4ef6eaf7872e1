"""The routes, who may call them, and how much may wait."""

import asyncio
import contextlib
import dataclasses
import hashlib
import hmac
import ipaddress
import json
import math
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pydantic
import python_multipart
from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import JSONResponse
from fastapi_offline import FastAPIOffline
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from official_ext.common import __version__, files, logs
from official_ext.data.source import BadFileError, TooLargeError
from official_ext.inference.server.uploads import UploadPredictor

TOKEN_VARIABLE = "OFFICIAL_EXT_TOKEN"
_STATIC = "/static"
# These say nothing of the model. Probes and a browser's address bar cannot send a token.
_OPEN_PATHS = re.compile(rf"/health|/docs|/openapi\.json|{_STATIC}/[\w.-]+")
# A run's metadata also has paths and facts of its data, which are not a client's business.
_SHOWN = ("experiment", "export_format", "classes", "class_ids", "channels", "network_input_size", "tile_size")
_HEADERS = [
    (b"content-security-policy", b"default-src 'self' 'unsafe-inline' data: blob:; frame-ancestors 'none'"),
    (b"x-content-type-options", b"nosniff"),
]
_LINGER_S = 2
_LEAST_WORKERS = 4
_REFUSALS = {
    400: "The form is malformed, or the request has a query.",
    401: "The token is missing or wrong.",
    403: "The server has no token, and the request names another host or comes from another site's page.",
    408: "The body came too slowly.",
    413: "The body has too many bytes, or the image too many pixels.",
    422: "The upload is no image that this model can take.",
    503: "The queue is full. Try again after Retry-After seconds.",
}
_BINARY = {"type": "string", "format": "binary"}
_UPLOAD = {
    "required": True,
    "content": {
        "multipart/form-data": {"schema": {"type": "object", "required": ["file"], "properties": {"file": _BINARY}}},
        "application/octet-stream": {"schema": _BINARY},
    },
}


@dataclasses.dataclass(frozen=True)
class Limits:
    """As the arguments of `serve`."""

    max_bytes: int
    max_queue: int
    timeout: float


class Answer(pydantic.BaseModel):
    predictions: list[dict[str, Any]] = pydantic.Field(
        description="The rows of `predict`'s table, without `file_name`. For a mask, a row for each class in it.",
        examples=[[{"category": "cat", "bbox": [12.5, 40.0, 200.0, 180.25], "score": 0.93}]],
    )
    files: dict[str, str] = pydantic.Field({}, description="The files that `predict` writes, as a mask, in base64.")


class Refusal(pydantic.BaseModel):
    detail: str = pydantic.Field(description="The cause, and the fix.")


def _busy() -> HTTPException:
    return HTTPException(503, "The queue is full. Try again.", {"Retry-After": "1"})


def _is_loopback_name(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


class _Access:
    """Refuses a request by its headers, before any route reads its body."""

    def __init__(self, app: ASGIApp, token: str | None, host: str) -> None:
        self._app, self._host = app, host.lower()
        self._digest = token and hashlib.sha256(token.encode()).digest()

    def _refusal(self, path: str, headers: Headers) -> Response | None:
        if self._digest:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            # Digests have one length, so the time tells nothing of the token's either.
            is_right = hmac.compare_digest(hashlib.sha256(given.strip().encode()).digest(), self._digest)
            if (is_right and scheme.lower() == "bearer") or _OPEN_PATHS.fullmatch(path):
                return None
            detail = "The token is missing or wrong. Send the header `Authorization: Bearer TOKEN`."
            return JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": "Bearer"})
        # Any web page can post to loopback, and read the answer once its own name resolves there (DNS rebinding).
        authority = headers.get("host", "localhost").lower()
        host = re.sub(r":\d*$", "", authority).strip("[]")
        if host != self._host and not _is_loopback_name(host):
            cause = "The Host header does not name this machine's loopback."
        elif headers.get("origin", own := f"http://{authority}").lower() != own:
            cause = "The request comes from another site's page."
        else:
            return None
        return JSONResponse({"detail": f"{cause} To allow that, start the server with {TOKEN_VARIABLE} set."}, 403)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._refusal(scope["path"], Headers(scope=scope)) or self._app)(scope, receive, send)


class _Lingering:
    """After an early answer, discards the rest of the body and closes.

    Most clients read only once they have sent all. If the connection closed at once, they would see a reset.
    """

    def __init__(self, app: ASGIApp, timeout: float) -> None:
        self._app, self._timeout = app, timeout

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, loop = Headers(scope=scope), asyncio.get_running_loop()
        has_more = "transfer-encoding" in headers or headers.get("content-length", "0") != "0"
        deadline = loop.time() + self._timeout

        async def noting_the_end() -> Message:
            nonlocal has_more
            message = await receive()
            has_more = message.get("more_body", False)
            return message

        async def lingering(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_HEADERS, *[(b"connection", b"close")] * has_more]
            elif has_more and not message.get("more_body"):
                await send({**message, "more_body": True})
                with contextlib.suppress(TimeoutError):
                    while has_more:
                        async with asyncio.timeout_at(min(deadline, loop.time() + _LINGER_S)):
                            await noting_the_end()
                message = {"type": "http.response.body"}
            await send(message)

        await self._app(scope, noting_the_end, lingering)


class _Queue:
    """The requests in hand. One takes a place only once its body is whole, so a slow client holds none.

    It is used on the event loop alone.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits, self._taken = limits, 0
        # The bytes so far of each body that is arriving, by its deadline, the oldest first.
        self._arriving: dict[asyncio.Timeout, int] = {}

    def _require_room(self) -> None:
        if self._taken >= self._limits.max_queue:
            raise _busy()

    def _require_bytes(self, count: int) -> None:
        if count > self._limits.max_bytes:
            raise HTTPException(413, f"The body is over the limit of {self._limits.max_bytes:,} bytes. Shrink it.")

    def _note(self, deadline: asyncio.Timeout, count: int) -> None:
        """Bodies that are arriving may fill as much memory as a full queue. Past that, the oldest give way."""
        if deadline in self._arriving:
            self._arriving[deadline] += count
            self._require_bytes(self._arriving[deadline])
        while sum(self._arriving.values()) > self._limits.max_queue * self._limits.max_bytes:
            oldest = next(each for each, held in self._arriving.items() if held)
            del self._arriving[oldest]
            if not oldest.expired():
                oldest.reschedule(0)

    async def body_of(self, request: Request) -> bytes:
        self._require_bytes(int(request.headers.get("content-length", 0)))
        self._require_room()
        chunks, deadline = bytearray(), asyncio.timeout(self._limits.timeout)
        self._arriving[deadline] = 0
        try:
            async with deadline:
                async for chunk in request.stream():
                    self._note(deadline, len(chunk))
                    chunks += chunk
        except TimeoutError:
            if deadline not in self._arriving:
                raise _busy() from None
            raise HTTPException(408, f"The body did not arrive within {self._limits.timeout:g} seconds.") from None
        except ClientDisconnect:
            raise HTTPException(400, "The body was cut short.") from None
        finally:
            self._arriving.pop(deadline, None)
        self._require_bytes(len(chunks))
        return bytes(chunks)

    @contextlib.contextmanager
    def place(self) -> Iterator[None]:
        self._require_room()
        self._taken += 1
        try:
            yield
        finally:
            self._taken -= 1


def _form_file(content_type: str, body: bytes) -> bytes:
    found: list[bytes] = []
    advice = "Send one image, in the field `file`, and nothing else."

    def add(name: bytes | None, content: bytes) -> None:
        if found or name != b"file":
            raise HTTPException(400, f"The form has {'a second' if found else 'another'} field. {advice}")
        found.append(content)

    def add_file(file: Any) -> None:
        add(file.field_name, file.file_object.getvalue())

    try:
        parser = python_multipart.create_form_parser(
            {"Content-Type": content_type.encode("latin-1")},
            lambda field: add(field.field_name, field.value or b""),
            add_file,
            {"MAX_MEMORY_FILE_SIZE": math.inf},
        )
        parser.write(body)
        parser.finalize()
    except ValueError as error:
        raise HTTPException(400, f"The form is malformed ({str(error)[:200]}). {advice}") from None
    if not found:
        raise HTTPException(400, f"The form has no whole field. {advice}")
    return found[0]


def _respond(model: UploadPredictor, content_type: str, body: bytes) -> Response:
    """All that takes time, for a worker thread. The content decides an image's format, whatever type it is sent as."""
    data = _form_file(content_type, body) if content_type.lower().startswith("multipart/form-data") else body
    try:
        return Response(json.dumps(model.answer(data), separators=(",", ":")), media_type="application/json")
    except TooLargeError as error:
        status, detail = 413, str(error)
    except BadFileError as error:
        status, detail = 422, str(error)
        if re.match(rb"[\s -~]+\Z", data[:256]):
            detail += " Send the file's own bytes: a URL, a path or base64 is not read."
    except Exception as error:
        logs.log.error("%s", logs.error_text(error))
        status, detail = 500, "The model failed on this image. The server's log has the cause."
    return Response(json.dumps({"detail": detail}), status, media_type="application/json")


def _routes(model: UploadPredictor, limits: Limits, workers: ThreadPoolExecutor, has_token: bool) -> FastAPI:
    app: FastAPI = FastAPIOffline(
        title="official-ext",
        version=__version__,
        static_url=_STATIC,
        redoc_url=None,  # It fetches a logo from its maker.
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    queue, predictor = _Queue(limits), model.model
    security: dict[str, Any] = {"security": [{"token": []}]} if has_token else {}
    facts = files.plain(
        {
            **{key: predictor.metadata.get(key) for key in (*_SHOWN, "output_kinds")},
            "min_score": predictor.min_score,
            "takes_rasters": predictor.takes_rasters,
            "limits": {**dataclasses.asdict(limits), "max_pixels": model.max_pixels},
        }
    )

    @app.post(
        "/predict",
        operation_id="predict",
        response_model=Answer,
        responses={status: {"description": text, "model": Refusal} for status, text in _REFUSALS.items()},
        openapi_extra={"requestBody": _UPLOAD, **security},
    )
    async def predict(request: Request) -> Response:
        """Predicts one image, sent as the body or as the form field `file`."""
        if request.scope["query_string"]:
            raise HTTPException(400, "/predict takes no query. The threshold is the server's --min_score.")
        body, content_type = await queue.body_of(request), request.headers.get("content-type", "")
        with queue.place():
            return await asyncio.get_running_loop().run_in_executor(workers, _respond, model, content_type, body)

    @app.get("/metadata", operation_id="metadata", openapi_extra=security)
    async def metadata() -> dict[str, Any]:
        """The model's classes and threshold, and the server's limits."""
        return dict(facts)

    @app.get("/health", operation_id="health")
    async def health() -> dict[str, str]:
        """Answers once the model is loaded, also while the queue is full."""
        return {"status": "ok"}

    if has_token:
        app.openapi()["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    return app


@contextlib.contextmanager
def application(model: UploadPredictor, limits: Limits, token: str | None, host: str) -> Iterator[ASGIApp]:
    """Its threads end with the block. With no token, it answers only to `host` and to loopback's names."""
    with contextlib.closing(model), ThreadPoolExecutor(max(model.batch_size, _LEAST_WORKERS), "serve") as workers:
        yield _Lingering(_Access(_routes(model, limits, workers, bool(token)), token, host), limits.timeout)
