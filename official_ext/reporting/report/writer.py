"""Writes a run's report.html when the run ends."""

import importlib

from official_ext.common import files
from official_ext.common.logs import log
from official_ext.reporting.report.history import OUTCOME, History
from official_ext.training import events

NAME = "report.html"


class ReportWriter:
    """A listener. It uses the run's own model, and may leave the best checkpoint's weights in it."""

    def __init__(self, is_evaluator: bool = False) -> None:
        self._is_evaluator = is_evaluator
        self._validated_step: int | None = None

    def __call__(self, event: events.Event) -> None:
        match event:
            case events.Started():
                self._started = event
                if not self._is_evaluator:
                    files.remove(event.run.path / OUTCOME)
            case events.Validated(step=step):
                self._validated_step = step
            case events.Ended(step=step, outcome=outcome):
                if not self._is_evaluator:
                    files.write_json(self._started.run.path / OUTCOME, {"outcome": outcome, "step": step})
                if self._started.config.tracking.report:
                    self._write(event)

    def _write(self, ended: events.Ended) -> None:
        # Matplotlib loads only for a run that wants a report.
        run_page = importlib.import_module("official_ext.reporting.report.run_page")
        started = self._started
        history = History.read(started.run)
        if ended.outcome == "failed":
            # The model's devices or peers may be what failed.
            page = run_page.render(history, note="The run failed. `official-ext report` adds the pictures.")
        else:
            is_current = self._validated_step == ended.step and ended.outcome in ("finished", "stopped_early")
            page = run_page.render(history, started.task, started.model, ended.step if is_current else None)
        files.write_text(started.run.path / NAME, page)
        log.info("The report is %s/%s", started.run, NAME)
