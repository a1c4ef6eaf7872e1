import io
import struct
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from official_ext.data.images import decoding
from official_ext.data.source import BadFileError, collecting_notes
from tests.data.readers.writers import encode, write

RED = Image.new("RGB", (8, 6), (255, 0, 0))
NOISE = np.random.default_rng(0).integers(0, 256, (20, 40, 3), np.uint8)
# 96 x 64 as stored: red and green above blue and white. Its orientation is 6.
HEIC = (Path(__file__).parents[1] / "fixtures/quarters_turned.heic").read_bytes()
MP4_START = b"\0\0\0\x10ftypisom\0\0\2\0"


def chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def raw_png(width, height, depth, rows):
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


@pytest.mark.parametrize(
    "data",
    [
        *(encode(RED, kind) for kind in ("PNG", "JPEG", "GIF", "WEBP", "BMP", "TIFF", "PPM")),
        encode(RED.convert("RGBA")),
        encode(RED.convert("CMYK"), "JPEG"),
        encode(RED.convert("CMYK"), "TIFF"),
        encode(RED.convert("P")),
        encode(RED.convert("P"), transparency=b"\x80\xff"),
        encode(RED, "JPEG", progressive=True),
        encode(RED, "GIF", save_all=True, append_images=[Image.new("RGB", (8, 6))]),
        raw_png(8, 6, 16, (b"\0" + b"\xff\xff\0\0\0\0" * 8) * 6),
    ],
    ids=lambda data: "",
)
def test_red_stays_red(data):
    image = decoding.decode_image(data, "a.jpg")
    assert image.shape == (6, 8, 3) and image.dtype == np.uint8 and image.flags.writeable
    np.testing.assert_allclose(image, np.asarray(RED), atol=3)


@pytest.mark.parametrize(
    ("picture", "kind", "level"),
    [
        (Image.new("L", (8, 6), 100), "PNG", 100),
        (Image.new("LA", (8, 6), (100, 255)), "PNG", 100),
        (Image.new("1", (8, 6), 1), "PNG", 255),
        (Image.new("I;16", (8, 6), 100 * 257), "PNG", 100),
        (Image.new("F", (8, 6), 0.2), "TIFF", 51),
    ],
)
def test_grey_keeps_its_level(picture, kind, level):
    np.testing.assert_array_equal(decoding.decode_image(encode(picture, kind), "a"), np.full((6, 8, 3), level))


def test_wrong_and_upper_case_extensions_are_counted(tmp_path):
    with collecting_notes() as notes:
        for name, kind in (("a.jpg", "GIF"), ("b.jpg", "WEBP"), ("c.JPG", "JPEG"), ("d.jpeg", "JPEG")):
            decoding.read_image(write(tmp_path / name, encode(RED, kind)))
    assert notes["images whose extension names another format"] == 2
    assert notes["images with an upper-case extension"] == 1


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied_as_pillow_applies_it(kind, orientation):
    data = encode(NOISE, kind, orientation)
    image = decoding.decode_image(data, "a")
    assert image.shape[:2] == ((40, 20) if orientation > 4 else (20, 40))
    np.testing.assert_array_equal(image, ImageOps.exif_transpose(Image.open(io.BytesIO(data))))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (encode(NOISE, "JPEG")[:800], "broken"),
        (encode(NOISE)[:1000], "broken"),
        (b"<html>404</html>", "not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n", "not an image"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (HEIC[:400], "broken HEIC"),
        (MP4_START + b"\0\0\1\0mdat", "broken video"),
        (MP4_START + b"\0\0\0\x08moov", "a video, not an image"),
        (encode(Image.new("F", (2, 2), 4000.0), "TIFF"), "outside 0 to 1"),
        # These hold no pixels, so only a refusal from the header can give this message.
        (raw_png(9000, 9000, 8, b""), "80,000,000 pixels"),
        (raw_png(60000, 60000, 8, b""), "80,000,000 pixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_named(tmp_path, data, cause):
    with pytest.raises(BadFileError, match=rf"bad\.jpg: .*{cause}"):
        decoding.read_image(write(tmp_path / "bad.jpg", data))


def test_heic_is_turned_once_or_its_extra_is_named(monkeypatch):
    image = decoding.decode_image(HEIC, "IMG_1.HEIC")
    assert image.shape == (96, 64, 3)
    np.testing.assert_allclose(image[24::48, 16::32], [[[0, 0, 255], [255, 0, 0]], [[255] * 3, [0, 255, 0]]], atol=8)
    monkeypatch.setitem(sys.modules, "pi_heif", None)
    with pytest.raises(BadFileError, match=r"IMG_1.HEIC: .*pip install pi-heif"):
        decoding.decode_image(HEIC, "IMG_1.HEIC")


def test_further_frames_are_counted_but_overviews_are_not():
    with collecting_notes() as notes:
        for kind in ("TIFF", "GIF", "PNG", "WEBP", "MPO"):
            decoding.decode_image(encode(RED, kind, save_all=True, append_images=[Image.new("RGB", (8, 6))]), "a")
        decoding.decode_image(encode(RED, "TIFF", save_all=True, append_images=[RED], tiffinfo={254: 1}), "a")
    assert notes["images of several frames or pages, read as their first"] == 4


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(BadFileError, match=r"gone\.jpg: cannot be read"):
        decoding.read_image(tmp_path / "gone.jpg")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_damage_gives_an_image_or_a_named_error(kind):
    random, refused = np.random.default_rng(1), 0
    for _ in range(40):
        data = np.frombuffer(encode(NOISE, kind, 6), np.uint8).copy()
        data[random.integers(12, 200, 3)] = random.integers(0, 256, 3)
        try:
            assert decoding.decode_image(data.tobytes(), "a").shape[2] == 3
        except BadFileError:
            refused += 1
    assert refused
