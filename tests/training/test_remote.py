"""A run in a store, which here is TensorFlow's ram:// file system."""

import contextlib

import pytest
import tensorflow as tf

import official_ext
from official_ext import UserError
from official_ext.common.errors import ReportedError
from official_ext.training import callbacks, remote
from official_ext.training.checkpoints import Checkpoints
from tests import tiny

pytestmark = pytest.mark.quick


@pytest.fixture
def place(tmp_path, monkeypatch):
    monkeypatch.setenv("OFFICIAL_EXT_CACHE_DIR", str(tmp_path / "cache"))
    return f"ram://bucket/{tmp_path.name}/run"


@contextlib.contextmanager
def refusing(*functions):
    def refuse(*arguments, **options):
        raise tf.errors.UnauthenticatedError(None, None, "401")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tf.io.gfile, "isdir", lambda path: False)  # As TensorFlow answers any error.
        for name in functions:
            patch.setattr(tf.io.gfile, name, refuse)
        yield


@pytest.mark.slow
def test_a_run_outlives_a_failed_upload_a_storage_error_and_its_machine(place, tiny_run, tmp_path, monkeypatch):
    starts, local = [], remote.working_copy(place).path
    with pytest.raises(ReportedError, match="cannot be written: 401"), contextlib.ExitStack() as outage:

        def lose_access(event):
            if isinstance(event, callbacks.Stepped) and event.step == 1:
                outage.enter_context(refusing("copy"))

        tiny.train("own_task", place, {"listeners": [lose_access]}, **tiny.AVERAGED)
    assert Checkpoints(local).steps() == [2] and not tf.io.gfile.exists(f"{place}/ckpt-2.state.json")

    for functions in (["listdir", "stat", "exists"], ["stat"], ["copy"]):
        with refusing(*functions), pytest.raises(UserError, match="cannot be read: 401"):
            tiny.train("own_task", place, **tiny.AVERAGED)
        assert Checkpoints(local).steps() == [2]

    def note_start(event):
        if isinstance(event, callbacks.Started):
            starts.append(event.step)

    listeners = [note_start, *tiny.crash_at(callbacks.Summarised, 3)["listeners"]]
    with pytest.raises(tiny.CrashError):
        tiny.train("own_task", place, {"listeners": listeners}, **tiny.AVERAGED)

    monkeypatch.setenv("OFFICIAL_EXT_CACHE_DIR", str(tmp_path / "another machine"))
    for name in ("ckpt-100.pt", "ckpt-4.index"):  # A user's, and one of an upload that was cut short.
        tf.io.gfile.GFile(f"{place}/{name}", "w").write("mine")
    result = tiny.train("own_task", place, {"listeners": [note_start]}, **tiny.AVERAGED)
    assert starts == [2, 2]
    tiny.assert_same_tensors(place, tiny_run("own_task"))
    assert official_ext.evaluate(place).metrics == result.metrics
    assert tiny.logged(remote.open_run(place).path) == tiny.logged(tiny_run("own_task"))
    assert tf.io.gfile.exists(f"{place}/ckpt-100.pt")
    tiny.train("own_task", tmp_path / "tuned", {"mode": "train"}, task__init_checkpoint=place, trainer__train_steps=1)


@pytest.mark.parametrize("name", ["params.yaml", "metadata.json", "best/ckpt-9.safetensors"])
def test_a_users_files_there_are_refused(name, place):
    tf.io.gfile.makedirs(f"{place}/{name}".rpartition("/")[0])
    with tf.io.gfile.GFile(f"{place}/{name}", "w") as file:
        file.write("mine")
    with pytest.raises(UserError, match=f"would write: {name.partition('/')[0]}"):
        tiny.train("own_task", place)
    assert tf.io.gfile.GFile(f"{place}/{name}").read() == "mine"


def test_a_copy_of_a_run_that_is_gone_from_the_store_is_set_aside(place, finished, capsys):
    run = remote.working_copy(place)
    run.path.parent.mkdir(parents=True)
    finished.rename(run.path)
    remote.synchronise(run)
    (kept,) = run.path.parent.glob("*-earlier-*")
    assert Checkpoints(kept).steps() == [2, 4] and not Checkpoints(run.path).steps()
    assert str(kept) in capsys.readouterr().err
