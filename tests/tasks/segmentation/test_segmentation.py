import numpy as np
import pytest
import scipy.special
import tensorflow as tf
from sklearn import metrics as sklearn_metrics

import official_ext
from official_ext import UserError
from official_ext.config.schema import AugmentationConfig
from official_ext.data.augment.pipeline import PhotographPipeline
from official_ext.data.sampling import Draw
from official_ext.evaluation import confusion
from official_ext.evaluation.confusion import TrainingScores, binary_scores, class_scores
from official_ext.losses import LossInputs, PixelLossConfig, pixels
from official_ext.tasks.segmentation import pspnet
from official_ext.training import models
from tests import tiny
from tests.data.readers.writers import encode, flat, write

RNG = np.random.default_rng(0)
MASKS = RNG.integers(-1, 3, (2, 6, 5)).astype(np.int32)
LOGITS = RNG.normal(size=(2, 6, 5, 3)).astype(np.float32)


def task_of(experiment, **changes):
    return models.make_task(official_ext.load_config(experiment, params_override=tiny.settings(experiment, **changes)))


def test_scores_against_scikit_learn():
    truth, predicted = MASKS[MASKS >= 0], LOGITS.argmax(-1)[MASKS >= 0]
    scores = class_scores(confusion.count(MASKS, LOGITS.argmax(-1), 4), list("abcd"))
    assert scores["mean_iou"] == pytest.approx(sklearn_metrics.jaccard_score(truth, predicted, average="macro"))
    assert scores["accuracy"] == pytest.approx(np.mean(truth == predicted)) and scores["iou/d"] is None
    running = TrainingScores(4)
    running.update_state(MASKS, LOGITS.argmax(-1))
    assert float(running.result()["mean_iou"]) == pytest.approx(scores["mean_iou"])

    truth, predicted = truth.clip(0, 1), predicted.clip(0, 1)
    binary = binary_scores(confusion.count(truth, predicted, 2))
    expected = sklearn_metrics.precision_recall_fscore_support(truth, predicted, average="binary")[:3]
    assert list(binary.values()) == pytest.approx([expected[2], *expected[:2], np.mean(truth != predicted)])


def test_losses_leave_out_unlabelled_pixels():
    weights, labelled = np.array([1.0, 2.0, 5.0]), MASKS >= 0
    probabilities = scipy.special.softmax(LOGITS, axis=-1)
    picked = probabilities[labelled][np.arange(labelled.sum()), MASKS[labelled]]
    labels = pixels.labels_like(tf.constant(MASKS), tf.constant(LOGITS), list(weights))
    term = pixels.cross_entropy(PixelLossConfig(), LossInputs(labels, tf.constant(LOGITS), list("abc")))
    assert np.sum(term.total) / np.sum(term.weights) == pytest.approx(
        np.average(-np.log(picked), weights=weights[MASKS[labelled]])
    )
    truth, predicted = MASKS[0][labelled[0]] == 2, probabilities[0][labelled[0]][:, 2]
    expected = 1 - (2 * predicted[truth].sum() + 1) / (truth.sum() + predicted.sum() + 1)
    assert float(pixels.dice(tf.constant(MASKS), tf.constant(LOGITS), 2, 1.0).total[0]) == pytest.approx(expected)


def test_pooling_to_a_grid():
    pooled = pspnet.pool_to_grid(tf.constant(LOGITS), 3).numpy()
    np.testing.assert_allclose(pooled[:, 1, 1], LOGITS[:, 2:4, 1:4].mean(axis=(1, 2)), atol=1e-6)


@pytest.mark.parametrize("dilated", [True, False])
def test_icnet_has_heads_at_a_sixteenth_an_eighth_and_a_quarter(dilated):
    model = models.build_model(task_of("icnet_pets", task__model__dilated=dilated, task__model__input_size=[64, 96]))
    shapes = {name: tuple(logits.shape[1:]) for name, logits in model(tf.zeros([1, 64, 96, 3])).items()}
    assert shapes == {"aux_16": (4, 6, 3), "aux_8": (8, 12, 3), "logits": (16, 24, 3)}


def test_training_logs_each_head_and_the_iou(tiny_run):
    row = tiny.logged(tiny_run("icnet_binary"), "train")[0]
    parts = row["loss/main"] + row["loss/dice"] + 0.4 * (row["loss/aux_8"] + row["loss/aux_16"])
    assert row["training_loss"] == pytest.approx(parts) and 0 < row["mean_iou"] <= row["accuracy"] <= 1


def test_soft_edges_below_white_are_not_taken_for_classes(tmp_path):
    for level, split in enumerate(("train", "val")):
        write(tmp_path / "images" / split / "a.png", flat(level))
        write(tmp_path / "masks" / split / "a.png", encode(np.arange(0, 240, 5, np.uint8).reshape(6, 8)))
    with pytest.raises(UserError, match=r"soft edges.*icnet_binary"):
        task_of("icnet_custom", task__data__path=str(tmp_path)).info  # noqa: B018
    assert len(task_of("icnet_binary", task__data__path=str(tmp_path)).info.classes) == 2


def test_the_binary_threshold():
    logits = tf.math.log([[[[0.4, 0.6], [0.2, 0.8]]]])
    served = task_of("icnet_binary", task__threshold=0.7).postprocess({"logits": logits}, tf.constant([1, 2]))
    np.testing.assert_allclose(served["foreground_probability"], [[[0.6, 0.8]]], atol=1e-6)
    assert served["mask"].numpy().tolist() == [[[0, 1]]]


@pytest.mark.parametrize(("size", "turns"), [((6, 6), {1, 2, 3}), ((4, 6), {2})])
def test_later_views_are_turned_with_their_masks(size, turns):
    mask = np.arange(size[0] * size[1], dtype=np.int16).reshape(size)
    example = {"image": np.dstack([mask] * 3).astype(np.uint8), "mask": mask}
    pipeline = PhotographPipeline(size, AugmentationConfig(flip_horizontal=False), upright_views=2)
    seen = []
    for view in range(30):
        made = pipeline.augment(example, Draw.for_view(view, 0, None))
        np.testing.assert_array_equal(made["image"][..., 0], made["mask"])
        seen += [count for count in range(4) if np.array_equal(made["mask"], np.rot90(mask, count))]
    assert (len(seen), seen[:2], set(seen[2:])) == (30, [0, 0], turns)
