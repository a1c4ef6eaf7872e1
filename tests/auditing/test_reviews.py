"""Each kind finds label errors that were planted among a model's ordinary mistakes, and says what they are."""

import numpy as np
import pytest
from scipy import special
from sklearn import linear_model
from sklearn import metrics as sklearn_metrics

from official_ext import kinds
from official_ext.kinds.classes import linear_probe

CLASSES = ["a", "b", "c"]


def judged(kind, pairs, **split):
    found = list(kind.suspicions([kind.review(*pair) for pair in pairs], kinds.AuditedSplit(CLASSES, **split)))
    assert len(found) == len(pairs) and all(0 <= each.score <= 1 for each in found)
    return found, np.argsort([-each.score for each in found], kind="stable").tolist()


def test_leaving_one_out_equals_fitting_without_it(monkeypatch):
    monkeypatch.setattr(linear_probe, "_BLOCK", 7)
    rng = np.random.default_rng(0)
    embeddings, table, weights = rng.normal(size=(20, 5)), np.eye(3)[rng.integers(0, 3, 20)], rng.uniform(0.2, 1, 20)
    found = linear_probe._Ridge(embeddings, table.__getitem__, weights).left_out(np.arange(20), 0.3)
    features = (embeddings - np.average(embeddings, 0, weights)) / embeddings.std(axis=0)
    alpha = 0.3 * (weights @ features**2).mean()
    for row in range(20):
        rest = np.arange(20) != row
        head = linear_model.Ridge(alpha).fit(features[rest], table[rest], weights[rest])
        np.testing.assert_allclose(found[row], head.predict(features[[row]])[0], atol=1e-5)


def test_wrong_classes_are_found_although_the_model_has_learnt_them_and_a_rare_class_is_not_blamed():
    rng = np.random.default_rng(0)
    truth = np.repeat([0, 1, 2], [150, 100, 8])
    embeddings = rng.normal(size=(3, 40))[truth] + rng.normal(size=(len(truth), 40))
    labels, wrong = truth.copy(), [3, 70, 160, 200, 250]
    labels[wrong] = [1, 2, 0, 0, 1]
    pairs = [({"label": label}, {"probs": np.eye(3)[label]}) for label in labels]
    found, order = judged(kinds.Class(), pairs, is_training=True, embeddings=embeddings)
    assert sorted(order[:5]) == wrong and found[order[5]].score < 0.5
    assert "labelled b" in found[3].reason and "looks like a" in found[3].reason


def test_without_embeddings_or_images_enough_the_model_alone_judges():
    pairs = [({"label": label}, {"probs": np.array([0.7, 0.2, 0.1])}) for label in range(3)]
    for embeddings in (None, np.eye(3)):
        found, _ = judged(kinds.Class(), pairs, embeddings=embeddings)
        assert found[0].score < 0.5 < found[1].score < found[2].score


@pytest.mark.parametrize("boldness", [1, 0.1])
def test_a_plain_wrong_class_outranks_two_classes_that_are_often_confused(boldness):
    rng, truth = np.random.default_rng(0), np.arange(300) % 3
    logits = (
        np.array([[4, 2.5, -2], [2.5, 4, -2], [0, 0, 4]])[truth]
        + rng.normal(0, [1.5, 1.5, 0.3], (300, 3)) * (truth < 2)[:, None]
    )
    labels, wrong = truth.copy(), [2, 5, 8, 11, 14]
    labels[wrong] = 0
    pairs = [
        ({"label": label}, {"probs": own})
        for label, own in zip(labels, special.softmax(boldness * logits, 1), strict=True)
    ]
    found, order = judged(kinds.Class(), pairs)
    assert sorted(order[:5]) == wrong and found[order[4]].score > 0.5


def test_a_wrong_label_outranks_one_that_is_often_left_out():
    rng = np.random.default_rng(0)
    truth = rng.random((200, 3)) < 0.4
    labels = truth & ((rng.random((200, 3)) < 0.7) | [False, True, True])
    labels[wrong := np.flatnonzero(~truth[:, 2])[:3], 2] = True
    probs = np.where(truth, [0.99, 0.9, 0.9], 0.1)
    _, order = judged(
        kinds.MultiLabel(),
        [({"labels": has}, {"probs": own, "labels": own > 0.5}) for has, own in zip(labels, probs, strict=True)],
    )
    assert sorted(order[:3]) == wrong.tolist()


