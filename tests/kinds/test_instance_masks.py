"""A mask for each object: it follows the pixels, is scored as pycocotools scores it, and merges across tiles."""

import contextlib
import io
import tracemalloc
import types

import cv2
import numpy as np
import pytest
from pycocotools import mask as coco_masks
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from official_ext import kinds
from official_ext.data import serialization
from official_ext.data.augment import feature_mosaic, mosaic
from official_ext.evaluation.average_precision import coco_scores, match
from official_ext.kinds.instance_masks import windows_of

MASKS = kinds.InstanceMasks()
KIND = kinds.Boxes(fields=[MASKS], min_visibility=0)


def blobs(rng, size, count):
    """Objects that do not overlap. Many have holes, are in pieces or touch the frame."""
    numbers = np.zeros(size, np.uint8)
    for number in range(1, count + 1):
        centre, radius = rng.integers(size)[::-1], int(rng.integers(10, 22))
        cv2.circle(numbers, centre.tolist(), radius, number, cv2.FILLED)
        cv2.circle(numbers, (centre + rng.integers(-9, 9, 2)).tolist(), 5, 0, cv2.FILLED)
        cv2.circle(numbers, (centre + radius).tolist(), 5, number, cv2.FILLED)
    return [mask for number in range(1, count + 1) if (mask := numbers == number).any()]


def boxes_of(masks):
    corners = [[*places.min(axis=0), *places.max(axis=0) + 1] for places in map(np.argwhere, masks)]
    return np.float32(np.array(corners) / (masks[0].shape * 2))


def example_of(masks):
    """An object's class is its level in the image, so the pixels say whose they are."""
    classes = 20 * np.arange(1, len(masks) + 1)
    image = np.dstack([np.tensordot(classes, masks, 1).astype(np.uint8)] * 3)
    example = {"image": image, "boxes": boxes_of(masks), "classes": classes, "masks": MASKS.encode(masks)}
    return {**example, **KIND.defaults(example)}


def assert_on_their_pixels(example):
    """All but the pixels at an edge, which interpolation blends."""
    image, square = example["image"], np.ones((5, 5), np.uint8)
    masks = np.array([MASKS.pixels(value, image.shape) for value in example["masks"]])
    for level in range(20, 140, 20):
        shown = np.uint8((image == level).all(axis=2))
        own = np.uint8(masks[example["classes"] == level].any(axis=0))
        assert not (cv2.erode(shown, square, borderValue=0) > own).any()
        assert not (cv2.erode(own, square, borderValue=0) > shown).any()


@pytest.mark.parametrize("seed", range(5))
def test_a_mask_is_kept_exactly_and_written_as_pycocotools_writes_it(seed):
    rng = np.random.default_rng(seed)
    size = tuple(rng.integers(30, 90, 2).tolist())
    masks = [*blobs(rng, size, 5), np.ones(size, bool), np.zeros(size, bool), rng.random(size) < 0.5]
    stored = serialization.decode(
        bytearray(serialization.encode({"masks": MASKS.encode(masks), "none": MASKS.encode([])}))
    )
    assert stored["none"].shape == (0,)
    for mask, value in zip(masks, stored["masks"], strict=True):
        np.testing.assert_array_equal(MASKS.pixels(value, size), mask)
        counts = coco_masks.encode(np.asfortranarray(mask, np.uint8))["counts"].decode()
        assert MASKS.to_json(value, size) == {"segmentation": {"size": [*size], "counts": counts}, "area": mask.sum()}


@pytest.mark.parametrize("seed", range(8))
def test_flips_and_tiles_move_a_mask_exactly_and_what_left_the_view_stays_gone(seed):
    rng = np.random.default_rng(seed)
    masks = blobs(rng, (70, 90), 6)
    flip = kinds.Flip(*(rng.random(3) < 0.5).tolist())
    size = flip.pixels(masks[0]).shape
    tile = kinds.Tile(size, *rng.integers(25, size=2).tolist(), (40, 45))
    back = kinds.Projective.into(size, tile.top, tile.left, *tile.size)
    values = MASKS.warp(MASKS.clip(MASKS.warp(MASKS.warp(MASKS.encode(masks), flip), tile)), back)
    for mask, value in zip(masks, values, strict=True):
        np.testing.assert_array_equal(MASKS.pixels(value, size), back.pixels(tile.pixels(flip.pixels(mask)), 0))


