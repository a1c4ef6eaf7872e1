"""Losses by name, and the example in experiments/own_loss."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
import scipy.special
import tensorflow as tf

import official_ext
from official_ext import UserError, losses
from official_ext.data.dataset import DataInfo
from official_ext.training import models
from tests import tiny

EXAMPLE = Path(__file__).parents[2] / "experiments/own_loss/loss.py"
RNG = np.random.default_rng(0)


def config_of(experiment, config_file=(), **changes):
    overrides = tiny.settings(experiment, **changes)
    return official_ext.load_config(experiment, config_file=config_file, params_override=overrides, imports=EXAMPLE)


def task_of(experiment, statistics=None, **changes):
    info = DataInfo(list("abc"), None, 3, "uint8", statistics or {})
    return models.make_task(config_of(experiment, **changes)).with_info(info)


def focal(logits, gamma):
    probs = scipy.special.softmax(logits, axis=-1)
    return -((1 - probs) ** gamma) * np.log(probs)


@pytest.fixture
def register(monkeypatch):
    def add(block, function):
        monkeypatch.setattr(block.registry, "_entries", dict(block.registry))
        losses.register("mine", block)(function)

    return add


@pytest.mark.slow
def test_the_example_trains_resumes_and_exports(tmp_path):
    options = {"imports": EXAMPLE, "mode": "train"}
    tiny.train("fcn_land_cover", tmp_path, options, task__losses__type="focal", trainer__train_steps=2)
    official_ext.train(model_dir=tmp_path, params_override="trainer.train_steps=3", **options)
    assert tiny.logged(tmp_path)[-1]["step"] == 3
    with pytest.raises(UserError, match=r"task\.losses\.gamma: was 2\.0, now 1\.0"):
        official_ext.train(model_dir=tmp_path, params_override="task.losses.gamma=1", **options)
    assert official_ext.export(tmp_path, imports=EXAMPLE).check.num_examples


def test_a_classifiers_loss_gets_smoothed_targets():
    task = task_of("vgg16_custom", task__losses__type="focal", task__losses__label_smoothing=0.3)
    logits, shares = RNG.normal(size=(4, 3)).astype(np.float32), np.eye(3, dtype=np.float32)[[0, 2, 1, 1]]
    terms = task.compute_losses({"shares": tf.constant(shares)}, tf.constant(logits))
    np.testing.assert_allclose(terms["loss"].total, ((0.7 * shares + 0.1) * focal(logits, 2)).sum(axis=1), rtol=1e-5)


def test_a_per_pixel_loss_is_taken_at_each_head_with_the_class_weights():
    weights = [1.0, 2.0, 5.0]
    task = task_of("icnet_custom", {"class_weights": weights}, task__losses__type="focal", task__losses__gamma=1.5)
    coarse = RNG.integers(-1, 3, (2, 4, 4)).astype(np.int32)
    masks = {"main": coarse.repeat(2, 1).repeat(2, 2), "side": coarse}
    logits = {name: RNG.normal(size=(*mask.shape, 3)).astype(np.float32) for name, mask in masks.items()}
    outputs = {"logits": tf.constant(logits["main"]), "side": tf.constant(logits["side"])}
    terms = task.compute_losses({"mask": tf.constant(masks["main"])}, outputs)
    assert {name: term.scale for name, term in terms.items()} == {"loss/main": 1, "loss/dice": 1, "loss/side": 0.4}
    for name, mask in masks.items():
        term, labels = terms[f"loss/{name}"], mask[mask >= 0]
        picked = focal(logits[name], 1.5)[mask >= 0][np.arange(len(labels)), labels]
        expected = np.average(picked, weights=np.take(weights, labels))
        assert np.sum(term.total) / np.sum(term.weights) == pytest.approx(expected, rel=1e-5)


def test_shared_keys_keep_their_values_when_the_type_changes(tmp_path):
    (tmp_path / "printed.yaml").write_text("task: {losses: {type: cross_entropy, dice_weight: 3}}")
    block = config_of("fcn_land_cover", tmp_path / "printed.yaml", task__losses__type="focal").task.losses
    assert (block.class_weights, block.dice_weight, block.gamma) == ("balanced", 3, 2)
    with pytest.raises(UserError, match="'focal' is not a registered detection loss"):
        config_of("yolo_custom", task__losses__type="focal")


def test_a_detectors_loss_gets_its_slots_and_grid(register):
    def overlap(settings, inputs):
        truth, has_box = tf.unstack(inputs.labels["slot_boxes"], 4, axis=1), inputs.labels["slot_classes"] >= 0
        iou, _ = losses.iou_and_ciou(inputs.grid.decode(inputs.logits[..., :4]), truth)
        return losses.Loss(tf.reduce_sum(tf.where(has_box, iou, 0), axis=1))

    register(losses.AnchorLossConfig, overlap)
    anchors = {"anchors": [[8, 8]] + [[100, 100]] * 8}
    task = task_of("yolo_custom", anchors, task__losses__type="mine", task__losses__anchor_threshold=1.5)
    example = {"image": np.zeros((64, 64, 3)), "boxes": np.array([[8, 8, 16, 16]]) / 64, "classes": np.array([1])}
    targets = task.targets({**example, "is_crowd": np.array([False])})
    labels = {name: tf.constant(value[None]) for name, value in targets.items()}
    # With logits of zero a slot's box is its anchor, on its cell. Of the four cells, one is the true box.
    assert task.compute_losses(labels, tf.zeros([1, 252, 8]))["loss"].total.numpy() == pytest.approx([1])


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda logits: tf.reduce_mean(logits), "must return a losses.Loss"),
        (lambda logits: losses.Loss(tf.reduce_mean(logits)), r"Each must be \[batch\]"),
        (lambda logits: losses.Loss(logits[:, 0], logits), r"Each must be \[batch\]"),
        (lambda logits: {"loss/a": losses.Loss(logits[:, 0], scale=0)}, "nothing would be learned"),
    ],
)
def test_a_wrong_result_is_named(result, message, register):
    register(losses.ClassificationLossConfig, lambda settings, inputs: result(inputs.logits))
    with pytest.raises(UserError, match=f"task.losses.type: 'mine' .*{message}"):
        task_of("vgg16_custom", task__losses__type="mine").compute_losses({"shares": tf.eye(3)}, tf.eye(3))


def test_a_config_must_have_one_of_the_bases():
    with pytest.raises(UserError, match="must be ClassificationLossConfig"):
        losses.register("mine", dataclasses.make_dataclass("Plain", []))
