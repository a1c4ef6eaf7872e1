"""Which pixels of a mask are its one foreground class."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from PIL import Image

from official_ext.data.formats.mask_values import classes_in, is_grey, rgb_of, whole_numbers
from official_ext.data.source import UNLABELLED, BadFileError, note

KEY = "task.foreground_from"
LIKE_AN_INDEX = 32
# Inside an object or a class, this share of the pixels equal their neighbours. On a soft edge, far fewer do.
LEAST_FLAT_SHARE = 0.3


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
        f" with several classes, or set {KEY}: 1 if they number objects, 128 if they are soft edges."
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
        levels = [level for level in classes_in(values) if level > 0 and level != self.ignore_label]
        if self.form == "one value" and len(levels) > 1:
            raise _several_values(name, levels)
        if self.form == "soft" and levels and levels[-1] < self.least and picture.format != "JPEG":
            marked = (values > 0) & ~ignored
            if flat_pixels(values, marked) > LEAST_FLAT_SHARE * marked.sum():
                raise BadFileError(
                    name,
                    f"its foreground has the values {levels[:6]}, which the cut at {self.least} for this data's"
                    f" soft edges would erase. Save all masks on one scale, or set {KEY}.",
                )
        note("masks with soft edges, cut at half", self.form == "soft" and len(levels) > 1)
        note("binary masks where 255 was ignored", self.ignore_label == 255 and bool(ignored.any()))
        return np.where(ignored, UNLABELLED, values >= self.least)


def by_own_values(picture: Image.Image, ignore_label: int | None, name: str) -> np.ndarray:
    """For a mask that is read with no rule of its data set: by a run of the first release, or by a plug-in."""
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
