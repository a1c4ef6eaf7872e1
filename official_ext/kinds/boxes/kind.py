"""Objects: each has an upright box, a class, and any further fields."""

import collections
import dataclasses
import functools
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from official_ext.common.errors import UserError
from official_ext.kinds import box_geometry
from official_ext.kinds.base import Annotation, Kind, Writer, doubt, name_of, register
from official_ext.kinds.boxes import matching
from official_ext.kinds.boxes import review as reviewing
from official_ext.kinds.boxes.tile_merging import BoxMerger
from official_ext.kinds.canvas import Canvas, font
from official_ext.kinds.comparison import Comparison
from official_ext.kinds.fields import Arrays, Field
from official_ext.kinds.instances import (
    AREA,
    BOXES,
    CLASSES,
    IS_CROWD,
    SCORES,
    TRACK_ID,
    Attribute,
    FieldKind,
    Instances,
)
from official_ext.kinds.review import AuditedSplit, Suspicion
from official_ext.kinds.transforms import Tile, Transform
from official_ext.kinds.windows import TileMerger, Windows

_EDGE_SLACK = 1e-3
# In a teacher's labels: the share of its threshold from which a detection is doubtful, and the IoU of a repeat.
_DOUBTFUL, _SAME_OBJECT = 0.6, 0.3
_BUILT_IN = (BOXES, CLASSES, IS_CROWD, AREA)


