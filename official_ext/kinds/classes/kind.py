"""One class for the whole image, or any number of them."""

import collections
import dataclasses
import json
from collections.abc import Collection, Iterable, Sequence
from typing import Self

import numpy as np

from official_ext.kinds.base import Annotation, Kind, Writer, doubt, doubt_among, register
from official_ext.kinds.canvas import Canvas
from official_ext.kinds.classes import review as reviewing
from official_ext.kinds.comparison import TOLERANCE, Comparison
from official_ext.kinds.fields import Arrays, Field
from official_ext.kinds.review import AuditedSplit, Suspicion
from official_ext.kinds.transforms import Transform, swap_classes

_LABEL_FIELDS = {"label": Field("int")}
_DRAWN, _WRITTEN = 3, 5


def _likeliest(probs: np.ndarray, count: int) -> list[int]:
    return np.argsort(-probs, kind="stable")[:count].tolist()


@register("class")
@dataclasses.dataclass(frozen=True)
class Class(Kind):
    """The label is an index into the classes, and the output is each class's probability."""

    style = "caption"
    unit = "labelled image"
    annotates = "one class an image"
    wants_embeddings = True

    @property
    def label_fields(self) -> dict[str, Field]:
        return _LABEL_FIELDS

    @property
    def output_fields(self) -> dict[str, Field]:
        return {"probs": Field("float", ("classes",))}

    def count(self, example: Arrays) -> dict[int, int]:
        return collections.Counter(np.ravel(example["label"]).tolist())

    def warp(self, example: Arrays, transform: Transform) -> Arrays:
        return {}

    def swap_classes(self, example: Arrays, table: np.ndarray) -> Arrays:
        return {"label": swap_classes(example["label"], table)}

    def draw_labels(self, canvas: Canvas, example: Arrays) -> None:
        canvas.tag(int(example["label"]))

    def draw_outputs(self, canvas: Canvas, outputs: Arrays) -> None:
        for label in _likeliest(outputs["probs"], _DRAWN):
            canvas.tag(label, f"{outputs['probs'][label]:.0%}")

    def file_names(self, stem: str) -> list[str]:
        return ["predictions.csv"]

    def write(self, writer: Writer, outputs: Arrays) -> None:
        cells = {}
        for rank, label in enumerate(_likeliest(outputs["probs"], _WRITTEN), 1):
            ending = f"_{rank}" if rank > 1 else ""
            cells[f"class{ending}"] = writer.class_name(label)
            cells[f"score{ending}"] = f"{outputs['probs'][label]:.6f}"
        writer.csv_row(cells)

    def annotate(self, outputs: Arrays, min_score: float) -> Annotation:
        return Annotation(float(doubt_among(outputs["probs"])), classes=_likeliest(outputs["probs"], 1))

    def as_labels(self, outputs: Arrays, min_score: float) -> Arrays:
        return {"label": np.asarray(np.argmax(outputs["probs"]), np.int64)}

    def is_wrong(self, example: Arrays, outputs: Arrays) -> bool:
        return int(np.argmax(outputs["probs"])) != int(example["label"])

    def review(self, example: Arrays, outputs: Arrays) -> reviewing.ClassReview:
        return reviewing.ClassReview(np.array([int(example["label"])]), outputs["probs"].copy())

    def suspicions(self, reviews: Sequence[reviewing.ClassReview], split: AuditedSplit) -> Iterable[Suspicion]:
        return reviewing.of_one_class(reviews, split)


_MULTI_LABEL_FIELDS = {"labels": Field("bool", ("classes",))}
# With more classes, predictions.csv has no column for each.
_MOST_COLUMNS = 1000


def _found(outputs: Arrays) -> list[int]:
    """The predicted classes, the likeliest first."""
    return sorted(np.flatnonzero(outputs["labels"]).tolist(), key=lambda label: -outputs["probs"][label])


