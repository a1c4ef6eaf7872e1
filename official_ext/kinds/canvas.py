"""What a kind draws on: a picture, and the tags that make its legend."""

import colorsys
import dataclasses
import functools
import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

Color = tuple[int, int, int]

_FIRST_COLORS = (
    "2f7fe0", "ff8c1a", "22b573", "e8384f", "a05de8", "ffd92e", "17c5d9", "f56fc1", "9c6b3f", "a6d934", "5c6f82",
    "0b4f9e",
)  # fmt: skip
_LONGEST_NAME = 32


def palette(n: int) -> np.ndarray:
    """uint8 [n, 3]. A class's colour depends on its index alone."""
    colors = [tuple(bytes.fromhex(code)) for code in _FIRST_COLORS[:n]]
    for index in range(len(colors), n):
        # Steps of the golden ratio keep neighbouring hues far apart.
        shade = colorsys.hsv_to_rgb(index * 0.618034 % 1, (0.85, 0.55)[index % 2], (0.95, 0.8, 0.62)[index % 3])
        colors.append(tuple(round(255 * part) for part in shade))
    return np.array(colors, np.uint8).reshape(n, 3)


@functools.cache
def font(size: int) -> Any:
    """Matplotlib's DejaVu Sans has the accents, Greek and Cyrillic that Pillow's own font lacks."""
    spec = importlib.util.find_spec("matplotlib")
    path = Path(spec.origin if spec and spec.origin else "").parent / "mpl-data/fonts/ttf/DejaVuSans.ttf"
    return ImageFont.truetype(path, size) if path.is_file() else ImageFont.load_default(size)


def thumbnail(picture: np.ndarray, side: int) -> np.ndarray:
    """An RGB picture with its longer side made `side`. A small one keeps its square pixels."""
    image = Image.fromarray(picture)
    zoom = side / max(image.size)
    size = (max(1, round(image.width * zoom)), max(1, round(image.height * zoom)))
    return np.asarray(image.resize(size, Image.Resampling.NEAREST if zoom >= 2 else Image.Resampling.BILINEAR))


class Tag(NamedTuple):
    """A class in the legend, with a remark such as its share, count or probability."""

    label: int
    remark: str = ""
    is_painted: bool = True


@dataclasses.dataclass
class Canvas:
    """One picture in the making. It may be smaller or larger than the image, so draw by fractions of it.

    Attributes:
        image: RGB, to draw on in place or to replace.
        min_score: Predictions that score less are left out.
        solid: Regions are to replace the picture in solid colours, as on a map.
        tags: The legend's classes, the most prominent first.
        notes: Further lines of the legend, as plain text.
    """

    image: Image.Image
    classes: Sequence[str]
    min_score: float = 0.25
    solid: bool = False
    tags: list[Tag] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)

    @property
    def pen(self) -> ImageDraw.ImageDraw:
        return ImageDraw.Draw(self.image)

    def color(self, label: int) -> Color:
        red, green, blue = palette(label + 1)[label].tolist()
        return red, green, blue

    def name(self, label: int) -> str:
        """A class's name, on one short line."""
        name = " ".join(str(self.classes[label]).split()) if label < len(self.classes) else str(label)
        name = name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 1] + "…"
        return f"class {name}" if name.isdecimal() else name

    def tag(self, label: int, remark: str = "", is_painted: bool = True) -> None:
        """Adds a class to the legend."""
        self.tags.append(Tag(int(label), remark, is_painted))
