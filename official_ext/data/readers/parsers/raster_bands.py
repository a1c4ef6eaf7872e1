"""Which bands of a raster are read, in what order and units: one rule for a data set, and for its predictions."""

import collections
import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from official_ext.common import display
from official_ext.data.images import rasters
from official_ext.data.source import BadFileError, note

RULE, BY_POSITION = "raster_bands", "bands_by_position"
AUTO, BAND, TRANSPARENCY, APPLY, IGNORE = "auto", "band", "transparency", "apply", "ignore"
CHOICES = {"alpha": (AUTO, BAND, TRANSPARENCY), "unit_tags": (AUTO, APPLY, IGNORE)}
UNTAGGED_GAPS = "values such as -9999 or -3.4e38 read as gaps, with no nodata tag"
# What a raster is compared with, in messages.
OTHER_SCENES, TRAINING = "other scenes have", "the model was trained on"

# Tools fill gaps with these, or with nearly the largest float, and often lose the tag that says so.
_USUAL_NODATA, _HUGE = (-9999, -32768, -99999, -(2**31)), 1e20
_OPAQUE = (1, 255, 32767, 65535)
_ALPHA_NAME = re.compile(r"alpha.*|transparen.*|opacity|(data)?mask")
_NO_NAME = re.compile(r"((band|layer|channel)\d*)?")


class Band(NamedTuple):
    """What a file says of one band. Its true values are `stored * scale + offset`."""

    name: str
    dtype: str
    scale: float
    offset: float
    unit: str

    @property
    def has_tags(self) -> bool:
        return (self.scale, self.offset) != (1, 0)


class Header(NamedTuple):
    """A raster's bands. `alpha` is the number of the one tagged so, or 0; `alpha_role` is what it seems to hold."""

    bands: tuple[Band, ...]
    alpha: int = 0
    alpha_role: str = ""
    pages: int = 1

    @classmethod
    def from_json(cls, stored: Sequence[Any]) -> "Header":
        return cls(tuple(Band(*band) for band in stored[0]), *stored[1:])


def _key(name: str) -> str:
    """`B02` and `b2` are one name, and `Band 2` is none."""
    key = re.sub(r"(?<!\d)0+(?=\d)", "", re.sub(r"[\s_-]", "", name.casefold()))
    return "" if _NO_NAME.fullmatch(key) else key


def _keys(bands: Sequence[Band]) -> list[str]:
    """Empty unless the names tell the bands apart."""
    keys = [_key(band.name) for band in bands]
    return keys if any(keys) and len(set(keys)) == len(keys) else []


def _listed(bands: Sequence[Band]) -> str:
    return display.some_names([band.name or "?" for band in bands], 20)


def _alpha_role(dataset: Any, index: int, name: str) -> str:
    """GDAL tags the fourth of four bands of bytes as alpha unless it is told otherwise, so the tag proves little."""
    if key := _key(name):
        return TRANSPARENCY if _ALPHA_NAME.fullmatch(key) else BAND
    values = rasters.sample(dataset, [index], across=4)
    values = values[values > 0]
    return "" if not values.size else TRANSPARENCY if np.isin(values, _OPAQUE).mean() >= 0.5 else BAND


def header_of(dataset: Any) -> Header:
    with rasters.reporting(dataset.name):
        facts = zip(dataset.descriptions, dataset.dtypes, dataset.scales, dataset.offsets, dataset.units, strict=True)
        bands = tuple(Band(name or "", dtype, s or 1.0, o, unit or "") for name, dtype, s, o, unit in facts)
        tagged = [each.name == "alpha" for each in dataset.colorinterp]
        pages = len(dataset.subdatasets) or 1
    found = [at for at, band in enumerate(bands) if at and (tagged[at] or _key(band.name) == "alpha")]
    if not found:
        return Header(bands, pages=pages)
    return Header(bands, found[-1] + 1, _alpha_role(dataset, found[-1] + 1, bands[found[-1]].name), pages)


def mark_gaps(values: np.ndarray, nodata: float | None = None) -> np.ndarray:
    """Puts NaN in float32 values, in place, where they stand for no data though no tag says so."""
    untagged = (np.abs(values) >= _HUGE) & np.isfinite(values)
    if nodata is None:
        untagged |= np.isin(values, _USUAL_NODATA)
    else:
        values[values == np.float32(nodata)] = np.nan
    note(UNTAGGED_GAPS, int(untagged.sum()))
    values[untagged] = np.nan
    return values


