"""The validation share of data that has none."""

import collections
import json
import shutil

import numpy as np
import pytest
import yaml

import official_ext
from official_ext.data import migrations
from official_ext.data.splits import holdout
from tests import tiny
from tests.data.datasets import class_folders, open_dataset
from tests.data.readers.writers import flat, write, write_records


def choose(classes, fraction=0.1, seed=0, groups=None, keys=None):
    keys = [f"image {at}" for at in range(len(classes))] if keys is None else keys
    groups = range(len(classes)) if groups is None else groups
    return holdout.choose(list(groups), keys, classes, holdout.Share(fraction, seed))


def test_each_class_gives_about_its_share_and_at_least_one():
    rng = np.random.default_rng(0)
    for seed in range(100):
        sizes, fraction = rng.integers(2, 200, rng.integers(2, 8)), rng.uniform(0.05, 0.4)
        labels = rng.permutation(np.repeat(range(len(sizes)), sizes))
        counts = np.bincount(labels[choose(labels[:, None].tolist(), fraction, seed)], minlength=len(sizes))
        shares = fraction * sizes
        assert (counts >= 1).all() and (counts < sizes).all()
        assert (counts > shares / 2).all() and (counts <= np.maximum(1.5 * shares + 1, 6)).all()


def test_a_rare_class_gives_up_to_a_third():
    for rare, wanted in ((10, 3), (18, 6), (40, 6), (2, 1), (1, 0)):
        assert choose([[0]] * 300 + [[1]] * rare)[300:].sum() == wanted


def test_examples_with_several_classes_leave_each_in_both_splits():
    rng = np.random.default_rng(0)
    for seed in range(50):
        present = rng.random((200, 6)) < [0.9, 0.5, 0.1, 0.03, 0.015, 0.005]
        held = choose([np.flatnonzero(row).tolist() for row in present], seed=seed)
        totals, counts = present.sum(axis=0), present[held].sum(axis=0)
        assert 12 <= held.sum() <= 32 and (counts[totals > 2] > 0).all() and (counts < totals)[totals > 0].all()


def test_scenes_stay_whole_and_the_only_scene_of_a_class_is_trained_on():
    groups = np.repeat(range(4), 10)
    for seed in range(20):
        held = choose([[0, 1] if scene == 0 else [0] for scene in groups], seed=seed, groups=groups)
        assert held.sum() == 10 and set(groups[held]) in ({1}, {2}, {3})


def test_a_fresh_choice_seldom_moves_a_file_when_others_are_added_removed_or_relabelled():
    rng, moved = np.random.default_rng(0), []
    for seed in range(100):
        keys, labels = [f"image {at}" for at in range(405)], rng.integers(0, 2, 405)
        before = choose(labels[:400, None].tolist(), seed=seed, keys=keys[:400])
        labels[5] = 1 - labels[5]
        order = rng.permutation(range(2, 405))
        after = dict(
            zip(order, choose(labels[order, None].tolist(), seed=seed, keys=[keys[at] for at in order]), strict=True)
        )
        moved.append(sum(after[at] != before[at] for at in range(2, 400)))
    assert np.count_nonzero(moved) <= 10 and max(moved) <= 2


def test_the_choice_by_position_never_changes_because_stored_runs_repeat_it():
    assert migrations.holdout([""] * 30, 0.1, 0) == set(np.random.default_rng(0).permutation(30)[:3])
    order = np.random.default_rng(0).permutation(30).tolist()
    firsts = {next(at for at in order if at % 3 == label) for label in range(3)}
    assert migrations.holdout_stratified([""] * 30, [[at % 3] for at in range(30)], 0.1, 0) == firsts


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
    more = {"task.data.holdout_fraction": 0.5}
    assert official_ext.check("vgg16_custom", data=tmp_path / "large", params_override=more).warnings == []


def test_a_class_with_too_few_validation_examples_is_named(tmp_path):
    for number in range(310):
        write(tmp_path / ("rare" if number < 10 else "common") / f"{number}.png", flat(number % 256, 8 + number // 256))
    (warning,) = official_ext.check(
        "vgg16_custom", data=tmp_path, params_override={"task.data.holdout_fraction": 0.2}
    ).warnings
    assert "too few independent validation examples to be scored: rare (3)." in warning


def test_a_run_of_format_1_keeps_its_share_and_its_relative_paths(tmp_path, monkeypatch, tiny_run):
    monkeypatch.chdir(tmp_path)
    data, run = class_folders(tmp_path / "data", [12, 12, 2, 2]), tmp_path / "run"
    shutil.copytree(tiny_run("vgg16_custom"), "start")
    command = {"task__data__path": "data", "task__init_checkpoint": "start", **tiny.EAGER}
    tiny.train(
        "vgg16_custom",
        run,
        task__data__holdout_stratify=False,
        task__data__holdout_groups=False,
        trainer__train_steps=1,
        **command,
    )
    held = (run / "held_out.txt").read_text()
    params, metadata = (
        yaml.safe_load((run / "params.yaml").read_text()),
        json.loads((run / "metadata.json").read_text()),
    )
    assert params["task"]["init_checkpoint"] == str(tmp_path / "start")
    del params["task"]["data"]["holdout_stratify"], metadata["data"]["holdout"]["stratified"]
    del params["task"]["data"]["holdout_groups"]
    (run / "seen.npz").unlink()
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
