"""Charts, drawn by Matplotlib as SVG. Titles and legends are left to the page, which is cheaper and wraps them."""

import base64
import contextlib
import dataclasses
import io
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from official_ext.inference import drawing
from official_ext.reporting.report.history import Points

BLUE, ORANGE, GREEN, GREY, INK = "#2f7fe0", "#f07f13", "#15935a", "#b4bdc9", "#1c2430"

_MOST_POINTS = 400
_MOST_MARKERS = 20
_MOST_NAMED_ROWS = 100
_LONGEST_LABEL = 18
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "official-ext",
    # A class may be called $x$.
    "text.parse_math": False,
    "text.usetex": False,
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans"],
    "font.size": 7.5,
    "axes.edgecolor": "#c9d0da",
    "axes.labelcolor": "#5b6675",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#edf0f4",
    "xtick.color": "#5b6675",
    "ytick.color": "#5b6675",
    "xtick.major.size": 0,
    "ytick.major.size": 0,
}


@dataclasses.dataclass(frozen=True)
class Series:
    """`label` may be empty, to stay out of the legend."""

    label: str
    color: str
    points: Points
    is_joined: bool = True


@dataclasses.dataclass(frozen=True)
class Chart:
    """`source` is a data URI; `legend` has (label, colour) pairs."""

    title: str
    source: str
    legend: list[tuple[str, str]] = dataclasses.field(default_factory=list)


def colors(count: int) -> list[str]:
    """The colours that the pictures give the classes."""
    return [f"#{bytes(color).hex()}" for color in drawing.palette(count)]


def data_uri(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


@contextlib.contextmanager
def _styled() -> Iterator[None]:
    # The browser draws the text, so a glyph that Matplotlib's font lacks does not matter.
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore", category=UserWarning):
        yield


def _plot(x_label: str, size: tuple[float, float] = (3.0, 1.9), y_label: str = "") -> Axes:
    """Margins are fixed, in inches, because a layout pass would double the cost."""
    width, height = size
    left, bottom = 0.62 if y_label else 0.5, 0.38
    axes = Figure(size).add_axes(
        (left / width, bottom / height, 1 - (left + 0.16) / width, 1 - (bottom + 0.1) / height)
    )
    axes.grid(True)
    axes.set_xlabel(x_label)
    axes.set_ylabel(y_label)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(ticker.MaxNLocator(6, steps=[1, 2, 5, 10], min_n_ticks=3))
        axis.set_major_formatter(ticker.FuncFormatter(_tick))
    return axes


def _tick(value: float, _: Any = None) -> str:
    return f"{value / 1000:.5g}k" if 1e4 <= abs(value) < 1e7 else f"{value:.4g}"


def _label(text: str) -> str:
    """Short, and without the control characters that XML forbids."""
    text = "".join(character if character.isprintable() else " " for character in text)
    return text if len(text) <= _LONGEST_LABEL else text[: _LONGEST_LABEL - 1] + "…"


def _chart(title: str, axes: Axes, series: Sequence[Series] = ()) -> Chart:
    buffer = io.BytesIO()
    axes.figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None, "Format": None, "Type": None})
    svg = buffer.getvalue()
    legend = list(dict.fromkeys((each.label, each.color) for each in series if each.label and each.points))
    if not all(each.is_joined for each in series):
        legend.append(("○ validation", ""))
    return Chart(title, data_uri(svg[svg.index(b"<svg") :], "svg+xml"), legend)


def _table(points: Points) -> np.ndarray:
    """[n, 2], with NaN for what is undefined. A long series is averaged in bins."""
    table = np.array(points, float).reshape(-1, 2)
    if len(table) > _MOST_POINTS:
        table = np.stack([part.mean(axis=0) for part in np.array_split(table, _MOST_POINTS)])
    return table


def curves(title: str, series: Sequence[Series], x_label: str = "step", mark: float | None = None) -> Chart:
    """Lines over whole-numbered x. `mark` draws a dashed line there."""
    with _styled():
        axes = _plot(x_label)
        axes.xaxis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
        if mark is not None:
            axes.axvline(mark, color=GREY, linewidth=0.8, linestyle=(0, (3, 3)))
        for each in series:
            if each.is_joined:
                style = {"linewidth": 1.2, "marker": "o" * (len(each.points) <= _MOST_MARKERS), "markersize": 2.4}
            else:
                style = {"linewidth": 0, "marker": "o", "markersize": 4, "markerfacecolor": "white", "zorder": 3}
            axes.plot(*_table(each.points).T, color=each.color, **style)
        return _chart(title, axes, series)


