"""Intervals against the textbook's and against a known truth, and quick resampling against scoring examples again."""

import pickle

import numpy as np
import pytest
from scipy import stats

from official_ext.evaluation import confusion, detection_intervals, intervals, multi_label
from official_ext.evaluation import confusion as pixel_scores
from official_ext.evaluation.metric_accumulator import MetricAccumulator, Origin
from official_ext.tasks import boxes
from tests.tasks.boxes.test_box_scores import CLASSES, make_image

pytestmark = pytest.mark.filterwarnings("ignore:invalid value", "ignore:divide by zero")


def accumulated(measures, workers=1, origins=None):
    accumulators = [MetricAccumulator({"loss": 1.0}, unseen=MetricAccumulator({"loss": 1.0})) for _ in range(workers)]
    for index in np.random.default_rng(workers).permutation(len(measures)).tolist():
        accumulators[index % workers].add(
            index, np.array([[index % 3, 1]]), measures[index], origins and origins[index]
        )
    for other in accumulators[1:]:
        accumulators[0].merge(pickle.loads(pickle.dumps(other)))
    return accumulators[0]


def details_of(measures, summarize, workers=1, origins=None, classes=()):
    def resample(sums, draws):
        return draws.summarized(summarize, lambda name: "error" not in name)

    return accumulated(measures, workers, origins).results(summarize, resample, classes)


def accuracy(sums):
    return {"accuracy": sums["right"] / sums["num_examples"]}


def of_answers(answers, workers=1, origins=None, classes=()):
    return details_of([{"right": each} for each in answers], accuracy, workers, origins, classes)


def exact(right, count):
    return list(stats.binomtest(right, count).proportion_ci())


@pytest.fixture
def whole_weights(monkeypatch):
    """Resamples that repeat examples, so that they can be scored again. Gives the examples of one."""

    def weights(count):
        return np.vstack([np.ones(count), np.random.default_rng(0).integers(1, 4, (intervals.RESAMPLES, count))])

    monkeypatch.setattr(intervals, "_weights", weights)
    return lambda count, row: np.arange(count).repeat(weights(count)[row].astype(int))


@pytest.mark.parametrize(("right", "count"), [(6, 6), (0, 6), (1, 1), (4, 6), (29, 30), (320, 400), (4800, 6000)])
def test_an_accuracys_interval_is_the_exact_one_for_any_number_of_workers(right, count):
    answers = np.arange(count) < right  # Sorted, as class folders are.
    details, (low, high) = of_answers(answers), exact(right, count)
    slack = 1e-5 if right in (0, count) else 0.1 * (high - low)
    assert details["intervals"]["accuracy"] == pytest.approx([low, high], abs=slack)
    assert of_answers(answers, workers=3) == details
    assert len(str(details)) < 6500


