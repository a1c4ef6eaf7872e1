"""LabelMe: one JSON file an image. AnyLabeling and X-AnyLabeling write the same."""

import base64
import contextlib
import dataclasses
import functools
import math
import os
import re
from collections.abc import Collection, Mapping
from typing import Any

from official_ext import kinds
from official_ext.data import folders
from official_ext.data.readers.base import file_per_image, register
from official_ext.data.readers.parsers import class_names, json_xml, shapes
from official_ext.data.readers.parsers.shapes import Box, GroundTruth
from official_ext.data.source import SPLITS, BadFileError, note

SUFFIX = ".json"
# A file may hold its image too.
MAX_BYTES = 128 << 20
_PROBED_FILES = 20
_NO_REGION = ("point", "points", "line", "linestrip", "cuboid")
_NOT_OBJECTS = ("__ignore__", "_background_")


def may_be_labelme(path: str) -> bool:
    head = json_xml.head(path)
    return head.startswith(b"{") and bool(re.search(rb'"(?:shapes|imagePath|imageData)"\s*:', head))


def _read(path: str) -> dict[str, Any]:
    document = json_xml.read_json(path, MAX_BYTES)
    drawn = document.get("shapes") if isinstance(document, dict) else None
    if not isinstance(drawn, list) or not all(isinstance(item, dict) for item in drawn):
        raise BadFileError(path, "not LabelMe JSON: it has no list 'shapes'. Save it again from LabelMe.")
    return document


def _kind(item: Mapping[str, Any]) -> str:
    """The first releases drew only polygons, and did not say so."""
    return str(item.get("shape_type") or "polygon").strip().lower()


def _name(item: Mapping[str, Any]) -> str:
    return class_names.clean(item["label"]) if isinstance(item.get("label"), str | int | float) else ""


def _shape(item: Mapping[str, Any]) -> Box:
    kind, name, points = _kind(item), _name(item), shapes.points_of(item["points"])
    if not name:
        raise KeyError("label")
    if kind == "polygon":
        return shapes.polygons(name, [points])
    if kind in ("rotation", "oriented_rectangle") and len(points) == 4:
        return shapes.rotated_box(name, points)
    if kind == "rectangle" and len(points) in (2, 4):
        # The corners are in the order in which they were clicked.
        return shapes.rectangle(name, shapes.bounds(points))
    if kind == "circle" and len(points) == 2:
        radius = math.dist(*points)
        return shapes.ellipse(name, (points[0, 0], points[0, 1]), (radius, radius))
    if kind == "mask" and len(points) == 2:
        return shapes.bitmap(name, shapes.decode_png(item["mask"]), *map(int, shapes.bounds(points)[:2]))
    raise ValueError(f"LabelMe draws no '{kind}' of {len(points)} points")


def _truth(for_masks: bool, with_images: Collection[str], path: str) -> GroundTruth:
    """The files in `with_images` give their images too."""
    document, found = _read(path), []
    for number, item in enumerate(document["shapes"]):
        if _kind(item) in _NO_REGION:
            shapes.note_no_region(_kind(item))
        elif not for_masks and _name(item) in _NOT_OBJECTS:
            note(f"shapes of {_name(item)}, left out")
        else:
            with json_xml.reading(path, f"shapes[{number}]"):
                group = item.get("group_id")
                found.append(dataclasses.replace(_shape(item), group="" if group in (None, "") else str(group)))
    image = b""
    if path in with_images:
        if not document.get("imageData"):
            raise BadFileError(path, f"its image, {document.get('imagePath')}, is not there. Put it beside this file.")
        with json_xml.reading(path, "imageData"):
            image = base64.b64decode(document["imageData"])
    return GroundTruth(path, found, size=json_xml.stated_size(document, "imageWidth", "imageHeight"), image=image)


def _image_of(path: str, root: str) -> str:
    """The image under `root` that a file names, or else the file itself, which may hold a copy."""
    with contextlib.suppress(BadFileError):
        written = str(_read(path).get("imagePath")).replace("\\", "/")
        image = os.path.normpath(os.path.join(os.path.dirname(path), written))
        if image.startswith(root + os.sep) and os.path.isfile(image):
            return image
    return path


def _pair_by_content(root: str) -> dict[str, file_per_image.Pairing]:
    """The splits of files that no image pairs with by name. A folder above each file may name its split."""
    splits = {split: file_per_image.Pairing() for split in SPLITS}
    paths = list(folders.walk(root, (SUFFIX,)))
    for path in filter(may_be_labelme, paths if any(map(may_be_labelme, paths[:_PROBED_FILES])) else ()):
        split = folders.first_split(folders.above(path, root)) or "train"
        splits[split].pairs.append((_image_of(path, root), path))
    return {split: pairing for split, pairing in splits.items() if pairing.pairs}


def _drawn(path: str) -> list[dict[str, Any]]:
    # A bad file is reported when its image is loaded, together with all the others.
    with contextlib.suppress(BadFileError):
        return [item for item in _read(path)["shapes"] if _kind(item) not in _NO_REGION]
    return []


@register("labelme")
class LabelMe(file_per_image.LabelFileReader):
    label_kinds = (kinds.Boxes(), kinds.Mask())
    layouts = ("LabelMe: a JSON file beside each image, or in annotations/", "a data YAML")
    suffix = SUFFIX
    priority = -7

    def accepts(self, path: str) -> bool:
        return may_be_labelme(path)

    def find_in_folder(self, root: str) -> str | None:
        is_paired = super().find_in_folder(root)
        if not is_paired and os.path.isdir(root) and file_per_image.may_have_labels(root, self.suffix):
            self.splits, self.warnings = _pair_by_content(root), []
        return next(iter(self.labels), None)

    def find_files(self) -> str | None:
        # Cameras and photo services leave JSON files beside images too.
        return super().find_files() and next(filter(self.accepts, self.labels), None)

    def has_regions(self) -> bool:
        return any(_kind(item) != "rectangle" for path in self.labels for item in _drawn(path))

    def _names_in_files(self) -> list[str]:
        used = sorted({_name(item) for path in self.labels for item in _drawn(path)} - {""}, key=folders.natural_key)
        return [name for name in used if self.for_masks or name not in _NOT_OBJECTS]

    def label_format(self) -> file_per_image.LabelFormat:
        # Which names are a mask's foreground depends on all that the files use.
        given = (None if self.for_masks else self.request.classes) or self.yaml_names
        names = given or self.request.remember(self.labels, ["labelme classes", self.for_masks], self._names_in_files)
        with_images = {image for pairing in self.splits.values() for image, label in pairing.pairs if image == label}
        parse = functools.partial(_truth, self.for_masks, with_images)
        return file_per_image.LabelFormat("LabelMe JSON", parse, dict.fromkeys(names))
