"""The VGG Image Annotator: the JSON, CSV and project files of VIA 1 and 2, and the projects of VIA 3."""

import collections
import dataclasses
import functools
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from official_ext import kinds
from official_ext.common.errors import UserError, suggest
from official_ext.common.settings import setting
from official_ext.data import folders
from official_ext.data.readers.base import class_listing, file_per_split, register
from official_ext.data.readers.base.class_listing import LabelFile
from official_ext.data.readers.parsers import class_names, image_lookup, json_xml, missing_labels, shapes, tables
from official_ext.data.readers.parsers.shapes import Box, GroundTruth
from official_ext.data.source import BadFileError, Problem

MAX_BYTES = 256 << 20
_SUFFIXES = (".json", *tables.SUFFIXES)
_COLUMNS = {name: (name,) for name in ("filename", "file_attributes", "region_shape_attributes", "region_attributes")}
_CLASS_ATTRIBUTES = {"label", "labels", "class", "classes", "classname", "category", "species", "object", "objects"}
_CLASS_ATTRIBUTES |= {"name", "names", "type"}
_NO_AREA = ("point", "line", "polyline")
# VIA 3 numbers its shapes, and lists their values in this order. Those with no names have pairs of x and y.
_VIA_3_SHAPES: dict[int, tuple[str, tuple[str, ...]]] = {
    1: ("point", ()),
    2: ("rect", ("x", "y", "width", "height")),
    3: ("circle", ("cx", "cy", "r")),
    4: ("ellipse", ("cx", "cy", "rx", "ry")),
    5: ("line", ()),
    6: ("polyline", ()),
    7: ("polygon", ()),
    8: ("extreme_rect", ()),
}
# A polyline whose ends are nearer than this share of its box's diagonal was meant as a polygon.
_CLOSING_GAP = 0.1

# By an attribute's name, what was typed or chosen.
Attributes = dict[str, list[str]]


@dataclasses.dataclass(frozen=True)
class Options:
    attribute: str = setting("", "The attribute that holds the class; empty if there is only one, or one such name.")


@dataclasses.dataclass
class _Image:
    """An image's own attributes, and each region's geometry with its attributes."""

    attributes: Attributes = dataclasses.field(default_factory=dict)
    regions: list[tuple[dict[str, Any], Attributes]] = dataclasses.field(default_factory=list)


def may_be_via(path: str) -> bool:
    head = json_xml.head(path)
    if folders.suffix(path) != ".json":
        return bool(re.search(rb"(?i)region.?(?:shape.?)?attributes", head))
    is_via_2 = re.search(rb'"(?:_via_img_metadata|_via_settings|shape_attributes|file_attributes)"\s*:', head)
    return bool(is_via_2 or (re.search(rb'"vid_list"\s*:', head) and b'"data_format_version"' in head))


def _attributes(written: Any, options: Mapping[str, Any]) -> Attributes:
    """A checkbox gives a mapping of its choices. `options` describe each attribute's choices, which may be numbers."""
    found = {}
    for key, value in (written or {}).items():
        chosen = [each for each, is_on in value.items() if is_on] if isinstance(value, dict) else [value]
        described = options.get(key) or {}
        names = [class_names.clean(each) for each in chosen if each is not None]
        names = [class_names.clean(described.get(name) or name) if name.isdecimal() else name for name in names]
        if names := list(filter(None, names)):
            found[class_names.clean(key)] = names
    return found


def _via_2(document: Any) -> Iterator[tuple[str, _Image]]:
    declared = document.get("_via_attributes", {}) if isinstance(document, dict) else {}
    of_files, of_regions = (
        {name: each.get("options") for name, each in declared.get(level, {}).items()} for level in ("file", "region")
    )
    items = document.get("_via_img_metadata", document).values() if isinstance(document, dict) else document
    for item in items:
        regions = item.get("regions") or []
        # VIA 1 and makesense.ai number the regions in a mapping.
        drawn = [
            (dict(region["shape_attributes"]), _attributes(region.get("region_attributes"), of_regions))
            for region in (regions.values() if isinstance(regions, dict) else regions)
            if region
        ]
        yield item["filename"], _Image(_attributes(item.get("file_attributes"), of_files), drawn)


