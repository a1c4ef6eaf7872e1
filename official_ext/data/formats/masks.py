"""Turns a mask file into class indices."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from official_ext.data import images
from official_ext.data.formats import binary_masks, mask_values
from official_ext.data.formats.binary_masks import Foreground
from official_ext.data.formats.class_names import relabel as relabel
from official_ext.data.formats.class_names import table_by_name as table_by_name
from official_ext.data.formats.label_codes import LabelCodes
from official_ext.data.formats.mask_values import classes_in as classes_in
from official_ext.data.formats.mask_values import compact as compact
from official_ext.data.formats.mask_values import whole_numbers as whole_numbers
from official_ext.data.source import UNLABELLED, BadFileError, Example, note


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
    rgb = mask_values.rgb_of(picture)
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
        # The first release's four are always there, as its fingerprints have them.
        options = enumerate(dataclasses.asdict(self.options).items())
        return {**{key: value for at, (key, value) in options if at < 4 or value}, "table": list(self.table)}

    def _by_value(self, picture: Image.Image, name: str) -> np.ndarray:
        values, options = mask_values.numbers(picture, name, self.by_level), self.options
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
        return binary_masks.by_own_values(picture, options.ignore_label, name)

    def decode(self, data: bytes, name: str) -> np.ndarray:
        picture = images.open_picture(data, name)
        return images.turn_upright(compact(self._labels(picture, name)), images.orientation_of(picture))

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

    def load_blank(self, image_path: str, classes: Sequence[str] | None) -> Example:
        """An image with no mask: all of the class called background, or else of what black stands for."""
        image = images.read_image(image_path)
        named = [index for index, name in enumerate(classes or ()) if name.strip("_").lower() in ("background", "bg")]
        black = Image.new("RGB" if self.options.colors else "L", (1, 1))
        label = named[0] if named else self._labels(black, image_path)[0, 0]
        note("images with no mask, read as all background")
        return {"image": image, "mask": compact(np.full(image.shape[:2], label))}

    def load(self, image_path: str, mask_path: str) -> Example:
        return self.example(images.read_bytes(image_path), image_path, images.read_bytes(mask_path), mask_path)
