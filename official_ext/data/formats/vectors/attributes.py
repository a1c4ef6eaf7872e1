"""Which attribute of the polygons is their class."""

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from official_ext.common.errors import UserError, suggest
from official_ext.data.formats import class_names

AUTO, NONE = "auto", "none"
SETTING = "task.data.format=vectors,task.data.format."
MAX_CLASSES = 1000

_USUAL = re.compile(r"(class|label|category|landcover|landuse|lulc|cover|lc)(name|id|value|code|type)?|classification")
# What polygonising a mask calls its values.
_FROM_A_RASTER = re.compile(r"dn|value|val|rasterval|gridcode|code")
_BOOKKEEPING = re.compile(r"(|f|object|osm|ogcf|g|uu|feature|polygon|poly)id|(shape)?(area|leng|length)|perimeter")


def key(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def text_of(value: Any) -> str:
    """A value as a class's name: 1, 1.0 and "1" are one. Empty for a null."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    text = class_names.clean(int(value) if isinstance(value, bool) else value)
    return re.sub(r"^(-?\d+)\.0+$", r"\1", text)


def is_number(text: str) -> bool:
    return bool(re.fullmatch(r"0|-?[1-9][0-9]{0,8}", text))


def column(attributes: Mapping[str, Sequence[Any]], name: str) -> Sequence[Any] | None:
    """In any case, or in several; or as a shapefile cuts the name, to ten letters."""
    found = [values for each, values in attributes.items() if key(each) in (key(name), key(name[:10]))]
    if name in attributes and len(found) > 1 and None not in attributes[name]:
        return attributes[name]
    return (
        [next((each for each in row if each is not None), None) for row in zip(*found, strict=True)] if found else None
    )


@dataclasses.dataclass(frozen=True)
class Table:
    """A layer's attributes, for its polygons that lie on a scene."""

    path: str
    attributes: Mapping[str, Sequence[Any]]


def _values(tables: Sequence[Table], name: str, count: Sequence[int]) -> list[str]:
    columns = (column(table.attributes, name) or [None] * size for table, size in zip(tables, count, strict=True))
    return [text_of(value) for values in columns for value in values]


def choose(tables: Sequence[Table], wanted: str) -> str:
    """The attribute's name, or NONE where each layer is one class."""
    tables = [table for table in tables if any(len(values) for values in table.attributes.values())]
    names = list({key(name): name for table in reversed(tables) for name in table.attributes}.values())
    if wanted != AUTO:
        if wanted != NONE and tables and all(column(table.attributes, wanted) is None for table in tables):
            raise UserError(f"{tables[0].path}: has no attribute '{wanted}' for the class. {suggest(wanted, names)}")
        return wanted
    sizes = [len(next(iter(table.attributes.values()))) for table in tables]
    values = {name: _values(tables, name, sizes) for name in names if not _BOOKKEEPING.fullmatch(key(name))}
    values = {name: found for name, found in values.items() if any(found)}
    usual = [name for name in values if _USUAL.fullmatch(key(name))]
    usual = usual or [name for name in values if _FROM_A_RASTER.fullmatch(key(name))]
    if not usual and len(values) == 1:
        # A lone attribute is a class if its values recur, and not if it is a height or each lake's name.
        usual = [name for name, found in values.items() if all(found) and 2 * len(set(found)) <= len(found)]
    rows = set(zip(*(values[name] for name in usual), strict=True))
    if usual and all(len(set(values[name])) == len(rows) for name in usual):
        # Where a name and a number say the same, the name is of more use.
        return min(usual, key=lambda name: all(map(is_number, filter(None, set(values[name])))))
    if not values:
        return NONE
    shown = [f"{name} ({', '.join(list(dict.fromkeys(values[name]))[:3])[:60]})" for name in (usual or values)]
    raise UserError(
        f"{tables[0].path}: it is unclear which attribute is the class: {'; '.join(shown[:12])}. Name it with"
        f" --params_override={SETTING}class_attribute=NAME, or give '{NONE}' if each layer is one class."
    )
