"""Drawings that lie in an image's alpha, and that dropping it would erase. serving/image_bytes.py does the same."""

import numpy as np
from PIL import Image

from official_ext.data.source import note

# Colours this near are one. A drawing has at least this share of its strokes in the colour of its clear ground.
TOLERANCE, LEAST_SHARE = 16, 0.1
GREY = 128

ERASED = "drawings on a transparent ground whose strokes are erased with the alpha"
_FLATTENED = "drawings in alpha, laid on a ground that shows them"
_DROPPED = "images with transparent pixels, read without their alpha"
_GEOTIFF_TAGS = (33922, 34264)


def alpha_of(picture: Image.Image) -> np.ndarray | None:
    """None for a GeoTIFF too, whose alpha marks gaps or holds a band."""
    has_alpha = picture.mode in ("RGBA", "LA", "PA") or (picture.mode == "P" and picture.has_transparency_data)
    if not has_alpha or any(tag in getattr(picture, "tag_v2", ()) for tag in _GEOTIFF_TAGS):
        return None
    return np.asarray((picture.convert("RGBA") if picture.mode == "P" else picture).getchannel("A"))


def _share_near(colors: np.ndarray, color: np.ndarray | int) -> float:
    return float((np.abs(colors.astype(np.int16) - color).max(axis=1) <= TOLERANCE).mean())


def flatten_drawing(colors: np.ndarray, alpha: np.ndarray) -> np.ndarray | None:
    """A drawing as RGB, on a ground that shows its strokes. None for an image that its colours alone show."""
    clearest = alpha.min()
    if clearest == alpha.max():
        return None
    ground = colors[alpha == clearest]
    if np.ptp(ground, axis=0).max() > TOLERANCE:
        return None
    color, strokes = ground.min(axis=0), colors[alpha > clearest]
    # An alpha that is nowhere clear may be a fourth band, such as near infrared.
    if _share_near(strokes, color) < (1 if clearest else LEAST_SHARE):
        return None
    paper = 255 if color.mean() < GREY else 0
    if _share_near(strokes, paper) >= LEAST_SHARE:
        paper = GREY
    weight = alpha[..., None].astype(np.uint16)
    return ((colors * weight + paper * (255 - weight) + 127) // 255).astype(np.uint8)


def flatten(colors: np.ndarray, alpha: np.ndarray | None) -> np.ndarray:
    """A drawing on its ground, and any other image without its alpha. Both are counted."""
    if alpha is None or alpha.min() == 255:
        return colors
    drawing = flatten_drawing(colors, alpha)
    note(_DROPPED if drawing is None else _FLATTENED)
    return colors if drawing is None else drawing
