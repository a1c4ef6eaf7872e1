"""Reads a vector file's layers: their polygons, attributes and CRS."""

import dataclasses
import functools
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import shapely

from official_ext.common.errors import import_extra
from official_ext.data.formats import folders, geotiff
from official_ext.data.formats.detection import documents
from official_ext.data.source import BadFileError

SUFFIXES = (".geojson", ".json", ".gpkg", ".shp")
MAX_GEOJSON_BYTES = 512 << 20
MAX_FEATURES = 2_000_000

# GDAL picks a driver by the content, and some of its formats point at other files and hosts.
_STARTS = {".gpkg": b"SQLite format 3\0", ".shp": b"\0\0\x27\x0a"}
_PARTS, _INDEXES = (".shx", ".dbf", ".prj", ".cpg"), (".qix", ".sbn", ".sbx", ".qmd", ".qpj", ".qml", ".shp.xml")
# Of a compound CRS, the first part places the points and the second gives their heights.
_CRS_CODE = re.compile(r"CRS:?84|\b(EPSG|ESRI)\b.*?(?<![\d.])(\d{4,6})(?![\d.])", re.IGNORECASE)
_LONGITUDE_LATITUDE = "EPSG:4326"
_POINT, _POLYGON = shapely.GeometryType.POINT, shapely.GeometryType.POLYGON


@dataclasses.dataclass(frozen=True)
class Layer:
    """One table of features. Each part of a feature is a polygon, or a point, of its own.

    Attributes:
        crs: A rasterio CRS, or None where the file has none.
        owners: The number of each polygon's feature.
        attributes: By name, a value for each feature.
        others: How many features hold neither.
    """

    name: str
    crs: Any
    polygons: np.ndarray
    owners: np.ndarray
    attributes: Mapping[str, Sequence[Any]]
    others: int

    @property
    def is_point(self) -> np.ndarray:
        return np.asarray(shapely.get_type_id(self.polygons) == _POINT)

    def only(self, kept: np.ndarray) -> "Layer":
        lost = len(np.unique(self.owners)) - len(np.unique(self.owners[kept]))
        return dataclasses.replace(
            self, polygons=self.polygons[kept], owners=self.owners[kept], others=self.others + lost
        )

    @functools.cached_property
    def tree(self) -> shapely.STRtree:
        return shapely.STRtree(self.polygons)


def is_vector_file(path: str) -> bool:
    return folders.suffix(path) != ".json" or bool(re.search(rb'"FeatureCollection"|"features"', documents.head(path)))


def _beside(path: str, endings: Sequence[str]) -> list[str]:
    spellings = ([os.path.splitext(path)[0] + each for each in (ending, ending.upper())] for ending in endings)
    return [found for names in spellings if (found := next(filter(os.path.isfile, names), None))]


def parts_of(path: str) -> list[str]:
    """The files that hold its content. While QGIS has a GeoPackage open, the last edits are in its log."""
    if folders.suffix(path) == ".shp":
        return [path, *_beside(path, _PARTS)]
    return [path, *(log for log in [f"{path}-wal"] if os.path.isfile(log) and os.path.getsize(log))]


def indexes_of(path: str) -> list[str]:
    """What a GIS keeps beside it for its own use."""
    return _beside(path, _INDEXES)


