"""Tiles, the limit of detections and suppression across classes follow the labels."""

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import official_ext
from official_ext import kinds
from official_ext.config import saving
from official_ext.kinds import box_geometry
from official_ext.kinds.windows import Windows
from official_ext.tasks import boxes
from official_ext.training import auto_settings


def write_boxes(root, side, images):
    """`images` has each one's rows of class, left, top and side in pixels. The last image validates."""
    for index, rows in enumerate(images):
        split = "val" if index == len(images) - 1 else "train"
        for folder in ("images", "labels"):
            (root / folder / split).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (side, side), (index, 3 * index, 0)).save(root / f"images/{split}/{index:03}.jpg")
        lines = [f"{c} {(x + s / 2) / side} {(y + s / 2) / side} {s / side} {s / side}\n" for c, x, y, s in rows]
        (root / f"labels/{split}/{index:03}.txt").write_text("".join(lines))
    (root / "classes.txt").write_text("car\nbolt\nrider\n")
    return root


def settled(experiment, data, **given):
    return auto_settings.settled(official_ext.load_config(experiment, data=data, **given)).task


def grid(count, step, side):
    return [(0, step * x, step * y, side) for y in range(count) for x in range(count)]


@pytest.fixture(scope="module")
def rare_bolts(tmp_path_factory):
    """Only images that an even sample of 48 passes over have a bolt."""
    images = [[(0, 50, 50, 300)] + [(1, 600, 600, 6)] * (index in (2, 7, 12)) for index in range(61)]
    return write_boxes(tmp_path_factory.mktemp("bolts"), 768, images)


@pytest.mark.parametrize("experiment", ["detect", "yolo_custom"])
def test_one_small_rare_class_gets_tiles_and_check_says_so(experiment, rare_bolts):
    task = settled(experiment, rare_bolts)
    assert task.tile_size == max(task.model.input_size) < 768
    said = official_ext.check(experiment, data=rare_bolts).warnings
    (about_size,) = [each for each in said if "shrunk" in each]
    assert f"Chose task.tile_size={task.tile_size}" in about_size and "'bolt'" in about_size and "car" not in about_size


def test_a_size_or_tile_setting_of_the_users_wins(rare_bolts, tmp_path):
    assert settled("yolo_custom", rare_bolts, image_size=288).tile_size is None
    assert settled("yolo_custom", rare_bolts, params_override="task.tile_size=null").tile_size is None
    assert settled("yolo_custom", rare_bolts, tile_size=400).tile_size == 400
    assert any("'bolt'" in each for each in official_ext.check("yolo_custom", data=rare_bolts, image_size=288).warnings)
    # Neither a recipe's size nor a printed config's is the user's.
    (tmp_path / "printed.yaml").write_text(saving.to_yaml(official_ext.load_config("yolo_custom")))
    for given in ({"recipe": "scratch"}, {"config_file": tmp_path / "printed.yaml"}):
        assert "task.tile_size" in official_ext.load_config("yolo_custom", **given).task.auto.keys


@pytest.mark.parametrize(("thickness", "has_tiles"), [(1, True), (60, False)])
def test_a_thin_line_in_masks_gets_tiles(thickness, has_tiles, tmp_path):
    for index in range(5):
        mask = np.zeros((1000, 1000), np.uint8)
        mask[100 + index : 100 + index + thickness] = 255
        for folder, values in (("images", np.full_like(mask, 40 * index)), ("masks", mask)):
            (tmp_path / folder).mkdir(exist_ok=True)
            Image.fromarray(values).save(tmp_path / folder / f"{index}.png")
    assert settled("icnet_binary", tmp_path).tile_size == (320 if has_tiles else None)


