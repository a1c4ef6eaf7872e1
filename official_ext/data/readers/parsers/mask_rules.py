"""Chooses one way to read all of a data set's masks: from the settings, the run, or a survey of the masks."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from PIL import Image

from official_ext.common.errors import UserError
from official_ext.common.logs import progress_bar
from official_ext.data.images import decoding
from official_ext.data.readers.parsers import class_names, label_codes, mask_decoder
from official_ext.data.readers.parsers.legends import Legend
from official_ext.data.readers.parsers.mask_decoder import FOREGROUND_KEY, Foreground, MaskDecoder, MaskOptions
from official_ext.data.source import UNLABELLED, BadFileError, Request, Source, Split
from official_ext.data.workers import threads

# Gives a mask's bytes and its name.
MaskBytes = Callable[[], tuple[bytes, str]]

_MOST_VALUES = 1 << 16

BINARY_CLASSES = ("background", "foreground")

_COLORS, _FOREGROUND = "mask_colors", "foreground"
# Raise it whenever a survey would find something else.
_SURVEY_VERSION = 4
_FEW_LEVELS = 8


@dataclasses.dataclass
class _MaskFacts:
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
    used = mask_decoder.unique_values(np.asarray(picture))
    return {index: tuple(table[3 * index : 3 * index + 3]) for index in used if 3 * index < len(table)}


def _mask_facts(binary: bool, ignore_label: int | None, mask: MaskBytes) -> _MaskFacts | None:
    try:
        data, name = mask()
        picture = decoding.open_picture(data, name)
        values = mask_decoder.brightness(picture, name) if binary else mask_decoder.pixel_values(picture, name)
    except BadFileError:  # It is reported with the others, when its split is checked.
        return None
    facts = _MaskFacts(name, mask_decoder.unique_values(values), _palette(picture), picture.format == "JPEG")
    if len(facts.values) > (1 if binary else 3):
        between = (values > 0) & (values < facts.values[-1]) & (values != ignore_label)
        facts.between, facts.flat = int(between.sum()), mask_decoder.flat_pixels(values, between)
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

    def add(self, facts: _MaskFacts) -> None:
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
                self.difference = self.difference or f"index {index} is {other} in {where} and {color} in {facts.name}"
            # A palette may give one colour to several classes, but black is the usual filler.
            if any(color) and list(facts.colors.values()).count(color) == 1:
                first, where = self._indices.setdefault(color, (index, facts.name))
                if first != index:
                    example = f"{color} is index {first} in {where} and index {index} in {facts.name}"
                    self.difference = self.difference or example


def _survey_masks(masks: Iterable[MaskBytes], binary: bool, ignore_label: int | None) -> dict[str, Any]:
    """Decodes every mask, and returns the fields of their `Survey`."""
    survey, palettes = Survey(), _Palettes(binary, ignore_label)
    values: set[int] = set()
    levels: set[int] = set()
    has_palette: set[bool] = set()
    between = flat = 0
    with progress_bar("Reading the masks' values", "mask") as bar:
        for facts in filter(None, threads.in_order(functools.partial(_mask_facts, binary, ignore_label), masks)):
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
    survey.is_flat = flat > mask_decoder.LEAST_FLAT_SHARE * between
    survey.palettes_differ, survey.mixes_palettes = palettes.difference, len(has_palette) > 1
    survey.palettes_are_grey = True in has_palette and palettes.are_grey
    return dataclasses.asdict(survey)


class SoftEdgesError(UserError):
    """Masks that were to be read as classes show one foreground with soft edges."""


@dataclasses.dataclass
class Reading:
    """A decoder, with what a `Source` says of it."""

    decoder: MaskDecoder
    classes: Sequence[str] | None
    class_ids: Sequence[int | str] | None = None
    rules: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    warnings: list[str] = dataclasses.field(default_factory=list)

    def source(self, layout: str, splits: dict[str, Split], warnings: Sequence[str] = (), **more: Any) -> Source:
        more |= {"warnings": [*warnings, *self.warnings], "rules": self.rules}
        return Source(layout, splits, self.classes, self.class_ids, **more)


def refuse_own_meanings(options: MaskOptions, layout: str) -> None:
    """For a published data set, whose masks have fixed values."""
    given = {label_codes.KEY: options.class_values, FOREGROUND_KEY: options.foreground_from}
    for key in (key for key, value in given.items() if value):
        raise UserError(f"{key}: the masks of {layout} have fixed values. Leave it null.")


def require_published_values(options: MaskOptions, layout: str, void_value: int | None = None) -> None:
    """For one that has several classes, and fixes which pixels have no label too."""
    refuse_own_meanings(options, layout)
    if options.binary:
        raise UserError(f"{layout} has several classes. Use --experiment=segment or icnet_custom.")
    if options.colors or options.ignore_color or options.ignore_label not in (None, 255, void_value):
        raise UserError(
            f"The masks of {layout} have fixed values. Leave task.class_colors, task.ignore_color and"
            " task.ignore_label at their defaults."
        )


def _classes(request: Request, options: MaskOptions, names: Sequence[str] | None) -> Sequence[str] | None:
    if options.binary:
        return request.classes or (names if names and len(names) == 2 else BINARY_CLASSES)
    return request.classes or names


def _with_colors(request: Request, options: MaskOptions, legend: Legend) -> tuple[MaskOptions, Sequence[str] | None]:
    """The options with the colour table that holds, and the names that it goes with."""
    stored = (request.rules or {}).get(_COLORS)
    if stored and not legend.colors and list(legend.names or stored["names"] or ()) == (stored["names"] or []):
        colors, ignored = (tuple(map(tuple, stored[key])) for key in ("colors", "ignore_colors"))
        legend = Legend(stored["names"], (), colors, legend.ignore_colors or ignored)
    if legend.ignore_colors and not options.ignore_color:
        first, *more = legend.ignore_colors
        options = dataclasses.replace(options, ignore_color=first, more_ignore_colors=tuple(more))
    if options.colors:
        # The config's colours are in the order of the run's classes, whatever the files call them.
        return options, request.classes or legend.names
    return dataclasses.replace(options, colors=legend.colors), legend.names


def _void_names(request: Request, options: MaskOptions, names: Sequence[str]) -> list[str]:
    """The names in a colour table that mean no label. With no background beside it, `unlabelled` may be that."""
    has_background = any(name.strip("_").lower() == "background" for name in names)
    found = [
        name
        for name in names
        if label_codes.is_void(name) and (has_background or "unlabel" not in name.lower())
        if name not in (request.classes or ())
    ]
    if not found or options.binary or len(names) - len(found) < 2:
        return []
    ignored = (options.ignore_color, *options.more_ignore_colors)
    learnt = [
        name for name, color in zip(names, options.colors, strict=False) if name in found and color not in ignored
    ]
    return [] if request.follows("void_as_class", ", ".join(learnt)) else found


def _by_color(
    request: Request, options: MaskOptions, names: Sequence[str] | None, codes: Sequence[int], is_from_file: bool
) -> Reading:
    void = _void_names(request, options, names) if names and is_from_file and not codes else []
    classes = _classes(request, options, tuple(name for name in names or () if name not in void) or None)
    ids: list[int | str] = [f"#{bytes(color).hex()}" for color in options.colors]
    decoder = MaskDecoder.by_name(options, names, classes)
    if void:
        table = (UNLABELLED if name in void else own for name, own in zip(names or (), decoder.table, strict=True))
        decoder = dataclasses.replace(decoder, table=tuple(table))
    if codes:  # For the grey masks among them.
        decoder = dataclasses.replace(
            decoder, codes=label_codes.find(request, tuple, names, codes, options.ignore_label)
        )
    if decoder.table and classes:
        by_name = dict(zip(names or (), ids, strict=False))
        ids = [by_name.get(name, name) for name in class_names.indices(classes)]
    ignored = [color for color in (options.ignore_color, *options.more_ignore_colors) if color]
    rule = {
        "description": f"masks are read by a table of {len(options.colors)} colours"
        + "".join(f"; {color} has no label" for color in ignored)
        + "".join(f"; '{name}' has no label, unless task.data.classes lists it" for name in void),
        "names": list(names) if names else None,
        "colors": list(map(list, options.colors)),
        "ignore_colors": list(map(list, ignored)),
    }
    warnings = [
        f"'{name}' is learnt and scored as a class. If it means no label, set task.ignore_color={list(color)}."
        for name, color in zip(names or (), options.colors, strict=False)
        if label_codes.is_void(name) and color not in ignored and name not in void
    ]
    return Reading(decoder, classes, ids, {_COLORS: rule}, warnings)


def _foreground(survey: Survey, ignore_label: int | None) -> Foreground:
    marks = [value for value in survey.values if value > 0 and value not in (255, ignore_label)]
    levels = sorted({*marks, *({255} & set(survey.values))})
    top = max(levels, default=0)
    half = 128 if top <= 255 else 32_768
    # 255 is the usual foreground, so it is set aside only where the masks have another.
    besides_white = None if ignore_label == 255 else ignore_label
    if survey.is_lossy:
        return Foreground(half, besides_white, "soft") if top >= half else Foreground(1, besides_white, "one value")
    if survey.most_marks >= mask_decoder.LIKE_AN_INDEX and (survey.is_flat or top < half):
        return Foreground(1, ignore_label, "objects")
    if survey.most_marks <= 1 and not survey.white_with_marks:
        is_dim = bool(marks) and marks[-1] < half
        return Foreground(1, ignore_label if is_dim else besides_white, "one value")
    is_marked_once = ignore_label == 255 and len(marks) == 1 and survey.is_flat
    if (
        is_marked_once
        or mask_decoder.are_indices(levels)
        or top < half
        or (survey.is_flat and len(levels) >= _FEW_LEVELS)
    ):
        return Foreground(1, ignore_label, "one value")
    return Foreground(half, besides_white, "soft")


def _lost_by_own_values(rule: Foreground, survey: Survey) -> str:
    """What goes wrong where each mask is read alone, and not by `rule`."""
    if rule.form == "objects":
        return "it cut masks of numbered objects at half, which erased objects"
    is_lost = rule.ignore_label == 255 and survey.white_alone
    return "it made the ignore label 255 foreground in masks of only 0 and 255" if is_lost else ""


def _binary(request: Request, options: MaskOptions, legend: Legend, survey: Survey) -> Reading:
    reading = Reading(MaskDecoder(options), _classes(request, options, legend.names))
    rule = _foreground(survey, options.ignore_label)
    if options.foreground_from:
        rule = options.given_foreground
    elif request.follows("foreground_by_mask", _lost_by_own_values(rule, survey)):
        return reading
    elif (stored := (request.rules or {}).get(_FOREGROUND)) and stored["setting"] == options.ignore_label:
        rule = Foreground(stored["least"], stored["ignore_label"], stored["form"])
    elif rule.form == "soft" and survey.is_flat and not survey.is_lossy:
        raise UserError(
            f"{request.location or 'The data'}: the masks have regions of the values {survey.values}, so it is unclear"
            f" which are foreground. Give the least in {FOREGROUND_KEY}, or use an experiment with several classes."
        )
    reading.decoder = MaskDecoder(options, foreground=rule)
    reading.rules[_FOREGROUND] = {"description": str(rule), **dataclasses.asdict(rule), "setting": options.ignore_label}
    return reading


def _doubts(request: Request, options: MaskOptions, survey: Survey, is_named: bool) -> list[str]:
    """Warnings for values that may be no classes. Where they hardly can be, it raises."""
    where = request.location or "The data"
    if survey.values == [0, 1, 255] and survey.white_on_black and not survey.white_with_marks:
        classes = [value for value in survey.values if value != options.ignore_label]
        raise UserError(
            f"{where}: some masks have 0 and 1, and others 0 and 255. If both are the foreground, use icnet_binary, or"
            f" segment with task.binary_masks=true,task.ignore_label=null. If not, set {label_codes.KEY}={classes}."
        )
    # Resizing or a colour profile can leave the foreground below white.
    is_ramp = survey.values[:1] == [0] and 128 <= survey.values[-1] <= 255 and survey.most_marks >= _FEW_LEVELS
    if is_ramp and not (survey.is_flat or is_named or request.class_count):
        raise SoftEdgesError(
            f"{where}: the masks have {len(survey.values)} grey levels, most of them only along edges, as soft edges"
            " do. For one foreground, use icnet_binary, or segment with task.binary_masks=true. If they are classes,"
            f" list them in {label_codes.KEY}."
        )
    if is_named or request.class_count or not survey.count_from_one or survey.most_marks < _FEW_LEVELS:
        return []
    message = (
        f"{where}: each mask's values count from 1, up to {survey.most_marks}, as if they numbered objects. If so,"
        f" use segment or icnet_binary with {FOREGROUND_KEY}=1. If they are classes, name them in task.data.classes."
    )
    if survey.fewest_marks < survey.most_marks:
        raise UserError(message)
    return [message] if survey.most_marks >= mask_decoder.LIKE_AN_INDEX else []


def _by_value(request: Request, options: MaskOptions, legend: Legend, survey: Survey, by_level: bool) -> Reading:
    # The config's values are in the order of the run's classes, whatever the files call them.
    names = (request.classes or legend.names) if options.class_values else legend.names
    if options.binary:
        request = dataclasses.replace(request, classes=tuple(_classes(request, options, names) or ()))
    values = survey.levels if by_level else survey.values
    given = options.class_values or legend.codes
    is_new = not given and request.rules is None
    warnings = _doubts(request, options, survey, bool(names or request.classes)) if is_new else []
    codes = label_codes.find(request, values.copy, names, given, options.ignore_label, white_may_be_a_class=True)
    if options.binary and len(given) != 2:
        raise UserError(f"A binary task has two classes, but the values {list(given)} are given. Use segment.")
    decoder = MaskDecoder(options, codes.table, codes, by_level=by_level)
    rules = {label_codes.RULE: codes.rule}
    if by_level:
        rules["mask_palettes"] = {"description": "palette masks are read by their grey levels"}
    return Reading(decoder, codes.classes, codes.class_ids, rules, warnings)


def choose(
    request: Request,
    options: MaskOptions,
    legend: Legend,
    files: Sequence[str],
    masks: Callable[[], Iterable[MaskBytes]],
    settings: Any = None,
) -> Reading:
    """How to read the masks of all splits. `files` hold them, and `settings` is whatever else picks them out."""
    if not (legend.codes or legend.colors):
        legend = dataclasses.replace(legend, names=class_names.without_ignore(legend.names, request.classes))
    is_from_file = not options.colors
    options, names = _with_colors(request, options, legend)
    has_codes = bool(options.class_values or legend.codes)
    if options.foreground_from and (options.colors or has_codes or not options.binary):
        raise UserError(f"{FOREGROUND_KEY}: is for binary masks with no colours or values given. Leave it null.")
    if options.colors and options.class_values:
        raise UserError(f"{label_codes.KEY}: the masks are read by a colour table. Give one of the two.")
    if options.colors:
        return _by_color(request, options, names, legend.codes, is_from_file)
    is_binary = options.binary and not has_codes
    key = ["masks", _SURVEY_VERSION, is_binary, options.ignore_label, request.survey_limit, settings]
    survey = Survey(**request.remember(files, key, lambda: _survey_masks(masks(), is_binary, options.ignore_label)))
    # An optimiser stores a grey picture as a palette of the levels that it has, in any order.
    is_optimised = survey.palettes_differ or (survey.mixes_palettes and len(survey.levels) < len(survey.values))
    by_level = bool(survey.palettes_are_grey and is_optimised and not is_binary)
    differ = survey.palettes_differ if not by_level and not has_codes and not options.foreground_from else ""
    if (differ or by_level) and request.follows("palettes_by_index"):
        differ, by_level = "", False
    if differ:
        by_index = f"{FOREGROUND_KEY}=1" if is_binary else f"{label_codes.KEY}={survey.values[:20]}"
        raise UserError(
            f"The masks' palettes differ: {differ}. If the colours are the classes, list them in task.class_colors,"
            f" or as `colors` in a data YAML. If the indices are, set {by_index}."
        )
    if is_binary:
        return _binary(request, options, legend, survey)
    return _by_value(request, options, legend, survey, by_level)
