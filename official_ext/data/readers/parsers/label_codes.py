"""Which mask value stands for which class: one mapping for a data set, of photographs or of rasters."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from official_ext.common import display
from official_ext.common.errors import UserError
from official_ext.data.readers.parsers import class_names
from official_ext.data.source import UNLABELLED, BadFileError, Request

RULE = "label_codes"
KEY = "task.class_values"
MAX_CODE, DEEP_WHITE = 65_534, 65_535

_WHITE = 255
# Unnamed values are codes if there are no more than this many, they reach this high, and most between are absent.
_MOST_FOUND_CODES, _SPARSENESS = 32, 4
VOID_NAMES = {"void", "ignore", "ignored", "unlabeled", "unlabelled", "nodata", "no data", "no_data"}
_FIRST_NAMES = VOID_NAMES | {"background", "bg", "unknown", "undefined", "unclassified", "none", "other", "0"}


def _listed(values: Sequence[object]) -> str:
    return display.some_names(values, 12)


def _plain(name: str) -> str:
    return name.strip("_").lower()


def is_void(name: str) -> bool:
    return _plain(name) in VOID_NAMES


@dataclasses.dataclass(frozen=True)
class LabelCodes:
    """The meaning of a data set's mask values.

    Attributes:
        names: The classes that the values stand for. None leaves them to be numbered.
        codes: The value of each of `names`. Empty where the values are their indices.
        ignore_label: The value of pixels with no label, unless it is one of `codes`.
        wanted: The classes of the config or the run, which `names` are matched to.
    """

    names: tuple[str, ...] | None = None
    codes: tuple[int, ...] = ()
    ignore_label: int | None = None
    wanted: tuple[str, ...] | None = None

    @property
    def classes(self) -> tuple[str, ...] | None:
        return self.wanted or self.names

    @property
    def table(self) -> tuple[int | str, ...]:
        return class_names.table_by_name(self.names, self.classes)

    @property
    def class_ids(self) -> list[int | str] | None:
        """Each class's value, for predictions to be written with. A class that the files lack gets a free one."""
        if not self.codes:
            return None
        by_name = dict(zip(map(class_names.clean, self.names or ()), self.codes, strict=True))
        free = (value for value in range(MAX_CODE + 1) if value not in self.codes and value != self.ignore_label)
        return [by_name[name] if name in by_name else next(free) for name in class_names.indices(self.classes or ())]

    @property
    def rule(self) -> dict[str, Any]:
        named = zip(self.codes, self.names or (), strict=False)
        pairs = [code if name == str(code) else f"{code} is {name}" for code, name in named]
        text = f"mask values stand for classes: {_listed(pairs)}" if pairs else "mask values are class indices"
        if self.ignore_label is not None and self.ignore_label not in self.codes:
            text += f"; {self.ignore_label} has no label"
        return {"description": text, "names": self.names and list(self.names), "codes": list(self.codes)}

    def apply(self, values: np.ndarray, file: str) -> np.ndarray:
        """Class indices from a mask's whole numbers. Negative values have no label."""
        ignored = values < 0
        if self.ignore_label is not None and self.ignore_label not in self.codes:
            ignored |= values == self.ignore_label
        if self.codes:
            lookup = np.full(max(self.codes) + 2, UNLABELLED, np.int32)
            lookup[list(self.codes)] = range(len(self.codes))
            indices = lookup[np.clip(values.astype(np.int64), 0, len(lookup) - 1)]
            if (unknown := values[(indices < 0) & ~ignored]).size:
                raise BadFileError(
                    file,
                    f"the value {unknown[0]} is not one of the classes' values ({_listed(self.codes)})."
                    f" Correct the mask, or set task.ignore_label or {KEY}.",
                )
            values = indices
        return class_names.relabel(np.where(ignored, UNLABELLED, values.astype(np.int32)), self.table, file)


def _are_grey_levels(values: Sequence[int]) -> bool:
    """Whether sorted values are spread evenly from 0, as classes are to make them visible: 0, 128, 255."""
    if not 1 < len(values) <= _MOST_FOUND_CODES or values[-1] < max(_MOST_FOUND_CODES, _SPARSENESS * len(values)):
        return False
    return bool(np.abs(np.linspace(0, values[-1], len(values)) - values).max() <= 1)


def _unnamed(values: list[int], ignore_label: int | None, where: str, white_may_be_a_class: bool) -> list[int]:
    kept = [value for value in values if value != ignore_label]
    has_white = white_may_be_a_class and ignore_label == _WHITE == max(values, default=0)
    if has_white and _are_grey_levels(values):
        return values
    if not 1 < len(kept) <= _MOST_FOUND_CODES:
        return []
    are_tens = kept[-1] >= 20 and not any(value % 10 for value in kept)
    if kept[-1] < max(_MOST_FOUND_CODES, _SPARSENESS * len(kept)) and not are_tens:
        return []
    if has_white:
        raise UserError(
            f"{where}: the masks have the values {_listed(values)}, and 255 could be a class or the ignore label."
            f' Say which are classes: --params_override="{KEY}={values}", or without 255.'
            " For one foreground with soft edges, use icnet_binary."
        )
    if kept[-1] > MAX_CODE and kept != [0, DEEP_WHITE]:
        raise UserError(
            f"{where}: the masks have the values {_listed(kept)}, but a class's can be at most {MAX_CODE:,}. Set"
            f" task.ignore_label={kept[-1]} if that has no label, or task.foreground_from for one foreground."
        )
    return kept