def scatter(
    title: str, series: Sequence[Series], x_label: str, y_label: str, scale: str | Sequence[str] = "linear"
) -> Chart:
    """`scale` is `linear`, `log`, `integer`, or the names of the places 0, 1, 2 and so on."""
    with _styled():
        axes = _plot(x_label, y_label=y_label)
        for each in series:
            axes.plot(*np.array(each.points, float).reshape(-1, 2).T, "o", color=each.color, markersize=5, alpha=0.85)
        if scale == "log":
            axes.set_xscale("log")
            low, high = axes.get_xlim()
            subs = (1,) if high / low > 150 else (1, 3) if high / low > 12 else (1, 2, 5)
            axes.xaxis.set_major_locator(ticker.LogLocator(subs=subs, numticks=6))
            axes.xaxis.set_major_formatter(ticker.FuncFormatter(_tick))
            axes.xaxis.set_minor_locator(ticker.NullLocator())
        elif scale == "integer":
            axes.xaxis.set_major_locator(ticker.MaxNLocator(8, integer=True, min_n_ticks=1))
        elif scale != "linear":
            shown = range(0, len(scale), -(-len(scale) // 8))
            axes.set_xticks(list(shown), [_label(scale[place]) for place in shown])
            axes.set_xlim(-0.5, len(scale) - 0.5)
        return _chart(title, axes, series)


def precision_recall(series: Sequence[Series]) -> Chart:
    """Series without a label are drawn thin, behind the others."""
    with _styled():
        axes = _plot("recall", (5.6, 3.6), "precision")
        faint = [each for each in series if not each.label]
        axes.add_collection(LineCollection([_table(each.points) for each in faint], colors=GREY, linewidths=0.5))
        for each in series:
            if each.label:
                axes.plot(*_table(each.points).T, color=each.color, linewidth=2.2 if each.color == INK else 1.3)
        axes.set(xlim=(0, 1), ylim=(0, 1.02))
        return _chart("Precision against recall", axes, series)


def against_confidence(title: str, series: Sequence[Series], mark: float | None) -> Chart:
    """Scores from 0 to 1. `mark` draws a dashed line at that threshold."""
    with _styled():
        axes = _plot("confidence threshold", (4.4, 2.6))
        if mark is not None:
            axes.axvline(mark, color=GREY, linewidth=0.8, linestyle=(0, (3, 3)))
        for each in series:
            axes.plot(*_table(each.points).T, color=each.color, linewidth=2.2 if each.color == INK else 1.3)
        axes.set(xlim=(0, 1), ylim=(0, 1.02))
        return _chart(title, axes, series)


def heat_map(shares: np.ndarray, names: Sequence[str], columns: Sequence[str]) -> Chart:
    """A confusion matrix with too many classes for a table. `shares` go from 0 to 1."""
    is_named = len(names) <= _MOST_NAMED_ROWS
    side, margin = (min(max(0.1 * len(names), 4.5), 8), 1.15) if is_named else (6, 0.6)
    with _styled():
        whole = side + margin + 0.1
        axes = Figure((whole, whole)).add_axes((margin / whole, margin / whole, side / whole, side / whole))
        # The square root keeps a few stray examples visible.
        axes.imshow(np.sqrt(shares), cmap="Blues", vmin=0, vmax=1, interpolation="none")
        axes.spines[:].set_visible(True)
        if is_named:
            # Plain texts cost a fifth of what ticks do.
            axes.set(xticks=[], yticks=[])
            style = {"size": min(7.5, 58 * side / len(names)), "color": INK}
            for place, (name, column) in enumerate(zip(names, columns, strict=True)):
                axes.text(-0.8, place, _label(name), ha="right", va="center", **style)
                axes.text(place, len(names) - 0.2, _label(column), ha="center", va="top", rotation=90, **style)
        else:
            axes.set(xlabel="predicted class", ylabel="true class")
        return _chart("Confusion matrix", axes)
