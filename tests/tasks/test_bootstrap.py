"""Intervals against the textbook's, and each task's quick resampling against scoring the drawn examples again."""

import pickle

import numpy as np
import pytest

from official_ext.tasks import bootstrap, boxes, confusion
from official_ext.tasks.boxes import resampling
from official_ext.tasks.classification import multi_label
from official_ext.tasks.pixels.scores import class_scores
from official_ext.tasks.tally import Tally
from tests.tasks.boxes.test_box_scores import CLASSES, make_image


def tally_of(measures, workers=1):
    tallies = [Tally(scales={"loss": 1.0}) for _ in range(workers)]
    for index in np.random.default_rng(workers).permutation(len(measures)).tolist():
        tallies[index % workers].add(index, np.array([[index % 3, 1]]), measures[index])
    for other in tallies[1:]:
        tallies[0].merge(pickle.loads(pickle.dumps(other)))
    return tallies[0]


def details_of(measures, summarize, workers=1):
    tally = tally_of(measures, workers)
    scores = {**summarize(tally.measures()), **tally.loss_results()}
    return tally.intervals(scores, lambda sums, draws: draws.summarized(summarize))


def accuracy(sums):
    return {"accuracy": sums["right"] / sums["num_examples"]}


def of_answers(answers, workers=1):
    return details_of([{"right": each} for each in answers], accuracy, workers)


def drawn_examples(draws, count, row):
    return np.arange(count).repeat(draws.totals(np.eye(count))[row].astype(int))


@pytest.mark.parametrize("count", [400, 6000])
def test_an_accuracys_interval_is_the_binomial_one_for_any_number_of_workers(count):
    answers = np.arange(count) < 0.8 * count  # Sorted, as class folders are.
    details, reach = of_answers(answers), 1.96 * np.sqrt(0.8 * 0.2 / count)
    assert details["intervals"]["accuracy"] == pytest.approx([0.8 - reach, 0.8 + reach], abs=0.2 * reach)
    assert of_answers(answers, workers=3) == details
    assert len(str(details)) < 6000


def test_pairing_shows_a_small_steady_gain_that_separate_intervals_hide():
    first = np.random.default_rng(0).random(400) < 0.7
    better, reshuffled = first | (np.arange(400) < 30), np.roll(first | (np.arange(400) < 30), 7)
    details = [of_answers(each) for each in (first, better, reshuffled)]
    gains = better.astype(int) - first
    reach = 1.96 * gains.std() / 20
    paired = bootstrap.difference(details[1], details[0], "accuracy", is_paired=True)
    assert paired == pytest.approx([gains.mean() - reach, gains.mean() + reach], abs=0.3 * reach) and paired[0] > 0
    assert bootstrap.difference(details[1], details[0], "accuracy", is_paired=False)[0] < 0
    assert bootstrap.difference(details[2], details[0], "accuracy", is_paired=True)[0] < 0
    assert bootstrap.difference(details[1], {}, "accuracy", is_paired=True) is None


@pytest.mark.parametrize("classes", [3, 70, 300])
def test_resampled_sums_are_those_of_the_drawn_images(classes):
    rng = np.random.default_rng(classes)
    matrices = [confusion.count(*rng.integers(0, classes, (2, 500)), classes) for _ in range(6)]
    draws = bootstrap.Resamples(range(6), tally_of([{"confusion": each} for each in matrices], 2).group_sums)
    for row, found in zip(range(4), draws.sums("confusion"), strict=False):
        expected = sum(matrices[index] for index in drawn_examples(draws, 6, row))
        assert type(found) is type(expected) and found.dtype == expected.dtype and not (found != expected).sum()


def test_each_class_has_an_interval_unless_there_are_many():
    for classes, names in ((2, ["iou/0", "iou/1"]), (70, [])):
        masks = np.random.default_rng(0).integers(0, classes, (4, 2, 900))
        measures = [{"confusion": confusion.count(*each, classes)} for each in masks]
        found = details_of(measures, lambda sums, n=classes: class_scores(sums["confusion"], list(map(str, range(n)))))
        assert list(found["intervals"]) == ["mean_iou", "accuracy", *names, "validation_loss"]


def test_a_score_that_cannot_be_resampled_has_no_interval():
    def picky(sums):
        return {"inverse": 1 / int(sums["right"])}

    assert list(details_of([{"right": 1}, {"right": 0}], picky)["intervals"]) == ["validation_loss"]
    huge = [{"right": 1, "map": np.ones(1 << 15)}] * 2
    assert list(details_of(huge, accuracy)["intervals"]) == ["validation_loss"]
    assert bootstrap.as_details({"accuracy": 0.3}, {"accuracy": np.full(501, 0.6)})["intervals"] == {}


@pytest.mark.parametrize("most_points", [2000, 30])
def test_resampled_ap_is_that_of_the_drawn_images(most_points, monkeypatch):
    monkeypatch.setattr(resampling, "_MOST_POINTS", most_points)
    rng = np.random.default_rng(1)
    images = [boxes.match(*make_image(rng, False, 40)) for _ in range(30)]
    draws = bootstrap.Resamples(range(30), {})
    found = resampling.average_precisions(images, CLASSES, draws)
    assert list(found) == ["AP", "AP50", "AP75", "AP/a", "AP/b", "AP/c"]
    for row in (0, 1, 2, 500):
        expected = boxes.coco_scores([images[index] for index in drawn_examples(draws, 30, row)], CLASSES)
        slack = 0.03 if most_points < 100 else 2e-3 if row else 1e-6
        assert {name: found[name][row] for name in found} == pytest.approx(
            {name: expected[name] for name in found}, abs=slack
        )


def test_resampled_multi_label_scores_are_those_of_the_drawn_images():
    rng = np.random.default_rng(2)
    truth = rng.random((25, 4)) < [0.5, 0.3, 0.05, 0]
    logits = rng.normal(truth, 1).round(1)  # With ties.
    pairs = zip(truth, logits, strict=True)
    measures = [multi_label.measure({"labels": has}, {"logits": own, "labels": own > 0}) for has, own in pairs]
    draws = bootstrap.Resamples(range(25), (tally := tally_of(measures)).group_sums)
    with np.errstate(invalid="ignore"):
        found = multi_label.resample(tally.measures(), draws)
    for row in range(6):
        drawn = tally_of([measures[index] for index in drawn_examples(draws, 25, row)])
        expected = multi_label.summarize(drawn.measures(), CLASSES)
        assert {name: found[name][row] for name in found} == pytest.approx({name: expected[name] for name in found})
