import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import official_ext
from official_ext import UserError
from official_ext.data.dataset import DataInfo
from official_ext.tasks import InitCheckpoint
from official_ext.tasks.base import init_checkpoint
from official_ext.training import models, trained
from official_ext.training.run_directory import RunDirectory
from tests import tiny


def weights(module):
    return np.concatenate([np.ravel(weight) for weight in module.weights])


def initialised(source, **changes):
    override = tiny.settings("icnet_custom", task__init_checkpoint=str(source), task__seed=9, **changes)
    task = models.make_task(official_ext.load_config("icnet_custom", params_override=override))
    model = models.build_model(task)
    fresh = {name: weights(getattr(model, name)) for name in ("backbone", "decoder", "head")}
    task.initialize(model)
    return model, {name for name, before in fresh.items() if not np.array_equal(before, weights(getattr(model, name)))}


def test_the_scored_weights_of_all_or_of_named_modules(tiny_run, capsys):
    run = tiny_run("icnet_custom")
    model, changed = initialised(run)
    assert changed == {"backbone", "decoder", "head"} and "Loaded backbone, decoder, head" in capsys.readouterr().err
    (stored,) = tiny.tensors(run / "best", "ema/head/main/kernel").values()
    np.testing.assert_array_equal(model.head.main.kernel, stored)
    assert initialised(run / "ckpt-2", task__init_checkpoint_modules=["backbone"])[1] == {"backbone"}


def make_task(experiment, **changes):
    override = tiny.settings(experiment, **changes)
    return models.make_task(official_ext.load_config(experiment, params_override=override))


def store(folder, model, classes, statistics=None):
    """A run of one checkpoint."""
    prefix = tf.train.Checkpoint(model=model).save(str(folder / "best" / "ckpt"))
    Path(f"{prefix}.state.json").write_text("{}")
    info = DataInfo(classes, statistics=statistics or {})
    (folder / "metadata.json").write_text(json.dumps({"format_version": 2, **vars(info)}))
    return prefix


