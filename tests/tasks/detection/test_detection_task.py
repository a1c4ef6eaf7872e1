import contextlib
import io
import json

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import official_ext
from official_ext.backbones import ConvNorm
from official_ext.common.errors import UserError
from official_ext.config import length
from official_ext.tasks.boxes import SCORE_NAMES
from official_ext.training import models
from tests import tiny

CATEGORIES = {7: "red", 90: "green", 200: "absent"}


def make_task(**changes):
    config = official_ext.load_config("yolo_custom", params_override=tiny.settings("yolo_custom", **changes))
    config = length.with_settings(config, length.derived_settings(config))
    return models.make_task(config), config


@pytest.fixture(scope="module")
def coco_folder(tmp_path_factory):
    """Eight images of several shapes, as both splits: two rectangles each, and one crowd."""
    root, rng = tmp_path_factory.mktemp("coco"), np.random.default_rng(0)
    images, annotations = [], []
    for index, (height, width) in enumerate([(90, 200), (210, 130), (50, 61), (150, 260)] * 2):
        pixels = rng.integers(0, 60, (height, width, 3), np.uint8)
        for half, category in enumerate(rng.permutation([7, 90]).tolist()):
            x, y, w, h = (
                rng.uniform([0, 0, 0.25, 0.4], [0.1, 0.3, 0.35, 0.6]) * [width, height, width, height]
            ).astype(int)
            x += half * width // 2
            pixels[y : y + h, x : x + w, int(category == 90)] = 255
            box = {"bbox": [int(x), int(y), int(w), int(h)], "area": int(w * h * 0.8), "category_id": category}
            annotations.append(
                {**box, "id": len(annotations) + 1, "image_id": index, "iscrowd": int(index == half == 0)}
            )
        images.append({"id": index, "file_name": f"{index}.png", "height": height, "width": width})
        for split in ("train", "val"):
            (root / split).mkdir(exist_ok=True)
            Image.fromarray(pixels).save(root / split / f"{index}.png")
    categories = [{"id": number, "name": name} for number, name in CATEGORIES.items()]
    (root / "annotations").mkdir()
    for split in ("train", "val"):
        text = json.dumps({"info": {}, "images": images, "annotations": annotations, "categories": categories})
        (root / "annotations" / f"instances_{split}.json").write_text(text)
    return root


def logits_for(task, labels):
    """What a perfect model would output."""
    grid, classes = task.grid, labels["slot_classes"]
    offsets = (labels["slot_boxes"][:2].T - grid.slot_centres) / grid.strides[grid.slot_levels, None]
    shares = np.hstack([(offsets + 1) / 2, np.sqrt(labels["slot_boxes"][2:].T / grid.slot_anchors) / 2])
    shares = np.hstack([shares, classes[:, None] >= 0, classes[:, None] == np.arange(3)]).clip(1e-6, 1 - 1e-6)
    return tf.constant(np.log(shares / (1 - shares))[None], tf.float32)


def test_the_truth_through_preprocessing_and_back_scores_1(coco_folder, capsys):
    task, _ = make_task(task__data__path=str(coco_folder), task__model__input_size=[96, 128])
    sums = {}
    postprocess = tf.function(task.postprocess)
    for example in task.dataset["validation"].sample(8):
        labels, pixels = task.targets(example), task.preprocess(example["image"][None]).numpy()[0]
        for label in example["classes"][~example["is_crowd"]]:
            y, x, height, width = labels["slot_boxes"][:, np.argmax(labels["slot_classes"] == label)]
            rows, columns = np.nonzero(pixels[..., label] > 0.5)
            extent = [rows.min(), columns.min(), rows.max() + 1, columns.max() + 1]
            np.testing.assert_allclose(extent, [y - height / 2, x - width / 2, y + height / 2, x + width / 2], atol=1)
        served = postprocess(logits_for(task, labels), tf.constant(example["image"].shape[:2]))
        prediction = {name: value.numpy()[0] for name, value in served.items()}
        assert prediction["num_detections"] == (~example["is_crowd"]).sum()
        assert not prediction["detection_boxes"][prediction["num_detections"] :].any()
        for name, rows in task.measure(example, prediction).items():
            sums.setdefault(name, []).extend(rows)
    scores = task.summarize(sums)
    assert [scores[name] for name in ("AP", "AP/red", "AP/green")] == pytest.approx([1, 1, 1])
    assert scores["AP/absent"] is None
    assert scores["precision_recall"] == {name: pytest.approx([1] * 101) for name in ("red", "green")}
    assert task.summarize(task.measure(example, {**prediction, "num_detections": 0}))["AP"] == 0
    assert capsys.readouterr().out == ""