def test_a_turned_mask_is_clipped_and_a_shrunk_one_takes_less_room():
    values, middle = MASKS.encode([np.ones((400, 400), bool)]), kinds.Projective.into((80, 80), 20, 20, 40, 40)
    turn = kinds.Affine(cv2.getRotationMatrix2D((199.5, 199.5), 45, 1.5), (400, 400))
    (clipped,) = MASKS.warp(MASKS.clip(MASKS.warp(values, turn)), middle)
    np.testing.assert_array_equal(MASKS.pixels(clipped, (80, 80)), middle.pixels(np.ones((40, 40), bool), 0))
    masks = [mask.repeat(4, 0).repeat(4, 1) for mask in blobs(np.random.default_rng(0), (60, 80), 3)]
    large = MASKS.encode(masks)
    for mask, before, after in zip(masks, large, MASKS.warp(large, kinds.Resize((60, 80))), strict=True):
        assert len(after) < len(before) and (MASKS.pixels(after, (60, 80)) == mask[::4, ::4]).all()


@pytest.mark.parametrize("seed", range(12))
def test_masks_follow_the_pixels_through_a_mosaic_and_a_mosaic_of_cached_views(seed):
    rng = np.random.default_rng(seed)
    turns = {"rotation": 40 * (seed % 2), "perspective": 0.1 * (seed % 3 == 0)}
    settings = types.SimpleNamespace(
        **dict(mosaic=1, mixup=0, mosaic_until=1, flip_horizontal=True, flip_vertical=True, scale=(0.7, 1.4), **turns),
        **{"shift": 0.1, "hue": 0, "saturation": 0, "brightness": 0, "min_visibility": 0, "cached_scale": (0.75, 1.33)},
    )

    def photograph():
        return example_of(blobs(rng, tuple(rng.integers(100, 140, 2)), 6))

    def view():
        draw = types.SimpleNamespace(rng=rng, progress=0, partner=photograph)
        made = mosaic.augment(photograph(), (128, 128), settings, draw, kinds=[KIND])
        assert_on_their_pixels(made)
        return {**made, "features/4": np.zeros((8, 8, 1), np.float16)}

    draw = types.SimpleNamespace(rng=rng, progress=0, partner=view)
    assert_on_their_pixels(feature_mosaic.augment(view(), settings, draw, [KIND]))


def outputs_for(masks, scores, classes, side=64):
    """What a faultless model would give, by OpenCV alone."""
    boxes, size, grids = boxes_of(masks), np.array(masks[0].shape), []
    for mask, window in zip(masks, windows_of(boxes), strict=True):
        steps = (np.arange(side) + 0.5) / side
        y, x = (np.float32((window[at] + steps * (window[at + 2] - window[at])) * size[at] - 0.5) for at in (0, 1))
        grids.append(cv2.remap(np.float32(mask), *np.meshgrid(x, y), cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE))
    values = boxes, np.float32(scores), np.int32(classes), np.array(grids)
    named = {
        f"detection_{name}": own for name, own in zip(("boxes", "scores", "classes", "masks"), values, strict=True)
    }
    return {**named, "num_detections": np.array(len(masks))}


