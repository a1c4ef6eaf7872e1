"""The grid of windows and the merging of their outputs, against answers that are known without tiles."""

import itertools

import numpy as np
import pytest

from official_ext import kinds
from official_ext.common.errors import UserError
from official_ext.kinds import box_geometry
from official_ext.kinds.masks import tile_merging
from official_ext.kinds.tiler import Tiler


def random_windows(rng):
    return kinds.Windows.over(rng.integers(1, 150, 2), rng.integers(16, 70, 2).tolist(), rng.uniform(0.1, 0.75))


def merged(kind, windows, predict):
    merger = kind.tile_merger(windows)
    for number, tile in enumerate(windows):
        merger.add(number, predict(tile))
    return merger.result()


@pytest.mark.parametrize("seed", range(60))
def test_windows_cover_the_image_with_the_fewest_that_overlap_enough(seed):
    rng = np.random.default_rng(seed)
    size, side, overlap = rng.integers(1, 300, 2), int(rng.integers(16, 90)), rng.choice([0, 0.1, 0.25, 0.75])
    windows = kinds.Windows.over(size, (side, side), overlap)
    covered, shares, owners = (np.zeros(size) for _ in range(3))
    centres = np.stack(np.indices(size), axis=-1) + 0.5
    for number, tile in enumerate(windows):
        place = np.s_[tile.top : tile.top + tile.size[0], tile.left : tile.left + tile.size[1]]
        assert covered[place].shape == tuple(np.minimum(size, side))
        covered[place] += 1
        shares[place] += windows.weights(number)
        owners[place] += windows.owns(centres[place], number)
    assert covered.all() and (owners == 1).all()
    np.testing.assert_allclose(shares, 1, atol=1e-5)
    longest_step = int(side - overlap * side)
    for length, starts in zip(size, (windows.tops, windows.lefts), strict=True):
        assert all(0 < step <= longest_step for step in np.diff(starts))
        assert len(starts) == 1 or side + (len(starts) - 2) * longest_step < length


@pytest.mark.parametrize("seed", range(30))
def test_a_mask_is_the_best_class_of_the_blended_logits(seed):
    rng = np.random.default_rng(seed)
    windows = random_windows(rng)
    tiles = rng.normal(size=(len(windows), *windows.size, 3)).astype(np.float32)
    expected = np.zeros((*windows.image_size, 3))
    for number, tile in enumerate(windows):
        expected[tile.top :, tile.left :][: tile.size[0], : tile.size[1]] += (
            tiles[number] * windows.weights(number)[..., None]
        )
    outputs = ({"logits": logits, "mask": logits.argmax(-1).astype(np.int32)} for logits in tiles)
    found = merged(kinds.Mask(), windows, lambda _: next(outputs))
    np.testing.assert_allclose(found["logits"], expected, atol=1e-5)
    np.testing.assert_array_equal(found["mask"], found["logits"].argmax(-1))


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("has_logits", [True, False])
def test_a_model_of_single_pixels_gives_what_it_would_in_one_piece(seed, has_logits):
    """Its mask follows a threshold, and has gaps."""
    rng = np.random.default_rng(seed)
    windows = random_windows(rng)
    logits = rng.normal(size=(*windows.image_size, 2)).astype(np.float32)
    probability = 1 / (1 + np.exp(logits[..., 0] - logits[..., 1]))
    whole = {"mask": np.where(rng.random(probability.shape) < 0.1, -1, probability > 0.8).astype(np.int32)}
    whole.update({"logits": logits, "foreground_probability": probability} if has_logits else {})
    found = merged(kinds.Mask(), windows, lambda tile: {name: tile.pixels(each) for name, each in whole.items()})
    assert found.keys() == whole.keys()
    for name, expected in whole.items():
        np.testing.assert_allclose(found[name], expected, atol=1e-5)


def test_tiles_that_disagree_leave_no_step(monkeypatch):
    windows = kinds.Windows.over((200, 300), (128, 128), 0.25)

    def predict(tile):
        logits = np.full((128, 128, 2), [0, 4 if tile.left == tile.top else -4], np.float32)
        return {"logits": logits, "mask": logits.argmax(-1)}

    found = merged(kinds.Mask(), windows, predict)
    assert np.ptp(found["logits"][..., 1]) == pytest.approx(8)
    assert max(np.abs(np.diff(found["logits"], axis=axis)).max() for axis in (0, 1)) < 0.5
    monkeypatch.setattr(tile_merging, "MOST_LOGITS_KEPT", 1000)
    np.testing.assert_equal(merged(kinds.Mask(), windows, predict), {"mask": found["mask"]})


def detector(boxes, classes, scores, rng, least_visible=0.0, noise=0.0):
    """Finds the part of each box, given in the image's pixels, that lies in a tile."""

    def predict(tile):
        own = (boxes - [tile.top, tile.left] * 2) / np.tile(tile.size, 2)
        parts = own.clip(0, 1)
        seen = box_geometry.areas(parts) > least_visible * np.minimum(box_geometry.areas(own), 1)
        found, padding = parts[seen] + rng.uniform(-noise, noise, (seen.sum(), 4)), np.zeros(3)
        return {
            "detection_boxes": np.concatenate([found, np.zeros((3, 4))]),
            "detection_scores": np.append(scores[seen], padding),
            "detection_classes": np.append(classes[seen], padding).astype(np.int32),
            "num_detections": seen.sum(),
        }

    return predict


