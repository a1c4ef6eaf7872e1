import types

import numpy as np
import pytest

from official_ext.data.augment import feature_mosaic
from official_ext.data.augment import mosaic as augment_mosaic
from official_ext.data.sampling import Draw

SIZE = (192, 256)
SETTINGS = {"mosaic": 1, "mosaic_until": 0.5, "min_visibility": 0.25, "hue": 0, "saturation": 0, "brightness": 0}


def view(number, rng):
    """Each pixel and each cell holds its own centre and the view's number. The box's class is that number."""

    def places(stride):
        rows, columns = (np.indices([side // stride for side in SIZE]) + 0.5) * stride
        return np.stack([rows, columns, np.full_like(rows, number)], axis=-1)

    corner = rng.uniform(0.1, 0.6, 2)
    return {
        "image": places(1).astype(np.uint8),
        "features/3": places(8).astype(np.float16),
        "features/4": places(16).astype(np.float16),
        "boxes": np.array([[*corner, *corner + rng.uniform(0.1, 0.3, 2)]], np.float32),
        "classes": np.array([number]),
        "is_crowd": np.array([False]),
    }


def mosaic(seed, step=0, scale=(0.6, 1.6)):
    rng = np.random.default_rng(seed)
    views = [view(number, rng) for number in range(6)]
    settings = types.SimpleNamespace(**SETTINGS, cached_scale=scale)
    return views, feature_mosaic.augment(views[0], settings, Draw.at(seed, step, 0, 10, views))


@pytest.mark.parametrize("seed", range(20))
def test_maps_and_boxes_follow_the_pixels(seed):
    views, made = mosaic(seed)
    image = made["image"].astype(float)
    for name, stride in (("features/3", 8), ("features/4", 16)):
        middle = slice(stride // 2 - 1, stride // 2 + 1)
        centres = image.reshape(SIZE[0] // stride, stride, -1, stride, 3)[:, middle, :, middle].mean(axis=(1, 3))
        # Past the outermost cells' centres, a map keeps their values.
        wanted = (centres[..., :2] + 0.5).clip(stride / 2, np.subtract(SIZE, stride / 2))
        np.testing.assert_allclose(made[name][..., :2], wanted, atol=0.8)
        np.testing.assert_array_equal(made[name][..., 2], centres[..., 2])
    for box, number, is_crowd in zip(made["boxes"], made["classes"], made["is_crowd"], strict=True):
        top, left, bottom, right = np.rint(box * np.tile(SIZE, 2)).astype(int)
        if bottom > top and right > left:
            shown, whole = image[top:bottom, left:right], views[number]["boxes"][0] * np.tile(SIZE, 2)
            assert (shown[..., 2] == number).all()
            assert (shown[0, 0, :2] > whole[:2] - 2).all() and (shown[-1, -1, :2] < whole[2:] + 2).all()
            share = np.prod(shown[-1, -1, :2] - shown[0, 0, :2] + 1) / np.prod(whole[2:] - whole[:2])
            assert share < 0.32 if is_crowd else share > 0.18
    # And no object in view lacks a box.
    boxed = np.zeros(SIZE, bool)
    for top, left, bottom, right in np.rint(made["boxes"] * np.tile(SIZE, 2)).astype(int):
        boxed[top:bottom, left:right] = True
    wholes = np.array([each["boxes"][0] for each in views])[made["image"][..., 2]] * np.tile(SIZE, 2)
    assert boxed[((image[..., :2] > wholes[..., :2] + 2) & (image[..., :2] < wholes[..., 2:] - 2)).all(axis=-1)].all()


def test_without_zoom_the_cells_are_the_backbones_own():
    assert not (mosaic(0, scale=(1, 1))[1]["features/4"][..., :2] % 16 - 8).any()


def test_the_end_of_a_run_sees_whole_views():
    views, made = mosaic(0, step=5)
    np.testing.assert_equal(made, views[0])


def test_the_plain_view_is_the_letterbox():
    example = {"classes": np.array([0]), "boxes": np.array([[0, 0, 1, 0.5]], np.float32)}
    plain = augment_mosaic.plain({**example, "image": np.full((30, 120, 3), 7, np.uint8)}, (64, 64))
    assert (plain["boxes"] * 64).tolist() == [[24, 0, 40, 32]]
    assert np.flatnonzero(plain["image"][:, 0, 0] == 7).tolist() == list(range(24, 40))
