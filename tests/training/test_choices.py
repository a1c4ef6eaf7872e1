import hashlib
import json
import shutil

import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf
from PIL import Image

import official_ext
from official_ext import UserError, backbones
from official_ext.common import environment
from official_ext.config import RuntimeConfig, auto, saving
from official_ext.data.survey import Survey
from official_ext.tasks.base import auto_settings
from official_ext.training import auto_settings as training_auto_settings
from official_ext.training import models
from official_ext.training.auto_settings import settled
from tests import tiny


def choose(count, size, object_side=None, **overrides):
    config = official_ext.load_config("segment", params_override={"task.binary_masks": False, **overrides})
    survey = Survey(count, [{"image": np.zeros((*size, 3), np.uint8)}], [size])
    chosen = auto_settings.standard(config, survey, lambda _: [object_side] if object_side else [])
    return [each.value for each in chosen.values()]


LIMITS = {"task.auto": {"min_side": 112, "max_side": 560, "object_side": 28, "megapixels": 60, "max_views": 4}}
LENGTH = {"task.auto.epochs": 10, "task.auto.min_steps": 500, "task.auto.max_steps": 9000}


@pytest.mark.parametrize(
    ("count", "size", "object_side", "expected"),
    [
        (10, (280, 420), None, [[280, 420], 500, 4]),  # As the images are.
        (10, (32, 32), None, [[112, 112], 500, 4]),
        (10, (2000, 2000), 10, [[560, 560], 500, 4]),
        (10, (2000, 2000), 250, [[224, 224], 500, 4]),  # An eighth of the side is to be 28 pixels.
        (400, (2000, 2000), 10, [[280, 280], 1000, 2]),  # Two views of 400 in 60 megapixels: 274 a side.
        (9000, (100, 1600), 1, [[56, 224], 9000, 1]),
    ],
)
def test_size_length_and_views_follow_the_data(count, size, object_side, expected):
    assert choose(count, size, object_side, **LIMITS, **LENGTH) == expected


def test_a_short_run_or_a_tuned_backbone_caches_no_more_than_it_reads():
    given = {"task.model.input_size": [56, 56]}
    assert choose(100, (56, 56), **given, **{"trainer.epochs": 2}) == [2]
    assert choose(100, (56, 56), **given, **{"trainer.train_steps": 5}) == [0]
    assert choose(100, (56, 56), **given, **{"trainer.epochs": 9, "task.freeze_backbone": False}) == [0]


def test_a_printed_config_still_chooses_unless_it_is_edited(tmp_path):
    text = saving.to_yaml(official_ext.load_config("classify"))
    for edited, left in ((text, [auto.STEPS]), (text.replace("train_steps: 500", "train_steps: 7"), [])):
        (tmp_path / "mine.yaml").write_text(edited)
        keys = official_ext.load_config(config_file=tmp_path / "mine.yaml").task.auto.keys
        assert keys == [auto.INPUT_SIZE, *left, auto.VIEWS, *auto.FLIPS]


def test_a_limit_on_a_choice_that_is_not_made_is_warned_of(capsys):
    official_ext.load_config("classify", params_override="task.auto.epochs=3,task.auto.max_side=300,trainer.epochs=1")
    said = capsys.readouterr().err
    assert "task.auto.epochs has no effect" in said and "max_side" not in said


def test_a_key_that_cannot_be_chosen_is_refused():
    config = official_ext.load_config("classify", data="demo", params_override="task.auto.keys=[task.seed]")
    with pytest.raises(UserError, match=r"cannot choose task\.seed"):
        settled(config)


