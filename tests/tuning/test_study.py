"""Which settings are drawn, and how they are stored, with no trial's process."""

import itertools
import math
import resource
import tarfile
from pathlib import Path

import filelock
import optuna
import pytest

import official_ext
from official_ext import UserError
from official_ext.common.errors import ReportedError
from official_ext.tuning import directory
from official_ext.tuning.study import Study
from official_ext.tuning.trial import Ending
from tests.tuning import fake_trainer
from tests.tuning.helpers import plan_of, write


def run_all(study, ending_of):
    while claim := study.claim():
        study.finish(claim, ending_of(*claim.settings.values()))
        claim.lock.release()
    return study.summary().trials


def test_the_sampler_learns_to_avoid_settings_that_diverge(tmp_path):
    def ending_of(rate):
        # The score rises up to the edge, and a trial beyond it starts well.
        return Ending("diverged", [2.0]) if rate > 0.1 else Ending("complete", [math.log10(rate)])

    plan = plan_of(tmp_path, {"task.weight_decay": {"log_uniform": [1e-4, 1]}}, trials=30, pruner="none")
    trials = run_all(Study(plan, tmp_path), ending_of)
    assert sum(each.state == "diverged" for each in trials[15:]) <= 8  # 15, if TPE is not told.
    assert max(each.score for each in trials if each.state == "complete") > -1.3


@pytest.mark.parametrize("sampler", ["tpe", "random"])
def test_no_point_is_drawn_twice_and_a_small_space_ends_the_sweep(tmp_path, sampler, capsys):
    space = {"task.model.filters": {"choice": [1, 2, 3, 4]}, "task.model.residual_blocks": {"integer": [0, 3]}}
    study = Study(plan_of(tmp_path, space, trials=20, sampler=sampler), tmp_path)
    trials = run_all(study, lambda filters, blocks: Ending("complete", [filters + blocks]))
    assert sorted(tuple(each.settings.values()) for each in trials) == list(itertools.product(range(1, 5), range(4)))
    assert study.summary().planned_trials == 16 and "only 16 points" in capsys.readouterr().err


def test_scores_are_recorded_under_the_lock(tmp_path, monkeypatch):
    study = Study(plan_of(tmp_path, storage=f"sqlite:///{tmp_path}/shared.db"), tmp_path)
    claim, recorded = study.claim(), []

    def record(score, place):
        with pytest.raises(filelock.Timeout):
            filelock.FileLock(tmp_path / directory.LOCK, timeout=0).acquire()
        recorded.append(score)

    monkeypatch.setattr(claim.trial, "report", record)
    study.report(claim, [0.5])
    assert recorded == [0.5]


def test_a_journal_that_a_full_disk_cut_short_goes_on(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", True)  # Under the limit, an import would leave a broken .pyc.
    plan, limits = plan_of(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    study, journal = Study(plan, tmp_path), tmp_path / directory.JOURNAL
    claim = study.claim()
    resource.setrlimit(resource.RLIMIT_FSIZE, (journal.stat().st_size + 20, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            study.report(claim, [0.5])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    claim.lock.release()
    assert not journal.read_bytes().endswith(b"\n")
    run_all(Study(plan, tmp_path), lambda decay: Ending("complete", [decay]))
    first, second = Study(plan, tmp_path).summary().trials
    assert (first.settings, first.state, second.state) == (claim.settings, "complete", "complete")


@pytest.mark.slow
def test_a_trial_that_fills_the_disk_stops_the_sweep_and_is_not_counted(tmp_path, fake_trials):
    path = write(tmp_path, overrides={"task.seed": fake_trainer.FILLS_THE_DISK}, trials=1)
    with pytest.raises(ReportedError, match=r"No space left on device\. No trial is lost"):
        official_ext.tune(path, model_dir=tmp_path / "s")
    (tmp_path / "s/trial-000/freed").touch()
    assert official_ext.tune(path, model_dir=tmp_path / "s").summary.best.number == 0


@pytest.mark.slow
def test_a_sweep_of_format_1_goes_on_in_its_sqlite_file(tmp_path, fake_trials):
    with tarfile.open(Path(__file__).parents[1] / "fixtures/sweeps/format_1.tar.xz") as file:
        file.extractall(tmp_path, filter="data")
    path, folder, url = tmp_path / "sweep.yaml", tmp_path / "sweep", f"sqlite:///{tmp_path}/sweep/study.db"
    before = optuna.load_study(study_name="sweep", storage=url).trials
    assert [each.state.name for each in before] == ["COMPLETE", "COMPLETE", "RUNNING"]
    with pytest.raises(UserError, match=r"settings:\n  task\.seed: was 0, now 1\nPut"):
        official_ext.tune(path, model_dir=folder, params_override="task.seed=1")
    for count in (4, 5):
        trials = official_ext.tune(path, model_dir=folder, trials=count).summary.trials
    assert [each.state for each in trials] == ["complete"] * 5
    assert [each.settings for each in trials[:3]] == [each.params for each in before]
    assert [each.score for each in trials[:2]] == [each.value for each in before[:2]]
    assert len(optuna.load_study(study_name="sweep", storage=url).trials) == 5
    first, last = (official_ext.load_config(config_file=folder / f"trial-00{n}/trial.yaml") for n in (0, 4))
    last.task.weight_decay = first.task.weight_decay
    assert first.task.as_dict() == last.task.as_dict()


def test_someone_elses_study_is_left_alone(tmp_path):
    url = f"sqlite:///{tmp_path}/theirs.db"
    theirs = optuna.create_study(study_name="sweep", storage=url)
    theirs.tell(theirs.ask(), 1.0)
    with pytest.raises(UserError, match="trials that official-ext did not run"):
        Study(plan_of(tmp_path, storage=url), tmp_path)
    assert len(theirs.trials) == 1 and not theirs.user_attrs
