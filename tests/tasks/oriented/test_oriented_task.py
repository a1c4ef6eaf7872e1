"""`detect_oriented`: its code for a box, its loss, its slots and its suppression, and one run that learns."""

import json
import types

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import official_ext
from official_ext import kinds
from official_ext.data import readers
from official_ext.data.source import Request
from official_ext.serving.formats import FORMATS, Graph
from official_ext.tasks.boxes import SuppressionConfig
from official_ext.tasks.detection import assigners
from official_ext.tasks.detection.grid import PointGrid
from official_ext.tasks.oriented import branch, pipeline, suppression
from tests import tiny
from tests.kinds.test_oriented_boxes import FIELD, SIZE, labels_of, moored, ship, true_iou
from tests.serving.helpers import assert_same_in_openvino


def code_of(y, x, length, width, degrees):
    angle, elongation = np.radians(degrees), np.log(length / width) / 2
    waves = [elongation * np.cos(2 * angle), elongation * np.sin(2 * angle), np.cos(4 * angle), np.sin(4 * angle)]
    return np.float32([y, x, np.log(length * width) / 2, *waves])


def corners_of(boxes):
    return np.stack(branch.corners(tf.constant(boxes)), axis=-1)


def truth_of(pixels):
    objects = kinds.Instances({"oriented": np.array(pixels) / SIZE}, [FIELD])
    return pipeline.field_targets("oriented", SIZE, objects, np.arange(len(pixels)))["slot_oriented"]


def boxes_at_every_angle():
    sides = [(60, 10), (10, 60), (30, 30), (31, 30)]
    return [(50, 70, *each, degrees) for each in sides for degrees in (*range(-180, 181, 15), 44.99, 45.01, 89.99)]


def test_a_code_gives_its_box_and_no_loss_at_every_angle_also_for_squares():
    rows = boxes_at_every_angle()
    codes, pixels = np.array([code_of(*row) for row in rows]), np.array([ship(*row) for row in rows])
    np.testing.assert_allclose(true_iou(corners_of(branch.rectangles(codes)), pixels).diagonal(), 1, atol=1e-3)
    assert np.max(branch.errors(codes, truth_of(pixels))) < 0.01


def test_the_loss_has_no_jump_at_any_angle_and_follows_the_iou():
    rows = boxes_at_every_angle()
    truth, turned = truth_of([ship(*row) for row in rows]), [(*row[:4], row[4] + 4) for row in rows]
    distances, turns = (
        np.reshape(each, (4, -1)) for each in branch.errors(np.array([code_of(*r) for r in turned]), truth)
    )
    assert np.ptp(distances, axis=1).max() < 1e-3 and np.ptp(turns, axis=1).max() < 1e-3
    assert turns[2].min() > 0.2, "a square's angle is learned too"
    assert np.exp(-distances[0, 0]) == pytest.approx(true_iou([ship(*rows[0])], [ship(*turned[0])]).item(), abs=0.05)
    with tf.GradientTape() as tape:
        tape.watch(codes := tf.zeros([len(truth), branch.CODE_SIZE]))
        losses = [branch.errors(codes, each) for each in (truth, 0 * truth)]
    assert np.isfinite(tape.gradient(losses, codes)).all() and np.isfinite(branch.rectangles(codes)).all()


def test_iou_in_tensorflow_is_shapelys():
    rng = np.random.default_rng(0)
    rows = rng.uniform([30, 30, 5, 5, -180], [90, 90, 90, 40, 180], (40, 5)).tolist()
    rows += [(50, x, 40, width, degrees) for x in (50, 70, 90) for width in (10, 40) for degrees in (0, 45, 90)]
    boxes, pixels = branch.rectangles(np.array([code_of(*row) for row in rows])), [ship(*row) for row in rows]
    np.testing.assert_allclose(suppression.iou(boxes, suppression.outlines(boxes)), true_iou(pixels, pixels), atol=1e-4)


@pytest.mark.parametrize(("length", "width"), [(40, 6), (80, 10), (200, 24)])
def test_moored_ships_each_get_slots_that_lie_on_them(length, width):
    size, rng = (320, 320), np.random.default_rng(0)
    grid = PointGrid.with_bins(size, (8, 16, 32), 12)

    def assigner(*objects, **options):
        return assigners.anchor_free_targets(grid, *objects, max_boxes=9, **options)

    def owners(objects, slot_objects):
        return {"owners": slot_objects}

    make = pipeline.OrientedPipeline(size, None, assigner, [kinds.Boxes(fields=[FIELD])], [owners], True)
    for degrees in rng.uniform(0, 180, 8):
        pixels = moored(160, 160, 4, length, width, degrees)
        found = make.targets(labels_of(pixels, size))["owners"]
        assert set(found) == {-1, 0, 1, 2, 3}
        across = np.array([np.cos(np.radians(degrees)), -np.sin(np.radians(degrees))])
        gaps = np.abs((grid.slot_centres[found >= 0, None] - pixels.mean(axis=1)) @ across)
        assert (gaps.argmin(axis=1) == found[found >= 0]).mean() > 0.9


