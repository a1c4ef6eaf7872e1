"""Labels follow the pixels: seeded properties, against painted pictures and pycocotools."""

import itertools
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from pycocotools import mask as coco

from official_ext import kinds
from official_ext.data import augment
from official_ext.data.images.resizing import SizeLimit
from official_ext.kinds import box_geometry

BOTH = (kinds.Mask(), kinds.Boxes(min_visibility=0))
STILL = {"flip_horizontal": False, "flip_vertical": False, "quarter_turns": False, "scale": [1, 1], "shift": 0}


def settings(**changes):
    return SimpleNamespace(**{**STILL, "rotation": 0, "color": 0, **changes})


def random_boxes(rng, count):
    return np.sort(rng.random((count, 2, 2)), axis=1).reshape(count, 4)


def rectangle(rng):
    """An example whose image, mask and box all show one rectangle."""
    height, width = rng.integers(60, 120, 2)
    top, left = rng.integers(0, (height - 30, width - 30))
    bottom, right = rng.integers((top + 20, left + 20), (height, width))
    mask = np.zeros((height, width), np.int16)
    mask[top:bottom, left:right] = 1
    boxes = np.float32([[top / height, left / width, bottom / height, right / width]])
    return {
        "image": np.uint8(255 * mask)[..., None].repeat(3, 2),
        "mask": mask,
        "boxes": boxes,
        "classes": np.int64([1]),
    }


def extent(mask):
    rows, columns = np.nonzero(mask == 1)
    return [rows.min(), columns.min(), rows.max() + 1, columns.max() + 1]


def box_pixels(example):
    return example["boxes"][0] * (example["image"].shape[:2] * 2)


@pytest.mark.parametrize("declared", [BOTH, None])
@pytest.mark.parametrize("seed", range(25))
def test_a_box_follows_zooms_shifts_flips_and_turns(seed, declared):
    rng = np.random.default_rng(seed)
    size = (96, 96) if seed % 2 else (80, 112)
    changes = settings(flip_horizontal=True, flip_vertical=True, quarter_turns=True, scale=[0.7, 1.2], shift=0.05)
    moved = augment.augment(rectangle(rng), size, changes, rng, declared)
    assert moved["image"].shape[:2] == moved["mask"].shape == size
    np.testing.assert_allclose(box_pixels(moved), extent(moved["mask"]), atol=0.6)
    assert moved["image"][moved["mask"] == 1].mean() > 235 and moved["image"][moved["mask"] == 0].mean() < 20


@pytest.mark.parametrize("seed", range(20))
def test_a_box_encloses_its_rotated_pixels(seed):
    rng = np.random.default_rng(seed)
    moved = augment.augment(rectangle(rng), (200, 240), settings(rotation=180, scale=[0.4, 0.4]), rng, BOTH)
    (top, left, bottom, right), shown = box_pixels(moved), extent(moved["mask"])
    assert top - 0.6 <= shown[0] and left - 0.6 <= shown[1] and shown[2] <= bottom + 0.6 and shown[3] <= right + 0.6
    if moved["boxes"].min() > 0 and moved["boxes"].max() < 1:
        np.testing.assert_allclose([top, left, bottom, right], shown, atol=1.5)


@pytest.mark.parametrize("seed", range(20))
def test_a_crop_keeps_the_resolution_and_pads_with_no_labels(seed):
    rng = np.random.default_rng(seed)
    example = rectangle(rng)
    cropped = augment.random_crop(example, (100, 90), 7, rng, BOTH)
    np.testing.assert_allclose(box_pixels(cropped), extent(cropped["mask"]), atol=1e-4)
    np.testing.assert_array_equal(cropped["image"][..., 0], np.array([0, 255, 7])[cropped["mask"]])
    assert (cropped["mask"] != kinds.UNLABELLED).sum() == np.minimum(example["mask"].shape, (100, 90)).prod()


def transforms(rng):
    yield from (kinds.Flip(*flags) for flags in itertools.product((False, True), repeat=3))
    yield kinds.Resize((90, 35))
    yield kinds.Crop((30, 50), 4, 9, (40, 20))
    yield kinds.Affine(np.eye(2, 3) + rng.uniform(-0.3, 0.3, (2, 3)) * [1, 1, 20], (45, 60))


@pytest.mark.parametrize("seed", range(5))
def test_a_point_lands_on_the_pixel_that_it_was_on(seed):
    places = np.arange(30 * 50).reshape(30, 50)
    for transform in transforms(np.random.default_rng(seed)):
        moved = transform.pixels(np.dstack([places // 50, places % 50]), -1)
        shown = moved[..., 0] >= 0
        assert shown.mean() > 0.3 and (moved[~shown] == -1).all()
        landed = transform.points((moved[shown] + 0.5) / (30, 50)) * moved.shape[:2]
        # Half of an old pixel, as large as the transform makes it.
        reach = np.abs(transform.matrix[1::-1, 1::-1]) @ (0.51 / 30, 0.51 / 50) * moved.shape[:2]
        assert (np.abs(landed - (np.argwhere(shown) + 0.5)) <= reach).all()


def test_only_an_odd_number_of_flips_mirrors():
    for flags in itertools.product((False, True), repeat=3):
        assert kinds.Flip(*flags).mirrors == sum(flags) % 2
        assert kinds.Flip(*flags).moves == any(flags)


def test_a_box_that_leaves_the_view_takes_its_rows_along():
    example = {
        "image": np.zeros((100, 100, 3), np.uint8),
        "boxes": np.float32([[0, 0, 0.2, 0.2], [0, 0.45, 0.2, 0.95], [0, 0.45, 0.2, 0.95], [0, 0.4, 0.2, 0.6]]),
        "classes": np.arange(4),
        "is_crowd": np.array([False, False, True, False]),
        "track": np.arange(8).reshape(4, 2),
    }
    moved = kinds.warp_labels(example, kinds.Crop((100, 100), 0, 0, (50, 50)), [kinds.Boxes(per_box="track")])
    np.testing.assert_allclose(moved["boxes"], [[0, 0, 0.4, 0.4], [0, 0.9, 0.4, 1], [0, 0.8, 0.4, 1]], atol=1e-6)
    assert moved["classes"].tolist() == [0, 2, 3] and moved["track"][:, 0].tolist() == [0, 4, 6]


def test_shrinking_leaves_boxes_as_they_are():
    example = rectangle(np.random.default_rng(0))
    small = SizeLimit(40).apply(example, BOTH)
    assert min(small["mask"].shape) == 40 and small["boxes"] is example["boxes"]
    np.testing.assert_allclose(box_pixels(small), extent(small["mask"]), atol=0.6)


@pytest.mark.parametrize("seed", range(10))
def test_iou_is_that_of_pycocotools(seed):
    rng = np.random.default_rng(seed)
    boxes, others, is_crowd = random_boxes(rng, 7), random_boxes(rng, 9), rng.random(9) < 0.3
    boxes[0, 2:] = boxes[0, :2]
    sized = [np.hstack([each[:, :2], each[:, 2:] - each[:, :2]]) for each in (boxes, others)]
    np.testing.assert_allclose(box_geometry.iou(boxes, others, is_crowd), coco.iou(*sized, is_crowd), atol=1e-12)


@pytest.mark.slow
def test_kinds_and_augmentation_need_no_tensorflow():
    code = "import sys, official_ext.kinds, official_ext.data.augment; sys.exit('tensorflow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
