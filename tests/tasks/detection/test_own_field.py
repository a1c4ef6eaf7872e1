"""A detector with a further field, from experiments/own_field: nothing in the package knows of its `tip`."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import official_ext
from official_ext.kinds import box_geometry
from official_ext.training import models
from official_ext.training.auto_settings import settled
from tests import tiny
from tests.serving.helpers import assert_same_in_openvino

EXAMPLE = Path(__file__).parents[3] / "experiments" / "own_field" / "field.py"
SMALL = {
    "task.model.input_size": [96, 96],
    "task.model.backbone.width": 16,
    "task.model.decoder.filters": 24,
    "task.model.decoder.fine_filters": 24,
    "task.data.demo_examples": 100,
    "task.nms.max_detections": 20,
    **tiny.LEARNS_TO_DETECT,
    "trainer.optimizer_config.learning_rate.cosine.initial_learning_rate": 0.01,
    "trainer.train_steps": 400,
}


@pytest.fixture(scope="module", autouse=True)
def imported():
    official_ext.list_experiments(EXAMPLE)


def errors_in(rows, example):
    """For the found objects: the distance from the true tip to the row's, and to the centre of the row's box."""
    size = np.array(example["image"].shape[:2])
    boxes = np.array([[y, x, y + h, x + w] for x, y, w, h in (row["bbox"] for row in rows)])
    ious, tips = box_geometry.iou(example["boxes"] * np.tile(size, 2), boxes), np.array([row["tip"] for row in rows])
    best, truth = ious.argmax(axis=1)[ious.max(axis=1) > 0.5], (example["tip"] * size)[ious.max(axis=1) > 0.5]
    answers = tips[best, ::-1], (boxes[best, :2] + boxes[best, 2:]) / 2
    return np.stack([np.linalg.norm(each - truth, axis=1) for each in answers], axis=1)


@pytest.mark.slow
def test_the_tip_is_learned_exported_and_written_also_in_tiles(tmp_path):
    tiny.train("own_field", tmp_path / "run", **SMALL)
    export = official_ext.export(tmp_path / "run", format="onnx")
    assert export.check.equal_share["detection_tip"] == 1
    assert_same_in_openvino(export.export_dir)

    make_example = sys.modules[type(official_ext.load_config("own_field").task).__module__].make_example
    rng = np.random.default_rng(7)
    darts = [make_example(rng) for _ in range(9)]
    # Nine pictures in one, with the darts at the size that they were learned at.
    sheet, places = rng.integers(0, 90, (480, 480, 3), np.uint8), 160 * np.indices((3, 3)).reshape(2, -1).T
    for each, (top, left) in zip(darts, places, strict=True):
        sheet[top : top + each["image"].shape[0], left : left + each["image"].shape[1]] = each["image"]
    whole = {"image": sheet}
    for name, pairs in (("boxes", 2), ("tip", 1)):
        own = [
            each[name] * (each["image"].shape[:2] * pairs) + np.tile(at, pairs)
            for each, at in zip(darts, places, strict=True)
        ]
        whole[name] = np.concatenate(own) / 480

    for tile_size, examples in ((None, darts), (140, [whole])):
        (photos := tmp_path / f"photos_{tile_size}").mkdir()
        for index, each in enumerate(examples):
            Image.fromarray(each["image"]).save(photos / f"{index}.png")
        found = tmp_path / f"found_{tile_size}"
        official_ext.predict(export.export_dir, photos, output=found, tile_size=tile_size, min_score=0.15)
        rows = json.loads((found / "predictions.json").read_text())
        by_image = [[row for row in rows if row["file_name"] == f"{index}.png"] for index in range(len(examples))]
        errors = np.concatenate([errors_in(own, each) for own, each in zip(by_image, examples, strict=True) if own])
        tip_error, centre_error = errors.mean(axis=0)
        assert len(errors) >= 0.7 * len(whole["tip"]) and tip_error < 0.5 * centre_error


def test_a_coco_files_keypoint_becomes_the_field(tmp_path):
    objects = [{"bbox": [10, 5, 20, 10], "keypoints": [30, 10, 2]}, {"bbox": [0, 20, 9, 9], "keypoints": [0, 0, 0]}]
    document = {
        "images": [{"id": 1, "file_name": "a.png", "width": 60, "height": 40}],
        "annotations": [{"id": number, "image_id": 1, "category_id": 1, **each} for number, each in enumerate(objects)],
        "categories": [{"id": 1, "name": "dart"}],
    }
    for shade, split in enumerate(("train", "valid")):
        (tmp_path / split).mkdir()
        Image.new("RGB", (60, 40), (shade * 200, 0, 0)).save(tmp_path / split / "a.png")
        (tmp_path / split / "_annotations.coco.json").write_text(json.dumps(document))
    settings = tiny.settings("own_field", task__data__path=str(tmp_path))
    task = models.make_task(settled(official_ext.load_config("own_field", params_override=settings)))
    np.testing.assert_array_equal(task.dataset["train"][0]["tip"], [[0.25, 0.5], [np.nan, np.nan]])
