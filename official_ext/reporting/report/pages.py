"""The report's three pages: of one run, of several side by side, and of a sweep."""

import datetime
import functools
import os
import shlex
import statistics
import urllib.parse
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import jinja2
import tf_keras
from official.core import base_task

from official_ext.common import __version__
from official_ext.common.errors import UserError
from official_ext.common.logs import log
from official_ext.config import keys, loading
from official_ext.data import run_changes
from official_ext.data.dataset import Dataset
from official_ext.data.examples import Examples
from official_ext.evaluation import intervals, metric_direction, thresholds
from official_ext.reporting import console, samples, sweep_summary
from official_ext.reporting.report import charts, gallery
from official_ext.reporting.report.charts import Chart, Series
from official_ext.reporting.report.history import History
from official_ext.reporting.report.sections import (
    class_table,
    confusion_section,
    listed_classes,
    precision_recall_chart,
    run_curves,
    threshold_section,
)
from official_ext.reporting.sweep_summary import SweepSummary, TrialSummary, format_setting
from official_ext.tasks.base.interface import AnyTask
from official_ext.tasks.garden import adapt
from official_ext.training.checkpoints import Checkpoints

MOST_RUNS = 24

_MOST_SCORE_COLUMNS = 6
_TRAINING_CURVES = {"training_loss": "training loss", "learning_rate": "learning rate", "images_per_second": "images/s"}
_TRIAL_COLORS = {"stopped short": charts.GREY, "complete": charts.BLUE, "best": charts.ORANGE}
_MOST_TRIAL_CURVES = 200


def _score(value: float | None) -> str:
    if value is None:
        return "–"
    return f"{value:,}" if isinstance(value, int) else f"{value:.4f}" if abs(value) < 100 else f"{value:.5g}"


def _compact(count: int) -> str:
    for size, letter in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if count >= max(size, 1e4) * 0.9995:
            return f"{count / size:.3g} {letter}"
    return f"{count:,}"


def _share(value: float) -> str:
    return "<0.1%" if 0 < value < 0.001 else f"{value:.1%}"


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return "–"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60} h {minutes % 60} min" if minutes >= 60 else f"{minutes} min " * (minutes > 0) + f"{rest} s"


@functools.cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(score=_score, compact=_compact, share=_share, duration=_duration, setting=format_setting)
    return templates


def fill_template(template: str, **values: Any) -> str:
    """Everything put into it is escaped."""
    written = f"{datetime.datetime.now().astimezone():%Y-%m-%d %H:%M %Z}"
    page = _templates().get_template(f"{template}.html.j2")
    return str(page.render(version=__version__, written=written, **values))


def _changed_settings(history: History) -> list[tuple[str, Any, Any]] | None:
    """(key, value, default) where they differ; None if the experiment is not registered here."""
    if history.experiment not in loading.registered_experiments():
        return None
    defaults = keys.flatten(loading.default_config(history.experiment).as_dict())
    pairs = [(key, value, defaults.get(key)) for key, value in history.settings.items() if key not in history.derived]
    return [(key, value, default) for key, value, default in pairs if value != default]


def _restore(history: History, model: tf_keras.Model) -> None:
    """Puts the weights that the report is about into `model`."""
    checkpoints = Checkpoints(history.run.best if history.best else history.run.path)
    checkpoints.restore_scored(model, (history.best or history.last)["step"])


def _unchanged(history: History, dataset: Dataset | None, split: str) -> Examples:
    assert dataset is not None
    if run_changes.changes(dataset, history.metadata, [split]):
        raise UserError(f"The data's {split} split has changed since the run.")
    return dataset[split]


def _from_model(history: History, task: AnyTask, model: tf_keras.Model, weights_step: int | None) -> dict[str, Any]:
    """The sections that need the model or the data. One that fails becomes a note, and costs no other."""

    def predictions() -> dict[str, Any]:
        examples = _unchanged(history, task.dataset, "validation")
        if weights_step != (history.best or history.last)["step"]:
            _restore(history, model)
        return gallery.predictions(
            samples.at_threshold(task, history.scores), model, examples, history.details.get("worst_examples", ())
        )

    def batch() -> list[gallery.Panel]:
        _unchanged(history, task.dataset, "train")
        return gallery.first_batch(task, history.metadata["train_steps"])

    makers: dict[str, Callable[[], Any]] = {"diagram": lambda: gallery.model_diagram(task, model)}
    if task.checks_data:
        makers |= {"predictions": predictions, "batch": batch} if history.best or history.last else {"batch": batch}
    sections, causes = {}, dict[str, list[str]]()
    for name, make in makers.items():
        try:
            sections[name] = make()
        except Exception as error:
            log.debug("The report's %s failed.", name, exc_info=True)
            causes.setdefault(str(error) if isinstance(error, UserError) else repr(error)[:300], []).append(name)
    titles = {"diagram": "model's diagram", "predictions": "predictions", "batch": "training batch"}
    notes = [
        f"Left out: the {' and the '.join(map(titles.__getitem__, names))}. {why}" for why, names in causes.items()
    ]
    for note in notes:
        log.warning("The report is not whole. %s", note)
    return {**sections, "notes": notes}