def test_a_missing_and_a_wrong_label_among_several():
    rng = np.random.default_rng(1)
    truth = rng.random((150, 3)) < 0.4
    truth[:2] = [True, False, False]
    embeddings, labels = truth @ rng.normal(size=(3, 20)) + 0.3 * rng.normal(size=(150, 20)), truth.copy()
    labels[0, 0], labels[1, 2] = False, True
    pairs = [({"labels": each}, {"probs": each * 1.0, "labels": each * 1}) for each in labels]
    found, order = judged(kinds.MultiLabel(), pairs, is_training=True, embeddings=embeddings)
    assert sorted(order[:2]) == [0, 1]
    assert found[0].reason.startswith("missing class: a") and found[1].reason.startswith("wrong class: labelled c")


def test_a_wrong_region_outranks_ragged_edges_and_unlabelled_pixels():
    rng, pairs = np.random.default_rng(0), []
    for _ in range(12):
        mask = np.zeros((300, 400), np.int16)
        mask[50:200, 40:160] = 1
        predicted = np.roll(mask, rng.integers(-4, 5, 2), (0, 1))
        pairs.append(({"mask": mask}, {"mask": predicted, "logits": 5 * np.eye(3)[predicted]}))
    pairs[4][0]["mask"][210:270, 240:360] = 2
    pairs[5][0]["mask"][:] = kinds.UNLABELLED
    pairs[6][0]["mask"][50:200, 100:160] = kinds.UNLABELLED
    found, order = judged(kinds.Mask(), pairs)
    assert order[0] == 4 and found[4].score > 0.5 > 0.1 > found[order[1]].score
    assert found[4].reason == "wrong region: 6% of the image is labelled c, but looks like a"
    assert found[4].region == pytest.approx([0.7, 0.6, 0.9, 0.9], abs=0.01)
    truth, guess = (each["mask"][pairs[6][0]["mask"] >= 0] for each in pairs[6])
    expected = {
        "mean_iou": sklearn_metrics.jaccard_score(truth, guess, average="macro"),
        "accuracy": np.mean(truth == guess),
    }
    assert kinds.Mask().review(*pairs[6]).cells(CLASSES, None) == pytest.approx(expected)


