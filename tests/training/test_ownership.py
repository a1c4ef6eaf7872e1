"""Training and `report` replace or delete only what they wrote."""

import os
import shutil

import pytest
import tensorflow as tf

import official_ext
from official_ext import UserError, cli
from official_ext.training import callbacks
from official_ext.training.checkpoints import Checkpoints
from tests import tiny

pytestmark = pytest.mark.quick

USERS_FILES = [
    "params.yaml",
    "metadata.json",
    "metrics.jsonl",
    "train.log",
    "outcome.json",
    "held_out.txt",
    "mlflow.json",
    "checkpoint",
    "ckpt-2.index",
    "report.html",
    "best/ckpt-9.safetensors",
    "train/cats/1.jpg",
    "validation",
]


def put(folder, *names, text='{"mine": 1}'):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("mode", ["train_and_eval", "continuous_eval"])
@pytest.mark.parametrize("name", USERS_FILES)
def test_a_users_file_in_the_way_is_refused_before_anything_is_written(name, mode, tmp_path):
    put(tmp_path, name)
    before = contents(tmp_path)
    with pytest.raises(UserError, match=f"would write: {name.partition('/')[0]}"):
        tiny.train("own_task", tmp_path, {"mode": mode}, tracking__report=True, trainer__continuous_eval_timeout=0)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["params.yaml", "outcome.json", "checkpoint", "best/checkpoint", "ckpt-6.index"])
def test_so_is_one_that_was_put_into_a_run(name, finished):
    put(finished, name)
    with pytest.raises(UserError, match=f"would write: {name}"):
        tiny.train("own_task", finished, trainer__train_steps=6, **tiny.AVERAGED)
    assert (finished / name).read_text() == '{"mine": 1}'


@pytest.mark.slow
def test_files_that_are_not_in_the_way_outlive_a_start_and_a_resume(tiny_run, tmp_path):
    # As format 1 left a first attempt that was killed just before its metadata.json.
    put(tmp_path, ".trainer.lock", "metrics.jsonl", text="")
    put(tmp_path, "train.log", "held_out.txt")
    put(tmp_path, "ckpt-100.pt", "ckpt-2.notes.txt", ".partial-thesis")
    changes = {"trainer__max_to_keep": 1, **tiny.AVERAGED}
    with pytest.raises(tiny.CrashError):
        tiny.train("own_task", tmp_path, tiny.crash_at(callbacks.Summarised, 3), **changes)
    put(tmp_path, "best/ckpt-9.safetensors", "ckpt-900.index", "ckpt-901.state.json", "report.html")
    put(tmp_path, ".partial-0123456789ab-export/model")
    with tf.summary.create_file_writer(str(tmp_path / "train")).as_default(99):
        tf.summary.scalar("mine", 1.0)
        tf.summary.flush()
    mine = {name: data for name, data in contents(tmp_path).items() if b"mine" in data and name != "train.log"}
    assert len(mine) == 10

    official_ext.train(model_dir=tmp_path)
    assert mine.items() <= contents(tmp_path).items()
    assert Checkpoints(tmp_path).steps() == [4] and not (tmp_path / "ckpt-2.index").exists()
    tiny.assert_same_tensors(tmp_path, tiny_run("own_task"))


class Killed(BaseException):
    pass


def test_a_kill_at_any_rename_or_deletion_leaves_nothing_in_the_way(tmp_path, monkeypatch):
    checkpoint = tf.train.Checkpoint(value=tf.Variable(1.0))
    Checkpoints(tmp_path / "first").save(checkpoint, 1, {}, keep=1)
    remaining = 0

    def or_killed(function):
        def call(*arguments, **options):
            nonlocal remaining
            if (remaining := remaining - 1) < 0:
                raise Killed
            return function(*arguments, **options)

        return call

    for moment in range(100):
        folder, remaining = Checkpoints(shutil.copytree(tmp_path / "first", tmp_path / str(moment))), moment
        with monkeypatch.context() as patch:
            for name in ("replace", "unlink", "rmdir"):
                patch.setattr(os, name, or_killed(getattr(os, name)))
            try:
                folder.save(checkpoint, 2, {}, keep=1)
                break
            except Killed:
                pass
        assert not folder.foreign_files()
        folder.remove_leftovers()
        assert folder.restore(checkpoint, folder.steps()[-1]) == {}
        folder.save(checkpoint, 3, {}, keep=1)
        assert {path.name.partition(".")[0] for path in folder.folder.iterdir()} == {"ckpt-3", "checkpoint"}
    assert 8 < moment < 99


def test_report_replaces_only_a_report(finished, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    other = shutil.copytree(finished, tmp_path / "other")
    pages = ("thesis.html", "comparison.html", "run/report.html")
    put(tmp_path, *pages, text="<html>mine</html>")
    for arguments in (["run", "--output=thesis.html"], ["run", str(other)], ["run"]):
        assert cli.main(["report", *arguments]) == 2
        assert "pass --overwrite" in capsys.readouterr().err
    assert {(tmp_path / name).read_text() for name in pages} == {"<html>mine</html>"}
    assert cli.main(["report", "run", "other", "--overwrite"]) == 0
    assert cli.main(["report", "run", "other"]) == 0
    assert "Written by official-ext" in (tmp_path / "comparison.html").read_text()
