import json

import numpy as np
import pytest
import safetensors.numpy

from official_ext import UserError
from official_ext.backbones import ResNet, pretrained
from official_ext.backbones.resnet import ResNetConfig


def built(*arguments, **options):
    network = ResNet(*arguments, **options)
    network(np.zeros((1, 32, 32, 3), np.float32))
    return network


@pytest.mark.parametrize("depth", [18, 50])
def test_pretrained_logits_match_timm(shared_data, depth):
    name = f"timm/resnet{depth}.a1_in1k"
    network = built(depth, weights="imagenet")
    network.load_pretrained()
    y, x, c = np.mgrid[:224, :224, :3]
    image = (np.sin(0.05 * y * (c + 1)) + np.cos(0.07 * x + c)).astype(np.float32)
    tensors = pretrained.read(name)
    logits = tensors["fc.weight"] @ network(image[None])["5"].numpy().mean(axis=(0, 1, 2)) + tensors["fc.bias"]
    expected = json.loads((shared_data / "resnet_logits.json").read_text())["first_16_logits"][name]
    np.testing.assert_allclose(logits[:16], expected, atol=1e-3)


def test_dilation_computes_the_strided_features_at_more_places():
    strided, dilated = built(10, 4), built(10, 4, dilated_levels=(4, 5))
    rng = np.random.default_rng(0)
    weights = [rng.uniform(0.1, 1, w.shape) if w.ndim == 1 else w for w in strided.get_weights()]
    strided.set_weights(weights)
    dilated.set_weights(weights)
    image = rng.normal(size=(1, 64, 64, 3)).astype(np.float32)
    np.testing.assert_allclose(dilated(image)["5"][:, ::4, ::4], strided(image)["5"], rtol=1e-3, atol=1e-3)


def test_weights_that_cannot_be_had_name_the_way_to_train_from_scratch(tmp_path, monkeypatch):
    def offline(*_, **__):
        raise ConnectionError("no network")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    safetensors.numpy.save_file({"conv1.weight": np.zeros((8, 3, 7, 7), np.float32)}, tmp_path / "other.safetensors")
    for name, cause in [
        ("nobody/nothing", "cannot be downloaded"),
        (tmp_path / "missing.safetensors", "cannot be read"),
        (tmp_path / "other.safetensors", "do not fit"),
    ]:
        with pytest.raises(UserError, match=f"{cause}.*pretrained=null"):
            built(10, 4, weights=str(name)).load_pretrained()


@pytest.mark.parametrize(("weights", "first"), [("imagenet", "level3"), (None, "stem"), ("none", "stem")])
def test_only_pretrained_levels_are_frozen(weights, first):
    network = ResNet.from_settings(ResNetConfig(model_id=10, width=4, pretrained=weights, frozen_level=2))
    network(np.zeros((1, 32, 32, 3), np.float32))
    assert f"/{first}" in network.trainable_variables[0].name
