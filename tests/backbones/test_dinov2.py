import json

import numpy as np
import pytest
import tensorflow as tf

import official_ext
from official_ext import UserError, backbones
from official_ext.training import models
from tests import tiny

TINY = {"pretrained": None, "width": 8, "depth": 4, "heads": 2}


def build(size=(28, 28), options=None, **keys):
    settings = backbones.BackboneConfig.of("dinov2", **keys)
    return backbones.build(settings, backbones.BackboneOptions(size, **(options or {})))


def test_it_gives_the_features_of_the_published_model(shared_data):
    expected = json.loads((shared_data / "dinov2_features.json").read_text())
    backbone = build(options={"pooled": True})
    backbone.load_pretrained()
    for size in ("518x518", "224x224", "182x294"):
        height, width = map(int, size.split("x"))
        y, x, c = np.mgrid[:height, :width, :3]
        image = np.sin(0.05 * y * (c + 1)) + np.cos(0.07 * x + c)
        found = tf.function(backbone.features)(tf.constant(image[None], tf.float32))
        ours = {
            "class_token": found["pooled"][0, :8],
            "patch_row_2_column_5": found["5"][0, 2, 5, :8],
            "mean_of_patches": found["pooled"][0, 384:392],
        }
        for name, values in expected[size].items():
            np.testing.assert_allclose(ours[name], values, atol=1e-3, err_msg=f"{size} {name}")


@pytest.mark.slow
def test_the_base_size_gives_the_features_of_its_published_model():
    """The values are those of facebook/dinov2-base in transformers 5.27.1."""
    backbone = build((70, 98), {"pooled": True}, model_id="base")
    backbone.load_pretrained()
    y, x, c = np.mgrid[:70, :98, :3]
    found = backbone.features(tf.constant(np.sin(0.05 * y * (c + 1)) + np.cos(0.07 * x + c), tf.float32)[None])
    class_token, patch, mean_of_patches = found["pooled"][0, :6], found["5"][0, 2, 5, :6], found["pooled"][0, 768:774]
    np.testing.assert_allclose(class_token, [-0.2403, -0.269, 3.8447, -0.8594, 0.5816, 0.6311], atol=1e-3)
    np.testing.assert_allclose(patch, [-2.1288, 1.1357, 0.9605, 0.4721, 0.5952, -0.1385], atol=1e-3)
    np.testing.assert_allclose(mean_of_patches, [-1.8472, 0.5336, 0.7116, 0.0827, 0.2602, -0.4958], atol=1e-3)


def test_any_size_gives_a_pyramid():
    backbone = build((64, 100), {"levels": (3, 4, 5)}, **TINY)
    found = backbone(tf.zeros([2, 64, 100, 3]))
    assert {name: maps.shape[1:3] for name, maps in found.items()} == {"3": [8, 13], "4": [4, 7], "5": [2, 4]}


@pytest.mark.parametrize("experiment", ["icnet_custom", "pspnet_pets", "yolo_custom"])
def test_the_older_models_take_it(experiment):
    small = {key: value for key, value in tiny.settings(experiment).items() if ".backbone." not in key}
    layers = [small, {"task.model.backbone": {"type": "dinov2", **TINY}}]
    task = models.make_task(official_ext.load_config(experiment, params_override=layers))
    model = models.build_model(task)
    with tf.GradientTape() as tape:
        total = sum(tf.reduce_sum(each**2) for each in tf.nest.flatten(model(tf.random.normal([1, 64, 64, 3], seed=0))))
    assert np.abs(tape.gradient(total, model.backbone.embedding.positions)).max() > 0


def test_the_last_blocks_are_tuned_at_rates_that_fall_towards_the_input():
    whole = build(**TINY, layer_decay=0.5)
    parts = [whole.embedding, *whole.blocks, whole.norm]
    rates = [{whole.learning_rate_scale(each) for each in part.weights} for part in parts]
    assert rates == [{1 / 16}, {1 / 8}, {1 / 4}, {1 / 2}, {1}, {1}]
    last = build(**TINY, trainable_blocks=1)
    assert [each.ref() for each in last.trainable_weights] == [
        each.ref() for each in last.blocks[3].weights + last.norm.weights
    ]


@pytest.mark.parametrize(
    ("keys", "message"), [({"width": 64}, "published weights need"), ({**TINY, "heads": 3}, "do not divide")]
)
def test_sizes_that_cannot_work_are_refused(keys, message):
    with pytest.raises(UserError, match=message):
        build(**keys)


def test_pooled_joins_the_last_blocks_from_the_last():
    keys = {**TINY, "depth": 4, "pooled_blocks": 2}
    found = build(options={"pooled": True}, **keys).features(tf.random.stateless_normal([2, 28, 28, 3], [0, 0]))
    _, last, _, before = np.split(found["pooled"], 4, axis=1)
    np.testing.assert_allclose(last, np.mean(found["5"], axis=(1, 2)), atol=1e-5)
    np.testing.assert_allclose(before, np.mean(found["4"], axis=(1, 2)), atol=1e-5)
