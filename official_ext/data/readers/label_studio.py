"""Label Studio's JSON and JSON-MIN: regions, in percentages of the image, and choices. `class_csv` reads its CSV.

It is written as tasks with predictions, beside the labelling config that shows them.
"""

import collections
import functools
import json
import re
import urllib.parse
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from lxml import etree
from lxml.builder import E

from official_ext import kinds
from official_ext.common import files
from official_ext.common.errors import UserError, suggest
from official_ext.data import folders
from official_ext.data.readers import writers
from official_ext.data.readers.base import class_listing, file_per_split, register
from official_ext.data.readers.base.class_listing import LabelFile
from official_ext.data.readers.parsers import class_names, image_lookup, json_xml, rasterize, shapes
from official_ext.data.readers.parsers.shapes import Box, GroundTruth
from official_ext.data.readers.writers import LabelWriter, Picture
from official_ext.data.source import BadFileError, note
from official_ext.kinds import Annotation
from official_ext.kinds.canvas import palette

MAX_BYTES = 1 << 30
# Where a task has its labels, the best first. Before version 1.0, annotations were called completions.
_LISTS = ("annotations", "completions", "predictions")
_GEOMETRY = ("x", "points", "vertices", "rle", "imageDataURL")
_IMAGE_KEYS = ("image", "img", "image_url", "url", "ocr", "photo")

# One drawn region: its geometry, its classes and the image's size, in one mapping as JSON-MIN has them.
Region = dict[str, Any]
# Of an image's annotations, the highest is read: whether it is the ground truth, and when it was saved.
Rank = tuple[bool, str]
_BRUSH_LENGTH_BITS = (3, 4, 8, 16)
_NOT_ANSWERS = {"id", "annotator", "annotation_id", "created_at", "updated_at", "lead_time"}

# By the name of a <Choices> tag, what was chosen.
Answers = dict[str, list[str]]
_TASKS, _CONFIG = "tasks.json", "labeling_config.xml"
_IMAGE, _CONTROL = "image", "label"
# Where the server's document root is the output folder.
_LOCAL_FILES = "/data/local-files/?d="