def of_run(
    history: History,
    task: base_task.Task | None = None,
    model: tf_keras.Model | None = None,
    weights_step: int | None = None,
    note: str = "",
) -> str:
    """The page. Without `task` and `model` it has no pictures and no diagram, and `note` may say why.

    Args:
        weights_step: The step whose weights `model` has. If the report needs others, they are restored into it.
    """
    sections: dict[str, Any] = {"diagram": None, "predictions": None, "batch": None, "notes": [note] if note else []}
    if task is not None and model is not None:
        sections.update(_from_model(history, adapt(task), model, weights_step))
    speeds = [speed for _, speed in history.points("train", "images_per_second") if speed]
    losses = history.points("train", "training_loss")
    return fill_template(
        "run",
        run=history,
        scores=history.overall_scores(),
        interval_note=console.interval_note(history.evaluation),
        caveats=console.notes(history.evaluation),
        speed=statistics.median(speeds) if speeds else None,
        last_loss=losses[-1][1] if losses else None,
        curves=run_curves(history),
        class_table=class_table(history),
        confusion=confusion_section(history),
        precision_recall=precision_recall_chart(history),
        threshold=threshold_section(history),
        changed=_changed_settings(history),
        params=history.run.params.read_text(encoding="utf-8"),
        **sections,
    )


def _labels(runs: Sequence[History]) -> list[str]:
    """The fewest last parts of their paths that tell the runs apart."""
    paths = [run.location.split("/") for run in runs]
    endings = (["/".join(path[-count:]) for path in paths] for count in range(1, max(map(len, paths))))
    return next((each for each in endings if len(set(each)) == len(runs)), [run.location for run in runs])


def _union(groups: Iterable[Iterable[str]]) -> list[str]:
    return list(dict.fromkeys(name for group in groups for name in group))


def differing_settings(runs: Sequence[History]) -> dict[str, list[Any]]:
    """Each key's value in each run, or () where it has none. Keys that only follow from the length are left out."""
    table = {key: [run.settings.get(key, ()) for run in runs] for key in _union(run.settings for run in runs)}
    return {
        key: values
        for key, values in table.items()
        if any(value != values[0] for value in values)
        and (key == "trainer.train_steps" or not all(key in run.derived for run in runs))
    }


def _is_higher(name: str, runs: Sequence[History]) -> bool:
    declared = {score: direction for run in reversed(runs) for score, direction in run.score_directions.items()}
    classes = [owner for run in runs if (owner := run.class_of(name))]
    return metric_direction.higher_is_better(name, declared, classes)


def _winner(name: str, values: Sequence[float | None], runs: Sequence[History]) -> float | None:
    defined = [value for value in values if value is not None and name not in (thresholds.BEST, thresholds.MIN_SCORE)]
    return (max if _is_higher(name, runs) else min)(defined) if len(set(defined)) > 1 else None


def _validation_data(run: History) -> str | None:
    fingerprint: str | None = run.metadata.get("data_fingerprint", {}).get("validation")
    return fingerprint


def differences(runs: Sequence[History], labels: Sequence[str], name: str) -> list[dict[str, Any]]:
    """Each other run's score less the best run's, with the interval of that difference where both runs kept one.

    A run that has seen some of its validation examples is judged by the others, or learning by heart would win.
    """
    found = [(run.unseen or run.evaluation, run, label) for run, label in zip(runs, labels, strict=True)]
    scored = [each for each in found if each[0].metrics.get(name) is not None]
    scored.sort(key=lambda each: each[0].metrics[name], reverse=_is_higher(name, runs))
    rows = []
    for own, run, label in scored[1:]:
        best, best_run, best_label = scored[0]
        is_same = _validation_data(run) is not None and _validation_data(run) == _validation_data(best_run)
        is_same = is_same and own.metrics.get("num_examples") == best.metrics.get("num_examples")
        is_paired = is_same and intervals.can_pair(own.details, best.details)
        ends = intervals.difference(own.details, best.details, name, is_paired)
        title = name + ", on unseen examples" * bool(run.unseen or best_run.unseen)
        row = {"name": title, "run": label, "best": best_label, "value": own.metrics[name] - best.metrics[name]}
        rows.append({**row, "ends": ends, "is_paired": is_paired, "is_within": bool(ends and ends[0] <= 0 <= ends[1])})
    return rows


