"""The head with no anchors, and the registry of heads."""

import dataclasses

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import official_ext
from official_ext import UserError, decoders, losses
from official_ext.data.survey import Survey
from official_ext.kinds import box_geometry
from official_ext.tasks.base import auto_settings, init_checkpoint
from official_ext.tasks.detection import anchor_free_head, assigners, config, heads
from official_ext.tasks.detection.grid import PointGrid
from official_ext.tasks.detection.losses import task_aligned
from official_ext.training import models
from official_ext.training.auto_settings import settled
from tests import tiny

GRID = PointGrid.with_bins((128, 192), (8, 16, 32), 12)
LOSS = config.TaskAlignedLossConfig()


def make_task(experiment, **changes):
    settings = tiny.settings(experiment, **changes)
    return models.make_task(settled(official_ext.load_config(experiment, params_override=settings)))


def random_boxes(rng, count):
    """From under a pixel to most of the input."""
    sides = np.exp(rng.uniform(-1, np.log(GRID.size), (count, 2)))
    corners = rng.random((count, 2)) * (GRID.size - sides)
    return np.hstack([corners, corners + sides])


def labels_of(boxes, max_boxes=100, crowds=0):
    is_crowd = np.arange(len(boxes)) < crowds
    return assigners.anchor_free_targets(GRID, boxes, np.arange(len(boxes)) % 3, is_crowd, max_boxes)


def batched(*labels):
    return {name: tf.constant(np.stack([each[name] for each in labels])) for name in labels[0]}


@pytest.mark.parametrize("seed", range(10))
def test_any_box_has_candidates_that_can_express_it(seed):
    boxes = random_boxes(np.random.default_rng(seed), 6)
    labels = labels_of(boxes)
    assert labels["box_counts"].tolist() == [0, 6]
    places = GRID.encode(tf.unstack(labels["slot_boxes"][None], axis=1)).numpy()
    logits = np.log(np.maximum(1 - np.abs(places[..., None] - np.arange(12)), 1e-12)).reshape(1, -1, 48)
    decoded = GRID.corners(tf.constant(logits, tf.float32)).numpy()[0]
    for row, box in enumerate(boxes):
        slots = labels["box_slots"][row][labels["box_slots"][row] >= 0]
        assert len(slots) and (labels["slot_rows"][slots] == row).all()
        assert (labels["slot_classes"][slots] == row % 3).all()
        np.testing.assert_allclose(decoded[slots], np.tile(box, (len(slots), 1)), atol=0.01)
    assert (labels["slot_classes"] >= 0).sum() == (labels["box_slots"] >= 0).sum()


def test_crowds_and_boxes_past_the_limit_are_not_background():
    boxes = np.array([[0, 0, 32, 32], [64, 64, 96, 96], [0, 128, 32, 160]], float)
    labels = labels_of(boxes, max_boxes=1, crowds=1)
    assert labels["box_counts"].tolist() == [1, 2]
    for box, wanted in zip(boxes, [assigners.IGNORED, 1, assigners.IGNORED], strict=True):
        inside = ((GRID.slot_centres > box[:2]) & (GRID.slot_centres < box[2:])).all(axis=1)
        assert set(labels["slot_classes"][inside & (GRID.slot_levels == 0)]) == {wanted}


