"""The report of several runs, side by side."""

from collections.abc import Iterable, Sequence
from typing import Any

from official_ext.evaluation import intervals, metric_direction, thresholds
from official_ext.reporting import console
from official_ext.reporting.report import charts, page
from official_ext.reporting.report.charts import Chart, Series
from official_ext.reporting.report.history import History
from official_ext.reporting.report.sections import listed_classes

MOST_RUNS = 24

_MOST_SCORE_COLUMNS = 6
_TRAINING_CURVES = {"training_loss": "training loss", "learning_rate": "learning rate", "images_per_second": "images/s"}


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


def render(runs: Sequence[History]) -> str:
    labels, colors = _labels(runs), charts.colors(len(runs))
    overall = [run.overall_scores() for run in runs]
    mains = _union([run.metric] for run in runs if run.scores)
    names = _union([mains, ["validation_loss"] if mains else [], *overall])
    columns = names[: max(_MOST_SCORE_COLUMNS, len(mains))]
    fingerprints = set(map(_validation_data, runs))
    return page.render(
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