def test_copies_count_once():
    answers = np.arange(20) < 17
    origins = [Origin(index // 5) for index in range(100)]
    copied = of_answers(answers.repeat(5), 3, origins)
    assert copied["intervals"]["accuracy"] == pytest.approx(of_answers(answers)["intervals"]["accuracy"], abs=1e-5)
    assert copied["groups"] == {"count": 20}


def test_a_class_in_too_few_groups_is_named():
    origins = [Origin(index if index < 6 else 6 + index % 2, classes=[int(index >= 6)]) for index in range(30)]
    assert of_answers([True] * 30, 3, origins, "abc")["too_few_to_score"] == {"b": 2, "c": 0}


def test_the_unseen_examples_are_scored_beside_the_whole():
    answers = np.arange(30) < 24
    details = of_answers(answers, 3, [Origin(index, is_seen=index < 20) for index in range(30)])
    unseen = details["unseen"]
    assert (details["accuracy"], unseen["accuracy"], unseen["num_examples"]) == (0.8, 0.4, 10)
    assert unseen["intervals"]["accuracy"] == pytest.approx(exact(4, 10), abs=0.03)
    assert of_answers(answers, 2, [Origin(index, True) for index in range(30)])["unseen"] == {"num_examples": 0}
    assert "unseen" not in of_answers(answers)


def test_a_tasks_own_scores_rest_on_the_groups_that_have_them_and_an_error_is_no_share():
    def summarize(sums):
        return {"recall/rare": sums["found"] / sums["rare"], "error": sums["error"] / sums["num_examples"]}

    errors = np.random.default_rng(0).normal(1e-3, 1e-4, 100)
    measures = [{"found": at < 3, "rare": at < 3, "error": error} for at, error in enumerate(errors)]
    found = details_of(measures, summarize)["intervals"]
    assert found["recall/rare"] == pytest.approx(exact(3, 3), abs=1e-5)
    assert found["error"] == pytest.approx(stats.ttest_1samp(errors, 0).confidence_interval(), abs=1e-5)
    listed = details_of([{"all": [each]} for each in errors], lambda sums: {"error": np.mean(sums["all"])}, 2)
    assert listed["intervals"]["error"] == pytest.approx(found["error"], abs=5e-6)


# Coverage. A population is 6,000 examples, and its own score is the truth.


def population(rng, grouping, level, spread):
    """Each example's group and its chance of success, which is that of its group."""
    sizes = {"none": np.ones(6000, int), "equal": np.full(2000, 3), "unequal": rng.geometric(0.3, 1800)}[grouping]
    chances = rng.beta(level / spread, (1 - level) / spread, len(sizes))
    return np.arange(len(sizes)).repeat(sizes), chances.repeat(sizes)


def coverage(rng, groups, count, truth, score, draws):
    """The share of splits of `count` examples whose interval holds the truth; and its width over the narrowest."""
    members, found = np.split(np.arange(len(groups)), np.flatnonzero(np.diff(groups)) + 1), []
    for _ in range(draws):
        rows = np.concatenate([members[each] for each in rng.choice(len(members), count, replace=False)])[:count]
        resamples = intervals.Resamples(np.unique(groups[rows], return_inverse=True)[1])
        own = score(rows, resamples)
        if ends := intervals.interval(own, resamples.count):
            found.append([getattr(own, "values", own)[0], *ends])
    values, lows, highs = np.array(found).T
    return np.mean((lows <= truth) & (truth <= highs)), np.mean(highs - lows) / (3.92 * values.std() + 4 / count)


def accuracies(rng, grouping, level):
    groups, chances = population(rng, grouping, level, 1)
    right = rng.random(len(groups)) < chances
    return groups, right.mean(), lambda rows, draws: draws.ratio(right[rows], np.ones(len(rows)))


def mean_ious(rng, grouping, level):
    """Three classes, of which one is in a tenth of the images; objects of very different sizes."""
    groups, chances = population(rng, grouping, level, 0.3)
    true = rng.lognormal(0, 1, (len(groups), 3)) * (rng.random((groups[-1] + 1, 3)) < [1, 0.6, 0.1])[groups]
    hits = true * chances[:, None] ** [0.5, 1, 2]
    unions = true + (true - hits) * rng.random(true.shape)
    truth = (hits.sum(axis=0) / unions.sum(axis=0)).mean()
    return groups, truth, lambda rows, draws: draws.class_ratios(hits[rows], unions[rows])[1]


def average_precisions(rng, grouping, level):
    """At one IoU, with a common and a rare class."""
    groups, chances = population(rng, grouping, level, 0.3)
    true = rng.poisson([2, 0.3], (len(groups), 2))
    right, wrong = rng.binomial(true, chances[:, None]), rng.poisson(2 * (1 - chances[:, None]), true.shape)
    ranked = []
    for label in range(2):
        images = np.concatenate([np.arange(len(groups)).repeat(each[:, label]) for each in (right, wrong)])
        outcomes = (np.arange(len(images)) < right[:, label].sum()).astype(int)
        order = np.argsort(-rng.normal(1.5 * outcomes))
        ranked.append((outcomes[order], images[order]))

    def score(rows, draws):
        places, to_find = np.full(len(groups), -1), draws.totals(true[rows])
        places[rows], values = np.arange(len(rows)), np.full(to_find.shape, np.nan)
        for label in np.flatnonzero(to_find[0]):
            outcomes, images = ranked[label][0], places[ranked[label][1]]
            own = outcomes[images >= 0], images[images >= 0]
            values[:, label] = detection_intervals._average_precisions(*own, to_find[:, label], draws)
        return draws.of_classes(values, true[rows])[1]

    return groups, score(np.arange(len(groups)), intervals.Resamples(groups % 2)).values[0], score


@pytest.mark.parametrize("grouping", ["none", "equal", "unequal"])
@pytest.mark.parametrize("count", [6, 30, 300])
@pytest.mark.parametrize("scores", [accuracies, mean_ious, average_precisions])
def test_intervals_cover_the_truth_and_are_not_much_wider_than_need_be(scores, count, grouping):
    rng, found = np.random.default_rng(0), []
    for level in (0.1, 0.5, 0.8, 0.97):
        groups, truth, score = scores(rng, grouping, level)
        found.append(coverage(rng, groups, count, truth, score, 25 if scores is average_precisions else 60))
    covered, widths = np.array(found).T
    assert covered.mean() >= 0.93 and widths.mean() < 1.8


def test_pairing_shows_a_small_steady_gain_that_separate_intervals_hide():
    first = np.random.default_rng(0).random(400) < 0.7
    better, reshuffled = first | (np.arange(400) < 30), np.roll(first | (np.arange(400) < 30), 7)
    details = [of_answers(each) for each in (first, better, reshuffled)]
    gains = better.astype(int) - first
    reach = 1.96 * gains.std() / 20
    paired = intervals.difference(details[1], details[0], "accuracy", is_paired=True)
    assert paired == pytest.approx([gains.mean() - reach, gains.mean() + reach], abs=0.5 * reach) and paired[0] > 0
    assert intervals.difference(details[1], details[0], "accuracy", is_paired=False)[0] < 0
    assert intervals.difference(details[2], details[0], "accuracy", is_paired=True)[0] < 0
    assert intervals.difference(details[1], {}, "accuracy", is_paired=True) is None


def test_two_runs_on_a_few_examples_are_not_clearly_apart():
    def gain(wins, count):
        return intervals.difference(*(of_answers(np.arange(count) >= each) for each in (0, wins)), "accuracy", True)

    # As in the sign test, it takes six wins with no loss.
    assert gain(0, 6)[0] < -0.4 and gain(4, 4)[0] < 0 and gain(3, 300)[0] < 0 < gain(7, 300)[0]
    grouped = of_answers([True] * 6, origins=[Origin(index // 2) for index in range(6)])
    assert intervals.can_pair(grouped, grouped) and not intervals.can_pair(grouped, of_answers([True] * 6))
    assert not intervals.can_pair(grouped, {})


@pytest.mark.parametrize("classes", [2, 70, 300])
def test_resampled_pixel_scores_are_those_of_the_drawn_images(classes, whole_weights):
    rng, names = np.random.default_rng(classes), list(map(str, range(classes)))
    matrices = [confusion.count(*rng.integers(0, classes, (2, 500)), classes) for _ in range(6)]
    draws = intervals.Resamples(range(6), accumulated([{"confusion": each} for each in matrices], 2).group_sums)
    found = pixel_scores.resample(names, draws)
    slow = draws.summarized(lambda sums: {"mean_iou": confusion.mean_iou(sums["confusion"])})
    assert slow["mean_iou"].values == pytest.approx(found["mean_iou"].values)
    for row in range(3):
        matrix = sum(matrices[index] for index in whole_weights(6, row))
        expected = pixel_scores.class_scores(matrix, names) | (
            pixel_scores.binary_scores(matrix) if classes < 3 else {}
        )
        assert_same(found, row, expected)


def assert_same(found, row, expected, slack=1e-6):
    numbers = {name: value for name, value in expected.items() if isinstance(value, float) and "best_" not in name}
    assert {name: found[name].values[row] for name in numbers} == pytest.approx(numbers, abs=slack)


def test_a_score_that_cannot_be_resampled_has_no_interval():
    huge = [{"right": 1, "map": np.ones(1 << 15)}] * 2
    assert list(details_of(huge, accuracy)["intervals"]) == ["validation_loss"]
    draws = intervals.Resamples(range(3), scores={"accuracy": 0.3})
    assert intervals.as_details(draws, {"accuracy": intervals.Share(np.full(501, 0.6), 3)})["intervals"] == {}


@pytest.mark.parametrize("most_points", [2000, 30])
def test_resampled_coco_scores_are_those_of_the_drawn_images(most_points, monkeypatch, whole_weights):
    monkeypatch.setattr(detection_intervals, "_MOST_POINTS", most_points)
    rng = np.random.default_rng(1)
    images = [boxes.match(*make_image(rng, False, 40)) for _ in range(30)]
    draws = intervals.Resamples(range(30), scores=boxes.coco_scores(images, CLASSES))
    found = detection_intervals.coco_scores(images, CLASSES, draws)
    for row in (0, 1, 2, 500):
        expected = boxes.coco_scores([images[index] for index in whole_weights(30, row)], CLASSES)
        assert_same(found, row, expected, 0.03 if most_points < 100 else 2e-3 if row else 1e-6)


def test_resampled_multi_label_scores_are_those_of_the_drawn_images(whole_weights):
    rng = np.random.default_rng(2)
    truth = rng.random((25, 4)) < [0.5, 0.3, 0.05, 0]
    logits = rng.normal(truth, 1).round(1)  # With ties.
    pairs = zip(truth, logits, strict=True)
    measures = [multi_label.measure({"labels": has}, {"logits": own, "labels": own > 0}) for has, own in pairs]
    scores = multi_label.summarize(sums := accumulated(measures).measures(), "abcd")
    found = multi_label.resample(sums, "abcd", intervals.Resamples(range(25), scores=scores))
    assert [found[name].values[0] for name in ("best_f1", "best_f1/a")] == [scores["best_f1"], scores["best_f1/a"]]
    for row in range(6):
        drawn = accumulated([measures[index] for index in whole_weights(25, row)])
        assert_same(found, row, multi_label.summarize(drawn.measures(), "abcd"))