def test_the_loss_is_that_of_a_loop_over_the_boxes():
    rng = np.random.default_rng(0)
    boxes = np.array([[10, 10, 70, 90], [30, 40, 90, 100], [100, 150, 112, 165]], float)
    labels, logits = labels_of(boxes), rng.normal(0, 1, (2, GRID.starts[-1], 51)).astype(np.float32)
    inputs = losses.LossInputs(batched(labels, labels_of(np.zeros((0, 4)))), tf.constant(logits), "abc", GRID)
    terms = task_aligned(LOSS, inputs)
    predicted = GRID.corners(tf.constant(logits[..., :48])).numpy()[0]
    scores, wanted, picked, overlap = 1 / (1 + np.exp(-logits[..., 48:])), np.zeros((2, len(predicted), 3)), 0, 0
    for row, box in enumerate(boxes):
        slots = np.flatnonzero(labels["slot_classes"] == row)
        iou = box_geometry.iou(predicted[slots], box[None])[:, 0]
        alignment = scores[0, slots, row] ** 0.5 * iou**3
        best = np.argsort(-alignment)[:10]
        wanted[0, slots[best], row] = alignment[best] / alignment.max() * iou.max()
        picked, overlap = picked + len(best), overlap + (iou * alignment)[best].sum() / alignment.max()
    entropy = -wanted * np.log(scores) - (1 - wanted) * np.log(1 - scores)
    np.testing.assert_allclose(terms["loss/class"].total, (entropy * (scores - wanted) ** 2).sum((1, 2)), rtol=1e-4)
    assert sum(terms[f"level{level}/iou"].total.numpy()[0] for level in (3, 4, 5)) == pytest.approx(overlap, rel=1e-2)
    assert 20 < picked < 30 and terms["loss/box"].weight.numpy().tolist() == [picked, 1]
    assert terms["loss/box"].total[1] == terms["loss/distribution"].total[1] == 0


def test_one_override_gives_yolo_custom_the_head_and_its_loss(capsys):
    task = make_task("yolo_custom", task__model__head__type="anchor_free", task__model__anchors_per_level=2)
    assert "anchors_per_level has no effect with the head anchor_free" in capsys.readouterr().err
    logits = models.build_model(task)(tf.zeros([1, 64, 64, 3]))
    assert logits.shape == (1, 64 + 16 + 4, 48 + 3) and task.info.statistics == {}
    assert "loss/distribution" in task.compute_losses(batched(task.targets(task.dataset["train"][0])), logits)


@pytest.mark.parametrize("changes", [{"task__model__backbone__type": "resnet"}, {"task__model__backbone__stride": 14}])
def test_detect_takes_other_backbones_and_anchors(changes):
    overrides = {"task.model.head.type": "anchor", "task.feature_cache.views": 0}
    if "task__model__backbone__type" in changes:
        overrides["task.model.backbone.model_id"] = 10
    model = models.build_model(make_task("detect", **changes, **overrides))
    assert model(tf.zeros([1, 64, 64, 3])).shape == (1, 3 * 84, 5 + 3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"task.model.head.type": "anchorfree"}, "not a registered detection head.*anchor_free"),
        (
            {"task.model.head.type": "anchor_free", "task.losses.box_weight": 2},
            "cannot take the loss yolo.*task_aligned",
        ),
    ],
)
def test_a_head_that_does_not_fit_is_refused(changes, message):
    with pytest.raises(UserError, match=message):
        make_task("yolo_custom", **changes)


def test_a_head_of_ones_own_brings_its_keys():
    @dataclasses.dataclass
    class CappedConfig(config.AnchorFreeHeadConfig):
        most: float = 1.0

    @heads.register("capped", CappedConfig)
    class Capped(anchor_free_head.AnchorFreeHead):
        def decode(self, grid, logits):
            boxes, scores = super().decode(grid, logits)
            return boxes, tf.minimum(scores, self.settings.most)

    try:
        task = make_task("detect", task__model__head__type="capped", task__model__head__most=0.25)
        assert task.postprocess(tf.zeros([1, 84, 51]), tf.constant([64, 64]))["detection_scores"][0, 0] == 0.25
    finally:
        heads.HEADS.remove("capped")