@pytest.mark.parametrize("boldness", [5, 0.3])
def test_one_object_of_the_wrong_class_outranks_objects_that_are_often_left_unpainted(boldness):
    rng, pairs, wrong = np.random.default_rng(0), [], [1, 2, 3, 4]
    for image in range(40):
        predicted = np.zeros((120, 160), np.int16)
        for place in range(12):
            top, left = 40 * (place // 4), 40 * (place % 4)
            predicted[top + 5 : top + 25, left + 5 : left + 25] = 1 + place % 2
        mask = np.roll(predicted, rng.integers(-2, 3, 2), (0, 1))
        if image in wrong:
            mask[:40, :40] *= 2
        elif rng.random() < 0.3:
            mask[40:] *= mask[40:] != 1
        pairs.append(({"mask": mask}, {"mask": predicted, "logits": boldness * np.eye(3)[predicted]}))
    found, order = judged(kinds.Mask(), pairs)
    assert sorted(order[:4]) == wrong and found[order[3]].score > 0.5
    assert found[1].reason == "wrong region: 2% of the image is labelled c, but looks like b"


def test_a_speck_that_the_model_merges_into_its_surroundings_is_no_wrong_class():
    predicted = np.zeros((120, 160), np.int16)
    predicted[20:100, 20:100] = 1
    pairs = [({"mask": predicted.copy()}, {"mask": predicted}) for _ in range(20)]
    pairs[0][0]["mask"][50:58, 50:58] = 2
    for example, outputs in pairs:
        example["mask"][30:90, 110:150] = outputs["mask"][30:90, 110:150] = 2
    assert judged(kinds.Mask(), pairs)[0][0].score < 0.3


def box_image(rng):
    corners = np.array([[0.1, 0.1], [0.1, 0.6], [0.6, 0.1]]) + rng.uniform(0, 0.05, (3, 2))
    boxes = np.hstack([corners, corners + 0.2])
    example = {"image": np.zeros((9, 9, 3)), "boxes": boxes, "classes": np.arange(3), "is_crowd": np.zeros(3, bool)}
    return example, {
        "detection_boxes": np.vstack([boxes + rng.normal(0, 0.005, (3, 4)), [0.7, 0.7, 0.9, 0.9]]),
        "detection_classes": np.array([0, 1, 2, 0]),
        # The model often misses a `c`, and now and then sees a faint `a` where there is none.
        "detection_scores": np.append(rng.uniform(0.6, 0.9, 2), [rng.choice([0.7, 0]), rng.uniform(0, 0.2)]),
    }


def test_each_sort_of_box_error_outranks_the_models_usual_mistakes():
    rng = np.random.default_rng(0)
    pairs = [box_image(rng) for _ in range(60)]
    examples = [example for example, _ in pairs]
    examples[0]["classes"][0] = 1
    examples[1].update({name: examples[1][name][1:] for name in ("boxes", "classes", "is_crowd")})
    examples[2]["boxes"][1] += [0.1, 0, 0.1, 0]
    examples[3].update(boxes=np.vstack([examples[3]["boxes"], [0.4, 0.4, 0.5, 0.5]]), classes=np.array([0, 1, 2, 1]))
    examples[3]["is_crowd"] = np.zeros(4, bool)
    examples[4]["boxes"][0], examples[4]["is_crowd"][0] = [0, 0, 0.5, 0.5], True
    found, order = judged(kinds.Boxes(), pairs)
    assert sorted(order[:4]) == [0, 1, 2, 3] and found[order[4]].score < 0.3
    starts = [
        "wrong class: a box is labelled b, but looks like a",
        "missing box: a",
        "misplaced box: b",
        "spurious box",
    ]
    assert [each.reason[: len(start)] for each, start in zip(found, starts, strict=False)] == starts
    assert found[3].region == [0.4, 0.4, 0.5, 0.5]


@pytest.mark.parametrize(("boldness", "learnt"), [(1, 0), (0.15, 0), (1, 0.45)])
def test_like_wrong_classes_do_not_hide_each_other_among_loose_and_unlabelled_boxes(boldness, learnt):
    """`learnt` is the score that training on a wrong label has given it."""
    rng, pairs, wrong = np.random.default_rng(0), [], list(range(8))
    corners = np.mgrid[:4, :4].reshape(2, -1).T / 4
    boxes, classes = np.hstack([corners + 0.03, corners + 0.2]), np.array([1, 2] + [0] * 14)
    for image in range(100):
        kept, labels = (rng.random(16) < 0.75) | (classes > 0), np.where(classes == 1, 1 + (image in wrong), classes)
        drawn = boxes + rng.normal(0, 0.02, (16, 4)) * (classes != 1)[:, None]
        example = {"image": np.zeros((9, 9, 3)), "boxes": drawn[kept], "classes": labels[kept]}
        scores = np.append(rng.uniform(0.6, 0.95, 16) * (rng.random(16) > 0.03 * (classes != 1)), 0)
        if image in wrong:
            scores[[0, -1]] = 0.7 - learnt / 3, learnt
        outputs = np.vstack([boxes, boxes[0]]), np.append(classes, 2), boldness * scores
        pairs.append(
            (example, dict(zip(("detection_boxes", "detection_classes", "detection_scores"), outputs, strict=True)))
        )
    found, order = judged(kinds.Boxes(), pairs, is_training=learnt > 0)
    assert sorted(order[:8]) == wrong and found[order[7]].score > 0.5
    assert all(found[each].reason.startswith("wrong class: a box is labelled c, but looks like b") for each in wrong)


def test_a_class_that_the_model_never_learnt_is_not_called_wrong_throughout():
    rng = np.random.default_rng(0)
    pairs = [box_image(rng) for _ in range(60)]
    for image, (example, outputs) in enumerate(pairs):
        example["classes"][2] = 2 * (image < 12)
        outputs["detection_classes"][2], outputs["detection_scores"][2] = 0, 0.8
    assert max(each.score for each in judged(kinds.Boxes(), pairs)[0]) < 0.5


def test_a_split_with_no_box_and_no_detection():
    example = {"image": np.zeros((9, 9, 3)), "boxes": np.zeros((0, 4)), "classes": np.zeros(0, int)}
    outputs = {**box_image(np.random.default_rng(0))[1], "num_detections": 0}
    assert judged(kinds.Boxes(), [(example, outputs)])[0][0].score == 0
