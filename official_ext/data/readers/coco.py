"""COCO JSON: boxes, polygons, run-length masks and keypoints. It is written as CVAT's "COCO 1.0"."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import json
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import cv2
import numpy as np

from official_ext import kinds
from official_ext.common import files
from official_ext.common.registry import AUTO
from official_ext.data import folders
from official_ext.data.readers import label_studio, labelme, via, writers
from official_ext.data.readers.base import file_per_split, object_reader, register
from official_ext.data.readers.parsers import (
    boxes,
    class_names,
    image_lookup,
    json_xml,
    missing_labels,
    rasterize,
    shapes,
    skeletons,
)
from official_ext.data.readers.parsers.shapes import Box, GroundTruth
from official_ext.data.readers.writers import LabelWriter, Picture
from official_ext.data.source import BadFileError, Parsed, Problem, Request, grouped, note
from official_ext.kinds import Annotation
from official_ext.kinds.keypoints import numbered

MAX_BYTES = 1 << 30
# Raise it whenever `_parse` would give something else, which the cache keeps.
_PARSER_VERSION = 4
_IMAGE_KEYS = ("file_name", "coco_url", "width", "height")
_OTHER_TASKS = ("captions", "stuff", "panoptic", "image_info")
_POSES, _INSTANCES = "person_keypoints", "instances"
_POSE_KEYS = ("keypoints", "skeleton", "flip_idx", "sigmas")
_FLAGS = {"0": False, "false": False, "none": False, "": False, "1": True, "true": True}
_BAD_VALUES = (KeyError, TypeError, ValueError, OverflowError)
# So many annotations show what a file's boxes hold, if this share of those that show anything agree.
_SAMPLE, _MAJORITY = 1000, 0.9
_BOX_ROUNDING = 2
_IMAGES, _ANNOTATIONS = "images/train", "annotations/instances_train.json"


def _id(value: Any) -> str:
    """7, 7.0 and "7" are one id."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def _four_numbers(item: Mapping[str, Any]) -> list[float]:
    if not isinstance(item["bbox"], list) or len(item["bbox"]) != 4:
        raise TypeError
    return list(map(json_xml.number, item["bbox"]))


def _degrees(item: Mapping[str, Any]) -> float:
    """CVAT writes a rotated box as the upright one, with its rotation beside it."""
    attributes = item.get("attributes")
    with contextlib.suppress(*_BAD_VALUES):  # A user's own attribute of that name may hold words.
        return json_xml.number((attributes if isinstance(attributes, dict) else item)["rotation"]) % 360
    return 0


def _has_box(item: Mapping[str, Any]) -> bool:
    """Whether `bbox` is the box around the object, so that its outline is not needed."""
    return bool(item.get("bbox")) and item["bbox"] != [0, 0, 0, 0] and not _degrees(item)


def _is_crowd(item: Mapping[str, Any]) -> bool:
    return _FLAGS[_id(item.get("iscrowd")).lower()]


def _is_crowd_mask(item: Mapping[str, Any]) -> bool:
    """Whether it has `iscrowd` and run lengths. CVAT's own attribute `is_crowd` tells a real crowd."""
    attributes = item.get("attributes")
    is_meant = isinstance(attributes, dict) and attributes.get("is_crowd") in (True, "true")
    is_marked = _FLAGS.get(_id(item.get("iscrowd")).lower(), False)
    return is_marked and isinstance(item.get("segmentation"), dict) and not is_meant


def _has_outline(item: Mapping[str, Any]) -> bool:
    """Many converters give each box its own four corners, which say no more than it does."""
    written = item.get("segmentation")
    with contextlib.suppress(*_BAD_VALUES):
        if written and isinstance(written, list) and len(written) == 1 and isinstance(ring := written[0], list):
            return len(set(ring[:20:2])) > 2 or len(set(ring[1:20:2])) > 2
    return bool(written or item.get("had_outline"))


