"""The report's sections on classes, on the confidence threshold, and on the metrics over time."""

import collections
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from official_ext.evaluation import confusion, metric_direction, thresholds
from official_ext.reporting.report import charts
from official_ext.reporting.report.charts import Chart, Series
from official_ext.reporting.report.history import History

MOST_COLOURED = 12

_MOST_IN_A_TABLE = 16
_MOST_CONFUSIONS = 10
_MOST_LISTED = 1000
_COLORS = {"precision": charts.BLUE, "recall": charts.ORANGE, "f1": charts.INK}
_PACE = {"learning_rate": "learning rate", "images_per_second": "images/s"}
_DRAWN_APART = {"training_loss", "validation_loss", "input_wait_share", *_PACE}
_MOST_IN_A_CHART = 8
_ABBREVIATION = re.compile(r"[A-Z]{2,}")


def listed_classes(classes: Sequence[str], scores: Mapping[str, Any], higher_is_better: bool) -> list[str]:
    """All the classes; of too many for a page, those that score worst."""
    if len(classes) <= _MOST_LISTED:
        return list(classes)
    sign = 1 if higher_is_better else -1
    return sorted(classes, key=lambda name: np.inf if scores.get(name) is None else sign * scores[name])[:_MOST_LISTED]


def class_table(history: History) -> dict[str, Any] | None:
    """A row for each class: its count in each split, with its share, and its scores."""
    classes, splits = history.classes, history.metadata.get("data", {}).get("splits", {})
    counts = {name: split["class_counts"] for name, split in splits.items() if any(split["class_counts"].values())}
    scores = history.class_scores()
    rows_of_matrix, _ = confusion.labels_of(history.details, classes)
    if (matrix := confusion.from_details(history.details, len(rows_of_matrix))) is not None:
        for kind, values in (("precision", confusion.recalls(matrix.T)), ("recall", confusion.recalls(matrix))):
            by_class = dict(zip(classes, values[: len(classes)], strict=True))
            if by_class not in scores.values():
                scores.setdefault(kind, by_class)
    if not (classes and (counts or scores)):
        return None
    totals = {name: (sum(split.values()), max(split.values())) for name, split in counts.items()}

    def balance(split: str, name: str) -> dict[str, float]:
        count, (total, most) = counts[split].get(name, 0), totals[split]
        return {"count": count, "share": count / total, "bar": count / most}

    colors, first = dict(zip(classes, charts.colors(len(classes)), strict=True)), next(iter(scores), "")
    few = history.evaluation.too_few_to_score
    is_higher = metric_direction.higher_is_better(first, history.score_directions)
    rows = [
        {
            "name": name,
            "color": colors[name],
            "counts": [balance(split, name) for split in counts],
            "scores": [
                (by_class.get(name), history.intervals.get(f"{kind}/{name}")) for kind, by_class in scores.items()
            ],
            "is_too_few": name in few,
        }
        for name in listed_classes(classes, scores.get(first, {}), is_higher)
    ]
    return {"splits": list(counts), "kinds": list(scores), "rows": rows, "count": len(classes), "first": first}


def confusion_section(history: History) -> dict[str, Any] | None:
    """The largest errors, and the matrix as table rows or as a chart where the classes are few enough."""
    classes, columns = confusion.labels_of(history.details, history.classes)
    if (counts := confusion.from_details(history.details, len(classes))) is None:
        return None
    totals, used = np.maximum(counts.sum(axis=1), 1), counts.tocoo()
    errors = np.flatnonzero(used.row != used.col)
    largest = errors[np.argsort(-used.data[errors], kind="stable")[:_MOST_CONFUSIONS]]
    section: dict[str, Any] = {
        "classes": classes,
        "columns": columns,
        "has_background": classes != columns,
        "largest": [
            {"truth": classes[i], "predicted": columns[j], "count": int(count), "share": count / totals[i]}
            for i, j, count in zip(used.row[largest], used.col[largest], used.data[largest], strict=True)
        ],
    }
    if len(classes) > confusion.MOST_IN_A_MATRIX:
        return {**section, "chart": None, "rows": None} if len(largest) else None
    matrix = counts.toarray()
    shares = matrix / totals[:, None]
    if len(classes) > _MOST_IN_A_TABLE:
        return {**section, "chart": charts.heat_map(shares, classes, columns), "rows": None}
    cells = [list(zip(*pair, strict=True)) for pair in zip(matrix.astype(int).tolist(), shares.tolist(), strict=True)]
    return {**section, "chart": None, "rows": list(zip(classes, cells, strict=True))}


