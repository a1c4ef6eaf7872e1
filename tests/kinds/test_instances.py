"""Under every transform, each field of an `Instances` moves with the pixels and stays with its object."""

import dataclasses
import json
import types

import numpy as np
import pytest

from official_ext import UserError, kinds
from official_ext.data import augment
from official_ext.data.augment import feature_mosaic, mosaic
from official_ext.data.augment.operations import LabelSwaps
from official_ext.data.images.resizing import SizeLimit
from official_ext.data.sampling import Draw
from official_ext.evaluation.average_precision import coco_scores, match
from official_ext.kinds import dispatch
from official_ext.kinds.tiler import Tiler

SIZE = (128, 160)
SEEDS = range(12)


@kinds.register_field("test_regions")
@dataclasses.dataclass(frozen=True)
class Regions(kinds.FieldKind):
    """A mask for each object: a field that the package does not have."""

    def warp(self, values, transform):
        return transform.pixels(values.transpose(1, 2, 0), 0).transpose(2, 0, 1)


TIP = kinds.Points("tip")
KIND = kinds.Boxes(0.0, ["id"], fields=[TIP, Regions("region")])
# Each object has its own red, which is its id times this. Its tip is a green square, and only objects have blue.
RED = 12


def painted(rng, first_id, size=SIZE):
    """Two objects, in the left and the right half. Their class is their id's parity."""
    image, regions = np.zeros((*size, 3), np.uint8), np.zeros((2, *size), np.uint8)
    ids, boxes, tips = np.arange(first_id, first_id + 2), [], []
    for half, number in enumerate(ids):
        top, left = rng.integers(4, 40), half * size[1] // 2 + rng.integers(4, 16)
        bottom, right = top + rng.integers(48, 80), left + rng.integers(44, 60)
        y, x = rng.integers(top + 12, bottom - 12), rng.integers(left + 12, right - 12)
        image[top:bottom, left:right], regions[half, top:bottom, left:right] = (RED * number, 0, 255), 1
        image[y - 4 : y + 4, x - 4 : x + 4, 1] = 255
        boxes.append([top, left, bottom, right])
        tips.append([y, x])
    places = {"boxes": np.float32(np.divide(boxes, size * 2)), "tip": np.float32(np.divide(tips, size))}
    return {"image": image, **places, "classes": ids % 2, "is_crowd": np.zeros(2, bool), "id": ids, "region": regions}


def assert_fields_follow(example):
    """Returns how many tips it could check."""
    objects, image = KIND.instances(example), example["image"].astype(int)
    size, tips = np.array(image.shape[:2]), 0
    assert set(objects.arrays) == {"boxes", "classes", "is_crowd", "id", "tip", "region"}
    assert (objects["classes"] == objects["id"] % 2).all()
    for box, tip, region, number in zip(*(objects[name] for name in ("boxes", "tip", "region", "id")), strict=True):
        is_own = (image[..., 0] == RED * number) & (image[..., 2] == 255)
        if region.sum() > 200:
            assert is_own[region > 0].mean() > 0.7
            places = (np.argwhere(region) + 0.5) / size
            assert (places > box[:2] - 2 / size).all() and (places < box[2:] + 2 / size).all()
        if np.isfinite(tip).all():
            assert (tip >= box[:2] - 1e-6).all() and (tip <= box[2:] + 1e-6).all()
            if (np.minimum(tip - box[:2], box[2:] - tip) * size > 1).all():  # Not on a seam of a mosaic.
                assert image[tuple((tip * size).astype(int))].tolist() == [RED * number, 255, 255]
                tips += 1
    return tips


def settings(**changes):
    usual = {"mosaic": 1, "mixup": 0, "mosaic_until": 1, "flip_horizontal": True, "flip_vertical": True, "shift": 0.2}
    usual |= {"scale": [0.6, 1.5], "cached_scale": [0.6, 1.6], "rotation": 0, "perspective": 0, "min_visibility": 0}
    colours = dict.fromkeys(("hue", "saturation", "brightness", "color"), 0)
    return types.SimpleNamespace(**{**usual, **colours, "quarter_turns": True, **changes})


def draw_of(seed, **extra):
    rng = np.random.default_rng(seed)
    return Draw(rng, 0, [{**painted(rng, 1 + 2 * index), **extra} for index in range(8)])


