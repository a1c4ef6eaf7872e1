"""Turns a mask file into class indices."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from official_ext.data import images
from official_ext.data.formats.class_names import relabel as relabel
from official_ext.data.formats.class_names import table_by_name as table_by_name
from official_ext.data.source import UNLABELLED, BadFileError, Example, note

_LIKE_AN_INDEX = 32


@dataclasses.dataclass(frozen=True)
class MaskOptions:
    """How masks are to be read.

    Attributes:
        binary: Whether there is one foreground class. Then 255 is foreground and soft edges are cut at half.
        ignore_label: The mask value of pixels that have no label.
        colors: The colour of each class, in index order, for colour masks.
        ignore_color: The colour of pixels that have no label.
        more_ignore_colors: Further such colours.
    """

    binary: bool = False
    ignore_label: int | None = 255
    colors: tuple[tuple[int, int, int], ...] = ()
    ignore_color: tuple[int, int, int] | None = None
    more_ignore_colors: tuple[tuple[int, int, int], ...] = ()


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


def _rgb(picture: Image.Image) -> np.ndarray:
    return np.asarray(picture.convert("RGBA"))[..., :3]


def _is_grey(rgb: np.ndarray) -> bool:
    return bool((rgb[..., 0] == rgb[..., 1]).all() and (rgb[..., 0] == rgb[..., 2]).all())


def _by_color(picture: Image.Image, options: MaskOptions, name: str) -> np.ndarray:
    rgb = _rgb(picture)
    weights = np.array([1 << 16, 1 << 8, 1], np.int32)
    packed = rgb @ weights
    unknown = UNLABELLED - 1
    labels = np.full(packed.shape, unknown, np.int32)
    if picture.mode in ("P", "L") and options.ignore_label is not None:
        labels[np.asarray(picture) == options.ignore_label] = UNLABELLED
    for index, color in enumerate(options.colors):
        labels[packed == np.dot(color, weights)] = index
    for color in filter(None, (options.ignore_color, *options.more_ignore_colors)):
        labels[packed == np.dot(color, weights)] = UNLABELLED
    strange = labels == unknown
    if strange.any():
        values, counts = np.unique(packed[strange], return_counts=True)
        common = values[np.argsort(-counts, kind="stable")[:3]].tolist()
        shown = ", ".join(str((value >> 16, value >> 8 & 255, value & 255)) for value in common)
        more = f" and {len(values) - 3} more" if len(values) > 3 else ""
        raise BadFileError(
            name, f"the colour {shown}{more} is not in the colour table. Add it, or repaint those pixels."
        )
    return labels


def _by_value(picture: Image.Image, options: MaskOptions, name: str) -> np.ndarray:
    if picture.format == "JPEG":
        raise BadFileError(name, "a JPEG mask, whose compression alters the labels. Export masks as PNG.")
    if len(picture.getbands()) == 1:
        values = whole_numbers(np.asarray(picture), name)
    else:
        rgb = _rgb(picture)
        if not _is_grey(rgb):
            color = rgb[rgb.max(axis=2) != rgb.min(axis=2)][0].tolist()
            raise BadFileError(
                name,
                f"a colour mask, with colours such as {tuple(color)}. "
                "Give a colour table (`colors`: one [red, green, blue] a class) in the config or data YAML.",
            )
        values = rgb[..., 0].astype(np.int32)
    ignored = values < 0
    if options.ignore_label is not None:
        ignored |= values == options.ignore_label
    if options.ignore_label == 255 and ignored.any() and not values[~ignored].any():
        note("masks of only 0 and the ignore label 255 (if 255 is foreground, use a binary experiment)")
    return np.where(ignored, UNLABELLED, values)


def _brightness(picture: Image.Image, name: str) -> np.ndarray:
    """One number a pixel, larger for the foreground."""
    if picture.mode == "F":
        values = np.asarray(picture)
        return np.rint(values * 255).astype(np.int32) if values.max() <= 1 else whole_numbers(values, name)
    if picture.mode == "P":
        index, rgb = np.asarray(picture), _rgb(picture)
        # An optimiser's palette holds grey levels in any order; a labelling tool's holds classes.
        is_levels = _is_grey(rgb) and len(np.unique(rgb[..., 0])) == len(np.unique(index))
        return (rgb[..., 0] if is_levels else index).astype(np.int32)
    if len(picture.getbands()) == 1:
        return np.asarray(picture).astype(np.int32)
    rgba = np.asarray(picture.convert("RGBA")).astype(np.int32)
    bright, alpha = rgba[..., :3].max(axis=2), rgba[..., 3]
    strong = rgba[(bright > 127) & (alpha > 0), :3]
    if len(strong) and np.ptp(strong / strong.max(axis=1, keepdims=True), axis=0).max() > 0.5:
        raise BadFileError(name, "the mask has several colours. Give a colour table (`colors`) of two.")
    if np.ptp(alpha) and not np.ptp(bright):
        return alpha
    return np.where(alpha > 0, bright, 0) if np.ptp(alpha) else bright


def _are_indices(levels: Sequence[int]) -> bool:
    """Whether several sorted values are class indices, perhaps with 255 for "ignore", not a soft edge."""
    rest = [level for level in levels if level != 255]
    return rest[-1] < _LIKE_AN_INDEX and (len(rest) == len(levels) or rest == list(range(1, len(rest) + 1)))


def _binary(picture: Image.Image, options: MaskOptions, name: str) -> np.ndarray:
    values = _brightness(picture, name)
    ignored = values < 0
    if options.ignore_label not in (None, 255):
        ignored |= values == options.ignore_label
    levels = np.unique(values[~ignored & (values > 0)]).tolist()
    lossy = picture.format == "JPEG"
    if levels == [1, 255] and options.ignore_label == 255 and not lossy:
        note("binary masks of 0, 1 and 255, where 255 was ignored")
        ignored |= values == 255
        cut = 0
    elif len(levels) <= 1:
        cut = 0
    elif _are_indices(levels) and not lossy:
        raise BadFileError(
            name,
            f"the mask has the values {levels[:6]}, but a binary mask has one foreground value. "
            "Use an experiment with several classes, or merge them.",
        )
    else:
        note("masks with soft edges, cut at half")
        cut = 127 if levels[-1] <= 255 else 32767
    return np.where(ignored, UNLABELLED, values > cut)


@dataclasses.dataclass(frozen=True)
class MaskDecoder:
    """Reads one data set's masks.

    Attributes:
        options: The user's settings.
        table: The class index for each mask value, where they differ; text is the reason to refuse a value.
    """

    options: MaskOptions
    table: tuple[int | str, ...] = ()

    @classmethod
    def by_name(cls, options: MaskOptions, names: Sequence[str] | None, classes: Sequence[str] | None) -> "MaskDecoder":
        """A decoder for masks whose values index `names`, which gives indices into `classes`."""
        return cls(options, () if options.binary else table_by_name(names, classes))

    @property
    def settings(self) -> dict[str, Any]:
        # The first release's four are always there, as its fingerprints have them.
        options = enumerate(dataclasses.asdict(self.options).items())
        return {**{key: value for at, (key, value) in options if at < 4 or value}, "table": list(self.table)}

    def decode(self, data: bytes, name: str) -> np.ndarray:
        picture = images.open_picture(data, name)
        colors = self.options.colors
        holds_indices = len(picture.getbands()) == 1 and picture.mode != "P"
        if colors and (not holds_indices or all(len(set(color)) == 1 for color in colors)):
            labels = _by_color(picture, self.options, name)
        elif self.options.binary:
            labels = _binary(picture, self.options, name)
        else:
            labels = _by_value(picture, self.options, name)
        return images.turn_upright(compact(relabel(labels, self.table, name)), images.orientation_of(picture))

    def example(self, image_data: bytes, image_name: str, mask_data: bytes, mask_name: str) -> Example:
        image, orientation = images.decode_oriented(image_data, image_name)
        mask = self.decode(mask_data, mask_name)
        if mask.shape != image.shape[:2]:
            turned = images.turn_upright(mask, orientation)
            if turned.shape != image.shape[:2]:
                raise BadFileError(
                    mask_name,
                    f"the mask is {mask.shape[1]} x {mask.shape[0]}, but its image {image_name} is "
                    f"{image.shape[1]} x {image.shape[0]}. Give them one size.",
                )
            note("masks turned upright with their images")
            mask = turned
        return {"image": image, "mask": mask}

    def classes_in(self, mask_path: str) -> list[int]:
        return classes_in(self.decode(images.read_bytes(mask_path), mask_path))

    def load(self, image_path: str, mask_path: str) -> Example:
        return self.example(images.read_bytes(image_path), image_path, images.read_bytes(mask_path), mask_path)
