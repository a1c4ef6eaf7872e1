"""`check`, and what `train` and `eval` make of the same folders."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import official_ext
from official_ext import UserError, cli
from tests import tiny
from tests.data.readers.writers import write


def write_pairs(root, split, masks):
    for kind in ("images", "masks"):
        (root / kind / split).mkdir(parents=True, exist_ok=True)
    for name, mask in masks.items():
        pixels = np.random.default_rng(list(f"{split}{name}".encode())).integers(0, 255, (*mask.shape, 3), np.uint8)
        Image.fromarray(pixels).save(root / "images" / split / f"{name}.png")
        Image.fromarray(mask).save(root / "masks" / split / f"{name}.png")


def stripes(*values):
    return np.repeat(np.uint8(values), 10)[:, None].repeat(20, axis=1)


def test_check_counts_pixels_at_the_masks_own_size(tmp_path, capsys):
    write_pairs(tmp_path, "train", {"a": stripes(0, 2, 255), "b": stripes(0, 0)})
    write_pairs(tmp_path, "test", {"c": stripes(1)})
    shutil.copy(tmp_path / "images/train/b.png", tmp_path / "images/test/d.png")
    shutil.copy(tmp_path / "masks/train/b.png", tmp_path / "masks/test/d.png")
    assert cli.main(["check", "--experiment=icnet_custom", f"--data={tmp_path}", "--json"]) == 0
    out, err = capsys.readouterr()
    found = json.loads(out)
    assert (found["classes"], found["problems"], list(found["splits"])) == (["0", "1", "2"], [], ["train", "test"])
    assert found["splits"]["train"]["class_counts"] == {"0": 600, "1": 0, "2": 200}
    assert "two splits" in err and "d.png" in err and "test split serves" in found["validation"]


@pytest.mark.slow
def test_every_problem_is_listed_at_once_and_skipped_only_on_request(tmp_path):
    data = tmp_path / "data"
    write_pairs(data, "train", {name: stripes(0, 1) for name in ("good", "fine", "empty", "lonely")})
    write_pairs(data, "val", {"good": stripes(1), "too_high": stripes(3)})
    (data / "images/train/empty.png").write_bytes(b"")
    (data / "masks/train/lonely.png").unlink()
    changes = {"task__data__path": str(data), "task__data__classes": ["a", "b", "c"], **tiny.EAGER}
    with pytest.raises(UserError) as refusal:
        tiny.train("icnet_custom", tmp_path / "run", **changes)
    assert all(part in str(refusal.value) for part in ("empty.png", "lonely.png", "too_high.png", "value 3"))
    result = tiny.train("icnet_custom", tmp_path / "run", task__data__skip_bad_files=True, **changes)
    assert result.metrics["num_examples"] == 1
    assert json.loads((tmp_path / "run/metadata.json").read_text())["data"]["skipped_files"] == 3


@pytest.mark.slow
def test_data_without_splits(tmp_path):
    data, run = tmp_path / "data", tmp_path / "run"
    write_pairs(data, "", {f"{number}": stripes(0, 1) for number in range(20)})
    assert official_ext.check("icnet_custom", data=data).splits["train"].num_examples == 20
    assert tiny.train("icnet_custom", run, task__data__path=str(data), **tiny.EAGER).metrics["num_examples"] == 2
    assert len((run / "held_out.txt").read_text().splitlines()) == 2

    moved = shutil.move(data, tmp_path / "moved")
    assert official_ext.evaluate(run, data=moved).metrics["num_examples"] == 2
    tiny.train("icnet_custom", run, task__data__path=str(moved), **tiny.EAGER)

    Image.fromarray(stripes(1, 1)).save(moved / "masks/3.png")
    with pytest.raises(UserError, match="data has changed"):
        tiny.train("icnet_custom", run, task__data__path=str(moved), **tiny.EAGER)

    write_pairs(tmp_path / "other", "", {f"new{number}": stripes(1) for number in range(3)})
    assert official_ext.evaluate(run, data=tmp_path / "other").metrics["num_examples"] == 3


def test_a_streamed_split_trains_as_a_cached_one(tiny_run, tmp_path):
    tiny.train("own_task", tmp_path, task__train_data__stream=True, trainer__optimizer_config__ema__average_decay=0.5)
    tiny.assert_same_tensors(tmp_path, tiny_run("own_task"))


@pytest.mark.parametrize(
    ("experiment", "folder", "counts"),
    [
        ("icnet_pets", "oxford_pet", {"train": 300, "test": 298}),
        ("icnet_binary", "roads", {"train": 64, "validation": 16}),
        ("vgg16_flowers", "flowers", {"train": 72, "validation": 24}),
        ("fcn_land_cover", "land_cover", {"train": 3275, "validation": 325}),
    ],
)
def test_real_data_checks_clean(shared_data, experiment, folder, counts):
    found = official_ext.check(experiment, data=shared_data / folder)
    assert found.problems == []
    assert {name: split.num_examples for name, split in found.splits.items()} == counts


@pytest.mark.slow
@pytest.mark.parametrize("empty", ["train", "val"])
@pytest.mark.parametrize(("experiment", "unit"), [("icnet_custom", "labelled pixel"), ("yolo_custom", "box")])
def test_a_split_with_no_labels_is_refused_even_where_bad_files_are_skipped(tmp_path, experiment, unit, empty):
    data = tmp_path / "data"
    for split in ("train", "val"):
        write_pairs(data, split, {"a": stripes(255) if split == empty else stripes(0, 1)})
        write(data / f"labels/{split}/a.txt", "" if split == empty else "0 0.5 0.5 0.2 0.2")
    (problem,) = official_ext.check(experiment, data=data).problems
    assert problem.file == str(data) and problem.message.startswith(f"the {empty}") and f"no {unit}" in problem.message
    with pytest.raises(UserError, match=f"has no {unit}"):
        tiny.train(experiment, tmp_path / "run", task__data__path=str(data), task__data__skip_bad_files=True)
