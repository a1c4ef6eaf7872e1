"""Starting, resuming and ending a run, in this process. The model is the smallest that we have."""

import json
import math
import os
import shutil

import pytest
import tensorflow as tf

import official_ext
from official_ext import UserError
from official_ext.common.errors import DivergedError
from official_ext.training import callbacks
from official_ext.training.checkpoints import Checkpoints
from official_ext.training.early_stopping import Scoreboard
from official_ext.training.evaluator import Evaluator
from official_ext.training.run_directory import RunDirectory
from tests import tiny
from tests.tiny import AVERAGED

pytestmark = pytest.mark.quick

RATE = "trainer__optimizer_config__learning_rate__cosine__initial_learning_rate"


def steps(run, split):
    return [row["step"] for row in tiny.logged(run, split)]


def test_the_run_directory(finished):
    names = {path.name for path in finished.iterdir()}
    assert {
        "params.yaml",
        "metadata.json",
        "metrics.jsonl",
        "checkpoint",
        "best",
        "train",
        "validation",
        "train.log",
    } <= names
    assert {name.partition("/")[0] for name in tiny.tensors(finished)} == {"model", "optimizer", "global_step", "ema"}
    assert (steps(finished, "train"), steps(finished, "validation")) == ([1, 2, 3, 4], [2, 4])


@pytest.mark.slow
def test_params_yaml_alone_repeats_the_run(finished, tmp_path):
    official_ext.train(config_file=finished / "params.yaml", model_dir=tmp_path / "again")
    tiny.assert_same_tensors(finished, tmp_path / "again")


def test_other_settings_are_refused_with_the_difference(finished):
    before = (finished / "params.yaml").read_text()
    with pytest.raises(UserError, match=r"task\.seed: was 0, now 1"):
        tiny.train("own_task", finished, task__seed=1, **AVERAGED)
    with pytest.raises(UserError, match="cannot be shortened"):
        tiny.train("own_task", finished, trainer__train_steps=3, **AVERAGED)
    assert (finished / "params.yaml").read_text() == before


@pytest.mark.slow
def test_a_finished_run_made_longer_follows_the_longer_schedule(finished):
    official_ext.train(model_dir=finished, params_override="trainer.train_steps=8,trainer.validation_interval=3")
    assert steps(finished, "validation") == [2, 4, 6, 8]
    assert tiny.logged(finished, "train")[4]["learning_rate"] == pytest.approx(
        3e-3 * (1 + math.cos(math.pi * 4 / 8)) / 2
    )
    extensions = json.loads((finished / "metadata.json").read_text())["extensions"]
    assert extensions == [{"at_step": 4, "from_steps": 4, "to_steps": 8}]


@pytest.mark.parametrize("suffix", ["data-00000-of-00001", "index", "state.json"])
@pytest.mark.slow
def test_a_truncated_newest_checkpoint_falls_back_to_the_one_before(finished, tiny_run, suffix, capsys):
    os.truncate(finished / f"ckpt-4.{suffix}", 40)
    official_ext.train(model_dir=finished)
    assert "ckpt-4 is damaged" in capsys.readouterr().err
    tiny.assert_same_tensors(finished, tiny_run("own_task"))
    assert tiny.logged(finished) == tiny.logged(tiny_run("own_task"))


@pytest.mark.slow
def test_a_run_with_only_its_best_checkpoint_goes_on_from_that(finished, tiny_run, capsys):
    for path in finished.glob("ckpt-*"):
        path.unlink()
    official_ext.train(model_dir=finished)
    assert "steps to go" not in capsys.readouterr().err
    tiny.assert_same_tensors(finished, tiny_run("own_task"))


def tensorboard_steps(folder):
    logged = [event for path in folder.iterdir() for event in tf.compat.v1.train.summary_iterator(str(path))]
    return sorted(event.step for event in logged for value in event.summary.value if value.tag == "validation_loss")


@pytest.mark.slow
def test_a_validation_that_fails_loses_no_training_and_is_done_on_resume(tmp_path, monkeypatch):
    # No score improves by 10, so the run stops at step 6 only if each validation counts once.
    changes = {
        "trainer__train_steps": 20,
        "trainer__checkpoint_interval": 4,
        "trainer__early_stopping": {"patience": 2, "min_delta": 10},
    }
    unbroken, broken = tmp_path / "unbroken", tmp_path / "run [lr=0.1]"
    tiny.train("own_task", unbroken, **changes)
    assert steps(unbroken, "validation") == [2, 4, 6] and Checkpoints(unbroken).steps() == [4, 6]

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Evaluator, "score", lambda *_: 1 / 0)
        tiny.train("own_task", broken, **changes)
    assert Checkpoints(broken).steps() == [2]
    with pytest.raises(tiny.CrashError):  # After the row and best/ are written, and before the checkpoint knows.
        tiny.train("own_task", broken, tiny.crash_at(callbacks.Validated, 4), **changes)
    heard = []
    tiny.train("own_task", broken, {"listeners": [heard.append]}, **changes)
    assert [(type(event).__name__, event.step) for event in heard[:3]] == [
        ("Started", 4),
        ("Validated", 4),
        ("Saved", 4),
    ]
    tiny.assert_same_tensors(broken, unbroken)
    tiny.assert_same_tensors(broken / "best", unbroken / "best")
    assert tiny.logged(broken) == tiny.logged(unbroken)
    assert Checkpoints(broken).steps() == [4, 6] and tensorboard_steps(broken / "validation") == [2, 4, 6]


