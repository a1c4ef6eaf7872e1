"""Model Garden's ResNet classifier, DeepLab and RetinaNet, scaled down: from training to `predict`."""

import json

import numpy as np
import pytest
from PIL import Image

import official_ext
from official_ext import UserError
from official_ext.serving.checking import ExportCheckError
from tests.tasks.garden import scaled_down

pytestmark = pytest.mark.slow

CLASSIFIER, DEEPLAB, RETINANET = scaled_down.OWN
# New to the model, wide and tall, and so padded on different sides.
UNSEEN = (100, 101)


def train(experiment, folder, steps=60, **changes):
    overrides = [*scaled_down.settings(experiment, folder, steps), {"tracking.report": False}, changes]
    assert "gs://" not in str(official_ext.load_config(experiment, params_override=overrides).as_dict())
    return official_ext.train(experiment, model_dir=folder / "run", params_override=overrides)


def export_and_predict(result, folder, metric, tolerance=0.01):
    """Returns the export's outputs for each unseen scene. `predict` writes to folder/out."""
    exported = official_ext.export(result.model_dir)
    score = exported.check.score
    assert (exported.check.inputs, exported.check.num_examples, score["metric"]) == ("validation", 5, metric)
    # The check scores the raw images with our own code, and validation with Model Garden's.
    assert score["exported"] == pytest.approx(result.metrics[metric], abs=tolerance)
    (folder / "photos").mkdir()
    for number in UNSEEN:
        Image.fromarray(scaled_down.scene(number)[0]).save(folder / "photos" / f"{number}.png")
    official_ext.predict(exported.export_dir, folder / "photos", output=folder / "out")
    assert len(list((folder / "out").glob("*.overlay.jpg"))) == len(UNSEEN)
    model = official_ext.load_model(exported.export_dir)
    return {number: model(folder / "photos" / f"{number}.png") for number in UNSEEN}


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return train(CLASSIFIER, tmp_path_factory.mktemp("classifier"))


def test_resnet(classifier, tmp_path):
    assert (classifier.metrics["num_examples"], classifier.metrics["accuracy"]) == (5, 1.0)
    for number, outputs in export_and_predict(classifier, tmp_path, "accuracy").items():
        assert outputs["probs"].argmax() == outputs["classes"] == scaled_down.scene(number)[2]


def test_an_export_that_preprocesses_unlike_validation_is_refused(classifier, tmp_path, monkeypatch):
    from official_ext.tasks.garden.image_tasks import ValidationCropModule

    monkeypatch.delattr(ValidationCropModule, "_crop_and_resize")  # The stock crop is not this run's 0.7.
    with pytest.raises(ExportCheckError, match="logits differs"):
        official_ext.export(classifier.model_dir, export_dir=tmp_path / "export")


def test_a_run_is_fine_tuned_and_then_scored_from_another_folder(classifier, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    changes = {"task.init_checkpoint": classifier.model_dir, "task.validation_data.input_path": "val.*"}
    # One step from scratch leaves the loss near ln 3.
    result = train(CLASSIFIER, tmp_path, steps=1, **changes)
    assert result.metrics["validation_loss"] < 0.3
    monkeypatch.chdir(classifier.model_dir)
    assert official_ext.evaluate(result.model_dir).metrics == result.metrics


def test_deeplab(tmp_path):
    result = train(DEEPLAB, tmp_path)
    assert result.metrics["mean_iou"] > 0.7
    for number, outputs in export_and_predict(result, tmp_path, "mean_iou").items():
        assert (outputs["mask"] == scaled_down.scene(number)[1]).mean() > 0.85
        np.testing.assert_array_equal(Image.open(tmp_path / "out" / f"{number}.png"), outputs["mask"])


def test_retinanet(tmp_path, capsys):
    result = train(RETINANET, tmp_path, steps=150)
    assert "creating index" not in capsys.readouterr().out
    assert result.metrics["AP50"] > 0.5
    # Its validation rounds the images to bfloat16, which can take one of the five boxes across an IoU threshold.
    for number, outputs in export_and_predict(result, tmp_path, "AP", tolerance=0.03).items():
        _, _, label, box = scaled_down.scene(number)
        assert outputs["detection_classes"][0] == label
        np.testing.assert_allclose(outputs["detection_boxes"][0], box, atol=0.15)
    assert json.loads((tmp_path / "out" / "predictions.json").read_text())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"task.train_data.input_path": "nowhere/train*"}, r"task\.train_data\.input_path: no file matches \S*nowhere"),
        ({"task.validation_data.input_path": ""}, r"task\.validation_data\.input_path: not set"),
        ({"task.init_checkpoint": "nowhere/ckpt-1"}, r"task\.init_checkpoint: there is no checkpoint at"),
        ({"task.annotation_file": "nowhere.json"}, r"task\.annotation_file: there is no file \S*nowhere\.json"),
    ],
)
def test_a_missing_file_is_named_before_training(changes, message, tmp_path):
    with pytest.raises(UserError, match=message):
        train(RETINANET, tmp_path, **changes)
