"""Decoders by name."""

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import official_ext
from official_ext import UserError, backbones, decoders
from official_ext.backbones import FeatureShape
from tests.backbones.helpers import images, load, task_and_model

pytestmark = pytest.mark.usefixtures("own_registries")


def register(base, function):
    """Registers `mine`, which applies a function to the features. Returns a list that gains what it is built from."""
    given = []

    @decoders.register("mine", base)
    def build(settings, inputs):
        given.append(inputs)
        return tf_keras.layers.Lambda(function)

    return given


def test_a_segmentation_decoder_is_given_the_declared_shapes_and_the_image():
    given = register(decoders.SegmentationDecoderConfig, lambda features: features["image"])
    task, model = task_and_model("icnet_custom", decoder__type="mine", input_size=[64, 96])
    assert given[0].shapes == {
        "2": FeatureShape(4, 4, (16, 24)),
        "3": FeatureShape(8, 8, (8, 12)),
        "4": FeatureShape(16, 16, (4, 6)),
        "image": FeatureShape(3, 1, (64, 96)),
    }
    assert model(images(1, 64, 96))["logits"].shape == (1, 64, 96, len(task.info.classes))


def test_a_classifier_takes_a_registered_decoder():
    register(decoders.ClassificationDecoderConfig, lambda features: tf.reduce_max(features["3"], axis=[1, 2]))
    (_, model), batch = task_and_model("vgg16_custom", decoder__type="mine"), images(2, 32, 32)
    np.testing.assert_allclose(model(batch), model.head(model.backbone(batch)["3"].numpy().max(axis=(1, 2))))


def test_a_detector_takes_a_registered_neck():
    register(decoders.DetectionDecoderConfig, lambda features: [features[level] for level in "345"])
    _, model = task_and_model("yolo_custom", decoder__type="mine")
    assert [predictor.kernel.shape[2] for predictor in model.head.predictors] == [8, 16, 32]


@pytest.mark.parametrize(
    ("experiment", "base", "message"),
    [
        ("vgg16_custom", decoders.ClassificationDecoderConfig, r"\[batch, any\], but returns \[batch, 1, 1, 32\]"),
        ("yolo_custom", decoders.DetectionDecoderConfig, r"a list of \[batch, 8, 8, any\], \[batch, 4, 4, any\]"),
    ],
)
def test_a_decoder_that_returns_the_wrong_thing_is_named(experiment, base, message):
    register(base, backbones.coarsest)
    with pytest.raises(UserError, match=f"the decoder mine must return {message}"):
        task_and_model(experiment, decoder__type="mine")


def test_a_decoder_of_another_task_is_refused():
    with pytest.raises(UserError, match="'icnet' is not a registered detection decoder"):
        load("yolo_custom", decoder__type="icnet")


@pytest.mark.parametrize("key", ["type", "decoder__type"])
def test_either_key_picks_pspnet(key):
    assert type(task_and_model("icnet_custom", **{key: "pspnet"})[1]).__name__ == "PSPNet"


def test_a_later_layer_can_go_back_to_the_models_own_decoder():
    layers = ["task.model.decoder.type=pspnet", "task.model.decoder.type=null"]
    assert official_ext.load_config("icnet_custom", params_override=layers) == official_ext.load_config("icnet_custom")
