"""The files beside a raster that GDAL reads with it."""

import collections
import contextlib
import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

from official_ext.common.errors import import_extra
from official_ext.data import fingerprint
from official_ext.data.formats import folders, geotiff, raster_bands
from official_ext.data.source import BadFileError, Sidecars

# These can give nodata values, band names, units and a mask of valid pixels.
_METADATA, _MASK = (".aux.xml", ".aux"), ".msk"
# These place the raster, which decides whether a mask is refused as covering other ground.
_PLACING = (".tfw", ".tifw", ".tiffw", ".wld", ".pgw", ".pngw", ".j2w", ".jp2w", ".prj", ".tab")
_ENDINGS = (*_METADATA, _MASK, *_PLACING)


def _beside(rasters: Sequence[str]) -> dict[str, list[str]]:
    """The sidecars of each raster that has any. They are named after its whole name or its stem, in any case."""
    by_name = collections.defaultdict(list)
    for folder in dict.fromkeys(map(os.path.dirname, rasters)):
        for path in folders.files_in(folder, {".xml", *_ENDINGS}):
            if ending := next(filter(path.lower().endswith, _ENDINGS), None):
                by_name[path[: -len(ending)].lower()].append(path)
    found = {path: by_name[path.lower()] + by_name[os.path.splitext(path)[0].lower()] for path in rasters}
    return {path: beside for path, beside in found.items() if beside}


def _band_metadata(path: str, use_sidecars: bool) -> str:
    rasterio = import_extra("rasterio", "raster")
    with rasterio.Env(**({} if use_sidecars else {"GDAL_PAM_ENABLED": "NO"})), geotiff.open_raster(path) as raster:
        # As text, because NaN equals nothing.
        flags = [[int(flag) for flag in each] for each in raster.mask_flag_enums]
        return repr([raster.nodatavals, flags, raster_bands.header_of(raster)])


def _effects(rasters: Sequence[str], beside: Mapping[str, Sequence[str]]) -> list[Any]:
    """What alters the examples. The statistics that a viewer stores on opening a raster do not."""
    effects = []
    for position, path in enumerate(rasters):
        own = beside.get(path, ())
        effects += [[position, fingerprint.hash_file(each)] for each in own if folders.suffix(each) == _MASK]
        if any(each.lower().endswith(_METADATA) for each in own):
            with contextlib.suppress(BadFileError):  # The reader names it.
                if (metadata := _band_metadata(path, True)) != _band_metadata(path, False):
                    effects.append([position, metadata])
    return effects


def of(rasters: Sequence[str]) -> Sidecars:
    beside = _beside(rasters)
    return Sidecars([path for own in beside.values() for path in own], functools.partial(_effects, rasters, beside))
