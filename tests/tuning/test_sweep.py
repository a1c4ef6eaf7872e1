import contextlib
import itertools
import json
import subprocess
import sys
import time
from concurrent import futures
from pathlib import Path

import optuna
import psutil
import pytest
from optuna.storages.journal import JournalFileBackend, JournalStorage

import official_ext
from official_ext import UserError, cli
from official_ext.common.errors import ReportedError
from official_ext.config import keys
from official_ext.training.run_directory import RunDirectory
from tests.tuning import fake_trainer
from tests.tuning.helpers import write

pytestmark = pytest.mark.slow

RATE = "trainer.optimizer_config.learning_rate.cosine.initial_learning_rate"


def processes_in(folder):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            found += [process] if any(f"{folder}/trial-" in part for part in process.cmdline()) else []
    return found


def test_a_killed_sweep_leaves_no_trial_running_and_resumes_it(tmp_path, capsys):
    # Validating at each step makes the trial slow enough to be caught half done.
    length = {"trainer.train_steps": 30, "trainer.validation_interval": 1}
    path, folder = write(tmp_path, {RATE: {"log_uniform": [1e-3, 1e-2]}}, length, trials=1), tmp_path / "a sweep?"
    arguments, run = ["tune", str(path), f"--model_dir={folder}"], RunDirectory(folder / "trial-000")
    with subprocess.Popen([sys.executable, "-m", "official_ext.cli", *arguments]) as first:
        while not list(run.path.glob("ckpt-*.state.json")):
            assert first.poll() is None
            time.sleep(0.01)
        children = processes_in(folder)
        first.kill()
    assert children
    deadline = time.monotonic() + 120
    while processes_in(folder):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    assert run.read_metrics()[-1]["step"] < 30

    assert cli.main(arguments) == 0
    assert "Resuming at step" in run.log.read_text()
    scores = [row["mean_iou"] for row in run.read_metrics() if row["split"] == "validation"]
    assert len(scores) == 30
    assert capsys.readouterr().out.splitlines()[1].split()[:3] == ["0", "complete", f"{max(scores):.4f}"]
    again = official_ext.train(config_file=folder / "best.yaml", model_dir=tmp_path / "again")
    assert again.metrics["mean_iou"] == max(scores)


def test_bad_trials_are_recorded_and_the_sweep_goes_on(tmp_path, fake_trials):
    endings = [fake_trainer.DIVERGES, fake_trainer.CRASHES, fake_trainer.IS_REFUSED, 0, 1, 2, fake_trainer.LAGS]
    path = write(tmp_path, {"task.seed": {"choice": endings}}, sampler="grid", trials=None)
    trials = official_ext.tune(path, model_dir=tmp_path / "s").summary.trials
    assert [each.state for each in trials] == ["diverged", "failed", "failed", *["complete"] * 3, "pruned"]
    assert [each.message for each in trials[1:3]] == ["It was ended by signal 9.", "task.seed: not that one."]
    assert not processes_in(tmp_path / "s")
    study = optuna.load_study(
        study_name="sweep", storage=JournalStorage(JournalFileBackend(f"{tmp_path}/s/study.journal"))
    )
    assert [each.state.name for each in study.trials] == [*["FAIL"] * 3, *["COMPLETE"] * 3, "PRUNED"]


@pytest.mark.parametrize("sampler", ["tpe", "random"])
def test_a_sweep_made_longer_draws_what_an_unbroken_one_does(sampler, tmp_path, fake_trials):
    path = write(tmp_path, sampler=sampler, pruner="none", direction="minimize", trials=4)
    official_ext.tune(path, model_dir=tmp_path / "parts", trials=2)
    parts, whole = (official_ext.tune(path, model_dir=tmp_path / name) for name in ("parts", "whole"))
    decays = [each.settings["task.weight_decay"] for each in whole.summary.trials]
    assert parts.summary == whole.summary and len(set(decays)) == 4
    best = official_ext.load_config(config_file=whole.best_config)
    assert best.task.weight_decay == max(decays, key=lambda decay: abs(decay - 0.3))


def test_two_sweeps_share_a_grid_and_run_each_point_once(tmp_path, fake_trials):
    space = {"task.augmentation.flip_vertical": {"choice": [True, False]}, "trainer.epochs": {"integer": [1, 3]}}
    path = write(tmp_path, space, sampler="grid", pruner="none", trials=50)
    with futures.ThreadPoolExecutor() as pool:
        first, second = pool.map(lambda _: official_ext.tune(path, model_dir=tmp_path / "s"), range(2))
    assert first == second
    assert all(len(each.scores) == 3 for each in first.summary.trials)
    configs = [official_ext.load_config(config_file=each) for each in tmp_path.glob("s/trial-*/trial.yaml")]
    points = [tuple(keys.lookup(config, key) for key in space) for config in configs]
    assert sorted(points) == list(itertools.product([False, True], [1, 2, 3]))


def test_two_directories_share_a_study_through_a_storage_url(tmp_path, fake_trials):
    path = write(tmp_path, storage=f"sqlite:///{tmp_path}/shared.db")
    official_ext.tune(path, model_dir=tmp_path / "a", trials=1)
    assert len(official_ext.tune(path, model_dir=tmp_path / "b").summary.trials) == 2
    assert sorted(str(each.relative_to(tmp_path)) for each in tmp_path.glob("*/trial-*")) == [
        "a/trial-000",
        "b/trial-001",
    ]


