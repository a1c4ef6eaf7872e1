import json
import pickle
import shutil
import subprocess
import sys
import types

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import official_ext
from official_ext import UserError
from official_ext.backbones import replay
from official_ext.data.loader.batch_plan import Shard
from official_ext.data.sampling import Draw
from official_ext.tasks.base import previews
from official_ext.tasks.base.feature_caching import FrozenBackbone
from official_ext.training import frozen_features, models
from tests import tiny

CACHED = {"task__freeze_backbone": True, "task__feature_cache__views": 2}


def task_and_model(experiment, **changes):
    task = models.make_task(official_ext.load_config(experiment, params_override=tiny.settings(experiment, **changes)))
    return task, models.build_model(task)


def cached(task, model):
    return task.with_features(task.feature_caching(model, validates=True).store())


@pytest.mark.parametrize(
    ("experiment", "stored"),
    [
        ("classify", {"features/pooled"}),
        ("segment", {"features/3", "features/4", "features/5"}),
        ("icnet_custom", {"features/3", "features/4"}),  # Its backbone sees the image at half size.
        ("yolo_custom", {"features/3", "features/4", "features/5"}),
    ],
)
@pytest.mark.slow
def test_cached_features_give_the_outputs_of_the_live_model(experiment, stored):
    # A mosaic of stored features is not the features of the mosaic.
    whole_views = {"task__augmentation__mosaic_until": 0.0} if experiment == "yolo_custom" else {}
    task, model = task_and_model(experiment, **CACHED, **whole_views, task__data__demo_examples=8)
    task = cached(task, model)
    for split, tolerance in (("train_data", 1e-2), ("validation_data", 1e-5)):
        images, labels = next(iter(task.build_inputs(getattr(task.task_config, split))))
        assert {name for name in labels if name.startswith("features/")} == stored
        live = tf.nest.flatten(model(images))
        with replay.replaying(model, labels):
            replayed, blind = (tf.nest.flatten(model(each)) for each in (images, tf.zeros_like(images)))
        for ours, expected in zip(replayed, live, strict=True):
            np.testing.assert_allclose(ours, expected, atol=tolerance * np.abs(expected).max())
        if experiment in ("classify", "yolo_custom"):  # They see the image only through the backbone.
            np.testing.assert_array_equal(blind[0], replayed[0])


@pytest.fixture
def seen(monkeypatch):
    """An entry for each image that a backbone is run on."""
    extract, images_seen = FrozenBackbone._extract, []

    def counting(self, images, **options):
        return extract(self, (images_seen.append(1) or image for image in images), **options)

    monkeypatch.setattr(FrozenBackbone, "_extract", counting)
    return images_seen


@pytest.mark.slow
def test_a_new_image_costs_one_image_and_the_bits_are_those_of_a_fresh_cache(tmp_path, seen):
    data, rng = tmp_path / "data", np.random.default_rng(0)

    def add(name):
        (data / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (20, 20, 3), np.uint8)).save(data / name)

    def opened(cache):
        return task_and_model("classify", task__data__path=str(data), task__data__cache_dir=str(tmp_path / cache))

    def stored(cache="cache"):
        seen.clear()
        train = cached(opened(cache)[0], model).cached_features.train
        return len(seen) - 1, [(int(each["label"]), each["features/pooled"].tobytes()) for each in train]

    for number in range(1, 13):
        add(f"{'train' if number > 2 else 'val'}/{'ab'[number % 2]}/{number}.png")
    model = opened("cache")[1]
    assert stored()[0] == 2 * 10 + 2
    add("train/a/0.png")
    assert stored()[0] == 2
    (data / "train/a/4.png").rename(data / "train/b/renamed.png")
    data = data.rename(tmp_path / "moved")
    count, examples = stored()
    assert count == 0 and sum(label for label, _ in examples) == 2 * 6
    assert stored("fresh") == (2 * 11 + 2, examples)


@pytest.mark.slow
def test_trials_share_the_features_until_a_pixel_or_a_weight_changes(tmp_path, seen):
    _, model = task_and_model("classify")

    def images_run(**changes):
        seen.clear()
        cached(task_and_model("classify", task__data__cache_dir=str(tmp_path), **changes)[0], model)
        return len(seen) - 1  # The probe.

    assert images_run() == 2 * 20 + 5
    assert images_run(task__seed=3, task__losses__label_smoothing=0.2) == 0
    assert images_run(task__feature_cache__views=3) == 20
    assert images_run(task__augmentation__color=0.1) == 20  # The first view is plain.
    model.backbone.norm.beta.assign_add(tf.ones([8]))
    assert images_run() == 45


