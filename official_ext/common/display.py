"""How results show themselves: as a few lines of text and, in a notebook, with a picture."""

import base64
import contextlib
import html
import io
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageOps

MOST_PICTURES, MOST_BARS, MOST_NAMED = 8, 20, 10
_MOST_SCORES, _LONGEST_LABEL = 4, 28
_CELL, _CAPTION, _COLUMNS = 240, 18, 4
# A class may be called $x$.
_STYLE = {"text.parse_math": False, "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}

Picture = Image.Image | None
Points = Sequence[tuple[float, float | None]]


class Shown:
    """A result that a notebook shows as its `repr`, above its picture."""

    def picture(self) -> Picture:
        """None where there is nothing to draw."""
        raise NotImplementedError

    def _repr_html_(self) -> str:
        text = f"<pre>{html.escape(repr(self))}</pre>"
        if (picture := self.picture()) is None:
            return text
        picture.save(buffer := io.BytesIO(), "PNG")
        return f'{text}<img src="data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}">'


def printable(text: str) -> str:
    """Without the characters that would break a line or drive a terminal."""
    return "".join(character if character.isprintable() else "?" for character in text)


def some_names(names: Sequence[object], most: int = MOST_NAMED, is_partial: bool = False) -> str:
    """The first few, and how many more there are. A search that stopped early `is_partial`, and gives no number."""
    rest = " and more" if is_partial else f" and {len(names) - most:,} more"
    return ", ".join(map(str, names[:most])) + rest * (len(names) > most)


def table(rows: Sequence[Sequence[str]]) -> str:
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def headline(metrics: Mapping[str, Any]) -> list[str]:
    """The names of the first few defined scores that are not of one class or one term. Losses come last."""
    names = [name for name in metrics if "/" not in name and name != "num_examples" and metrics[name] is not None]
    return sorted(names, key=lambda name: "loss" in name)[:_MOST_SCORES]


def scores(metrics: Mapping[str, Any]) -> list[str]:
    """Those, each as `name=value`."""
    values = {name: metrics[name] for name in headline(metrics)}
    return [f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={value}" for name, value in values.items()]


def _label(text: str) -> str:
    return printable(text if len(text) <= _LONGEST_LABEL else "..." + text[3 - _LONGEST_LABEL :])


@contextlib.contextmanager
def _figure(width: float, height: float) -> Iterator[Any]:
    import matplotlib
    from matplotlib.figure import Figure

    # A name may have a glyph that the font lacks.
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore", category=UserWarning):
        yield Figure((width, height), dpi=100, layout="constrained")


def _drawn(figure: Any) -> Image.Image:
    figure.savefig(buffer := io.BytesIO(), format="png")
    return Image.open(buffer).convert("RGB")


def bars(title: str, values: Mapping[str, float | None]) -> Picture:
    """A bar for each defined value. Of too many, the lowest are drawn."""
    pairs = [(name, value) for name, value in values.items() if value is not None]
    if len(pairs) > MOST_BARS:
        title = f"{title}: the lowest {MOST_BARS} of {len(pairs):,}"
        pairs = sorted(pairs, key=lambda pair: pair[1])[:MOST_BARS]
    if not pairs:
        return None
    with _figure(6, 0.7 + 0.24 * len(pairs)) as figure:
        axes, (names, lengths) = figure.add_subplot(title=title), zip(*pairs, strict=True)
        drawn = axes.barh(range(len(pairs)), lengths, tick_label=list(map(_label, names)))
        axes.bar_label(
            drawn, [f"{each:.3f}" if isinstance(each, float) else f"{each:,}" for each in lengths], padding=3
        )
        axes.margins(x=0.15)
        axes.invert_yaxis()
        return _drawn(figure)


def curves(charts: Mapping[str, Mapping[str, Points]]) -> Picture:
    """Charts side by side, by title, each with its named lines over the steps."""
    kept = {title: {name: line for name, line in lines.items() if line} for title, lines in charts.items()}
    if not (kept := {title: lines for title, lines in kept.items() if lines}):
        return None
    with _figure(4 * len(kept), 2.6) as figure:
        for number, (title, lines) in enumerate(kept.items(), 1):
            axes = figure.add_subplot(1, len(kept), number, title=title, xlabel="step")
            for name, points in lines.items():
                axes.plot(*zip(*points, strict=True), label=_label(name), marker="." * (len(points) <= MOST_BARS))
            axes.legend(frameon=False)
        return _drawn(figure)


def sheet(pictures: Sequence[tuple[str, Path | Image.Image]]) -> Picture:
    """The first few pictures as thumbnails, each above its caption."""
    if not (shown := pictures[:MOST_PICTURES]):
        return None
    cells = []
    for _, source in shown:
        with Image.open(source) if isinstance(source, Path) else contextlib.nullcontext(source) as picture:
            cells.append(ImageOps.contain(picture.convert("RGB"), (_CELL - 4, _CELL)))
    height = max(cell.height for cell in cells) + _CAPTION
    page = Image.new("RGB", (_CELL * min(len(cells), _COLUMNS), height * math.ceil(len(cells) / _COLUMNS)), "white")
    for number, ((caption, _), cell) in enumerate(zip(shown, cells, strict=True)):
        left, top = _CELL * (number % _COLUMNS), height * (number // _COLUMNS)
        page.paste(cell, (left, top))
        ImageDraw.Draw(page).text((left, top + cell.height + 2), _label(caption), "black")
    return page