@register("multi_label")
@dataclasses.dataclass(frozen=True)
class MultiLabel(Kind):
    """`labels` says of each class whether the image has it. The outputs add each class's own probability.

    Attributes:
        threshold: The probability above which the outputs' `labels` is 1.
    """

    threshold: float = dataclasses.field(default=0.5, compare=False)

    style = "caption"
    unit = "label"
    annotates = "several classes an image"
    wants_embeddings = True

    @property
    def label_fields(self) -> dict[str, Field]:
        return _MULTI_LABEL_FIELDS

    @property
    def output_fields(self) -> dict[str, Field]:
        return {"probs": Field("float", ("classes",)), "labels": Field("int", ("classes",))}

    def count(self, example: Arrays) -> dict[int, int]:
        return dict.fromkeys(np.flatnonzero(example["labels"]).tolist(), 1)

    def warp(self, example: Arrays, transform: Transform) -> Arrays:
        return {}

    def swap_classes(self, example: Arrays, table: np.ndarray) -> Arrays:
        labels = example["labels"].copy()
        labels[table] = example["labels"][: len(table)]
        return {"labels": labels}

    def draw_labels(self, canvas: Canvas, example: Arrays) -> None:
        for label in np.flatnonzero(example["labels"]).tolist():
            canvas.tag(label)

    def draw_outputs(self, canvas: Canvas, outputs: Arrays) -> None:
        for label in _found(outputs):
            canvas.tag(label, f"{outputs['probs'][label]:.0%}")
        if not outputs["labels"].any():
            canvas.notes.append("no class is above the threshold")

    def takes_threshold(self, output_names: Collection[str]) -> bool:
        return True

    def at_threshold(self, outputs: Arrays, threshold: float) -> Arrays:
        return {"labels": (outputs["probs"] > threshold).astype(np.int32)}

    def with_threshold(self, threshold: float) -> Self:
        return dataclasses.replace(self, threshold=threshold)

    def file_names(self, stem: str) -> list[str]:
        return ["predictions.csv"]

    def write(self, writer: Writer, outputs: Arrays) -> None:
        names, probs = [writer.class_name(label) for label in _found(outputs)], outputs["probs"]
        is_plain = not any("|" in name for name in writer.classes)
        cells = {"labels": "|".join(names) if is_plain else json.dumps(names, ensure_ascii=False)}
        if len(probs) <= _MOST_COLUMNS:
            cells |= {f"score_{writer.class_name(label)}": f"{prob:.6f}" for label, prob in enumerate(probs)}
        else:
            cells["scores"] = "|".join(f"{probs[label]:.6f}" for label in _found(outputs))
        writer.csv_row(cells)

    def annotate(self, outputs: Arrays, min_score: float) -> Annotation:
        return Annotation(float(doubt(outputs["probs"]).max()), classes=_found(outputs))

    def compare(self, comparison: Comparison, expected: Arrays, found: Arrays, size: tuple[int, ...]) -> list[str]:
        is_tie = np.abs(expected["probs"] - self.threshold) <= TOLERANCE
        comparison.add_matches("labels", expected["labels"] == found["labels"], is_tie, least_share=1)
        return ["labels"]

    def as_labels(self, outputs: Arrays, min_score: float) -> Arrays:
        return {"labels": outputs["labels"].astype(bool)}

    def is_wrong(self, example: Arrays, outputs: Arrays) -> bool:
        return not np.array_equal(example["labels"], outputs["labels"] > 0)

    def review(self, example: Arrays, outputs: Arrays) -> reviewing.MultiLabelReview:
        labels, found = (np.flatnonzero(each["labels"]) for each in (example, outputs))
        return reviewing.MultiLabelReview(labels, outputs["probs"].copy(), found)

    def suspicions(self, reviews: Sequence[reviewing.MultiLabelReview], split: AuditedSplit) -> Iterable[Suspicion]:
        return reviewing.of_several(reviews, split)
