"""Splits that are read in place."""

import shutil

import numpy as np
import pytest

import official_ext
from official_ext import UserError
from official_ext.data import checks, examples
from tests.data.datasets import open_dataset
from tests.data.readers.writers import flat, write, write_records


def labelled(root, experiment, labels, split="train"):
    if experiment == "vgg16_custom":
        rows = [{"image/encoded": flat(n), "image/class/label": [label]} for n, label in enumerate(labels)]
        write_records(root / f"{split}.tfrecord", rows)
        return
    for number, label in enumerate(labels):
        write(root / f"images/{split}/{number}.png", flat(number))
        write(root / f"masks/{split}/{number}.png", flat(label))


@pytest.mark.parametrize("classes", [["a", "b"], None])
@pytest.mark.parametrize("experiment", ["icnet_custom", "vgg16_custom"])
def test_a_label_outside_the_classes_is_named_when_it_is_read(tmp_path, monkeypatch, experiment, classes):
    monkeypatch.setattr(examples, "STREAM_SAMPLE", 2)
    labelled(tmp_path, experiment, [0, 7, 1])
    labelled(tmp_path, experiment, [0, 1], "val")
    settings = {"task__train_data__stream": True, "task__data__classes": classes}
    with pytest.raises(UserError, match=r"(1\.png|#1): has the label value 7, but the 2 classes are 0 to 1"):
        open_dataset(experiment, tmp_path, **settings)["train"][1]
    skipping = open_dataset(experiment, tmp_path, task__data__skip_bad_files=True, **settings)
    assert skipping["train"][1]["image"][0, 0, 0] == 2


def test_labels_that_the_sample_misses_are_looked_for(tmp_path, monkeypatch):
    monkeypatch.setattr(examples, "STREAM_SAMPLE", 2)
    labelled(tmp_path, "icnet_custom", [255, 1, 255])
    labelled(tmp_path, "icnet_custom", [0, 1], "val")
    assert checks.examine(open_dataset("icnet_custom", tmp_path, task__train_data__stream=True)).problems == []
    write(tmp_path / "masks/train/1.png", flat(255))
    (problem,) = checks.examine(open_dataset("icnet_custom", tmp_path, task__train_data__stream=True)).problems
    assert "the train split has no labelled pixel" in problem.message


def test_a_run_that_began_with_no_validation_labels_may_resume(tmp_path):
    labelled(tmp_path, "icnet_custom", [0, 1])
    labelled(tmp_path, "icnet_custom", [255], "val")
    dataset = open_dataset("icnet_custom", tmp_path)
    assert checks.require_usable(dataset, ["train", "validation"], False, resumes=True).problems == []
    assert "has no labelled pixel" in checks.require_usable(dataset, ["validation"], False).warnings[-1]


def test_a_streamed_validation_split_has_the_cached_one_s_examples(tmp_path):
    labelled(tmp_path / "data", "icnet_custom", [0, 1])
    labelled(tmp_path / "data", "icnet_custom", [0, 1, 9, 1, 0], "val")
    write(tmp_path / "data/images/val/0.png", b"broken")

    def validation(**changes):
        return open_dataset("icnet_custom", tmp_path / "data", task__data__classes=["a", "b"], **changes)["validation"]

    small = {"task__data__cache_dir": str(tmp_path / "cache"), "task__data__cache_limit_gb": 1e-7}
    with pytest.raises(UserError, match=r"task\.validation_data\.stream=true"):
        validation(**small)
    cached, streamed = validation(), validation(task__validation_data__stream=True, **small)
    assert streamed.summary == cached.summary and len(streamed.summary.problems) == 2
    np.testing.assert_equal(list(streamed), list(cached))
    assert [example["image"][0, 0, 0] for example in streamed] == [1, 3, 4]
    write(tmp_path / "data/masks/val/1.png", flat(9))
    with pytest.raises(UserError, match=r"1\.png: has changed"):
        streamed[0]


def test_a_streamed_validation_split_gives_the_same_scores(tiny_run, tmp_path):
    run = shutil.copytree(tiny_run("vgg16_custom"), tmp_path / "run")
    streamed = {"task.validation_data.stream": True, "task.data.cache_limit_gb": 1e-6}
    streamed["task.data.cache_dir"] = str(tmp_path / "cache")
    assert official_ext.evaluate(run, params_override=streamed).metrics == official_ext.evaluate(run).metrics
