"""Oriented boxes: their geometry against Shapely's, and that they follow the pixels through transforms and tiles."""

import numpy as np
import pytest
import shapely
from PIL import Image
from shapely import affinity

from official_ext import kinds
from official_ext.data.sampling import Draw
from official_ext.evaluation.average_precision import coco_scores, match
from official_ext.kinds import box_geometry, oriented_boxes
from official_ext.kinds.boxes import matching
from tests.kinds.test_instances import SIZE, transforms_of

FIELD = kinds.OrientedBoxes()
KIND = kinds.Boxes(0.0, ["id"], fields=[FIELD])
RED = 12


def ship(y, x, length, width, degrees):
    """[4, 2] as (y, x) in pixels, made without the code under test."""
    upright = shapely.box(x - length / 2, y - width / 2, x + length / 2, y + width / 2)
    return shapely.get_coordinates(affinity.rotate(upright, degrees))[:4, ::-1]


def ships(rng, count, size=SIZE):
    ranges = [(0, size[0]), (0, size[1]), (10, 90), (4, 40), (-180, 180)]
    return np.array([ship(*(rng.uniform(*each) for each in ranges)) for _ in range(count)])


def moored(y, x, count, length=80, width=10, degrees=45):
    step = width * 1.05 * np.array([np.cos(np.radians(degrees)), -np.sin(np.radians(degrees))])
    return np.array([ship(*((y, x) + step * place), length, width, degrees) for place in range(count)])


def true_iou(one, other):
    first, second = shapely.polygons(one)[:, None], shapely.polygons(other)
    return shapely.area(shapely.intersection(first, second)) / shapely.area(shapely.union(first, second))


def labels_of(pixels, size=SIZE):
    corners, count = np.float32(pixels / size).reshape(-1, 4, 2), len(pixels)
    boxes = np.concatenate([corners.min(axis=1), corners.max(axis=1)], axis=1).clip(0, 1)
    usual = {"classes": np.zeros(count, int), "is_crowd": np.zeros(count, bool), "area": np.ones(count)}
    return {"image": np.zeros((*size, 3), np.uint8), "boxes": boxes, "oriented": corners, **usual}


def outputs_of(pixels, size=SIZE, **changes):
    found = {**labels_of(pixels, size), "scores": np.linspace(0.9, 0.8, len(pixels), dtype=np.float32), **changes}
    return {f"detection_{name}": found[name] for name in ("boxes", "oriented", "classes", "scores")}


def test_iou_is_shapelys():
    pixels = np.concatenate([ships(np.random.default_rng(0), 60), moored(50, 50, 3)])
    objects = KIND.instances({**labels_of(pixels), "oriented": pixels / SIZE})
    np.testing.assert_allclose(FIELD.similarity(objects, objects, SIZE), true_iou(pixels, pixels), atol=1e-9)


def test_a_rectangle_survives_its_five_numbers_from_any_corner_and_either_way_round():
    pixels = np.concatenate([ships(np.random.default_rng(1), 50), [ship(9, 9, 8, 8, turn) for turn in (0, 20, 45, 90)]])
    for corners in (pixels, pixels[:, ::-1], np.roll(pixels, 1, axis=1)):
        again = oriented_boxes.corners_of(oriented_boxes.rectangles(corners))
        np.testing.assert_allclose(true_iou(again, pixels).diagonal(), 1, atol=1e-6)


def test_clipping_keeps_what_is_in_view_and_the_angle():
    pixels, frame = ships(np.random.default_rng(2), 200, (200, 240)) - 40, shapely.box(0, 0, *SIZE)
    clipped = FIELD.clip(pixels / SIZE)
    seen, kept = shapely.intersection(shapely.polygons(pixels), frame), shapely.polygons(clipped * SIZE)
    assert (FIELD.is_labelled(clipped) == (shapely.area(seen) > 0)).all() and FIELD.check(clipped) is None
    rows = shapely.area(seen) > 1
    assert shapely.covers(shapely.buffer(kept, 1e-6), seen)[rows].all()
    assert (shapely.area(kept) <= 2.001 * shapely.area(seen))[rows].all()
    angles = (oriented_boxes.rectangles(each[rows])[:, 4] for each in (pixels, clipped * SIZE))
    np.testing.assert_allclose(*angles, atol=1e-6)


