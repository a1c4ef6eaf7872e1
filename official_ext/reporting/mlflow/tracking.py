"""What runs, exports and sweeps send to MLflow."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from official_ext.common import files, safe_yaml
from official_ext.common.errors import UserError
from official_ext.common.logs import log
from official_ext.config import ExperimentConfig, keys
from official_ext.reporting import sweep_summary
from official_ext.reporting.mlflow.mirror import Mirror
from official_ext.reporting.mlflow.server import Sender, Server
from official_ext.training import events, stored_settings
from official_ext.training.run_directory import RunDirectory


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

    def __call__(self, event: events.Event) -> None:
        match event:
            case events.Started(run=run):
                log.info("Recording to MLflow at %s", self._server)
                self._run, self._sender = run, Sender(self._server, self._send)
                self._sender.wake()
            case events.Summarised() | events.Validated():
                self._sender.wake()
            case events.Ended(outcome=outcome):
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
            self._mirror.send_files("report.html")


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
        mirror.send_files(sweep_summary.NAME, sweep_summary.BEST, "report.html")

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
