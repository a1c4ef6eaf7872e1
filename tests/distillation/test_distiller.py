"""Students of each task, from the flags to the weights."""

import json
import shutil

import av
import numpy as np
import pytest
import rasterio
import scipy.special
import tensorflow as tf
from PIL import Image

import official_ext
from official_ext.common.errors import UserError
from official_ext.config import RuntimeConfig, saving
from official_ext.data.splits.record import Record
from official_ext.distillation import distiller, examples, student
from official_ext.distillation.examples import FEATURES, PROBABILITIES
from official_ext.distillation.teacher import MapSizes, Teacher
from official_ext.distribute import strategies
from official_ext.training import auto_settings, models
from tests import tiny

EAGER = {**tiny.EAGER, "trainer.train_steps": 1}


def picture(seed):
    noise = np.random.default_rng(seed).integers(0, 256, (20, 20, 3), np.uint8)
    return Image.fromarray(noise).resize((96, 80), Image.Resampling.BICUBIC)


def task_of(experiment, teacher, **changes):
    settings = tiny.settings(experiment, **changes)
    config = official_ext.load_config(experiment, params_override=settings, teacher=teacher)
    return models.make_task(auto_settings.settled(config))


def one_device():
    return strategies.this_machine(RuntimeConfig())


def taught(task):
    helper = distiller.Distiller(one_device())
    return helper.taught(task, helper.plan(task))


@pytest.fixture
def unlabelled(tmp_path):
    (folder := tmp_path / "unlabelled").mkdir()
    for seed, name in enumerate(("ant", "bee", "cow")):
        picture(seed).save(folder / f"{name}.png")
    return folder


def save_scene(path, bands):
    place = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 500_000, 0, -10, 5_000_000)}
    height, width, count = bands.shape
    with rasterio.open(path, "w", "GTiff", width, height, count, dtype=bands.dtype, **place) as raster:
        raster.write(np.moveaxis(bands, 2, 0))


@pytest.mark.parametrize(
    ("experiment", "teacher", "terms"),
    [
        ("vgg16_custom", "classify", {"features", "outputs"}),
        ("fcn_land_cover", "fcn_land_cover", {"outputs"}),
        ("detect", "yolo_custom", {"features"}),
        *((name, name, {"features"}) for name in ("segment_instances", "detect_oriented", "detect_keypoints")),
    ],
)
def test_each_task_trains_with_a_teacher_and_unlabelled_images(experiment, teacher, terms, tiny_run, unlabelled):
    if experiment == "fcn_land_cover":
        values = task_of(experiment, None).dataset["train"][0]["image"]
        save_scene(
            unlabelled / "scene.tif", np.random.default_rng(0).choice(values.reshape(-1, values.shape[2]), (40, 40))
        )
    run = unlabelled.with_name("student")
    tiny.train(experiment, run, {"teacher": tiny_run(teacher), "unlabelled": unlabelled, "mode": "train"}, **EAGER)
    losses = {name: value for name, value in tiny.logged(run)[-1].items() if "teacher" in name}
    assert losses.keys() == {f"loss/teacher_{name}" for name in terms}
    assert all(0 < value < 50 for value in losses.values())
    assert json.loads((run / "metadata.json").read_text())["distillation"]["unlabelled_images"] > 0


def test_a_student_resumes_exactly_and_then_needs_no_teacher(tiny_run, unlabelled, tmp_path):
    teacher = shutil.copytree(tiny_run("segment-in-tiles"), tmp_path / "teacher")
    unbroken, broken = tmp_path / "unbroken", tmp_path / "broken"
    tiny.train("icnet_custom", unbroken, {"teacher": teacher, "unlabelled": unlabelled}, **tiny.AVERAGED)
    shutil.copytree(unbroken, broken, ignore=shutil.ignore_patterns("ckpt-4.*"))
    picture(9).save(unlabelled / "doe.png")
    with pytest.raises(UserError, match=r"distillation\.unlabelled: has changed"):
        official_ext.train(model_dir=broken)
    (unlabelled / "doe.png").unlink()
    # In another cache, so that the teacher runs again.
    official_ext.train(model_dir=broken, params_override=f"task.data.cache_dir={tmp_path / 'cache'}")
    tiny.assert_same_tensors(broken, unbroken)
    assert tiny.logged(broken) == tiny.logged(unbroken)
    shutil.rmtree(teacher)
    shutil.rmtree(unlabelled)
    result = official_ext.train(model_dir=unbroken)
    assert official_ext.evaluate(unbroken).metrics["mean_iou"] == pytest.approx(result.metrics["mean_iou"])
    official_ext.export(unbroken, export_dir=tmp_path / "export")
    stored = tf.train.list_variables(str(tmp_path / "export/saved_model/variables/variables"))
    assert tiny.tensors(unbroken, "model/distillation")
    assert not any("distillation" in name for name, _ in stored)


