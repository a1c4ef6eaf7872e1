"""An exception in a plug-in is shown by its own frames, under its name."""

import configparser
import re
import shlex
import textwrap
from pathlib import Path

import pytest
import tensorflow as tf

import official_ext
from official_ext import cli
from official_ext.common import errors, logs, plugin_errors
from official_ext.common.registry import Registry
from official_ext.distribute.failures import Failure
from official_ext.training import callbacks
from tests import tiny


def shown_files(text):
    return set(re.findall(r'File "(.+)", line', text))


@pytest.mark.parametrize(
    ("source", "cause"), [("x = {}['colour']", "KeyError: 'colour'"), ("def f(:", "SyntaxError: invalid syntax")]
)
def test_an_error_at_import_on_the_command_line_and_in_python(source, cause, tmp_path, capsys, monkeypatch):
    (path := tmp_path / "mine.py").write_text(f"import os\n{source}\n")
    assert cli.main(["list", f"--import={path}"]) == 1
    said = capsys.readouterr().err.strip()
    assert f"The plug-in {path} failed while it was imported." in said and said.endswith(cause)
    assert shown_files(said) == {str(path)} and "line 2" in said
    with pytest.raises((KeyError, SyntaxError)) as raised:
        official_ext.list_experiments(path)
    assert raised.value.__notes__ == [said.removeprefix("error: ")]
    monkeypatch.setenv(logs.VERBOSE, "1")
    assert cli.main(["list", f"--import={path}"]) == 1
    assert len(shown_files(capsys.readouterr().err)) > 1


FAULTY_TASK = """
import dataclasses, sys
import tensorflow as tf
import tf_keras
from official.core import exp_factory, task_factory
from official_ext.common import plugins

plugins.load([{own!r}])
own = next(sys.modules[name] for name, file in plugins.imported_files().items() if file == {own!r})

def pick(values):
    return values["colour"]

class Picker(tf_keras.layers.Layer):
    def call(self, x):
        return pick({{}})

@dataclasses.dataclass
class Config(own.KeypointConfig):
    pass

@task_factory.register_task_cls(Config)
class Faulty(own.KeypointTask):
{method}

@exp_factory.register_config_factory({name!r})
def experiment():
    config = own.own_task()
    return type(config)(task=Config(model=config.task.model), trainer=config.trainer)
"""
FAULTS = {
    "in_a_traced_step": (
        "def compute_losses(self, labels, outputs):\n    return pick(labels)",
        "The task Faulty failed in Faulty.compute_losses(), while running a training step.",
        "KeyError: 'colour'",
    ),
    "in_a_layer_of_a_traced_step": (
        "def compute_losses(self, labels, outputs):\n    return Picker()(outputs)",
        "The task Faulty failed in Faulty.compute_losses(), while running a training step.",
        "KeyError: 'colour'",
    ),
    "in_a_later_batch": (
        "def augment(self, example, draw):\n    return pick({}) if next(self.calls) > 3 else example\n"
        "calls = iter(range(1000))",
        "The task Faulty failed in Faulty.augment(), while making a batch.",
        "KeyError: 'colour'",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FAULTS)
def test_an_error_in_a_task(name, tmp_path, capsys):
    method, headline, cause = FAULTS[name]
    source = FAULTY_TASK.format(own=str(tiny.OWN_TASK.resolve()), method=textwrap.indent(method, "    "), name=name)
    (path := tmp_path / "mine.py").write_text(source)
    flags = [f"--import={path}", f"--experiment={name}", f"--model_dir={tmp_path / 'run'}", "--mode=train", "--steps=1"]
    assert cli.main(["train", *flags, "--params_override=tracking.report=false"]) == 1
    said = capsys.readouterr().err.partition("error: ")[2].strip()
    assert said.startswith(headline) and said.endswith(f'return values["colour"]\n{cause}'), said
    assert shown_files(said) == {str(path)}


def raised_by(listener):
    with pytest.raises(Exception) as raised:
        callbacks.ask([listener], callbacks.Saved(1))
    return raised.value


def faulty_callback(event):
    return 1 / 0


def test_a_registered_part_goes_by_its_name_also_on_another_rank(monkeypatch):
    monkeypatch.setattr(Registry, "ALL", [])
    Registry("callback").add("mine", faulty_callback)
    message = Failure.of(raised_by(faulty_callback), "Rank 1", 1).message
    headline = "The callback 'mine' failed in faulty_callback(), while handling an event of the run."
    assert message.startswith(f"Rank 1 failed:\n{headline}") and shown_files(message) == {__file__}


def test_an_op_that_fails_as_its_graph_runs_shows_where_it_was_written():
    @tf.function
    def gather(index):
        return tf.gather([1.0, 2.0], index)

    with tf.device("/cpu:0"):
        text = plugin_errors.describe(raised_by(lambda _: gather(tf.constant(7))))
    assert "return tf.gather([1.0, 2.0], index)" in text and "is not in [0, 2)" in text
    assert shown_files(text) == {__file__} and "raised_by" not in text.replace("raised_by(lambda", "")


def test_an_error_of_our_own_blames_no_plug_in():
    error = raised_by(None)
    assert plugin_errors.describe(error) is None and logs.error_text(error).startswith("Traceback")


def test_install_commands_name_the_libraries_of_each_extra():
    (setup := configparser.ConfigParser()).read(Path(__file__).parents[2] / "setup.cfg")
    extras = {name: text.split() for name, text in setup["options.extras_require"].items()}
    commands = {name: shlex.split(errors.install_command(name)) for name in errors.EXTRAS}
    assert commands == {name: ["pip", "install", *extras[name]] for name in extras.keys() - {"all", "dev"}}