def candidates(rng):
    """Moored ships and two that cross, each found six times: boxes, scores of two classes, codes, and the truth."""
    rows = [(40 + 7.5 * n, 90 - 7.5 * n, 80, 10, 45) for n in range(4)] + [(200, 200, 80, 10, a) for a in (45, 135)]
    noisy = np.repeat(rows, 6, axis=0) + rng.normal(0, 0.4, (36, 5))
    scores = np.eye(2)[np.repeat([0, 0, 1, 0, 0, 0], 6)] * rng.uniform(0.3, 0.9, (36, 1))
    boxes = labels_of(np.array([ship(*row) for row in noisy]), (256, 256))["boxes"]
    return boxes, np.float32(scores), np.array([code_of(*row) for row in noisy]), [ship(*row) for row in rows]


def test_suppression_is_greedy_by_the_polygons():
    rng, config = np.random.default_rng(3), SuppressionConfig(iou_threshold=0.2, vote_threshold=None, max_detections=40)
    rows = rng.uniform([30, 30, 5, 5, -180], [90, 90, 90, 40, 180], (40, 5))
    pixels, scores = np.array([ship(*row) for row in rows]), rng.random((40, 1), np.float32)
    ious, kept = true_iou(pixels, pixels), []
    for row in np.argsort(-scores[:, 0]):
        kept += [row] * bool((ious[row, kept] <= 0.2).all())
    inputs = labels_of(pixels)["boxes"], scores, np.array([code_of(*row) for row in rows])
    found, slots = suppression.suppress(*(tf.constant(each[None]) for each in inputs), config, "own")
    assert 5 < len(kept) < 40 and slots[0, : found["num_detections"][0]].numpy().tolist() == kept


@pytest.mark.slow
@pytest.mark.parametrize("name", ["onnx", "tflite"])
def test_moored_ships_all_stay_in_an_export(tmp_path, name):
    config = SuppressionConfig(max_detections=9, across_classes=True)

    def serve(inputs):
        return suppression.suppress(inputs[..., :4], inputs[..., 4:6], inputs[..., 6:], config, "own")[0]

    *inputs, pixels = candidates(np.random.default_rng(0))
    entry, path = FORMATS[name], tmp_path / "model"
    graph = Graph(serve, types.SimpleNamespace(variables=[]), (36, 13), "float32", False)
    entry.part().write(graph, path, entry.config())
    found = entry.part().load(path)(np.stack([np.hstack(inputs), np.zeros((36, 13), np.float32)]))
    assert found["num_detections"].tolist() == [6, 0] and found["detection_scores"][0, :6].min() > 0.3
    assert true_iou(pixels, corners_of(found["own"][0, :6])).max(axis=1).min() > 0.9


@pytest.mark.slow
def test_the_angle_is_learned_exported_and_written(tmp_path):
    small = {
        **tiny.LEARNS_TO_DETECT,
        "task.model.input_size": [96, 96],
        "task.model.decoder.filters": 24,
        "task.model.decoder.fine_filters": 24,
        "task.data.demo_examples": 80,
        "task.nms.max_detections": 20,
        "task.augmentation.mosaic": 0.3,
        "trainer.optimizer_config.learning_rate.cosine.initial_learning_rate": 0.01,
        "trainer.train_steps": 400,
    }
    scores = tiny.train("detect_oriented", tmp_path / "run", **small).metrics
    assert scores["oriented_AP50"] > 0.3
    export = official_ext.export(tmp_path / "run", format="onnx")
    assert export.check.equal_share["detection_oriented"] == 1
    assert_same_in_openvino(export.export_dir)

    kind = kinds.Boxes(fields=[FIELD])
    example = next(iter(readers.read(Request("demo"), (kind,)).splits["validation"].items())).load()
    size = example["image"].shape[:2]
    Image.fromarray(example["image"]).save(photo := tmp_path / "a.png")
    official_ext.predict(export.export_dir, photo, output=tmp_path / "found")
    rows = json.loads((tmp_path / "found" / "predictions.json").read_text())
    corners = np.array([row["corners"] for row in rows])[..., ::-1]
    assert true_iou(example["oriented"] * size, corners).max() > 0.5
    official_ext.predict(export.export_dir, photo, output=tmp_path / "labels", labels="dota")
    (written,) = readers.read(Request(str(tmp_path / "labels")), (kind,)).splits["train"].items()
    assert true_iou(written.load()["oriented"] * size, corners).diagonal().min() > 0.9