def precision_recall_chart(history: History) -> Chart | None:
    """Each class's curve and their mean. Of many classes, only the best and the worst are named."""
    stored = history.details.get("precision_recall")
    found = {name: values for name, values in stored.items() if values} if isinstance(stored, dict) else {}
    # COCO's -1 stands for a class with no boxes.
    defined = {name: np.array(each, float) for name, each in found.items() if None not in each and min(each) >= 0}
    if not defined:
        return None
    ranked = sorted(defined, key=lambda name: -defined[name].mean())
    named = ranked if len(ranked) <= MOST_COLOURED else ranked[:3] + ranked[-3:]
    few = history.evaluation.too_few_to_score
    palette = dict(zip(history.classes, charts.colors(len(history.classes)), strict=True))

    def series(name: str, color: str, values: np.ndarray, is_named: bool = True) -> Series:
        label = f"{name} {values.mean():.3f}" + " (too few to score)" * (name in few)
        return _series(label if is_named else "", color, values.tolist())

    drawn = [series(name, palette.get(name, charts.BLUE), defined[name], name in named) for name in ranked]
    if len(ranked) > 1:
        drawn.append(series("mean of all classes", charts.INK, np.mean(list(defined.values()), axis=0)))
    return charts.precision_recall(drawn)


def _series(name: str, color: str, values: Sequence[float | None]) -> Series:
    return Series(name, color, list(zip(np.linspace(0, 1, len(values)).tolist(), values, strict=True)))


def threshold_section(history: History) -> dict[str, Any] | None:
    """The best threshold, the scores at it, and their curves."""
    curves, scores = history.details.get("confidence_curves"), history.scores
    if not curves or (best := scores.get(thresholds.BEST)) is None:
        return None
    overall = [_series(name, color, curves[name]) for name, color in _COLORS.items()]
    drawn = [charts.against_confidence("Precision, recall and F1 against confidence", overall, best)]
    if len(by_class := curves["f1_of_classes"]) > 1:
        palette = dict(zip(history.classes, charts.colors(len(history.classes)), strict=True))
        series = [_series(name, palette.get(name, charts.BLUE), values) for name, values in by_class.items()]
        which = "each class" if len(series) == len(palette) else f"the {len(series)} most common classes"
        drawn.append(charts.against_confidence(f"F1 of {which}", series, best))
    at_best = {name: scores.get(f"best_{name}", scores.get(name)) for name in _COLORS}
    return {"best": best, "scores": at_best, "charts": drawn}


def _family(history: History, name: str) -> tuple[str, str]:
    """The title of the chart that `name` may share, and its label there."""
    head, _, kind = name.partition("/")
    if kind and head != "loss":
        return f"{kind} of each head", head
    values = [value for _, value in history.points("validation", name) if value is not None]
    if "loss" not in name and not history.points("train", name) and all(0 <= value <= 1 for value in values):
        capitals = _ABBREVIATION.match(name)
        return f"{capitals[0] if capitals else 'other'} scores", name
    return name, name


def _alone(history: History, name: str, title: str = "", in_validation: str = "") -> tuple[str, list[Series]]:
    return title or name, [
        Series("training", charts.BLUE, history.points("train", name)),
        Series("validation", charts.ORANGE, history.points("validation", in_validation or name)),
    ]


def _together(history: History, title: str, members: Sequence[tuple[str, str]]) -> tuple[str, list[Series]]:
    """`members` are (name, label) pairs. Where they have both splits, validation is drawn as rings."""
    has_both = any(history.points("train", name) for name, _ in members) and bool(history.names("validation"))
    series = [
        Series(label, color, history.points(split, name), is_joined=split == "train" or not has_both)
        for (name, label), color in zip(members, charts.colors(len(members)), strict=True)
        for split in ("train", "validation")
    ]
    return title, series


def _plan(history: History) -> Iterator[tuple[str, list[Series]]]:
    if history.metric not in _DRAWN_APART:
        yield _alone(history, history.metric)
    yield _alone(history, "training_loss", "loss", "validation_loss")
    if 1 < len(history.classes) <= MOST_COLOURED:
        for kind in (kind for kind in history.class_scores() if not kind.startswith("best_")):
            yield _together(history, f"{kind} of each class", [(f"{kind}/{name}", name) for name in history.classes])
    families = collections.defaultdict(list)
    for name in dict.fromkeys([*history.names("validation"), *history.names("train")]):
        if name not in _DRAWN_APART and name != history.metric:
            title, label = _family(history, name)
            families[title].append((name, label))
    for title, members in sorted(families.items(), key=lambda pair: ("head" in pair[0], "loss" in pair[0])):
        for start in range(0, len(members), _MOST_IN_A_CHART):
            part = members[start : start + _MOST_IN_A_CHART]
            yield _together(history, title, part) if len(part) > 1 else _alone(history, part[0][0])
    for name, title in _PACE.items():
        yield _alone(history, name, title)


def run_curves(history: History) -> list[Chart]:
    """Everything in metrics.jsonl that was ever defined: the main score and the loss first."""
    found = []
    for title, series in _plan(history):
        if defined := [each for each in series if any(value is not None for _, value in each.points)]:
            found.append(charts.curves(title, defined, mark=history.best.get("step")))
    return found
