"""Experiment logging to MLflow, in the background, so that a training never waits for the server.

The directory of a run or sweep stays the record. Its `mlflow.json` says where it is sent, and how much has been.
"""

import collections
import contextlib
import dataclasses
import hashlib
import json
import logging
import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from official_ext.common import files, safe_yaml
from official_ext.common.errors import UserError, import_extra
from official_ext.common.logs import log
from official_ext.config import ExperimentConfig, keys
from official_ext.config.saving import without_credentials
from official_ext.evaluation.confusion import MOST_IN_A_MATRIX
from official_ext.reporting import sweep_summary
from official_ext.training import callbacks, stored_settings
from official_ext.training.run_directory import REPORT, ROW_KEYS, RunDirectory

URI_VARIABLE = "MLFLOW_TRACKING_URI"
LINK = "mlflow.json"

_LONGEST_KEY, _LONGEST_VALUE = 230, 6000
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


def metric_key(name: str) -> str:
    """A name that MLflow accepts. One that had to change gains a suffix, so that no two become the same."""
    parts = [re.sub(r"[^\w.\- ]", "_", part) for part in name.split("/")]
    key = "/".join(part if part.strip(".") else "_" for part in parts)[:_LONGEST_KEY].rstrip("/")
    return key if key == name else f"{key}-{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:6]}"


def _as_text(value: Any) -> str:
    return (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))[:_LONGEST_VALUE]


def _scores(row: Mapping[str, Any]) -> dict[str, float]:
    """A row's numbers, less any family such as `accuracy/<class>` that has too many members to browse."""
    scores = {name: value for name, value in row.items() if name not in ROW_KEYS and isinstance(value, int | float)}
    sizes = collections.Counter(name.partition("/")[0] for name in row if "/" in name)
    return {
        name: value
        for name, value in scores.items()
        if "/" not in name or sizes[name.partition("/")[0]] <= MOST_IN_A_MATRIX
    }


class Mirror:
    """Finds or makes the MLflow run of a run's or a sweep's directory. Every method may raise, or be slow."""

    def __init__(self, client: Any, server: Server, folder: Path, name: str = "") -> None:
        self._client, self._server, self._folder = client, server, folder.resolve()
        self._entities = import_extra("mlflow.entities", "mlflow")
        # A trial and its sweep may both be first to need the sweep's run.
        self._lock = filelock.FileLock(self._folder / ".mlflow.lock")
        with self._lock:
            linked = self._linked_run()
            run = linked or self._new_run(name or self._folder.name)
        self.is_new = linked is None
        self.run_id, self._experiment_id, self._params = run.info.run_id, run.info.experiment_id, run.data.params

    def _link(self) -> dict[str, Any]:
        if not (path := self._folder / LINK).exists():
            return {}
        link = files.read_json(path)
        if not (isinstance(link, dict) and {"run_id", "sent"} <= link.keys()):
            raise UserError(f"{path} was not written by official-ext. Rename it.")
        return link

    def _linked_run(self) -> Any:
        if not (run_id := self._link().get("run_id")):
            return None
        try:
            run = self._client.get_run(run_id)
        except Exception as error:
            if getattr(error, "error_code", None) == "RESOURCE_DOES_NOT_EXIST":
                return None  # Another server, or a new database.
            raise
        return run if run.info.lifecycle_stage == "active" else None

    def _new_run(self, name: str) -> Any:
        tags = {"official_ext.directory": str(self._folder)}
        if sweep_summary.is_trial(self._folder.name) and sweep_summary.is_sweep(self._folder.parent):
            parent = Mirror(self._client, self._server, self._folder.parent)
            experiment_id, tags["mlflow.parentRunId"] = parent._experiment_id, parent.run_id
        elif experiment := self._client.get_experiment_by_name(self._server.experiment):
            if experiment.lifecycle_stage != "active":
                raise UserError(
                    f"The experiment '{experiment.name}' is deleted. Restore it with `mlflow experiments restore"
                    f" --experiment-id={experiment.experiment_id}`, or name another in tracking.mlflow_experiment."
                )
            experiment_id = experiment.experiment_id
        else:
            experiment_id = self._client.create_experiment(self._server.experiment)
        run = self._client.create_run(experiment_id, tags=tags, run_name=name)
        files.write_json(self._folder / LINK, {"server": str(self._server), "run_id": run.info.run_id, "sent": {}})
        return run

    def send_params(self, values: Mapping[str, Any]) -> None:
        """MLflow's parameters cannot change, so one that has becomes the tag `changed.<key>`."""
        texts = {metric_key(key): _as_text(value) for key, value in values.items()}
        new = {key: text for key, text in texts.items() if key not in self._params}
        changed = {key: text for key, text in texts.items() if self._params.get(key, text) != text}
        self._client.log_batch(
            self.run_id,
            params=[self._entities.Param(*pair) for pair in new.items()],
            tags=[self._entities.RunTag(f"changed.{key}", text) for key, text in changed.items()],
        )
        self._params = {**self._params, **new}

    def send_rows(self, rows: Iterable[Mapping[str, Any]]) -> None:
        """Sends rows of metrics.jsonl as `<split>/<name>`, less the steps that MLflow has had already."""
        with self._lock:
            link, now = self._link(), int(time.time() * 1000)
            unsent = [row for row in rows if row["step"] > link["sent"].get(row["split"], -1)]
            if not unsent:
                return
            latest = max(row["elapsed_s"] for row in unsent)
            metrics = [
                self._entities.Metric(
                    metric_key(f"{row['split']}/{name}"),
                    value,
                    now - int(1000 * (latest - row["elapsed_s"])),
                    row["step"],
                )
                for row in unsent
                for name, value in _scores(row).items()
            ]
            self._client.log_batch(self.run_id, metrics=metrics)
            link["sent"].update({row["split"]: row["step"] for row in unsent})
            files.write_json(self._folder / LINK, link)

    def send_score(self, name: str, value: float) -> None:
        self._client.log_metric(self.run_id, metric_key(name), value)

    def send_files(self, *names: str) -> None:
        for name in names:
            if (self._folder / name).is_file():
                self._client.log_artifact(self.run_id, str(self._folder / name))

    def send_folder(self, folder: Path, name: str) -> None:
        self._client.log_artifacts(self.run_id, str(folder), name)

    def mark_running(self) -> None:
        self._client.update_run(self.run_id, "RUNNING")

    def mark_ended(self, outcome: str) -> None:
        is_finished = outcome in ("finished", "stopped_early", "stopped")
        status = "FINISHED" if is_finished else "KILLED" if outcome == "interrupted" else "FAILED"
        self._client.set_tag(self.run_id, "official_ext.outcome", outcome)
        self._client.set_terminated(self.run_id, status)


