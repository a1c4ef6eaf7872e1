"""Our COCO scores against pycocotools'."""

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from official_ext.evaluation import average_precision
from official_ext.tasks import boxes

CLASSES = ["a", "b", "c", "never true"]
SIZE = np.array([256, 512, 256, 512])


def make_image(rng, on_a_grid, most):
    """On a grid, overlaps tie and fall on the thresholds, and areas on the ranges' ends."""

    def snapped(values):
        return np.round(values / 8) * 8 if on_a_grid else values

    count, found = rng.integers(0, 12), rng.integers(0, most)
    corners = snapped(rng.uniform(0, 24, (count + 1, 2)))
    places = np.hstack([corners, corners + snapped(rng.choice([16, 32, 40, 96, 104], (count + 1, 1))) + [0, 0]])
    near = places[rng.integers(0, count + 1, found)] + snapped(rng.normal(0, 4, (found, 4)))
    near[:, 2:] = np.maximum(near[:, 2:], near[:, :2])
    areas = np.prod(places[:count, 2:] - places[:count, :2], axis=1) * rng.choice([1, 1, 0.5], count)
    example = {
        "image": np.broadcast_to(np.uint8(0), (*SIZE[:2], 3)),
        "boxes": (places[:count] / SIZE).astype(np.float32),
        "classes": rng.choice(3, count, p=[0.7, 0.2, 0.1]),
        "is_crowd": rng.random(count) < 0.15,
        "area": areas.astype(np.float32),
    }
    prediction = {
        "detection_boxes": np.vstack([near / SIZE, np.ones((2, 4))]).astype(np.float32),
        "detection_scores": np.append(rng.random(found).round(1 if on_a_grid else 6), [1, 1]).astype(np.float32),
        "detection_classes": np.append(rng.choice(4, found, p=[0.7, 0.1, 0.1, 0.1]), [0, 0]),
        "num_detections": found,
    }
    return example, prediction


def under_pycocotools(images):
    truth, found = [], []

    def add(rows, image_id, box, label, **others):
        top, left, bottom, right = (box * SIZE).tolist()
        place = {"bbox": [left, top, right - left, bottom - top], "area": (right - left) * (bottom - top)}
        rows.append({"id": len(rows) + 1, "image_id": image_id, "category_id": int(label), **place, **others})

    for index, (example, prediction) in enumerate(images):
        for box, label, crowd, area in zip(*map(example.get, ("boxes", "classes", "is_crowd", "area")), strict=True):
            add(truth, index, box, label, iscrowd=int(crowd), area=float(area))
        for row in range(prediction["num_detections"]):
            box, label, score = (prediction[f"detection_{name}"][row] for name in ("boxes", "classes", "scores"))
            add(found, index, box, label, score=float(score))
    sets = [COCO(), COCO()]
    for coco, rows in zip(sets, (truth, found), strict=True):
        listed = {"images": range(len(images)), "categories": range(len(CLASSES))}
        coco.dataset = {"annotations": rows, **{name: [{"id": each} for each in ids] for name, ids in listed.items()}}
        coco.createIndex()
    evaluation = COCOeval(*sets, "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return evaluation


@pytest.mark.parametrize("seed", range(30))
def test_the_scores_are_those_of_pycocotools(seed):
    rng = np.random.default_rng(seed)
    images = [make_image(rng, seed % 2, most=(1, 20, 20, 20, 250)[seed % 5]) for _ in range(1 + seed % 7)]
    ours, theirs = boxes.coco_scores([boxes.match(*pair) for pair in images], CLASSES), under_pycocotools(images)
    precision = theirs.eval["precision"][:, :, :, 0, -1]
    names = [*boxes.SCORE_NAMES, *(f"AP/{name}" for name in CLASSES)]
    expected = [*theirs.stats, *precision.mean(axis=(0, 1))]
    np.testing.assert_allclose(
        [-1 if ours[name] is None else ours[name] for name in names], expected, atol=1e-12, rtol=0
    )
    curves = {name: curve.tolist() for name, curve in zip(CLASSES, precision[0].T, strict=True) if curve[0] >= 0}
    assert ours["precision_recall"] == curves


def test_each_detection_has_its_outcome_at_each_threshold():
    example = {
        "image": np.zeros((100, 100, 3)),
        "boxes": np.array([[0, 0, 0.5, 0.5], [0.5, 0.5, 1, 1]]),
        "classes": np.array([0, 0]),
        "is_crowd": np.array([False, True]),
        "area": np.array([2500, 2500]),
    }
    prediction = {
        "detection_boxes": np.array([[0.6, 0.6, 0.7, 0.7], [0, 0, 0.5, 0.5], [0, 0, 0.5, 0.31]]),
        "detection_scores": np.array([0.1, 0.5, 0.9]),
        "detection_classes": np.zeros(3, int),
        "num_detections": 3,
    }
    matches = boxes.match(example, prediction)
    assert matches.scores.tolist() == [0.9, 0.5, 0.1]
    assert matches.outcomes[:, 0].tolist() == [
        [average_precision.RIGHT] * 3 + [average_precision.WRONG] * 7,  # Its IoU is 0.62.
        [average_precision.WRONG] * 3 + [average_precision.RIGHT] * 7,
        [average_precision.IGNORED] * 10,
    ]
