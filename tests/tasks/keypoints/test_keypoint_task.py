"""`detect_keypoints`: what it takes from the data, its branch on made-up logits, and a tiny run."""

import json

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from PIL import Image

import official_ext
from official_ext import UserError, kinds
from official_ext.data.dataset import DataInfo
from official_ext.losses import LossInputs
from official_ext.tasks.base import init_checkpoint
from official_ext.tasks.detection import assigners, heads
from official_ext.tasks.detection.grid import PointGrid
from official_ext.tasks.keypoints.branch import NAMES, KeypointBranch, PoseLayer
from official_ext.tasks.keypoints.task import pixel_errors
from official_ext.training import models
from official_ext.training.auto_settings import settled
from tests import tiny
from tests.data.readers.writers import write
from tests.serving.helpers import assert_same_in_openvino, blocks, save

NAME = "detect_keypoints"
POSE = kinds.Keypoints(names=["a", "b"])


def settled_on(root, line="0 .5 .5 .8 .8 .2 .2 2 .4 .4 2 .6 .6 2", overrides=None, **data):
    for number, split in enumerate(("train", "train", "val")):
        save(root / f"images/{split}/{number}.png", blocks(40, 40, number))
        write(root / f"labels/{split}/{number}.txt", line)
    write(root / "data.yaml", json.dumps({"train": "images/train", "val": "images/val", "names": ["cat"], **data}))
    settings = tiny.settings(NAME, task__data__path=str(root), **overrides or {})
    return settled(official_ext.load_config(NAME, params_override=settings))


@pytest.mark.parametrize(
    ("data", "given", "pairs"),
    [
        ({}, None, None),
        ({"flip_idx": [0, 1, 2]}, None, []),
        ({"flip_idx": [1, 0, 2]}, None, [["0", "1"]]),
        ({"flip_idx": [1, 0, 2]}, ["a", "b", "c"], [["a", "b"]]),
        ({"flip_idx": [1, 0, 2]}, ["2", "0"], None),
        ({"kpt_names": ["l_eye", "nose", "r_eye"]}, None, [["l_eye", "r_eye"]]),
        ({"kpt_names": ["l_eye", "nose", "r_eye"], "flip_idx": [0, 1, 2]}, None, [["l_eye", "r_eye"]]),
    ],
)
def test_a_flip_goes_by_the_table_or_the_names_or_is_left_out(data, given, pairs, tmp_path):
    task = settled_on(tmp_path, overrides=given and {"task.keypoints.names": given}, **data).task
    assert task.keypoints.names == (given or data.get("kpt_names", ["0", "1", "2"]))
    assert (task.keypoints.mirror_pairs, task.augmentation.flip_horizontal) == (pairs, pairs is not None)


def test_boxes_alone_and_unknown_names_are_refused(tmp_path):
    with pytest.raises(UserError, match="boxes with no keypoints"):
        models.make_task(settled_on(tmp_path / "boxes", "0 .5 .5 .8 .8")).check_data()
    with pytest.raises(UserError, match=r"task\.keypoints\.skeleton: there is no keypoint 'tail'"):
        settled_on(tmp_path / "names", overrides={"task.keypoints.skeleton": [["0", "tail"]]})


