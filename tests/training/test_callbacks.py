"""Callbacks in one process, and under launched workers. tests/distribute stops a run under each strategy."""

import json
from pathlib import Path

import pytest

import official_ext
from official_ext import UserError, callbacks, cli
from official_ext.training.callbacks import CALLBACKS
from official_ext.training.checkpoints import Checkpoints
from tests import tiny

pytestmark = pytest.mark.quick

EXAMPLE = Path(__file__).parents[2] / "experiments" / "own_callback" / "callback.py"


@pytest.fixture(autouse=True)
def no_callback_outlives_its_test():
    yield
    for name in list(CALLBACKS):
        callbacks.unregister_callback(name)


def outcome(run):
    return json.loads((run / "outcome.json").read_text())


class Counter(callbacks.Callback):
    """Saves at the first step that it ever hears, and stops at the third."""

    def __init__(self):
        self.steps = []

    def on_stepped(self, event):
        self.steps.append(event.step)
        return {1: callbacks.Save(), 3: callbacks.Stop("three steps")}.get(len(self.steps))

    def get_state(self):
        return self.steps

    def set_state(self, state):
        self.steps = state


@pytest.mark.slow
def test_a_callback_saves_and_stops_and_the_resume_is_exact(tiny_run, tmp_path, capsys):
    unbroken = tiny_run("own_task")
    callbacks.register_callback("counter")(Counter)
    heard = []
    # What else a listener returns is no request.
    tiny.train("own_task", tmp_path, {"listeners": [heard.append, lambda event: [True]]}, **tiny.AVERAGED)
    assert [event.step for event in heard if isinstance(event, callbacks.Saved)] == [1, 2, 3]
    assert heard[-1] == callbacks.Ended(3, "stopped") and outcome(tmp_path) == {"outcome": "stopped", "step": 3}
    assert "A callback stopped the run at step 3 (three steps)" in capsys.readouterr().err

    official_ext.train(model_dir=tmp_path)
    assert Checkpoints(tmp_path).state(4)["callback_states"] == {"counter": [1, 2, 3, 4]}
    tiny.assert_same_tensors(tmp_path, unbroken)
    tiny.assert_same_tensors(tmp_path / "best", unbroken / "best")
    assert tiny.logged(tmp_path) == tiny.logged(unbroken)

    callbacks.unregister_callback("counter")
    official_ext.train(model_dir=tmp_path)
    assert "callbacks that are not registered: counter" in capsys.readouterr().err


@pytest.mark.parametrize("kind, step", [(callbacks.Started, 4), (callbacks.Saved, 6)])
def test_a_listener_stops_the_run_at_the_step_of_its_event(kind, step, finished):
    def stop(event):
        return callbacks.Stop() if isinstance(event, kind) else None

    official_ext.train(model_dir=finished, params_override="trainer.train_steps=9", listeners=[stop], mode="train")
    assert outcome(finished) == {"outcome": "stopped", "step": step} and Checkpoints(finished).steps()[-1] == step


def test_a_stop_ends_continuous_eval(finished):
    (finished / "metrics.jsonl").write_text("")
    callbacks.register_callback("once")(lambda event: isinstance(event, callbacks.Validated) and callbacks.Stop())
    official_ext.train(model_dir=finished, mode="continuous_eval")
    assert [row["step"] for row in tiny.logged(finished)] == [2]


def test_a_state_that_cannot_be_stored_is_refused_at_the_start(finished):
    @callbacks.register_callback("odd")
    class Odd(callbacks.Callback):
        def get_state(self):
            return {1, 2}

    with pytest.raises(UserError, match="'odd': get_state must return JSON"):
        official_ext.train(model_dir=finished)


def command(run, *flags):
    settings = json.dumps(tiny.settings("own_task", trainer__steps_per_loop=1))
    imports = [f"--import={path}" for path in (tiny.OWN_TASK, EXAMPLE)]
    return ["train", "--experiment=own_task", f"--model_dir={run}", f"--params_override={settings}", *imports, *flags]


def test_the_example_on_the_command_line(tmp_path):
    (tmp_path / "STOP").touch()
    assert cli.main(command(tmp_path)) == 0
    assert outcome(tmp_path) == {"outcome": "stopped", "step": 1} and not (tmp_path / "STOP").exists()


@pytest.mark.slow
def test_under_launched_workers_each_callback_runs_once(tmp_path, capfd):
    """The example is imported by the workers. `Counter` is registered only here, so the launcher runs it."""
    callbacks.register_callback("counter")(Counter)
    callbacks.register_callback("control_files")(lambda event: pytest.fail("The chief has this one."))
    assert cli.main(command(tmp_path, "--strategy=multi_worker_mirrored", "--workers=2")) == 0
    assert capfd.readouterr().out.count("To save or to stop") == 1
    assert outcome(tmp_path) == {"outcome": "stopped", "step": 3} and Checkpoints(tmp_path).steps() == [1, 2, 3]
    assert Checkpoints(tmp_path).state(3)["callback_states"] == {"control_files": None, "counter": [1, 2, 3]}