def _mirror(client: Any, server: Server, run: RunDirectory) -> Mirror:
    return Mirror(client, server, run.path, run.remote.rpartition("/")[2])


def _send_settings(mirror: Mirror, run: RunDirectory) -> None:
    # From the file, which holds no credentials.
    settings = safe_yaml.read_mapping(run.params)
    settings.pop("derived", None)
    mirror.send_params(keys.flatten(settings))
    mirror.send_files(run.params.name, run.metadata.name)


class MlflowTracker:
    """A listener. It gets Ended after the report is written. An evaluator leaves the status to the trainer."""

    def __init__(self, server: Server, is_evaluator: bool = False) -> None:
        self._server, self._is_evaluator = server, is_evaluator
        self._mirror: Mirror | None = None
        self._outcome = ""

    def __call__(self, event: callbacks.Event) -> None:
        match event:
            case callbacks.Started(run=run):
                log.info("Experiment logging to MLflow at %s", self._server)
                self._run, self._sender = run, Sender(self._server, self._send)
                self._sender.wake()
            case callbacks.Summarised() | callbacks.Validated():
                self._sender.wake()
            case callbacks.Ended(outcome=outcome):
                self._outcome = outcome
                self._sender.close()

    def _send(self, client: Any) -> None:
        outcome = self._outcome
        if self._mirror is None:
            mirror = _mirror(client, self._server, self._run)
            if not self._is_evaluator:
                mirror.mark_running()
                _send_settings(mirror, self._run)
            self._mirror = mirror
        self._mirror.send_rows(self._run.read_metrics())
        if outcome:
            if not self._is_evaluator:
                self._mirror.mark_ended(outcome)
            self._mirror.send_files(REPORT)


def log_export(run: RunDirectory, config: ExperimentConfig, export_dir: files.PathLike, name: str = "export") -> None:
    """Adds an export to the run's MLflow run as the artifact `name`, if MLflow is on. A failure only warns."""
    try:
        server = Server.of(config)
    except UserError as error:
        log.warning("The export is not sent to MLflow. %s", error)
        return
    if server is None:
        stored_settings.warn_of_unused_server(run, "")
        return
    if run.remote or files.is_remote(export_dir):
        log.info("The export is not sent to MLflow, because it or its run is remote.")
        return

    def send(client: Any) -> None:
        mirror = _mirror(client, server, run)
        if mirror.is_new:
            _send_settings(mirror, run)
            mirror.send_rows(run.read_metrics())
            mirror.mark_ended("finished")
        mirror.send_folder(Path(export_dir), name)

    log.info("Sending the export to MLflow at %s", server)
    Sender(server, send).close(sum(path.stat().st_size for path in Path(export_dir).rglob("*") if path.is_file()))


@contextlib.contextmanager
def tracking_sweep(config: ExperimentConfig, folder: Path, settings: Mapping[str, Any]) -> Iterator[None]:
    """Keeps the sweep's own MLflow run, under which its trials nest."""
    if (server := Server.of(config)) is None:
        yield
        return
    outcome = ""

    def send(client: Any) -> None:
        ended, mirror = outcome, Mirror(client, server, folder)
        if not ended:
            mirror.mark_running()
            mirror.send_params(settings)
            return
        summary = sweep_summary.SweepSummary.read(folder)
        if summary.best and summary.best.score is not None:
            mirror.send_score(f"best/{summary.metric}", summary.best.score)
        mirror.mark_ended(ended)
        mirror.send_files(sweep_summary.NAME, sweep_summary.BEST, REPORT)

    sender = Sender(server, send)
    sender.wake()
    try:
        yield
        outcome = "finished"
    except (KeyboardInterrupt, SystemExit):
        outcome = "interrupted"
        raise
    finally:
        outcome = outcome or "failed"
        sender.close()