@dataclasses.dataclass(frozen=True)
class Reading:
    """How to read one raster.

    Attributes:
        indexes: Its bands, counted from 1.
        alpha: The band whose zeros are gaps, or 0 for none. None leaves that to GDAL, as runs of format 1 do.
        conversions: For each band, the factor and the addend that give the rule's units. Empty if none is needed.
        changes: The automatic fixes in reading it.
        doubts: What is assumed.
    """

    indexes: tuple[int, ...]
    alpha: int | None = None
    conversions: tuple[tuple[float, float], ...] = ()
    nodata: float | None = None
    changes: tuple[str, ...] = ()
    doubts: tuple[str, ...] = ()

    def read(self, dataset: Any, window: rasters.Window | None = None) -> np.ndarray:
        """float32 [height, width, bands], with NaN in the gaps."""
        values = mark_gaps(rasters.read_window(dataset, window, self.indexes, self.alpha), self.nodata)
        if self.nodata is None and values.shape[2] > 1:
            for fill in (0, 65535):
                count = int((values == fill).all(axis=2).sum())
                note(f"pixels of {fill} in every band, read as values (task.nodata={fill} makes them gaps)", count)
        if self.conversions:
            factors, addends = np.array(self.conversions).T
            values = (values * factors + addends).astype(np.float32)
        return values


@dataclasses.dataclass(frozen=True)
class BandSettings:
    """The task's keys of these names."""

    bands: Sequence[str] = ()
    alpha: str = AUTO
    unit_tags: str = AUTO
    nodata: float | None = None


def _chosen(header: Header, available: Sequence[int], wanted: Sequence[str], file: str) -> list[int]:
    """`task.bands` by names or numbers. As many names as there are bands may also name a file's unnamed ones."""
    names = [band.name for band in header.bands]
    for have, want in ((names, list(wanted)), (list(map(_key, names)), list(map(_key, wanted)))):
        if all(name and name in have for name in want):
            return [have.index(name) + 1 for name in want]
    if all(band.isdecimal() and 1 <= int(band) <= len(names) for band in wanted):
        return [int(band) for band in wanted]
    if len(wanted) != len(available) or (set(map(_key, wanted)) - {""}) & set(map(_key, names)):
        named = f" ({_listed(header.bands)})" if any(names) else ""
        raise BadFileError(
            file,
            f"has {len(names)} bands{named}, but {len(wanted)} are wanted: {', '.join(wanted)}. "
            "Correct `bands`, or export the raster again.",
        )
    return list(available)


def is_by_position(rules: Mapping[str, Any] | None) -> bool:
    """Whether a model's rasters are read with no rule. An export of format 1 has no `rules` at all."""
    return rules is None or BY_POSITION in rules


def by_position(header: Header, settings: BandSettings, file: str) -> Reading:
    """With no rule: by position, with alpha as a band and no tags applied."""
    available = range(1, len(header.bands) + 1)
    indexes = _chosen(header, available, settings.bands, file) if settings.bands else available
    return Reading(tuple(indexes), nodata=settings.nodata)


