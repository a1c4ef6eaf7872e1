"""The validation share of data that has none."""

import collections
import json
import shutil

import numpy as np
import pytest
import yaml

import official_ext
from official_ext.data import holdout
from official_ext.data.source import Item, Split
from tests import tiny
from tests.data.datasets import class_folders, open_dataset
from tests.data.formats.writers import flat, write, write_records


def test_each_class_gives_its_share_and_at_least_one():
    rng = np.random.default_rng(0)
    for seed in range(100):
        sizes, fraction = rng.integers(2, 60, rng.integers(2, 8)), rng.uniform(0.05, 0.4)
        labels = rng.permutation(np.repeat(range(len(sizes)), sizes))
        held = holdout.choose_stratified([""] * len(labels), labels[:, None].tolist(), fraction, seed)
        counts = np.bincount(labels[sorted(held)], minlength=len(sizes))
        assert (counts >= 1).all() and (counts < sizes).all() and (np.abs(counts - fraction * sizes) < 1).all()


def test_examples_with_several_classes_leave_each_in_both_splits():
    rng = np.random.default_rng(0)
    for seed in range(50):
        present = rng.random((200, 6)) < [0.9, 0.5, 0.1, 0.03, 0.015, 0.005]
        classes = [np.flatnonzero(row).tolist() for row in present]
        held = sorted(holdout.choose_stratified([""] * 200, classes, 0.1, seed))
        totals, counts = present.sum(axis=0), present[held].sum(axis=0)
        assert 18 <= len(held) <= 26 and (counts[totals > 2] > 0).all() and (counts < totals)[totals > 0].all()


def test_scenes_stay_whole_and_the_only_scene_of_a_class_is_trained_on():
    groups = [scene for scene in "abcd" for _ in range(10)]
    classes = [[0, 1] if scene == "a" else [0] for scene in groups]
    for seed in range(20):
        held = holdout.choose_stratified(groups, classes, 0.1, seed)
        assert len(held) == 10 and {groups[position] for position in held} in ({"b"}, {"c"}, {"d"})


def test_the_choice_never_changes_because_stored_runs_repeat_it():
    assert holdout.choose([""] * 30, 0.1, 0) == set(np.random.default_rng(0).permutation(30)[:3])
    order = np.random.default_rng(0).permutation(30).tolist()
    firsts = {next(at for at in order if at % 3 == label) for label in range(3)}
    assert holdout.choose_stratified([""] * 30, [[at % 3] for at in range(30)], 0.1, 0) == firsts


def test_too_many_examples_to_decode_are_held_out_unread(monkeypatch):
    monkeypatch.setattr(holdout, "MAX_DECODED", 10)
    split = Split(lambda: [Item(str(number), pytest.fail) for number in range(11)])
    assert holdout.held_positions(split, 0.2, 0, True) == sorted(holdout.choose([""] * 11, 0.2, 0))


@pytest.mark.parametrize("layout", ["folders", "records", "masks", "boxes"])
def test_rare_classes_are_validated_in_every_task(tmp_path, layout):
    sizes = [12, 12, 12, 2, 2, 2]
    labels = np.repeat(range(6), sizes).tolist()
    if layout == "folders":
        class_folders(tmp_path, sizes)
    elif layout == "records":
        rows = [{"image/encoded": flat(n), "image/class/label": [label]} for n, label in enumerate(labels)]
        write_records(tmp_path / "all.tfrecord", rows)
    for number, label in enumerate(labels if layout in ("masks", "boxes") else ()):
        write(tmp_path / f"images/{number}.png", flat(number))
        if layout == "masks":
            write(tmp_path / f"masks/{number}.png", flat(label))
        else:
            write(tmp_path / f"labels/{number}.txt", f"{label} 0.5 0.5 0.5 0.5")
    dataset = open_dataset({"masks": "icnet_custom", "boxes": "yolo_custom"}.get(layout, "vgg16_custom"), tmp_path)
    assert sorted(dataset["validation"].summary.top_labels) == [0, 1, 2, 3, 4, 5]
    assert collections.Counter(dataset["train"].summary.top_labels) == {0: 11, 1: 11, 2: 11, 3: 1, 4: 1, 5: 1}


def test_a_small_validation_split_and_its_missing_classes_are_warned_of(tmp_path):
    def warnings(sizes):
        return "\n".join(official_ext.check("vgg16_custom", data=class_folders(tmp_path / str(sizes), sizes)).warnings)

    small = warnings([12, 12, 1])
    assert "only 2 examples, too few to pick the best checkpoint" in small and "not scored: class2" in small
    official_ext.check("vgg16_custom", data=class_folders(tmp_path / "large", [40, 40]))
    more = {"task.data.holdout_fraction": 0.4}
    assert official_ext.check("vgg16_custom", data=tmp_path / "large", params_override=more).warnings == []


def test_a_run_of_format_1_keeps_its_share_and_its_relative_paths(tmp_path, monkeypatch, tiny_run):
    monkeypatch.chdir(tmp_path)
    data, run = class_folders(tmp_path / "data", [12, 12, 2, 2]), tmp_path / "run"
    shutil.copytree(tiny_run("vgg16_custom"), "start")
    command = {"task__data__path": "data", "task__init_checkpoint": "start"}
    tiny.train("vgg16_custom", run, task__data__holdout_stratify=False, trainer__train_steps=1, **command)
    held = (run / "held_out.txt").read_text()
    params, metadata = (
        yaml.safe_load((run / "params.yaml").read_text()),
        json.loads((run / "metadata.json").read_text()),
    )
    assert params["task"]["init_checkpoint"] == str(tmp_path / "start")
    del params["task"]["data"]["holdout_stratify"], metadata["data"]["holdout"]["stratified"]
    params["task"]["init_checkpoint"] = "start"
    (run / "params.yaml").write_text(yaml.safe_dump({**params, "format_version": 1}))
    (run / "metadata.json").write_text(json.dumps({**metadata, "format_version": 1}))

    assert len(open_dataset("vgg16_custom", data)["validation"]) == 4
    assert official_ext.evaluate(run, split="train").metrics["num_examples"] == 25
    assert tiny.train("vgg16_custom", run, trainer__train_steps=2, **command).metrics["num_examples"] == 3
    assert (run / "held_out.txt").read_text() == held
    scores = official_ext.evaluate(run, data=shutil.copytree(data, "moved")).metrics
    assert scores["num_examples"] == 3

    for number in range(30):
        write(data / f"class0/new{number}.png", flat(100 + number))
    assert official_ext.evaluate(run).metrics == scores