def painted(rng, first_id):
    pixels = np.array([ship(64, x, rng.uniform(50, 70), rng.uniform(20, 30), rng.uniform(0, 360)) for x in (40, 120)])
    example, ids = labels_of(pixels), np.arange(first_id, first_id + 2)
    for polygon, number in zip(shapely.polygons(pixels), ids, strict=True):
        example["image"][shapely.contains_xy(polygon, *np.indices(SIZE) + 0.5)] = RED * number, 0, 255
    return {**example, "id": ids}


TRANSFORMS = transforms_of(KIND)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_the_corners_follow_the_pixels(name):
    views, checked = [painted(np.random.default_rng(index), 1 + 2 * index) for index in range(8)], 0
    for seed in range(8):
        view = TRANSFORMS[name](views[seed], Draw(np.random.default_rng(seed), 0, views))
        size = view["image"].shape[:2]
        for corners, box, number in zip(view["oriented"] * size, view["boxes"] * (size * 2), view["id"], strict=True):
            is_own = (view["image"] == (RED * number, 0, 255)).all(axis=2)
            visible = shapely.intersection(shapely.Polygon(corners), shapely.box(*box))
            if visible.area > 300 and np.count_nonzero(view["id"] == number) == 1:
                inner, outer = (shapely.contains_xy(visible.buffer(by), *np.indices(size) + 0.5) for by in (-2, 2))
                assert is_own[inner].mean() > 0.99
                assert outer[is_own].mean() > 0.99 or name == "affine", "only its margins mirror the image"
                checked += 1
    assert checked >= 6


def test_a_neighbour_does_not_pass_for_a_moored_ship():
    pixels = moored(50, 80, 2)
    example, outputs = labels_of(pixels[:1]), outputs_of(pixels[1:])
    assert (
        matching.pair(example, outputs).is_right.all() and not matching.pair(example, outputs, [FIELD]).is_right.any()
    )
    assert coco_scores([match(example, outputs, field=FIELD)], ["ship"])["AP50"] == 0
    assert coco_scores([match(example, outputs_of(pixels[:1]), field=FIELD)], ["ship"])["AP"] == pytest.approx(1)


def test_audit_finds_an_unlabelled_ship_between_its_neighbours_and_a_wrong_angle():
    pixels, kind = moored(50, 80, 3), kinds.Boxes(fields=[FIELD])
    crossed = np.array([*pixels[:2], ship(*pixels[2].mean(axis=0), 80, 10, 135)])
    reviews = [kind.review(labels_of(own), outputs_of(pixels)) for own in (pixels[::2], crossed, *[pixels] * 60)]
    missing, turned, *others = kind.suspicions(
        reviews, kinds.AuditedSplit(["ship"], is_training=False, embeddings=None)
    )
    assert missing.reason.startswith("missing box") and min(missing.score, turned.score) > 0.5
    assert max(each.score for each in others) < 0.1


@pytest.mark.parametrize("seed", range(6))
def test_tiles_give_each_moored_ship_once_also_one_longer_than_a_tile(seed):
    rng, size = np.random.default_rng(seed), (300, 340)
    places = rng.uniform(130, 170, 2)
    pixels = moored(*places, 4, length=(70, 240)[seed % 2], degrees=rng.uniform(25, 65) + 90 * (seed > 2))
    example = {**labels_of(pixels, size), "classes": np.array([0, 0, 1, 0])}
    kind, windows = kinds.Boxes(0.1, fields=[FIELD], overlapping_classes=[]), kinds.Windows.over(size, (128, 128), 0.25)
    merger = kind.tile_merger(windows)
    for number in range(len(windows)):
        seen = kind.instances(kind.warp(example, windows[number]))
        seen = seen[oriented_boxes.areas(seen["oriented"]) * 128**2 > 150]
        seen = seen[rng.permutation(len(seen))]
        merger.add(number, outputs_of(seen["oriented"] * 128, (128, 128), classes=seen["classes"]))
    found = kind.detections(merger.result(), 0.3)
    assert len(found) == 4 and true_iou(pixels, found["oriented"] * size).max(axis=1).min() > 0.8
    assert len(box_geometry.overlapping(found["boxes"], 0.5)), "their upright boxes would be taken for one"


def test_the_polygon_is_drawn_in_place_of_the_upright_box():
    canvas = kinds.Canvas(Image.new("RGB", SIZE[::-1]), ["ship"])
    corners = ship(70, 80, 90, 20, 45)
    KIND.draw_outputs(canvas, outputs_of(corners[None]))
    is_drawn = np.asarray(canvas.image).any(axis=2)
    assert is_drawn[tuple(corners[2:].mean(axis=0).astype(int))]
    assert not is_drawn[int(corners[:, 0].max()) - 4 :, : int(corners[:, 1].min()) + 4].any()
