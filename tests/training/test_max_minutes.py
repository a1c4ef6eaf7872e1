"""`train --max_minutes`, with the trial's figures replaced."""

import json
import time
import types

import pytest

import official_ext
from official_ext import UserError
from official_ext.api import timed_runs
from official_ext.data.cache import features
from official_ext.tasks.base.feature_caching import FrozenBackbone
from official_ext.training import callbacks, estimate, frozen_features
from official_ext.training.estimate import Timing
from tests import tiny

TIMING = Timing(input_s=1, compute_s=100, step_s=100, validation_s=50, checkpoint_s=10, once_s=200)


def train(experiment, folder, minutes, options=None, **changes):
    settings = tiny.settings(experiment, **changes)
    del settings["trainer.train_steps"]
    settings = {key: value for key, value in settings.items() if value != "auto"}
    return official_ext.train(
        experiment, model_dir=folder, params_override=settings, max_minutes=minutes, **options or {}
    )


@pytest.fixture
def trials(monkeypatch):
    """Each trial runs for real, takes 30 seconds by the clock, and finds TIMING."""
    made, measure = [], timed_runs.measure

    def replaced(prepared, seconds):
        made.append(measure(prepared, 1e-3))
        return TIMING

    monkeypatch.setattr(timed_runs, "measure", replaced)
    monkeypatch.setattr(
        timed_runs, "time", types.SimpleNamespace(monotonic=lambda: 30.0, perf_counter=time.perf_counter)
    )
    return made


def test_the_length_is_picked_once_and_the_run_is_that_of_its_steps(trials, tiny_run, tmp_path):
    # 95% of 840 s, less 30, is 768. Four steps, two validations and two saves take 720; five steps take 880.
    for kind, step in ((callbacks.Started, 0), (callbacks.Validated, 2)):
        with pytest.raises(tiny.CrashError):
            train("own_task", tmp_path, 14, {"started": 0.0, **tiny.crash_at(kind, step)}, **tiny.AVERAGED)
    train("own_task", tmp_path, 14, **tiny.AVERAGED)
    metadata = json.loads((tmp_path / "metadata.json").read_text())
    assert (len(trials), metadata["max_minutes"], metadata["chosen"]) == (1, 14, {"trainer.train_steps": 4})
    tiny.assert_same_tensors(tmp_path, tiny_run("own_task"))
    with pytest.raises(UserError, match="began with --max_minutes=14, and keeps its 4 steps"):
        official_ext.train(model_dir=tmp_path, max_minutes=20)


@pytest.mark.slow
@pytest.mark.parametrize(("minutes", "views"), [(8, 0), (16, 2)])
def test_views_are_cached_while_there_is_time_and_too_little_is_refused_before(minutes, views, tmp_path, monkeypatch):
    clock, extract = types.SimpleNamespace(now=0.0), FrozenBackbone._extract

    def timed(image):
        clock.now += 3
        return image

    monkeypatch.setattr(FrozenBackbone, "_extract", lambda self, images: extract(self, map(timed, images)))
    monkeypatch.setattr(timed_runs, "measure", lambda *_: TIMING)
    for module in (features, frozen_features, timed_runs):
        monkeypatch.setattr(module, "time", types.SimpleNamespace(monotonic=lambda: clock.now))
    # A view of 40 images takes 120 s, and a run of one step 360.
    settings = {"task__data__cache_dir": str(tmp_path / "cache"), "task__data__demo_examples": 40}
    with pytest.raises(tiny.CrashError if views else UserError, match=None if views else "8 leaves no time.* to cache"):
        options = {"started": 0.0, **tiny.crash_at(callbacks.Started, 0)}
        train("classify", tmp_path / "run", minutes, options, task__feature_cache__views="auto", **settings)
    if views:
        assert json.loads((tmp_path / "run/metadata.json").read_text())["chosen"]["task.feature_cache.views"] == views
    else:
        assert clock.now < 120


@pytest.mark.parametrize("mode", ["train_and_eval", "train_and_post_eval"])
def test_the_length_counts_the_intervals_that_follow_from_it(mode):
    config, timing = official_ext.load_config("icnet_custom"), Timing(0, 1, 1, 20, 2, 100)
    validations = 5 if mode == "train_and_eval" else 1
    assert estimate.steps_within(config, timing, 1100 + 20 * validations + 2 * 5, mode) == 1000
    assert estimate.steps_within(config, timing, 120, mode) == 0


@pytest.mark.quick
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_minutes": 0}, "a number above 0"),
        ({"max_minutes": float("nan")}, "a number above 0"),
        ({"max_minutes": 1, "epochs": 2}, "leave out --epochs"),
        ({"max_minutes": 1, "params_override": "trainer.train_steps=2"}, "contradicts trainer.train_steps"),
        ({"max_minutes": 1, "mode": "eval"}, "--mode=eval has none"),
    ],
)
def test_what_is_refused(arguments, message, tmp_path):
    with pytest.raises(UserError, match=message):
        official_ext.train("own_task", model_dir=tmp_path, **arguments)
