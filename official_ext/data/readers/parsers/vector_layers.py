"""Reads the layers of GeoJSON, GeoPackage and shapefiles, finds their class attribute, and lays them on a scene."""

import dataclasses
import functools
import math
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import shapely

from official_ext.common.errors import UserError, import_extra, suggest
from official_ext.common.registry import AUTO
from official_ext.data import folders
from official_ext.data.images import rasters
from official_ext.data.readers.parsers import class_names, json_xml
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

NONE = "none"
SETTING = "task.data.format=vectors,task.data.format."
MAX_CLASSES = 1000

_USUAL = re.compile(r"(class|label|category|landcover|landuse|lulc|cover|lc)(name|id|value|code|type)?|classification")
# What polygonising a mask calls its values.
_FROM_A_RASTER = re.compile(r"dn|value|val|rasterval|gridcode|code")
_BOOKKEEPING = re.compile(r"(|f|object|osm|ogcf|g|uu|feature|polygon|poly)id|(shape)?(area|leng|length)|perimeter")

# A line that is straight in one CRS bends in another, so it is cut into pieces: this many across a scene.
_PIECES = 64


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
    return folders.suffix(path) != ".json" or bool(re.search(rb'"FeatureCollection"|"features"', json_xml.head(path)))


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
    with json_xml.reading(path, "its 'crs'"):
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
    document = json_xml.read_json(path, MAX_GEOJSON_BYTES)
    with json_xml.reading(path, "the file"):
        document = {"features": document} if isinstance(document, list) else document
        if "features" not in document and ("geometry" in document or "coordinates" in document):
            document = {**document, "features": [document if "geometry" in document else {"geometry": document}]}
        if not isinstance(features := document["features"], list):
            raise TypeError("its 'features' are not a list")
    geometries, rows = np.empty(len(features), object), []
    for number, feature in enumerate(features):
        with json_xml.reading(path, f"feature {number + 1}"):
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
            with rasters.reporting(path):
                crs = rasterio.CRS.from_user_input(facts["crs"]) if has_crs else None
            attributes = {str(key): column.tolist() for key, column in zip(facts["fields"], columns, strict=True)}
            found.append(_layer(path, name, crs, shapely.from_wkb(shapes, on_invalid="fix"), attributes))
    except (OSError, ValueError, RuntimeError, shapely.errors.ShapelyError) as error:
        raise BadFileError(path, f"cannot be read ({str(error)[:200]}). Export it again.") from None
    return found


def read_layers(path: str, with_points: bool = True) -> list[Layer]:
    stem = folders.normal(folders.stem(path))
    found = _read_with_gdal(path) if folders.suffix(path) in _STARTS else [_read_geojson(path, stem)]
    return found if with_points else [layer.only(~layer.is_point) for layer in found]


def _attribute_key(name: str) -> str:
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
    found = [
        values
        for each, values in attributes.items()
        if _attribute_key(each) in (_attribute_key(name), _attribute_key(name[:10]))
    ]
    if name in attributes and len(found) > 1 and None not in attributes[name]:
        return attributes[name]
    return (
        [next((each for each in row if each is not None), None) for row in zip(*found, strict=True)] if found else None
    )


@dataclasses.dataclass(frozen=True)
class AttributeTable:
    """A layer's attributes, for its polygons that lie on a scene."""

    path: str
    attributes: Mapping[str, Sequence[Any]]


def _values(tables: Sequence[AttributeTable], name: str, count: Sequence[int]) -> list[str]:
    columns = (column(table.attributes, name) or [None] * size for table, size in zip(tables, count, strict=True))
    return [text_of(value) for values in columns for value in values]


def choose_class_attribute(tables: Sequence[AttributeTable], wanted: str) -> str:
    """The attribute's name, or NONE where each layer is one class."""
    tables = [table for table in tables if any(len(values) for values in table.attributes.values())]
    names = list({_attribute_key(name): name for table in reversed(tables) for name in table.attributes}.values())
    if wanted != AUTO:
        if wanted != NONE and tables and all(column(table.attributes, wanted) is None for table in tables):
            raise UserError(f"{tables[0].path}: has no attribute '{wanted}' for the class. {suggest(wanted, names)}")
        return wanted
    sizes = [len(next(iter(table.attributes.values()))) for table in tables]
    values = {name: _values(tables, name, sizes) for name in names if not _BOOKKEEPING.fullmatch(_attribute_key(name))}
    values = {name: found for name, found in values.items() if any(found)}
    usual = [name for name in values if _USUAL.fullmatch(_attribute_key(name))]
    usual = usual or [name for name in values if _FROM_A_RASTER.fullmatch(_attribute_key(name))]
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


@dataclasses.dataclass(frozen=True)
class Grid:
    """Where a scene's pixels are. With no CRS on either side, coordinates are taken as they are."""

    crs: Any
    transform: Any
    height: int
    width: int

    @classmethod
    def of(cls, image: Any, path: str) -> "Grid":
        if image.transform.is_degenerate or (image.transform.is_identity and (image.gcps[0] or image.rpcs)):
            raise BadFileError(path, "is not on a map's grid, so polygons cannot be laid on it. Warp it: gdalwarp")
        return cls(image.crs, image.transform, image.height, image.width)

    def outline(self, crs: Any, margin: float) -> Any:
        """The scene in `crs`, grown by `margin` pixels. It is empty if the scene has no place there."""
        box = shapely.box(-margin, -margin, self.width + margin, self.height + margin)
        points = shapely.get_coordinates(shapely.segmentize(box, max(self.height, self.width) / _PIECES))
        points = rasters.reproject(rasters.apply_transform(self.transform, points), self.crs, crs)
        if not np.isfinite(points).all():
            return shapely.Polygon()
        if crs and self.crs and crs != self.crs and crs.is_geographic and np.ptp(points[:, 0]) > 180:
            points[:, 0] %= 360  # It crosses the antimeridian.
            return shapely.make_valid(shapely.MultiPolygon([shapely.Polygon(points - [x, 0]) for x in (0, 360)]))
        return shapely.make_valid(shapely.Polygon(points))

    def in_pixels(self, layer: Layer) -> tuple[np.ndarray, np.ndarray]:
        """The layer's polygons that lie on the scene, cut to it, and their indices."""
        outline = self.outline(layer.crs, margin=2)
        indices = np.sort(layer.tree.query(outline, predicate="intersects"))
        polygons = layer.polygons[indices]
        shapely.prepare(outline)
        juts_out = ~shapely.contains(outline, polygons)
        polygons[juts_out] = shapely.intersection(polygons[juts_out], outline)
        polygons, parts = shapely.get_parts(polygons, return_index=True)
        kept = (shapely.area(polygons) > 0) | layer.is_point[indices[parts]]
        polygons, indices = polygons[kept], indices[parts][kept]
        if len(polygons) and layer.crs and self.crs and layer.crs != self.crs:
            polygons = shapely.segmentize(polygons, outline.length / 4 / _PIECES)

        def move(points: np.ndarray) -> np.ndarray:
            return rasters.apply_transform(~self.transform, rasters.reproject(points, layer.crs, self.crs))

        return shapely.transform(polygons, move), indices
