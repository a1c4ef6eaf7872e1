"""The examples in experiments/ that the manual's pages on backbones and decoders are built on."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import official_ext
from official_ext import backbones
from tests import tiny

EXPERIMENTS = Path(__file__).parents[2] / "experiments"
BACKBONE, DECODER = EXPERIMENTS / "own_backbone" / "backbone.py", EXPERIMENTS / "own_decoder" / "decoder.py"


def test_the_backbone_example_is_short():
    assert len(BACKBONE.read_text().splitlines()) <= 40


def train_own_backbone(experiment, folder, *changes):
    settings = {key: value for key, value in tiny.settings(experiment).items() if ".backbone." not in key}
    overrides = [settings, "task.model.backbone.type=own_backbone", "trainer.validation_interval=0", *changes]
    official_ext.train(experiment, model_dir=folder, imports=BACKBONE, params_override=overrides)
    assert tiny.tensors(folder, "model/backbone/stages/3/conv")


@pytest.mark.slow
@pytest.mark.parametrize("experiment", ["icnet_custom", "yolo_custom"])
def test_own_backbone_trains_under_any_decoder(experiment, tmp_path):
    train_own_backbone(experiment, tmp_path, tiny.EAGER, "trainer.train_steps=1")


@pytest.mark.slow
def test_own_backbone_trains_resumes_and_exports(tmp_path, capsys):
    unbroken, resumed = tmp_path / "unbroken", tmp_path / "resumed"
    train_own_backbone("vgg16_custom", unbroken)
    shutil.copytree(unbroken, resumed, ignore=shutil.ignore_patterns("ckpt-4.*"))
    official_ext.train(model_dir=resumed, imports=BACKBONE)
    assert "Resuming at step 2 of 4" in capsys.readouterr().err
    tiny.assert_same_tensors(resumed, unbroken)
    official_ext.export(resumed, export_dir=tmp_path / "export", imports=BACKBONE)
    assert (tmp_path / "export" / "saved_model" / "saved_model.pb").exists()


@pytest.mark.slow
def test_own_decoder_trains_with_its_own_keys(tmp_path):
    decoder = {"type": "own_decoder", "filters": 5, "stride": 1}
    tiny.train("icnet_custom", tmp_path, {"imports": DECODER}, task__model__decoder=decoder)
    # The last merge reads five channels from the one before, and the image's three.
    assert [each.shape for each in tiny.tensors(tmp_path, "model/decoder/merges/3/conv/kernel/.A").values()] == [
        (3, 3, 8, 5)
    ]


@pytest.mark.slow
def test_a_task_of_ones_own_starts_from_pretrained_weights(tmp_path):
    resnet = backbones.ResNet(10, 2)
    resnet(np.zeros((1, 32, 32, 3), np.float32))
    rng, tensors = np.random.default_rng(0), {}
    for name, layer in resnet.weight_names().items():
        if hasattr(layer, "kernel"):
            tensors[f"{name}.weight"] = rng.random(np.take(layer.kernel.shape, [3, 2, 0, 1]), np.float32) / 50
        else:
            keys = ("weight", "bias", "running_mean", "running_var")
            tensors |= {f"{name}.{key}": np.ones(layer.gamma.shape, np.float32) for key in keys}
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    overrides = {
        "task.model.backbone": {"model_id": 10, "width": 2, "pretrained": str(tmp_path)},
        "task.freeze_backbone": True,
        "task.data.demo_examples": 16,
        "trainer.train_steps": 1,
        "tracking": {"report": False, "sample_predictions": 0},
    }
    example = EXPERIMENTS / "pretrained_backbone" / "task.py"
    official_ext.train("count_dots", model_dir=tmp_path / "run", imports=example, params_override=overrides)
    (stem,) = tiny.tensors(tmp_path / "run", "model/backbone/stem/conv/kernel/.A").values()
    np.testing.assert_array_equal(stem, tensors["conv1.weight"].transpose(2, 3, 1, 0))
