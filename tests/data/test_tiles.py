"""A split as tiles: what they hold, which batches they are in, and the settings that follow."""

import pickle

import numpy as np
import pytest

import official_ext
from official_ext.data import sampling
from official_ext.data.loader.batch_plan import EvaluationPlan, Shard, TrainingPlan
from official_ext.training import auto_settings, models
from tests import tiny
from tests.serving.helpers import save

SIZES = [(200, 250), (64, 64), (40, 130), (130, 70), (100, 100)]


def coded(number, height, width):
    """Each pixel holds its own row, column and image."""
    return np.dstack([*np.indices((height, width)), np.full((height, width), number)]).astype(np.uint8)


def stripes(image):
    return (image[..., 0] // 3 + image[..., 1] // 5) % 3


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("large")
    for split in ("train", "val"):
        for number, size in enumerate(SIZES):
            save(root / "images" / split / f"{number}.png", image := coded(number, *size))
            save(root / "masks" / split / f"{number}.png", stripes(image))
    return root


def tiled_task(data, **changes):
    overrides = tiny.settings("icnet_custom", task__data__path=str(data), **changes)
    return models.make_task(official_ext.load_config("icnet_custom", params_override=overrides, tile_size=64))


def corner_of(tile):
    """Where a tile is from, once it is seen to hold the image's own pixels and labels."""
    top, left, number = tile["image"][0, 0].tolist()
    height, width = np.minimum(SIZES[number], 64)
    np.testing.assert_array_equal(tile["image"], coded(number, *SIZES[number])[top:, left:][:height, :width])
    np.testing.assert_array_equal(tile["mask"], stripes(tile["image"]))
    return number, top, left


@pytest.mark.parametrize("stream", [False, True])
def test_training_tiles_cover_each_image_at_full_resolution(data, stream):
    tiles = pickle.loads(pickle.dumps(tiled_task(data, task__train_data__stream=stream).fed_examples("train")))
    assert len(tiles) == 16 + 1 + 3 + 6 + 4
    covered = [np.zeros(size, bool) for size in SIZES]
    for number, top, left in map(corner_of, tiles.sample(len(tiles))):
        covered[number][top : top + 64, left : left + 64] = True
    assert all(each.all() for each in covered)


def test_crops_are_random_and_a_function_of_the_seed_and_the_step(data):
    def corners(seed, steps, replicas=1):
        tiles = tiled_task(data).fed_examples("train")
        plan = TrainingPlan(tiles, dict, 6 // replicas, lambda each, _: each, seed, range(99), Shard(0, 1, replicas))
        return {step: [corner_of(plan.augmented(step, place)[1]) for place in range(6)] for step in steps}

    first = corners(0, range(15))
    assert first == corners(0, range(14, -1, -1), replicas=2) != corners(1, range(15))
    assert len({corner for batch in first.values() for corner in batch}) > 50  # The grid has 30.


@pytest.mark.parametrize(("shards", "replicas", "batch_size"), [(1, 1, 4), (1, 2, 7), (2, 4, 8), (7, 7, 3)])
def test_each_validation_image_goes_to_one_shard_whole_and_in_order(data, shards, replicas, batch_size):
    tiles = tiled_task(data).fed_examples("validation")
    plans = [EvaluationPlan.of(tiles, dict, batch_size, Shard(n, shards, replicas), True, tiles) for n in range(shards)]
    (count,) = {len(plan.numbers) for plan in plans}
    assert count % (replicas // shards) == 0
    shares = [[corner_of(tiles[index]) for index in plan.indices.flat if index != sampling.PADDING] for plan in plans]
    assert all(share == sorted(set(share)) for share in shares)
    assert sorted(number for share in shares for number in {each[0] for each in share}) == list(range(len(SIZES)))
    assert sum(map(len, shares)) == 4 * 5 + 1 + 3 + 3 * 2 + 2 * 2


@pytest.mark.parametrize(
    ("experiment", "given", "expected"),
    [
        ("icnet_custom", {}, [512, 512]),
        ("icnet_custom", {"recipe": "gpu"}, [512, 512]),
        ("icnet_custom", {"image_size": 256}, [256, 256]),
        ("segment", {}, [504, 504]),
        ("yolo_custom", {}, [512, 512]),
        ("detect", {}, [512, 512]),
    ],
)
def test_the_input_follows_the_tiles_unless_it_is_given(experiment, given, expected):
    assert official_ext.load_config(experiment, tile_size=512, **given).task.model.input_size == expected


def test_the_length_follows_the_number_of_tiles(data):
    limits = {"task.auto.epochs": 10, "task.auto.min_steps": 1}
    config = auto_settings.settled(official_ext.load_config("segment", data=data, tile_size=64, params_override=limits))
    assert config.trainer.train_steps == 10 * 30 / config.task.train_data.global_batch_size


def test_check_warns_of_shrinking_unless_there_are_tiles(data):
    def warnings(**flags):
        return [each for each in official_ext.check("icnet_custom", data=data, **flags).warnings if "shrunk" in each]

    (whole,), (in_tiles,) = warnings(image_size=32), warnings(image_size=32, tile_size=64)
    assert "--tile_size=32" in whole and "--tile_size=32" in in_tiles
    assert warnings(image_size=128) == warnings(tile_size=32) == []


@pytest.mark.parametrize(("experiment", "reason"), [("classify", "kind Class"), ("fcn_land_cover", "task.patch_size")])
def test_tasks_that_cannot_be_tiled_say_so(experiment, reason):
    with pytest.raises(official_ext.UserError, match=f"--tile_size.*{reason}"):
        official_ext.check(experiment, data="demo", tile_size=64)
