"""Decodes a mask image to class indices: by its values, by its colours, or as one foreground."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from official_ext.common import display
from official_ext.data.images import decoding
from official_ext.data.readers.parsers.class_names import relabel, table_by_name
from official_ext.data.readers.parsers.label_codes import LabelCodes
from official_ext.data.source import UNLABELLED, BadFileError, Example, note

FOREGROUND_KEY = "task.foreground_from"
LIKE_AN_INDEX = 32
# Inside an object or a class, this share of the pixels equal their neighbours. On a soft edge, far fewer do.
LEAST_FLAT_SHARE = 0.3


def compact(labels: np.ndarray) -> np.ndarray:
    return labels.astype(np.int16 if labels.max(initial=0) <= np.iinfo(np.int16).max else np.int32)


def unique_values(mask: np.ndarray) -> list[int]:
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


def pixel_values(picture: Image.Image, name: str, by_level: bool = False) -> np.ndarray:
    """The grey values, or a palette's indices. With `by_level`, a palette's greys count and not their indices."""
    if picture.format == "JPEG":
        raise BadFileError(name, "a JPEG mask, whose compression alters the labels. Export masks as PNG.")
    if len(picture.getbands()) == 1 and not (by_level and picture.mode == "P"):
        values = whole_numbers(np.asarray(picture), name)
    else:
        rgb = rgb_of(picture)
        if not is_grey(rgb):
            packed = np.unique(rgb @ np.array([1 << 16, 1 << 8, 1])).tolist()
            shown = display.some_names([tuple(color.to_bytes(3)) for color in packed[:9]], 8, is_partial=True)
            raise BadFileError(
                name,
                f"a colour mask, with the colours {shown}. Give a colour table, one [red, green, blue] a class:"
                " task.class_colors, or `colors` in a data YAML.",
            )
        values = rgb[..., 0].astype(np.int32)
    return values


def brightness(picture: Image.Image, name: str) -> np.ndarray:
    """One number a pixel, larger for the foreground."""
    if picture.mode == "F":
        values = np.asarray(picture)
        return np.rint(values * 255).astype(np.int32) if values.max() <= 1 else whole_numbers(values, name)
    if picture.mode == "P":
        index, rgb = np.asarray(picture), rgb_of(picture)
        # An optimiser's palette holds grey levels in any order; a labelling tool's holds classes.
        is_levels = is_grey(rgb) and len(np.unique(rgb[..., 0])) == len(np.unique(index))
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


def are_indices(levels: Sequence[int]) -> bool:
    """Whether several sorted values are class indices, perhaps with 255 for "ignore", not a soft edge."""
    rest = [level for level in levels if level != 255]
    return rest[-1] < LIKE_AN_INDEX and (len(rest) == len(levels) or rest == list(range(1, len(rest) + 1)))


def flat_pixels(values: np.ndarray, among: np.ndarray) -> int:
    """How many of the chosen pixels equal both the one to their right and the one below."""
    corner = values[:-1, :-1]
    return int(np.count_nonzero(among[:-1, :-1] & (corner == values[:-1, 1:]) & (corner == values[1:, :-1])))


def _several_values(name: str, levels: Sequence[int]) -> BadFileError:
    return BadFileError(
        name,
        f"the mask has the values {list(levels[:6])}, but a binary mask has one foreground value. Use an experiment"
        f" with several classes, or set {FOREGROUND_KEY}: 1 if they number objects, 128 if they are soft edges."
        + " task.ignore_label=255 sets 255 aside."
        * (255 in levels),
    )


@dataclasses.dataclass(frozen=True)
class Foreground:
    """One data set's rule.

    Attributes:
        least: The least value that is foreground.
        ignore_label: The value of pixels with no label.
        form: `one value` in each mask, `soft` edges, numbered `objects`, or `given` by the user.
    """

    least: int
    ignore_label: int | None
    form: str

    def __str__(self) -> str:
        why = {"soft": ", as the edges are soft", "objects": ", as they number objects"}.get(self.form, "")
        ignored = "" if self.ignore_label is None else f"; {self.ignore_label} has no label"
        return f"mask values from {self.least} up are foreground{why}{ignored}"

    def apply(self, picture: Image.Image, name: str) -> np.ndarray:
        values = brightness(picture, name)
        if picture.mode == "1":
            return values
        ignored = (values < 0) | (values == self.ignore_label)
        levels = [level for level in unique_values(values) if level > 0 and level != self.ignore_label]
        if self.form == "one value" and len(levels) > 1:
            raise _several_values(name, levels)
        if self.form == "soft" and levels and levels[-1] < self.least and picture.format != "JPEG":
            marked = (values > 0) & ~ignored
            if flat_pixels(values, marked) > LEAST_FLAT_SHARE * marked.sum():
                raise BadFileError(
                    name,
                    f"its foreground has the values {levels[:6]}, which the cut at {self.least} for this data's"
                    f" soft edges would erase. Save all masks on one scale, or set {FOREGROUND_KEY}.",
                )
        note("masks with soft edges, cut at half", self.form == "soft" and len(levels) > 1)
        note("binary masks where 255 was ignored", self.ignore_label == 255 and bool(ignored.any()))
        return np.where(ignored, UNLABELLED, values >= self.least)


def _foreground_of_one_mask(picture: Image.Image, ignore_label: int | None, name: str) -> np.ndarray:
    """For a mask that is read with no rule of its data set: by a run of format 1, or by a plug-in."""
    values = brightness(picture, name)
    ignored = values < 0
    if ignore_label not in (None, 255):
        ignored |= values == ignore_label
    levels = np.unique(values[~ignored & (values > 0)]).tolist()
    lossy = picture.format == "JPEG"
    if levels == [1, 255] and ignore_label == 255 and not lossy:
        note("binary masks where 255 was ignored")
        ignored |= values == 255
        cut = 0
    elif len(levels) <= 1:
        cut = 0
    elif are_indices(levels) and not lossy:
        raise _several_values(name, levels)
    else:
        note("masks with soft edges, cut at half")
        cut = 127 if levels[-1] <= 255 else 32767
    return np.where(ignored, UNLABELLED, values > cut)


@dataclasses.dataclass(frozen=True)
class MaskOptions:
    """How masks are to be read.

    Attributes:
        binary: Whether there is one foreground class. Then 255 is foreground and soft edges are cut at half.
        ignore_label: The mask value of pixels that have no label.
        colors: The colour of each class, in index order, for colour masks.
        ignore_color: The colour of pixels that have no label.
        more_ignore_colors: Further such colours.
        class_values: The mask value of each class, in index order, where the config gives them.
        foreground_from: The least value that is foreground in a binary mask, where the config gives it.
    """

    binary: bool = False
    ignore_label: int | None = 255
    colors: tuple[tuple[int, int, int], ...] = ()
    ignore_color: tuple[int, int, int] | None = None
    more_ignore_colors: tuple[tuple[int, int, int], ...] = ()
    class_values: tuple[int, ...] = ()
    foreground_from: int | None = None

    @property
    def given_foreground(self) -> Foreground:
        return Foreground(self.foreground_from or 1, self.ignore_label, "given")


def _by_color(picture: Image.Image, options: MaskOptions, stray_share: float, name: str) -> np.ndarray:
    rgb = rgb_of(picture)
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
    if strange.mean() > stray_share:
        values, counts = np.unique(packed[strange], return_counts=True)
        common = values[np.argsort(-counts, kind="stable")[:3]].tolist()
        shown = ", ".join(str((value >> 16, value >> 8 & 255, value & 255)) for value in common)
        more = f" and {len(values) - 3} more" if len(values) > 3 else ""
        raise BadFileError(
            name, f"the colour {shown}{more} is not in the colour table. Add it, or repaint those pixels."
        )
    note("pixels of no class's colour, left unlabelled", strange.sum())
    return np.where(strange, UNLABELLED, labels)


@dataclasses.dataclass(frozen=True)
class MaskDecoder:
    """Reads one data set's masks.

    Attributes:
        options: The user's settings.
        table: The class index for each mask value, where they differ; text is the reason to refuse a value.
        codes: The data set's mapping from values to classes. With neither it nor `foreground`, each mask is
            read by the options and its own values.
        foreground: The data set's rule for binary masks.
        by_level: Whether a palette mask's values are its grey levels.
        void_value: A published data set's value for no label, besides the ignore label.
        stray_share: The share of a colour mask that may have other colours. Those pixels have no label.
    """

    options: MaskOptions
    table: tuple[int | str, ...] = ()
    codes: LabelCodes | None = None
    foreground: Foreground | None = None
    by_level: bool = False
    stray_share: float = 0.0
    void_value: int | None = None

    @classmethod
    def by_name(cls, options: MaskOptions, names: Sequence[str] | None, classes: Sequence[str] | None) -> "MaskDecoder":
        """A decoder for masks whose values index `names`, which gives indices into `classes`."""
        return cls(options, () if options.binary else table_by_name(names, classes))

    @property
    def settings(self) -> dict[str, Any]:
        # The fingerprints of stored runs hold the first four even at their defaults.
        options = enumerate(dataclasses.asdict(self.options).items())
        return {**{key: value for at, (key, value) in options if at < 4 or value}, "table": list(self.table)}

    def _by_value(self, picture: Image.Image, name: str) -> np.ndarray:
        values, options = pixel_values(picture, name, self.by_level), self.options
        if self.void_value is not None:
            values = np.where(values == self.void_value, UNLABELLED, values)
        if self.codes:
            return self.codes.apply(values, name)
        if options.class_values:  # They are in the order of the run's classes.
            return LabelCodes(None, options.class_values, options.ignore_label).apply(values, name)
        labels = LabelCodes(ignore_label=options.ignore_label).apply(values, name)
        if options.ignore_label == 255 and labels.min() < 0 >= labels.max():
            note("masks of only 0 and the ignore label 255 (if 255 is foreground, use a binary experiment)")
        return relabel(labels, self.table, name)

    def _labels(self, picture: Image.Image, name: str) -> np.ndarray:
        options = self.options
        holds_indices = len(picture.getbands()) == 1 and picture.mode != "P"
        if options.colors and (not holds_indices or all(len(set(color)) == 1 for color in options.colors)):
            return relabel(_by_color(picture, options, self.stray_share, name), self.table, name)
        if not options.binary or self.codes or options.class_values:
            return self._by_value(picture, name)
        if rule := self.foreground or (options.foreground_from and options.given_foreground):
            return rule.apply(picture, name)
        return _foreground_of_one_mask(picture, options.ignore_label, name)

    def decode(self, data: bytes, name: str) -> np.ndarray:
        picture = decoding.open_picture(data, name)
        return decoding.turn_upright(compact(self._labels(picture, name)), decoding.orientation_of(picture))

    def example(self, image_data: bytes, image_name: str, mask_data: bytes, mask_name: str) -> Example:
        image, orientation = decoding.decode_oriented(image_data, image_name)
        mask = self.decode(mask_data, mask_name)
        if mask.shape != image.shape[:2]:
            turned = decoding.turn_upright(mask, orientation)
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
        return unique_values(self.decode(decoding.read_bytes(mask_path), mask_path))

    def load_blank(self, image_path: str, classes: Sequence[str] | None) -> Example:
        """An image with no mask: all of the class called background, or else of what black stands for."""
        image = decoding.read_image(image_path)
        named = [index for index, name in enumerate(classes or ()) if name.strip("_").lower() in ("background", "bg")]
        black = Image.new("RGB" if self.options.colors else "L", (1, 1))
        label = named[0] if named else self._labels(black, image_path)[0, 0]
        note("images with no mask, read as all background")
        return {"image": image, "mask": compact(np.full(image.shape[:2], label))}

    def load(self, image_path: str, mask_path: str) -> Example:
        return self.example(decoding.read_bytes(image_path), image_path, decoding.read_bytes(mask_path), mask_path)
