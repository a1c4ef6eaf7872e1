import numpy as np
import pytest
import tensorflow as tf

from official_ext import backbones
from official_ext.backbones import BackboneConfig, BackboneOptions
from tests.gpu import kernels

# The first four channels at row 3, column 5 of levels 2 to 5, from timm 1.0.32.
TIMM = {
    "mobilenet_v3": [
        [0.7526, 4.6840, -2.5941, -9.3742],
        [6.9075, 17.4828, -15.0998, -9.2760],
        [7.2601, 4.3155, -1.7197, -1.5508],
        [0.0745, -2.2704, 3.3301, -2.4113],
    ],
    "efficientnet_b0": [
        [4.4753, 3.3502, 1.7318, -12.1657],
        [-12.2269, -0.1906, -6.8061, -5.5497],
        [4.5668, 2.2959, 5.1480, -1.9851],
        [0.8188, 5.7588, -1.4536, -1.8803],
    ],
}


def built(name, size=32, last_level=5, **settings):
    config = BackboneConfig.of(name)
    config.override(settings)
    return backbones.build(config, BackboneOptions((size, size), last_level=last_level))


@pytest.mark.parametrize(("name", "last_level"), [("mobilenet_v3", 4), ("mobilenet_v3", 5), ("efficientnet_b0", 5)])
def test_pretrained_features_match_timm(shared_data, name, last_level):
    network = built(name, 224, last_level)
    network.load_pretrained()
    y, x, c = np.mgrid[:224, :224, :3]
    found = network((np.sin(0.05 * y * (c + 1)) + np.cos(0.07 * x + c)).astype(np.float32)[None])
    np.testing.assert_allclose([maps[0, 3, 5, :4] for maps in found.values()], TIMM[name][: last_level - 1], atol=2e-3)


@pytest.mark.parametrize(("weights", "first"), [("imagenet", "stage2_block0"), (None, "stem"), ("none", "stem")])
def test_only_pretrained_levels_are_frozen(weights, first):
    network = built("mobilenet_v3", last_level=3, pretrained=weights, frozen_level=2)
    assert f"/{first}/" in network.trainable_variables[0].name


@pytest.mark.parametrize("name", TIMM)
def test_the_gradients_have_gpu_kernels(name):
    network = built(name, last_level=3, pretrained=None)

    def gradients(images):
        return tf.gradients(network(images, training=True)["3"], network.trainable_variables)

    assert kernels.problems_of(gradients, tf.TensorSpec([2, 32, 32, 3])) == []
