"""One class for the whole image."""

import collections
import dataclasses
from collections.abc import Iterable, Sequence

import numpy as np

from official_ext.kinds.annotation import Annotation, doubt_among
from official_ext.kinds.base import Kind
from official_ext.kinds.canvas import Canvas
from official_ext.kinds.fields import Arrays, Field
from official_ext.kinds.registry import register
from official_ext.kinds.reviews import classes as reviewing
from official_ext.kinds.reviews.base import AuditedSplit, Suspicion
from official_ext.kinds.transforms import Transform
from official_ext.kinds.writer import Writer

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

    def is_wrong(self, example: Arrays, outputs: Arrays) -> bool:
        return int(np.argmax(outputs["probs"])) != int(example["label"])

    def review(self, example: Arrays, outputs: Arrays) -> reviewing.ClassReview:
        return reviewing.ClassReview(np.array([int(example["label"])]), outputs["probs"].copy())

    def suspicions(self, reviews: Sequence[reviewing.ClassReview], split: AuditedSplit) -> Iterable[Suspicion]:
        return reviewing.of_one_class(reviews, split)
