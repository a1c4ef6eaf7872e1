"""Pictures of predictions and of labels. It needs no TensorFlow."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from official_ext.kinds import Canvas
from official_ext.kinds.canvas import Color, font
from official_ext.kinds.canvas import palette as palette
from official_ext.kinds.dispatch import Overlay

_WHITE = (255, 255, 255)
_SMALLEST_WITH_LEGEND = 320
_MOST_IN_LEGEND = 24
_LEGEND_ALPHA = 215


class _Entry(NamedTuple):
    color: Color
    text: str


def shown_bands(count: int) -> list[int]:
    """The bands to show as red, green and blue. Twelve or thirteen are taken for Sentinel-2's."""
    return [3, 2, 1] if count in (12, 13) else [0, 1, 2] if count >= 3 else [0, 0, 0]


def picture(image: np.ndarray) -> np.ndarray:
    """uint8 RGB: a photograph as it is; three bands of a raster, stretched, with its gaps black."""
    image = np.atleast_3d(image)
    count = image.shape[2]
    if image.dtype == np.uint8 and count == 3:
        return image
    bands = image[..., shown_bands(count)].astype(np.float32)
    valid = np.asarray(np.isfinite(bands).all(axis=2))
    if not valid.any():
        return np.zeros(bands.shape, np.uint8)
    low, high = np.percentile(bands[valid], [2, 98], axis=0)
    stretched = (np.where(valid[..., None], bands, low) - low) / np.maximum(high - low, 1e-12)
    return np.rint(255 * stretched.clip(0, 1)).astype(np.uint8)


def _legible(image: Image.Image) -> Image.Image:
    zoom = -(-_SMALLEST_WITH_LEGEND // max(image.size))
    return image.resize((image.width * zoom, image.height * zoom), Image.Resampling.NEAREST)


def _legend(canvas: Canvas) -> list[_Entry]:
    entries = [
        _Entry(canvas.color(label) if is_painted else _WHITE, canvas.name(label) + (f" ({remark})" if remark else ""))
        for label, remark, is_painted in canvas.tags
    ]
    return entries + [_Entry(_WHITE, note) for note in canvas.notes]


def _with_legend(canvas: Image.Image, entries: list[_Entry]) -> Image.Image:
    if len(entries) > _MOST_IN_LEGEND:
        entries = [*entries[:_MOST_IN_LEGEND], _Entry(_WHITE, f"and {len(entries) - _MOST_IN_LEGEND} more")]
    size = max(13, round(max(canvas.size) / 60))
    face, gap, line = font(size), size // 2, round(size * 1.5)
    lengths = [size + gap + round(face.getlength(entry.text)) for entry in entries]
    width = max(canvas.width, max(lengths) + 2 * gap)
    places, x, y = [], gap, canvas.height + gap
    for length in lengths:
        if x + length > width - gap:
            x, y = gap, y + line
        places.append((x, y))
        x += length + 3 * gap
    sheet = Image.new("RGB", (width, y + size + gap + 1), "white")
    sheet.paste(canvas)
    pen = ImageDraw.Draw(sheet)
    for (x, y), entry in zip(places, entries, strict=True):
        pen.rectangle((x, y, x + size, y + size), fill=entry.color, outline="silver")
        pen.text((x + size + gap, y + size / 2), entry.text, "black", face, anchor="lm")
    return sheet


def draw(
    image: np.ndarray,
    outputs: Overlay | Mapping[str, Any],
    classes: Sequence[str],
    min_score: float = 0.25,
    legend: bool = True,
) -> np.ndarray:
    """One image with its prediction or its labels, as uint8 RGB. What no kind draws gives the plain picture.

    Args:
        outputs: An overlay, or the arrays of a task that declares no kinds, with no batch axis.
        legend: Adds a strip of class names below, enlarges a small image to suit it, and puts a raster
            beside its classes. Without it the result has the image's size, and a classification has nothing to show.
    """
    image = np.asarray(image)
    plain, overlay = picture(image), outputs if isinstance(outputs, Overlay) else Overlay.recognised(outputs)
    if overlay.style is None:
        return plain
    original = _legible(Image.fromarray(plain)) if legend else Image.fromarray(plain)
    # A stretched raster's own colours would pass for classes, so they go beside the map.
    is_map = overlay.style == "regions" and image.dtype != np.uint8
    under = original.convert("L").point(lambda grey: 96 + grey // 2).convert("RGB") if is_map else original
    overlay.draw(canvas := Canvas(under, classes, min_score))
    drawn, entries = canvas.image, _legend(canvas)
    if legend and is_map:
        drawn = Image.fromarray(np.hstack([np.asarray(original), np.asarray(drawn)]))
    return np.array(_with_legend(drawn, entries) if legend and entries else drawn)


def draw_frame(
    image: np.ndarray, paint: Callable[[Canvas], None], classes: Sequence[str], min_score: float
) -> np.ndarray:
    """As `draw`, for a video. Its frames have one size, so the legend lies over the foot of the picture."""
    paint(canvas := Canvas(_legible(Image.fromarray(image)), classes, min_score))
    drawn, (width, height) = canvas.image, canvas.image.size
    if entries := _legend(canvas):
        sheet = _with_legend(drawn, entries)
        strip = sheet.crop((0, height, width, min(sheet.height, height + height // 4)))
        drawn.paste(strip, (0, height - strip.height), Image.new("L", strip.size, _LEGEND_ALPHA))
    return np.asarray(drawn)
