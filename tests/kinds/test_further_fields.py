"""What every detector with a further field shares: `check`'s advice, the choice of a writer, `--init` and `audit`."""

import json
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from PIL import Image

import official_ext
from official_ext import kinds
from official_ext.common.registry import Registry
from official_ext.data.readers import writers, yolo
from official_ext.inference import prelabels
from official_ext.tasks.base import init_checkpoint
from tests import tiny

OWN_FIELD = Path(__file__).parents[2] / "experiments" / "own_field" / "field.py"
TIP = kinds.Points("tip")


def check(experiment, folder, **further):
    official_ext.list_experiments(OWN_FIELD)
    document = {
        "images": [{"id": 1, "file_name": "a.png", "width": 60, "height": 40}],
        "annotations": [{"id": 1, "image_id": 1, "category_id": 1, "bbox": [10, 5, 20, 10], **further}],
        "categories": [{"id": 1, "name": "dart"}],
    }
    for seed, split in enumerate(("train", "valid")):
        (folder / split).mkdir()
        Image.fromarray(np.random.default_rng(seed).integers(0, 255, (40, 60, 3), np.uint8)).save(
            folder / split / "a.png"
        )
        (folder / split / "_annotations.coco.json").write_text(json.dumps(document))
    return official_ext.check(experiment, params_override=tiny.settings(experiment, task__data__path=str(folder)))


@pytest.mark.parametrize(
    ("further", "fitting"),
    [
        ({"segmentation": []}, []),
        ({"segmentation": [[10, 5, 30, 5, 30, 15, 10, 15]]}, []),
        ({"segmentation": [[10, 5, 30, 5, 20, 15]]}, ["segment_instances"]),
        ({"attributes": {"rotation": 30}}, ["detect_oriented"]),
        ({"keypoints": [12, 8, 2]}, ["detect_keypoints"]),
    ],
)
def test_check_names_the_experiment_that_uses_what_the_labels_hold(tmp_path, further, fitting):
    findings = check("detect", tmp_path, **further)
    assert [each.rpartition("=")[2][:-1] for each in findings.warnings if "labels hold" in each] == fitting
    assert not findings.problems


def test_labels_without_the_needed_field_are_a_problem(tmp_path):
    (problem,) = check("own_field", tmp_path, attributes={"rotation": 30}).problems
    assert "no keypoints" in problem.message and "=detect or --experiment=detect_oriented" in problem.message


def test_labels_with_the_needed_field_get_no_advice(tmp_path):
    findings = check("own_field", tmp_path, keypoints=[12, 8, 2])
    assert not findings.problems and not any("labels hold" in each for each in findings.warnings)


def test_the_writer_that_holds_a_models_field_is_chosen_for_that_model_only(monkeypatch):
    monkeypatch.setitem(writers.WRITERS, "own", Registry("own writer of"))

    @writers.register_writer("own", "boxes with points")
    class WithPoints(yolo.YoloWriter):
        field_kinds = (kinds.Points,)

    assert prelabels._fullest_writer("own", kinds.Boxes()) is None
    writers.register_writer("own", "boxes")(yolo.YoloWriter)
    assert prelabels._fullest_writer("own", kinds.Boxes(fields=[kinds.Attribute("age")])) is yolo.YoloWriter
    assert prelabels._fullest_writer("own", kinds.Boxes(fields=[TIP])) is WithPoints


def test_a_branch_that_the_checkpoint_lacks_or_has_in_another_shape_starts_fresh(tmp_path):
    def dense(units, value):
        (layer := tf_keras.layers.Dense(units, kernel_initializer=tf_keras.initializers.Constant(value))).build([1, 1])
        return layer

    def model(value, **branches):
        made = tf_keras.Model()
        made.head, made.branches = dense(1, value), {name: dense(n, value) for name, n in branches.items()} or None
        return made

    for name, stored, expected in (("plain", {}, [0, 0, 0]), ("other", {"a": 2, "b": 5, "d": 1}, [1, 0, 0])):
        prefix = tf.train.Checkpoint(model=model(1, **stored)).write(str(tmp_path / name))
        init_checkpoint.load(new := model(0, a=2, b=2, c=2), init_checkpoint.InitCheckpoint(prefix, ["all"], None), [])
        assert [float(each.kernel[0, 0]) for each in (new.head, *new.branches.values())] == [1, *expected]


def test_audit_ranks_first_the_image_whose_field_alone_is_wrong():
    kind, box, tip = kinds.Boxes(fields=[TIP]), np.float32([[0.2, 0.2, 0.6, 0.6]]), np.float32([[0.2, 0.2]])
    outputs = {"boxes": box, "classes": np.zeros(1, int), "scores": np.float32([0.9]), "tip": tip}
    outputs = {f"detection_{name}": values for name, values in outputs.items()}
    example = {"image": np.zeros((50, 50, 3), np.uint8), "boxes": box, "classes": np.zeros(1, int)}
    reviews = [kind.review({**example, "tip": own}, outputs) for own in (tip + 0.4, tip * np.nan, *[tip] * 60)]
    split = kinds.AuditedSplit(["dart"], is_training=False, embeddings=None)
    wrong, *others = kind.suspicions(reviews, split)
    assert wrong.score > 0.5 and wrong.reason.startswith("'tip' differs: dart") and not any(s.score for s in others)
    assert len(kind.detections(wrong.outputs)["tip"]) == 1
