"""A class for each pixel."""

import dataclasses
import io
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Self

import numpy as np
from PIL import Image

from official_ext.kinds.base import Annotation, Kind, Writer, doubt_among, register
from official_ext.kinds.canvas import Canvas, palette, thumbnail
from official_ext.kinds.fields import UNLABELLED, Arrays, Field
from official_ext.kinds.masks import review as reviewing
from official_ext.kinds.masks.tile_merging import MaskMerger, MaskRows
from official_ext.kinds.review import AuditedSplit, Suspicion
from official_ext.kinds.transforms import Transform, resize_mask, swap_classes
from official_ext.kinds.windows import TileMerger, Windows

_FIELDS = {"mask": Field("int", ("height", "width"))}
_FOREGROUND = "foreground_probability"
_OPACITY, _EDGE_ALPHA = 0.5, 220
_SAMPLES_A_SIDE = 128


def _pixel_counts(mask: np.ndarray) -> np.ndarray:
    return np.bincount(mask[mask >= 0].ravel())


def _tint(picture: Image.Image, mask: np.ndarray, count: int, clear: list[int]) -> None:
    labels = np.asarray(Image.fromarray(mask.astype(np.int32)).resize(picture.size, Image.Resampling.NEAREST))
    layer = np.zeros((count + 1, 4), np.uint8)  # The last row, which UNLABELLED picks, stays clear.
    layer[:-1] = np.insert(palette(count), 3, round(255 * _OPACITY), axis=1)
    layer[clear] = 0
    colors = layer[np.maximum(labels, UNLABELLED)]
    edges = np.zeros(labels.shape, bool)
    edges[1:] |= labels[1:] != labels[:-1]
    edges[:, 1:] |= labels[:, 1:] != labels[:, :-1]
    colors[edges & (colors[..., 3] > 0), 3] = _EDGE_ALPHA
    tint = Image.fromarray(colors)
    picture.paste(tint, mask=tint)


def pixel_values(class_ids: Sequence[int | str] | None, count: int) -> np.ndarray:
    """The value that each class is written as: the user's own code where the data had codes, or else its index."""
    has_codes = (
        class_ids and len(class_ids) >= count and all(type(each) is int and 0 <= each < 65_535 for each in class_ids)
    )
    return np.array(class_ids) if has_codes else np.arange(count)


def class_colors(class_ids: Sequence[int | str] | None, count: int) -> np.ndarray:
    """uint8 [count, 3]: the user's own colours where the data had colour masks, whose ids are `#rrggbb`."""
    colors = palette(count).copy()
    for index, each in enumerate((class_ids or ())[:count]):
        if re.fullmatch("#[0-9a-f]{6}", str(each)):
            colors[index] = list(bytes.fromhex(str(each)[1:]))
    return colors


