"""Backbones by name: what they declare, and what a task makes of it."""

import dataclasses

import cv2
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import official_ext
from official_ext import UserError, backbones, config
from official_ext.backbones import BackboneConfig, BackboneOptions, FeatureShape, ResNetConfig
from official_ext.tasks.classification.config import ClassifierConfig
from official_ext.tasks.segmentation.config import SegmentationModelConfig
from official_ext.tasks.segmentation.icnet import ICNet
from official_ext.training import models
from tests import tiny
from tests.backbones.helpers import images, load, task_and_model

pytestmark = pytest.mark.usefixtures("own_registries")


@dataclasses.dataclass
class PatchConfig(BackboneConfig):
    multiple: int = config.setting(1, "Of the input's sides.")

    def normalisation(self):
        return backbones.Normalisation((0, 10, 20), (2, 4, 5))

    def input_sizes(self):
        return backbones.InputSizes(self.multiple, minimum=14)


class Patches(backbones.Backbone):
    """As a ViT with a patch of 14 is: one level, at a stride that is no power of two, and a class token."""

    def __init__(self, settings, options):
        super().__init__()
        self.embed = tf_keras.layers.Conv2D(6, 14, 14)
        self.output_shapes = {"4": FeatureShape(6, 14), "pooled": FeatureShape(5)}

    def features(self, images, training=None):
        maps = self.embed(images)
        return {"4": maps, "pooled": maps[:, 0, 0, :5]}


@pytest.fixture
def patches(own_registries):
    backbones.register("patches", PatchConfig)(Patches)


@pytest.mark.parametrize(
    ("experiment", "name", "shape"),
    [
        ("vgg16_custom", "patches", (2, 3)),
        ("vgg16_custom", "darknet_tiny", (2, 3)),
        ("icnet_custom", "patches", (2, 16, 16, 4)),
        ("icnet_custom", "vgg16", (2, 16, 16, 4)),
        ("pspnet_pets", "darknet_tiny", (2, 4, 4, 4)),
        ("yolo_custom", "patches", (2, 3 * (64 + 16 + 4), 8)),
    ],
)
def test_any_task_takes_any_backbone(patches, experiment, name, shape):
    own = {"backbone__filter_size_scale": 0.05} if name == "vgg16" else {}
    task, model = task_and_model(experiment, backbone__type=name, **own)
    outputs = model(images(2, *task.input_size))
    logits = outputs["logits"] if isinstance(outputs, dict) else outputs
    classes = len(task.info.classes) + 5 * (experiment == "yolo_custom")
    assert logits.shape == (*shape[:-1], classes)


def test_a_missing_level_is_resampled_and_an_unused_one_left_out(patches):
    backbone = backbones.build(BackboneConfig.of("patches"), BackboneOptions((56, 84), levels=(3,)))
    assert backbone.output_shapes == {"3": FeatureShape(6, 8, (7, 11)), "4": FeatureShape(6, 14, (4, 6))}
    found = backbone(images(1, 56, 84))
    assert list(found) == ["3", "4"]
    np.testing.assert_allclose(found["3"][0, ..., 0], cv2.resize(found["4"].numpy()[0, ..., 0], (11, 7)), atol=1e-5)


def test_a_classifier_reads_the_class_token(patches):
    _, model = task_and_model("vgg16_custom", backbone__type="patches")
    batch = images(2, 32, 32)
    np.testing.assert_allclose(model(batch), model.head(model.backbone.embed(batch)[:, 0, 0, :5]))


@pytest.mark.parametrize("experiment", ["vgg16_custom", "icnet_custom", "yolo_custom"])
def test_preprocessing_uses_the_declared_normalisation(patches, experiment):
    task = models.make_task(load(experiment, backbone__type="patches"))
    found = task.preprocess(tf.fill([1, 40, 80, 3], np.uint8(100))).numpy()[0]
    np.testing.assert_allclose(found[len(found) // 2, 0], [100 / 2, 90 / 4, 80 / 5], rtol=1e-5)
    if experiment == "yolo_custom":  # The letterbox's margin keeps its colour.
        np.testing.assert_allclose(found[0, 0], [123.675 / 2, 106.28 / 4, 83.53 / 5], rtol=1e-5)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        (
            {"4": FeatureShape(7, 14), "pooled": FeatureShape(5)},
            r'7 channels at stride 14 for "4".*returns \[4, 4, 6\]',
        ),
        ({"4": FeatureShape(6, 8), "pooled": FeatureShape(5)}, r"which is \[7, 7, 6\]"),
        ({"4": FeatureShape(6, 14)}, r"declares \['4'\] in output_shapes, but returns \['4', 'pooled'\]"),
        ({4: FeatureShape(6, 14)}, "declares 4: FeatureShape"),
        ({"4": (6, 14)}, r"a FeatureShape\(channels, stride\)"),
        ({}, "declares no levels"),
    ],
)
def test_a_wrong_declaration_is_named(shapes, message):
    @backbones.register("wrong")
    def wrong(settings, options):
        backbone = Patches(settings, options)
        backbone.output_shapes = shapes
        return backbone

    with pytest.raises(UserError, match=f"the backbone wrong .*{message}"):
        backbones.build(BackboneConfig.of("wrong"), BackboneOptions((56, 56)))


