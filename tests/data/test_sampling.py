import types

import numpy as np
import pytest

from official_ext.data import augment, sampling
from official_ext.data.images.resizing import resize_mask


def test_each_epoch_is_another_permutation():
    epochs = [[sampling.training_index(3, epoch * 50 + place, 50) for place in range(50)] for epoch in range(2)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(50)) and epochs[0] != epochs[1]
    assert epochs[0] != [sampling.training_index(4, place, 50) for place in range(50)]


def test_records_stored_in_class_order_give_mixed_batches():
    labels = np.array([sampling.training_index(0, place, 100_000) // 10_000 for place in range(6400)]).reshape(-1, 64)
    assert np.mean([len(set(batch)) for batch in labels]) > 9.9


class Sized(types.SimpleNamespace):
    def __len__(self):
        return len(self.summary.heights)


@pytest.mark.parametrize("mix_sizes", [True, False])
def test_evaluation_holds_each_example_once(mix_sizes):
    rng = np.random.default_rng(0)
    for _ in range(200):
        count, size, replicas = rng.integers(1, (30, 9, 5))
        heights = rng.integers(1, 4, count)
        examples = Sized(summary=types.SimpleNamespace(heights=heights, widths=heights))
        batches = sampling.evaluation_batches(examples, size, replicas, mix_sizes)
        assert sorted(batches[batches >= 0]) == list(range(count)) and len(batches) % replicas == 0
        assert mix_sizes or all(len(set(heights[batch[batch >= 0]])) <= 1 for batch in batches)


def test_a_resized_mask_gains_no_label():
    mask = np.random.default_rng(0).choice(np.int16([0, 2]), (37, 53))
    assert set(np.unique(resize_mask(mask, (64, 20)))) == {0, 2}
    np.testing.assert_array_equal(resize_mask(mask, (74, 106)), np.kron(mask, np.ones((2, 2))))


@pytest.mark.parametrize("dtype", [np.int16, np.int32])
def test_the_mask_follows_the_pixels(dtype):
    config = augment.AugmentationConfig(
        scale=[0.4, 2.0], shift=0.2, rotation=40.0, flip_vertical=True, quarter_turns=True
    )
    saw_padding = False
    for seed in range(40):
        rng = np.random.default_rng(seed)
        mask = resize_mask(rng.choice([0, 2], (3, 3)).astype(dtype), rng.integers(40, 300, 2))
        image = np.repeat(mask[..., None] * 100, 3, axis=2).astype(np.uint8)
        changed = augment.augment({"image": image, "mask": mask}, (64, 64), config, rng)
        labelled = changed["mask"] >= 0
        saw_padding |= not labelled.all()
        assert set(np.unique(changed["mask"])) <= {-1, 0, 2}
        assert np.mean((changed["image"][..., 0] > 100)[labelled] == (changed["mask"][labelled] == 2)) > 0.95
    assert saw_padding


def test_quarter_turns_alone_never_mirror():
    image, config = np.arange(4).reshape(2, 2, 1), augment.FlipsConfig(flip_horizontal=False, quarter_turns=True)
    seen = {
        augment.flip_and_turn({"image": image}, config, np.random.default_rng(seed))["image"].tobytes()
        for seed in range(40)
    }
    assert seen == {np.rot90(image, turns).tobytes() for turns in range(4)}