def transforms_of(kind):
    """Every transform by name, as a function of an example of SIZE and its draw."""
    own, tilted = [kind], settings(rotation=180, perspective=0.2)

    def in_tile(example, draw):
        tile = kinds.Tile(SIZE, *draw.rng.integers(40, size=2), (80, 100))
        return {**kinds.warp_labels(example, tile, own), "image": tile.pixels(example["image"])}

    def in_cached_mosaic(example, draw):
        first, *views = ({**each, "features/4": np.zeros((8, 10, 1), np.float16)} for each in (example, *draw.examples))
        return feature_mosaic.augment(first, settings(), Draw(draw.rng, 0, views), own)

    return {
        "flips": lambda example, draw: augment.flip_and_turn(example, settings(), draw.rng, own),
        "crop": lambda example, draw: augment.random_crop(example, (90, 200), 0, draw.rng, own),
        "affine": lambda example, draw: augment.augment(example, (144, 144), settings(rotation=180), draw.rng, own),
        "shrink": lambda example, draw: SizeLimit(100).apply(example, own),
        "tile": in_tile,
        "letterbox": lambda example, draw: mosaic.plain(example, (192, 128), own),
        "one image": lambda example, draw: mosaic.augment(example, SIZE, settings(mosaic=0), draw, kinds=own),
        "mosaic": lambda example, draw: mosaic.augment(example, SIZE, settings(), draw, kinds=own),
        "tilted mosaic": lambda example, draw: mosaic.augment(example, SIZE, tilted, draw, kinds=own),
        "cached mosaic": in_cached_mosaic,
    }


TRANSFORMS = transforms_of(KIND)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_each_field_moves_with_the_pixels_and_stays_with_its_object(name):
    tips = sum(assert_fields_follow(TRANSFORMS[name](draw.examples[0], draw)) for draw in map(draw_of, SEEDS))
    assert tips >= len(SEEDS)


def test_mixup_keeps_the_fields_of_both_images():
    for draw in map(draw_of, SEEDS):
        view = mosaic.augment(draw.examples[0], SIZE, settings(mixup=1, mosaic=0, scale=[0.6, 0.6]), draw, kinds=[KIND])
        assert len(view["id"]) == 4 and (view["classes"] == view["id"] % 2).all()
        for tip, region in zip((view["tip"] * SIZE).astype(int), view["region"], strict=True):
            assert region[tuple(tip)] and view["image"][tuple(tip)][1] > 80


def test_a_mirror_swaps_classes_and_paired_points():
    kind = kinds.Boxes(fields=[kinds.Points("eyes", 3, mirror_pairs=[[0, 2]])])
    eyes = np.float32([[[0.5, 0.125], [0.25, 0.25], [np.nan, np.nan]]])
    example = {"boxes": np.float32([[0, 0, 1, 0.5]]), "classes": np.array([0]), "eyes": eyes}
    flip, swaps = kinds.Flip(horizontal=True), LabelSwaps(horizontal=((0, 1),))
    found = swaps.apply(kinds.warp_labels(example, flip, [kind]), flip, [kind])
    np.testing.assert_array_equal(found["eyes"], [[[np.nan, np.nan], [0.25, 0.75], [0.5, 0.875]]])
    assert found["classes"].tolist() == [1]
    np.testing.assert_array_equal(kinds.warp_labels(example, kinds.Flip(True, True), [kind])["eyes"], 1 - eyes)


def test_indexing_and_joining_take_every_field():
    objects = KIND.instances(painted(np.random.default_rng(0), 1))
    joined = kinds.Instances.concatenate([objects[1], objects, objects[objects["id"] > 9]])
    assert len(joined) == 3
    np.testing.assert_equal(joined.arrays, {name: own[[1, 0, 1]] for name, own in objects.arrays.items()})
    with pytest.raises(UserError, match="a row for each object"):
        objects.with_field(kinds.Attribute("track"), np.arange(3))
    with pytest.raises(UserError, match="only some have 'track'"):
        kinds.Instances.concatenate([objects, objects.with_field(kinds.Attribute("track"), np.arange(2))])
    with pytest.raises(UserError, match="'angle' is unknown"):
        kinds.Instances({"angle": np.zeros(2)}, [])


@pytest.mark.parametrize("name", [name for name in TRANSFORMS if name != "shrink"])
def test_an_array_of_unknown_kind_is_refused_and_one_number_is_kept(name):
    draw = draw_of(1, altitude=np.float32(9))
    assert TRANSFORMS[name](draw.examples[0], draw)["altitude"] == 9
    with pytest.raises(UserError, match="cannot move 'angle', whose kind is unknown"):
        TRANSFORMS[name]((draw := draw_of(1, angle=np.zeros(2))).examples[0], draw)


