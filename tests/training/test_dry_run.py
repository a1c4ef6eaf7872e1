"""`train --dry_run`. Its clock is replaced where a figure is checked."""

import json
import shutil
import tempfile
import time
import types

import pytest

import official_ext
from official_ext import UserError, cli
from official_ext.api import timed_runs
from official_ext.training.estimate import Timing
from official_ext.training.evaluator import Evaluator
from official_ext.training.loop import Loop
from tests import tiny


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_it_prints_one_object_and_keeps_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    settings = json.dumps(tiny.settings("own_task", trainer__train_steps=12))
    command = ["train", "--experiment=own_task", f"--params_override={settings}", "--dry_run", "--json"]
    assert cli.main(command) == 0
    found = json.loads(capsys.readouterr().out)
    assert [path.name for path in tmp_path.iterdir() if path.is_dir() and path.name != "__pycache__"] == []
    assert (found["steps"], found["batch_size"], found["data"]["splits"]["train"]["num_examples"]) == (12, 4, 20)
    assert found["images_per_second"] <= min(found["input_images_per_second"], found["step_images_per_second"])
    assert found["seconds"] == pytest.approx(sum(found["seconds_by_part"].values()))


@pytest.mark.slow
def test_the_estimate_adds_up_the_parts_costs(tmp_path, monkeypatch):
    clock = types.SimpleNamespace(now=0.0)

    def costing(owner, name, seconds):
        real = getattr(owner, name)

        def slowed(*arguments, **keywords):
            result = real(*arguments, **keywords)
            clock.now += seconds(*arguments, **keywords)
            return result

        monkeypatch.setattr(owner, name, slowed)

    def read():
        clock.now += 1e-6
        return clock.now

    monkeypatch.setattr(timed_runs, "time", types.SimpleNamespace(perf_counter=read, monotonic=time.monotonic))
    monkeypatch.setattr(timed_runs, "_time_input", lambda *_: 0.5)
    costing(Loop, "train", lambda loop, steps: 2 * steps + 500 * (loop.progress.step == 1))  # The first is traced.
    costing(Loop, "checkpoint", lambda *_, **__: 7)
    costing(Evaluator, "eval_reduce", lambda *_: 3)
    settings = {
        "trainer.train_steps": 1000,
        "trainer.validation_interval": 300,
        "trainer.checkpoint_interval": 500,
        "task.data.demo_examples": 40,
        "task.validation_data.global_batch_size": 1,
    }
    heard = []
    options = {"dry_run": True, "listeners": [heard.append]}
    estimate = tiny.train("own_task", tmp_path / "run", options, **settings).estimate
    assert not heard and not (tmp_path / "run").exists()
    examples, parts = estimate.data["splits"]["validation"]["num_examples"], dict(estimate.seconds_by_part)
    assert examples > 5 and parts.pop("start_and_end") > 500
    # Validations at 300, 600, 900 and 1,000; checkpoints at those and 500.
    assert parts == pytest.approx({"training": 2000, "validation": 4 * 3 * examples, "checkpoints": 5 * 7}, rel=1e-3)
    assert "1,000 steps of 4 images" in "\n".join(estimate.describe())


def test_it_estimates_the_rest_of_a_run_and_leaves_it_alone(tiny_run, tmp_path):
    run = shutil.copytree(tiny_run("own_task"), tmp_path / "run")
    before = contents(run)
    estimate = official_ext.train(model_dir=run, params_override="trainer.train_steps=5", dry_run=True).estimate
    assert (estimate.steps, estimate.train_steps) == (1, 5)
    with pytest.raises(UserError, match=f"{run} has done all its steps"):
        official_ext.train(model_dir=run, dry_run=True)
    with pytest.raises(UserError, match=r"task\.seed: was 0, now 1"):
        official_ext.train(model_dir=run, params_override="task.seed=1", dry_run=True)
    assert contents(run) == before


@pytest.mark.parametrize(
    ("steps", "validation_interval", "checkpoint_interval", "validations", "checkpoints"),
    [(range(10), 5, 5, 2, 2), (range(10), 0, 0, 1, 1), (range(4, 11), 4, 3, 2, 4), (range(5, 6), 2, 0, 1, 1)],
)
def test_what_falls_due(steps, validation_interval, checkpoint_interval, validations, checkpoints):
    parts = Timing(1, 1, 1, 1, 1, 0).of_run(steps, validation_interval, checkpoint_interval)
    assert list(parts.values()) == [0, len(steps), validations, checkpoints]


@pytest.mark.parametrize(
    ("flags", "message"), [(["--json"], "--json is for --dry_run"), (["--dry_run", "--mode=eval"], "has none")]
)
def test_flags_that_do_not_go_together(flags, message, capsys):
    assert cli.main(["train", "--model_dir=nowhere", *flags]) == 2
    assert message in capsys.readouterr().err
