"""The MLflow server that a config names, and a background sender that never makes a training wait for it."""

import dataclasses
import logging
import os
import re
import threading
import time
from collections.abc import Callable
from typing import Any

from official_ext.common.errors import UserError, import_extra
from official_ext.common.logs import log
from official_ext.config import ExperimentConfig
from official_ext.config.saving import without_credentials

URI_VARIABLE = "MLFLOW_TRACKING_URI"

_THREAD = "official-ext-mlflow"
_PAUSE_AFTER_FAILURE_S = 15
_LONGEST_CAUSE, _LONGEST_REFUSAL = 200, 1000
# MLflow's codes for a request that it understood, and will refuse again.
_REFUSALS = {
    "BAD_REQUEST",
    "CUSTOMER_UNAUTHORIZED",
    "ENDPOINT_NOT_FOUND",
    "INVALID_PARAMETER_VALUE",
    "INVALID_STATE",
    "PERMISSION_DENIED",
    "UNAUTHENTICATED",
}


def tracking_uri(config: ExperimentConfig) -> str:
    """Empty where MLflow is off. The environment may supply the credentials that params.yaml leaves out."""
    configured, ambient = config.tracking.mlflow, os.environ.get(URI_VARIABLE, "")
    return ambient if configured in ("", without_credentials(ambient)) else configured


def _is_refusal(error: BaseException) -> bool:
    """Whether trying again cannot help until the user changes something."""
    return isinstance(error, UserError) or getattr(error, "error_code", None) in _REFUSALS


def _is_not_ours(record: logging.LogRecord) -> bool:
    return record.threadName != _THREAD


@dataclasses.dataclass(frozen=True)
class Server:
    """Printing it shows no credentials."""

    uri: str = dataclasses.field(repr=False)
    experiment: str
    wait_s: float

    @classmethod
    def of(cls, config: ExperimentConfig) -> "Server | None":
        """None where MLflow is off. Raises UserError if the config asks for it and it is not installed."""
        if not (uri := tracking_uri(config)):
            return None
        # The sender tries again by itself. MLflow's retries would hide a dead server for minutes.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        # MLflow's own messages spell out the URI, password included.
        os.environ["MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT"] = "true"
        try:
            import_extra("mlflow", "mlflow")
        except UserError as error:
            if config.tracking.mlflow:
                raise UserError(f"tracking.mlflow: {error}") from None
            log.warning("%s is set, but nothing is sent there. %s", URI_VARIABLE, error)
            return None
        for handler in logging.getLogger("mlflow").handlers:
            handler.addFilter(_is_not_ours)
        name = config.tracking.mlflow_experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or config.experiment
        return cls(uri, name, config.tracking.mlflow_wait)

    def __str__(self) -> str:
        return without_credentials(self.uri)

    def describe(self, error: BaseException) -> str:
        """A refusal's whole message, or the root cause in a few words, with nothing that the URI keeps secret."""
        while not _is_refusal(error) and (cause := error.__cause__ or error.__context__):
            error = cause
        text = " ".join(str(error).split())
        login, _, address = self.uri.partition("://")[2].rpartition("@")
        password = login.partition(":")[2]
        # A parser cuts a password at a character that should have been escaped, and may quote the first part.
        for secret in filter(None, [address.partition("?")[2], login, password, re.split("[/?#]", password)[0]]):
            text = text.replace(secret, "***")
        longest = _LONGEST_REFUSAL if _is_refusal(error) else _LONGEST_CAUSE
        return re.sub(r"(?<=://)\S*@", "", text)[:longest] or type(error).__name__


class Sender:
    """Calls `send(client)` in a thread of its own, some time after each `wake`.

    `send` must send whatever is still unsent, so that a server that comes back misses nothing.
    """

    def __init__(self, server: Server, send: Callable[[Any], None]) -> None:
        self._server, self._send = server, send
        self._wanted, self._closing = threading.Event(), threading.Event()
        self._client: Any = None
        self._has_warned = self._was_refused = False
        self._thread = threading.Thread(target=self._work, name=_THREAD, daemon=True)
        self._thread.start()

    def wake(self) -> None:
        self._wanted.set()

    def close(self, upload_bytes: int = 0) -> None:
        """Sends once more. Gives up after the server's `wait_s`, and a second for each megabyte to upload."""
        self._closing.set()
        self._wanted.set()
        started = time.monotonic()
        self._thread.join(self._server.wait_s + upload_bytes / 1e6)
        if self._thread.is_alive():
            self._warn(f"not done after {time.monotonic() - started:.0f} s; see tracking.mlflow_wait")

    def _warn(self, cause: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "MLflow at %s cannot be kept up to date (%s). The work goes on, and its directory has everything;"
                " running the same command again sends what is missing.",
                self._server,
                cause,
            )

    def _warn_of_refusal(self, message: str) -> None:
        if not self._was_refused:
            self._has_warned = self._was_refused = True
            log.warning(
                "MLflow at %s refuses this run, so nothing more is sent until the cause is fixed. The work goes on,"
                " and its directory has everything. %s",
                self._server,
                message,
            )

    def _attempt(self) -> Exception | None:
        try:
            self._client = self._client or import_extra("mlflow", "mlflow").MlflowClient(self._server.uri)
            self._send(self._client)
        except Exception as error:
            return error
        return None

    def _work(self) -> None:
        is_last = False
        while not is_last:
            self._wanted.wait()
            self._wanted.clear()
            is_last = self._closing.is_set()
            # A connection that the server has dropped as idle fails once.
            if error := self._attempt() and self._attempt():
                (self._warn_of_refusal if _is_refusal(error) else self._warn)(self._server.describe(error))
                self._closing.wait(_PAUSE_AFTER_FAILURE_S)
