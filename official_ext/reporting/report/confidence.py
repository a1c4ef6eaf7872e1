"""The report's section on the confidence threshold."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from official_ext.reporting.report import charts
from official_ext.reporting.report.charts import Series
from official_ext.reporting.report.history import History
from official_ext.tasks import thresholds

_COLORS = {"precision": charts.BLUE, "recall": charts.ORANGE, "f1": charts.INK}


def _series(name: str, color: str, values: Sequence[float | None]) -> Series:
    return Series(name, color, list(zip(np.linspace(0, 1, len(values)).tolist(), values, strict=True)))


def section(history: History) -> dict[str, Any] | None:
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
