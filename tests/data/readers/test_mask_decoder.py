import numpy as np
import pytest
from PIL import Image

from official_ext.data.readers.parsers.mask_decoder import MaskDecoder, MaskOptions
from official_ext.data.source import BadFileError
from tests.data.readers.writers import encode, flat

COLORS = ((0, 0, 0), (255, 0, 0), (0, 0, 255))


def row(values, dtype=np.uint8):
    return np.array([values], dtype)


def palette(indices, colors):
    picture = Image.fromarray(row(indices))
    picture.putpalette([channel for color in colors for channel in color] + [9] * (768 - 3 * len(colors)))
    return picture


def decode(picture, kind="PNG", **options):
    return MaskDecoder(MaskOptions(**options)).decode(encode(picture, kind), "m.png")[0].tolist()


@pytest.mark.parametrize(
    ("picture", "options", "labels"),
    [
        (palette([0, 1, 2, 255], COLORS), {}, [0, 1, 2, -1]),
        (row([0, 255, 7]), {"ignore_label": 7}, [0, 255, -1]),
        (row([0, 255]), {"ignore_label": None}, [0, 255]),
        (row([0, 300, 40000], np.uint16), {}, [0, 300, 40000]),
        (row([[2, 2, 2], [1, 1, 1]]), {}, [2, 1]),
        (row([[2, 255], [1, 255]]), {}, [2, 1]),
        (row([True, False], bool), {}, [1, 0]),
        (row([*COLORS[::-1], (9, 9, 9)]), {"colors": COLORS, "ignore_color": (9, 9, 9)}, [2, 1, 0, -1]),
        (row([(255, 0, 0, 255)]), {"colors": COLORS}, [1]),
        (palette([0, 1, 2, 255], COLORS[::-1]), {"colors": COLORS}, [2, 1, 0, -1]),
        (row([0, 2]), {"colors": COLORS}, [0, 2]),
        (row([0, 128, 255]), {"colors": ((0,) * 3, (128,) * 3, (255,) * 3)}, [0, 1, 2]),
    ],
)
def test_class_masks(picture, options, labels):
    assert decode(picture, **options) == labels


@pytest.mark.parametrize(
    ("picture", "labels"),
    [
        (row([0, 1]), [0, 1]),
        (row([0, 255]), [0, 1]),
        (row([255, 255]), [1, 1]),
        (row([0, 0]), [0, 0]),
        (row([0, 3, 100, 127, 128, 237]), [0, 0, 0, 0, 1, 1]),
        (row([0, 10, 90]), [0, 0, 0]),
        (row([0, 1, 255]), [0, 1, -1]),
        (row([0, 300, 65535], np.uint16), [0, 0, 1]),
        (row([False, True], bool), [0, 1]),
        (row([(0, 0, 0), (128, 0, 0)]), [0, 1]),
        (row([(255, 255, 255, 0), (255, 255, 255, 255)]), [0, 1]),
        (row([(0, 0, 0, 0), (0, 0, 0, 255)]), [0, 1]),
        (palette([0, 1], COLORS), [0, 1]),
        (palette([0, 1, 2], [(255,) * 3, (0,) * 3, (40,) * 3]), [1, 0, 0]),
    ],
)
def test_binary_masks(picture, labels):
    assert decode(picture, binary=True) == labels


def test_a_binary_jpeg_is_cut_at_half():
    assert decode(row([0] * 5 + [255] * 6), "JPEG", binary=True) == [0] * 5 + [1] * 6


@pytest.mark.parametrize(
    ("picture", "options", "message"),
    [
        (row(COLORS), {}, r"\(255, 0, 0\).*colour table"),
        (row([(1, 2, 3)]), {"colors": COLORS}, r"\(1, 2, 3\) is not in the colour table"),
        (row([0, 1, 2]), {"binary": True}, r"\[1, 2\]"),
        (row([0, 1, 2, 255]), {"binary": True}, r"\[1, 2, 255\]"),
        (row([(0, 0, 0), (255, 0, 0), (0, 255, 0)]), {"binary": True}, "colour table"),
        (row([0, 1]), {"kind": "JPEG"}, "JPEG"),
        (row([0.5], np.float32), {"kind": "TIFF"}, "whole numbers"),
    ],
)
def test_ambiguous_masks_are_refused(picture, options, message):
    with pytest.raises(BadFileError, match=rf"m\.png: .*{message}"):
        decode(picture, **options)


@pytest.mark.parametrize("drawn_on", ["upright", "stored", "stored, with the tag"])
def test_a_mask_follows_its_turned_image(drawn_on):
    stored = np.zeros((20, 40), np.uint8)
    stored[:8, :16] = 1
    image = encode(stored * 255, "JPEG", 6)
    mask = encode(np.rot90(stored, -1) if drawn_on == "upright" else stored, orientation=6 * ("tag" in drawn_on))
    example = MaskDecoder(MaskOptions()).example(image, "a.jpg", mask, "a.png")
    assert example["mask"].shape == (40, 20) and example["mask"].dtype == np.int16
    np.testing.assert_array_equal(example["mask"], example["image"][..., 0] > 127)


def test_a_mask_of_another_size_is_named():
    with pytest.raises(BadFileError, match=r"m\.png: the mask is 2 x 1, but its image a\.png is 8 x 6"):
        MaskDecoder(MaskOptions()).example(flat(), "a.png", encode(row([0, 1])), "m.png")
