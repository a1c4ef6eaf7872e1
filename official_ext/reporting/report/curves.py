"""Which charts a run's metrics get. Kindred ones share a chart, which is also what keeps the report cheap."""

import collections
import re
from collections.abc import Iterator, Sequence

from official_ext.reporting.report import charts
from official_ext.reporting.report.charts import Chart, Series
from official_ext.reporting.report.classes import MOST_COLOURED
from official_ext.reporting.report.history import History

_PACE = {"learning_rate": "learning rate", "images_per_second": "images/s"}
_DRAWN_APART = {"training_loss", "validation_loss", "input_wait_share", *_PACE}
_MOST_IN_A_CHART = 8
_ABBREVIATION = re.compile(r"[A-Z]{2,}")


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
