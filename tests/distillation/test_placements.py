"""A map of each image must come out of every augmentation as the image's own pixels do. So the image is its map."""

import types

import cv2
import numpy as np
import pytest

from official_ext import kinds
from official_ext.data.augment import feature_mosaic, mosaic, operations
from official_ext.data.examples import Examples, Summary
from official_ext.data.sampling import Draw, Tiles
from official_ext.kinds import placements
from official_ext.tasks.classification.pipeline import ClassificationPipeline

SIZE = (64, 64)
SETTINGS = types.SimpleNamespace(
    **dict.fromkeys(("flip_horizontal", "flip_vertical", "quarter_turns"), True),
    **dict.fromkeys(("color", "hue", "saturation", "brightness"), 0),
    scale=(0.6, 1.6),
    cached_scale=(0.75, 1.33),
    shift=0.2,
    rotation=30,
    perspective=0.1,
    mosaic=0.7,
    mosaic_until=1,
    mixup=0,
    mixup_alpha=2,
    min_visibility=0.25,
)
NO_BOXES = {"boxes": np.zeros((0, 4), np.float32), "classes": np.zeros(0, int), "is_crowd": np.zeros(0, bool)}


class Pictures(Examples):
    def __init__(self, labels, sizes=((64, 96), (90, 60), (64, 64))):
        random = np.random.default_rng(0)
        self.images = [cv2.resize(random.integers(0, 256, (3, 3, 3), np.uint8), size[::-1]) for size in sizes]
        names, (heights, widths) = list(map(str, range(len(sizes)))), map(list, zip(*sizes, strict=True))
        self.labels, self.summary = labels, Summary("", 3, "uint8", names, heights, widths, names, [0] * len(sizes))

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return {"image": self.images[index], **self.labels, **placements.whole(index, 2)}


def photograph(draw):
    return operations.augment(draw.partner(), SIZE, SETTINGS, draw.rng)


def patch(draw):
    return operations.flip_and_turn(operations.random_crop(draw.partner(), (70, 70), 0, draw.rng), SETTINGS, draw.rng)


def mixup(draw):
    settings = types.SimpleNamespace(**vars(SETTINGS) | {"scale": (1, 1.5), "shift": 0, "rotation": 0})
    return ClassificationPipeline(SIZE, settings, 2).augment(draw.partner(), draw)


def detector(draw):
    return mosaic.augment(draw.partner(), SIZE, SETTINGS, draw)


def letterbox(draw):
    return mosaic.plain(draw.partner(), SIZE)


def cached(draw):
    return feature_mosaic.augment(draw.partner(), SETTINGS, draw)


LABELS = {
    photograph: {},
    patch: {},
    mixup: {"label": np.int64(0)},
    detector: NO_BOXES,
    letterbox: NO_BOXES,
    cached: {**NO_BOXES, "features/4": np.zeros((4, 4, 1), np.float16)},
}


@pytest.mark.parametrize(
    ("augment", "in_tiles"), [*((each, False) for each in LABELS), (photograph, True), (detector, True)]
)
def test_a_map_follows_the_pixels(augment, in_tiles):
    pictures = Pictures(LABELS[augment], *[[SIZE] * 3] * (augment is cached))
    examples = Tiles(pictures, (40, 40), 0, None) if in_tiles else pictures
    shown = []
    for step in range(25):
        view = augment(Draw.at(0, step, 0, 100, examples))
        maps = [pictures.images[index] for index in view[placements.IMAGE]]
        found, known = placements.sample(view, maps, view["image"].shape)
        errors = np.abs(found - view["image"]).max(axis=2)[known]
        assert np.quantile(errors, 0.85) < 5, step  # The seams of a mosaic blend.
        shown.append(known.mean())
    assert 0.5 < np.mean(shown) <= 1
    assert augment in (mixup, cached) or min(shown) < 1


def test_probabilities_follow_the_classes_that_a_flip_swaps():
    mask = np.int16([[0, 0], [1, 2]]).repeat(32, 0).repeat(32, 1)
    example = {"image": np.zeros((*SIZE, 3), np.uint8), "mask": mask, **placements.whole(0, 3)}
    swaps = operations.LabelSwaps(horizontal=((1, 2),), vertical=((0, 1),))
    for seed in range(12):
        view = operations.flip_and_turn(example, SETTINGS, np.random.default_rng(seed), (kinds.Mask(),), swaps)
        found, _ = placements.sample(view, [np.eye(3)[mask]], SIZE, by_class=True)
        np.testing.assert_array_equal(found.argmax(axis=2), view["mask"])