@dataclasses.dataclass(frozen=True)
class BandRule:
    """The bands that every raster is read as, and what a band tagged as alpha holds in this data."""

    bands: tuple[Band, ...] = ()
    alpha_role: str = ""

    @classmethod
    def stored_in(cls, rules: Mapping[str, Any] | None) -> "BandRule | None":
        stored = (rules or {}).get(RULE)
        return cls(tuple(Band(*band) for band in stored["bands"]), stored["alpha_role"]) if stored else None

    @classmethod
    def choose(cls, headers: Sequence[Header], settings: BandSettings) -> "BandRule":
        """What most scenes have, so that the odd one is blamed even when it comes first."""
        roles = collections.Counter(header.alpha_role for header in headers if header.alpha_role)
        rule = cls((), max(roles, key=roles.__getitem__, default=""))
        if settings.alpha != AUTO and any(header.alpha for header in headers):
            rule = cls((), settings.alpha)
        seen: collections.Counter[tuple[Band, ...]] = collections.Counter()
        for header, count in collections.Counter(headers).items():
            try:
                seen[tuple(header.bands[index - 1] for index in rule.reading(header, settings, "").indexes)] += count
            except BadFileError:
                continue  # It is named when its patches are listed.
        sizes = collections.Counter(len(bands) for bands in seen.elements())
        usual = [bands for bands in seen if len(bands) == sizes.most_common(1)[0][0]]
        best = max(usual, key=lambda bands: (bool(_keys(bands)), seen[bands]), default=())
        return cls(best, rule.alpha_role)

    @property
    def as_json(self) -> dict[str, Any]:
        text = f"{len(self.bands)} bands" + (f": {_listed(self.bands)}" if _keys(self.bands) else ", by position")
        if tagged := next((band for band in self.bands if band.has_tags), None):
            text += f"; values as stored under the tags scale {tagged.scale:g} and offset {tagged.offset:g}"
        if self.alpha_role:
            role = "holds data" if self.alpha_role == BAND else "marks gaps"
            text += f"; the band tagged as alpha {role} (task.alpha={self.alpha_role})"
        return {"description": text, "bands": [list(band) for band in self.bands], "alpha_role": self.alpha_role}

    def _transparency(self, header: Header, settings: BandSettings) -> int:
        if not header.alpha:
            return 0
        if settings.alpha != AUTO:
            role = settings.alpha
        elif _key(header.bands[header.alpha - 1].name) or (
            self.alpha_role == BAND and not settings.bands and len(header.bands) == len(self.bands) + 1
        ):
            role = header.alpha_role
        else:
            role = self.alpha_role or header.alpha_role
        return 0 if role == BAND else header.alpha

    def reading(self, header: Header, settings: BandSettings, file: str, others: str = OTHER_SCENES) -> Reading:
        """Raises BadFileError where the raster cannot be read as the rule's bands. `others` says whose those are."""
        alpha = self._transparency(header, settings)
        indexes = [index for index in range(1, len(header.bands) + 1) if index != alpha]
        changes, doubts = [], []
        if header.pages > 1:
            doubts.append(f"only the first of {header.pages} pages is read. If they are bands, save them in one page")
        if settings.bands:
            indexes = _chosen(header, indexes, settings.bands, file)
        own = [header.bands[index - 1] for index in indexes]
        have, want = _keys(own), _keys(self.bands)
        named = f"({_listed(own)}), but {others} {_listed(self.bands)}"
        if want and have != want and set(want) <= set(have) and not settings.bands:
            indexes = [indexes[have.index(key)] for key in want]
            changes.append(f"the bands are matched by name: they are {named}")
        elif self.bands and len(indexes) != len(self.bands):
            besides = " and alpha (task.alpha=band reads that too)" if alpha else ""
            raise BadFileError(
                file,
                f"has {len(indexes)} bands{besides}, but {others} {len(self.bands)}."
                " Export it with the same bands, or pick them with task.bands.",
            )
        elif want and have != want and set(have) & set(want) - {""} and not settings.bands:
            raise BadFileError(
                file, f"has the bands {named}. Export it again, or give task.bands numbers to read them by position."
            )
        elif want and have != want:
            doubts.append(f"the bands are read by position: they are named {named}")
        conversions = []
        for index, usual in zip(indexes, self.bands if settings.unit_tags != IGNORE else (), strict=False):
            band = header.bands[index - 1]
            if settings.unit_tags == AUTO and _has_lost_tags(band, usual, file, others):
                doubts.append(f"the values are read as stored: they have {_compared(band, usual, others)}")
                band = usual
            conversions.append((band.scale / usual.scale, (band.offset - usual.offset) / usual.scale))
            if conversions[-1] != (1, 0):
                changes.append(f"the values are converted: they have {_compared(band, usual, others)}")
        needed = tuple(conversions) if set(conversions) - {(1, 0)} else ()
        said = (tuple(dict.fromkeys(texts))[:2] for texts in (changes, doubts))
        return Reading(tuple(indexes), alpha, needed, settings.nodata, *said)


def _compared(band: Band, usual: Band, others: str) -> str:
    own, theirs = (
        f"scale {each.scale:g} and offset {each.offset:g}" if each.has_tags else "no scale or offset tag"
        for each in (band, usual)
    )
    return f"{own}, but {others} {theirs}"


def _has_lost_tags(band: Band, usual: Band, file: str, others: str) -> bool:
    """Whether both hold the same stored numbers, and one lacks its scale. Raises BadFileError if that is unclear."""
    if band.unit and usual.unit and band.unit.casefold() != usual.unit.casefold():
        raise BadFileError(
            file,
            f"has the unit '{band.unit}', but {others} '{usual.unit}'. Convert it or, if those are one unit, set"
            " task.unit_tags=apply.",
        )
    plain, tagged = (usual, band) if band.has_tags else (band, usual)
    if plain.has_tags or tagged.scale == 1:
        return False
    if tagged.offset or (plain.dtype.startswith("float") and plain.dtype != tagged.dtype):
        raise BadFileError(
            file,
            f"has {_compared(band, usual, others)}. Set task.unit_tags=apply if values with no tags are true values,"
            " or task.unit_tags=ignore if all are stored alike.",
        )
    return True