def test_the_limits_follow_the_fullest_image_or_tile(tmp_path):
    data = write_boxes(tmp_path, 288, [grid(2, 16, 12), grid(18, 16, 12), grid(3, 16, 12)])
    task = settled("detect", data)
    assert (task.nms.max_detections, task.nms.candidates, task.model.head.max_boxes) == (500, 15000, 4 * 324)
    assert settled("yolo_custom", data, tile_size=96).nms.max_detections == 100
    assert settled("yolo_custom", data, params_override="task.nms.max_detections=7").nms.max_detections == 7


def test_a_perfect_detector_of_196_objects_scores_one():
    true_boxes = np.array([[y, x, y + s, x + s] for _, x, y, s in grid(14, 10, 8)], np.float32) / 140
    labels = {"classes": np.zeros(196, int), "is_crowd": np.zeros(196, bool), "area": np.full(196, 64.0)}
    scores = tf.constant(np.linspace(0.9, 0.5, 196, dtype=np.float32)[None, :, None])
    found = boxes.suppress(tf.constant(true_boxes[None]), scores, boxes.SuppressionConfig(max_detections=300))
    example = {"image": np.zeros((140, 140, 3)), "boxes": true_boxes, **labels}
    result = boxes.coco_scores([boxes.match(example, {name: each.numpy()[0] for name, each in found.items()})], ["a"])
    assert [result[name] for name in ("AP", "AP50", "ARmax100", "ARs")] == pytest.approx([1] * 4)


def test_only_classes_that_the_labels_lay_on_each_other_may_overlap(tmp_path):
    rows = [(0, 10, 10, 100), (2, 15, 15, 90), (1, 40, 40, 20)]  # The bolt lies within both, but is far smaller.
    nms = settled("yolo_custom", write_boxes(tmp_path / "three", 128, [rows] * 3)).nms
    assert (nms.across_classes, nms.overlapping_classes) == (True, [[0, 2]])
    assert not settled("yolo_custom", write_boxes(tmp_path / "two", 128, [rows[:2]] * 3)).nms.across_classes


def test_an_objects_second_class_falls_to_the_end():
    places = tf.constant([[[0, 0, 0.5, 0.5], [0.1, 0.1, 0.2, 0.2]]])
    scores = tf.constant([[[0.8, 0.5, 0.6], [0, 0.1, 0]]])
    settings = boxes.SuppressionConfig(across_classes=True, overlapping_classes=[[0, 2]], max_detections=5)
    found = boxes.suppress(places, scores, settings)
    assert found["detection_classes"].numpy()[0].tolist() == [0, 2, 1, 1, 0] and found["num_detections"] == 4
    np.testing.assert_allclose(found["detection_scores"][0], [0.8, 0.6, 0.1, 0.025, 0], atol=1e-6)


@pytest.mark.parametrize(("overlapping", "second"), [([], 0.03), ([[0, 1]], 0.6), (None, 0.6)])
def test_tiles_that_disagree_on_a_class_give_one_object(overlapping, second):
    merger = kinds.Boxes(overlapping_classes=overlapping).tile_merger(Windows.over((100, 150), (100, 100), 0.25))
    share = 0.05 if overlapping == [] else 1
    for number, (left, scores, classes) in enumerate([(0.65, [0.8, 0.5], [0, 1]), (0.15, [0.7, 0.6], [1, 0])]):
        found = {
            "boxes": [[0.4, left, 0.6, left + 0.2]] * 2,
            "scores": np.multiply(scores, [1, share]),
            "classes": classes,
        }
        merger.add(number, {f"detection_{name}": np.array(values) for name, values in found.items()})
    merged = merger.result()
    assert merged["detection_classes"].tolist() == [0, 1]
    np.testing.assert_allclose(merged["detection_scores"], [0.7, second], atol=1e-6)


def test_overlapping_pairs_are_those_of_the_whole_matrix():
    corners = np.random.default_rng(0).uniform(0, 1, (400, 2))
    places = np.hstack([corners, corners + 0.1])
    expected = np.argwhere(np.triu(box_geometry.iou(places, places) > 0.4, 1))
    assert sorted(box_geometry.overlapping(places, 0.4).tolist()) == expected.tolist() != []
