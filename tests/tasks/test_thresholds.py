"""The best threshold and the scores at it, against a matching and counts that are worked out here."""

import collections

import numpy as np
import pytest
import tensorflow as tf
from sklearn import metrics as sklearn_metrics

import official_ext
from official_ext.data.dataset import DataInfo
from official_ext.evaluation import confusion, multi_label, operating_point, thresholds
from official_ext.evaluation.metric_accumulator import MetricAccumulator
from official_ext.kinds.boxes import matching
from official_ext.training import models
from official_ext.training.evaluator import Evaluation
from tests.tasks.boxes.test_box_scores import CLASSES, make_image


def overlap(box, other, is_crowd):
    height, width = (max(0, min(box[at + 2], other[at + 2]) - max(box[at], other[at])) for at in (0, 1))
    own, others = ((each[2] - each[0]) * (each[3] - each[1]) for each in (box, other))
    return height * width / ((own if is_crowd else own + others - height * width) or 1)


def counted(images, threshold):
    """By class: right, false and missed boxes. It drops the weak detections first, and only then matches."""
    counts = collections.defaultdict(lambda: np.zeros(3, int))
    for example, prediction in images:
        truth = list(zip(*(example[name].tolist() for name in ("boxes", "classes", "is_crowd")), strict=True))
        columns = (prediction[f"detection_{name}"][: prediction["num_detections"]] for name in ("scores", "classes"))
        found = list(zip(*columns, prediction["detection_boxes"].tolist(), strict=False))
        free = {at for at, (_, _, is_crowd) in enumerate(truth) if not is_crowd}
        for _, label, box in sorted((row for row in found if row[0] >= threshold), key=lambda row: -row[0]):
            near = [(overlap(box, own, crowd), at) for at, (own, name, crowd) in enumerate(truth) if name == label]
            near = [pair for pair in near if pair[0] >= 0.5]
            if options := [pair for pair in near if pair[1] in free]:
                free.remove(max(options)[1])
                counts[label][0] += 1
            elif not any(truth[at][2] for _, at in near):
                counts[label][1] += 1
        for at in free:
            counts[truth[at][1]][2] += 1
    return counts


def f1_of(right, false, missed):
    return 2 * right / max(2 * right + false + missed, 1)


@pytest.mark.parametrize("seed", range(8))
def test_precision_and_recall_at_the_best_threshold_are_those_of_a_plain_matching(seed):
    rng = np.random.default_rng(seed)
    images = [make_image(rng, seed % 2, most=400 if seed == 7 else 25) for _ in range(5)]
    result = Evaluation.of(operating_point.scores([matching.pair(*each) for each in images], CLASSES))
    scores, matrix = result.metrics, np.array(result.details["confusion_matrix"])
    by_class = counted(images, scores["best_threshold"])
    right, false, missed = sum(by_class.values())
    assert scores["precision"] == right / (right + false) and scores["recall"] == right / (right + missed)
    everywhere = [counted(images, at) for at in {at for _, each in images for at in each["detection_scores"]}]
    assert scores["f1"] == pytest.approx(max(f1_of(*sum(each.values())) for each in everywhere))
    for label, name in enumerate(CLASSES):
        hits = matrix[label, label]
        assert [hits, matrix[:, label].sum() - hits, matrix[label].sum() - hits] == by_class[label].tolist()
        if best := max(f1_of(*each[label]) for each in everywhere):
            assert scores[f"best_f1/{name}"] == pytest.approx(best)
            assert f1_of(*counted(images, scores[f"best_threshold/{name}"])[label]) == pytest.approx(best)
        else:
            assert scores[f"best_threshold/{name}"] is None
    assert result.details["confidence_curves"]["f1"][37] == round(f1_of(*sum(counted(images, 0.37).values())), 4)


def one_image(truth, found):
    boxes = {name: [0, place / 5, 0.2, place / 5 + 0.2] for place, name in enumerate("vwxyz")}
    example = {
        "image": np.zeros((10, 10, 3)),
        "boxes": np.reshape([boxes[place] for place, _ in truth], (-1, 4)),
        "classes": np.array([label for _, label in truth], int),
    }
    return example, {
        "detection_boxes": np.reshape([boxes[place] for place, _, _ in found], (-1, 4)),
        "detection_classes": np.array([label for _, label, _ in found]),
        "detection_scores": np.array([score for _, _, score in found]),
    }


def test_the_matrix_tells_a_wrong_class_from_a_missed_and_a_false_box():
    truth = [("v", 0), ("w", 0), ("x", 1), ("y", 1)]
    found = [("v", 0, 0.6), ("v", 1, 0.7), ("w", 1, 0.8), ("y", 1, 0.9), ("z", 0, 0.85), ("x", 0, 0.2)]
    scores = operating_point.scores([matching.pair(*one_image(truth, found))], ["a", "b"])
    assert scores["best_threshold"] == 0.4
    assert scores["confusion_matrix"].tolist() == [[1, 1, 0], [0, 1, 1], [1, 1, 0]]
    assert confusion.labels_of(scores, ["a", "b"]) == (["a", "b", "(false)"], ["a", "b", "(missed)"])


def test_a_detector_that_finds_nothing_has_no_threshold():
    scores = operating_point.scores([matching.pair(*one_image([("v", 0)], []))], ["a"])
    assert [scores[name] for name in ("best_threshold", "precision", "recall", "f1")] == [None, None, 0, 0]


