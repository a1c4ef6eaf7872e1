import io

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image, ImageOps

from official_ext.data.images import decoding, pixel_rule
from official_ext.data.images.pixel_rule import PixelRule
from official_ext.serving import image_bytes
from tests.data import pictures
from tests.serving.helpers import blocks, encoded

PICTURE = Image.fromarray(blocks(20, 40))
BYTES = [tf.TensorSpec([], tf.string)]
decode = tf.function(image_bytes.decode, BYTES, autograph=False)
orientation = tf.function(image_bytes.orientation, BYTES, autograph=False)


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("endian", "<>")
def test_every_orientation_is_as_pillow_turns_it(form, endian):
    for turn in range(1, 9):
        data = encoded(PICTURE, form, turn, endian)
        np.testing.assert_array_equal(decode(data), ImageOps.exif_transpose(Image.open(io.BytesIO(data))))


MODES = {"JPEG": "RGB L CMYK", "PNG": "RGB RGBA L LA P 1 I;16", "GIF": "P", "BMP": "RGB RGBA L P", "WEBP": "RGB RGBA"}


@pytest.mark.parametrize(("form", "mode"), [(form, mode) for form, modes in MODES.items() for mode in modes.split()])
def test_modes_are_read_as_in_training(form, mode):
    picture = (
        Image.fromarray(blocks(20, 40)[..., 0].astype(np.uint16) * 257) if mode == "I;16" else PICTURE.convert(mode)
    )
    if "A" in mode:
        picture.putalpha(100)
    data = encoded(picture, form)
    np.testing.assert_allclose(decode(data).numpy().astype(int), decoding.decode_image(data, "a"), atol=mode == "CMYK")


@pytest.mark.parametrize("name", pictures.DRAWINGS)
def test_drawings_are_read_as_in_training(name):
    data = pictures.DRAWINGS[name]
    np.testing.assert_array_equal(decode(data), decoding.decode_image(data, "a"))


def test_any_alpha_is_read_as_in_training():
    rng = np.random.default_rng(0)
    for _ in range(60):
        colors = rng.choice([0, 10, 20, 120, 245, 255], (3, 3)).astype(np.uint8)
        alphas, places = rng.choice([0, 0, 90, 255], (3, 1)).astype(np.uint8), rng.integers(0, 3, (6, 8))
        data = encoded(Image.fromarray(np.hstack([colors[rng.integers(0, 3, 3)], alphas])[places]), "PNG")
        np.testing.assert_array_equal(decode(data), decoding.decode_image(data, "a"))


@pytest.mark.parametrize("rule", [PixelRule((7350.0, 7469.0)), PixelRule(is_format_1=True)])
def test_the_pixel_rule_is_that_of_training(rule):
    by_rule = tf.function(lambda data: image_bytes.decode(data, rule), BYTES, autograph=False)
    deep = [pictures.png16(np.dstack([pictures.THERMAL, pictures.THERMAL[::-1]] * 2)[..., :n]) for n in (1, 3, 4)]
    for data in (*deep, pictures.DRAWINGS["RGBA"], pictures.DRAWINGS["GIF"]):
        with pixel_rule.using(rule):
            np.testing.assert_allclose(by_rule(data).numpy().astype(int), decoding.decode_image(data, "a"), atol=1)


def test_a_narrow_16_bit_image_needs_a_range():
    with pytest.raises(tf.errors.InvalidArgumentError, match="pixel_range"):
        decode(pictures.png16(pictures.THERMAL))


def test_an_animated_webp_is_refused():
    data = encoded(PICTURE, "WEBP", save_all=True, append_images=[ImageOps.mirror(PICTURE)])
    with pytest.raises(tf.errors.InvalidArgumentError, match="animated WebP"):
        decode(data)


def test_exif_in_a_comment_is_not_the_images_own():
    exif = Image.Exif()
    exif[0x0112] = 6
    assert orientation(encoded(PICTURE, "JPEG", comment=exif.tobytes())) == 1


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP"])
def test_damaged_headers_give_some_orientation(form):
    rng, whole = np.random.default_rng(0), np.frombuffer(encoded(PICTURE, form, 6), np.uint8)
    start = whole.tobytes().index(b"MM\x00*") - 12
    for _ in range(100):
        data = whole.copy()
        data[start + rng.integers(0, 48, 3)] = rng.integers(0, 256, 3)
        assert 1 <= orientation(data[: rng.integers(start, start + 100)].tobytes()) <= 8
