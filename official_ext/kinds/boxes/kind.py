"""Upright boxes, each with a class."""

import collections
import dataclasses
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from official_ext.kinds import box_geometry
from official_ext.kinds.base import Annotation, Kind, Writer, doubt, register
from official_ext.kinds.boxes import matching
from official_ext.kinds.boxes import review as reviewing
from official_ext.kinds.boxes.tile_merging import BoxMerger
from official_ext.kinds.canvas import Canvas, font
from official_ext.kinds.comparison import Comparison
from official_ext.kinds.fields import Arrays, Field
from official_ext.kinds.review import AuditedSplit, Suspicion
from official_ext.kinds.transforms import Tile, Transform
from official_ext.kinds.windows import TileMerger, Windows

_EDGE_SLACK = 1e-3


def _draw(canvas: Canvas, boxes: np.ndarray, labels: np.ndarray, remarks: Sequence[str]) -> None:
    pen, (width, height) = canvas.pen, canvas.image.size
    size = max(11, round(max(width, height) / 50))
    corners = np.nan_to_num(boxes).clip(0, 1) * [height - 1, width - 1, height - 1, width - 1]
    # The first boxes are the surest, so they go on top, and all names go over all frames.
    drawn = list(zip(corners.tolist(), map(int, labels), remarks, strict=True))[::-1]
    for (top, left, bottom, right), label, _ in drawn:
        frame = (left, top, max(left, right), max(top, bottom))
        pen.rectangle(frame, outline=canvas.color(label), width=max(2, size // 6))
    for (top, left, _, _), label, remark in drawn:
        text, color = f"{canvas.name(label)} {remark}".strip(), canvas.color(label)
        length, tall = font(size).getlength(text) + 4, round(size * 1.25)
        x, y = max(0, min(left, width - length)), top - tall if top >= tall else top
        pen.rectangle((x, y, x + length, y + tall), fill=color)
        is_light = np.dot(color, (0.299, 0.587, 0.114)) > 140
        pen.text((x + 2, y + tall / 2), text, "black" if is_light else "white", font(size), anchor="lm")
    found, counts = np.unique(labels, return_counts=True)
    for place in np.argsort(-counts, kind="stable"):
        canvas.tag(found[place], str(counts[place]))


@register("boxes")
@dataclasses.dataclass(frozen=True)
class Boxes(Kind):
    """Boxes are top, left, bottom and right, in fractions of the image.

    Attributes:
        min_visibility: `warp` drops a box with less of its area in view.
        per_box: Further labels with a row for each box, such as a track's id. They are dropped with it.
        overlapping_classes: For outputs that are suppressed across classes, the pairs that are exempt. None for
            those that are suppressed within each class only.
    """

    style = "marks"
    unit = "box"
    annotates = "boxes"
    has_scores = True

    min_visibility: float = 0.25
    per_box: Sequence[str] = ()
    overlapping_classes: Sequence[Sequence[int]] | None = dataclasses.field(default=None, compare=False, kw_only=True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "per_box", (self.per_box,) if isinstance(self.per_box, str) else tuple(self.per_box))

    @property
    def label_fields(self) -> dict[str, Field]:
        return {
            "boxes": Field("float", ("n", 4)),
            "classes": Field("int", ("n",)),
            "is_crowd": Field("bool", ("n",), required=False),
            "area": Field("number", ("n",), required=False),
            **dict.fromkeys(self.per_box, Field("any", ("n", ...))),
        }

    @property
    def output_fields(self) -> dict[str, Field]:
        return {
            "detection_boxes": Field("float", ("n", 4)),
            "detection_scores": Field("float", ("n",)),
            "detection_classes": Field("number", ("n",)),
            "num_detections": Field("number", required=False),
        }

    def check(self, example: Arrays) -> str | None:
        if problem := super().check(example):
            return problem
        boxes = np.asarray(example["boxes"])
        is_inside = (np.abs(boxes - 0.5) <= 0.5 + _EDGE_SLACK).all(axis=1)
        if (bad := boxes[~(is_inside & (boxes[:, :2] <= boxes[:, 2:]).all(axis=1))]).size:
            corners = ", ".join(f"{edge:.4g}" for edge in bad[0])
            return f"'boxes' has [{corners}]. Give top, left, bottom and right, in fractions of the image from 0 to 1."
        return None

    def defaults(self, example: Arrays) -> Arrays:
        boxes, (height, width) = np.asarray(example["boxes"]), example["image"].shape[:2]
        area = (box_geometry.areas(boxes) * height * width).astype(np.float32)
        return {"is_crowd": np.zeros(len(boxes), bool), "area": area}

    def count(self, example: Arrays) -> dict[int, int]:
        return collections.Counter(np.ravel(example["classes"]).tolist())

    def warp(self, example: Arrays, transform: Transform) -> Arrays:
        if not transform.moves:
            return {}
        whole = box_geometry.moved(example["boxes"], transform.matrix)
        boxes, kept = box_geometry.visible(whole, self.min_visibility, example.get("is_crowd", False))
        if isinstance(transform, Tile):  # Of an object larger than a tile, no tile shows much.
            most_in_view = np.minimum(whole[:, 2:] - whole[:, :2], 1).prod(axis=1)
            kept |= box_geometry.areas(boxes) > self.min_visibility * most_in_view
        kept |= box_geometry.areas(example["boxes"]) == 0  # Padding, which keeps the arrays' shapes.
        return {**{name: example[name][kept] for name in self.label_fields if name in example}, "boxes": boxes[kept]}

    def draw_labels(self, canvas: Canvas, example: Arrays) -> None:
        boxes = example["boxes"].reshape(-1, 4)
        _draw(canvas, boxes, example["classes"], [""] * len(boxes))

    def draw_outputs(self, canvas: Canvas, outputs: Arrays) -> None:
        boxes, scores, labels = matching.detections(outputs, canvas.min_score)
        _draw(canvas, boxes, labels, [f"{score:.2f}" for score in scores])
        if not len(boxes):
            canvas.notes.append(f"nothing scores {canvas.min_score:g} or more")

    def file_names(self, stem: str) -> list[str]:
        return ["predictions.json"]

    def write(self, writer: Writer, outputs: Arrays) -> None:
        """Rows as in COCO's results: `bbox` is left, top, width and height in pixels."""

        def rows() -> Iterator[dict[str, Any]]:
            for box, score, label in zip(*matching.detections(outputs, writer.min_score), strict=True):
                top, left, bottom, right = (box * [*writer.size, *writer.size]).round(2).tolist()
                yield {
                    "category": writer.class_name(int(label)),
                    **({"category_id": writer.class_ids[int(label)]} if writer.class_ids else {}),
                    "bbox": [left, top, round(right - left, 2), round(bottom - top, 2)],
                    "score": float(str(score)),  # The float32's shortest digits.
                }

        writer.json_rows(rows())

    def tile_merger(self, windows: Windows) -> TileMerger:
        return BoxMerger(windows, self.overlapping_classes)

    def annotate(self, outputs: Arrays, min_score: float) -> Annotation:
        """Every detection's doubt counts, by its score squared: many faint ones must not drown a few doubtful ones."""
        every = matching.detections(outputs).scores
        boxes, scores, labels = matching.detections(outputs, min_score)
        uncertainty = float(np.average(doubt(every), weights=every**2)) if (every**2).any() else 0.0
        return Annotation(uncertainty, list(zip(boxes.tolist(), map(int, labels), scores.tolist(), strict=True)))

    def compare(
        self, comparison: Comparison, expected: Arrays, found: Arrays, size: tuple[int, ...]
    ) -> Collection[str]:
        one, other = (matching.detections(each).in_pixels(size) for each in (expected, found))
        # Both ways, so that a box too many counts as well as a box too few.
        matching.find_twins(comparison, one, other)
        matching.find_twins(comparison, other, one)
        return self.output_fields.keys()

    def review(self, example: Arrays, outputs: Arrays) -> reviewing.BoxReview:
        return reviewing.review(example, outputs)

    def suspicions(self, reviews: Sequence[reviewing.BoxReview], split: AuditedSplit) -> Iterable[Suspicion]:
        return reviewing.suspicions(reviews, split)
