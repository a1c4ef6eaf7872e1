"""Pictures of predictions and of labels. It needs no TensorFlow."""

import colorsys
import functools
import importlib.util
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

Color = tuple[int, int, int]

_FIRST_COLORS = (
    "2f7fe0", "ff8c1a", "22b573", "e8384f", "a05de8", "ffd92e", "17c5d9", "f56fc1", "9c6b3f", "a6d934", "5c6f82",
    "0b4f9e",
)  # fmt: skip
_WHITE = (255, 255, 255)
_MASK_OPACITY = 0.5
_SMALLEST_WITH_LEGEND = 320
_MOST_IN_LEGEND = 24
_TOP_CLASSES = 3
_LONGEST_NAME = 32


class _Entry(NamedTuple):
    color: Color
    text: str


def palette(n: int) -> np.ndarray:
    """uint8 [n, 3]. A class's colour depends on its index alone."""
    colors = [tuple(bytes.fromhex(code)) for code in _FIRST_COLORS[:n]]
    for index in range(len(colors), n):
        # Steps of the golden ratio keep neighbouring hues far apart.
        shade = colorsys.hsv_to_rgb(index * 0.618034 % 1, (0.85, 0.55)[index % 2], (0.95, 0.8, 0.62)[index % 3])
        colors.append(tuple(round(255 * part) for part in shade))
    return np.array(colors, np.uint8).reshape(n, 3)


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


@functools.cache
def _font(size: int) -> Any:
    """Matplotlib's DejaVu Sans has the accents, Greek and Cyrillic that Pillow's own font lacks."""
    spec = importlib.util.find_spec("matplotlib")
    path = Path(spec.origin if spec and spec.origin else "").parent / "mpl-data/fonts/ttf/DejaVuSans.ttf"
    return ImageFont.truetype(path, size) if path.is_file() else ImageFont.load_default(size)


def _text_size(canvas: Image.Image) -> int:
    return max(11, round(max(canvas.size) / 50))


def _entry(index: int, classes: Sequence[str], remark: str) -> _Entry:
    name = " ".join(str(classes[index]).split()) if index < len(classes) else str(index)
    name = name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 1] + "…"
    name = f"class {name}" if name.isdecimal() else name
    red, green, blue = palette(index + 1)[index].tolist()
    return _Entry((red, green, blue), f"{name} {remark}".strip())


def _paint_mask(canvas: Image.Image, mask: np.ndarray, classes: Sequence[str]) -> list[_Entry]:
    """A class named `background`, and pixels with no label, are left as they are."""
    counts = np.bincount(mask[mask >= 0].ravel())
    labels = np.asarray(Image.fromarray(mask.astype(np.int32)).resize(canvas.size, Image.Resampling.NEAREST))
    layer = np.zeros((len(counts) + 1, 4), np.uint8)  # The last row, which -1 picks, stays clear.
    layer[:-1] = np.insert(palette(len(counts)), 3, round(255 * _MASK_OPACITY), axis=1)
    clear = [index for index, name in enumerate(classes[: len(counts)]) if str(name).strip("_").lower() == "background"]
    layer[clear] = 0
    colors = layer[np.maximum(labels, -1)]
    edges = np.zeros(labels.shape, bool)
    edges[1:] |= labels[1:] != labels[:-1]
    edges[:, 1:] |= labels[:, 1:] != labels[:, :-1]
    colors[edges & (colors[..., 3] > 0), 3] = 220
    tint = Image.fromarray(colors)
    canvas.paste(tint, mask=tint)
    shares = counts / max(counts.sum(), 1)
    entries = []
    for index in np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)].tolist():
        entry = _entry(index, classes, f"({shares[index]:.0%})" if shares[index] >= 0.01 else "(<1%)")
        entries.append(entry._replace(color=_WHITE) if index in clear else entry)
    return entries


