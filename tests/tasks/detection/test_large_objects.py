"""A smaller input, no mosaics and refined sides, where the labels show large objects."""

import numpy as np
import pytest
import tensorflow as tf

import official_ext
from official_ext.config import auto, saving
from official_ext.tasks.detection import assigners, side_refinement
from official_ext.tasks.detection.grid import PointGrid
from official_ext.training import auto_settings
from tests import tiny
from tests.serving.helpers import assert_same_in_openvino
from tests.tasks.test_chosen_from_labels import settled, write_boxes

SIZE, STRIDE = (192, 256), 8
# The letterbox halves it, and leaves a margin of 32 on the left.
IMAGE = (384, 384)


def foreground(*boxes):
    """The logits of a model that sees exactly those boxes, which are in input pixels."""
    pixels = np.zeros(SIZE)
    for top, left, bottom, right in boxes:
        pixels[top:bottom, left:right] = 1
    cells = pixels.reshape(SIZE[0] // STRIDE, STRIDE, SIZE[1] // STRIDE, STRIDE)
    shares = np.stack([cells.max(axis=3).mean(axis=1), cells.max(axis=1).mean(axis=2)], -1).clip(1e-4, 1 - 1e-4)
    return tf.constant(np.log(shares / (1 - shares))[None], tf.float32)


def refined(logits, box):
    corner = np.array([0, 32, 0, 32])
    rows = tf.constant([[(box - corner) / 192, np.zeros(4)]], tf.float32)
    moved, padding = side_refinement.refined(logits, rows, tf.constant(IMAGE), SIZE).numpy()[0]
    assert not padding.any()
    return moved * 192 + corner


@pytest.mark.parametrize("seed", range(5))
def test_loose_sides_move_to_the_objects_within_half_a_cell(seed):
    rng = np.random.default_rng(seed)
    truth = np.array([30, 60, 165, 200]) + rng.integers(-8, 9, 4)
    np.testing.assert_allclose(refined(foreground(truth), truth + rng.uniform(-16, 16, 4)), truth, atol=STRIDE / 2)


def test_a_side_stays_where_another_object_touches_or_nothing_is_seen():
    given = np.array([30, 44, 170, 133])
    beside = refined(foreground([40, 40, 160, 130], [40, 130, 160, 220]), given)
    np.testing.assert_allclose(beside, [40, 40, 160, 133], atol=1.5)
    np.testing.assert_allclose(refined(0 * foreground(), given), given, atol=1)


def test_the_loss_is_least_for_the_objects_own_outline():
    truth, grid = np.array([40, 64, 160, 200]), PointGrid.with_bins(SIZE, (8, 16, 32), 12)

    def loss(logits, boxes):
        count = len(boxes)
        labels = assigners.anchor_free_targets(grid, boxes, np.zeros(count, int), np.zeros(count, bool), 100)
        term = side_refinement.loss(logits, {name: tf.constant(each[None]) for name, each in labels.items()}, STRIDE)
        return float(term.total[0] / term.weight[0])

    assert loss(foreground(truth), truth[None] * 1.0) < 1e-3
    assert loss(0 * foreground(), truth[None] * 1.0) == pytest.approx(np.log(2))
    assert all(loss(foreground(truth + step), truth[None] * 1.0) > 0.1 for step in STRIDE * np.eye(4, dtype=int))
    assert loss(foreground(truth), np.zeros((0, 4))) == 0


def choices(data, **given):
    task = settled("detect", data, **given)
    return task.model.input_size[0], task.augmentation.mosaic, task.model.head.refine_sides, task.tile_size


@pytest.mark.parametrize(
    ("sides", "expected"),
    [
        ([100], (448, 0.85, False, None)),
        ([200], (320, 0.0, True, None)),  # 200 pixels of the input, as of the image.
        ([300], (224, 0.0, True, None)),
        ([300, 280, 20], (448, 0.0, True, None)),  # The small ones keep their pixels.
    ],
)
def test_the_choices_follow_the_objects_size(sides, expected, tmp_path):
    assert choices(write_boxes(tmp_path, 320, [[(0, 5, 5, side) for side in sides]] * 4)) == expected


@pytest.mark.parametrize(("recipe", "expected"), [("small", (224, 0.0, True, None)), ("gpu", (512, 0.8, False, None))])
def test_the_small_recipe_adapts_to_large_objects_and_the_gpu_recipe_does_not(recipe, expected, tmp_path):
    assert choices(write_boxes(tmp_path, 320, [[(0, 5, 5, 290)]] * 4), recipe=recipe) == expected


def test_a_rare_small_class_keeps_the_usual_input_and_the_users_keys_win(tmp_path):
    data = write_boxes(tmp_path, 448, [[(0, 5, 5, 400 + more) for more in range(30)] + [(1, 9, 9, 12)]] * 4)
    assert choices(data) == (448, 0.0, True, None)
    assert choices(data, params_override={auto.LARGE_OBJECT_SIDE: None}) == (448, 0.85, False, None)
    assert choices(data, params_override={auto.MOSAIC: 0.3, auto.REFINE_SIDES: False}) == (448, 0.3, False, None)


@pytest.mark.slow
def test_a_model_that_refines_its_boxes_passes_the_exports_checks(tmp_path):
    tiny.train("detect", tmp_path / "run", **{auto.REFINE_SIDES: True})
    assert tiny.logged(tmp_path / "run", "validation")[-1]["loss/sides"] > 0
    for form in ("onnx", "tflite"):
        official_ext.export(tmp_path / "run", format=form)
    assert_same_in_openvino(tmp_path / "run/export-onnx")


@pytest.mark.parametrize("value", ["false", "true"])
def test_a_printed_config_still_chooses_a_key_of_the_head_unless_it_is_edited(value, tmp_path):
    text = saving.to_yaml(official_ext.load_config("detect"))
    (tmp_path / "mine.yaml").write_text(text.replace("refine_sides: false", f"refine_sides: {value}"))
    keys = official_ext.load_config(config_file=tmp_path / "mine.yaml").task.auto.keys
    assert auto.MAX_BOXES in keys and (auto.REFINE_SIDES in keys) == (value == "false")


def test_a_config_of_format_2_chooses_as_it_did(tmp_path):
    (tmp_path / "old.yaml").write_text("{format_version: 2, experiment: detect, task: {auto: {min_side: 448}}}")
    data = write_boxes(tmp_path / "data", 320, [[(0, 5, 5, 300)]] * 4)
    task = auto_settings.settled(official_ext.load_config(config_file=tmp_path / "old.yaml", data=data)).task
    assert (task.model.input_size, task.augmentation.mosaic, task.model.head.refine_sides) == ([448, 448], 0.85, False)
