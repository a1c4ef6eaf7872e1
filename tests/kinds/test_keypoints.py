"""Keypoints follow the pixels, pair by their names, and score as in pycocotools."""

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from official_ext import kinds
from official_ext.data.augment import mirror_names
from official_ext.data.sampling import Draw
from official_ext.evaluation.average_precision import coco_scores, match
from official_ext.kinds.tiler import Tiler
from tests.kinds.test_instances import SEEDS, SIZE, transforms_of

NAMES = ("nose", "left_ear", "right_ear", "tail")
POSE = kinds.Keypoints(names=NAMES, mirror_pairs=[[1, 2]])
KIND = kinds.Boxes(0.0, fields=[POSE])
# The two ears look alike, so only their side of the nose tells them apart. The tail has no label.
COLORS = [[255, 0, 0], [0, 255, 0], [0, 255, 0]]


def painted(rng):
    image, points = np.zeros((*SIZE, 3), np.uint8), np.full((2, 4, 3), [np.nan, np.nan, 0], np.float32)
    for half, own in enumerate(points):
        places = np.array([[30, 40], [75, 20], [75, 60]]) + np.array([0, 80 * half]) + rng.integers(-8, 8, (3, 2))
        for (y, x), color in zip(places, COLORS, strict=True):
            image[y - 4 : y + 4, x - 4 : x + 4] = color
        own[:3] = np.column_stack([places / SIZE, [1, 0.5, 0.5]])
    boxes = np.float32([[0.1, 0.03, 0.8, 0.47], [0.1, 0.53, 0.8, 0.97]])
    return {
        "image": image,
        "boxes": boxes,
        "classes": np.zeros(2, int),
        "is_crowd": np.zeros(2, bool),
        "keypoints": points,
    }


TRANSFORMS = transforms_of(KIND)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_each_point_stays_on_its_spot_and_left_stays_left(name):
    spots = faces = 0
    for rng in map(np.random.default_rng, range(40)):
        examples = [painted(rng) for _ in range(4)]
        view = TRANSFORMS[name](examples[0], Draw(rng, 0, examples))
        size = np.array(view["image"].shape[:2])
        for box, points in zip(view["boxes"], view["keypoints"], strict=True):
            is_known = np.isfinite(points[:, 0])
            np.testing.assert_array_equal(points[:, 2], is_known * np.array([1, 0.5, 0.5, 0]))
            assert not is_known[3]
            for point, color in zip(points[:3, :2], COLORS, strict=True):
                if (np.minimum(point - box[:2], box[2:] - point) * size > 1).all():  # Not on a seam of a mosaic.
                    assert view["image"][tuple((point * size).astype(int))].tolist() == color
                    spots += 1
            if is_known[:3].all():
                assert np.linalg.det(points[1:3, :2] - points[0, :2]) > 0
                faces += 1
    assert spots > 40 and faces > 2


@pytest.mark.parametrize("seed", SEEDS)
def test_an_object_larger_than_a_tile_gets_each_point_from_a_tile_that_saw_it(seed):
    rng, size = np.random.default_rng(seed), (100, 240)
    points = np.column_stack([rng.uniform(0.2, 0.8, 4), [0.06, 0.35, 0.65, 0.94], np.ones(4)])[None]
    truth = {"boxes": np.array([[0.1, 0.05, 0.9, 0.95]]), "keypoints": points}
    merger = Tiler((100, 100), 0.3, [KIND]).merger(size)
    for number in range(len(merger.windows)):
        seen = kinds.warp_labels(truth, merger.windows[number], [KIND])
        guessed = np.nan_to_num(seen["keypoints"], nan=0.5).clip(0.1 * np.array([0, 0, 1]))
        found = {
            "boxes": seen["boxes"],
            "keypoints": guessed,
            "scores": rng.uniform(0.5, 1, 1),
            "classes": np.zeros(1, int),
        }
        merger.add(number, {f"detection_{name}": values for name, values in found.items()})
    np.testing.assert_allclose(merger.result()["detection_keypoints"], points, atol=1e-6)


