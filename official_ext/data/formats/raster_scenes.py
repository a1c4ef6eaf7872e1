"""Cuts a data set's scenes into labelled patches, with their bands read by one rule."""

import collections
import contextlib
import dataclasses
import functools
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from official_ext.data.formats import geotiff, masks, raster_bands, records, sidecars
from official_ext.data.formats.raster_bands import BandRule, BandSettings, Header, Reading
from official_ext.data.source import BadFileError, Example, Item, Request

# Sea and snow differ by less than this; reflectance from 0 to 1 and from 0 to 10,000 by more.
_OTHER_UNITS = 100
_MOST_WARNINGS = 12


class Labels(Protocol):
    def patches(self, image: Any, image_path: str, label: Any, size: int, /) -> Mapping[int, Callable[[], np.ndarray]]:
        """For each window to use, by its number, what gives its class indices. Raises BadFileError."""


def _survey(paths: Sequence[str]) -> list[Any]:
    """For each scene that opens: its position, its header, and the size of its values."""
    found = []
    for position, path in enumerate(paths):
        with contextlib.suppress(BadFileError), geotiff.open_raster(path) as image:  # It is named later.
            header = raster_bands.header_of(image)
            values = np.abs(geotiff.sample(image, [i for i in image.indexes if i != header.alpha], across=1))
            values = values[(values > 0) & (values < 9999)]
            found.append([position, header, float(np.median(values)) if values.size else 0.0])
    return found


def _by_message(found: Sequence[tuple[str, str]]) -> list[str]:
    paths = collections.defaultdict(list)
    for path, message in found:
        paths[message].append(path)
    return [
        f"{first}{f' and {len(more):,} more scenes' if more else ''}: {message}."
        for message, (first, *more) in list(paths.items())[:_MOST_WARNINGS]
    ]


def _in_other_units(plain: Sequence[tuple[str, str, float]]) -> Iterator[tuple[str, str]]:
    """Of (path, type, size of values), for scenes that no tags convert."""
    usual = statistics.median_low([size for _, _, size in plain if size] or [0])
    usual_type = statistics.mode([dtype for _, dtype, _ in plain] or [""])
    for path, dtype, size in plain:
        if size and max(size / usual, usual / size) > _OTHER_UNITS:
            how = "larger" if size > usual else "smaller"
            yield path, f"the values are over {_OTHER_UNITS} times {how} than other scenes'. Give all the same units"
        elif (dtype == "uint8") != (usual_type == "uint8"):
            yield path, f"the values are {dtype}, but other scenes' are {usual_type}. Give all the same units"


@dataclasses.dataclass
class Scenes:
    """`rule` is None for a run of the first release, which goes on reading bands as it did."""

    settings: BandSettings
    rule: BandRule | None
    band_count: int
    warnings: Sequence[str] = ()
    others: str = raster_bands.OTHER_SCENES
    opened: geotiff.OpenRasters = dataclasses.field(default_factory=geotiff.OpenRasters)

    @classmethod
    def of(cls, request: Request, settings: BandSettings, paths: Sequence[str]) -> "Scenes":
        paths = paths[: request.survey_limit]
        files = [*paths, *sidecars.of(paths).files]
        seen = request.remember(files, raster_bands.RULE, functools.partial(_survey, paths))
        scenes = [(paths[position], Header.from_json(header), size) for position, header, size in seen]
        stored = BandRule.stored_in(request.rules)
        rule = stored or BandRule.choose([header for _, header, _ in scenes], settings)
        others = raster_bands.TRAINING if stored else raster_bands.OTHER_SCENES
        is_by_position = request.has_rule(raster_bands.BY_POSITION)
        changes, doubts, plain, counts = [], [], [], collections.Counter[int]()
        for path, header, size in scenes:
            with contextlib.suppress(BadFileError):
                counts[len(raster_bands.as_released(header, settings, path).indexes)] += 1
            with contextlib.suppress(BadFileError):
                reading = rule.reading(header, settings, path, others)
                changes += [(path, message) for message in reading.changes]
                doubts += [(path, message) for message in reading.doubts]
                plain += [] if reading.conversions else [(path, header.bands[0].dtype, size)]
                if is_by_position and header.alpha and bool(reading.alpha) != _gdal_applies_alpha(header):
                    changes.append((path, "alpha marks gaps" if reading.alpha else "the alpha band holds data"))
        if request.follows(raster_bands.BY_POSITION, "; ".join(each.rstrip(".") for each in _by_message(changes))):
            return cls(settings, None, max(counts, key=counts.__getitem__, default=0))
        warnings = _by_message([*changes, *doubts, *_in_other_units(plain)])
        return cls(settings, rule, len(rule.bands), warnings, others=others)

    @property
    def rules(self) -> dict[str, Any]:
        return {raster_bands.RULE: self.rule.as_json} if self.rule and self.rule.bands else {}

    def _reading(self, image: Any, path: str) -> Reading:
        header = raster_bands.header_of(image)
        if self.rule:
            return self.rule.reading(header, self.settings, path, self.others)
        reading = raster_bands.as_released(header, self.settings, path)
        if self.band_count and (count := len(reading.indexes)) != self.band_count:
            raise BadFileError(path, f"has {count} bands, but other scenes have {self.band_count}. Export it again.")
        return reading

    def _load(
        self,
        finish: Callable[[np.ndarray, np.ndarray], Example],
        path: str,
        reading: Reading,
        window: geotiff.Window,
        labels: Callable[[], np.ndarray],
    ) -> Example:
        return finish(reading.read(self.opened[path], window), labels())

    def items(
        self,
        scenes: Sequence[tuple[str, Any]],
        labels: Labels,
        size: int,
        finish: Callable[[np.ndarray, np.ndarray], Example],
    ) -> Iterator[Item]:
        """`finish` makes an example of a patch's bands and class indices."""
        for path, label in scenes:
            try:
                with geotiff.open_raster(path) as image:
                    reading, (height, width) = self._reading(image, path), image.shape
                    patches = labels.patches(image, path, label, size)
            except BadFileError as error:
                yield Item(path, functools.partial(records.fail, error), path)
                continue
            for number, window in enumerate(geotiff.windows(height, width, size)):
                if patch := patches.get(number):
                    load = functools.partial(self._load, finish, path, reading, window, patch)
                    yield Item(f"{path}#{number}", load, path, functools.partial(_classes_in, patch))


def _gdal_applies_alpha(header: Header) -> bool:
    return header.alpha == len(header.bands) in (2, 4) and header.bands[-1].dtype in ("uint8", "uint16")


def _classes_in(labels: Callable[[], np.ndarray]) -> list[int]:
    return masks.classes_in(labels())
