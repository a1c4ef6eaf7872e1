"""Pictures that 8-bit RGB does not hold as they are."""

import cv2
import numpy as np
import rasterio
from PIL import Image

from tests.data.readers.writers import encode

# Each level from 7,350 to 7,469, eight times.
THERMAL = np.random.default_rng(0).permutation(np.arange(960) // 8 + 7350).reshape(24, 40).astype(np.uint16)
STROKES = np.zeros((24, 40), bool)
STROKES[4:20, 10:14] = STROKES[10:12] = True


def png16(values):
    order = {3: [2, 1, 0], 4: [2, 1, 0, 3]}.get(np.atleast_3d(values).shape[2])
    return cv2.imencode(".png", values[..., order] if order else values)[1].tobytes()


def geotiff(values, names=None, **profile):
    values = np.atleast_3d(values)
    height, width, count = values.shape
    place = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 500_000, 0, -10, 4_000_000)}
    with rasterio.MemoryFile() as file:
        with file.open("GTiff", width, height, count, dtype=values.dtype, **place, **profile) as raster:
            raster.write(values.transpose(2, 0, 1))
            raster.descriptions = names or raster.descriptions
        return file.read()


def drawing(ink=0, ground=0):
    return np.dstack([np.where(STROKES, ink, ground)] * 3 + [STROKES * 255]).astype(np.uint8)


def _with_palette():
    picture = Image.fromarray(STROKES.astype(np.uint8))
    picture.putpalette([0, 0, 0, 1, 1, 1])
    return picture


DRAWINGS = {
    "RGBA": encode(drawing()),
    "white ink": encode(drawing(255, 255)),
    "dark grey ink": encode(drawing(12)),
    "LA": encode(Image.fromarray(drawing()).convert("LA")),
    "palette": encode(_with_palette(), transparency=0),
    "GIF": encode(_with_palette(), "GIF", transparency=0, comment=b"by hand", optimize=False),
    "WebP": encode(drawing(), "WEBP", lossless=True),
    "16 bits": png16(drawing().astype(np.uint16) * 257),
}
