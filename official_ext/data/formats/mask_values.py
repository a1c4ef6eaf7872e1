"""The numbers that a mask holds, before they are given a meaning."""

import numpy as np
from PIL import Image

from official_ext.data.source import BadFileError


def compact(labels: np.ndarray) -> np.ndarray:
    return labels.astype(np.int16 if labels.max(initial=0) <= np.iinfo(np.int16).max else np.int32)


def classes_in(mask: np.ndarray) -> list[int]:
    # A class must begin a run of equal values somewhere, and those are far fewer than the pixels.
    flat = mask.ravel()
    return np.unique(np.append(flat[:1], flat[1:][flat[1:] != flat[:-1]])).tolist()


def whole_numbers(values: np.ndarray, name: str) -> np.ndarray:
    if values.dtype.kind == "f" and not (np.isfinite(values).all() and np.array_equal(values, np.rint(values))):
        raise BadFileError(name, "the mask has values that are not whole numbers. Save class indices.")
    if values.dtype.itemsize > 2 and values.size and float(values.max()) >= 2**31:
        raise BadFileError(name, f"the mask value {values.max()} is too large to be a class index.")
    return values.astype(np.int32)


def rgb_of(picture: Image.Image) -> np.ndarray:
    return np.asarray(picture.convert("RGBA"))[..., :3]


def is_grey(rgb: np.ndarray) -> bool:
    return bool((rgb[..., 0] == rgb[..., 1]).all() and (rgb[..., 0] == rgb[..., 2]).all())


def numbers(picture: Image.Image, name: str, by_level: bool = False) -> np.ndarray:
    """The grey values, or a palette's indices. With `by_level`, a palette's greys count and not their indices."""
    if picture.format == "JPEG":
        raise BadFileError(name, "a JPEG mask, whose compression alters the labels. Export masks as PNG.")
    if len(picture.getbands()) == 1 and not (by_level and picture.mode == "P"):
        values = whole_numbers(np.asarray(picture), name)
    else:
        rgb = rgb_of(picture)
        if not is_grey(rgb):
            packed = np.unique(rgb @ np.array([1 << 16, 1 << 8, 1])).tolist()
            shown = ", ".join(str(tuple(color.to_bytes(3))) for color in packed[:8]) + ", ..." * (len(packed) > 8)
            raise BadFileError(
                name,
                f"a colour mask, with the colours {shown}. Give a colour table, one [red, green, blue] a class:"
                " task.class_colors, or `colors` in a data YAML.",
            )
        values = rgb[..., 0].astype(np.int32)
    return values