@pytest.mark.slow
def test_a_run_keeps_its_choices_and_names_its_weights(tmp_path, capsys, monkeypatch):
    keys = {"width": 8, "depth": 2, "heads": 2, "pretrained": None}
    source = backbones.build(backbones.BackboneConfig.of("dinov2", **keys), backbones.BackboneOptions((28, 28)))
    variables = backbones.pretrained._variables(source.weight_names())
    tensors = {
        name: each.numpy().transpose(axes and np.argsort(axes)) if axes else each.numpy()
        for name, (each, axes) in variables.items()
    }
    file = tmp_path / "weights.safetensors"
    safetensors.numpy.save_file({name: np.ascontiguousarray(each) for name, each in tensors.items()}, file)
    given = {key: value for key, value in tiny.settings("classify").items() if key not in (auto.INPUT_SIZE, auto.STEPS)}
    given["task.auto"] = {"min_side": 28, "max_side": 56, "epochs": 0.8, "min_steps": 1}
    given.update({"runtime.mixed_precision_dtype": "auto", "task.model.backbone.pretrained": str(file)})

    monkeypatch.setattr(environment, "onednn_instructions", set)
    official_ext.train("classify", model_dir=tmp_path / "run", params_override=given)
    assert "Chose trainer.train_steps=4: 0.8 passes over 20 images" in capsys.readouterr().err
    metadata = json.loads((tmp_path / "run" / "metadata.json").read_text())
    assert metadata["chosen"] == {
        auto.INPUT_SIZE: [56, 56],
        auto.STEPS: 4,
        training_auto_settings.PRECISION_KEY: "float32",
    }
    assert [each["sha256"] for each in metadata["pretrained_weights"]] == [
        hashlib.sha256(file.read_bytes()).hexdigest()
    ]

    # The same command, on a machine and a release that would choose otherwise.
    again = shutil.copytree(tmp_path / "run", tmp_path / "again", ignore=shutil.ignore_patterns("ckpt-4.*"))
    monkeypatch.setattr(environment, "onednn_instructions", lambda: {"avx512_bf16"})
    monkeypatch.setattr(auto_settings, "train_steps", lambda *_: auto_settings.Chosen(9, ""))
    official_ext.train("classify", model_dir=again, params_override=given)
    tiny.assert_same_tensors(again, tmp_path / "run")


@pytest.mark.parametrize(
    ("instructions", "capabilities", "strategy", "expected"),
    [
        ({"avx2", "avx512f"}, [], "mirrored", "float32"),
        ({"avx512_bf16"}, [], "mirrored", "bfloat16"),
        ({"amx_bf16"}, [], "mirrored", "bfloat16"),
        (set(), [(9, 0), (8, 0)], "mirrored", "bfloat16"),
        (set(), [(8, 0), (7, 5)], "mirrored", "float16"),
        (set(), [(7, 5)], "parameter_server", "float32"),
        ({"amx_bf16"}, [(6, 1)], "mirrored", "float32"),
    ],
)
def test_auto_precision_follows_the_hardware(instructions, capabilities, strategy, expected, monkeypatch):
    monkeypatch.setattr(environment, "onednn_instructions", lambda: instructions)
    monkeypatch.setattr(training_auto_settings.devices, "usable_gpus", lambda _: capabilities)
    monkeypatch.setattr(tf.config.experimental, "get_device_details", lambda gpu: {"compute_capability": gpu})
    assert training_auto_settings.choose_precision(RuntimeConfig(distribution_strategy=strategy)).value == expected


def soft_edged():
    return np.clip(np.arange(40 * 40).reshape(40, 40).T * 3 - 2400, 0, 237)


def stripes(*values):
    return np.array(values).repeat(40)[:: len(values)][None].repeat(40, 0)


@pytest.mark.parametrize(
    ("mask", "suffix", "classes"),
    [
        (stripes(0, 255), "png", 2),
        (stripes(0, 200), "png", 2),
        (stripes(0, 255), "jpg", 2),
        (soft_edged(), "png", 2),
        (stripes(0, 1, 255), "png", 2),
        (stripes(0, 1, 2, 255), "png", 3),
        (stripes(0, 3), "png", 4),
        (stripes(*range(40)), "png", 40),
    ],
)
def test_segment_tells_one_foreground_from_several_classes(mask, suffix, classes, tmp_path):
    for index in range(4):
        for folder, name, values in (("images", "png", np.full((40, 40, 3), index)), ("masks", suffix, mask)):
            (tmp_path / folder).mkdir(exist_ok=True)
            Image.fromarray(values.astype(np.uint8)).save(tmp_path / folder / f"{index}.{name}")
    task = models.make_task(settled(official_ext.load_config("segment", data=tmp_path)))
    assert len(task.info.classes) == classes
    assert task.best_metric == ("f1" if classes == 2 else "mean_iou")
    assert ("foreground_probability" in task.classify_pixels(tf.zeros([1, 2, 2, classes]))) == (classes == 2)


def test_a_region_is_as_large_as_it_is_thick():
    mask = np.full((100, 100), -1)
    mask[40:46] = 1
    task = models.make_task(official_ext.load_config("segment"))
    assert task.object_sizes({"mask": mask}) == [6]