def scattered(rng, size, count, longest):
    """Boxes of which no two of a class touch."""
    boxes, classes = np.zeros((0, 4)), np.zeros(0, int)
    for _ in range(count):
        sides = np.minimum(np.exp(rng.uniform(np.log(12), np.log(longest), 2)), size)
        corner, label = rng.uniform(0, size - sides), rng.integers(3)
        box = np.concatenate([corner, corner + sides])[None]
        if not box_geometry.iou(box + np.array([-4, -4, 4, 4]), boxes[classes == label]).any():
            boxes, classes = np.concatenate([boxes, box]), np.append(classes, label)
    return boxes, classes


def in_pixels(found, windows):
    return found["detection_boxes"] * np.tile(windows.image_size, 2)


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parametrize(("longest", "least_visible", "noise"), [(700, 0, 0), (400, 0, 0.004), (45, 0.25, 0.004)])
def test_each_object_comes_out_once_and_whole(seed, longest, least_visible, noise):
    rng = np.random.default_rng(seed)
    size = rng.integers(150, 900, 2)
    windows = kinds.Windows.over(size, (200, 200), 0.25)
    boxes, classes = scattered(rng, size, 40, longest)
    scores = np.sort(rng.uniform(0.1, 1, len(boxes)))[::-1]
    found = merged(kinds.Boxes(), windows, detector(boxes, classes, scores, rng, least_visible, noise))
    assert found["num_detections"] == len(boxes)
    np.testing.assert_allclose(found["detection_scores"], scores, atol=1e-6)
    np.testing.assert_array_equal(found["detection_classes"], classes)
    np.testing.assert_allclose(in_pixels(found, windows), boxes, atol=200 * noise + 1e-3)


def test_touching_objects_stay_apart_and_their_number_has_no_limit():
    corners = np.array(list(itertools.product(range(0, 600, 20), repeat=2)), float)
    boxes, windows = np.concatenate([corners, corners + 26], axis=1), kinds.Windows.over((606, 606), (150, 150), 0.25)
    predict = detector(boxes, np.zeros(900), np.linspace(1, 0.5, 900), np.random.default_rng(0), 0.1)
    np.testing.assert_allclose(in_pixels(merged(kinds.Boxes(), windows, predict), windows), boxes, atol=1e-3)


def from_two_tiles(left, right):
    """Rows are a box in the image's pixels, a score and a class. The tiles span columns 0 to 100 and 70 to 170."""
    windows = kinds.Windows.over((100, 170), (100, 100), 0.25)

    def predict(tile):
        rows = np.array(right if tile.left else left, float).reshape(-1, 6)
        boxes = (rows[:, :4] - [0, tile.left] * 2) / 100
        return {"detection_boxes": boxes, "detection_scores": rows[:, 4], "detection_classes": rows[:, 5]}

    found = merged(kinds.Boxes(), windows, predict)
    columns = [in_pixels(found, windows), found["detection_scores"], found["detection_classes"]]
    return np.column_stack(columns).astype(float).round(3).tolist()


def test_a_cut_box_gives_way_to_the_whole_one():
    whole = [10, 85, 40, 130, 0.4, 0]
    assert from_two_tiles([[14, 85, 38, 100, 0.9, 0]], [whole]) == [whole]
    assert from_two_tiles([[14, 85, 38, 100, 0.9, 1]], [whole]) == [whole]  # Even if it was taken for another class.
    assert from_two_tiles([], []) == []


def test_the_parts_of_a_round_object_are_joined():
    assert from_two_tiles([[40, 60, 60, 100, 0.8, 0]], [[10, 70, 90, 160, 0.8, 0]]) == [[10, 60, 90, 160, 0.8, 0]]


def test_a_faint_box_does_not_stretch_a_sure_one():
    ((*box, _, _),) = from_two_tiles([[10, 20, 40, 100, 0.9, 0]], [[5, 70, 60, 165, 0.01, 0]])
    assert box == [10, 20, 40, 100]


def test_a_tile_keeps_its_part_of_a_much_larger_object():
    example = {"image": np.zeros((100, 1000, 3)), "boxes": np.array([[0.4, 0, 0.6, 1], [0, 0, 1, 0.41]])}
    example["classes"] = np.array([5, 6])
    part = kinds.warp_labels(example, kinds.Tile((100, 1000), 0, 400, (100, 100)), [kinds.Boxes()])
    np.testing.assert_allclose(part["boxes"], [[0.4, 0, 0.6, 1]], atol=1e-6)


class Peaks(kinds.Kind):
    def tile_merger(self, windows):
        return PeakMerger(windows)


class PeakMerger(kinds.TileMerger):
    def __init__(self, windows):
        super().__init__(windows)
        self.found = []

    def add(self, number, outputs):
        tile = self.windows[number]
        points = outputs["peaks"] + [tile.top, tile.left]
        self.found += points[self.windows.owns(points + 0.5, number)].tolist()

    def result(self):
        return {"peaks": np.array(sorted(self.found))}


def test_a_kind_of_ones_own_takes_part_and_others_are_refused():
    image = np.random.default_rng(0).random((90, 130, 1)) > 0.98
    tiler = Tiler.of(48, 0.25, (20, 30), [Peaks()])
    assert tiler.shape == (32, 48)
    found = tiler.predict(image, lambda tiles: [{"peaks": np.argwhere(tile[..., 0])} for tile in tiles], 3)
    np.testing.assert_array_equal(found["peaks"], np.argwhere(image[..., 0]))
    with pytest.raises(UserError, match=r"--tile_size.*kind Values.*tile_merger"):
        Tiler.of(48, 0.25, (20, 30), [Peaks(), kinds.Values("age")])