@pytest.mark.slow
def test_a_path_with_glob_characters_is_a_name(tiny_run, tmp_path):
    run = shutil.copytree(tiny_run("own_task"), tmp_path / "[a]*?" / "run [lr=0.1]")
    assert official_ext.evaluate(run).metrics == official_ext.evaluate(tiny_run("own_task")).metrics
    official_ext.export(run)
    assert official_ext.load_model(run / "export").classes == official_ext.load_model(run).classes
    assert "data:image" in official_ext.report(run).read_text().partition("<body>")[2]
    still = {"mode": "train"}, {"trainer__train_steps": 1, RATE: 0.0}
    tiny.train("own_task", tmp_path / "tuned", still[0], task__init_checkpoint=str(run / "ckpt-4"), **still[1])
    name = next(name for name in tiny.tensors(run, "ema") if "kernel" in name)
    assert (tiny.tensors(tmp_path / "tuned")[name.replace("ema", "model", 1)] == tiny.tensors(run)[name]).all()


def test_a_recipe_needs_its_experiment(finished):
    with pytest.raises(UserError, match="pass --experiment too"):
        official_ext.train(model_dir=finished, recipe="gpu")


def test_a_second_trainer_is_refused(finished):
    with RunDirectory(finished).claimed(), pytest.raises(UserError, match="in use"):
        official_ext.train(model_dir=finished)


def test_no_checkpoint_is_an_error(finished, tmp_path):
    shutil.rmtree(finished / "best")
    for path in finished.glob("ckpt-*"):
        path.unlink()
    for verb in (official_ext.evaluate, official_ext.export):
        for folder in (finished, tmp_path / "nowhere"):
            with pytest.raises(UserError, match="no checkpoint"):
                verb(folder)


@pytest.mark.slow
def test_a_loss_that_is_not_finite_keeps_the_last_good_checkpoint(tmp_path):
    schedule = {"type": "stepwise", "stepwise": {"boundaries": [1], "values": [1e-3, 3e38]}}
    with pytest.raises(DivergedError, match="step 2 is kept"):
        tiny.train("own_task", tmp_path, trainer__optimizer_config__learning_rate=schedule)
    assert tf.train.latest_checkpoint(str(tmp_path)).endswith("ckpt-2")
    assert official_ext.evaluate(tmp_path).metrics["validation_loss"] < 10


def test_the_scoreboard():
    board = Scoreboard("m", higher_is_better=True, patience=2, min_delta=0.1)
    seen = [
        (board.record(step, {"m": score}), board.out_of_patience) for step, score in enumerate([None, 0.5, 0.55, 0.4])
    ]
    assert seen == [(False, False), (True, False), (True, False), (False, True)]
    with pytest.raises(UserError, match="Did you mean 'mm'"):
        board.record(5, {"mm": 1})


def test_of_equal_scores_the_one_with_the_lower_loss_is_the_best():
    board, rows = Scoreboard("m", higher_is_better=True), [(1.0, 0.5), (1.0, 0.3), (1.0, 0.4), (0.9, 0.1)]
    seen = [board.record(step, {"m": score, "validation_loss": loss}) for step, (score, loss) in enumerate(rows)]
    assert seen == [True, True, False, False] and board.best_step == 1


@pytest.mark.slow
def test_the_modes(tmp_path):
    tiny.train("own_task", tmp_path / "post", {"mode": "train_and_post_eval"})
    assert steps(tmp_path / "post", "validation") == [4]

    run = tmp_path / "watched"
    tiny.train("own_task", run, {"mode": "train"})
    assert steps(run, "validation") == [] and not (run / "best").exists()
    watched = tiny.train("own_task", run, {"mode": "continuous_eval"})
    assert steps(run, "validation") == [2, 4]
    assert tiny.logged(run, "validation")[1] == tiny.logged(tmp_path / "post", "validation")[0]
    assert tiny.train("own_task", run, {"mode": "eval"}).metrics == watched.metrics


@pytest.mark.slow
def test_the_default_and_the_latest_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="no run of own_task"):
        tiny.train("own_task", "latest")
    first = tiny.train("own_task", None, trainer__train_steps=None, trainer__epochs=0.5)
    assert first.model_dir.startswith("runs/own_task-") and steps(first.model_dir, "train")[-1] == 3
    assert tiny.train("own_task", "latest").model_dir == first.model_dir