def by_class(model, classes, shared=0):
    """Each class's weights in the head, and those of the `shared` channels before each group of classes."""
    names = [*range(shared), *classes]
    rows = np.concatenate([np.reshape(weight, (-1, len(names))) for weight in model.head.weights])
    return dict(zip(names, rows.T.tolist(), strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("experiment", ["vgg16_custom", "icnet_custom", "pspnet_pets", "fcn_land_cover", "yolo_custom"])
def test_classes_are_matched_by_name(experiment, tmp_path, capsys):
    task, shared = make_task(experiment), 5 if "yolo" in experiment else 0
    statistics = {"band_mean": [0] * 3, "band_deviation": [1] * 3, "anchors": [[8, 8]] * 9}

    def build(classes):
        task.info = DataInfo(classes, dtype="float32" if "fcn" in experiment else "uint8", statistics=statistics)
        return models.build_model(task)

    source, rng = build(["platelet", "red", "white"]), np.random.default_rng(0)
    source.head.set_weights([rng.random(weight.shape) for weight in source.head.weights])
    store(tmp_path, source, task.info.classes)
    stored = by_class(source, task.info.classes, shared)
    for classes in (["red", "sickle", "white"], ["white", "sickle", "red", "other"]):
        model = build(classes)
        fresh = by_class(model, classes, shared)
        init_checkpoint.load(model, InitCheckpoint.find(str(tmp_path), "all"), classes)
        assert by_class(model, classes, shared) == {name: stored.get(name, own) for name, own in fresh.items()}
    assert "Kept: red, white. New, with fresh weights: sickle. Dropped: platelet." in capsys.readouterr().err


def layers(*units):
    model = tf_keras.Sequential([tf_keras.layers.Dense(count, bias_initializer="uniform") for count in units])
    model.build([None, 2])
    return model


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["run", "run [lr=0.1]"])
def test_the_last_layer_is_the_head_of_a_model_that_names_none(tmp_path, folder):
    source, model = layers(2, 2), layers(2, 2)
    store(tmp_path / "first", source, ["cat", "dog"])
    run = (tmp_path / "first").rename(tmp_path / folder)
    for location in (run, run / "best", run / "best" / "ckpt-1", run / "best" / "ckpt-1.index"):
        init_checkpoint.load(model, InitCheckpoint.find(str(location), "all"), ["dog", "cat"])
        np.testing.assert_allclose(model(np.eye(2)), source(np.eye(2))[:, ::-1], atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("outputs", "classes", "message"),
    [(2, ["cow", "hen"], "none of the checkpoint's classes"), (4, ["dog", "cat"], "cannot be matched")],
)
def test_a_head_that_cannot_be_matched_starts_fresh(tmp_path, capsys, outputs, classes, message):
    store(tmp_path, layers(2, outputs), ["cat", "dog"])
    model = layers(2, outputs)
    fresh = weights(model.layers[-1])
    init_checkpoint.load(model, InitCheckpoint.find(str(tmp_path), "all"), classes)
    assert (weights(model.layers[-1]) == fresh).all() and message in capsys.readouterr().err


@pytest.mark.slow
def test_a_checkpoint_with_no_run_loads_in_order_and_warns(tmp_path, capsys):
    source, model = layers(2), layers(2)
    prefix = tf.train.Checkpoint(model=source).write(str(tmp_path / "weights"))
    (tmp_path / "metadata.json").write_text("another tool's")
    init_checkpoint.load(model, InitCheckpoint.find(prefix, "all"), ["cat", "dog"])
    assert (weights(model) == weights(source)).all() and "in this order: cat, dog" in capsys.readouterr().err
    init_checkpoint.load(layers(3), InitCheckpoint.find(prefix, "all"), ["cat", "dog", "hen"])
    assert "head starts fresh" in capsys.readouterr().err
    Path(f"{prefix}.state.json").write_text("{}")
    with pytest.raises(UserError, match=r"metadata\.json is damaged"):
        InitCheckpoint.find(prefix, "all")


def test_a_detector_of_format_1_keeps_its_anchors_and_detections_when_a_class_is_added(tmp_path):
    with tarfile.open(Path(__file__).parents[2] / "fixtures" / "format_1" / "yolo_custom.tar.xz") as file:
        file.extractall(tmp_path, filter="data")
    run = tmp_path / "run"
    before = json.loads((run / "metadata.json").read_text())
    classes = ["added", *reversed(before["classes"])]

    def task_with(**changes):
        changes = {"init_checkpoint": str(run / "best" / "ckpt-4"), "data": {"classes": classes}, **changes}
        override = [{"task": changes}, "task.augmentation.scale=[2, 3]"]
        return models.make_task(official_ext.load_config(config_file=run / "params.yaml", params_override=override))

    task, source = task_with(), trained.load(RunDirectory(run)).model
    assert task.info.statistics == before["statistics"] and task.info.classes == classes
    model, images = models.build_model(task), np.random.default_rng(0).random((1, 64, 64, 3), np.float32)
    task.initialize(model)
    moved = [*range(5), *(5 + classes.index(name) for name in before["classes"])]
    np.testing.assert_allclose(model(images).numpy()[..., moved], source(images), atol=1e-6)
    assert task_with(init_checkpoint_modules="backbone").info.statistics != before["statistics"]
    assert task_with(model={"anchors": [[9, 9]] * 9}).info.statistics == {"anchors": [[9, 9]] * 9}


def test_a_backbone_keeps_its_band_statistics_unless_the_units_differ(tiny_run, tmp_path, capsys):
    run = shutil.copytree(tiny_run("fcn_land_cover"), tmp_path / "run")
    metadata = json.loads((run / "metadata.json").read_text())
    own = make_task("fcn_land_cover", task__data__demo_examples=8).info.statistics

    def statistics(**changes):
        changes = {"task__init_checkpoint": str(run), "task__data__demo_examples": 8, **changes}
        return make_task("fcn_land_cover", **changes).info.statistics

    names = ("band_mean", "band_deviation", "log_knee", "log_mean", "log_deviation")
    assert own["log_mean"] != metadata["statistics"]["log_mean"]
    assert statistics() == {**own, **{name: metadata["statistics"][name] for name in names}}
    assert statistics(task__init_checkpoint_modules="head") == own
    metadata["statistics"]["band_mean"] = [100 * mean for mean in own["band_mean"]]
    (run / "metadata.json").write_text(json.dumps(metadata))
    assert statistics() == own and "another scale" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"task__model__fusion_filters": 6}, "decoder/narrow/conv/kernel has shape"),
        ({"task__model__backbone__model_id": 18}, "it has no backbone/stages/0/1"),
        ({"task__init_checkpoint_modules": "backbon"}, "Did you mean 'backbone'"),
    ],
)
def test_any_other_mismatch_is_an_error(tiny_run, changes, message):
    with pytest.raises(UserError, match=message):
        initialised(tiny_run("icnet_custom"), **changes)


def test_a_frozen_backbone_keeps_its_weights_and_statistics(tiny_run, tmp_path):
    source = tiny_run("icnet_custom")
    tiny.train("icnet_custom", tmp_path, task__init_checkpoint=str(source), task__freeze_backbone=True)
    before, after = tiny.tensors(source / "best", "ema/"), tiny.tensors(tmp_path, "model/")
    moved = {name.split("/")[1] for name, value in before.items() if (value != after[f"model{name[3:]}"]).any()}
    assert moved == {"decoder", "head"}
    with pytest.raises(UserError, match="no checkpoint at"):
        initialised(tmp_path / "nowhere")