@pytest.mark.parametrize(
    ("experiment", "size", "message"),
    [
        ("vgg16_custom", [64, 30], r"multiple of 14, such as \[70, 28\]"),
        ("icnet_custom", [64, 70], r"multiple of 28, such as \[56, 56\]"),  # Its backbone sees half.
    ],
)
def test_a_size_that_it_cannot_take_is_refused_with_one_that_it_can(patches, experiment, size, message):
    with pytest.raises(UserError, match=f"task.model.input_size: the backbone patches cannot take.*{message}"):
        load(experiment, backbone__type="patches", backbone__multiple=14, input_size=size)


@pytest.mark.parametrize("experiment", ["vgg16_custom", "icnet_custom", "pspnet_pets", "yolo_custom"])
@pytest.mark.parametrize("recipe", ["cpu", "gpu"])
def test_setting_the_type_is_enough(experiment, recipe, capsys):
    overrides = [{"recipe": recipe}, "task.model.backbone.type=mobilenet"]
    found = official_ext.load_config(experiment, params_override=overrides).task.model.backbone
    assert (found.model_id, found.pretrained) == ("MobileNetV2", None)
    assert recipe == "gpu" or "warning" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("experiment", "overrides", "key"),
    [
        ("vgg16_custom", "task.model.backbone.model_id=50", "task.model.backbone.model_id"),
        ("vgg16_custom", "task.model.backbone.type=resnet,task.model.width=2", "task.model.width"),
        ("icnet_custom", "task.model.backbone.type=vgg16,task.model.dilated=true", "task.model.dilated"),
        ("pspnet_pets", "task.model.fusion_filters=8", "task.model.fusion_filters"),
        ("icnet_custom", "task.model.decoder.type=icnet,task.model.type=pspnet", "task.model.type"),
    ],
)
def test_a_key_with_no_effect_is_warned_of(experiment, overrides, key, capsys):
    official_ext.load_config(experiment, params_override=overrides)
    assert f"{key} has no effect" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("experiment", "overrides", "message"),
    [
        ("icnet_custom", "task.model.backbone.type=resnett", "Did you mean 'resnet'"),
        ("icnet_custom", "task.model.backbone={type: mobilenet, pretrained: imagenet}", "no pretrained weights"),
        ("fcn_land_cover", "task.model.backbone.type=resnet", "FCN cannot take 'resnet'"),
    ],
)
def test_what_cannot_work_is_refused_when_the_config_is_loaded(experiment, overrides, message):
    with pytest.raises(UserError, match=message):
        official_ext.load_config(experiment, params_override=overrides)


def test_a_stored_vgg16_config_opens_without_the_keys_that_it_ignored(tmp_path, capsys):
    stored = tmp_path / "params.yaml"
    stored.write_text(
        "format_version: 1\nexperiment: vgg16_custom\n"
        "task: {model: {backbone: {model_id: 18, width: 64, pretrained: imagenet, type: vgg16}}}"
    )
    assert official_ext.load_config(config_file=stored) == official_ext.load_config("vgg16_custom")
    assert not capsys.readouterr().err


def test_a_resnet_config_is_the_registered_block():
    block = ResNetConfig(model_id=10, width=2, pretrained=None)
    assert block == BackboneConfig.of("resnet", model_id=10, width=2, pretrained=None)
    backbone = backbones.build(block, BackboneOptions((32, 32)))
    assert (type(backbone).__name__, backbone.output_shapes["5"].channels) == ("ResNet", 16)


@pytest.mark.slow
def test_a_backbone_can_give_each_layer_its_own_rate(tmp_path):
    @backbones.register("decayed", PatchConfig)
    class Decayed(Patches):
        def learning_rate_scale(self, variable):
            return 0.0 if variable is self.embed.bias else 0.5

    tiny.train("vgg16_custom", tmp_path, task__model__backbone__type="decayed", trainer__validation_interval=0)
    (bias,), (head,) = (tiny.tensors(tmp_path, f"model/{name}/bias/.A").values() for name in ("backbone/embed", "head"))
    assert not bias.any() and head.all()


def test_programs_set_a_backbones_keys_and_only_those_that_it_has():
    assert SegmentationModelConfig(backbone={"width": 8}).backbone == BackboneConfig.of("resnet", width=8)
    classifier = ClassifierConfig()
    with pytest.raises(KeyError, match="model_id"):
        classifier.override({"backbone": {"model_id": 10}})
    classifier.override({"backbone": {"model_id": 10, "type": "resnet"}})
    assert classifier.backbone.model_id == 10


def test_a_backbone_that_the_task_does_not_normalise_for_is_warned_of(patches, caplog):
    task, model = task_and_model("vgg16_custom", backbone__type="patches")
    task.initialize(model)
    assert "The backbone declares" not in caplog.text
    models.make_task(load("vgg16_custom")).initialize(model)
    assert "The backbone declares Normalisation(mean=(0.0, 10.0, 20.0)" in caplog.text


def test_icnet_takes_a_plain_layer():
    plain = tf_keras.layers.Lambda(lambda images: {"3": images[:, ::8, ::8], "5": images[:, ::32, ::32]})
    assert ICNet(plain, 2, 2, 2, (2, 2, 2))(images(1, 64, 64))["logits"].shape == (1, 16, 16, 2)