def test_samples_are_drawn_from_their_own_cached_features():
    live, model = task_and_model("classify")
    drawn = [previews.predictions(task, model, [3, 1]) for task in (live, cached(live, model))]
    expected, found = ([prediction["probs"] for _, prediction in each] for each in drawn)
    assert np.abs(expected[0] - expected[1]).max() > 1e-5
    np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.slow
def test_a_cached_plan_is_read_without_tensorflow():
    task = cached(*task_and_model("segment"))
    plan = task.batch_inputs.training_plan(2, range(4), Shard())
    code = (
        "import pickle, sys; batch = pickle.load(sys.stdin.buffer).batch(3); assert 'tensorflow' not in sys.modules;"
        " sys.stdout.buffer.write(batch.labels['features/5'].tobytes())"
    )
    made = subprocess.run([sys.executable, "-c", code], input=pickle.dumps(plan), capture_output=True, check=True)
    assert made.stdout == plan.batch(3).labels["features/5"].tobytes()


@pytest.mark.slow
def test_features_that_do_not_fit_are_computed_live_for_the_whole_run(tmp_path, capsys):
    small = {"task__data__cache_dir": str(tmp_path / "cache"), "task__data__cache_limit_gb": 0.002}
    tiny.train("classify", tmp_path / "run", task__feature_cache__views=8, trainer__train_steps=1, **small)
    assert "The backbone runs at every step" in capsys.readouterr().err
    tiny.train("classify", tmp_path / "run", task__feature_cache__views=8, trainer__train_steps=2)
    assert "cached features" not in capsys.readouterr().err
    assert json.loads((tmp_path / "run" / "metadata.json").read_text())["trains_on_cached_features"] is False


def test_a_resume_rebuilds_a_lost_cache_and_refuses_one_too_small(tiny_run, tmp_path):
    run = shutil.copytree(tiny_run("classify"), tmp_path / "run", ignore=shutil.ignore_patterns("ckpt-4.*"))
    empty = {"task.data.cache_dir": str(tmp_path / "cache")}
    with pytest.raises(UserError, match="trains on cached features"):
        official_ext.train(model_dir=run, params_override={**empty, "task.data.cache_limit_gb": 0.0008})
    official_ext.train(model_dir=run, params_override=empty)
    tiny.assert_same_tensors(run, tiny_run("classify"))


@pytest.mark.slow
def test_mixed_precision_and_accumulation_train_on_cached_features(tmp_path, capsys):
    tiny.train(
        "segment",
        tmp_path,
        runtime__mixed_precision_dtype="bfloat16",
        trainer__gradient_accumulation_steps=2,
        trainer__train_steps=1,
    )
    assert "cached features" in capsys.readouterr().err
    served = official_ext.evaluate(tmp_path).metrics["validation_loss"]
    assert tiny.logged(tmp_path, "validation")[-1]["validation_loss"] == pytest.approx(served, abs=1e-5)


def test_only_a_frozen_backbone_is_cached():
    with pytest.raises(UserError, match="only a frozen backbone"):
        official_ext.load_config("icnet_custom", params_override="task.feature_cache.views=1")


@pytest.mark.slow
@pytest.mark.parametrize("metadata", [{}, {"trains_on_cached_features": True}], ids=["new", "format_2"])
def test_only_a_run_of_format_2_seeds_its_views_by_position(metadata, monkeypatch):
    (task, model), is_old = task_and_model("classify"), bool(metadata)
    monkeypatch.setattr(frozen_features, "_on_one_device", lambda *_: model)
    config, cluster = types.SimpleNamespace(task=task.task_config), types.SimpleNamespace(gather=lambda each: [each])
    examples = task.fed_examples("train")
    by_position = task.augment(examples[3], Draw(np.random.default_rng([2, 1, 3]), 0.0, examples, 1))
    for _ in ("start", "resume"):
        stored = frozen_features.plan(config, task, None, cluster, metadata, validates=False).store().train
        assert np.array_equal(stored[len(examples) + 3]["image"], by_position["image"]) == is_old
