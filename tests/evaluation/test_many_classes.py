"""With many classes, cost follows the mistakes and not the square of the classes."""

import json
import shutil
import tracemalloc

import numpy as np
import pytest
from sklearn import metrics as sklearn_metrics

import official_ext
from official_ext.data.dataset import DataInfo
from official_ext.evaluation import confusion, keras_metrics
from official_ext.evaluation.confusion import TrainingScores, class_scores
from official_ext.evaluation.metric_accumulator import MetricAccumulator
from official_ext.reporting.report import pages
from official_ext.reporting.report import sections as class_sections
from official_ext.reporting.report.history import History
from official_ext.training import models
from official_ext.training.evaluator import Evaluation
from official_ext.training.run_directory import RunDirectory
from tests import tiny

NAMES = [f"c{index}" for index in range(5000)]


def test_five_thousand_classes_are_scored_stored_and_reported_in_little_memory(tiny_run, tmp_path):
    task = models.make_task(official_ext.load_config("vgg16_custom", params_override=tiny.settings("vgg16_custom")))
    task.info = DataInfo(NAMES, None, 3, "uint8", {})
    pairs = [(index, index) for index in range(5000)] + [(4321, 7)] * 3 + [(9, 8)]
    tracemalloc.start()
    evaluation = Evaluation.of(task.summarize({"pairs": pairs, "top_5": 5000, "num_examples": len(pairs)}))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5000**2 / 2
    assert evaluation.metrics["accuracy"] == 5000 / 5004
    assert evaluation.metrics["accuracy/c4321"] == 0.25
    assert len(evaluation.details["confusion_counts"]) == 5002
    assert list(evaluation.metrics_to_show()) == ["accuracy", "top_5_accuracy"]

    history = History.read(RunDirectory(shutil.copytree(tiny_run("vgg16_custom"), tmp_path / "run")))
    history.metadata["classes"] = NAMES
    history.best["evaluation"] = json.loads(json.dumps(vars(evaluation)))
    assert class_sections.confusion_section(history)["largest"] == [
        {"truth": "c4321", "predicted": "c7", "count": 3, "share": 0.75},
        {"truth": "c9", "predicted": "c8", "count": 1, "share": 0.5},
    ]
    assert [row["name"] for row in class_sections.class_table(history)["rows"][:3]] == ["c4321", "c9", "c0"]
    assert "1,000 classes that score worst, of 5,000" in pages.of_run(history)
    assert "1,000 of 5,000 classes" in pages.of_comparison([history, history])


@pytest.mark.parametrize("count", [5, 700])
def test_pixel_counts_merge_to_scikit_learns_scores(count, monkeypatch):
    monkeypatch.setattr(confusion, "_MOST_PAIRS_AT_ONCE", 100)
    rng = np.random.default_rng(count)
    masks = rng.integers(-1, count, (4, 20, 30)).astype(np.int16)
    masks[1] = -1
    predicted = np.where(rng.random(masks.shape) < 0.6, masks.clip(0), rng.integers(0, count, masks.shape))
    workers = [MetricAccumulator(), MetricAccumulator()]
    for index, pair in enumerate(zip(masks, predicted, strict=True)):
        workers[index % 2].add(index, np.zeros(0), {"confusion": confusion.count(*pair, count)})
    scores = Evaluation.of(class_scores(workers[0].merge(workers[1]).measures()["confusion"], NAMES[:count]))
    truth, guess = masks[masks >= 0], predicted[masks >= 0]
    assert scores.metrics["mean_iou"] == pytest.approx(sklearn_metrics.jaccard_score(truth, guess, average="macro"))
    assert ("confusion_matrix" in scores.details) == (count == 5)
    matrix = sklearn_metrics.confusion_matrix(truth, guess, labels=range(count))
    np.testing.assert_array_equal(confusion.from_details(scores.details, count).toarray(), matrix)

    running = TrainingScores(count)
    running.update_state(masks, predicted)
    sums = keras_metrics.drain([running])
    assert sum(map(np.size, sums.values())) == 3 * count
    stored_by_format_1 = dict.fromkeys(sums, matrix.tolist())
    for each in (sums, keras_metrics.from_checkpoint([running], stored_by_format_1)):
        expected = {name: scores.metrics[name] for name in ("accuracy", "mean_iou")}
        assert keras_metrics.results([running], each) == pytest.approx(expected)