def _polygons(geometries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The valid polygons and the points in each geometry, with its number. A ring that crosses itself is cut there."""
    parts, owners = shapely.force_2d(geometries), np.arange(len(geometries))
    # Repairing a polygon with no area may leave a point, which is no sample.
    is_sample = np.isin(shapely.get_type_id(parts), (_POINT, shapely.GeometryType.MULTIPOINT))
    while (is_broken := (shapely.get_type_id(parts) == _POLYGON) & ~shapely.is_valid(parts)).any() or (
        shapely.get_type_id(parts) > _POLYGON
    ).any():
        parts[is_broken] = shapely.make_valid(parts[is_broken])
        parts, index = shapely.get_parts(parts, return_index=True)
        owners = owners[index]
    kept = ((shapely.get_type_id(parts) == _POLYGON) | is_sample[owners]) & ~shapely.is_empty(parts)
    return parts[kept], owners[kept]


def _layer(path: str, name: str, crs: Any, geometries: np.ndarray, attributes: Mapping[str, Sequence[Any]]) -> Layer:
    if len(geometries) > MAX_FEATURES:
        raise BadFileError(path, f"has more than the limit of {MAX_FEATURES:,} features. Clip it to the scenes.")
    if not (np.abs(shapely.get_coordinates(geometries)) < 1e12).all():
        raise BadFileError(path, "has coordinates that are not finite, or are on no map. Export it again.")
    polygons, owners = _polygons(geometries)
    if crs and crs.is_geographic and len(polygons) and (np.abs(shapely.total_bounds(polygons)) > [361, 91] * 2).any():
        crs = None  # Scripts often write a scene's own coordinates into GeoJSON, and name no CRS.
    layer = Layer(name, crs, polygons, owners, attributes, len(geometries) - len(np.unique(owners)))
    if (is_point := layer.is_point).any() and not is_point.all():
        # A point inside a polygon of its layer marks that polygon, as a centroid does.
        inside = shapely.STRtree(polygons[~is_point]).query(polygons, "intersects")[0]
        return layer.only(~(is_point & np.isin(np.arange(len(polygons)), inside)))
    return layer


def _named_crs(path: str, document: Mapping[str, Any]) -> Any:
    with documents.reading(path, "its 'crs'"):
        member = document.get("crs") or "CRS84"
        if not isinstance(member, str):
            given = member["properties"]
            member = f"EPSG:{given['code']}" if "code" in given else given["name"]
        code = _CRS_CODE.search(member.strip())
        if not code or "[" in member:
            raise ValueError(f"{member!r} is no EPSG code")
        rasterio = import_extra("rasterio", "raster")
        with rasterio.Env():
            return rasterio.CRS.from_string(f"{code[1].upper()}:{code[2]}" if code[1] else _LONGITUDE_LATITUDE)


def _geometry(written: Any) -> Any:
    try:
        return None if written is None else shapely.geometry.shape(written)
    except (shapely.errors.ShapelyError, RecursionError) as error:
        raise ValueError(error) from None


def _flat(properties: Mapping[str, Any]) -> Mapping[str, Any]:
    """QuPath writes a class as an object with a name."""
    return {key: value.get("name") if isinstance(value, dict) else value for key, value in properties.items()}


def _read_geojson(path: str, name: str) -> Layer:
    document = documents.read_json(path, MAX_GEOJSON_BYTES)
    with documents.reading(path, "the file"):
        document = {"features": document} if isinstance(document, list) else document
        if "features" not in document and ("geometry" in document or "coordinates" in document):
            document = {**document, "features": [document if "geometry" in document else {"geometry": document}]}
        if not isinstance(features := document["features"], list):
            raise TypeError("its 'features' are not a list")
    geometries, rows = np.empty(len(features), object), []
    for number, feature in enumerate(features):
        with documents.reading(path, f"feature {number + 1}"):
            geometries[number] = _geometry(feature["geometry"])
            rows.append(_flat(feature.get("properties") or {}))
    attributes = {key: [row.get(key) for row in rows] for key in dict.fromkeys(key for row in rows for key in row)}
    return _layer(path, name, _named_crs(path, document), geometries, attributes)


def _read_with_gdal(path: str) -> list[Layer]:
    pyogrio, rasterio = import_extra("pyogrio", "raster"), import_extra("rasterio", "raster")
    suffix, found = folders.suffix(path), []
    try:
        with open(path, "rb") as file:
            if not file.read(16).startswith(_STARTS[suffix]):
                raise ValueError(f"it does not begin as a {suffix} file does")
        if suffix == ".shp" and len(_beside(path, _PARTS[:2])) < 2:
            raise BadFileError(path, "needs its .shx and .dbf files beside it. Copy those too.")
        # A table with no geometry holds styles or a legend.
        names = [str(name) for name, kind in pyogrio.list_layers(path) if kind]
        for name in names:
            facts, _, shapes, columns = pyogrio.raw.read(path, name, max_features=MAX_FEATURES + 1, force_2d=True)
            # A GeoPackage has no way to leave the CRS out, but to call it undefined.
            has_crs = facts["crs"] and "undefined" not in facts["crs"][:60].lower()
            with geotiff.reporting(path):
                crs = rasterio.CRS.from_user_input(facts["crs"]) if has_crs else None
            attributes = {str(key): column.tolist() for key, column in zip(facts["fields"], columns, strict=True)}
            found.append(_layer(path, name, crs, shapely.from_wkb(shapes, on_invalid="fix"), attributes))
    except (OSError, ValueError, RuntimeError, shapely.errors.ShapelyError) as error:
        raise BadFileError(path, f"cannot be read ({str(error)[:200]}). Export it again.") from None
    return found


def read(path: str, with_points: bool = True) -> list[Layer]:
    stem = folders.normal(os.path.splitext(os.path.basename(path))[0])
    found = _read_with_gdal(path) if folders.suffix(path) in _STARTS else [_read_geojson(path, stem)]
    return found if with_points else [layer.only(~layer.is_point) for layer in found]
