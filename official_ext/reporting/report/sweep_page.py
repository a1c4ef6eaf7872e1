"""The report of a sweep."""

import os
import shlex
import urllib.parse
from collections.abc import Callable
from pathlib import Path

from official_ext.reporting import sweep_summary
from official_ext.reporting.report import charts, page
from official_ext.reporting.report.charts import Chart, Series
from official_ext.reporting.sweep_summary import SweepSummary, TrialSummary

_COLORS = {"stopped short": charts.GREY, "complete": charts.BLUE, "best": charts.ORANGE}
_MOST_CURVES = 200


def _groups(summary: SweepSummary) -> dict[str, list[TrialSummary]]:
    """The trials that have a score, by how they are drawn; the best comes last, to lie on top."""
    groups: dict[str, list[TrialSummary]] = {label: [] for label in _COLORS}
    best = summary.best
    for trial in summary.trials:
        if trial.score is not None:
            is_complete = trial.state == sweep_summary.COMPLETE
            groups["best" if trial is best else "complete" if is_complete else "stopped short"].append(trial)
    return groups


def _dots(summary: SweepSummary, place: Callable[[TrialSummary], float]) -> list[Series]:
    return [
        Series(label, _COLORS[label], [(place(trial), trial.score) for trial in trials])
        for label, trials in _groups(summary).items()
    ]


def _against(summary: SweepSummary, key: str, name: str) -> Chart:
    ((kind, values),) = summary.space[key].items()
    if kind == "choice":
        dots = _dots(summary, lambda trial: values.index(trial.settings[key]))
        return charts.scatter(name, dots, name, summary.metric, list(map(sweep_summary.format_setting, values)))
    scale = {"log_uniform": "log", "integer": "integer"}.get(kind, "linear")
    return charts.scatter(name, _dots(summary, lambda trial: trial.settings[key]), name, summary.metric, scale)


def _progress(summary: SweepSummary) -> list[Chart]:
    lines = [
        Series(label, _COLORS[label], list(enumerate(trial.scores, start=1)))
        for label, trials in _groups(summary).items()
        for trial in trials[-_MOST_CURVES:]
    ]
    dots = _dots(summary, lambda trial: trial.number)
    return [
        charts.scatter("Trial by trial", dots, "trial", summary.metric, "integer"),
        charts.curves(f"{summary.metric} within each trial", lines, "validation"),
    ]


def render(folder: Path, output: Path | None = None) -> str:
    """The page, with links to the trials' reports that work from `output`."""
    summary, folder = SweepSummary.read(folder), folder.resolve()
    names = sweep_summary.short_names(list(summary.space))
    has_scores = any(trial.score is not None for trial in summary.trials)
    reports = {each.number: folder / sweep_summary.trial_name(each.number) / "report.html" for each in summary.trials}
    start = output.resolve().parent if output else folder
    return page.render(
        "sweep",
        sweep=summary,
        folder=folder,
        names=names,
        command=shlex.join(summary.train_command(folder)),
        links={n: urllib.parse.quote(os.path.relpath(path, start)) for n, path in reports.items() if path.exists()},
        against=[_against(summary, key, name) for key, name in names.items()] if has_scores else [],
        progress=_progress(summary) if has_scores else [],
    )