@pytest.mark.parametrize("seed", range(3))
def test_mask_scores_equal_pycocotools_with_crowds(seed):
    rng, images, truths, results, matches = np.random.default_rng(seed), [], [], [], []
    for image in range(8):
        size = tuple(rng.integers(80, 140, 2).tolist())
        masks = blobs(rng, size, 6)
        example = example_of(masks)
        example |= {"classes": rng.integers(2, size=len(masks)), "is_crowd": rng.random(len(masks)) < 0.25}
        guesses = [np.roll(mask, rng.integers(-3, 4, 2), (0, 1)) for mask in masks * 2]
        outputs = outputs_for(guesses, rng.random(len(guesses)), np.tile(example["classes"], 2), side=24)
        matches.append(match(example, outputs, field=MASKS))
        images.append({"id": image, "height": size[0], "width": size[1]})
        for mask, label, is_crowd in zip(masks, example["classes"].tolist(), example["is_crowd"], strict=True):
            runs = coco_masks.encode(np.asfortranarray(mask, np.uint8))
            entries = {"segmentation": runs, "area": mask.sum(), "iscrowd": int(is_crowd), "category_id": label}
            truths.append({"id": len(truths) + 1, "image_id": image, **entries})
        found = KIND.detections(outputs)
        for value, label, score in zip(found["masks"], found["classes"].tolist(), found["scores"], strict=True):
            results.append({"image_id": image, "category_id": label, "score": score, **MASKS.to_json(value, size)})
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO()
        truth.dataset = {"info": {}, "images": images, "annotations": truths, "categories": [{"id": 0}, {"id": 1}]}
        truth.createIndex()
        reference = COCOeval(truth, truth.loadRes(results), "segm")
        reference.evaluate(), reference.accumulate(), reference.summarize()
    scores = coco_scores(matches, ["a", "b"])
    assert 0.1 < scores["AP"] < 0.9
    np.testing.assert_allclose([scores["AP"], scores["AP50"], scores["AP75"]], reference.stats[:3], atol=1e-9)


def test_an_object_with_no_mask_is_neither_missed_nor_a_false_alarm():
    masks = blobs(np.random.default_rng(0), (90, 90), 3)
    example = example_of(masks) | {"classes": np.zeros(3, int)}
    example["masks"][0] = MASKS.read([types.SimpleNamespace(bitmaps=())], (90, 90))[0]
    outputs = outputs_for(masks, [0.9, 0.8, 0.7], [0] * 3)
    assert coco_scores([match(example, outputs, field=MASKS)], ["a"])["AP50"] == pytest.approx(1)


@pytest.mark.parametrize("seed", range(4))
def test_tiles_give_each_mask_whole_also_one_that_no_tile_holds(seed):
    size, ring = (200, 260), np.zeros((200, 260), np.uint8)
    cv2.ellipse(ring, (130, 100), (100, 60), 10 * seed, 0, 360, 1, cv2.FILLED)
    masks = [ring > 0, *blobs(np.random.default_rng(seed), size, 8)]
    windows = kinds.Windows.over(size, (112, 112), 0.25)
    merger = KIND.tile_merger(windows)
    for number in range(len(windows)):
        seen = {label: part for label, mask in enumerate(masks) if (part := windows[number].pixels(mask)).any()}
        merger.add(number, outputs_for(list(seen.values()), [0.9] * len(seen), list(seen)))
    found = KIND.detections(merger.result())
    ious = MASKS.similarity(found, KIND.instances(example_of(masks)), size)
    assert ious.max(axis=0).min() > 0.93, ious.max(axis=0)


def test_an_export_whose_masks_are_shifted_does_not_agree():
    masks = blobs(np.random.default_rng(0), (90, 90), 3)
    outputs = outputs_for(masks, [0.9, 0.8, 0.7], [0] * 3)
    grids = outputs["detection_masks"]
    for changed, is_same in ((grids + 1e-4, True), (np.roll(grids, 1, axis=1), False)):
        KIND.compare(comparison := kinds.Comparison(), outputs, {**outputs, "detection_masks": changed}, (90, 90))
        assert (not comparison.excesses()) == is_same


def test_a_thousand_touching_masks_take_no_room_for_each_pixel():
    side, cell = 2000, np.ones((62, 62), bool)
    corners = 62 * np.indices((32, 32)).reshape(2, -1).T
    drawn = [types.SimpleNamespace(bitmaps=[kinds.instance_masks.Bitmap(cell, left, top)]) for top, left in corners]
    boxes, count = np.float32(np.hstack([corners, corners + 62]) / side), len(corners)
    example = {"image": np.broadcast_to(0, (side, side, 3)), "boxes": boxes, "classes": np.zeros(count, int)}
    grids = np.broadcast_to(np.float32(np.pad(np.ones((8, 8)), 1)), (count, 10, 10))
    outputs = {"boxes": boxes, "classes": example["classes"], "scores": np.ones(count), "masks": grids}
    tracemalloc.start()
    example |= {"masks": MASKS.read(drawn, (side, side)), **KIND.defaults(example)}
    matches = match(example, {f"detection_{name}": own for name, own in outputs.items()}, field=MASKS)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6 and coco_scores([matches], ["cell"])["AP"] == pytest.approx(1)