def _via_3(document: Mapping[str, Any]) -> Iterator[tuple[str, _Image]]:
    declared = document["attribute"]
    options = {each["aname"]: each.get("options") for each in declared.values()}
    yield from ((each["fname"], _Image()) for each in document["file"].values())
    for item in document["metadata"].values():
        if item.get("z"):
            raise ValueError("it marks moments of a video, and only images are read")
        written = {
            declared[key]["aname"]: dict.fromkeys(value.split(","), True) if declared[key]["type"] == 2 else value
            for key, value in item["av"].items()
        }
        name = document["file"][str(document["view"][str(item["vid"])]["fid_list"][0])]["fname"]
        if not item["xy"]:
            yield name, _Image(_attributes(written, options))
            continue
        (kind, keys), values = _VIA_3_SHAPES.get(item["xy"][0], (str(item["xy"][0]), ())), item["xy"][1:]
        points = {"all_points_x": values[::2], "all_points_y": values[1::2]}
        geometry = {"name": kind, **(dict(zip(keys, values, strict=True)) if keys else points)}
        yield name, _Image(regions=[(geometry, _attributes(written, options))])


def _table(path: str, problems: list[Problem]) -> Iterator[tuple[str, _Image]]:
    if (table := tables.find(path, _COLUMNS, _COLUMNS)) is None:
        raise BadFileError(path, f"not VIA's CSV: it needs the columns {', '.join(_COLUMNS)}. Export it again.")
    for row in table.rows(problems):
        cells = []
        for role in list(_COLUMNS)[1:]:
            with json_xml.reading(path, f"line {row.line}: the JSON in {role}"):
                cells.append(dict(json.loads(table.cell(row, role) or "{}")))
        own, geometry, written = cells
        regions = [(geometry, _attributes(written, {}))] if geometry else []
        yield table.cell(row, "filename"), _Image(_attributes(own, {}), regions)


def _images(path: str, problems: list[Problem]) -> dict[str, _Image]:
    if folders.suffix(path) == ".json":
        document = json_xml.read_json(path, MAX_BYTES)
        with json_xml.reading(path, "its list of images"):
            parts = list(_via_3(document) if "metadata" in document and "view" in document else _via_2(document))
    else:
        parts = list(_table(path, problems))
    found: dict[str, _Image] = collections.defaultdict(_Image)
    for name, part in parts:
        image = found[image_lookup.clean_path(name)]
        image.attributes |= part.attributes
        image.regions += part.regions
    return found


def _class_attribute(path: str, written: Iterable[Attributes], wanted: str, reader: str) -> str:
    """Empty if no attribute has a value."""
    present = sorted({key for attributes in written for key in attributes})
    if wanted and present and wanted not in present:
        raise UserError(f"{path}: has no attribute '{wanted}'. {suggest(wanted, present)}")
    likely = [wanted] if wanted else [key for key in present if tables.key(key) in _CLASS_ATTRIBUTES] or present
    if len(likely) > 1:
        raise UserError(
            f"{path}: the class could be in the attributes {', '.join(likely[:8])}. Name one, as in"
            f" --params_override=task.data.format={reader},task.data.format.attribute={likely[0]}"
        )
    return likely[0] if present else ""


def _points(geometry: Mapping[str, Any]) -> np.ndarray:
    return shapes.points_of(list(zip(geometry["all_points_x"], geometry["all_points_y"], strict=True)))


def _has_area(geometry: Mapping[str, Any]) -> bool:
    if geometry["name"] != "polyline" or len(points := _points(geometry)) < 4:
        return geometry["name"] not in _NO_AREA
    return math.dist(points[0], points[-1]) <= _CLOSING_GAP * math.hypot(*np.ptp(points, axis=0))


