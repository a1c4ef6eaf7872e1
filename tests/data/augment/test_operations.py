import numpy as np
import pytest

from official_ext.data import augment
from official_ext.data.source import UNLABELLED


@pytest.mark.parametrize("seed", range(20))
def test_a_shift_moves_the_image_with_its_mask_and_mirrors_the_edge(seed):
    rng = np.random.default_rng(seed)
    height, width = rng.integers(4, 30, 2).tolist()
    image = rng.integers(256, size=(height, width, 3), dtype=np.uint8)
    places = np.arange(height * width, dtype=np.int16).reshape(height, width)
    config = augment.AugmentationConfig(flip_horizontal=False, shift=0.4)
    moved = augment.augment({"image": image, "mask": places}, (height, width), config, rng)

    y, x = np.argwhere(moved["mask"] != UNLABELLED)[0]
    from_y, from_x = divmod(int(moved["mask"][y, x]), width)
    padded = np.pad(image, [(height, height), (width, width), (0, 0)], mode="reflect")
    np.testing.assert_array_equal(moved["image"], padded[height + from_y - y :, width + from_x - x :][:height, :width])