@pytest.mark.parametrize("seed", range(4))
def test_rough_points_move_to_their_own_objects_peaks_and_the_true_logits_have_no_loss(seed):
    rng, size = np.random.default_rng(seed), np.array([128, 192])
    grid, branch = PointGrid.with_bins(size, [8, 16, 32], 4), KeypointBranch(POSE, 6, cells=size // 8)
    boxes = np.float32([[20, 10, 110, 90], [20, 100, 110, 180]])
    pixels = boxes[:, None, :2] + rng.uniform(15, 65, (2, 2, 2))
    pixels[1, 1] = np.nan
    points = np.dstack([pixels / size, np.ones((2, 2))]).astype(np.float32)
    objects = kinds.Boxes(fields=[POSE]).instances({"boxes": boxes / np.tile(size, 2), "keypoints": points})
    labels = assigners.anchor_free_targets(grid, boxes, np.zeros(2, int), np.zeros(2, bool), 10)
    labels |= branch.targets()(objects, labels["slot_objects"])
    poses = labels["slot_keypoints"] * size.repeat(2) - grid.slot_centres.repeat(2, axis=1)
    heat = labels["heatmaps"].clip(1e-5, 1 - 1e-5)
    logits = {
        "slots": np.hstack([poses / 2 / grid.slot_strides[:, None], 24 * labels["slot_keypoints_known"] - 12]),
        "cells": np.hstack([labels["heatmap_offsets"], np.log(heat / (1 - heat))]),
    }
    logits = {name: np.float32(values[None]) for name, values in logits.items()}
    batch = {name: tf.constant(values[None]) for name, values in labels.items()}
    for shift, is_right in ((0, True), (0.5, False)):
        terms = branch.loss(LossInputs(batch, {name: own + shift for name, own in logits.items()}, ["cat"], grid))
        means = {name: float(term.total[0] / term.weights[0]) for name, term in terms.items()}
        assert [means[name] < 1e-4 for name in ("pose", "heatmap", "offset")] == [is_right] * 3

    slots = [[np.flatnonzero(labels["slot_objects"] == row)[0] for row in range(2)]]
    logits["slots"][..., :4] += np.float32(7 / 2 / grid.slot_strides[:, None])  # Seven pixels off, both ways.
    # The raw image is 64 x 192, so the letterbox adds 32 rows above it.
    raw_boxes = np.float32((boxes - [32, 0, 32, 0]) / [64, 192, 64, 192])[None]
    found = branch.decode(
        logits, heads.Detections(grid, tf.constant(slots, tf.int32), raw_boxes, tf.constant([64, 192]))
    )
    found, known = found.numpy()[0], np.isfinite(pixels[..., 0])
    np.testing.assert_allclose(found[known, :2] * [64, 192], (pixels[known] - [32, 0]).clip(0, [64, 192]), atol=0.01)
    assert found[known, 2].min() > 0.7 and found[1, 1, 2] < 0.01


@pytest.mark.parametrize(
    ("names", "sources"), [("cab", [2, 0, 1]), ("ca", [2, 0]), ("bxay", [1, -1, 0, -1]), ("012", [0, 1, 2])]
)
def test_init_takes_each_points_weights_by_its_name(names, sources, tmp_path):
    maps = [np.random.default_rng(0).random((1, side, side, 4), np.float32) for side in (4, 2)]

    def outputs(model):
        return np.concatenate(list(model.branches["keypoints"](maps).values()), axis=1)

    source, model = tf_keras.Model(), tf_keras.Model()
    # As many filters as the checkpoint has outputs, which must not be taken for them.
    source.branches, model.branches = ({"keypoints": PoseLayer(own, 1, [8, 16], 9)} for own in ("abc", names))
    before, _ = outputs(source).reshape(-1, 3), outputs(model)
    info = DataInfo([], None, 3, "uint8", {NAMES: list("abc")}, {})
    prefix = tf.train.Checkpoint(model=source).write(str(tmp_path / "weights"))
    init_checkpoint.load(model, init_checkpoint.InitCheckpoint(prefix, ["all"], info), [])
    after = outputs(model).reshape(-1, len(names))
    is_same = np.isclose(after[:, :, None], before[:, None], atol=1e-6).all(axis=0)
    assert np.where(is_same.any(axis=1), is_same.argmax(axis=1), -1).tolist() == sources


def test_the_error_is_of_each_objects_best_detection_and_of_its_labelled_points():
    box, nan = [0, 0, 1, 1], np.nan
    example = {"image": np.zeros((100, 200, 3)), "boxes": np.float32([box]), "classes": np.zeros(1, int)}
    example["keypoints"] = np.float32([[[0.5, 0.5, 1], [nan, nan, 0]]])
    found = {"boxes": np.float32([box] * 3), "scores": np.float32([0.2, 0.8, 0.9]), "classes": np.array([0, 0, 1])}
    found["keypoints"] = np.float32([[[0.5, 0.5, 1]] * 2, [[0.53, 0.52, 1]] * 2, [[0, 0, 1]] * 2])
    errors = pixel_errors(example, {f"detection_{name}": values for name, values in found.items()}, POSE)
    np.testing.assert_allclose(errors, [[5, 0], [1, 0]], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["onnx", "tflite"])
def test_a_run_learns_the_points_and_its_export_writes_them(form, detector, tmp_path):
    run = detector(NAME)
    export = official_ext.export(run, format=form, export_dir=tmp_path / "export")
    assert export.check.equal_share["detection_keypoints"] == 1
    if form == "onnx":
        assert_same_in_openvino(export.export_dir)
    examples = models.make_task(official_ext.load_config(NAME, params_override=tiny.settings(NAME))).dataset[
        "validation"
    ]
    for tile_size in (None, 128):
        errors = []
        for index, example in enumerate(examples.sample(5)):
            Image.fromarray(example["image"]).save(photo := tmp_path / f"{index}.png")
            folder = tmp_path / f"found_{tile_size}_{index}"
            official_ext.predict(export.export_dir, photo, output=folder, tile_size=tile_size, min_score=0.01)
            best = json.loads((folder / "predictions.json").read_text())[0]
            truth = (example["keypoints"][..., :2] * example["image"].shape[:2])[..., ::-1]
            gaps = np.linalg.norm(np.reshape(best["keypoints"], (4, 3))[:, :2] - truth, axis=2)
            errors.append(np.nanmean(gaps, axis=1).min())
        # A kite's corners are about 22 pixels from its centre.
        assert np.median(errors) < 11
