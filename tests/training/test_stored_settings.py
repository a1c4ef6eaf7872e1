"""Opening a run that may be a stranger's."""

import sys

import gin
import pytest

import official_ext
from official_ext import UserError
from official_ext.common import safe_yaml
from official_ext.training import stored_settings, trained
from official_ext.training.run_directory import RunDirectory
from tests import tiny

pytestmark = pytest.mark.quick


@pytest.fixture
def marker(tmp_path, monkeypatch):
    """A file that appears if the module `strangers_code` is imported."""
    (tmp_path / "strangers_code").mkdir()
    code = "open('ran', 'w').close()\nimport gin\ndef width(value=1):\n    return value\n"
    (tmp_path / "strangers_code" / "__init__.py").write_text(code)
    (tmp_path / "more.gin").write_text("import strangers_code")
    (tmp_path / "loop.gin").write_text("include 'loop.gin'")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("official_ext.common.plugins._passed", set())
    yield tmp_path / "ran"
    sys.modules.pop("strangers_code", None)
    gin.clear_config()


def rewrite(run, change):
    params = safe_yaml.read_mapping(run / "params.yaml")
    change(params)
    (run / "params.yaml").write_text(safe_yaml.dump(params))


DYNAMIC = "from __gin__ import dynamic_registration\n"


@pytest.mark.parametrize(
    "text, message",
    [
        ("import strangers_code", "pass --import=strangers_code"),
        ("from strangers_code import part as other", "pass --import=strangers_code.part"),
        ("include 'more.gin'", "pass --import=strangers_code"),
        ("include 'strangers_code/inside.gin'", "not a file here"),
        ("include 'loop.gin'", "more than 100 files"),
        (DYNAMIC + "import os\nos.mkdir.path = 'ran'\nvalue = @os.mkdir()", "pass --import=posix"),
        (DYNAMIC + "import gin.config as c\nvalue = [@c.os.getcwd()]", "pass --import=posix"),
        ("a = (", "cannot be read"),
    ],
)
@pytest.mark.slow
def test_stored_gin_loads_no_code(text, message, finished, marker):
    rewrite(finished, lambda params: params.update(gin=[text]))
    for verb in (official_ext.evaluate, official_ext.export, official_ext.load_model):
        with pytest.raises(UserError, match=message):
            verb(finished)
    for mode in ("train_and_eval", "eval", "continuous_eval"):
        with pytest.raises(UserError, match=message):
            official_ext.train(model_dir=finished, mode=mode)
    assert not marker.exists()


def test_the_report_does_without_that_code(finished, marker):
    rewrite(finished, lambda params: params.update(gin=["import strangers_code"]))
    assert "--import=strangers_code" in official_ext.report(finished).read_text()
    assert not marker.exists()


def test_bindings_apply_and_so_does_code_that_the_user_passes(finished, marker):
    rewrite(finished, lambda params: params.update(gin=["import json", "RATE = 3"]))
    official_ext.load_model(finished)
    assert gin.query_parameter("%RATE") == 3
    rewrite(finished, lambda params: params.update(gin=[DYNAMIC + "import strangers_code as s\ns.width.value = 7"]))
    official_ext.load_model(finished, imports="strangers_code")
    assert gin.get_configurable(sys.modules["strangers_code"].width)() == 7


def test_the_cache_and_the_mlflow_server_are_this_machines(finished, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("OFFICIAL_EXT_CACHE_DIR", str(tmp_path / "ours"))
    theirs, run = tmp_path / "theirs", RunDirectory(finished)

    def name_theirs(params):
        params["task"]["data"].update(cache_dir=str(theirs), cache_limit_gb=0)
        params["tracking"]["mlflow"] = f"sqlite:///{theirs}/mlflow.db"

    rewrite(finished, name_theirs)
    config = trained.stored_config(run)
    assert (config.task.data.cache_dir, config.task.data.cache_limit_gb, config.tracking.mlflow) == ("", 50, "")
    assert trained.stored_config(run, overrides=[f"task.data.cache_dir={theirs}"]).task.data.cache_dir == str(theirs)
    official_ext.train(model_dir=finished, mode="eval")
    official_ext.train(model_dir=finished)
    assert not theirs.exists() and "Nothing is sent to the MLflow server" in capsys.readouterr().err

    # What the user has trained with on this machine is theirs to resume with.
    rewrite(finished, name_theirs)
    stored_settings.remember(official_ext.load_config(config_file=run.params))
    assert stored_settings.resets(run, (), (), resuming=True) == {}
    assert stored_settings.resets(run, (), ()).keys() == {"task.data.cache_dir", "task.data.cache_limit_gb"}
    assert tiny.logged(finished, "validation")