def _outline_dropper() -> Callable[[dict[str, Any]], dict[str, Any]]:
    """Outlines are most of a large file. Beyond the sample, those with a box are dropped as it is parsed."""
    seen = itertools.count()

    def drop(item: dict[str, Any]) -> dict[str, Any]:
        if "segmentation" in item and next(seen) >= _SAMPLE and _has_box(item) and not _is_crowd_mask(item):
            item["had_outline"] = _has_outline(item)
            del item["segmentation"]
        return item

    return drop


def _run_lengths(item: Mapping[str, Any]) -> tuple[Any, int, int]:
    """The counts, the height and the width."""
    written = item["segmentation"]
    written = written[0] if isinstance(written, list) else written
    height, width = map(int, written["size"])
    return written["counts"], height, width


def _region(name: str, item: Mapping[str, Any]) -> Box | None:
    written = item.get("segmentation")
    if not written:
        return None
    if isinstance(written, dict) or (len(written) == 1 and isinstance(written[0], dict)):
        return shapes.coco_bitmap(name, *_run_lengths(item))
    if not isinstance(written, list):
        raise TypeError("its segmentation is neither polygons nor run lengths")
    # Some converters leave out the list around a lone polygon.
    rings = [ring for ring in written if ring] if isinstance(written[0], list) else [written]
    return shapes.polygons(name, rings) if rings else None


def _keypoints(item: Mapping[str, Any]) -> np.ndarray | None:
    with contextlib.suppress(*_BAD_VALUES):
        return np.array(item["keypoints"], np.float64).reshape(-1, 3) if item.get("keypoints") else None
    return None


