import dataclasses
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import official_ext
from official_ext import UserError, config
from official_ext.api.experiments import config_as_yaml
from official_ext.common import safe_yaml
from official_ext.config import assign, keys, length, overrides

RATE = "trainer.optimizer_config.learning_rate.cosine.initial_learning_rate"


@pytest.fixture
def load(tmp_path):
    def load(*texts, override=(), experiment="icnet_pets"):
        paths = [tmp_path / f"{number}.yaml" for number in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.write_text(text)
        return official_ext.load_config(experiment, config_file=paths, params_override=override)

    return load


def test_files_apply_in_order_and_overrides_last(load):
    loaded = load(
        "task: {seed: 1, weight_decay: 1e-3}\ntrainer: {train_steps: 5}",
        "task: {seed: 2}",
        override="trainer.train_steps=1.5e3",
    )
    assert (loaded.task.seed, loaded.task.weight_decay, loaded.trainer.train_steps) == (2, 0.001, 1500)


def test_a_file_may_name_the_experiment(load):
    assert load("experiment: pspnet_pets", experiment=None).task.model.type == "pspnet"
    with pytest.raises(UserError, match="--experiment"):
        load("task: {seed: 1}", experiment=None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("trainer: {train_step: 5}", "trainer.train_step: unknown key. Did you mean 'train_steps'"),
        ("train_steps: 5", "Did you mean 'trainer.train_steps'"),
        ("trainer: {train_steps: banana}", "trainer.train_steps: expected a whole number or null, but found 'banana'"),
        ("trainer: {train_steps: 2.5}", "trainer.train_steps: expected a whole number"),
        ("trainer: {train_steps: true}", "trainer.train_steps: expected a whole number"),
        ("trainer: {train_steps: -1}", "trainer.train_steps: -1 is too small"),
        ("trainer: {train_steps: 5, epochs: 1}", "keep one"),
        ("trainer: {optimizer_config: {ema: {average_decai: 0.9}}}", "ema.average_decai: .* 'average_decay'"),
        ("trainer: {optimizer_config: {optimizer: {sgd: {momentun: 0.9}}}}", "sgd.momentun: .* 'momentum'"),
        ("trainer: {optimizer_config: {optimizer: {type: adamv}}}", "optimizer.type: .* Did you mean 'adam"),
        ("task: {model: {input_size: [64, big]}}", r"task.model.input_size\[1\]: expected a whole number"),
        ("task: {model: {input_size: big}}", "task.model.input_size: expected a list"),
        ("task: {seed: {a: 1}}", "task.seed: expected a whole number"),
        ("task: {weight_decay: .nan}", "task.weight_decay: expected a number"),
        ("task:\n  seed: 1\n  seed: 2", "line 3: duplicate key 'seed'"),
        ("format_version: 99", "Upgrade official-ext"),
    ],
)
def test_a_wrong_file_is_refused_with_its_name_and_the_key(load, text, message):
    with pytest.raises(UserError, match=rf"0\.yaml: .*{message}"):
        load(text)


def test_a_typo_in_a_list_item_is_refused():
    @dataclasses.dataclass
    class Stage(config.Config):
        filters: int = 1

    @dataclasses.dataclass
    class Stages(config.Config):
        stages: list[Stage] = config.section(lambda: [Stage(), Stage()])

    block = Stages()
    assign.assign(block, overrides.parse_overrides("stages[1].filters=7"))
    assert block.as_dict() == {"stages": [{"filters": 1}, {"filters": 7}]}
    with pytest.raises(UserError, match=r"stages\[0\].filter: unknown key. Did you mean 'filters'"):
        assign.assign(block, {"stages": [{"filter": 2}]})