def test_suppression_is_within_classes_and_within_images():
    task, _ = make_task()
    boxes, crowds = np.array([[0.2, 0.2, 0.7, 0.7], [0.2, 0.22, 0.7, 0.72]]), np.zeros(2, bool)
    examples = [
        {"image": np.zeros((64, 64, 3)), "boxes": boxes, "is_crowd": crowds, "classes": np.array(pair)}
        for pair in ([1, 1], [1, 2])
    ]
    logits = tf.concat([logits_for(task, task.targets(each)) for each in examples], axis=0)
    served = task.postprocess(logits, tf.constant([64, 64]))
    assert served["num_detections"].numpy().tolist() == [1, 2]
    assert 0.2 < served["detection_boxes"][0, 0, 1] < 0.22  # Both boxes had a vote.


@pytest.mark.slow
def test_a_model_learns_and_its_export_scores_the_same_under_pycocotools(coco_folder, tmp_path):
    tiny.train(
        "yolo_custom",
        tmp_path,
        task__data__path=str(coco_folder),
        task__model__backbone__type="darknet_tiny",
        task__model__backbone__width=16,
        task__model__neck_filters=[16, 16, 16],
        task__augmentation__mosaic_until=0.0,
        trainer__optimizer_config__learning_rate__cosine__initial_learning_rate=0.02,
        trainer__train_steps=350,  # Enough to clear the bar whatever the seed, or the processor's rounding.
        trainer__validation_interval=0,
        trainer__checkpoint_interval=0,
    )
    scores = official_ext.evaluate(tmp_path).metrics
    assert scores["AP50"] >= 0.9
    model = tf.saved_model.load(f"{official_ext.export(tmp_path).export_dir}/saved_model")
    with contextlib.redirect_stdout(io.StringIO()):
        truth, found = COCO(coco_folder / "annotations" / "instances_val.json"), []
        for image in truth.dataset["images"]:
            pixels = np.asarray(Image.open(coco_folder / "val" / image["file_name"]))
            served = model.signatures["serving_default"](inputs=tf.constant(pixels[None]))
            columns = (served[f"detection_{name}"].numpy()[0].tolist() for name in ("boxes", "scores", "classes"))
            for box, score, label in list(zip(*columns, strict=True))[: int(served["num_detections"][0])]:
                top, left, bottom, right = np.multiply(box, pixels.shape[:2] * 2)
                place = {"image_id": image["id"], "bbox": [left, top, right - left, bottom - top]}
                found.append({**place, "score": score, "category_id": list(CATEGORIES)[label]})
        apart = COCOeval(truth, truth.loadRes(found), "bbox")
        apart.evaluate()
        apart.accumulate()
        apart.summarize()
    ours = [-1 if scores[name] is None else scores[name] for name in SCORE_NAMES]
    np.testing.assert_allclose(ours, apart.stats, atol=0.005)


@pytest.mark.parametrize("backbone", ["darknet53", "resnet"])
def test_every_backbone_fills_the_grid_of_the_given_anchors(backbone):
    given = [[10, 12], [20, 30], [50, 40]]
    task, _ = make_task(
        task__model__backbone__type=backbone,
        task__model__input_size=[64, 96],
        task__model__anchors=given,
        task__model__anchors_per_level=1,
    )
    assert task.info.statistics["anchors"] == given
    assert models.build_model(task)(tf.zeros([2, 64, 96, 3])).shape == (2, 8 * 12 + 4 * 6 + 2 * 3, 5 + 3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"task__model__input_size": [100, 64]}, r"input_size.*\[96, 64\]"),
        ({"task__model__anchors": [[1, 2]]}, "anchors: give 9 pairs"),
        ({"task__model__anchors": [[1, 0]] * 9}, "anchors: give 9 pairs"),
        (
            {"task__model__backbone__type": "darknet53", "task__model__backbone__pretrained": "my.safetensors"},
            "pretrained",
        ),
    ],
)
def test_settings_that_do_not_fit_are_refused(changes, message):
    with pytest.raises(UserError, match=message):
        make_task(**changes)


@pytest.mark.parametrize("activation", ["swish", "mish"])
def test_smooth_activations_run_in_a_compiled_graph(activation):
    layer = ConvNorm(4, activation=activation)
    images = tf.random.stateless_normal([2, 8, 8, 3], [0, 0]) * 3
    found = tf.function(layer)(images)
    np.testing.assert_allclose(found, tf_keras.activations.get(activation)(layer.norm(layer.conv(images))), atol=1e-5)
