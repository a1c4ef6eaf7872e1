"""The report's sections on classes: their balance and scores, and what is confused with what."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from official_ext.reporting.report import charts
from official_ext.reporting.report.charts import Chart, Series
from official_ext.reporting.report.history import History
from official_ext.tasks import confusion, directions

MOST_COLOURED = 12

_MOST_IN_A_TABLE = 16
_MOST_CONFUSIONS = 10
_MOST_LISTED = 1000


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
    is_higher = directions.higher_is_better(first, history.score_directions)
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
        points = list(zip(np.linspace(0, 1, len(values)).tolist(), values.tolist(), strict=True))
        label = f"{name} {values.mean():.3f}" + " (too few to score)" * (name in few)
        return Series(label if is_named else "", color, points)

    drawn = [series(name, palette.get(name, charts.BLUE), defined[name], name in named) for name in ranked]
    if len(ranked) > 1:
        drawn.append(series("mean of all classes", charts.INK, np.mean(list(defined.values()), axis=0)))
    return charts.precision_recall(drawn)
