"""Model Garden's backbones under our layers."""

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from official_ext import backbones, replica
from official_ext.backbones import BackboneConfig, BackboneOptions, garden
from tests.backbones.helpers import images

SMALL = {"model_id": 10, "depth_multiplier": 0.125}


def keys(places, step=0):
    return tf.constant([[7, step, place] for place in places], tf.int64)


@pytest.mark.parametrize(
    ("name", "settings", "outputs"),
    [
        ("mobilenet", {"model_id": "MobileNetV1", "filter_size_scale": 0.1}, ["2", "3", "4", "5", "pooled"]),
        ("garden_resnet", SMALL, ["2", "3", "4", "5"]),
    ],
)
def test_it_computes_what_model_gardens_own_does(name, settings, outputs):
    config, batch = BackboneConfig.of(name, **settings), images(4, 64, 64)
    ours = backbones.build(config, BackboneOptions((64, 64), pooled=True))
    theirs = garden._garden_network(config, (64, 64))
    theirs.set_weights(ours.network.get_weights())
    assert list(ours.output_shapes) == outputs
    assert not any(isinstance(layer, tf_keras.layers.BatchNormalization) for layer in ours.submodules)
    for training in (True, False):  # The second pass reads the statistics that the first one moved.
        np.testing.assert_allclose(
            ours(batch, training=training)["5"], theirs(batch, training=training)["5"], atol=2e-3
        )


def test_stochastic_depth_depends_only_on_the_step_and_the_examples_place():
    config = BackboneConfig.of("garden_resnet", stochastic_depth_drop_rate=0.5, **SMALL)
    backbone, batch = backbones.build(config, BackboneOptions((32, 32))), images(8, 32, 32)
    backbone.trainable = False  # So that batch norm does not join the examples.

    def run(start, end, step=0):
        with replica.keyed(keys(range(start, end), step)):
            return backbone(batch[start:end], training=True)["5"].numpy()

    whole = run(0, 8)
    np.testing.assert_allclose(np.concatenate([run(0, 3), run(3, 8)]), whole, atol=1e-5)
    assert not np.allclose(run(0, 8, step=1), whole)