@pytest.mark.parametrize(
    ("names", "pairs"),
    [
        ("nose left_eye RightEye", [(1, 2)]),
        ("leftear snout rightear spine1 spine2", [(0, 2)]),
        ("lwrist rwrist head_top pawL pawR", [(0, 1), (3, 4)]),
        ("head tail", []),
        ("0", []),
        ("0 1 2", None),
        ("nose ear1 ear2", None),
        ("nose left_eye", None),
        ("paw1LH_top paw4RH_top nose_top", None),
    ],
)
def test_points_pair_by_name_and_doubtful_ones_rule_flips_out(names, pairs):
    assert mirror_names.keypoint_pairs(names.split()) == pairs


def scene(rng, size):
    """Objects with few, or no, labelled points; crowds; and more detections than COCO counts."""
    count, found = rng.integers(0, 7), rng.integers(0, 60)
    corners = rng.uniform(0, 0.6, (count + 1, 2))
    boxes = np.hstack([corners, corners + rng.uniform(0.05, 0.4, (count + 1, 2))]).astype(np.float32)
    points = boxes[:, None, :2] + rng.random((count + 1, 4, 2)) * (boxes[:, None, 2:] - boxes[:, None, :2])
    is_known = (rng.random((count + 1, 4, 1)) < 0.7) & (rng.random((count + 1, 1, 1)) < 0.85)
    labels = np.concatenate([np.where(is_known, points, np.nan), is_known], axis=2).astype(np.float32)
    rows = rng.integers(0, count + 1, found)
    near = points[rows] + rng.normal(0, 1, (found, 4, 2)) * rng.choice([0.003, 0.01, 0.03, 0.2], (found, 1, 1))
    example = {"boxes": boxes, "keypoints": labels, "classes": rng.choice(2, count + 1, p=[0.8, 0.2])}
    example |= {"is_crowd": rng.random(count + 1) < 0.1, "area": np.float32(rng.uniform(500, 9000, count + 1))}
    outputs = {
        "boxes": boxes[rows],
        "scores": rng.random(found).round(2),
        "classes": rng.choice(2, found, p=[0.8, 0.2]),
    }
    outputs["keypoints"] = np.concatenate([near, np.ones((found, 4, 1))], axis=2).astype(np.float32)
    example = {"image": np.zeros((*size, 3), np.uint8), **{name: values[:count] for name, values in example.items()}}
    return example, {f"detection_{name}": values for name, values in outputs.items()}


@pytest.mark.parametrize("seed", SEEDS)
def test_the_scores_are_those_of_pycocotools(seed):
    rng, size = np.random.default_rng(seed), (200, 320)
    images, sigmas = [scene(rng, size) for _ in range(8)], rng.uniform(0.03, 0.1, 4) if seed % 2 else np.full(4, 0.05)

    def row(image, label, points):
        flat = np.nan_to_num(points[:, [1, 0, 2]] * [size[1], size[0], 2]).ravel().tolist()
        return {"image_id": image, "category_id": int(label), "keypoints": flat}

    truth, found = [], []
    for index, (example, outputs) in enumerate(images):
        for box, points, label, crowd, area in zip(*list(example.values())[1:], strict=True):
            top, left, bottom, right = (box * np.array(size * 2, float)).tolist()
            rest = {"bbox": [left, top, right - left, bottom - top], "area": float(area), "iscrowd": int(crowd)}
            truth.append(
                {"id": len(truth) + 1, "num_keypoints": points[:, 2].sum(), **row(index, label, points), **rest}
            )
        for _, score, label, points in zip(*outputs.values(), strict=True):
            found.append({**row(index, label, points), "score": score})
    coco, listed = COCO(), {"images": [{"id": each} for each in range(8)], "categories": [{"id": 0}, {"id": 1}]}
    coco.dataset = {"info": {}, "annotations": truth, **listed}
    coco.createIndex()
    theirs = COCOeval(coco, coco.loadRes(found), "keypoints")
    theirs.params.kpt_oks_sigmas = sigmas
    theirs.evaluate(), theirs.accumulate(), theirs.summarize()
    field = kinds.Keypoints(names=NAMES, sigma=sigmas.tolist()) if seed % 2 else POSE
    ours = coco_scores([match(*pair, field=field) for pair in images], ["a", "b"])
    assert theirs.stats[0] > 0
    np.testing.assert_allclose([ours["AP"], ours["AP50"], ours["AP75"]], theirs.stats[:3], rtol=0, atol=1e-6)
