"""One image's boxes as a file gives them, and the checks that every format shares."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from official_ext.data import images
from official_ext.data.readers.parsers import class_names, missing_labels
from official_ext.data.source import BadFileError, Example, Problem, note, note_correction

# In pixels: an overhang smaller than this is a rounded decimal, not worth a mention.
_ROUNDING = 0.01
# A fraction further than this outside 0 to 1 is not a slip of the mouse.
_FRACTION_SLACK = 0.5
# Resizing rounds the sides, which alters the proportions by up to this much.
_PROPORTION_SLACK = 0.02
# The one class of data whose objects were given none.
UNNAMED_CLASS = "object"


@dataclasses.dataclass(frozen=True, slots=True)
class Box:
    """A box as written. `corners` is left, top, right, bottom."""

    name: str
    corners: tuple[float, float, float, float]
    is_crowd: bool = False
    area: float | None = None


@dataclasses.dataclass(frozen=True, slots=True)
class Truth:
    """The boxes of one image.

    Attributes:
        file: Where they were written, for messages.
        boxes: The boxes.
        in_fractions: Whether corners are fractions of the image, not pixels.
        size: The width and height that the file says the image has.
        may_be_resized: Whether the labels scale with the image, so that only the proportions of `size` must hold.
        image: The encoded image, where the label file holds it.
    """

    file: str
    boxes: Sequence[Box] = ()
    in_fractions: bool = False
    size: tuple[float, float] | None = None
    may_be_resized: bool = False
    image: bytes = b""


@dataclasses.dataclass
class Part:
    """One split of a folder format: each image with what reads its boxes, and the files that they are in.

    Attributes:
        unlabelled: Those of the images that may not have been labelled yet.
    """

    images: list[tuple[str, Callable[[], Truth]]] = dataclasses.field(default_factory=list)
    label_files: list[str] = dataclasses.field(default_factory=list)
    problems: list[Problem] = dataclasses.field(default_factory=list)
    unlabelled: list[str] = dataclasses.field(default_factory=list)

    def extend(self, other: "Part") -> None:
        self.images += other.images
        self.label_files += other.label_files
        self.problems += other.problems
        self.unlabelled += other.unlabelled


@dataclasses.dataclass
class Dataset:
    """What a folder format found.

    Attributes:
        ids: The classes in order, each with the user's id if it has one.
        settings: What alters the examples besides the files and the classes.
        left_out: The reason for each file that is not read.
        lack: What the unlabelled images lack, for messages.
        usual_share: Up to this share of a split, they are taken for background.
        corrections: As in `Source`.
    """

    layout: str
    parts: dict[str, Part]
    ids: Mapping[str, int | str | None]
    warnings: list[str] = dataclasses.field(default_factory=list)
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    left_out: dict[str, str] = dataclasses.field(default_factory=dict)
    lack: str = "no label file"
    usual_share: float = missing_labels.USUAL_SHARE
    corrections: list[str] = dataclasses.field(default_factory=list)


def no_label_file() -> Truth:
    note("images with no label file, taken to hold no objects")
    return Truth("")


def not_listed() -> Truth:
    note("images that the annotations do not list, taken to hold no objects")
    return Truth("")


def _turned(fractions: np.ndarray, orientation: int) -> np.ndarray:
    swap, flip_rows, flip_columns = images.TURNS[orientation]
    left, top, right, bottom = fractions.T
    if swap:
        left, top, right, bottom = top, left, bottom, right
    if flip_rows:
        top, bottom = 1 - bottom, 1 - top
    if flip_columns:
        left, right = 1 - right, 1 - left
    return np.stack([left, top, right, bottom], axis=1)


def require_known(truth: Truth, index: Mapping[str, int]) -> None:
    for box in truth.boxes:
        if box.name not in index:
            raise BadFileError(truth.file, class_names.unknown(box.name, index))


def checked_corners(truth: Truth, image_name: str) -> np.ndarray:
    """The corners as written, [boxes, 4]."""
    corners = np.array([box.corners for box in truth.boxes], np.float64).reshape(-1, 4)
    wrong = ~np.isfinite(corners).all(axis=1) | (corners[:, 2:] < corners[:, :2]).any(axis=1)
    if wrong.any():
        raise BadFileError(
            truth.file,
            f"the box {corners[wrong][0].tolist()} (left, top, right, bottom) of {image_name} has a "
            "negative size or is not finite. Correct it.",
        )
    if not len(corners):
        return corners
    if truth.in_fractions and np.abs(corners - 0.5).max() > 0.5 + _FRACTION_SLACK:
        raise BadFileError(truth.file, "has boxes far outside 0 to 1. Divide pixel values by the image's size.")
    if not truth.in_fractions and corners.max() <= 1 and (corners % 1).any():
        message = f"the boxes of {image_name} are all within one pixel. Give them in pixels, not as fractions."
        raise BadFileError(truth.file, message)
    return corners


def is_on_stored_pixels(truth: Truth, size: tuple[int, int], orientation: int, image_name: str) -> bool:
    """Whether the labels were drawn before the image was turned upright to `size`. Refuses any other size."""
    if truth.size is None or truth.size == size:
        return False
    if truth.size == size[::-1] and images.TURNS[orientation][0]:
        note("images whose boxes were turned upright with them")
        return True
    stretch = truth.size[0] * size[1] / (truth.size[1] * size[0]) if truth.may_be_resized else 0
    if not truth.in_fractions and abs(stretch - 1) > _PROPORTION_SLACK:
        raise BadFileError(
            truth.file,
            f"says that {image_name} is {truth.size[0]:g} x {truth.size[1]:g}, but it is {size[0]} x "
            f"{size[1]}. If the image was resized or turned, do the same to its boxes; "
            "then correct the size.",
        )
    return False


def _fractions(truth: Truth, size: tuple[int, int], orientation: int, image_name: str) -> np.ndarray:
    """The corners as fractions of the upright image, which is `size` wide and high."""
    corners = checked_corners(truth, image_name)
    if not len(corners):
        return corners
    on_stored_pixels = is_on_stored_pixels(truth, size, orientation, image_name)
    if not truth.in_fractions:
        corners = corners / np.array((truth.size or size) * 2)
    return _turned(corners, orientation) if on_stored_pixels else corners


def _without_repeats(truth: Truth) -> Truth:
    """No model can find one object twice, so a second copy of a box would count as a miss."""
    distinct: dict[object, Box] = {}
    for box in truth.boxes:
        distinct.setdefault((box.name, *box.corners, box.is_crowd), box)
    note_correction("boxes listed twice, read once", len(truth.boxes) - len(distinct))
    return dataclasses.replace(truth, boxes=list(distinct.values()))


def example(data: bytes, name: str, truth: Truth, index: Mapping[str, int]) -> Example:
    """An encoded image and its boxes as an example. `index` gives each class name's number."""
    require_known(truth, index)
    truth = _without_repeats(truth)
    image, orientation = images.decode_oriented(data, name)
    height, width = image.shape[:2]
    written = _fractions(truth, (width, height), orientation, name)
    clipped = written.clip(0, 1)
    boxes = clipped[:, [1, 0, 3, 2]].astype(np.float32)
    kept = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
    had_area = (written[:, 2:] > written[:, :2]).all(axis=1)
    overhang = np.abs(written - clipped) * [width, height, width, height]
    note("boxes with no area, dropped", (~had_area).sum())
    note("boxes outside the image, dropped", (had_area & ~kept).sum())
    note("boxes clipped to the image", (kept & (overhang > _ROUNDING).any(axis=1)).sum())
    measured = (clipped[:, 2:] - clipped[:, :2]).prod(axis=1) * width * height
    areas = [box.area if box.area and box.area > 0 else area for box, area in zip(truth.boxes, measured, strict=True)]
    return {
        "image": image,
        "boxes": boxes[kept],
        "classes": np.array([index[box.name] for box in truth.boxes], np.int64)[kept],
        "is_crowd": np.array([box.is_crowd for box in truth.boxes], bool)[kept],
        "area": np.array(areas, np.float32)[kept],
    }
