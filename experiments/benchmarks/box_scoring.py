"""CPU time to score generated detections, beside the time that the default detector takes to predict them.

python experiments/benchmarks/box_scoring.py
"""

import time

import harness
import numpy as np
import tensorflow as tf

import official_ext
from official_ext.data.dataset import DataInfo
from official_ext.tasks import boxes
from official_ext.training import models

# Images, true boxes and detections in each, and classes.
CASES = ((5000, 7, 100, 80), (5000, 30, 100, 1), (4, 3000, 3000, 1), (4, 3000, 3000, 80))
IMAGE = np.zeros((480, 640, 3), np.uint8)
BATCH, BATCHES = 16, 4


def generated(rng: np.random.Generator, true: int, found: int, classes: int) -> tuple[dict, dict]:
    """Every detection lies near a true box of its class, which is the slowest case."""
    corners = rng.uniform(0, 0.8, (true, 2))
    places, labels = np.hstack([corners, corners + rng.uniform(0.03, 0.2, (true, 2))]), rng.integers(0, classes, true)
    areas, near = np.prod((places[:, 2:] - places[:, :2]) * IMAGE.shape[:2], axis=1), rng.integers(0, true, found)
    example = {"image": IMAGE, "boxes": places, "classes": labels, "is_crowd": np.zeros(true, bool), "area": areas}
    return example, {
        "detection_boxes": places[near] + rng.normal(0, 0.005, (found, 4)),
        "detection_scores": rng.random(found),
        "detection_classes": labels[near],
        "num_detections": found,
    }


def seconds_to_predict_an_image() -> float:
    config = official_ext.load_config("yolo_custom", params_override="task.model.backbone.pretrained=null")
    info = DataInfo(list(map(str, range(80))), None, 3, "uint8", {"anchors": [[32, 32]] * 9})
    task = models.make_task(config).with_info(info)
    model, images = models.build_model(task), tf.constant(np.stack([IMAGE] * BATCH))
    serve = tf.function(lambda batch: task.serve(model, batch))
    serve(images)
    started = time.process_time()
    for _ in range(BATCHES):
        serve(images)
    return (time.process_time() - started) / (BATCH * BATCHES)


def main() -> None:
    rng, each_s = np.random.default_rng(0), seconds_to_predict_an_image()
    for count, true, found, classes in CASES:
        images = [generated(rng, true, found, classes) for _ in range(count)]
        started = time.process_time()
        boxes.coco_scores([boxes.match(*pair) for pair in images], list(map(str, range(classes))))
        spent = time.process_time() - started
        harness.report(images=count, true=true, found=found, classes=classes, score_s=spent, predict_s=count * each_s)


if __name__ == "__main__":
    main()