def _named(
    values: list[int], names: Sequence[str], ignore_label: int | None, where: str, white_may_be_a_class: bool
) -> list[int]:
    kept, count = [value for value in values if value != ignore_label], len(names)
    for levels in (values if white_may_be_a_class and ignore_label == _WHITE else [], kept):
        is_named_void = levels is values and is_void(names[-1])
        if len(levels) == count and _are_grey_levels(levels) and not is_named_void:
            return levels
    if ignore_label is not None and 0 <= ignore_label < count and kept:
        around = [value for value in range(count + 1) if value != ignore_label]
        is_named = _plain(names[ignore_label]) in _FIRST_NAMES
        if kept[-1] == count and not is_named:
            return around
        if kept[-1] < count and ignore_label == 0 and not is_named:
            raise UserError(
                f"{where}: task.ignore_label is 0 and the masks' other values are {_listed(kept)}, so '{names[0]}'"
                f" could be the name of 0 or of 1. Give each class's value: {KEY}={around[:20]} counts from 1."
            )
    elif count > 1 and kept == list(range(1, count + 1)) and _plain(names[0]) not in _FIRST_NAMES:
        return kept
    if len(kept) <= count and sum(value >= count for value in kept) > 1:
        raise UserError(
            f"{where}: the masks have the values {_listed(values)}, which are no indices of the {count} classes"
            f" ({_listed(names)}). Give their values in that order in {KEY}, or `names` by value in a data YAML."
        )
    return []


def _given(
    codes: Sequence[int], names: Sequence[str] | None, ignore_label: int | None, where: str
) -> tuple[tuple[str, ...], tuple[int, ...]]:
    names = names or [str(code) for code in codes]
    if len(set(codes)) != len(codes) or len(codes) != len(names) or not 0 <= min(codes) <= max(codes) <= MAX_CODE:
        raise UserError(
            f"{where}: the {len(names)} classes ({_listed(names)}) need as many different values from 0 to"
            f" {MAX_CODE:,}, not {_listed(codes)}. Correct {KEY} or the names."
        )
    # A legend often lists the value of no data too.
    kept = [pair for pair in zip(names, codes, strict=True) if pair[1] != ignore_label or not is_void(pair[0])]
    return tuple(name for name, _ in kept), tuple(code for _, code in kept)


def _found(
    request: Request,
    values: Collection[int],
    names: Sequence[str] | None,
    ignore_label: int | None,
    white_may_be_a_class: bool,
) -> list[int]:
    """The codes that the masks' values show; none where they are indices."""
    ordered, where = sorted(value for value in values if value >= 0), request.location or "The data"
    if names:
        return _named(ordered, names, ignore_label, where, white_may_be_a_class)
    if request.class_count and max(set(ordered) - {ignore_label}, default=0) < request.class_count:
        return []
    return _unnamed(ordered, ignore_label, where, white_may_be_a_class)


def find(
    request: Request,
    survey: Callable[[], Collection[int]],
    names: Sequence[str] | None = None,
    codes: Sequence[int] = (),
    ignore_label: int | None = None,
    white_may_be_a_class: bool = False,
) -> LabelCodes:
    """The mapping that is given, or else the run's, or else the one that the values of all masks show.

    Args:
        survey: Gives the values that occur in the masks. It is called only where nothing else settles them.
        names: The classes that the data's own files name.
        codes: The value of each of `names`, or of the request's classes, where the user gave them.
        white_may_be_a_class: Whether the masks are pictures, in which 255 may be the brightest of several greys.
    """
    where, stored = request.location or "The data", (request.rules or {}).get(RULE)
    own = tuple(names) if names else None
    if codes:
        own, codes = _given(codes, own or request.classes, ignore_label, where)
    elif stored and own in (None, tuple(stored["names"] or ())):
        # Indices in files with no names are the run's own.
        own, codes = tuple(stored["names"]) if stored["codes"] else own, stored["codes"]
    elif request.has_rule("values_as_indices"):
        known = own or request.classes
        is_numbered = list(known or ()) == [str(index) for index in range(len(known or ()))]
        with contextlib.suppress(UserError):
            if found := _found(request, survey(), None if is_numbered else known, ignore_label, white_may_be_a_class):
                request.follows("values_as_indices", _listed(found))
    elif codes := _found(request, survey(), own or request.classes, ignore_label, white_may_be_a_class):
        own = own or request.classes or tuple(map(str, codes))
    is_plain = list(codes) == list(range(len(codes)))
    return LabelCodes(own, () if is_plain else tuple(codes), ignore_label, request.classes)
