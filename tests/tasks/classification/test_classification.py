import cv2
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from PIL import Image
from sklearn import metrics as sklearn_metrics

import official_ext
from official_ext.data.dataset import DataInfo
from official_ext.tasks import Draw
from official_ext.training import models
from tests import tiny


def task_of(classes, **changes):
    task = models.make_task(
        official_ext.load_config("vgg16_custom", params_override=tiny.settings("vgg16_custom", **changes))
    )
    task.info = DataInfo([str(index) for index in range(classes)])
    return task


def test_scores_and_loss_against_others():
    rng = np.random.default_rng(0)
    labels, logits = rng.integers(0, 8, 60), rng.normal(size=(60, 8)).astype(np.float32)
    task = task_of(8, task__losses__label_smoothing=0.2)
    measures = [
        task.measure({"label": label}, {"logits": row, "classes": row.argmax()})
        for label, row in zip(labels, logits, strict=True)
    ]
    sums = {"num_examples": 60, "pairs": [m["pairs"][0] for m in measures], "top_5": sum(m["top_5"] for m in measures)}
    scores = task.summarize(sums)
    assert scores["top_5_accuracy"] == pytest.approx(sklearn_metrics.top_k_accuracy_score(labels, logits, k=5))
    assert scores["accuracy/3"] == pytest.approx(np.mean(logits.argmax(1)[labels == 3] == 3))
    np.testing.assert_array_equal(
        scores["confusion_matrix"], sklearn_metrics.confusion_matrix(labels, logits.argmax(1))
    )
    expected = tf_keras.losses.CategoricalCrossentropy(True, label_smoothing=0.2)(np.eye(8)[labels], logits)
    assert float(task.build_losses({"shares": tf.one_hot(labels, 8)}, logits)) == pytest.approx(float(expected))


def test_balanced_weights_favour_the_rare_class(tmp_path):
    for name, count in (("common", 16), ("rare", 4)):
        for split in ("train", "val"):
            (folder := tmp_path / split / name).mkdir(parents=True)
            for index in range(count):
                Image.new("RGB", (8, 8), (index, count, len(split))).save(folder / f"{index}.png")
    task = models.make_task(official_ext.load_config("classify", data=tmp_path))
    assert task.info.statistics["class_weights"] == pytest.approx([5 / 6, 5 / 3], abs=1e-3)
    logits = tf.math.log([[0.5, 0.5], [0.75, 0.25]])
    expected = (np.log(2) + 2 * np.log(4)) / 3
    assert float(task.build_losses({"shares": tf.eye(2)}, logits)) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(("upsampling", "flag"), [("bilinear", cv2.INTER_LINEAR), ("bicubic", cv2.INTER_CUBIC)])
def test_training_and_serving_enlarge_a_small_image_alike(upsampling, flag):
    still = {"scale": [1.0, 1.0], "shift": 0.0, "rotation": 0.0, "color": 0.0, "flip_horizontal": False}
    task = task_of(2, task__model__upsampling=upsampling, task__model__input_size=[48, 64], task__augmentation=still)
    image = np.random.default_rng(0).integers(0, 256, (9, 14, 3), np.uint8)
    examples = [{"image": image, "label": np.array(0)}]
    expected = cv2.resize(image, (64, 48), interpolation=flag)
    for draw in (Draw.for_view(0, 0, examples), Draw.for_view(1, 0, examples)):
        # Within the margin, where a warp mirrors the image.
        np.testing.assert_allclose(task.augment(examples[0], draw)["image"][4:-4, 4:-4], expected[4:-4, 4:-4], atol=8)
    np.testing.assert_allclose(task.preprocess(tf.constant(image[None])), task.preprocess(expected[None]), atol=0.03)


def test_mixup_blends_labels_as_it_blends_pixels():
    task = task_of(2, task__augmentation={"mixup_alpha": 1.0, "color": 0.0})
    black, white = (
        {"image": np.full((40, 40, 3), 250 * label, np.uint8), "label": np.array(label)} for label in (0, 1)
    )
    for step in range(5):
        mixed = task.augment(black, Draw.at(0, step, 0, 10, [white]))
        assert 0 < task.targets(mixed)["shares"][1] == pytest.approx(mixed["image"].mean() / 250, abs=0.01)


def test_the_full_vgg16_has_the_papers_layers():
    model = models.build_model(task_of(10, task__model__width=1.0, task__model__dropout=0.5))
    kernels = [weight.shape[-1] for weight in model.weights if "kernel" in weight.name]
    assert kernels == [64] * 2 + [128] * 2 + [256] * 3 + [512] * 8 + [10]
    rates = [layer.rate for block in model.backbone.blocks for layer in block if hasattr(layer, "rate")]
    assert rates == pytest.approx([0.3] + [0.4] * 7)


@pytest.mark.slow
def test_a_resnet_can_be_the_backbone(tmp_path):
    tiny.train("vgg16_custom", tmp_path, task__model__backbone__type="resnet", trainer__train_steps=1, **tiny.EAGER)
    assert tiny.tensors(tmp_path, "model/backbone/stem")
