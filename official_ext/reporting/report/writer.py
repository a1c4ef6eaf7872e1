"""Writes a run's report.html when the run ends."""

from official_ext.common import files, manifest
from official_ext.common.logs import log
from official_ext.reporting.report.history import History
from official_ext.training import callbacks
from official_ext.training.run_directory import OUTCOME, REPORT


class ReportWriter:
    """A listener. It uses the run's own model, and may leave the best checkpoint's weights in it."""

    def __init__(self, is_evaluator: bool = False) -> None:
        self._is_evaluator = is_evaluator
        self._validated_step: int | None = None

    def __call__(self, event: callbacks.Event) -> None:
        match event:
            case callbacks.Started():
                self._started = event
                if not self._is_evaluator:
                    files.remove(event.run.path / OUTCOME)
            case callbacks.Validated(step=step):
                self._validated_step = step
            case callbacks.Ended(step=step, outcome=outcome):
                if not self._is_evaluator:
                    files.write_json(self._started.run.path / OUTCOME, {"outcome": outcome, "step": step})
                if self._started.config.tracking.report:
                    self._write(event)

    def _write(self, ended: callbacks.Ended) -> None:
        started = self._started
        if not manifest.may_replace_report(started.run.path / REPORT):
            log.warning(
                "%s/%s is not our report, so it stays. See `official-ext report --output`.", started.run, REPORT
            )
            return
        from official_ext.reporting.report import pages  # Matplotlib loads only for a run that wants a report.

        history = History.read(started.run)
        if ended.outcome == "failed":
            # The model's devices or peers may be what failed.
            page = pages.of_run(history, note="The run failed. `official-ext report` adds the pictures.")
        else:
            is_current = self._validated_step == ended.step and ended.outcome not in ("interrupted", "diverged")
            page = pages.of_run(history, started.task, started.model, ended.step if is_current else None)
        files.write_text(started.run.path / REPORT, page)
        log.info("The report is %s/%s", started.run, REPORT)