@pytest.mark.parametrize(
    ("override", "key", "value"),
    [
        ("task.model.input_size[0]=96", "task.model.input_size", [96, 256]),
        ("task.data.classes=[a, b],task.seed=1", "task.data.classes", ["a", "b"]),
        ("task.data.classes=[1, no]", "task.data.classes", ["1", "no"]),
        ("task.train_data.input_path=/d/train-*.tfrecord", "task.train_data.input_path", "/d/train-*.tfrecord"),
        ("tracking.mlflow_experiment=*[0-9]{a,b} #1", "tracking.mlflow_experiment", "*[0-9]{a,b} #1"),
        ("tracking.mlflow_experiment='a,task.seed=3'", "tracking.mlflow_experiment", "a,task.seed=3"),
        ("tracking.mlflow_experiment=1.10", "tracking.mlflow_experiment", "1.10"),
        ("task.model.backbone.pretrained=None", "task.model.backbone.pretrained", None),
        ("task.ignore_label=null", "task.ignore_label", None),
        (f"{RATE}=1e-3", RATE, 0.001),
        ("task.freeze_backbone=True", "task.freeze_backbone", True),
        ('{"task": {"seed": 4}}', "task.seed", 4),
        ("trainer.epochs=2", "trainer.train_steps", None),
    ],
)
def test_overrides(load, override, key, value):
    assert keys.lookup(load("task: {model: {input_size: [256, 256]}}", override=override), key) == value


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.text("ab,=[]{}' :#*"), min_size=1, max_size=3))
def test_any_quoted_text_survives_an_override(texts):
    pairs = ",".join(f"key{number}={json.dumps(text)}" for number, text in enumerate(texts))
    assert [json.loads(value.text) for value in overrides.parse_overrides(pairs).values()] == texts


def test_a_key_that_changes_nothing_is_warned_of(load, capsys):
    load("trainer: {optimizer_config: {optimizer: {lars: {momentum: 0.5}}}}\ntask: {train_data: {cache: true}}")
    said = capsys.readouterr().err
    assert "lars.momentum has no effect" in said and "task.train_data.cache is a Model Garden key" in said


def test_the_length_rescales_what_the_user_has_not_set(load):
    derived = length.derived_settings(
        load(override="trainer.epochs=2,trainer.checkpoint_interval=7,task.train_data.global_batch_size=10"), 495
    )
    assert derived["trainer.train_steps"] == derived["trainer.optimizer_config.learning_rate.cosine.decay_steps"] == 99
    assert derived["trainer.validation_interval"] == 20
    assert "trainer.checkpoint_interval" not in derived


def test_saved_yaml_loads_back_and_still_rescales(load):
    original = load(override="trainer.train_steps=100,tracking.mlflow=http://me:secret@localhost/x")
    text = config_as_yaml(original)
    assert safe_yaml.parse(text, "")["trainer"]["validation_interval"] == 20 and "secret" not in text
    assert keys.differences(original, load(text, experiment=None)).keys() == {"tracking.mlflow"}
    assert length.derived_settings(load(text, override="trainer.train_steps=500"))["trainer.validation_interval"] == 100
    edited = text.replace("  validation_interval: 20", "  validation_interval: 3")
    assert load(edited).trainer.validation_interval == 3


def test_values_are_checked_after_the_last_layer(load, capsys):
    text = "runtime: {distribution_strategy: tpu}\ntask: {seed: none, model: {input_size: [0, 8]}}"
    fixes = ["runtime.distribution_strategy=mirrored", "task.seed=3", "task.model.input_size=[64, 64]"]
    assert load(text, override=fixes).task.seed == 3
    for left, key in enumerate(["distribution_strategy: 'tpu'", "seed: expected", "input_size: 0 is too small"]):
        with pytest.raises(UserError, match=rf"0\.yaml: \S*{key}"):
            load(text, "trainer: {epochs: 1}", override=fixes[:left] + fixes[left + 1 :])
    choice = "trainer.optimizer_config.optimizer"
    assert (
        load(f"{choice}.sgd.momentum: 0.5", override=f"{choice}.type=sgd")
        .trainer.optimizer_config.optimizer.get()
        .momentum
        == 0.5
    )
    assert not capsys.readouterr().err


def test_an_error_names_the_file_or_flag_that_gave_the_value(load):
    with pytest.raises(UserError, match=r"^--strategy: runtime\.distribution_strategy"):
        official_ext.load_config("icnet_pets", strategy="tpu")
    with pytest.raises(UserError, match=r"1\.yaml: task\.data\.classes: give each name once"):
        load("task.data.classes: [a]", "task.data.classes: [a, a]", "task.seed: 1")
