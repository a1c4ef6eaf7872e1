"""What all of a data set's masks hold, gathered once so that one rule can be chosen for them."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from PIL import Image

from official_ext.common.logs import progress_bar
from official_ext.data import images, threads
from official_ext.data.formats import binary_masks, mask_values
from official_ext.data.source import BadFileError

# Gives a mask's bytes and its name.
Mask = Callable[[], tuple[bytes, str]]

_MOST_VALUES = 1 << 16


@dataclasses.dataclass
class _Facts:
    """One mask. `colors` has those of a palette's entries that are in use, by index."""

    name: str
    values: list[int]
    colors: dict[int, tuple[int, ...]]
    is_lossy: bool
    between: int = 0
    flat: int = 0


def _palette(picture: Image.Image) -> dict[int, tuple[int, ...]]:
    if picture.mode != "P":
        return {}
    table = picture.getpalette() or []
    used = mask_values.classes_in(np.asarray(picture))
    return {index: tuple(table[3 * index : 3 * index + 3]) for index in used if 3 * index < len(table)}


def _facts(binary: bool, ignore_label: int | None, mask: Mask) -> _Facts | None:
    try:
        data, name = mask()
        picture = images.open_picture(data, name)
        values = binary_masks.brightness(picture, name) if binary else mask_values.numbers(picture, name)
    except BadFileError:  # It is reported with the others, when its split is checked.
        return None
    facts = _Facts(name, mask_values.classes_in(values), _palette(picture), picture.format == "JPEG")
    if len(facts.values) > (1 if binary else 3):
        between = (values > 0) & (values < facts.values[-1]) & (values != ignore_label)
        facts.between, facts.flat = int(between.sum()), binary_masks.flat_pixels(values, between)
    return facts


@dataclasses.dataclass
class Survey:
    """The masks of all splits together. It is JSON, for the cache.

    Attributes:
        values: Those that occur; for a palette mask, its indices.
        levels: The same, with a palette mask's grey levels in place of its indices.
        most_marks: The most values in one mask, other than 0, 255 and the ignore label.
        fewest_marks: The fewest, of the masks that have any.
        count_from_one: Whether they are 1, 2, 3 and so on in every mask, as the numbers of objects are.
        white_alone: Whether some mask has 255 and no other value above 0.
        white_on_black: Whether some mask has 0 and 255 alone. One of only 255 may be wholly unlabelled.
        white_with_marks: Whether some mask has 255 and another value above 0.
        is_flat: Whether the values under a mask's brightest fill regions, and are no soft edge.
        palettes_differ: An example, in words, of one palette index with two colours, or the reverse.
        palettes_are_grey: Whether there are palettes, and they hold only greys.
        mixes_palettes: Whether there are masks with a palette and masks without.
    """

    values: list[int] = dataclasses.field(default_factory=list)
    levels: list[int] = dataclasses.field(default_factory=list)
    most_marks: int = 0
    fewest_marks: int = 0
    count_from_one: bool = True
    white_alone: bool = False
    white_on_black: bool = False
    white_with_marks: bool = False
    is_lossy: bool = False
    is_flat: bool = False
    palettes_differ: str = ""
    palettes_are_grey: bool = False
    mixes_palettes: bool = False


class _Palettes:
    """Finds the first disagreement between two masks' palettes."""

    def __init__(self, binary: bool, ignore_label: int | None) -> None:
        self._binary, self._ignore_label = binary, ignore_label
        self._colors: dict[int, tuple[tuple[int, ...], str]] = {}
        self._indices: dict[tuple[int, ...], tuple[int, str]] = {}
        self.difference, self.are_grey = "", True

    def add(self, facts: _Facts) -> None:
        is_grey = all(len(set(color)) == 1 for color in facts.colors.values())
        self.are_grey &= is_grey
        for index, color in facts.colors.items():
            # In a binary mask, greys are read as levels, and any colour but the ground's is foreground.
            if index == self._ignore_label or (self._binary and index):
                continue
            if self._binary and is_grey and len(facts.colors) > 1:
                continue
            other, where = self._colors.setdefault(index, (color, facts.name))
            if other != color and not (self._binary and is_grey and len(set(other)) == 1):
                self._differ(f"index {index} is {other} in {where} and {color} in {facts.name}")
            # A palette may give one colour to several classes, but black is the usual filler.
            if any(color) and list(facts.colors.values()).count(color) == 1:
                first, where = self._indices.setdefault(color, (index, facts.name))
                if first != index:
                    self._differ(f"{color} is index {first} in {where} and index {index} in {facts.name}")

    def _differ(self, example: str) -> None:
        self.difference = self.difference or example


def take(masks: Iterable[Mask], binary: bool, ignore_label: int | None) -> dict[str, Any]:
    """Decodes every mask, and returns the fields of their `Survey`."""
    survey, palettes = Survey(), _Palettes(binary, ignore_label)
    values: set[int] = set()
    levels: set[int] = set()
    has_palette: set[bool] = set()
    between = flat = 0
    with progress_bar("Reading the masks' values", "mask") as bar:
        for facts in filter(None, threads.in_order(functools.partial(_facts, binary, ignore_label), masks)):
            bar.update()
            if len(values) <= _MOST_VALUES:
                values.update(facts.values)
                levels.update([color[0] for color in facts.colors.values()] or facts.values)
            marks = sum(value > 0 and value not in (255, ignore_label) for value in facts.values)
            survey.most_marks = max(survey.most_marks, marks)
            if marks:
                survey.fewest_marks = min(survey.fewest_marks or marks, marks)
                top = max(value for value in facts.values if value not in (255, ignore_label))
                survey.count_from_one &= top == marks + (top > 255)
            survey.white_alone |= 255 in facts.values and not marks
            survey.white_on_black |= facts.values == [0, 255]
            survey.white_with_marks |= 255 in facts.values and marks > 0
            survey.is_lossy |= facts.is_lossy
            between, flat = between + facts.between, flat + facts.flat
            has_palette.add(bool(facts.colors))
            palettes.add(facts)
    survey.values, survey.levels = sorted(values), sorted(levels)
    survey.is_flat = flat > binary_masks.LEAST_FLAT_SHARE * between
    survey.palettes_differ, survey.mixes_palettes = palettes.difference, len(has_palette) > 1
    survey.palettes_are_grey = True in has_palette and palettes.are_grey
    return dataclasses.asdict(survey)
