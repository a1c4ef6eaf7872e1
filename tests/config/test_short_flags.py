import numpy as np
import pytest

import official_ext
from official_ext import UserError, load_config
from official_ext.api.experiments import config_as_yaml
from official_ext.config import auto, keys
from tests import tiny

RATE = "trainer.optimizer_config.learning_rate"


@pytest.mark.parametrize("experiment", [name for name in tiny.SHIPPED if not name.startswith("fcn")])
def test_the_flags_give_the_config_that_their_keys_give(experiment):
    short = load_config(experiment, epochs=3, batch_size=6, image_size=224, learning_rate=0.02, seed=np.int64(5))
    schedule = short.trainer.optimizer_config.learning_rate.type
    long = (
        "trainer.epochs=3,task.train_data.global_batch_size=6,task.model.input_size=[224,224],task.seed=5,"
        f"{RATE}.{schedule}.initial_learning_rate=0.02"
    )
    assert keys.differences(short, load_config(experiment, params_override=long)) == {}
    assert not {auto.INPUT_SIZE, auto.STEPS} & set(auto.pending(short))


def test_a_flag_replaces_a_file_and_follows_the_overrides_choices(tmp_path):
    (file := tmp_path / "mine.yaml").write_text("trainer: {epochs: 9}\ntask: {model: {input_size: 96}}")
    overrides = f"{RATE}.type=constant,task.model.backbone.model_id=34"
    config = load_config(
        "classify", config_file=file, params_override=overrides, steps=7, learning_rate=0.5, backbone="resnet"
    )
    assert (config.trainer.train_steps, config.trainer.epochs, config.task.model.input_size) == (7, None, [96, 96])
    assert (config.task.model.backbone.type, config.task.model.backbone.model_id) == ("resnet", 34)
    assert config.trainer.optimizer_config.learning_rate.constant.learning_rate == 0.5


@pytest.mark.parametrize("size", ["64,96", "[64, 96]", (64, 96), np.array([64, 96])])
def test_a_size_is_height_then_width(size):
    assert load_config("icnet_custom", image_size=size).task.model.input_size == [64, 96]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"steps": 5, "epochs": 1}, "--epochs and --steps each set the length"),
        ({"steps": 5, "params_override": "trainer.epochs=1"}, "--steps contradicts trainer.epochs=1"),
        ({"epochs": 5, "params_override": {"trainer": {"train_steps": 1}}}, "--epochs contradicts trainer.train_steps"),
        ({"seed": 0, "params_override": "task.seed=1"}, "--seed contradicts task.seed=1 in --params_override"),
        ({"image_size": 64, "params_override": "task.model.input_size[1]=96"}, "--image_size contradicts"),
        ({"backbone": "resnet", "params_override": "task.model.backbone=dinov2"}, "--backbone contradicts"),
        ({"image_size": "640x480"}, "--image_size: '640x480' is not a size"),
        ({"image_size": 0}, "--image_size: 0 is not a size"),
        ({"batch_size": 0}, "--batch_size: task.train_data.global_batch_size"),
        ({"learning_rate": float("nan")}, "--learning_rate: expected a number"),
        ({"backbone": "resnt"}, "--backbone: .* Did you mean 'resnet'"),
        ({"experiment": "fcn_land_cover", "image_size": 64}, "--image_size: fcn_land_cover has no"),
        ({"experiment": "resnet_imagenet", "epochs": 1}, "--epochs: .* Use --steps"),
        ({"experiment": "resnet_imagenet", "seed": 1}, "--seed: resnet_imagenet has no task.seed"),
        ({"experiment": "retinanet", "learning_rate": 1}, "--learning_rate: retinanet has no schedule"),
        ({"experiment": "mnv2_deeplabv3_cityscapes", "image_size": 64}, "--image_size: .* trains on crops"),
    ],
)
def test_what_is_refused(flags, message):
    with pytest.raises(UserError, match=message):
        load_config(**{"experiment": "icnet_custom", **flags})


def test_an_override_that_agrees_is_no_contradiction():
    overrides = ["task.seed=9", "task.seed=1,task.model.input_size=64,task.model.backbone.type=resnet"]
    assert load_config("icnet_custom", params_override=overrides, seed=1, image_size=64, backbone="resnet").task.seed


def test_model_gardens_experiments_take_them(tmp_path, capsys):
    config = load_config("resnet_imagenet", steps=10, image_size=64, learning_rate=0.3, backbone="mobilenet")
    assert (config.task.model.input_size, config.task.model.backbone.type) == ([64, 64, 3], "mobilenet")
    assert keys.lookup(config, f"{RATE}.stepwise.values") == pytest.approx([0.3, 0.03, 0.003, 0.0003])
    assert "the run ends before trainer.optimizer_config.learning_rate.stepwise.boundaries" in capsys.readouterr().err
    (stored := tmp_path / "params.yaml").write_text(config_as_yaml(config))
    assert keys.differences(load_config(config_file=stored), load_config(config_file=stored, learning_rate=0.3)) == {}
    task = load_config("seg_deeplabv3_pascal", image_size=64).task
    assert task.train_data.output_size == task.validation_data.output_size == [64, 64]
    assert task.model.input_size == [None, None, 3]
    assert load_config("retinanet", params_override="task.model.input_size=64").task.model.input_size == [64, 64, 3]


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("batch_size", "'task.train_data.global_batch_size' or 'task.validation_data.global_batch_size'.*--batch_size"),
        ("task.train_data.batch_size", r"Did you mean 'task.train_data.global_batch_size'\?"),
        ("model.input_size", r"Did you mean 'task.model.input_size'\?"),
        ("trainer.seed", "Did you mean 'task.seed'"),
        ("initial_learning_rate", rf"Did you mean '{RATE}.cosine.initial_learning_rate'\?"),
    ],
)
def test_a_mistyped_key_suggests_the_keys_that_end_with_it(typed, message):
    with pytest.raises(UserError, match=message):
        official_ext.load_config("icnet_custom", params_override=f"{typed}=8")