def outputs_of(boxes, tips):
    found = {
        "boxes": boxes,
        "scores": np.linspace(0.9, 0.5, len(boxes)),
        "classes": np.zeros(len(boxes), int),
        "tip": tips,
    }
    return {f"detection_{name}": np.asarray(values) for name, values in found.items()}


@pytest.mark.parametrize("seed", SEEDS)
def test_merged_tiles_give_each_object_the_point_from_a_tile_that_saw_it_whole(seed):
    rng, kind = np.random.default_rng(seed), kinds.Boxes(0.1, fields=[TIP])
    corners = 50 * np.indices((5, 6)).reshape(2, -1).T + rng.uniform(0, 25, (30, 2))
    tips, size = corners + rng.uniform(0, 20, (30, 2)), (250, 300)
    truth = {"boxes": np.hstack([corners, corners + 20]) / (size * 2), "tip": tips / size}
    merger = Tiler((100, 100), 0.3, [kind]).merger(size)
    for number in range(len(merger.windows)):
        seen = kinds.warp_labels(truth, merger.windows[number], [kind])
        merger.add(number, outputs_of(seen["boxes"], np.nan_to_num(seen["tip"], nan=0.5)))
    found = kind.detections(merger.result())
    rows = kinds.box_geometry.iou(truth["boxes"], found["boxes"]).argmax(axis=1)
    np.testing.assert_allclose(found["tip"][rows] * size, tips, atol=1e-3)


def test_tiles_refuse_an_output_of_unknown_kind_and_merge_nothing_to_nothing():
    windows = kinds.Windows.over((50, 90), (50, 50), 0.2)
    with pytest.raises(UserError, match="cannot merge the output 'detection_tip'"):
        kinds.Boxes().tile_merger(windows).add(0, outputs_of([[0.0, 0, 1, 1]], [[0.5, 0.5]]))
    merger = kinds.Boxes(fields=[TIP]).tile_merger(windows)
    for number in range(len(windows)):
        merger.add(number, outputs_of(np.zeros((0, 4)), np.zeros((0, 2))))
    assert merger.result()["detection_tip"].shape == (0, 2)


def test_an_exports_check_pairs_the_objects_and_then_compares_their_fields():
    boxes, tips = np.array([[0, 0, 0.5, 0.5], [0.5, 0.5, 1, 1]]), np.array([[0.1, 0.1], [0.9, 0.9]])
    expected = outputs_of(boxes, tips)
    reordered = {name: values[::-1] for name, values in expected.items()}
    for found, excesses in ((reordered, 0), (outputs_of(boxes, tips + 0.02), 1)):
        kinds.Boxes(fields=[TIP]).compare(comparison := kinds.Comparison(), expected, found, (100, 100))
        assert len(comparison.excesses()) == excesses


def test_a_fields_ap_goes_by_its_own_similarity():
    boxes, tips = np.array([[0, 0, 0.5, 0.5], [0.5, 0.5, 1, 1]]), np.array([[0.1, 0.1], [np.nan, np.nan]])
    example = {"image": np.zeros((100, 100, 3)), "boxes": boxes, "classes": np.zeros(2, int), "tip": tips}
    example = dispatch.complete_labels(example, [kinds.Boxes()])
    # OKS is exp(-d^2 / (2 * area * (2 * sigma)^2)): 0.726 at 4 pixels, which passes five of the ten thresholds.
    found = outputs_of(boxes, [[0.1, 0.14], [0.6, 0.6]])
    assert coco_scores([match(example, found)], ["a"])["AP"] == pytest.approx(1)
    assert coco_scores([match(example, found, field=TIP)], ["a"])["AP"] == pytest.approx(0.5)


def test_fields_survive_json_and_an_unregistered_one_is_still_written():
    kind = kinds.Boxes(fields=[kinds.Points("eyes", 2, [[0, 1]]), Regions("region")])
    metadata = json.loads(json.dumps({**dispatch.describe(None, [kind]), "outputs": list(kind.output_fields)}))
    assert dispatch.output_kinds(metadata) == [kind]
    metadata["output_kinds"][0]["settings"]["fields"][1]["kind"] = "absent"
    assert dispatch.unregistered(metadata) == ["absent"]
    (restored,) = dispatch.output_kinds(metadata)
    assert restored.fields[1].to_json(np.ones(2), SIZE) == {"region": [1, 1]}
    assert restored.fields[0].to_json(np.array([[0.5, 0.25], [np.nan, np.nan]]), SIZE) == {"eyes": [[40, 64], None]}
