"""The labels in a cell. Whether cells hold several, and what divides them, is decided once for a data set."""

import ast
import contextlib
import dataclasses
import itertools
import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence

from official_ext.data.formats import class_names

NONE = "none"
SEPARATORS = ("|", ";", ",", " ")
_MOST_COMPARED = 2000
_LONGEST_LIST = 1 << 16
# What pandas and spreadsheets write where they have no value. `None` and `NA` may be classes.
_NO_VALUE = re.compile(r"nan|n/a|<na>|null|#(n/a|[a-z/0]+[!?])", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Division:
    """A separator that the cells may use, a cell that has it, and whether the other cells leave no doubt."""

    separator: str
    example: str
    is_sure: bool


def is_no_value(name: str) -> bool:
    return bool(_NO_VALUE.fullmatch(name))


def whole_number(cell: str) -> str | None:
    """The digits of a whole number, also where it was saved as `1.0`, `1,0` or `1E+00`."""
    text = unicodedata.normalize("NFKC", cell)
    if re.fullmatch(r"-?[0-9]{1,9}", text):
        return text
    if re.fullmatch(r"-?[0-9]{1,9}([.,]0{1,2}|\.0+|(\.[0-9]+)?[eE]\+0+[0-8]?)", text):
        value = float(text.replace(",", "."))
        return str(int(value)) if value.is_integer() else None
    return None


def slips(counts: Mapping[str, int]) -> list[str]:
    """A warning of a word among numbers, from the number of images that have each label."""
    words = [name for name in counts if whole_number(name) is None]
    if words and 2 * sum(counts[name] for name in words) < sum(counts.values()) and len(words) < 3:
        return [f"The labels are numbers, but for '{words[0][:80]}', which is read as a class too."]
    return []


def listed(cell: str) -> list[str] | None:
    """The names in `['cat', 'dog']` or in Label Studio's `{"choices": [...]}`; None for any other cell."""
    if cell[:1] + cell[-1:] not in ("[]", "{}", "()") or len(cell) > _LONGEST_LIST:
        return None
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        # NumPy prints a list with no commas, and Python would join its strings into one.
        value = ast.literal_eval(re.sub(r"(?<=['\d])\s+(?=['\d])", ",", cell) if _is_numpy(cell) else cell)
        value = value.get("choices") if isinstance(value, dict) else value
        if isinstance(value, list | tuple | set) and all(isinstance(name, str | int) for name in value):
            return sorted(map(str, value)) if isinstance(value, set) else list(map(str, value))
    return divided(cell[1:-1], ",") if re.fullmatch(r"\[[^][{}]*\]", cell) else None


def _is_numpy(cell: str) -> bool:
    return bool(re.fullmatch(r"\[(\s*'[^']*'|\s*\d+(?!\d))+\s*\]", cell))


def divided(cell: str, separator: str) -> list[str]:
    parts = [cell] if separator == NONE else class_names.clean(cell).split(separator)
    return list(filter(None, map(class_names.clean, parts)))


def _overlaps(sets: Collection[frozenset[str]]) -> tuple[bool, bool]:
    """Whether a cell holds all of another, and whether one is made up wholly of others."""
    compared, holds_another = sorted(sets, key=lambda own: (len(own), sorted(own)))[:_MOST_COMPARED], False
    for own in compared:
        if inside := [other for other in compared if other < own]:
            holds_another = True
            if own == frozenset().union(*inside):
                return True, True
    return holds_another, False


def division(cells: Collection[str], classes: Sequence[str], are_tags: bool) -> Division | None:
    """What may divide the distinct `cells` into several labels. None where nothing suggests that they hold several.

    Args:
        classes: The names, where they are known. They settle it if one reading fits them.
        are_tags: Whether the column's name says that it has several.
    """
    known = set(classes)
    if known >= set(cells):
        return None
    used = [separator for separator in SEPARATORS if any(len(divided(cell, separator)) > 1 for cell in cells)]
    for separator in used:
        sets = {frozenset(divided(cell, separator)) for cell in cells}
        example = min(cell for cell in cells if len(divided(cell, separator)) > 1)
        parts = list(itertools.chain(*sets))
        holds_another, is_made_of_others = _overlaps(sets)
        # Names have commas and spaces too: `tench, Tinca tinca`, `golden retriever`, `ace of spades`.
        is_sure = {",": holds_another, " ": all(map(str.isdecimal, parts))}.get(separator, True)
        is_sure = is_sure or is_made_of_others or are_tags or known >= set(parts)
        if is_sure or holds_another or separator != " ":
            return Division(separator, example, is_sure)
    return None
