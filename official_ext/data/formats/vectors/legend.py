"""What the polygons' values mean, and what a pixel in no polygon is: one rule for a data set."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from official_ext.common.errors import UserError
from official_ext.data.formats import class_names, folders, label_codes
from official_ext.data.formats.vectors.attributes import AUTO, NONE, SETTING, is_number
from official_ext.data.formats.vectors.survey import Survey
from official_ext.data.source import UNLABELLED, Request

RULE = "polygon_classes"
_BACKGROUND = "background"
_BACKGROUND_NAMES = (_BACKGROUND, "bg", "0", "other")
_VOID_NAMES = {"", "ignore", "ignored", "void", "unlabeled", "unlabelled", "nodata", "no data", "no_data"}


@dataclasses.dataclass(frozen=True)
class Legend:
    """The classes.

    Attributes:
        names: For each value that polygons have, its class; empty for one that has no label.
        background: The class of the pixels in no polygon, within an area; empty if they have no label.
        is_everywhere: Whether a scene with no area counts as labelled all over.
    """

    classes: Sequence[str]
    class_ids: list[int | str] | None
    attribute: str
    names: Mapping[str, str]
    background: str
    is_everywhere: bool
    has_areas: bool

    def index(self, name: str) -> int:
        return class_names.indices(self.classes)[name] if name else UNLABELLED

    @property
    def rule(self) -> dict[str, Any]:
        text = "each layer is a class" if self.attribute == NONE else f"a polygon's class is its '{self.attribute}'"
        if self.background and (self.has_areas or self.is_everywhere):
            text += f"; pixels in no polygon are '{self.background}'"
            text += ", and those outside the area have no label" * self.has_areas
        else:
            text += f"; pixels in no polygon have no label ({SETTING}background=NAME makes them a class)"
        stored = ("attribute", "names", "background", "is_everywhere")
        return {"description": text, **{key: getattr(self, key) for key in stored}}


def _by_number(
    request: Request, numbers: list[int], names: Sequence[str] | None, codes: Sequence[int], ignore_label: int | None
) -> tuple[dict[str, str], label_codes.LabelCodes]:
    """Numbers mean what they would in a mask. With no names, each is a class of its own."""
    known = names or request.classes or ()
    if not codes and (not known or all(map(is_number, known))) and max(numbers) <= label_codes.MAX_CODE:
        names = known or [str(number) for number in numbers]
        codes = [int(name) for name in names]
    # A background that is not drawn is the 0 that the numbers count from.
    values = {*numbers, *([0] if len(known) > len(numbers) else [])}
    found = label_codes.find(dataclasses.replace(request, rules=None), lambda: values, names, codes, ignore_label)
    own = found.names or request.classes or ()
    return {str(code): name for code, name in zip(found.codes or range(len(own)), own, strict=True)}, found


def _background(wanted: str, classes: Sequence[str], drawn: set[str], is_given: bool, is_needed: bool) -> str:
    if wanted != AUTO:
        return "" if wanted == NONE else class_names.clean(wanted)
    spare = [name for name in classes if name not in drawn]
    named = [name for name in classes if name.strip("_").lower() in _BACKGROUND_NAMES]
    if not is_needed:
        return next((name for name in named if name in spare and name != "other"), "")
    if is_given and not named and len(spare) == 1:
        return spare[0]
    return named[0] if named else "0" if all(map(is_number, classes)) else _BACKGROUND


def choose(
    request: Request,
    seen: Survey,
    names: Sequence[str] | None,
    codes: Sequence[int],
    ignore_label: int | None,
    background: str,
) -> Legend:
    """`names` and `codes` are those that the user gave. `background` is the reader's option."""
    stored, where = (request.rules or {}).get(RULE, {}), request.location
    given = list(class_names.indices(request.classes or names or ()))
    meaning = {} if codes else dict(stored.get("names", {}))
    for value in seen.values.keys() - meaning.keys() - set(given):
        is_ignored = is_number(value) and int(value) not in codes and (int(value) < 0 or int(value) == ignore_label)
        if is_ignored or value.lower() in _VOID_NAMES:
            meaning[value] = ""
    rest = sorted(seen.values.keys() - meaning.keys(), key=folders.natural_key)
    if rest and all(map(is_number, rest)):
        by_number, found = _by_number(request, sorted(map(int, rest)), names, codes, ignore_label)
        meaning |= {value: by_number.get(value, "" if int(value) == ignore_label else value) for value in rest}
        ids = {name: int(code) for code, name in by_number.items()}
        given = list(class_names.indices(found.classes or ())) if given else []
    else:
        meaning |= {value: value for value in rest}
        found = label_codes.find(request, tuple, names, codes, ignore_label) if codes else label_codes.LabelCodes()
        ids = dict(zip(found.names or (), found.codes or range(len(found.names or ())), strict=True))
    drawn = {meaning[value] for value in seen.values} - {""}
    if given and (unknown := sorted(drawn - set(given))):
        raise UserError(f"{where}: in the polygons' '{seen.attribute}', {class_names.unknown(unknown[0], given)}")
    classes = given or sorted(drawn, key=folders.natural_key)

    has_areas = any(each[3] for placed in seen.placed.values() for own in placed.values() for each in own)
    # One class needs another to be told from. Several with no area are samples, between which nothing is known.
    is_needed = len(drawn) == 1 or (has_areas and not seen.fills_area)
    bare = _background(background, classes, drawn, bool(given), is_needed) if drawn or background != AUTO else ""
    is_everywhere = len(drawn) == 1 or background != AUTO or not has_areas
    if seen.has_only_points and background == AUTO and not stored:
        if len(drawn) == 1:
            raise UserError(
                f"{where}: all of the points are '{min(drawn)}', and a model needs two classes. Add points of another,"
                f" or set {SETTING}background=NAME if every other pixel is of that class."
            )
        bare = ""
    if stored and background == AUTO:
        bare, is_everywhere = stored["background"], stored["is_everywhere"]
    if bare and bare not in classes:
        if request.classes:
            raise UserError(
                f"{where}: the pixels in no polygon need a class. Add '{bare}' to task.data.classes, or set"
                f" {SETTING}background to one of them, or to '{NONE}' if those pixels have no label."
            )
        classes = [bare, *classes]
    if bare and ids and bare not in ids and 0 not in ids.values():
        ids[bare] = 0
    written = label_codes.LabelCodes(tuple(ids), tuple(ids.values()), ignore_label, tuple(classes)).class_ids
    class_ids = None if written == list(range(len(classes))) else written
    return Legend(classes, class_ids, seen.attribute, dict(sorted(meaning.items())), bare, is_everywhere, has_areas)
