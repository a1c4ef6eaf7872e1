"""An image's true and detected boxes in COCO's terms, for a subclass that works out scores of its own."""

import numpy as np

from official_ext.data.source import Example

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
