"""Label Studio's JSON and JSON-MIN exports. Its coordinates are percentages of the image."""

import collections
import functools
import re
import urllib.parse
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from official_ext.data import folders
from official_ext.data.readers.detection import annotation_files, boxes, run_lengths, shapes
from official_ext.data.readers.parsers import class_names, json_xml
from official_ext.data.source import BadFileError, note

LAYOUT = "Label Studio JSON"
MAX_BYTES = 1 << 30
_GEOMETRY = ("x", "points", "vertices", "rle", "imageDataURL")
_IMAGE_KEYS = ("image", "img", "image_url", "url", "ocr", "photo")

# One drawn region: its geometry, its classes and the image's size, in one mapping as JSON-MIN has them.
Region = dict[str, Any]
# One annotation of an image: whether it is the ground truth and when it was saved, then its regions.
Version = tuple[tuple[bool, str], list[Region]]


def may_be_label_studio(path: str) -> bool:
    head = json_xml.head(path)
    has_tasks = re.search(rb'"(?:result|original_width|annotation_id|file_upload|inner_id)"\s*:', head)
    return head.startswith(b"[") and bool(has_tasks or re.search(rb'"data"\s*:\s*\{', head))


def has_regions(path: str) -> bool:
    return json_xml.holds(path, rb'"(?:points|vertices|rle|imageDataURL|radiusX)"\s*:', MAX_BYTES)


def file_name(data: Mapping[str, Any]) -> str:
    """The image's path, from an upload's, a bucket's or a local storage's URL."""
    names = {}
    for key, value in data.items():
        if isinstance(value, str):
            path, _, query = value.partition("?")
            local = urllib.parse.parse_qs(query.replace("+", "%2B")).get("d")
            names[key] = annotation_files.clean_path(local[0] if local else path)
    usual = [names[key] for key in _IMAGE_KEYS if key in names]
    found = [name for name in (*usual, *names.values()) if folders.suffix(name) in folders.IMAGE_SUFFIXES] or usual
    if not found:
        raise KeyError("image")
    return found[0]


def _regions(results: Sequence[Mapping[str, Any]]) -> list[Region]:
    """Results with one id are one region: a <Rectangle> and its <Labels> are written apart."""
    merged: dict[object, Region] = {}
    for number, result in enumerate(results):
        size = {key: value for key, value in result.items() if key.startswith("original_")}
        value = result.get("value") or {}
        key = result.get("id") or number
        if any(name in value and merged.get(key, value).get(name) != value[name] for name in _GEOMETRY):
            key = (key, number)  # A script gave two regions one id.
        merged.setdefault(key, {}).update({**size, **value})
    return list(merged.values())


def _merged(listed: Sequence[Region]) -> list[Region]:
    """JSON-MIN has no ids. It lists a region under each control, with its classes under only one of them."""

    def place(region: Region) -> str:
        return repr([region.get(key) for key in (*_GEOMETRY, "y", "width", "height", "radiusX", "radiusY")])

    def rank(region: Region) -> int:
        return 2 if any(key.endswith("labels") and value for key, value in region.items()) else bool(_labels(region))

    best: dict[str, int] = collections.defaultdict(int)
    for region in listed:
        best[place(region)] = max(best[place(region)], rank(region))
    return [region for region in listed if rank(region) == best[place(region)]]


def _labels(region: Region) -> list[str]:
    lists = [value for key, value in region.items() if key.endswith("labels") and value] or [region.get("choices", [])]
    names = (name for value in lists for name in (value if isinstance(value, list) else [value]))
    return list(filter(None, dict.fromkeys(class_names.clean(name) for name in names if name is not None)))


def _without_area(region: Region) -> str:
    """What a region is, if it has no area."""
    if not any(key in region for key in _GEOMETRY):
        return "tag"
    if "vertices" in region and not region.get("closed"):
        return "line"
    return "point" if "x" in region and not region.keys() & {"height", "radiusX", "rectanglelabels"} else ""