def test_scores_at_a_given_threshold_and_false_alarms_in_empty_images():
    found = [([("v", 0), ("w", 0)], [("v", 0, 0.9), ("w", 0, 0.4)]), ([], [("x", 0, 0.6)]), ([], [("x", 0, 0.3)])]
    images = [matching.pair(*one_image(*each)) for each in [*found, ([], []), ([], [("x", 0, 0.2)])]]
    scores = operating_point.scores(images, ["a"], min_score=0.5, has_crowd=[False] * 4 + [True])
    assert [scores[name] for name in ("precision", "recall", "false_alarm_rate")] == [0.5, 0.5, 1 / 3]
    assert (scores["best_threshold"], scores["best_recall"]) == (0.35, 1)


def test_no_threshold_lets_an_objects_second_class_back_in():
    images = [matching.pair(*one_image([("v", label)], [("v", 0, 0.6), ("v", 1, 0.025)])) for label in (0, 1)]
    assert operating_point.scores(images, "ab")["best_threshold"] < 0.025
    assert operating_point.scores(images, "ab", across_classes=True)["best_threshold"] > 0.025


@pytest.mark.parametrize(
    ("experiment", "overrides"), [("icnet_binary", {}), ("vgg16_custom", {"task.multi_label": True})]
)
def test_validation_reports_what_the_model_gives_at_its_best_threshold(experiment, overrides):
    rng = np.random.default_rng(0)
    task = models.make_task(official_ext.load_config(experiment, params_override=overrides))
    task, is_mask = task.with_info(DataInfo(["a", "b"])), not overrides
    truth = rng.random((30, 2, 2) if is_mask else (30, 2)) < 0.25
    logits = rng.normal(truth - 3.0, 1).astype(np.float32)

    def scored(task):
        accumulator, both = MetricAccumulator({"loss": 1.0}), tf.constant(np.stack([0 * logits, logits], axis=-1))
        served = task.classify_pixels(both) if is_mask else task.postprocess(tf.constant(logits), None)
        for index, has in enumerate(truth):
            prediction = {name: value.numpy()[index] for name, value in served.items()}
            accumulator.add(index, np.ones((1, 2)), task.measure({"mask": has.astype(int), "labels": has}, prediction))
        scores = task.summarize(accumulator.measures())
        return Evaluation.of(scores | accumulator.intervals(scores, task.resample))

    first = scored(task)
    cut = first.metrics["best_threshold"]
    again, found = scored(task.at_threshold(cut)), (1 / (1 + np.exp(-logits)) > cut).reshape(30, -1)
    assert cut < 0.4 and first.metrics == pytest.approx(again.metrics)
    assert first.metrics["f1"] == pytest.approx(sklearn_metrics.f1_score(truth.ravel(), found.ravel()))
    assert first.metrics["false_alarm_rate"] == found[~truth.reshape(30, -1).any(axis=1)].any(axis=1).mean() > 0
    for name in ("f1", "false_alarm_rate"):
        assert first.intervals[name] == pytest.approx(again.intervals[name])
    given = official_ext.load_config(experiment, params_override={**overrides, "task.threshold": 0.5})
    assert models.make_task(given).with_info(task.info).default_threshold(cut) == 0.5


def test_many_classes_keep_the_details_small():
    images = [one_image([("v", label)], [("v", label, 0.9), ("w", label, 0.1)]) for label in range(0, 2000, 4)]
    names = list(map(str, range(2000)))
    details = Evaluation.of(operating_point.scores([matching.pair(*each) for each in images], names)).details
    assert len(details["confusion_counts"]) == 500 and len(str(details)) < 20_000


@pytest.mark.parametrize("seed", range(5))
def test_a_binary_masks_best_threshold_has_scikit_learns_scores(seed, monkeypatch):
    monkeypatch.setattr(thresholds, "_MOST_PIXELS_AT_ONCE", 77)
    rng = np.random.default_rng(seed)
    masks = rng.integers(-1, 2, (3, 20, 20 if seed else 1)).astype(np.int16)
    probabilities = rng.normal(0.1 + 0.3 * masks, 0.2).clip(0, 1).astype(np.float32)
    curve = thresholds.Curve.of_histogram(sum(map(thresholds.histogram, masks, probabilities)))
    scores, truth, own = thresholds.summarize(curve), masks[masks >= 0], probabilities[masks >= 0]
    expected = sklearn_metrics.precision_recall_fscore_support(truth, own > scores["best_threshold"], average="binary")
    assert [scores[f"best_{name}"] for name in ("precision", "recall", "f1")] == pytest.approx(expected[:3])
    cuts = [own > at / 100 for at in range(1, 100)]
    assert scores["best_f1"] == pytest.approx(max(2 * truth[cut].sum() / (cut.sum() + truth.sum()) for cut in cuts))


def test_the_best_threshold_of_several_labels_has_scikit_learns_best_f1():
    rng, accumulator = np.random.default_rng(0), MetricAccumulator()
    truth = rng.random((40, 3)) < 0.3
    logits = rng.normal(2 * truth - 3, 1)
    for index, (has, own) in enumerate(zip(truth, logits, strict=True)):
        accumulator.add(index, np.zeros(0), multi_label.measure({"labels": has}, {"logits": own, "labels": own > 0}))
    scores, probs = multi_label.summarize(accumulator.measures(), "abc"), 1 / (1 + np.exp(-logits))
    for ending, columns in (("", slice(None)), ("/b", 1)):
        has, own = truth[:, columns].ravel(), probs[:, columns].ravel()
        precision, recall, _ = sklearn_metrics.precision_recall_curve(has, own)
        best = max(2 * precision * recall / np.maximum(precision + recall, 1e-9))
        at_threshold = sklearn_metrics.f1_score(has, own > scores[f"best_threshold{ending}"])
        assert scores[f"best_f1{ending}"] == pytest.approx(best) == at_threshold and best > scores[f"f1{ending}"]