def _draw(canvas: Canvas, objects: Instances, remarks: Sequence[str]) -> None:
    boxes, labels = objects["boxes"].reshape(-1, 4), objects["classes"]
    pen, (width, height) = canvas.pen, canvas.image.size
    size = max(11, round(max(width, height) / 50))
    corners = np.nan_to_num(boxes).clip(0, 1) * [height - 1, width - 1, height - 1, width - 1]
    given = (kind.frames(objects[name]) for name, kind in objects.kinds.items())
    polygons = next((np.nan_to_num(own) * (height, width) for own in given if own is not None), None)
    # The first boxes are the surest, so they go on top, and all names go over all frames.
    for row in reversed(range(len(objects))):
        (top, left, bottom, right), color = corners[row].tolist(), canvas.color(int(labels[row]))
        if polygons is None:
            pen.rectangle((left, top, max(left, right), max(top, bottom)), outline=color, width=max(2, size // 6))
        else:
            ring = polygons[row][[*range(len(polygons[row])), 0, 1]]
            pen.line(ring[:, ::-1].ravel().tolist(), color, max(2, size // 6), "curve")
            corners[row, :2] = ring[ring[:, 0].argmin()].clip(0)
    for (top, left, _, _), label, remark in list(zip(corners.tolist(), map(int, labels), remarks, strict=True))[::-1]:
        text, color = f"{canvas.name(label)} {remark}".strip(), canvas.color(label)
        length, tall = font(size).getlength(text) + 4, round(size * 1.25)
        x, y = max(0, min(left, width - length)), top - tall if top >= tall else top
        pen.rectangle((x, y, x + length, y + tall), fill=color)
        is_light = np.dot(color, (0.299, 0.587, 0.114)) > 140
        pen.text((x + 2, y + tall / 2), text, "black" if is_light else "white", font(size), anchor="lm")
    for kind in objects.kinds.values():
        kind.draw(canvas, objects)
    found, counts = np.unique(labels, return_counts=True)
    for place in np.argsort(-counts, kind="stable"):
        canvas.tag(found[place], str(counts[place]))


@register("boxes")
@dataclasses.dataclass(frozen=True)
class Boxes(Kind):
    """Boxes are top, left, bottom and right, in fractions of the image.

    Attributes:
        min_visibility: `warp` drops a box with less of its area in view.
        per_box: The names of further labels that are each an `Attribute`, such as a track's id.
        fields: The kinds of the further labels or outputs that have a row for each object.
        overlapping_classes: For outputs that are suppressed across classes, the pairs that are exempt. None for
            those that are suppressed within each class only.
    """

    style = "marks"
    unit = "box"
    annotates = "boxes"
    has_scores = has_objects = True

    min_visibility: float = 0.25
    per_box: Sequence[str] = ()
    fields: Sequence[FieldKind] = dataclasses.field(default=(), kw_only=True)
    overlapping_classes: Sequence[Sequence[int]] | None = dataclasses.field(default=None, compare=False, kw_only=True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "per_box", (self.per_box,) if isinstance(self.per_box, str) else tuple(self.per_box))
        if not isinstance(self.fields, list | tuple) or not all(isinstance(each, FieldKind) for each in self.fields):
            raise UserError(f"`fields` is a list of field kinds, such as [kinds.Points('tip')], not {self.fields!r}.")
        object.__setattr__(self, "fields", tuple(self.fields))
        taken = [kind.name for kind in (*self._label_kinds, SCORES)]
        if name := next((kind.name for kind in self.fields if taken.count(kind.name) > 1), None):
            raise UserError(f"The objects already have a field called '{name}'. Choose another name.")

    @functools.cached_property
    def _label_kinds(self) -> tuple[FieldKind, ...]:
        return (*map(Attribute, self.per_box), *_BUILT_IN, *self.fields)

    @property
    def further_fields(self) -> Sequence[FieldKind]:
        return self.fields

    def stored_settings(self) -> dict[str, Any]:
        settings = {name: value for name, value in super().stored_settings().items() if name != "fields"}
        fields = [{"kind": name_of(kind), "settings": dataclasses.asdict(kind)} for kind in self.fields]
        return {**settings, "fields": fields} if fields else settings

    def instances(self, example: Arrays) -> Instances:
        """An example's objects. `{**example, **objects.arrays}` puts them back."""
        kinds = self._label_kinds
        return Instances({kind.name: example[kind.name] for kind in kinds if kind.name in example}, kinds)

    def detections(self, outputs: Arrays, min_score: float | None = None) -> Instances:
        # A track keeps its object through the frames in which it scores less.
        return matching.detections(outputs, None if TRACK_ID in self.fields else min_score, self.fields)

    @property
    def label_fields(self) -> dict[str, Field]:
        return {
            "boxes": Field("float", ("n", 4)),
            "classes": Field("int", ("n",)),
            "is_crowd": Field("bool", ("n",), required=False),
            "area": Field("number", ("n",), required=False),
            **dict.fromkeys(self.per_box, Field("any", ("n", ...))),
            **{kind.name: kind.array for kind in self.fields},
        }

    @property
    def output_fields(self) -> dict[str, Field]:
        return {
            "detection_boxes": Field("float", ("n", 4)),
            "detection_scores": Field("float", ("n",)),
            "detection_classes": Field("number", ("n",)),
            "num_detections": Field("number", required=False),
            **{kind.output_name: kind.array for kind in self.fields},
        }

    def check(self, example: Arrays) -> str | None:
        if problem := super().check(example):
            return problem
        boxes = np.asarray(example["boxes"])
        is_inside = (np.abs(boxes - 0.5) <= 0.5 + _EDGE_SLACK).all(axis=1)
        if (bad := boxes[~(is_inside & (boxes[:, :2] <= boxes[:, 2:]).all(axis=1))]).size:
            corners = ", ".join(f"{edge:.4g}" for edge in bad[0])
            return f"'boxes' has [{corners}]. Give top, left, bottom and right, in fractions of the image from 0 to 1."
        problems = (kind.check(np.asarray(example[kind.name])) for kind in self.fields if kind.name in example)
        return next(filter(None, problems), None)

    def defaults(self, example: Arrays) -> Arrays:
        boxes, (height, width) = np.asarray(example["boxes"]), example["image"].shape[:2]
        area = (box_geometry.areas(boxes) * height * width).astype(np.float32)
        return {"is_crowd": np.zeros(len(boxes), bool), "area": area}

    def count(self, example: Arrays) -> dict[int, int]:
        return collections.Counter(np.ravel(example["classes"]).tolist())

    def warp(self, example: Arrays, transform: Transform) -> Arrays:
        if not transform.moves:  # Only a field of pixels changes.
            return {own.name: own.warp(example[own.name], transform) for own in self.fields if own.name in example}
        objects = self.instances(example).warp(transform)
        whole = objects["boxes"]
        boxes, kept = box_geometry.visible(whole, self.min_visibility, objects.is_crowd)
        if isinstance(transform, Tile):  # Of an object larger than a tile, no tile shows much.
            most_in_view = np.minimum(whole[:, 2:] - whole[:, :2], 1).prod(axis=1)
            kept |= box_geometry.areas(boxes) > self.min_visibility * most_in_view
        kept |= box_geometry.areas(example["boxes"]) == 0  # Padding, which keeps the arrays' shapes.
        return objects[kept].clip().arrays

    def swap_classes(self, example: Arrays, table: np.ndarray) -> Arrays:
        return self.instances(example).swap_classes(table).arrays

    def draw_labels(self, canvas: Canvas, example: Arrays) -> None:
        objects = self.instances(example)
        _draw(canvas, objects, [""] * len(objects))

    def draw_outputs(self, canvas: Canvas, outputs: Arrays) -> None:
        objects = self.detections(outputs, canvas.min_score)
        if TRACK_ID in self.fields:
            _draw(canvas, objects, [f"#{each}" for each in objects[TRACK_ID.name]])
            return
        _draw(canvas, objects, [f"{score:.2f}" for score in objects["scores"]])
        if not len(objects):
            canvas.notes.append(f"nothing scores {canvas.min_score:g} or more")

    def confident(self, outputs: Arrays, min_score: float, pads: bool) -> Arrays:
        return matching.confident(outputs, min_score, pads)

    def is_at_limit(self, outputs: Arrays, min_score: float) -> bool:
        rows = len(outputs["detection_scores"])
        return "num_detections" in outputs and 0 < len(self.detections(outputs, min_score)) == rows

    def file_names(self, stem: str) -> list[str]:
        return ["predictions.json"]

    def write(self, writer: Writer, outputs: Arrays) -> None:
        """Rows as in COCO's results: `bbox` is left, top, width and height in pixels. Each field adds its own."""
        objects = self.detections(outputs, writer.min_score)

        def rows() -> Iterator[dict[str, Any]]:
            for row, box in enumerate(objects["boxes"]):
                label, score = objects["classes"][row], objects["scores"][row]
                top, left, bottom, right = (box * [*writer.size, *writer.size]).round(2).tolist()
                entries = {
                    "category": writer.class_name(int(label)),
                    **({"category_id": writer.class_ids[int(label)]} if writer.class_ids else {}),
                    "bbox": [left, top, round(right - left, 2), round(bottom - top, 2)],
                    "score": float(str(score)),  # The float32's shortest digits.
                }
                for kind in self.fields:
                    entries.update(kind.to_json(objects[kind.name][row], writer.size))
                yield entries

        writer.json_rows(rows())

    def tile_merger(self, windows: Windows) -> TileMerger:
        return BoxMerger(windows, self.overlapping_classes, self.fields)

    def annotate(self, outputs: Arrays, min_score: float) -> Annotation:
        """Every detection's doubt counts, by its score squared: many faint ones must not drown a few doubtful ones."""
        every, objects = self.detections(outputs)["scores"], self.detections(outputs, min_score)
        uncertainty = float(np.average(doubt(every), weights=every**2)) if (every**2).any() else 0.0
        boxes = zip(objects["boxes"].tolist(), map(int, objects["classes"]), objects["scores"].tolist(), strict=True)
        return Annotation(uncertainty, list(boxes), instances=objects)

    def as_labels(self, outputs: Arrays, min_score: float) -> Arrays:
        """A doubtful detection becomes a crowd, and so is taught neither as an object nor as background."""
        found = self.detections(outputs, _DOUBTFUL * min_score)
        found = found[box_geometry.areas(found["boxes"]) > 0]
        is_sure = found["scores"] >= min_score
        overlaps = box_geometry.iou(found["boxes"], found["boxes"][is_sure], np.zeros(is_sure.sum(), bool))
        # A second box on a sure object stays background.
        found = found.with_field(IS_CROWD, ~is_sure)[is_sure | (overlaps.max(axis=1, initial=0) < _SAME_OBJECT)]
        labels = {name: kind.as_label(found[name]) for name, kind in found.kinds.items() if name != SCORES.name}
        return {**labels, "boxes": labels["boxes"].clip(0, 1), "classes": labels["classes"].astype(np.int64)}

    def compare(
        self, comparison: Comparison, expected: Arrays, found: Arrays, size: tuple[int, ...]
    ) -> Collection[str]:
        one, other = self.detections(expected), self.detections(found)
        # Both ways, so that a box too many counts as well as a box too few.
        matching.find_twins(comparison, one, other, size, self.fields)
        matching.find_twins(comparison, other, one, size, self.fields)
        return self.output_fields.keys()

    def review(self, example: Arrays, outputs: Arrays) -> reviewing.BoxReview:
        return reviewing.review(example, outputs, self.fields)

    def suspicions(self, reviews: Sequence[reviewing.BoxReview], split: AuditedSplit) -> Iterable[Suspicion]:
        return reviewing.suspicions(reviews, split)
