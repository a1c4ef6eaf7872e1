import json

import pytest
import yaml

from official_ext import cli
from tests import tiny


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["trian"], "Did you mean 'train'"),
        (["train", "--experimnt=x"], "Did you mean 'experiment'"),
        (["train", "--experiment=icnet_pet"], "Did you mean 'icnet_pets'"),
        (["train", "--experiment=icnet_pets", "--mode=tran"], "Did you mean 'train'"),
        (["train", "--experiment=icnet_pets", "--strategy=horovd"], "Did you mean 'horovod'"),
        (["train", "--experiment=icnet_pets", "--workers=two"], "workers"),
        (["train", "--experiment=icnet_pets", "--config_file=missing.yaml"], "missing.yaml"),
        (["train", "--experiment=icnet_custom"], "--data"),
        (["train", "--experiment=icnet_pets", "--data=demo", "--gin_params=nothing.x=1"], "--gin_params"),
        (["check", "--experiment=icnet_pets", "--data=nowhere"], "nowhere"),
        (["config", "--experiment=icnet_pets", "--params_override=seed"], "--params_override"),
        (["list", "--import=missing.py"], "missing.py"),
        (["list", "--import=no_such_module"], "no_such_module"),
        (["eval"], "RUN is missing"),
    ],
)
def test_a_mistake_gets_status_2_and_no_traceback(arguments, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cli.main(arguments) == 2
    said = capsys.readouterr().err
    assert message in said and "Traceback" not in said


def test_list_and_config(capsys):
    assert cli.main(["list", f"--import={tiny.OWN_TASK}"]) == 0
    lines = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines() if " " in line)
    assert lines["own_task"] == "Keypoint regression on generated dots." and set(tiny.SHIPPED) < lines.keys()
    assert cli.main(["config", "--experiment=icnet_pets", "--params_override=trainer.train_steps=20"]) == 0
    assert yaml.safe_load(capsys.readouterr().out)["trainer"]["validation_interval"] == 4


def test_eval_prints_one_object_and_says_which_checkpoint(tiny_run, capsys):
    run = str(tiny_run("vgg16_custom"))
    capsys.readouterr()
    assert cli.main(["eval", run, "--json", "--checkpoint=2", "--split=train"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["num_examples"] == 20 and "step 2" in err
    assert cli.main(["eval", run]) == 0
    out, err = capsys.readouterr()
    assert "top_5_accuracy" in out and "truth \\ predicted" in out and "the best checkpoint" in err
    assert cli.main(["eval", run, "--checkpoint=3"]) == cli.main(["eval", run, "--split=test"]) == 2


def test_the_example_task_is_short():
    assert len(tiny.OWN_TASK.read_text().splitlines()) <= 100
