"""The configs of the experiments that `official.vision` registers. No task is built here."""

import subprocess
import sys

import pytest
from official.core import exp_factory
from official.modeling import hyperparams

import official_ext
from official_ext import UserError, cli
from official_ext.api.experiments import config_as_yaml
from official_ext.config import keys

THEIRS = sorted(official_ext.list_experiments(model_garden=True).keys() - official_ext.list_experiments().keys())


@pytest.mark.parametrize("experiment", THEIRS)
def test_each_loads_its_own_printed_config(experiment, tmp_path):
    original = official_ext.load_config(experiment)
    (tmp_path / "printed.yaml").write_text(config_as_yaml(original))
    assert keys.differences(original, official_ext.load_config(config_file=tmp_path / "printed.yaml")) == {}


@pytest.mark.parametrize(
    "experiment", ["video_classification_ucf101", "seg_deeplabv3_pascal", "cascadercnn_spinenet_coco"]
)
def test_the_params_file_that_model_garden_saves_loads(experiment, tmp_path):
    theirs = exp_factory.get_exp_config(experiment)
    hyperparams.save_params_dict_to_yaml(theirs, str(tmp_path / "params.yaml"))
    loaded = official_ext.load_config(experiment, config_file=tmp_path / "params.yaml")
    assert loaded.task.validation_data.drop_remainder == theirs.task.validation_data.drop_remainder
    differences = keys.differences(official_ext.load_config(experiment).task, loaded.task)
    assert differences.keys() <= {"validation_data.drop_remainder"}


@pytest.mark.parametrize("experiment", THEIRS)
def test_each_scores_the_whole_validation_split_by_default(experiment):
    config = official_ext.load_config(experiment)
    assert (config.trainer.validation_steps, config.task.validation_data.drop_remainder) == (-1, False)


def test_list_shows_how_to_reach_them(capsys):
    assert {"resnet_imagenet", "retinanet", "seg_deeplabv3_pascal", "video_classification"} < set(THEIRS)
    assert cli.main(["list"]) == 0
    said = capsys.readouterr().out
    assert "list --model_garden" in said and "resnet_imagenet" not in said
    assert cli.main(["list", "--model_garden"]) == 0
    assert "\nresnet_imagenet " in capsys.readouterr().out


@pytest.mark.slow
def test_they_are_imported_only_when_one_is_named():
    program = """
import sys, official_ext
official_ext.load_config("yolo_custom")
assert "official.vision" not in sys.modules
official_ext.load_config("resnet_imagenet")
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_file_written_for_a_tpu_loads_with_another_strategy(tmp_path):
    path = tmp_path / "tpu.yaml"
    path.write_text("runtime: {distribution_strategy: 'tpu'}\ntask: {model: {input_size: [null, null, 3]}}")
    loaded = official_ext.load_config("seg_resnetfpn_pascal", config_file=path, strategy="mirrored")
    assert loaded.task.model.input_size == [None, None, 3]
    with pytest.raises(UserError, match=r"tpu\.yaml: runtime\.distribution_strategy: 'tpu'"):
        official_ext.load_config("seg_resnetfpn_pascal", config_file=path)
    with pytest.raises(UserError, match=r"tpu\.yaml: task\.model\.input_size\[0\]: expected a whole number"):
        official_ext.load_config("icnet_pets", config_file=path, strategy="mirrored")


@pytest.mark.slow
def test_a_bare_template_is_not_trained(tmp_path):
    with pytest.raises(UserError, match=r"trainer\.train_steps: the run has no length"):
        official_ext.train("image_classification", model_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()