def test_a_teachers_labels_are_its_confident_predictions(detector):
    run = detector("yolo_custom")
    task = task_of("yolo_custom", run)
    teacher, model, counts = Teacher(str(run), task, one_device()), official_ext.load_model(run), []
    for example in task.dataset["validation"].sample(3):
        labels, found = teacher.teach(example["image"], MapSizes(0, 0), with_labels=True), model(example["image"])
        counts.append(count := int(found["num_detections"]))
        np.testing.assert_allclose(labels["boxes"][~labels["is_crowd"]], found["detection_boxes"][:count], atol=1e-5)
        np.testing.assert_array_equal(labels["classes"][~labels["is_crowd"]], found["detection_classes"][:count])
    assert sum(counts) > 0


def test_the_features_of_a_letterbox_lose_its_margins(tiny_run):
    run = tiny_run("detect")
    teacher = Teacher(str(run), task_of("detect", run), one_device())
    image = np.asarray(picture(0).resize((64, 32)))
    whole = np.asarray(teacher._serve(image[None])[FEATURES][0])
    assert whole.shape[:2] == (4, 4)
    np.testing.assert_allclose(teacher.teach(image, MapSizes(1 / 16, 0), False)[FEATURES], whole[1:3], atol=5e-3)


def test_classes_are_matched_by_name(tiny_run, tmp_path):
    run = tiny_run("vgg16_custom")
    model = official_ext.load_model(run)
    for seed in range(4 * len(model.classes)):
        (folder := tmp_path / model.classes[seed % len(model.classes)]).mkdir(exist_ok=True)
        picture(seed).save(folder / f"{seed * 1000}.png")
    order = [*model.classes[1:], model.classes[0]]
    task = task_of("vgg16_custom", run, task__data__path=str(tmp_path), task__data__classes=order)
    image = np.asarray(picture(0))
    lesson, logits = (
        Teacher(str(run), task, one_device()).teach(image, MapSizes(0, 1), with_labels=True),
        model(image)["logits"],
    )
    np.testing.assert_allclose(lesson[PROBABILITIES][0, 0], np.roll(scipy.special.softmax(logits / 2), -1), atol=1e-3)
    assert order[lesson["label"]] == model.classes[logits.argmax()]


def test_unlabelled_pictures_of_scored_groups_are_left_out_and_the_rest_recorded(tiny_run, tmp_path):
    classes = official_ext.load_model(run := tiny_run("vgg16_custom")).classes
    data, pool = tmp_path / "data", tmp_path / "data_unlabelled"
    for seed in range(4 * len(classes)):
        (folder := data / ("train" if seed < 2 * len(classes) else "val") / classes[seed % len(classes)]).mkdir(
            parents=True, exist_ok=True
        )
        picture(seed).save(folder / f"{seed * 1000}.png")
    pool.mkdir()
    scored = 2 * len(classes)
    picture(scored).save(pool / "ant.png")
    picture(scored + 1).transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(pool / "bee.jpg", quality=90)
    picture(0).save(pool / "cow.png")
    for name in ("doe", "eel"):
        picture(100).save(pool / f"{name}.png")
    with av.open(str(pool / "clip.mp4"), "w") as file:
        stream = file.add_stream("h264", rate=4, width=96, height=80)
        for number in range(8):
            file.mux(stream.encode(av.VideoFrame.from_image(picture(200 + number))))
        file.mux(stream.encode())
    options = {"teacher": run, "unlabelled": pool, "mode": "train"}
    tiny.train("vgg16_custom", tmp_path / "student", options, task__data__path=str(data), **EAGER)
    record = Record.from_bytes((tmp_path / "student/seen.npz").read_bytes(), "")
    learned = [name for name, is_learned in zip(record.names, record.learned, strict=True) if is_learned]
    further = [name.removeprefix(f"{pool}/") for name in learned if name.startswith(str(pool))]
    assert further == ["clip.mp4#frame000000", "clip.mp4#frame000004", "doe.png"]
    teachers = Record.from_bytes((run / "seen.npz").read_bytes(), "")
    assert record.among(teachers.identities, record.learned).tolist() == teachers.learned.tolist()


def test_two_records_join_and_what_either_has_seen_is_seen():
    def record(identities, learned):
        learned, empty = np.array(learned), [""] * len(identities)
        return Record(identities, identities, empty, np.arange(len(learned)), learned, ~learned, learned)

    both = record(["a", "b", "c"], [True, False, False]).joined(record(["b", "d"], [True, False]))
    assert both.among(list("abcd"), both.held & ~both.seen).tolist() == [False, False, True, True]
    assert len(set(both.groups)) == 5