class _Bits:
    def __init__(self, data: bytes) -> None:
        self._data, self._position = data, 0

    def take(self, count: int) -> int:
        start, end = self._position, self._position + count
        if end > 8 * len(self._data):
            raise ValueError("its brush mask is cut short")
        self._position = end
        return int.from_bytes(self._data[start // 8 : (end + 7) // 8], "big") >> (-end % 8) & ((1 << count) - 1)


def decode_brush(packed: Sequence[int], height: int, width: int) -> np.ndarray:
    """A brush mask: the RGBA bytes of a canvas, in blocks that either repeat one value or list several."""
    shapes.check_mask_size(height, width)
    bits = _Bits(bytes(list(packed)))
    total, value_bits = bits.take(32), bits.take(5) + 1
    length_bits = [bits.take(4) + 1 for _ in range(4)]
    if total != 4 * height * width:
        raise ValueError(f"its brush mask has {total // 4} pixels, but its image is {width} x {height}")
    alpha, done = np.zeros(height * width, np.uint8), 0
    while done < total:
        repeats = bits.take(1)
        length = bits.take(length_bits[bits.take(2)]) + 1
        for run in [length] if repeats else [1] * length:
            # The pixels whose fourth byte lies in the run.
            alpha[done // 4 : (done + run) // 4] = min(bits.take(value_bits), 255)
            done += run
    return shapes.solid(alpha.reshape(height, width))


def _bits(values: np.ndarray | int, count: int) -> np.ndarray:
    return (np.reshape(values, (-1, 1)) >> np.arange(count)[::-1] & 1).astype(np.uint8)


def encode_brush(pixels: np.ndarray) -> list[int]:
    """Label Studio's encoding of a canvas's RGBA bytes, here all in blocks that repeat one value."""
    lengths, longest = 4 * shapes.encode_runs(pixels), 1 << _BRUSH_LENGTH_BITS[-1]
    counts = -(-lengths // longest)
    blocks = np.full(counts.sum(), longest)
    blocks[(counts.cumsum() - 1)[counts > 0]] = (lengths[counts > 0] - 1) % longest + 1
    values = np.repeat(np.arange(len(lengths)) % 2 * 255, counts)
    header = [_bits(4 * pixels.size, 32), _bits(8 - 1, 5), _bits(np.subtract(_BRUSH_LENGTH_BITS, 1), 4)]
    # One bit says that the block repeats, and two pick the last of the widths for its length.
    body = np.hstack([np.ones((len(blocks), 3), np.uint8), _bits(blocks - 1, _BRUSH_LENGTH_BITS[-1]), _bits(values, 8)])
    return list(np.packbits(np.concatenate([part.ravel() for part in (*header, body)])).tobytes())


def may_be_label_studio(path: str) -> bool:
    head = json_xml.head(path)
    has_tasks = re.search(rb'"(?:result|original_width|annotation_id|file_upload|inner_id)"\s*:', head)
    return head.startswith(b"[") and bool(has_tasks or re.search(rb'"data"\s*:\s*\{', head))


def _file_name(data: Mapping[str, Any]) -> str:
    """The image's path, from an upload's, a bucket's or a local storage's URL."""
    names = {}
    for key, value in data.items():
        if isinstance(value, str):
            path, _, query = value.partition("?")
            local = urllib.parse.parse_qs(query.replace("+", "%2B")).get("d")
            names[key] = image_lookup.clean_path(local[0] if local else path)
    usual = [names[key] for key in _IMAGE_KEYS if key in names]
    found = [name for name in (*usual, *names.values()) if folders.has_image_suffix(name)] or usual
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


def _shape(name: str, region: Region, size: tuple[float, float] | None) -> Box:
    scale = np.divide(size or (1, 1), 100)

    def pair(across: str, down: str) -> shapes.Point:
        return json_xml.number(region[across]) * scale[0], json_xml.number(region[down]) * scale[1]

    degrees = json_xml.number(region.get("rotation") or 0)
    if size is None and (degrees % 360 or "rle" in region or "imageDataURL" in region):
        raise KeyError("original_width")
    if size and "rle" in region:
        return shapes.bitmap(name, decode_brush(region["rle"], int(size[1]), int(size[0])))
    if size and "imageDataURL" in region:
        pixels = shapes.decode_png(region["imageDataURL"])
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


def _truth(path: str, image: str, regions: Sequence[Region], versions: int) -> GroundTruth:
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
    return GroundTruth(path, found, in_fractions=size is None, size=size, may_be_resized=True)


def _submitted(annotations: Any) -> Iterator[tuple[Rank, Sequence[Mapping[str, Any]]]]:
    for item in annotations or ():
        if isinstance(item, dict) and not item.get("was_cancelled") and not item.get("skipped"):
            saved = str(item.get("updated_at") or item.get("created_at") or "")
            yield (bool(item.get("ground_truth")), saved), item["result"] or ()


def _versions(task: Mapping[str, Any], key: str) -> Iterator[tuple[Rank, list[Region]]]:
    """Each of a task's annotations."""
    if "data" not in task:
        lists = [value for value in task.values() if isinstance(value, list)]
        drawn = [item for value in lists for item in value if isinstance(item, dict) and item.keys() & set(_GEOMETRY)]
        if drawn or task.get("annotation_id"):
            yield (False, str(task.get("updated_at") or "")), _merged(drawn)
        return
    yield from ((rank, _regions(results)) for rank, results in _submitted(task.get(key)))


@register("label_studio")
class LabelStudio(file_per_split.AnnotationFileReader):
    label_kinds = (kinds.Boxes(), kinds.Mask())
    layouts = ("Label Studio JSON: the exported file and images/", "a data YAML")
    layout, suffixes = "Label Studio JSON", (".json",)
    max_bytes = MAX_BYTES
    region_pattern = rb'"(?:points|vertices|rle|imageDataURL|radiusX)"\s*:'
    priority = -6.5

    def accepts(self, path: str) -> bool:
        return may_be_label_studio(path)

    def parse(self, path: str) -> file_per_split.AnnotationFile:
        tasks = json_xml.read_json(path, MAX_BYTES)
        if not isinstance(tasks, list) or not all(isinstance(task, dict) for task in tasks):
            raise BadFileError(path, "not Label Studio JSON: it is no list of tasks. Export it as JSON.")
        key = next((key for key in _LISTS if any(task.get(key) for task in tasks)), _LISTS[0])
        versions: dict[str, list[tuple[Rank, list[Region]]]] = collections.defaultdict(list)
        ids = {}
        for number, task in enumerate(tasks, 1):
            with json_xml.reading(path, f"the task {task.get('id', number)}"):
                name = _file_name(task.get("data", task))
                versions[name] += _versions(task, key)
                ids[name] = str(task.get("id", number))
        latest = {name: max(reversed(own), key=lambda version: version[0])[1] for name, own in versions.items() if own}
        drawn = [region for regions in latest.values() for region in regions if not _without_area(region)]
        if not (used := {label for region in drawn for label in _labels(region)}):
            # A project whose control is <Rectangle> or <Polygon> alone has no labels.
            for region in drawn:
                region["labels"], used = [self.unnamed_class], {self.unnamed_class}
        entries = [
            file_per_split.Entry(name, ids[name], functools.partial(_truth, path, name, regions, len(versions[name])))
            for name, regions in latest.items()
        ]
        warning = f"{path}: no task has an annotation, so the predictions of {len(entries)} are read as their labels."
        return file_per_split.AnnotationFile(
            path,
            entries,
            dict.fromkeys(class_names.checked(sorted(used, key=folders.natural_key), path)),
            warnings=[warning] * (key == "predictions"),
            are_predictions=key == "predictions",
            left_out={name: "skipped or not yet annotated in Label Studio" for name in versions if not versions[name]},
        )


def _chosen(value: Any) -> list[str] | None:
    """A taxonomy's choice is a path, which is named whole."""
    if isinstance(value, str):
        return [value]
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], dict):
        value = value[0]
    if isinstance(value, dict) and (key := next((key for key in ("choices", "taxonomy") if key in value), None)):
        chosen = [value[key]] if isinstance(value[key], str) else value[key]
        return ["/".join(name) if isinstance(name, list) else str(name) for name in chosen]
    return None


def _annotations(task: Mapping[str, Any], or_predictions: bool) -> list[tuple[Rank, Answers]]:
    """Each of a task's annotations, with what ranks it."""
    if "data" not in task:
        fields = {key: _chosen(value) for key, value in task.items() if key not in _NOT_ANSWERS}
        answers = {key: names for key, names in fields.items() if names and not _is_image(key, task[key])}
        return [((False, str(task.get("updated_at") or "")), answers)] if answers or task.get("annotation_id") else []
    found = []
    for rank, results in _submitted(next(filter(None, map(task.get, _LISTS[: 2 + or_predictions])), ())):
        # A choice with coordinates is about one region.
        whole = [result for result in results if "original_width" not in result]
        pairs = ((class_names.clean(each.get("from_name") or "choice"), _chosen(each.get("value"))) for each in whole)
        found.append((rank, {key: names for key, names in pairs if names is not None}))
    return found


def _is_image(key: str, value: Any) -> bool:
    return isinstance(value, str) and (
        key == "image" or folders.has_image_suffix(value.partition("?d=")[2] or value.partition("?")[0])
    )


def _fields(file: LabelFile, present: set[str]) -> list[str]:
    """The <Choices> tags that are read."""
    if wanted := file.columns.get("label"):
        if missing := next((name for name in wanted if name not in present), None):
            raise UserError(f"{file.path}: has no choices called '{missing}'. {suggest(missing, present)}")
        return list(wanted)
    if len(present) > 1:
        raise UserError(
            f"{file.path}: answers several questions ({', '.join(sorted(present)[:8])}). Name the one, or a list of"
            f" them, in a data YAML, as in `columns: {{label: {min(present)}}}`."
        )
    return list(present)


@register("label_studio_choices")
class LabelStudioChoices(class_listing.ListedClasses):
    layouts = ("Label Studio JSON with choices, and its images",)
    priority = -5
    suffixes = (".json",)
    layout = "Label Studio choices"

    def accepts(self, file: LabelFile) -> bool:
        if not may_be_label_studio(file.path):
            return False
        text = json_xml.head(file.path, MAX_BYTES)
        has_choices = re.search(rb'"(?:choices|taxonomy)"\s*:', text)
        return bool(has_choices or (b'"annotation_id"' in text and b'"original_width"' not in text))

    def parse(self, file: LabelFile) -> class_listing.Listing:
        listing, tasks = class_listing.Listing(file), json_xml.read_json(file.path, MAX_BYTES)
        versions: dict[str, list[tuple[Rank, Answers]]] = {}
        places = {}
        present = {key for task in tasks if isinstance(task, dict) for key, value in task.items() if value}
        only_predicted = present & set(_LISTS) == {"predictions"}
        if only_predicted:
            file_per_split.refuse_to_score_predictions(self.request, file.path, file.split)
            listing.warnings.append(f"{file.path}: no task has an annotation, so the predictions are read as labels.")
        for number, task in enumerate(tasks, 1):
            try:
                with json_xml.reading(file.path, f"task number {number}"):
                    name = _file_name(task.get("data", task))
                    versions.setdefault(name, []).extend(_annotations(task, only_predicted))
                    places[name] = f"the task {task.get('id', number)}"
            except BadFileError as error:
                listing.problems.append(error.problem)
        fields = _fields(file, {key for own in versions.values() for _, answers in own for key in answers})
        disputed = 0
        for name, where in places.items():
            chosen = [(rank, [each for key in fields for each in own.get(key, ())]) for rank, own in versions[name]]
            if chosen:
                disputed += len({frozenset(names) for _, names in chosen}) > 1
                listing.entries.append(
                    class_listing.Entry(where, name, max(reversed(chosen), key=lambda each: each[0])[1])
                )
            else:
                listing.unlabelled.append(name)
        if disputed:
            listing.warnings.append(
                f"{file.path}: annotations disagree on {disputed:,} images. The ground truth or the latest is read."
            )
        return listing


class _Writer(LabelWriter):
    """A subclass names its control's tag in the config, the tag of each class in it, and its further attributes."""

    subfolders, lists = ("images",), (_TASKS, _CONFIG, writers.DATA_YAML)
    control: ClassVar[str]
    item: ClassVar[str] = "Label"
    attributes: ClassVar[dict[str, str]] = {}

    def _result(self, picture: Picture | None, labels: list[int], **value: Any) -> dict[str, Any]:
        """With a picture it is a region of it."""
        kind = self.control.lower()
        size = {"original_width": picture.width, "original_height": picture.height} if picture else {}
        names = [self.classes[label] for label in labels]
        return {"type": kind, "from_name": _CONTROL, "to_name": _IMAGE, **size, "value": {**value, kind: names}}

    def _task(self, number: int, entry: writers.Entry) -> str:
        results = [{"id": f"{number}-{place}", **result} for place, result in enumerate(entry.kept)]
        prediction = {"model_version": "official-ext", "score": round(1 - entry.uncertainty, 6), "result": results}
        data = {_IMAGE: _LOCAL_FILES + urllib.parse.quote(entry.picture.path)}
        return json.dumps({"data": data, "predictions": [prediction]})

    def earlier(self) -> Callable[[Picture], writers.Entry | None]:
        kept = {}
        with self.folder.reading_own(_TASKS) as lines:
            next(lines, None)
            for task in files.read_json_list(lines):
                path = urllib.parse.unquote(task["data"][_IMAGE].removeprefix(_LOCAL_FILES))
                results = task["predictions"][0]["result"]
                kept[path] = [{key: value for key, value in result.items() if key != "id"} for result in results]
        return lambda picture: writers.Entry(picture, 0, kept[picture.path]) if picture.path in kept else None

    def finish(self, entries: Callable[[], Iterator[writers.Entry]]) -> None:
        with self.folder.writing_text(_TASKS) as file:
            files.write_json_list(file, (self._task(number, entry) for number, entry in enumerate(entries(), 1)))
        control = E(self.control, name=_CONTROL, toName=_IMAGE, **self.attributes)
        for name, color in zip(self.classes, palette(len(self.classes)), strict=True):
            shade = {"background": f"#{color.tobytes().hex()}"} if self.item == "Label" else {}
            control.append(E(self.item, value=name, **shade))
        view = E.View(E.Image(name=_IMAGE, value=f"${_IMAGE}", zoom="true"), control)
        self.folder.write(_CONFIG, etree.tostring(view, encoding="utf-8", pretty_print=True))
        self.write_data_yaml(train=_TASKS)


@writers.register_writer("label_studio", "boxes")
class RectangleWriter(_Writer):
    control = "RectangleLabels"

    def add(self, picture: Picture, annotation: Annotation) -> list[dict[str, Any]]:
        results, across, down = [], 100 / picture.width, 100 / picture.height
        for label, score, left, top, right, bottom in writers.pixel_boxes(annotation, picture):
            place = {"x": left * across, "y": top * down, "width": (right - left) * across}
            place["height"] = (bottom - top) * down
            percent = {name: round(value, 6) for name, value in place.items()}
            results.append({**self._result(picture, [label], **percent, rotation=0), "score": score})
        return results


@writers.register_writer("label_studio", "boxes with angles")
class RotatedWriter(RectangleWriter):
    """Label Studio turns a rectangle about its top left corner."""

    field_kinds = (kinds.OrientedBoxes,)

    def add(self, picture: Picture, annotation: Annotation) -> list[dict[str, Any]]:
        results, to_percent = [], 100 / np.array([picture.width, picture.height] * 2)
        for box, degrees in writers.rotated_boxes(annotation, picture, self.fields[0]):
            corner = shapes.rectangle("", (box.left, box.top, box.right, box.bottom), degrees).polygons[0][0]
            percent = (np.array([*corner, box.right - box.left, box.bottom - box.top]) * to_percent).round(6)
            place = dict(zip(("x", "y", "width", "height"), percent.tolist(), strict=True))
            results.append({**self._result(picture, [box.label], **place, rotation=degrees), "score": box.score})
        return results


@writers.register_writer("label_studio", "masks")
class BrushWriter(_Writer):
    control = "BrushLabels"

    def add(self, picture: Picture, annotation: Annotation) -> list[dict[str, Any]]:
        found = rasterize.regions_by_class(annotation.mask, self.classes)
        return [self._result(picture, [label], format="rle", rle=encode_brush(pixels)) for label, pixels in found]


@writers.register_writer("label_studio", "boxes with masks")
class ObjectBrushWriter(BrushWriter):
    field_kinds = (kinds.InstanceMasks,)

    def add(self, picture: Picture, annotation: Annotation) -> list[dict[str, Any]]:
        results = []
        for box, field, value in writers.pixel_masks(annotation, picture, self.fields[0]):
            brush = encode_brush(field.pixels(value, (picture.height, picture.width)))
            results.append({**self._result(picture, [box.label], format="rle", rle=brush), "score": box.score})
        return results


@writers.register_writer("label_studio", "one class an image")
class ChoiceWriter(_Writer):
    control, item = "Choices", "Choice"
    attributes: ClassVar[dict[str, str]] = {"choice": "single"}

    def add(self, picture: Picture, annotation: Annotation) -> list[dict[str, Any]]:
        return [self._result(None, list(annotation.classes))] if annotation.classes else []


@writers.register_writer("label_studio", "several classes an image")
class MultipleChoiceWriter(ChoiceWriter):
    attributes: ClassVar[dict[str, str]] = {"choice": "multiple"}
