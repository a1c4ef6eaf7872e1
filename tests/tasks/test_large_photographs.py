"""Large photographs take bounded memory, and get the same scores. The limits are lowered to make them large."""

from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

import official_ext
from official_ext.data.images import decoding
from official_ext.data.images.resizing import SizeLimit, resize_mask
from official_ext.data.loader import batches
from official_ext.reporting import samples
from official_ext.serving import checking, graph
from official_ext.tasks import PixelTask
from official_ext.tasks.base import previews
from official_ext.tasks.pixels import task
from official_ext.training import trained
from official_ext.training.run_directory import RunDirectory


@pytest.mark.parametrize("seed", range(12))
def test_strips_are_tensorflows_resize_bit_for_bit(seed, monkeypatch):
    monkeypatch.setattr(task, "_MOST_LOGITS_IN_A_STRIP", 2000)
    rng = np.random.default_rng(seed)
    logits = rng.normal(size=(*rng.integers(1, 40, 2), 2 + seed % 4)).astype(np.float32)
    size = rng.integers(1, 150, 2).tolist()
    strips = list(task.strips(logits, size))
    assert max(strip.size for strip in strips) <= 2000
    np.testing.assert_array_equal(np.concatenate(strips), tf.image.resize(logits, size))


def test_logits_are_there_for_a_task_that_reads_them():
    logits = np.random.default_rng(0).normal(size=(4, 5, 3)).astype(np.float32)
    prediction = dict(task.LargePrediction(logits, (9, 7), lambda strip: {"mask": tf.argmax(strip, -1)}))
    np.testing.assert_array_equal(prediction["logits"].argmax(-1), prediction["mask"])


@pytest.mark.parametrize("experiment", ["icnet_binary", "own_task"])
def test_one_at_a_time_gives_the_same_scores(experiment, tiny_run, monkeypatch):
    run, held, features = tiny_run(experiment), set(), batches.Batcher._features
    expected = official_ext.evaluate(run)

    def watched(self, pixels, sizes, *others):
        held.add(sizes.shape[0])
        return features(self, pixels, sizes, *others)

    monkeypatch.setattr(batches.Batcher, "_features", watched)
    monkeypatch.setattr(batches, "_MOST_PIXELS_AT_ONCE", 1000)
    monkeypatch.setattr(task, "MOST_LOGITS_AT_ONCE", 1000)
    monkeypatch.setattr(task, "_MOST_LOGITS_IN_A_STRIP", 5000)
    monkeypatch.setattr(PixelTask, "postprocess", lambda *_: pytest.fail("Whole logits were made."))
    assert official_ext.evaluate(run) == expected
    assert held == {1}


@pytest.fixture
def segmenter(tiny_run):
    model = trained.load(RunDirectory(tiny_run("icnet_binary")))
    model.open_data()
    return model


def test_samples_are_kept_at_a_size_for_drawing(segmenter, monkeypatch):
    (whole,) = samples.predict(segmenter.task, segmenter.model, segmenter.task.dataset["validation"], [1])
    monkeypatch.setattr(previews, "_SIZE_FOR_DRAWING", SizeLimit(40, "longest"))
    (small,) = samples.predict(segmenter.task, segmenter.model, segmenter.task.dataset["validation"], [1])
    size = small.example["image"].shape[:2]
    assert max(size) == 40 < max(whole.example["mask"].shape)
    assert small.prediction["mask"].shape == small.example["mask"].shape == size
    assert np.mean(small.prediction["mask"] == resize_mask(whole.prediction["mask"], size)) > 0.9


def test_an_export_is_checked_on_images_whose_logits_fit(segmenter, monkeypatch):
    monkeypatch.setattr(task, "MOST_LOGITS_AT_ONCE", 2 * 40 * 40)
    served, pixels = graph.of(segmenter), []

    def runtime(batch):
        pixels.append(batch[0, ..., 0].size)
        return served.run(batch)

    check = checking.check(segmenter, served, runtime, "TensorFlow", has_data=True, max_score_drop=0)
    assert check.num_examples == 5
    assert 36 * 36 < min(pixels) <= max(pixels) <= 41 * 41


@pytest.mark.parametrize("mixes", [False, True])
def test_a_large_photograph_is_checked_alone_and_a_batch_still_is(mixes):
    image, sizes = np.zeros((2400, 2400, 3), np.uint8), []
    image[0] = 9

    def runtime(batch):
        sizes.append(batch.size)
        return {"top": batch[:: -1 if mixes else 1, 0, 0].astype(np.float32)}

    comparison = checking._Comparison(runtime, False, None)
    comparison.add(image, {"top": np.full(3, 9, np.float32)})
    assert max(sizes) == image.size
    assert bool(comparison.agreement.excesses()) == mixes


def test_a_lack_of_memory_is_not_blamed_on_the_photograph(monkeypatch):
    monkeypatch.setattr(decoding.Image, "open", mock.Mock(side_effect=MemoryError))
    with pytest.raises(MemoryError):
        decoding.decode_image(b"sound", "a.jpg")
