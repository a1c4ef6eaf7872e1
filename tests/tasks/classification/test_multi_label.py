import csv

import numpy as np
import pytest
import tensorflow as tf
from sklearn import metrics as sklearn_metrics

import official_ext
from official_ext import kinds
from official_ext.common.errors import UserError
from official_ext.data.dataset import DataInfo
from official_ext.evaluation.metric_accumulator import MetricAccumulator
from official_ext.tasks import Draw
from official_ext.training import callbacks, models
from tests import tiny
from tests.data.readers.writers import encode, write


def task_of(classes, statistics=None, **changes):
    settings = tiny.settings("vgg16_custom", **{"task__multi_label": True, **changes})
    task = models.make_task(official_ext.load_config("vgg16_custom", params_override=settings))
    return task.with_info(DataInfo([str(index) for index in range(classes)], statistics=statistics or {}))


def test_scores_are_scikit_learns():
    rng = np.random.default_rng(0)
    truth = rng.random((80, 5)) < [0.5, 0.3, 0.1, 0.8, 0]
    logits = (rng.normal(size=truth.shape) + 2 * truth - 1).round(1).astype(np.float32)  # With ties.
    task, accumulator = task_of(5, task__threshold=0.6), MetricAccumulator()
    outputs = {name: value.numpy() for name, value in task.postprocess(tf.constant(logits), None).items()}
    for index, labels in enumerate(truth):
        prediction = {name: value[index] for name, value in outputs.items()}
        accumulator.add(index, np.zeros(0), task.measure({"labels": labels}, prediction))
    scores, found = task.summarize(accumulator.measures()), 1 / (1 + np.exp(-logits)) > 0.6
    expected = {
        "mAP": sklearn_metrics.average_precision_score(truth[:, :4], logits[:, :4]),
        "AP/2": sklearn_metrics.average_precision_score(truth[:, 2], logits[:, 2]),
        "roc_auc": sklearn_metrics.roc_auc_score(truth[:, :4], logits[:, :4]),
        "f1": sklearn_metrics.f1_score(truth, found, average="micro"),
        "macro_f1": sklearn_metrics.f1_score(truth[:, :4], found[:, :4], average="macro"),
        "precision": sklearn_metrics.precision_score(truth, found, average="micro"),
        "recall": sklearn_metrics.recall_score(truth, found, average="micro"),
        "precision/1": sklearn_metrics.precision_score(truth[:, 1], found[:, 1]),
        "exact_match": sklearn_metrics.accuracy_score(truth, found),
    }
    assert {name: scores[name] for name in expected} == pytest.approx(expected)
    assert scores["AP/4"] is None and "4" not in scores["precision_recall"]
    assert np.mean(scores["precision_recall"]["0"]) == pytest.approx(scores["AP/0"], abs=0.01)


def test_the_loss_weighs_the_classes_that_an_image_has():
    truth, logits = np.float32([[1, 0, 1], [0, 0, 0]]), np.float32([[2, -1, -3], [0.5, 1, -2]])
    task, probs = task_of(3, {"class_weights": [1, 2, 5]}, task__losses__label_smoothing=0), 1 / (1 + np.exp(-logits))
    expected = -np.mean(truth * [1, 2, 5] * np.log(probs) + (1 - truth) * np.log(1 - probs))
    assert float(task.build_losses({"shares": tf.constant(truth)}, tf.constant(logits))) == pytest.approx(expected)


def test_mixup_keeps_a_class_that_both_images_have():
    task = task_of(3, task__augmentation={"mixup_alpha": 1.0, "color": 0.0})
    black = {"image": np.zeros((40, 40, 3), np.uint8), "labels": np.array([True, False, False])}
    white = {"image": np.full((40, 40, 3), 250, np.uint8), "labels": np.array([True, True, False])}
    mixed = task.augment(black, Draw.at(0, 0, 0, 10, [white]))
    assert task.targets(mixed)["shares"] == pytest.approx([1, mixed["image"].mean() / 250, 0], abs=0.01)


def test_an_export_may_differ_only_at_the_threshold():
    for probability, differs in ((0.3001, False), (0.4, True)):
        comparison, probs = kinds.Comparison(), np.float32([probability])
        expected, found = ({"probs": probs, "labels": np.array([label])} for label in (1, 0))
        kinds.MultiLabel(0.3).compare(comparison, expected, found, (8, 8))
        assert bool(comparison.excesses()) == differs


def test_a_threshold_is_not_ignored():
    with pytest.raises(UserError, match=r"task\.threshold: is only for task\.multi_label"):
        task_of(2, task__multi_label=False, task__threshold=0.3)


@pytest.mark.slow
def test_it_trains_on_the_demo(tmp_path):
    tiny.train("vgg16_custom", tmp_path, task__multi_label=True, trainer__train_steps=1, **tiny.EAGER)
    assert 0 < tiny.logged(tmp_path, "validation")[-1]["mAP"] <= 1


@pytest.mark.slow
def test_it_resumes_exports_and_predicts(tmp_path):
    classes, rows = ["blue", "green", "red"], ["image,tags"]
    for number in range(16):
        flags = [number >> bit & 1 for bit in range(3)]
        write(
            tmp_path / f"data/images/{number}.png", encode(np.full((32, 32, 3), flags[::-1], np.uint8) * 200 + number)
        )
        rows.append(f"{number},{' '.join(name for name, flag in zip(classes, flags, strict=True) if flag)}")
    write(tmp_path / "data/train.csv", "\n".join(rows))
    changes = {"task__multi_label": True, "task__data__path": str(tmp_path / "data"), "task__threshold": 0.45}
    whole, stopped = tmp_path / "whole", tmp_path / "stopped"
    tiny.train("classify", whole, **changes)
    with pytest.raises(tiny.CrashError):
        tiny.train("classify", stopped, tiny.crash_at(callbacks.Summarised, 3), **changes)
    official_ext.train(model_dir=stopped)
    tiny.assert_same_tensors(whole, stopped)
    assert "mAP" in tiny.logged(whole, "validation")[-1]

    official_ext.export(whole, export_dir=tmp_path / "export")
    official_ext.predict(tmp_path / "export", [tmp_path / "data/images"], output=tmp_path / "out")
    predicted = list(csv.DictReader((tmp_path / "out/predictions.csv").read_text().splitlines()))
    assert len(predicted) == 16
    for row in predicted:
        above = {name for name in classes if float(row[f"score_{name}"]) > 0.45}
        assert set(filter(None, row["labels"].split("|"))) == above