def test_a_checkpoints_classes_are_matched_by_name(tiny_run):
    start = init_checkpoint.InitCheckpoint.find(str(tiny_run("detect")), "all")
    task, stored = make_task("detect"), start.info.classes
    classes = [stored[2], "new", "newer", stored[0]]
    before = models.build_model(task)
    after = models.build_model(task.with_info(dataclasses.replace(task.info, classes=classes)))
    init_checkpoint.load(before, start, stored)
    init_checkpoint.load(after, start, classes)
    images = tf.random.stateless_normal([1, 64, 64, 3], [0, 0])
    old, new = before(images).numpy(), after(images).numpy()
    np.testing.assert_allclose(new[..., [*range(48), 48, 51]], old[..., [*range(48), 50, 48]], atol=1e-5)


@pytest.mark.parametrize(
    ("upright", "box_side", "size"), [(7, 0.05, [640, 480]), (5, 0.05, [544, 544]), (0, 0.3, [384, 512])]
)
def test_the_letterbox_has_the_usual_shape_and_room_for_small_objects(upright, box_side, size):
    settings = official_ext.load_config("detect", params_override={"task.auto.keys": [auto_settings.auto.INPUT_SIZE]})
    sizes = [(640, 480)] * upright + [(480, 640)] * (10 - upright)
    labels = {"boxes": np.array([[0, 0, box_side, box_side], [0, 0, 1e-3, 1e-3]]), "is_crowd": np.array([False, True])}
    examples = [{"image": np.empty((*each, 3), np.uint8), **labels} for each in sizes]
    task = models.make_task(settings)
    vars(task)["survey"] = Survey(400, examples, sizes)
    assert task.choose_settings(settings)[auto_settings.auto.INPUT_SIZE].value == size


@pytest.mark.parametrize(
    ("views", "key", "value"), [(0, "cached_scale", [0.5, 1]), (1, "flip_vertical", True), (2, "flip_vertical", True)]
)
def test_augmentation_that_the_cache_leaves_idle_is_named(views, key, value, capsys):
    assert make_task("detect", task__feature_cache__views=views, **{f"task.augmentation.{key}": value}).info
    assert (f"task.augmentation.{key} has no effect" in capsys.readouterr().err) == (views < 2)


@pytest.mark.parametrize("head", ["anchor", "anchor_free"])
def test_a_class_of_weight_0_teaches_no_box(head):
    task = make_task("yolo_custom", task__model__head__type=head, task__losses__class_weights=[0, 2, 2])
    plain = task.with_info(dataclasses.replace(task.info, statistics={**task.info.statistics, "class_weights": None}))
    example = task.dataset["train"][0]
    logits = tf.zeros([2, task.grid.starts[-1], 8 if head == "anchor" else 51])
    labels = batched(*(task.targets({**example, "classes": example["classes"] * 0 + label}) for label in (0, 1)))
    weighted, usual = (each.compute_losses(labels, logits)["loss/box"].total.numpy() for each in (task, plain))
    assert usual.min() > 0
    np.testing.assert_allclose(weighted, usual * [0, 2], rtol=1e-5)


@pytest.mark.parametrize(("head", "slots_per_cell"), [("anchor", 3), ("anchor_free", 1)])
def test_a_head_predicts_at_the_strides_of_its_neck(head, slots_per_cell):
    @dataclasses.dataclass
    class FineConfig(decoders.DetectionDecoderConfig):
        strides = (4, 8)

    class Fine(tf_keras.layers.Layer):
        def call(self, features, training=None):
            return [features["2"], features["3"]]

    decoders.register("fine", FineConfig)(lambda settings, inputs: Fine())
    try:
        task = make_task("yolo_custom", task__model__head__type=head, task__model__decoder__type="fine")
        logits = models.build_model(task)(tf.zeros([1, 64, 64, 3]))
        assert logits.shape[1] == (256 + 64) * slots_per_cell
        terms = task.compute_losses(batched(task.targets(task.dataset["train"][0])), logits)
        assert {name for name in terms if name.endswith("/iou")} == {"level2/iou", "level3/iou"}
        assert task.postprocess(logits, tf.constant([64, 64]))["num_detections"][0] > 0
    finally:
        FineConfig.registry.remove("fine")