def _curves(runs: Sequence[History], labels: Sequence[str], colors: Sequence[str], scores: list[str]) -> list[Chart]:
    wanted = [("validation", name, name) for name in scores] + [("train", *pair) for pair in _TRAINING_CURVES.items()]
    found = []
    for split, name, title in wanted:
        series = list(map(Series, labels, colors, [run.points(split, name) for run in runs]))
        if any(value is not None for each in series for _, value in each.points):
            found.append(charts.curves(title, series))
    return found


def _class_tables(runs: Sequence[History]) -> dict[str, Any]:
    by_run = [run.class_scores() for run in runs]
    tables: dict[str, list[dict[str, Any]]] = {}
    classes = {kind: _union(scores.get(kind, ()) for scores in by_run) for kind in _union(by_run)}
    for kind, names in classes.items():
        for name in listed_classes(names, by_run[0].get(kind, {}), _is_higher(kind, runs)):
            values = [scores.get(kind, {}).get(name) for scores in by_run]
            tables.setdefault(kind, []).append({"name": name, "scores": values, "winner": _winner(kind, values, runs)})
    return {"class_tables": tables, "num_classes": {kind: len(names) for kind, names in classes.items()}}


def of_comparison(runs: Sequence[History]) -> str:
    labels, colors = _labels(runs), charts.colors(len(runs))
    overall = [run.overall_scores() for run in runs]
    mains = _union([run.metric] for run in runs if run.scores)
    names = _union([mains, ["validation_loss"] if mains else [], *overall])
    columns = names[: max(_MOST_SCORE_COLUMNS, len(mains))]
    fingerprints = set(map(_validation_data, runs))
    return fill_template(
        "comparison",
        runs=list(zip(runs, labels, colors, strict=True)),
        winners={name: _winner(name, [scores.get(name) for scores in overall], runs) for name in columns},
        is_same_data=len(fingerprints) == 1,
        differences=[row for name in mains for row in differences(runs, labels, name)],
        caveats=[
            (label, note) for run, label in zip(runs, labels, strict=True) for note in console.notes(run.evaluation)
        ],
        settings=differing_settings(runs),
        curves=_curves(runs, labels, colors, names),
        **_class_tables(runs),
    )


def _groups(summary: SweepSummary) -> dict[str, list[TrialSummary]]:
    """The trials that have a score, by how they are drawn; the best comes last, to lie on top."""
    groups: dict[str, list[TrialSummary]] = {label: [] for label in _TRIAL_COLORS}
    best = summary.best
    for trial in summary.trials:
        if trial.score is not None:
            is_complete = trial.state == sweep_summary.COMPLETE
            groups["best" if trial is best else "complete" if is_complete else "stopped short"].append(trial)
    return groups


def _dots(summary: SweepSummary, place: Callable[[TrialSummary], float]) -> list[Series]:
    return [
        Series(label, _TRIAL_COLORS[label], [(place(trial), trial.score) for trial in trials])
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
        Series(label, _TRIAL_COLORS[label], list(enumerate(trial.scores, start=1)))
        for label, trials in _groups(summary).items()
        for trial in trials[-_MOST_TRIAL_CURVES:]
    ]
    dots = _dots(summary, lambda trial: trial.number)
    return [
        charts.scatter("Trial by trial", dots, "trial", summary.metric, "integer"),
        charts.curves(f"{summary.metric} within each trial", lines, "validation"),
    ]


def of_sweep(folder: Path, output: Path | None = None) -> str:
    """The page, with links to the trials' reports that work from `output`."""
    summary, folder = SweepSummary.read(folder), folder.resolve()
    names = sweep_summary.short_names(list(summary.space))
    has_scores = any(trial.score is not None for trial in summary.trials)
    reports = {each.number: folder / sweep_summary.trial_name(each.number) / "report.html" for each in summary.trials}
    start = output.resolve().parent if output else folder
    return fill_template(
        "sweep",
        sweep=summary,
        folder=folder,
        names=names,
        command=shlex.join(summary.train_command(folder)),
        links={n: urllib.parse.quote(os.path.relpath(path, start)) for n, path in reports.items() if path.exists()},
        against=[_against(summary, key, name) for key, name in names.items()] if has_scores else [],
        progress=_progress(summary) if has_scores else [],
    )