def _paint_boxes(
    canvas: Image.Image, boxes: np.ndarray, labels: np.ndarray, remarks: Sequence[str], classes: Sequence[str]
) -> list[_Entry]:
    pen, size = ImageDraw.Draw(canvas), _text_size(canvas)
    font, (width, height) = _font(size), canvas.size
    corners = np.nan_to_num(boxes).clip(0, 1) * [height - 1, width - 1, height - 1, width - 1]
    tags = [_entry(int(label), classes, remark) for label, remark in zip(labels, remarks, strict=True)]
    # The first boxes are the surest, so they go on top, and all names go over all frames.
    drawn = list(zip(corners.tolist(), tags, strict=True))[::-1]
    for (top, left, bottom, right), tag in drawn:
        pen.rectangle((left, top, max(left, right), max(top, bottom)), outline=tag.color, width=max(2, size // 6))
    for (top, left, _, _), tag in drawn:
        length, tall = font.getlength(tag.text) + 4, round(size * 1.25)
        x, y = max(0, min(left, width - length)), top - tall if top >= tall else top
        pen.rectangle((x, y, x + length, y + tall), fill=tag.color)
        is_light = np.dot(tag.color, (0.299, 0.587, 0.114)) > 140
        pen.text((x + 2, y + tall / 2), tag.text, "black" if is_light else "white", font, anchor="lm")
    found, counts = np.unique(labels, return_counts=True)
    return [_entry(int(found[place]), classes, f"({counts[place]})") for place in np.argsort(-counts, kind="stable")]


def _with_legend(canvas: Image.Image, entries: list[_Entry]) -> Image.Image:
    if len(entries) > _MOST_IN_LEGEND:
        entries = [*entries[:_MOST_IN_LEGEND], _Entry(_WHITE, f"and {len(entries) - _MOST_IN_LEGEND} more")]
    size = max(13, round(max(canvas.size) / 60))
    font, gap, line = _font(size), size // 2, round(size * 1.5)
    lengths = [size + gap + round(font.getlength(entry.text)) for entry in entries]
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
        pen.text((x + size + gap, y + size / 2), entry.text, "black", font, anchor="lm")
    return sheet


def _paint(
    canvas: Image.Image, outputs: Mapping[str, np.ndarray], classes: Sequence[str], min_score: float
) -> list[_Entry]:
    """Draws on the canvas, and returns the legend."""
    if "mask" in outputs:
        return _paint_mask(canvas, outputs["mask"], classes)
    if "detection_boxes" in outputs:
        scores = outputs["detection_scores"]
        kept = np.flatnonzero(scores[: int(outputs.get("num_detections", len(scores)))] >= min_score)
        remarks = [f"{score:.2f}" for score in scores[kept]]
        entries = _paint_boxes(
            canvas, outputs["detection_boxes"][kept], outputs["detection_classes"][kept], remarks, classes
        )
        return entries or [_Entry(_WHITE, f"nothing scores {min_score:g} or more")]
    if "boxes" in outputs:
        boxes = outputs["boxes"].reshape(-1, 4)
        return _paint_boxes(canvas, boxes, outputs["classes"], [""] * len(boxes), classes)
    if "probs" in outputs:
        probs = outputs["probs"]
        return [_entry(int(i), classes, f"({probs[i]:.0%})") for i in np.argsort(-probs, kind="stable")[:_TOP_CLASSES]]
    return [_entry(int(outputs["label"]), classes, "")]


def can_draw(outputs: Mapping[str, Any]) -> bool:
    """Whether one image's outputs, or labels, are of a kind that `draw` knows."""
    ranks = {name: np.ndim(value) for name, value in outputs.items()}
    if "mask" in ranks:
        return ranks["mask"] == 2 and np.asarray(outputs["mask"]).dtype.kind in "biu"
    if "detection_boxes" in ranks:
        return ranks.get("detection_scores") == ranks.get("detection_classes") == 1
    if "boxes" in ranks:
        return ranks.get("classes") == 1
    return ranks["probs"] == 1 if "probs" in ranks else ranks.get("label") == 0


def draw(
    image: np.ndarray,
    outputs: Mapping[str, Any],
    classes: Sequence[str],
    min_score: float = 0.25,
    legend: bool = True,
) -> np.ndarray:
    """One image with its prediction or its labels, as uint8 RGB. Unknown keys give the plain picture.

    Args:
        outputs: A prediction (`mask`, `detection_*` or `probs`) or an example (`mask`, `boxes` with `classes`,
            or `label`), with no batch axis.
        legend: Adds a strip of class names below, enlarges a small image to suit it, and puts a raster
            beside its classes. Without it the result has the image's size, and a classification has nothing to show.
    """
    image = np.asarray(image)
    plain = picture(image)
    if not can_draw(outputs):
        return plain
    original = Image.fromarray(plain)
    if legend and (zoom := -(-_SMALLEST_WITH_LEGEND // max(original.size))) > 1:
        original = original.resize((original.width * zoom, original.height * zoom), Image.Resampling.NEAREST)
    # A stretched raster's own colours would pass for classes, so they go beside the map.
    is_map = "mask" in outputs and image.dtype != np.uint8
    canvas = original.convert("L").point(lambda grey: 96 + grey // 2).convert("RGB") if is_map else original
    entries = _paint(canvas, {name: np.asarray(value) for name, value in outputs.items()}, classes, min_score)
    if legend and is_map:
        canvas = Image.fromarray(np.hstack([np.asarray(original), np.asarray(canvas)]))
    return np.array(_with_legend(canvas, entries) if legend and entries else canvas)
