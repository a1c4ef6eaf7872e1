import numpy as np
import pytest

from official_ext.data.augment.mosaic import augment
from official_ext.data.sampling import Draw
from official_ext.tasks.detection.config import BoxAugmentationConfig

SIZE = (96, 128)
PLAIN = {"hue": 0.0, "saturation": 0.0, "brightness": 0.0, "mosaic": 0.0, "min_visibility": 0.0}


def painted(rng, channel):
    """A black image of any shape, with one rectangle in the channel that is also its class."""
    shape = rng.integers(100, 400, 2)
    start = (rng.uniform(0, 0.5, 2) * shape).astype(int)
    end = start + (rng.uniform(0.3, 0.5, 2) * shape).astype(int)
    image = np.zeros((*shape, 3), np.uint8)
    image[start[0] : end[0], start[1] : end[1], channel] = 255
    boxes = np.array([[*start / shape, *end / shape]], np.float32)
    return {"image": image, "boxes": boxes, "classes": np.array([channel]), "is_crowd": np.array([False])}


def view(seed, progress=0.0, **settings):
    rng = np.random.default_rng(seed)
    examples = [painted(rng, index % 3) for index in range(6)]
    return augment(examples[0], SIZE, BoxAugmentationConfig(**{**PLAIN, **settings}), Draw(rng, progress, examples))


def covered(example, channel, grow):
    centres = np.moveaxis(np.indices(SIZE), 0, -1)[:, :, None] + 0.5
    boxes = example["boxes"][example["classes"] == channel] * np.tile(SIZE, 2)
    return ((centres > boxes[:, :2] - grow) & (centres < boxes[:, 2:] + grow)).all(axis=-1).any(axis=-1)


@pytest.mark.parametrize("mosaic", [0.0, 1.0])
def test_upright_boxes_hold_their_pixels_and_no_others(mosaic):
    for seed in range(40):
        example = view(seed, mosaic=mosaic, flip_vertical=True, scale=[0.3, 2.0], shift=0.3)
        for channel in range(3):
            lit = example["image"][..., channel] > 128
            assert not (lit & ~covered(example, channel, 0.6)).any(), seed
            assert not (~lit & covered(example, channel, -0.8)).any(), seed


def test_turned_and_tilted_boxes_touch_their_pixels():
    for seed in range(40):
        example = view(seed, rotation=180.0, perspective=0.2, scale=[0.45, 0.55], shift=0.03)
        rows, columns = np.nonzero(example["image"][..., 0] > 128)
        extent = [rows.min(), columns.min(), rows.max() + 1, columns.max() + 1]
        np.testing.assert_allclose(example["boxes"][0] * np.tile(SIZE, 2), extent, atol=1.6)


def test_a_turned_and_tilted_mosaic_leaves_no_object_without_a_box():
    for seed in range(40):
        example = view(seed, mosaic=1.0, rotation=180.0, perspective=0.3, scale=[0.4, 2.0])
        for channel in range(3):
            assert not ((example["image"][..., channel] > 128) & ~covered(example, channel, 1)).any(), seed


def test_mixing_adds_boxes_until_it_is_told_to_stop():
    settings = {"mosaic": 1.0, "mixup": 1.0, "mosaic_until": 0.5, "scale": [0.2, 0.2], "shift": 0.0}
    assert len(view(0, progress=0.49, **settings)["boxes"]) == 8
    assert len(view(0, progress=0.5, **settings)["boxes"]) == 1


def test_boxes_that_are_mostly_out_of_view_are_left_out():
    counts = [
        sum(len(view(seed, mosaic=1.0, min_visibility=share)["boxes"]) for seed in range(10)) for share in (0, 0.5, 1)
    ]
    assert counts[0] > counts[1] > counts[2] > 0


@pytest.mark.parametrize("key", ["hue", "saturation", "brightness"])
def test_colour_changes_move_no_box_and_keep_grey_grey(key):
    plain, changed = view(3), view(3, **{key: 0.3})
    np.testing.assert_array_equal(plain["boxes"], changed["boxes"])
    assert (plain["image"] != changed["image"]).any()
    grey = {**plain, "image": np.full((*SIZE, 3), 100, np.uint8)}
    config = BoxAugmentationConfig(**{**PLAIN, key: 0.3})
    assert np.ptp(augment(grey, SIZE, config, Draw(np.random.default_rng(0), 0, []))["image"][48, 64]) == 0