@pytest.mark.parametrize(
    ("experiment", "teacher", "changes", "message"),
    [
        ("icnet_custom", "yolo_custom", {}, "another task: it predicts boxes, and this experiment predicts mask"),
        ("detect", "segment_instances", {}, "another task: it predicts boxes with masks"),
        ("icnet_binary", "icnet_custom", {}, "has other classes: only it has .*; it lacks"),
        ("icnet_custom", "icnet_custom", {"task.distillation.unlabelled": "/no/such"}, "there is no /no/such"),
        ("yolo_custom", "yolo_custom", {"task.distillation.feature_weight": 0}, "Pass --unlabelled"),
    ],
)
def test_a_teacher_that_cannot_teach_is_refused(experiment, teacher, changes, message, tiny_run):
    with pytest.raises(UserError, match=message):
        taught(task_of(experiment, tiny_run(teacher), **changes))


def test_an_export_is_no_teacher(exported):
    with pytest.raises(UserError, match="is an export"):
        taught(task_of("vgg16_custom", exported("vgg16_custom", "onnx")))


def test_the_teacher_leaves_xla_on_and_keeps_to_the_caches_limit(tiny_run):
    task, helper = task_of("vgg16_custom", tiny_run("vgg16_custom")), distiller.Distiller(one_device())
    tf.config.optimizer.set_jit("autoclustering")
    try:
        Teacher(task.task_config.distillation.teacher, task, helper._cluster)
        assert tf.config.optimizer.get_jit()
    finally:
        tf.config.optimizer.set_jit(False)
    notes = helper.plan(task)
    task.task_config.data.cache_limit_gb = 1e-6
    with pytest.raises(UserError, match="cache_limit_gb: the teacher's outputs for 20 images"):
        helper.taught(task, notes)


def test_a_broken_unlabelled_file_is_named(tiny_run, unlabelled):
    (unlabelled / "cut.jpg").write_bytes(b"\xff\xd8\xff")
    (unlabelled / "cut.mp4").write_bytes(b"no video")
    changes = {"task.distillation.unlabelled": str(unlabelled)}
    with pytest.raises(UserError, match=r"(?s)2 cannot be read.*cut\.jpg.*cut\.mp4.*skip_bad_files"):
        taught(task_of("vgg16_custom", tiny_run("vgg16_custom"), **changes))
    task = task_of("vgg16_custom", tiny_run("vgg16_custom"), task__data__skip_bad_files=True, **changes)
    assert len(taught(task).fed_examples("train")) == 20 + 3


def test_flags_that_need_a_teacher_say_so(tmp_path):
    with pytest.raises(UserError, match="Pass --teacher"):
        official_ext.load_config("detect", unlabelled=tmp_path)
    with pytest.raises(UserError, match=r"task\.distillation\.teacher: .*no run"):
        tiny.train("vgg16_custom", tmp_path / "run", {"teacher": tmp_path / "nowhere"})


def test_only_a_users_own_setting_is_warned_of_without_a_teacher(tmp_path, capsys):
    config = official_ext.load_config("detect", recipe="small")
    (tmp_path / "whole.yaml").write_text(saving.to_yaml(config))
    assert official_ext.load_config(config_file=tmp_path / "whole.yaml").task.distillation.length == 2.5
    assert "no effect" not in capsys.readouterr().err
    official_ext.load_config("detect", recipe="small", params_override="task.distillation.length=2")
    assert "task.distillation.length has no effect without --teacher" in capsys.readouterr().err


def test_the_labelled_images_stay_a_fifth_of_an_epoch():
    assert [examples.repeats(100, count) for count in (0, 400, 401, 10_000)] == [1, 1, 2, 25]


def test_the_losses_against_numpy():
    random = np.random.default_rng(0)
    ours, theirs = random.normal(size=(2, 2, 3, 4, 5)).astype(np.float32)
    known = (random.random((2, 3, 4)) < 0.7).astype(np.float32)

    def assert_sums(loss, by_cell, scale):
        np.testing.assert_allclose(loss.total, (by_cell * known).sum(axis=(1, 2)), rtol=1e-4)
        np.testing.assert_allclose(loss.weights, known.sum(axis=(1, 2)))
        assert loss.scale == scale

    cosine = (ours * theirs).sum(-1) / np.linalg.norm(ours, axis=-1) / np.linalg.norm(theirs, axis=-1)
    assert_sums(student.feature_loss(ours, theirs, known, 3), 1 - cosine, 3)
    wanted, found = scipy.special.softmax(theirs, -1), scipy.special.softmax(ours / 2, -1)
    assert_sums(student.output_loss(ours, wanted, known, 2, 1, False), scipy.special.rel_entr(wanted, found).sum(-1), 4)
    wanted, found = scipy.special.expit(theirs), scipy.special.expit(ours / 2)
    divergence = scipy.special.rel_entr(wanted, found) + scipy.special.rel_entr(1 - wanted, 1 - found)
    assert_sums(student.output_loss(ours, wanted, known, 2, 1, True), divergence.mean(-1), 4)