def test_a_sweep_with_results_refuses_other_settings(tmp_path, fake_trials):
    with pytest.raises(ReportedError, match=r"No trial was completed.*diverged"):
        official_ext.tune(write(tmp_path, overrides={"task.seed": fake_trainer.DIVERGES}), model_dir=tmp_path / "s")
    official_ext.tune(write(tmp_path), model_dir=tmp_path / "s")
    with pytest.raises(UserError, match=r"task\.seed: was 0, now 1"):
        official_ext.tune(write(tmp_path, overrides={"task.seed": 1}), model_dir=tmp_path / "s")
    with pytest.raises(UserError, match="the data's fingerprint"):
        official_ext.tune(write(tmp_path, overrides={"task.data.demo_examples": 8}), model_dir=tmp_path / "s")


def test_a_mistake_common_to_all_trials_stops_the_sweep_at_the_first(tmp_path, fake_trials):
    path = write(tmp_path, overrides={"task.seed": fake_trainer.IS_REFUSED, "task.init_checkpoint": "/no/such/run"})
    with pytest.raises(UserError, match="/no/such/run"):
        official_ext.tune(path, model_dir=tmp_path / "s")
    assert [each["state"] for each in json.loads((tmp_path / "s/sweep.json").read_text())["trials"]] == ["unfinished"]


def test_credentials_reach_the_trials_and_no_file_or_message(tmp_path, fake_trials, capfd):
    uri = "http://ada:s3cret@127.0.0.1:1"
    official_ext.tune(write(tmp_path, overrides={"tracking.mlflow": uri}, trials=1), model_dir=tmp_path / "s")
    assert (tmp_path / "s/trial-000/saw_uri").read_text() == str(len(uri))
    path = write(tmp_path, storage="nosuchdriver://ada:s3cret@127.0.0.1:1/db")
    assert cli.main(["tune", str(path), f"--model_dir={tmp_path}/s"]) == 2
    assert not [each for each in (tmp_path / "s").rglob("*") if each.is_file() and b"s3cret" in each.read_bytes()]
    assert "s3cret" not in "".join(capfd.readouterr())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"trails": 3}, "trails: unknown key. Did you mean 'trials'"),
        ({"trials": None}, "trials: not set"),
        ({"trials": True}, "trials: expected a whole number"),
        ({"trials": 10**9}, "trials: 1000000000 is too large"),
        ({"storage": ["a://b:s3cret@c"]}, "storage: expected a database URL, but found list.$"),
        ({"imports": [{}]}, r"imports\[0\]: expected text"),
        ({"sampler": "tpr"}, "Did you mean 'tpe'"),
        ({"sampler": "grid"}, "a grid cannot walk through uniform"),
        ({"experiment": "fcn_landcover"}, "Did you mean 'fcn_land_cover'"),
        ({"config_files": ["missing.yaml"]}, "missing.yaml: cannot be read"),
        ({"data": "/no/such/data"}, "/no/such/data"),
        ({"metric": "mean_io"}, "metric: no score 'mean_io'. Did you mean 'mean_iou'"),
        ({"workers": 3}, "4 does not divide among 3"),
        ({"space": {}}, "space: name 1 to"),
        ({"space": {"task.weight_decy": {"uniform": [0, 1]}}}, "Did you mean 'weight_decay'"),
        ({"space": {"task.weight_decay": [0, 1]}}, "expected one kind and its values"),
        ({"space": {"task.weight_decay": {"loguniform": [0, 1]}}}, "Did you mean 'log_uniform'"),
        ({"space": {"task.weight_decay": {"log_uniform": [0, 1]}}}, "lowest value above 0"),
        ({"space": {"task.weight_decay": {"uniform": [1, 0]}}}, "1 is not below 0"),
        ({"space": {"task.weight_decay": {"uniform": [0, float("nan")]}}}, "takes two numbers"),
        ({"space": {"task.weight_decay": {"uniform": [-1, 1]}}}, "too small"),
        ({"space": {"task.weight_decay": {"choice": [0.1, "lots"]}}}, "expected a number"),
        ({"space": {"task.model.filters": {"uniform": [4, 8]}}}, "expected a whole number"),
        ({"space": {"task.seed": {"integer": [0, 10**9]}}, "sampler": "grid", "trials": None}, "the grid has over"),
        ({"space": {"tracking.mlflow": {"choice": ["a", "b"]}}}, "the same for every trial"),
        ({"space": {"trainer.optimizer_config.optimizer.sgd.momentum": {"uniform": [0, 1]}}}, "has no effect"),
        ({"space": {"task.train_data.shuffle_buffer_size": {"integer": [1, 9]}}}, "has no effect"),
    ],
)
def test_a_wrong_sweep_is_refused_before_its_first_trial(settings, message, tmp_path):
    with pytest.raises(UserError, match=message):
        official_ext.tune(write(tmp_path, **settings), model_dir=tmp_path / "s")
    assert not (tmp_path / "s").exists()


@pytest.mark.parametrize("name", ["fcn_land_cover", "icnet_pets"])
def test_the_shipped_sweeps_pass_their_checks(name, tmp_path, fake_trials):
    path = Path(__file__).parents[2] / f"experiments/sweeps/{name}.yaml"
    small = "task.data.demo_examples=4,tracking.report=true"
    summary = official_ext.tune(path, model_dir=tmp_path, data="demo", params_override=small, trials=1).summary
    config = official_ext.load_config(config_file=tmp_path / "best.yaml")
    assert {key: keys.lookup(config, key) for key in summary.space} == summary.best.settings
    assert f"{summary.best.score:.4f}" in (tmp_path / "report.html").read_text()