def _uncertainty(outputs: Arrays) -> float:
    """The mean doubt over a grid of pixels. With no logits, the share of those that differ from their neighbour."""
    has_logits = np.ndim(outputs.get("logits", 0)) == 3
    values = outputs["logits" if has_logits else "mask"]
    values = values[:: -(-len(values) // _SAMPLES_A_SIDE), :: -(-values.shape[1] // _SAMPLES_A_SIDE)]
    if not has_logits:
        return float(sum(np.count_nonzero(np.diff(values, axis=axis)) for axis in (0, 1)) / (2 * values.size))
    odds = np.exp(values - values.max(axis=2, keepdims=True))
    return float(doubt_among(odds / odds.sum(axis=2, keepdims=True)).mean())


def _solid(mask: np.ndarray, count: int, side: int) -> Image.Image:
    table = np.concatenate([palette(count), np.full((1, 3), 255, np.uint8)])
    return Image.fromarray(thumbnail(table[np.maximum(mask.astype(np.int64), UNLABELLED)], side))


@register("mask")
@dataclasses.dataclass(frozen=True)
class Mask(Kind):
    """Label and output alike are class indices of the image's size. A label may be UNLABELLED.

    Attributes:
        threshold: Where the merged tiles' `foreground_probability` is cut. With None, the tiles' own masks decide.
    """

    threshold: float | None = dataclasses.field(default=None, compare=False, kw_only=True)

    style = "regions"
    unit = "labelled pixel"
    annotates = "masks"
    is_per_pixel = True

    @property
    def label_fields(self) -> dict[str, Field]:
        return _FIELDS

    def count(self, example: Arrays) -> dict[int, int]:
        counts = _pixel_counts(np.asarray(example["mask"]))
        return {int(label): int(counts[label]) for label in np.flatnonzero(counts)}

    def warp(self, example: Arrays, transform: Transform) -> Arrays:
        return {"mask": transform.pixels(example["mask"], UNLABELLED)}

    def swap_classes(self, example: Arrays, table: np.ndarray) -> Arrays:
        return {"mask": swap_classes(example["mask"], table)}

    def as_labels(self, outputs: Arrays, min_score: float) -> Arrays:
        return {"mask": outputs["mask"].astype(np.int16)}

    def draw_labels(self, canvas: Canvas, example: Arrays) -> None:
        """Pixels with no label are left as they are, and so is a class named `background`."""
        mask, counts = example["mask"], _pixel_counts(example["mask"])
        names = [str(name).strip("_").lower() for name in canvas.classes[: len(counts)]]
        clear = [label for label, name in enumerate(names) if name == "background"]
        if canvas.solid:
            canvas.image = _solid(mask, len(counts), max(canvas.image.size))
        else:
            _tint(canvas.image, mask, len(counts), clear)
        shares = counts / max(counts.sum(), 1)
        for label in np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)].tolist():
            canvas.tag(label, f"{shares[label]:.0%}" if shares[label] >= 0.01 else "<1%", label not in clear)

    def takes_threshold(self, output_names: Collection[str]) -> bool:
        return _FOREGROUND in output_names

    def at_threshold(self, outputs: Arrays, threshold: float) -> Arrays:
        return {"mask": (outputs[_FOREGROUND] > threshold).astype(np.int32)} if _FOREGROUND in outputs else {}

    def with_threshold(self, threshold: float) -> Self:
        return dataclasses.replace(self, threshold=threshold)

    def file_names(self, stem: str) -> list[str]:
        return [f"{stem}.png"]

    def write(self, writer: Writer, outputs: Arrays) -> None:
        """The pixels are the user's codes or the class indices. The palette has the user's colours, or ours."""
        mask = outputs["mask"]
        count = max(len(writer.classes), int(mask.max()) + 1)
        values = pixel_values(writer.class_ids, count)
        is_small = values.max() < 256
        picture = Image.fromarray(np.where(mask < 0, mask, values[mask]).astype(np.uint8 if is_small else np.uint16))
        if is_small:
            colors = palette(256).copy()
            colors[values] = class_colors(writer.class_ids, len(values))
            picture.putpalette(colors.tobytes())
        picture.save(content := io.BytesIO(), "PNG")
        writer.file(".png", content.getvalue())

    def annotate(self, outputs: Arrays, min_score: float) -> Annotation:
        return Annotation(_uncertainty(outputs), mask=outputs["mask"])

    def enlarge(self, outputs: Arrays, size: Sequence[int]) -> Arrays:
        """Only the mask is enlarged."""
        return {**outputs, "mask": resize_mask(outputs["mask"], size)}

    def tile_merger(self, windows: Windows) -> TileMerger:
        return MaskMerger(windows, self.threshold)

    def row_merger(self, windows: Windows) -> Callable[[int, Arrays], Arrays | None]:
        return MaskRows(windows, self.threshold).add

    def from_tile(self, outputs: Arrays, gaps: np.ndarray, inner: tuple[slice, slice]) -> np.ndarray:
        return np.where(gaps[inner], UNLABELLED, outputs["mask"][inner])

    def as_outputs(self, mask: np.ndarray) -> Arrays:
        return {"mask": mask}

    def review(self, example: Arrays, outputs: Arrays) -> reviewing.MaskReview:
        return reviewing.review(example, outputs)

    def suspicions(self, reviews: Sequence[reviewing.MaskReview], split: AuditedSplit) -> Iterable[Suspicion]:
        return reviewing.suspicions(reviews, split)