def _pose_tables(categories: Sequence[Mapping[str, Any]], annotations: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """By id, what each category with keypoints says of them. Where it names none, they are numbered."""
    posed = (item for item in reversed(annotations) if isinstance(item.get("keypoints"), list) and item["keypoints"])
    firsts = {_id(item.get("category_id")): item for item in posed}
    tables = {
        key: {"keypoints": numbered(len(points))}
        for key, item in firsts.items()
        if (points := _keypoints(item)) is not None
    }
    for item in categories:
        if item.get("keypoints") or _id(item["id"]) in tables:
            tables.setdefault(_id(item["id"]), {}).update({key: item[key] for key in _POSE_KEYS if item.get(key)})
    return {key: tables[key] for key in sorted(tables, key=folders.natural_key)}


def _proven_format(item: Mapping[str, Any]) -> str | None:
    """The one format in which a `bbox` agrees with its polygon or, failing that, with its area."""
    with contextlib.suppress(*_BAD_VALUES):
        values = _four_numbers(item)
        readings = {name: np.array(boxes.corners_of(values, name)) for name in boxes.WORDS}
        if _degrees(item):
            return None
        if isinstance(item.get("segmentation"), list) and (shape := _region("", item)):
            fitting = [name for name, corners in readings.items() if np.abs(corners - shape.corners).max() <= 1]
        else:
            # The area of a mask is smaller than its box by any amount, so only an exact match counts.
            area = json_xml.number(item["area"])
            sides = {name: readings[name][2:] - readings[name][:2] for name in (boxes.SIZES, boxes.CORNERS)}
            fitting = [name for name, s in sides.items() if s.min() > 0 and math.isclose(s.prod(), area, rel_tol=1e-3)]
            # A converter that took corners for sizes works out the area from them too: this proves nothing.
            if boxes.CORNERS not in fitting:
                return AUTO
        return fitting[0] if len(fitting) == 1 else None
    return None


def _habits(annotations: Sequence[Mapping[str, Any]], info: str) -> tuple[bool, float]:
    """Whether the masks with `iscrowd` are single objects, and the share of images that may well have no annotation."""
    crowd_masks = sum(map(_is_crowd_mask, annotations))
    # CVAT marks every mask as a crowd, and lists the images that nobody opened.
    if any("occluded" in own for item in annotations if isinstance(own := item.get("attributes"), dict)):
        return crowd_masks > 0, missing_labels.USUAL_SHARE
    # A real crowd is rare, and lies beside single objects. Roboflow and pre-labels list only finished images.
    share = 1 if re.search("(?i)roboflow|official-ext", info) else missing_labels.LISTED_SHARE
    return 2 * crowd_masks > len(annotations), share


class CocoFile:
    """A parsed annotation file.

    Attributes:
        images: Each image's name and size, by id.
        ids: The user's id for each class name, in the order of the ids.
        names: The class name for each id, as text.
        box_format: What the numbers of a `bbox` are; AUTO if nothing shows it, and they are then sizes.
        with_outlines: Whether `truth` gives polygons and bitmaps even where there is a `bbox`.
        masks_are_objects: Whether `iscrowd` only says that an object is a mask, and not that it is a crowd.
        poses: By id, the keypoints of each category that has some. It is empty unless `with_keypoints` is given.
    """

    names: dict[str, str]
    ids: dict[str, int | str | None]

    def __init__(
        self,
        path: str,
        request: Request,
        box_format: str = AUTO,
        with_outlines: bool = False,
        unnamed_class: str = shapes.UNNAMED_CLASS,
        with_keypoints: bool = False,
    ) -> None:
        self.path, self.with_outlines, self.box_format = path, with_outlines, box_format
        self.problems: list[Problem] = []
        self.warnings: list[str] = []
        settings = ["coco", _PARSER_VERSION, path, box_format, with_outlines]
        whole, self._annotations = request.parse_once(path, settings, self._parse)
        self.images, self.names, self.ids, self.box_format, self.warnings, messages, habits, tables = whole
        self.poses = {
            key: skeletons.with_tables(skeletons.named(table["keypoints"], path), table, path)
            for key, table in (tables.items() if with_keypoints else ())
        }
        are_objects, self._usual_share = habits
        self.masks_are_objects = are_objects and (with_outlines or not request.follows("coco_masks_as_crowds"))
        if not self.names and self._annotations:
            self.names, self.ids = {_id(None): unnamed_class}, {unnamed_class: None}
        self.problems = [Problem(path, message) for message in messages]

    def _parse(self) -> Parsed:
        """What holds for the whole file, and each image's annotations."""
        path, with_outlines = self.path, self.with_outlines
        document = json_xml.read_json(path, MAX_BYTES, (lambda item: item) if with_outlines else _outline_dropper())
        self.images = self._by_id(self._list(document, "images", ("id",)), "images")
        listed = self._list(document, "categories", ("id", "name")) if document.get("categories") else []
        annotations = self._list(document, "annotations", ("image_id", "category_id")[: 1 + bool(listed)])
        used = {_id(item["category_id"]) for item in annotations if item.get("category_id") is not None}
        # With no list, the classes are called by their ids. makesense.ai writes no ids where no label was made.
        listed = listed or [{"id": int(key) if key.isdecimal() else key, "name": key} for key in used]
        by_image = grouped((_id(annotation["image_id"]), annotation) for annotation in annotations)
        if lost := [key for key in by_image if key not in self.images]:
            message = f"has boxes for {len(lost)} image ids that 'images' lacks, such as {lost[0]}. Remove them."
            self.problems.append(Problem(path, message))
        self._read_categories(self._by_id(listed, "categories"), used)
        if self.box_format == AUTO:
            self._find_box_format(annotations[:_SAMPLE])
        images = {key: {name: item[name] for name in _IMAGE_KEYS if name in item} for key, item in self.images.items()}
        messages = [problem.message for problem in self.problems]
        habits = _habits(annotations, str(document.get("info")))
        tables = _pose_tables(listed, annotations)
        return [images, self.names, self.ids, self.box_format, self.warnings, messages, habits, tables], by_image

    def _find_box_format(self, sample: Sequence[Mapping[str, Any]]) -> None:
        votes = collections.Counter(filter(None, map(_proven_format, sample)))
        best = votes.most_common(1)[0] if votes else (AUTO, 0)
        if best[0] != AUTO and best[1] >= _MAJORITY * votes.total():
            self.box_format = best[0]
            if self.box_format != boxes.SIZES:
                self.warnings.append(
                    f"{self.path}: 'bbox' holds {boxes.WORDS[self.box_format]}, as the area or the outline of"
                    f" {best[1]} boxes shows, and is read so. COCO's own are {boxes.WORDS[boxes.SIZES]}."
                    " To overrule this, set task.data.format=coco and task.data.format.box_format."
                )
        elif not self.with_outlines:
            fractions = []
            for item in sample:
                size = json_xml.stated_size(self.images.get(_id(item["image_id"])), "width", "height")
                with contextlib.suppress(*_BAD_VALUES):
                    if size and not _degrees(item):
                        fractions.append(np.divide(_four_numbers(item), size * 2).tolist())
            boxes.refuse_if_misplaced(fractions, boxes.SIZES, self.path, "coco")

    def _list(self, document: Any, key: str, needed: Sequence[str]) -> list[dict[str, Any]]:
        items = document.get(key) if isinstance(document, dict) else None
        if not isinstance(items, list):
            raise BadFileError(self.path, f"not COCO JSON: it has no list '{key}'. Export it as COCO.")
        for number, item in enumerate(items):
            for field in needed:
                if not isinstance(item, dict) or not isinstance(item.get(field), int | float | str):
                    raise BadFileError(self.path, f"{key}[{number}] has no '{field}'. Add it.")
        return items

    def _by_id(self, items: list[dict[str, Any]], key: str) -> dict[str, dict[str, Any]]:
        by_id: dict[str, dict[str, Any]] = {}
        for item in items:
            if by_id.setdefault(_id(item["id"]), item) != item:
                raise BadFileError(self.path, f"two '{key}' have the id {item['id']}. Give each its own.")
        return by_id

    def _read_categories(self, categories: Mapping[str, dict[str, Any]], used: set[str]) -> None:
        parents = [item.get("supercategory") for item in categories.values()]
        self.names, self.ids = {}, {}
        for key in sorted(categories, key=folders.natural_key):
            item = categories[key]
            # Roboflow adds the project itself as a first category, the parent of the real ones.
            if item.get("supercategory") == "none" and item["name"] in parents and key not in used:
                continue
            name = self.names[key] = class_names.checked([item["name"]], self.path)[0]
            if name in self.ids:
                self.warnings.append(f"{self.path}: the ids {self.ids[name]} and {key} are one class, '{name}'.")
            self.ids.setdefault(
                name, int(item["id"]) if isinstance(item["id"], float) and key.isdecimal() else item["id"]
            )

    def _with_stated_box(self, shape: Box, item: Mapping[str, Any]) -> Box:
        """The boxes' AP goes by `bbox`, as pycocotools' does, unless that differs from the outline by over rounding."""
        with contextlib.suppress(*_BAD_VALUES):
            corners = boxes.corners_of(_four_numbers(item), self.box_format)
            is_near = np.abs(np.subtract(corners, shape.corners)).max() <= _BOX_ROUNDING
            if is_near and _has_box(item) and corners[0] < corners[2] and corners[1] < corners[3]:
                return dataclasses.replace(shape, corners=corners)
        return shape

    def _box(self, item: Mapping[str, Any]) -> Box:
        which = f"the annotation {item.get('id', '')} of image {item['image_id']}"
        name = self.names.get(_id(item.get("category_id")))
        if name is None:
            raise BadFileError(self.path, f"{which} has the category {item.get('category_id')}, which is not listed.")
        with json_xml.reading(self.path, which):
            shape = _region(name, item) if self.with_outlines or not _has_box(item) else None
            shape = shape and self._with_stated_box(shape, item)
            points, pose = _keypoints(item), self.poses.get(_id(item.get("category_id")))
            if pose and item.get("keypoints"):
                if points is None:
                    raise ValueError("its keypoints are not numbers in threes of x, y and visibility")
                if shape is None and not (_degrees(item) or (_has_box(item) and min(_four_numbers(item)[2:]))):
                    shape = shapes.skeleton(name, points) or Box(name, (0, 0, 0, 0))
        try:
            is_object = self.masks_are_objects and _is_crowd_mask(item)
            note("masks that are marked as crowds, read as objects", is_object)
            is_crowd = _is_crowd(item) and not is_object
            area = json_xml.number(item["area"]) if item.get("area") else None
            if shape is None:
                corners = boxes.corners_of(_four_numbers(item), self.box_format)
                upright = Box(name, corners, form="outlines" if _has_outline(item) else "")
                shape = shapes.rectangle(name, corners, _degrees(item)) if _degrees(item) else upright
        except _BAD_VALUES:
            shown = {key: item.get(key) for key in ("bbox", "iscrowd", "area")}
            wanted = "a bbox of [x, y, width, height], iscrowd 0 or 1 and a number as area"
            raise BadFileError(self.path, f"{which} needs {wanted}, but has {str(shown)[:200]}.") from None
        return dataclasses.replace(
            shape, is_crowd=is_crowd, area=area, keypoints=points, keypoint_names=pose.names if pose else ()
        )

    def truth(self, image_id: str) -> GroundTruth:
        items = self._annotations.get(image_id, ())
        found = [self._box(item) for item in items]
        sizes = {json_xml.stated_size(self.images[image_id], "width", "height")} - {None}
        for item, box in zip(items, found, strict=True):
            if box.bitmaps:
                sizes.add(_run_lengths(item)[:0:-1])
        if len(sizes) > 1:
            raise BadFileError(self.path, f"a mask of image {image_id} is not of the image's size. Correct it.")
        return GroundTruth(self.path, found, size=next(iter(sizes), None))

    def file_name(self, image_id: str) -> str:
        image = self.images[image_id]
        return image_lookup.clean_path(image.get("file_name") or image.get("coco_url") or "")

    @functools.cached_property
    def _ids_by_name(self) -> dict[str, list[str]]:
        return grouped((self.file_name(key).rpartition("/")[2], key) for key in self.images)

    def truth_of(self, name: str, file_name: str, image_id: str) -> GroundTruth:
        """The truth of the example `name`, found by its file name or else by its id."""
        file_name = folders.normal(file_name).replace("\\", "/")
        named = self._ids_by_name.get(file_name.rpartition("/")[2], []) if file_name else []
        if len(named) > 1:
            named = [key for key in named if f"/{file_name}".endswith(f"/{self.file_name(key)}")]
        keys = [*named[: len(named) == 1], image_id, image_id.lstrip("0") or image_id[:1]]
        key = next((key for key in keys if key in self.images), None)
        if key is None:
            raise BadFileError(name, f"is not in {self.path}, by file name or by id. Give the matching file.")
        return self.truth(key)

    def document(self) -> file_per_split.AnnotationFile:
        blank = self.images.keys() - self._annotations.keys() if self._usual_share < 1 else ()
        entries = [
            file_per_split.Entry(self.file_name(key), key, functools.partial(self.truth, key), is_blank=key in blank)
            for key in self.images
        ]
        return file_per_split.AnnotationFile(
            self.path,
            entries,
            self.ids,
            self.problems,
            self.warnings,
            exact_names=True,
            usual_share=self._usual_share,
            skeletons=[*self.poses.values()],
        )


@register("coco", boxes.Options)
class Coco(file_per_split.AnnotationFileReader):
    label_kinds = (kinds.Boxes(), kinds.Mask())
    layouts = ("COCO JSON: annotations/instances_<split>.json, or one JSON file with the images", "a data YAML")
    layout, suffixes = "COCO JSON", (".json",)
    max_bytes = MAX_BYTES
    region_pattern = rb'"segmentation"\s*:\s*(?:\{\s*"|[\[\s]+[-\d{"])'

    @staticmethod
    def replacement(
        request: Request, path: str, with_keypoints: bool = False, with_outlines: bool = False
    ) -> CocoFile | None:
        """The parsed `task.annotation_file`, for any reader of boxes."""
        return (
            CocoFile(
                os.path.abspath(os.path.expanduser(path)), request, AUTO, with_outlines, with_keypoints=with_keypoints
            )
            if path
            else None
        )

    def rank_among_formats(self) -> float:
        return -5 if self.is_placed else -3

    def accepts(self, path: str) -> bool:
        """Tells annotations from a tool's other JSON files, without parsing them."""
        name, head = os.path.basename(path).lower(), json_xml.head(path)
        if name.startswith(_OTHER_TASKS) or head.startswith(b"[") or via.may_be_via(path):
            return False
        # COCO ships its keypoints in files of their own, beside those of all objects.
        if name.startswith(_POSES) and not self.needs_keypoints:
            return False
        if name.startswith(_INSTANCES) and self.needs_keypoints:
            poses = os.path.join(os.path.dirname(path), _POSES + os.path.basename(path)[len(_INSTANCES) :])
            if os.path.isfile(poses):
                return False
        # An empty file is a failed export, and is to be named.
        if not head or re.search(rb'"(images|annotations)"\s*:\s*\[', head):
            return True
        return any(word in name for word in (_INSTANCES, _POSES, "coco", "annotations")) and b'"shapes"' not in head

    def accepts_given(self, path: str) -> bool:
        return super().accepts_given(path) or not (
            label_studio.may_be_label_studio(path) or labelme.may_be_labelme(path) or via.may_be_via(path)
        )

    def find_in_entries(self, entries: object_reader.Entries) -> str | None:
        return super().find_in_entries(entries) or (None if entries else self.annotation_file)

    @functools.cached_property
    def _parsed(self) -> dict[str, CocoFile]:
        return {}

    def parse(self, path: str) -> file_per_split.AnnotationFile:
        if path not in self._parsed:
            self._parsed[path] = CocoFile(
                path,
                self.request,
                self.options.box_format,
                self.needs_outlines,
                self.unnamed_class,
                self.needs_keypoints,
            )
        return self._parsed[path].document()

    def list_labels(self) -> object_reader.LabelSet:
        found = super().list_labels()
        # A file that does not show what its boxes hold follows those that do.
        box_format = next((file.box_format for file in self._parsed.values() if file.box_format != AUTO), boxes.SIZES)
        for file in self._parsed.values():
            file.box_format = box_format if file.box_format == AUTO else file.box_format
        if box_format != boxes.SIZES:
            found.settings["box_format"] = box_format
            self.request.follows("coco_boxes_as_sizes", boxes.WORDS[box_format])
        return found


@writers.register_writer("coco", "boxes", "masks")
class CocoWriter(LabelWriter):
    subfolders, lists = (_IMAGES,), (_ANNOTATIONS, writers.DATA_YAML)

    def _ids(self) -> list[Any]:
        """The user's own, if they keep the order. To CVAT, 0 is no class."""
        own: list[Any] = [0, *(self.class_ids or ())]
        are_numbers = len(own) > len(self.classes) and all(type(each) is int for each in own)
        is_rising = are_numbers and all(one < other for one, other in itertools.pairwise(own))
        return own[1 : len(self.classes) + 1] if is_rising else list(range(1, len(self.classes) + 1))

    def add(self, picture: Picture, annotation: Annotation) -> list[tuple[int, dict[str, Any]]]:
        found: list[tuple[int, dict[str, Any]]] = []
        for box in writers.pixel_boxes(annotation, picture):
            width, height = round(box.right - box.left, 2), round(box.bottom - box.top, 2)
            place = {"bbox": [box.left, box.top, width, height], "area": round(width * height, 4)}
            found.append((box.label, {**place, "segmentation": [], "iscrowd": 0, "score": box.score}))
        for label, pixels in rasterize.regions_by_class(annotation.mask, self.classes):
            runs = {"counts": shapes.encode_runs(pixels.T).tolist(), "size": list(pixels.shape)}
            place = {"bbox": list(cv2.boundingRect(pixels.astype(np.uint8))), "area": int(pixels.sum())}
            # COCO's run lengths go with `iscrowd`.
            found.append((label, {**place, "segmentation": runs, "iscrowd": 1}))
        return found

    def _category(self) -> dict[str, Any]:
        """Further entries of every category."""
        return {}

    def earlier(self) -> Callable[[Picture], writers.Entry | None]:
        with self.folder.reading_own(_ANNOTATIONS) as file:
            document = collections.defaultdict(list, json.loads(file.read() or "{}"))
        labels = {category["id"]: label for label, category in enumerate(document["categories"])}
        images, kept = {image["file_name"]: image for image in document["images"]}, collections.defaultdict(list)
        for annotation in document["annotations"]:
            del annotation["id"]
            kept[annotation.pop("image_id")].append((labels[annotation.pop("category_id")], annotation))

        def entry(picture: Picture) -> writers.Entry | None:
            if not (image := images.get(picture.name)):
                return None
            sized = dataclasses.replace(picture, height=image["height"], width=image["width"])
            return writers.Entry(sized, 0, kept[image["id"]])

        return entry

    def finish(self, entries: Callable[[], Iterator[writers.Entry]]) -> None:
        ids, numbers = self._ids(), itertools.count(1)
        lists: dict[str, Iterator[dict[str, Any]]] = {
            "images": (
                {"id": image_id, "file_name": picture.name, "width": picture.width, "height": picture.height}
                for image_id, (picture, _, _) in enumerate(entries(), 1)
            ),
            "categories": (
                {"id": number, "name": name, "supercategory": "", **self._category()}
                for number, name in zip(ids, self.classes, strict=True)
            ),
            "annotations": (
                {"id": next(numbers), "image_id": image_id, "category_id": ids[label], **rest}
                for image_id, entry in enumerate(entries(), 1)
                for label, rest in entry.kept
            ),
        }
        with self.folder.writing_text(_ANNOTATIONS) as file:
            file.write('{"info": {"description": "Model-labelled by official-ext predict"}, "licenses": []')
            for key, items in lists.items():
                file.write(f',\n"{key}": ')
                files.write_json_list(file, map(json.dumps, items))
            file.write("}\n")
        self.write_data_yaml(train={"images": _IMAGES, "annotations": _ANNOTATIONS})


@writers.register_writer("coco", "boxes with keypoints")
class CocoPoseWriter(skeletons.KeypointWriter, CocoWriter):
    def _category(self) -> dict[str, Any]:
        return {"keypoints": list(self.keypoints.names), **self.tables()}

    def add(self, picture: Picture, annotation: Annotation) -> list[tuple[int, dict[str, Any]]]:
        found = super().add(picture, annotation)
        for (_, entries), (_, points) in zip(found, self.poses(picture, annotation), strict=True):
            entries["keypoints"] = [value for x, y, seen in points.tolist() for value in (x, y, int(seen))]
            entries["num_keypoints"] = int(np.count_nonzero(points[:, 2]))
        return found


@writers.register_writer("coco", "boxes with angles")
class RotatedWriter(CocoWriter):
    """COCO has no angles. As CVAT writes them, `bbox` is the box before its `rotation`."""

    field_kinds = (kinds.OrientedBoxes,)

    def add(self, picture: Picture, annotation: Annotation) -> list[tuple[int, dict[str, Any]]]:
        found: list[tuple[int, dict[str, Any]]] = []
        for box, degrees in writers.rotated_boxes(annotation, picture, self.fields[0]):
            width, height = round(box.right - box.left, 2), round(box.bottom - box.top, 2)
            place = {"bbox": [box.left, box.top, width, height], "area": round(width * height, 4)}
            rest = {"segmentation": [], "iscrowd": 0, "score": box.score, "attributes": {"rotation": degrees}}
            found.append((box.label, {**place, **rest}))
        return found


@writers.register_writer("coco", "boxes with masks")
class CocoMaskWriter(CocoWriter):
    field_kinds = (kinds.InstanceMasks,)

    def add(self, picture: Picture, annotation: Annotation) -> list[tuple[int, dict[str, Any]]]:
        found, size = [], (picture.height, picture.width)
        for box, field, value in writers.pixel_masks(annotation, picture, self.fields[0]):
            pixels, left, top = field.patch(value, size)
            x, y, width, height = cv2.boundingRect(pixels.view(np.uint8))
            place = {"bbox": [left + x, top + y, width, height], **field.to_json(value, size)}
            found.append((box.label, {**place, "iscrowd": 0, "score": box.score}))
        return found
