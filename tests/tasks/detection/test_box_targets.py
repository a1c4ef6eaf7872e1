"""Anchors, the assignment of boxes to slots, and the loss."""

import math

import numpy as np
import pytest
import tensorflow as tf

from official_ext.losses import LossInputs, iou_and_ciou
from official_ext.tasks.base import steps
from official_ext.tasks.detection import assigners, losses
from official_ext.tasks.detection.anchor_head import fit_anchors
from official_ext.tasks.detection.config import YoloLossConfig
from official_ext.tasks.detection.grid import Grid

GRID = Grid.of((96, 128), (8, 16, 32), [[6, 8], [12, 10], [20, 30], [36, 24], [60, 70], [100, 80]])


def labels_of(boxes, crowds=()):
    boxes = np.array(boxes, np.float64).reshape(-1, 4)
    indices = np.arange(len(boxes))
    return assigners.anchor_targets(GRID, boxes, indices, np.isin(indices, crowds), 2.5)


def terms_of(examples, logits):
    labels = {name: tf.stack([each[name] for each in examples]) for name in examples[0]}
    return losses.yolo(YoloLossConfig(), LossInputs(labels, logits, [], GRID))


def test_anchors_find_the_sizes_of_the_boxes():
    sizes = np.array([[10, 20], [60, 30], [100, 150]])
    np.testing.assert_allclose(fit_anchors(sizes.repeat(7, axis=0), 3, [1, 1], (256, 256)), sizes, rtol=0.03)


@pytest.mark.parametrize("sizes", [[], [[40, 30]], [[0.01, 0.01]]])
def test_anchors_are_usable_however_few_the_boxes(sizes):
    fitted = np.array(fit_anchors(np.array(sizes), 9, [1, 1], (64, 64)))
    assert fitted.shape == (9, 2)
    assert 0 < fitted.min() < fitted.max() <= 64


def test_every_box_has_a_slot_that_can_reach_it_or_is_counted():
    unassigned = 0
    for seed, count in enumerate([1, 2, 5, 10, 30, 100, 1000]):
        rng = np.random.default_rng(seed)
        sides = np.exp(rng.uniform(0, math.log(90), (count, 2)))
        starts = rng.random((count, 2)) * (GRID.size - sides)
        labels = labels_of(np.hstack([starts, starts + sides]))
        slots = np.flatnonzero(labels["slot_classes"] >= 0)
        owners, boxes = labels["slot_classes"][slots], labels["slot_boxes"][:, slots].T
        np.testing.assert_allclose(boxes, np.hstack([starts + sides / 2, sides])[owners], rtol=1e-5)
        assert (np.abs(boxes[:, :2] - GRID.slot_centres[slots]) <= GRID.strides[GRID.slot_levels[slots], None]).all()
        assert (boxes[:, 2:] < 4 * GRID.slot_anchors[slots]).all()
        assert labels["box_counts"].tolist() == [count - len(set(owners)), count]
        assert count > 30 or labels["box_counts"][0] == 0
        unassigned += labels["box_counts"][0]
    assert unassigned > 0


def test_two_boxes_in_one_place_are_both_learned():
    assert {0, 1} <= set(labels_of([[10, 10, 40, 30]] * 2)["slot_classes"])


def test_a_crowd_is_neither_object_nor_background():
    logits = tf.Variable(tf.zeros([1, GRID.starts[-1], 6]))
    with tf.GradientTape() as tape:
        terms = terms_of([labels_of([[0, 0, 96, 64]], crowds=[0])], logits)
        total = steps.combined(terms, steps.means(terms, steps.summed_weights(terms)))
    gradient, inside = tape.gradient(total, logits).numpy()[0], GRID.slot_centres[:, 1] < 64
    assert not gradient[inside].any()
    # No object is left, and yet the rest is learned as background.
    np.testing.assert_allclose(gradient[~inside], [[0, 0, 0, 0, 0.5, 0]] * (~inside).sum())


def test_ciou_follows_its_definition():
    rng = np.random.default_rng(0)
    one, other = rng.uniform(5, 40, (2, 4, 200))
    low, high = (np.stack([box[:2] + sign * box[2:] / 2 for box in (one, other)]) for sign in (-1, 1))
    shared = (high.min(axis=0) - low.max(axis=0)).clip(0).prod(axis=0)
    iou = shared / (one[2] * one[3] + other[2] * other[3] - shared)
    distance = ((one[:2] - other[:2]) ** 2).sum(axis=0) / ((high.max(axis=0) - low.min(axis=0)) ** 2).sum(axis=0)
    shape = 4 / np.pi**2 * (np.arctan(one[3] / one[2]) - np.arctan(other[3] / other[2])) ** 2
    found = iou_and_ciou(tf.unstack(one), tf.unstack(other))
    np.testing.assert_allclose(found, [iou, iou - distance - shape**2 / (1 - iou + shape)], atol=1e-5)


def test_the_levels_add_up_to_the_loss_and_no_example_depends_on_another():
    examples = [labels_of([[5, 5, 15, 15], [10, 20, 80, 90]]), labels_of([])]
    logits = tf.random.stateless_normal([2, GRID.starts[-1], 7], [0, 0])
    terms = terms_of(examples, logits)
    means = steps.means(terms, steps.summed_weights(terms))
    by_level = sum(float(means[f"level{level}/loss"]) for level in (3, 4, 5))
    assert by_level == pytest.approx(float(steps.combined(terms, means)), rel=1e-5)
    for name, alone in terms_of(examples[:1], logits[:1]).items():
        np.testing.assert_allclose(
            [alone.total[0], alone.weight[0]], [terms[name].total[0], terms[name].weight[0]], 1e-5
        )


@pytest.mark.parametrize("value", [-200.0, 200.0])
def test_extreme_logits_give_finite_gradients(value):
    logits = tf.Variable(tf.fill([1, GRID.starts[-1], 6], value))
    with tf.GradientTape() as tape:
        total = sum(term.total for term in terms_of([labels_of([[5, 5, 5, 15]])], logits).values())
    assert np.isfinite(total).all() and np.isfinite(tape.gradient(total, logits)).all()
