"""`segment_instances`: its targets, loss and decoding on made-up logits, and one run through every verb."""

import json

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from pycocotools import mask as coco_masks

import official_ext
from official_ext import kinds
from official_ext.data import readers
from official_ext.data.readers import demo
from official_ext.losses import LossInputs
from official_ext.tasks.detection import heads
from official_ext.tasks.detection.grid import PointGrid
from official_ext.tasks.instance_segmentation.task import MASKS, MaskBranch, MaskConfig
from tests import tiny
from tests.data.readers.writers import at, load
from tests.kinds.test_instance_masks import KIND, blobs, example_of
from tests.serving.helpers import assert_same_in_openvino

GRID = PointGrid.with_bins((128, 160), (8, 16, 32), 12)
SLOTS = int(GRID.starts[-1])


def logits_for(masks, branch):
    """Map k is object k's mask in the input, and slot k asks for it."""
    shares = np.stack([mask.reshape(32, 4, 40, 4).mean(axis=(1, 3)) for mask in masks], axis=-1)
    maps = np.pad(40 * (shares - 0.5), [(0, 0), (0, 0), (0, branch.settings.filters + 2 - len(masks))])
    return {"maps": np.float32(maps[None]), "weights": np.eye(SLOTS, branch.values, dtype=np.float32)[None]}


def test_the_loss_is_least_for_the_true_masks_and_every_object_is_sampled():
    masks = blobs(np.random.default_rng(0), GRID.size, 4)
    objects, branch = KIND.instances(example_of(masks)), MaskBranch.of(MASKS, MaskConfig(filters=4, samples=6))
    slot_objects = np.full(SLOTS, -1)
    slot_objects[:4] = range(4)
    labels = {name: tf.constant(own[None]) for name, own in branch.targets()(objects, slot_objects).items()}
    right, wrong = (branch.loss(LossInputs(labels, logits_for(own, branch), [], GRID)) for own in (masks, masks[::-1]))
    assert right.weights[0] == 4 and right.total[0] < 0.1 * wrong.total[0]
    slot_objects[4:] = 0
    assert set(slot_objects[branch.targets()(objects, slot_objects)["mask_slots"]]) == {0, 1, 2, 3}
    assert not branch.targets()(objects[:0], np.full(SLOTS, -1))["mask_known"].any()


@pytest.mark.parametrize("batch", [1, 2])
def test_decoding_undoes_the_letterbox(batch):
    masks, branch = blobs(np.random.default_rng(1), (80, 160), 4), MaskBranch.of(MASKS, MaskConfig(filters=4))
    logits = logits_for([np.pad(mask, [(24, 24), (0, 0)]) for mask in masks], branch)
    truth = KIND.instances(example_of([mask.repeat(2, 0).repeat(2, 1) for mask in masks]))
    rows = np.arange(300) % 4  # More than are decoded at once.
    slots, boxes = (tf.constant([each] * batch) for each in (rows.tolist(), truth["boxes"][rows].tolist()))
    found = heads.Detections(GRID, slots, boxes, tf.constant([160, 320]))
    grids = branch.decode({name: own.repeat(batch, 0) for name, own in logits.items()}, found).numpy()
    decoded = truth.with_field(MASKS, MASKS.from_output(grids[-1, -4:], truth["boxes"]))
    assert MASKS.similarity(decoded, truth, (160, 320)).diagonal().min() > 0.85


@pytest.mark.slow
def test_masks_are_learned_exported_tiled_and_written(tmp_path):
    settings = {
        **tiny.LEARNS_TO_DETECT,
        "task.model.decoder.filters": 16,
        "task.model.decoder.fine_filters": 16,
        "task.masks.filters": 8,
        "task.data.demo_examples": 60,
        "trainer.train_steps": 300,
    }
    tiny.train("segment_instances", run := tmp_path / "run", **settings)
    scores = tiny.logged(run, "validation")[-1]
    assert scores["mask_AP50"] > 0.5 and scores["mask_AP"] > 0.25, scores
    exports = {name: official_ext.export(run, format=name) for name in ("saved_model", "tflite", "onnx")}
    assert all(each.check.equal_share["detection_masks"] == 1 for each in exports.values())
    assert_same_in_openvino(exports["onnx"].export_dir)

    examples = load(demo.generate(at("demo", demo_examples=16), [KIND]), "validation").examples
    sheet, truth = np.full((320, 320, 3), 115, np.uint8), []
    for each, (top, left) in zip(examples, 160 * np.indices((2, 2)).reshape(2, -1).T, strict=True):
        height, width = each["image"].shape[:2]
        sheet[top : top + height, left : left + width] = each["image"]
        placed = MASKS.warp(each["masks"], kinds.Projective.into((320, 320), top, left, height, width))
        truth += [MASKS.to_json(value, (320, 320))["segmentation"] for value in placed]
    Image.fromarray(sheet).save(photo := tmp_path / "sheet.png")
    model, options = exports["onnx"].export_dir, {"tile_size": 128, "min_score": 0.1}
    official_ext.predict(model, photo, output=tmp_path / "found", **options)
    rows = json.loads((tmp_path / "found/predictions.json").read_text())
    runs = [row["segmentation"] for row in rows]
    assert [row["area"] for row in rows] == coco_masks.area(runs).tolist()
    assert np.mean(coco_masks.iou(runs, truth, [0] * len(truth)).max(axis=0) > 0.5) > 0.6

    official_ext.predict(model, photo, output=tmp_path / "labels", labels="yolo", **options)
    (example,) = load(readers.read(at(tmp_path / "labels"), [KIND])).examples
    read_back = [MASKS.to_json(value, (320, 320))["segmentation"] for value in example["masks"]]
    assert read_back == [row["segmentation"] for row in rows if row["area"]]
    official_ext.audit(run, output=tmp_path / "audit")