def _shape(name: str, region: Region, size: tuple[float, float] | None) -> shapes.Shape:
    scale = np.divide(size or (1, 1), 100)

    def pair(across: str, down: str) -> shapes.Point:
        return json_xml.number(region[across]) * scale[0], json_xml.number(region[down]) * scale[1]

    degrees = json_xml.number(region.get("rotation") or 0)
    if size is None and (degrees % 360 or "rle" in region or "imageDataURL" in region):
        raise KeyError("original_width")
    if size and "rle" in region:
        return shapes.bitmap(name, run_lengths.label_studio(region["rle"], int(size[1]), int(size[0])))
    if size and "imageDataURL" in region:
        pixels = run_lengths.png(region["imageDataURL"])
        if pixels.shape != size[::-1]:
            raise ValueError("its mask is not of the image's size")
        return shapes.bitmap(name, pixels)
    if "points" in region or "vertices" in region:
        points = region["points"] if "points" in region else [(v["x"], v["y"]) for v in region["vertices"]]
        return shapes.polygons(name, [shapes.points_of(points) * scale])
    x, y = pair("x", "y")
    if "radiusX" in region:
        return shapes.ellipse(name, (x, y), pair("radiusX", "radiusY"), degrees)
    width, height = pair("width", "height")
    return shapes.rectangle(name, (x, y, x + width, y + height), degrees, pivot=(x, y))


def _truth(path: str, image: str, regions: Sequence[Region], versions: int) -> boxes.Truth:
    note("images with several annotations, of which the ground truth or the latest was read", versions > 1)
    sizes = {json_xml.stated_size(region, "original_width", "original_height") for region in regions}
    # A region that was saved before its image had loaded has the size 1 x 1.
    size = max((size for size in sizes if size and size != (1, 1)), default=None)
    found = []
    for region in regions:
        if kind := _without_area(region):
            shapes.note_no_region(kind)
            continue
        with json_xml.reading(path, f"a region of {image}"):
            if not (names := _labels(region)):
                raise KeyError("label")
            note("regions with several labels, read once for each", len(names) > 1)
            found += [_shape(name, region, size) for name in names]
    return boxes.Truth(path, found, in_fractions=size is None, size=size, may_be_resized=True)


def _versions(task: Mapping[str, Any], key: str) -> Iterator[Version]:
    """Each of a task's annotations."""
    if "data" not in task:
        lists = [value for value in task.values() if isinstance(value, list)]
        drawn = [item for value in lists for item in value if isinstance(item, dict) and item.keys() & set(_GEOMETRY)]
        if drawn or task.get("annotation_id"):
            yield (False, str(task.get("updated_at") or "")), _merged(drawn)
        return
    for item in task.get(key) or ():
        if isinstance(item, dict) and not item.get("was_cancelled") and not item.get("skipped"):
            rank = bool(item.get("ground_truth")), str(item.get("updated_at") or item.get("created_at") or "")
            yield rank, _regions(item["result"] or ())


def parse(path: str, unnamed_class: str) -> annotation_files.Document:
    tasks = json_xml.read_json(path, MAX_BYTES)
    if not isinstance(tasks, list) or not all(isinstance(task, dict) for task in tasks):
        raise BadFileError(path, "not Label Studio JSON: it is no list of tasks. Export it as JSON.")
    # Before version 1.0, annotations were called completions.
    kinds = ("annotations", "completions", "predictions")
    key = next((key for key in kinds if any(task.get(key) for task in tasks)), kinds[0])
    versions: dict[str, list[Version]] = collections.defaultdict(list)
    ids = {}
    for number, task in enumerate(tasks, 1):
        with json_xml.reading(path, f"the task {task.get('id', number)}"):
            name = file_name(task.get("data", task))
            versions[name] += _versions(task, key)
            ids[name] = str(task.get("id", number))
    latest = {name: max(reversed(own), key=lambda version: version[0])[1] for name, own in versions.items() if own}
    drawn = [region for regions in latest.values() for region in regions if not _without_area(region)]
    if not (used := {label for region in drawn for label in _labels(region)}):
        # A project whose control is <Rectangle> or <Polygon> alone has no labels.
        for region in drawn:
            region["labels"], used = [unnamed_class], {unnamed_class}
    entries = [
        annotation_files.Entry(name, ids[name], functools.partial(_truth, path, name, regions, len(versions[name])))
        for name, regions in latest.items()
    ]
    warning = f"{path}: no task has an annotation, so the predictions of {len(entries)} are read as their labels."
    return annotation_files.Document(
        path,
        entries,
        dict.fromkeys(class_names.checked(sorted(used, key=folders.natural_key), path)),
        warnings=[warning] * (key == "predictions"),
        are_predictions=key == "predictions",
        left_out={name: "skipped or not yet annotated in Label Studio" for name in versions if not versions[name]},
    )
