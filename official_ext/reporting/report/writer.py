"""Writes a run's report.html when the run ends."""

import importlib
import os
import re
from pathlib import Path

from official_ext.common import files
from official_ext.common.logs import log
from official_ext.reporting.report.history import History
from official_ext.training import callbacks
from official_ext.training.run_directory import OUTCOME, REPORT

NAME = REPORT

_FOOTER = re.compile(rb"<footer>Written by official-ext [^<]*</footer>\s*</main>\s*</body>\s*</html>\s*\Z")
_FOOTER_BYTES = 500


def is_replaceable(path: Path) -> bool:
    """Whether nothing is at `path`, or a page that ends as every one of our reports does."""
    if not path.is_file():
        return not os.path.lexists(path)
    with open(path, "rb") as file:
        file.seek(max(0, path.stat().st_size - _FOOTER_BYTES))
        return bool(_FOOTER.search(file.read()))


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
        if not is_replaceable(started.run.path / NAME):
            log.warning("%s/%s is not our report, so it stays. See `official-ext report --output`.", started.run, NAME)
            return
        # Matplotlib loads only for a run that wants a report.
        run_page = importlib.import_module("official_ext.reporting.report.run_page")
        history = History.read(started.run)
        if ended.outcome == "failed":
            # The model's devices or peers may be what failed.
            page = run_page.render(history, note="The run failed. `official-ext report` adds the pictures.")
        else:
            is_current = self._validated_step == ended.step and ended.outcome not in ("interrupted", "diverged")
            page = run_page.render(history, started.task, started.model, ended.step if is_current else None)
        files.write_text(started.run.path / NAME, page)
        log.info("The report is %s/%s", started.run, NAME)