def _shape(name: str, geometry: Mapping[str, Any]) -> Box:
    def pair(across: str, down: str) -> shapes.Point:
        return json_xml.number(geometry[across]), json_xml.number(geometry[down])

    match geometry["name"]:
        case "rect":
            # A corner that was dragged past the opposite one leaves a negative size.
            return shapes.rectangle(name, shapes.bounds(np.cumsum([pair("x", "y"), pair("width", "height")], axis=0)))
        case "extreme_rect":
            return shapes.rectangle(name, shapes.bounds(_points(geometry)))
        case "circle":
            return shapes.ellipse(name, pair("cx", "cy"), pair("r", "r"))
        case "ellipse":
            degrees = math.degrees(json_xml.number(geometry.get("theta") or 0))
            return shapes.ellipse(name, pair("cx", "cy"), pair("rx", "ry"), degrees)
        case "polygon" | "polyline":
            return shapes.polygons(name, [_points(geometry)])
    raise ValueError(f"the shape '{geometry['name']}' is not read")


def _truth(path: str, image: str, attribute: str, regions: Sequence[tuple[dict[str, Any], list[str]]]) -> GroundTruth:
    found = []
    for number, (geometry, names) in enumerate(regions, 1):
        with json_xml.reading(path, f"region {number} of {image}"):
            if not _has_area(geometry):
                shapes.note_no_region(geometry["name"])
            elif not names:
                raise KeyError(attribute)
            else:
                found += [_shape(name, geometry) for name in names]
    return GroundTruth(path, found)


@register("via", Options)
class Via(file_per_split.AnnotationFileReader):
    label_kinds = (kinds.Boxes(), kinds.Mask())
    layouts = ("VGG Image Annotator (VIA): its JSON, CSV or project file, and the images", "a data YAML")
    layout, suffixes = "VIA regions", _SUFFIXES
    max_bytes = MAX_BYTES
    region_pattern = rb'"(?:polygon|polyline|circle|ellipse)"|"xy"\s*:\s*\[\s*[3467]\s*,'
    shape_pattern = rb'"(?:x|cx|all_points_x)"+\s*:|"xy"\s*:\s*\[\s*\d'
    tag_pattern = rb'"(?:file_attributes|av)"\s*:\s*\{\s*"|\d[,;\t]"\{""'
    priority = -8.5

    def accepts(self, path: str) -> bool:
        return may_be_via(path)

    def parse(self, path: str) -> file_per_split.AnnotationFile:
        images = _images(path, problems := list[Problem]())
        written = (attributes for image in images.values() for _, attributes in image.regions)
        attribute = _class_attribute(path, written, self.options.attribute, "via")
        entries, used = [], set()
        for number, (name, image) in enumerate(images.items(), 1):
            regions = [
                (geometry, own.get(attribute, []) if attribute else [self.unnamed_class])
                for geometry, own in image.regions
            ]
            truth = functools.partial(_truth, path, name, attribute, regions)
            entries.append(file_per_split.Entry(name, f"number {number}", truth, is_blank=not regions))
            with json_xml.reading(path, f"a region of {name}"):
                used |= {label for geometry, names in regions if _has_area(geometry) for label in names}
        ids = dict.fromkeys(class_names.checked(sorted(used, key=folders.natural_key), path))
        return file_per_split.AnnotationFile(path, entries, ids, problems)


@register("via_attributes", Options)
class ViaAttributes(class_listing.ListedClasses):
    """A file attribute is the class of the whole image."""

    layouts = ("VGG Image Annotator (VIA) with file attributes, and the images",)
    layout, suffixes = "VIA file attributes", _SUFFIXES
    priority = -5.2

    def accepts(self, file: LabelFile) -> bool:
        if not may_be_via(file.path) or not (images := _images(file.path, []).values()):
            return False
        keys = {key for image in images for key in image.attributes}
        # Beside regions or class folders, a caption or a source is no class.
        has_other_labels = self.class_folders or any(image.regions for image in images)
        is_named = self.options.attribute or _CLASS_ATTRIBUTES & set(map(tables.key, keys))
        return bool(keys and (is_named or not has_other_labels))

    def parse(self, file: LabelFile) -> class_listing.Listing:
        listing = class_listing.Listing(file, usual_blank_share=missing_labels.USUAL_SHARE)
        images = _images(file.path, listing.problems)
        written = (image.attributes for image in images.values())
        attribute = _class_attribute(file.path, written, self.options.attribute, "via_attributes")
        for number, (name, image) in enumerate(images.items(), 1):
            listing.entries.append(class_listing.Entry(f"image {number}", name, image.attributes.get(attribute, ())))
        return listing
