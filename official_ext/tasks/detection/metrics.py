"""COCO's scores, from pycocotools, in each original image's pixels."""

import contextlib
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from official_ext.tasks import Example

NAMES = ("AP", "AP50", "AP75", "APs", "APm", "APl", "ARmax1", "ARmax10", "ARmax100", "ARs", "ARm", "ARl")

# An image's annotations as columns, under the names that pycocotools gives them.
Columns = dict[str, np.ndarray]


def _in_pixels(boxes: np.ndarray, image: np.ndarray) -> np.ndarray:
    """Fractions (top, left, bottom, right) as COCO's x, y, width and height."""
    corners = boxes[:, [1, 0, 3, 2]].astype(np.float64) * np.tile(image.shape[1::-1], 2)
    return np.concatenate([corners[:, :2], corners[:, 2:] - corners[:, :2]], axis=1)


def truth_of(example: Example) -> Columns:
    boxes = _in_pixels(example["boxes"], example["image"])
    crowds = example["is_crowd"].astype(int)
    return {"bbox": boxes, "category_id": example["classes"], "area": example["area"], "iscrowd": crowds}


def detections_of(example: Example, prediction: Example) -> Columns:
    count = int(prediction["num_detections"])
    boxes = _in_pixels(prediction["detection_boxes"][:count], example["image"])
    return {
        "bbox": boxes,
        "category_id": prediction["detection_classes"][:count],
        "area": boxes[:, 2] * boxes[:, 3],
        "score": prediction["detection_scores"][:count],
    }


def _indexed(images: Sequence[Columns], num_classes: int) -> COCO:
    annotations: list[dict[str, Any]] = []
    for image_id, columns in enumerate(images):
        for row in zip(*(column.tolist() for column in columns.values()), strict=True):
            # Ids start at 1: pycocotools takes 0 for "not matched".
            annotations.append(
                {**dict(zip(columns, row, strict=True)), "image_id": image_id, "id": len(annotations) + 1}
            )
    coco = COCO()
    coco.dataset = {
        "images": [{"id": index} for index in range(len(images))],
        "categories": [{"id": index} for index in range(num_classes)],
        "annotations": annotations,
    }
    coco.createIndex()
    return coco


def _defined(value: float) -> float | None:
    return float(value) if value >= 0 else None


def scores(truth: Sequence[Columns], detections: Sequence[Columns], classes: Sequence[str]) -> dict[str, Any]:
    """The twelve figures and each class's AP, None where there is no truth; and each class's curve at IoU 0.5."""
    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = COCOeval(_indexed(truth, len(classes)), _indexed(detections, len(classes)), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    # [IoU thresholds, recalls, classes], for all areas and 100 detections.
    precision = evaluation.eval["precision"][:, :, :, 0, -1]
    curves = {name: precision[:, :, index] for index, name in enumerate(classes)}
    return {
        **{name: _defined(value) for name, value in zip(NAMES, evaluation.stats, strict=True)},
        **{f"AP/{name}": _defined(curve.mean()) for name, curve in curves.items()},
        "classes": list(classes),
        "precision_recall": {name: curve[0].tolist() for name, curve in curves.items() if curve.min() >= 0},
    }
