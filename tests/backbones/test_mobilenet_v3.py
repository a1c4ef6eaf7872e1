import numpy as np
import pytest
import tensorflow as tf

from official_ext import backbones
from official_ext.backbones import BackboneConfig, BackboneOptions
from tests.gpu import kernels

# The first four channels at row 3, column 5 of each level, from timm 1.0.32's mobilenetv3_large_100.ra_in1k.
TIMM = {
    "2": [0.7526, 4.6840, -2.5941, -9.3742],
    "3": [6.9075, 17.4828, -15.0998, -9.2760],
    "4": [7.2601, 4.3155, -1.7197, -1.5508],
    "5": [0.0745, -2.2704, 3.3301, -2.4113],
}


def built(size=32, last_level=5, **settings):
    config = BackboneConfig.of("mobilenet_v3")
    config.override(settings)
    return backbones.build(config, BackboneOptions((size, size), last_level=last_level))


@pytest.mark.parametrize("last_level", [4, 5])
def test_pretrained_features_match_timm(shared_data, last_level):
    network = built(224, last_level)
    network.load_pretrained()
    y, x, c = np.mgrid[:224, :224, :3]
    found = network((np.sin(0.05 * y * (c + 1)) + np.cos(0.07 * x + c)).astype(np.float32)[None])
    assert list(found) == list(TIMM)[: last_level - 1]
    for level, maps in found.items():
        np.testing.assert_allclose(maps[0, 3, 5, :4], TIMM[level], atol=2e-3)


@pytest.mark.parametrize(("weights", "first"), [("imagenet", "stage2_block0"), (None, "stem"), ("none", "stem")])
def test_only_pretrained_levels_are_frozen(weights, first):
    assert f"/{first}/" in built(last_level=3, pretrained=weights, frozen_level=2).trainable_variables[0].name


def test_its_gradients_have_gpu_kernels():
    network = built(last_level=3, pretrained=None)

    def gradients(images):
        return tf.gradients(network(images, training=True)["3"], network.trainable_variables)

    assert kernels.problems_of(gradients, tf.TensorSpec([2, 32, 32, 3])) == []
