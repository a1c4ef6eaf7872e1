"""COCO JSON."""

import collections
import contextlib
import functools
import json
import math
import os
import re
import urllib.parse
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from official_ext.common import files
from official_ext.common.errors import UserError
from official_ext.data.formats import class_names, folders, pairs
from official_ext.data.formats.detection import boxes
from official_ext.data.formats.text import parse_number
from official_ext.data.source import SPLITS, BadFileError, Problem

MAX_BYTES = 1 << 30
_OTHER_TASKS = ("captions", "person_keypoints", "stuff", "panoptic", "image_info")
_HEAD_BYTES = 1 << 16
_FLAGS = {"0": False, "false": False, "none": False, "": False, "1": True, "true": True}


def _id(value: Any) -> str:
    """7, 7.0 and "7" are one id."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def _slim(members: list[tuple[str, Any]]) -> dict[str, Any]:
    item = dict(members)
    if len(item) != len(members):
        counts = collections.Counter(key for key, _ in members)
        raise ValueError(f"the key '{counts.most_common(1)[0][0]}' stands twice in one object")
    # Outlines are most of a large file, and are dropped as it is parsed.
    if item.get("bbox"):
        item.pop("segmentation", None)
    return item


def _number(value: Any) -> float:
    number = parse_number(value) if isinstance(value, str) else float(value)
    if isinstance(value, bool) or not math.isfinite(number):
        raise ValueError(value)
    return number


class CocoFile:
    """A parsed annotation file.

    Attributes:
        images: Each image's entry, by id.
        ids: The user's id for each class name, in the order of the ids.
        names: The class name for each id, as text.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self.problems: list[Problem] = []
        self.warnings: list[str] = []
        try:
            document = json.loads(files.read_bytes(path, MAX_BYTES), object_pairs_hook=_slim)
        except UnicodeDecodeError as error:
            raise BadFileError(path, f"byte {error.start} is not UTF-8 text. Save the file as UTF-8.") from None
        except (ValueError, RecursionError) as error:
            raise BadFileError(path, f"not valid JSON ({error}). Correct it, or export it again.") from None
        self.images = self._by_id(self._list(document, "images", ("id",)), "images")
        categories = self._by_id(self._list(document, "categories", ("id", "name")), "categories")
        self._annotations = collections.defaultdict(list)
        for annotation in self._list(document, "annotations", ("image_id", "category_id")):
            self._annotations[_id(annotation["image_id"])].append(annotation)
        if lost := [key for key in self._annotations if key not in self.images]:
            message = f"has boxes for {len(lost)} image ids that 'images' lacks, such as {lost[0]}. Remove them."
            self.problems.append(Problem(path, message))
        self._read_categories(categories)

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

    def _read_categories(self, categories: Mapping[str, dict[str, Any]]) -> None:
        used = {_id(item["category_id"]) for items in self._annotations.values() for item in items}
        parents = [item.get("supercategory") for item in categories.values()]
        self.names: dict[str, str] = {}
        self.ids: dict[str, int | str] = {}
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

    def _box(self, item: Mapping[str, Any]) -> boxes.Box:
        which = f"the annotation {item.get('id', '')} of image {item['image_id']}"
        name = self.names.get(_id(item["category_id"]))
        if name is None:
            raise BadFileError(self.path, f"{which} has the category {item['category_id']}, which is not listed.")
        try:
            if not isinstance(item["bbox"], list):
                raise TypeError
            left, top, width, height = map(_number, item["bbox"])
            is_crowd = _FLAGS[_id(item.get("iscrowd")).lower()]
            area = _number(item["area"]) if item.get("area") else None
        except (KeyError, TypeError, ValueError, OverflowError):
            shown = {key: item.get(key) for key in ("bbox", "iscrowd", "area")}
            wanted = "a bbox of [x, y, width, height], iscrowd 0 or 1 and a number as area"
            raise BadFileError(self.path, f"{which} needs {wanted}, but has {str(shown)[:200]}.") from None
        return boxes.Box(name, (left, top, left + width, top + height), is_crowd, area)

    def truth(self, image_id: str) -> boxes.Truth:
        image, size = self.images[image_id], None
        with contextlib.suppress(KeyError, TypeError, ValueError, OverflowError):
            size = _number(image["width"]), _number(image["height"])
        found = [self._box(item) for item in self._annotations.get(image_id, ())]
        return boxes.Truth(self.path, found, size=size if size and all(size) else None)

    def file_name(self, image_id: str) -> str:
        image = self.images[image_id]
        return folders.normal(str(image.get("file_name") or image.get("coco_url") or "").strip()).replace("\\", "/")

    @functools.cached_property
    def _ids_by_name(self) -> dict[str, list[str]]:
        by_name = collections.defaultdict(list)
        for image_id in self.images:
            by_name[self.file_name(image_id).rpartition("/")[2]].append(image_id)
        return by_name

    def truth_of(self, name: str, file_name: str, image_id: str) -> boxes.Truth:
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


class _ImageFinder:
    """Finds the file that a `file_name` means in the first of some folders that holds it."""

    def __init__(self, places: Sequence[str]) -> None:
        self.places = list(dict.fromkeys(places))
        self._listed: dict[str, dict[str, str]] = {}

    def _listing(self, place: str) -> dict[str, str]:
        if place not in self._listed:
            paths = folders.list_images(place)
            exact = {folders.normal(path[len(place) + 1 :]).replace(os.sep, "/"): path for path in paths}
            self._listed[place] = {key.lower(): path for key, path in exact.items()} | exact
        return self._listed[place]

    def find(self, file_name: str) -> str | None:
        # A path from another machine, or a URL, is shortened from the left until it fits.
        for text in dict.fromkeys((file_name, urllib.parse.unquote(file_name))):
            parts = text.split("/")
            for rest in ("/".join(parts[start:]) for start in range(len(parts))):
                for listing in map(self._listing, self.places):
                    if path := listing.get(rest) or listing.get(rest.lower()):
                        return path
        return None


def _image_folders(path: str, split: str) -> Iterator[str]:
    """Where a file's images may be, the likeliest first."""
    here = os.path.dirname(path)
    is_apart = os.path.basename(here).lower() in ("annotations", "annotation", "labels", "json")
    words = re.split(r"[-_. ]", os.path.basename(path).lower())
    for root in (here, os.path.dirname(here)) if is_apart else (here,):
        images = pairs.named_folder(root, (*pairs.IMAGE_FOLDERS, "data"))
        for parent in (images, root) if images else (root,):
            inside = folders.subfolders(parent)
            named = [folder for name, folder in inside.items() if name.lower() in words]
            yield from named or (folder for name, folder in inside.items() if folders.split_of(name) == split)
        yield from (images, root) if images else (root,)


def part(coco: CocoFile, split: str, images: str | None = None) -> boxes.Part:
    finder = _ImageFinder([images] if images else list(_image_folders(coco.path, split)))
    found = boxes.Part(label_files=[coco.path], problems=list(coco.problems))
    owners: dict[str, str] = {}
    for image_id in coco.images:
        name = coco.file_name(image_id)
        path = finder.find(name)
        if path is None:
            message = f"lists the image '{name}' (id {image_id}), which is not in {finder.places[0]}. Add it."
            found.problems.append(Problem(coco.path, message))
        elif owners.setdefault(path, image_id) != image_id:
            message = f"the ids {owners[path]} and {image_id} are both the image {path}. Keep one."
            found.problems.append(Problem(coco.path, message))
        else:
            found.images.append((path, functools.partial(coco.truth, image_id)))
    found.images.sort(key=lambda entry: folders.normal(entry[0]))
    return found


def _may_be_coco(path: str) -> bool:
    """Tells annotations from a tool's other JSON files, without parsing them."""
    name = os.path.basename(path).lower()
    if name.startswith(_OTHER_TASKS):
        return False
    with contextlib.suppress(OSError), open(path, "rb") as file:
        head = file.read(_HEAD_BYTES).replace(b"\0", b"")
        # An empty file is a failed export, and is to be named.
        if not head or re.search(rb'"(images|annotations)"\s*:\s*\[', head):
            return True
    return "instances" in name or "coco" in name or "annotations" in name


def find(root: str) -> dict[str, str]:
    """The annotation file of each split under a folder."""
    places: list[tuple[str | None, str | None]] = [(None, root), (None, folders.inside(root, "annotations"))]
    for name, folder in folders.subfolders(root).items():
        if split := folders.split_of(name):
            places += [(split, folder), (split, folders.inside(folder, "annotations"))]
    groups = collections.defaultdict(list)
    for split, place in places:
        for path in filter(_may_be_coco, folders.files_in(place, (".json",)) if place else ()):
            words = re.split(r"[-_. ]", os.path.basename(path))
            groups[split or next(filter(None, map(folders.split_of, words)), None)].append(path)
    # A file of no split, beside files of splits, is the whole that they were cut from.
    whole = groups.pop(None, [])
    if whole and ("train" not in groups):
        groups["train"] = whole
    for split, paths in groups.items():
        if len(paths) > 1:
            raise UserError(
                f"{root}: both {paths[0]} and {paths[1]} could hold the {split} split. "
                "Give one of them to --data, or name the splits in a data YAML."
            )
    return {split: groups[split][0] for split in SPLITS if split in groups}


def dataset(places: Mapping[str, Sequence[tuple[str, str | None]]]) -> boxes.Dataset:
    """Reads each split's annotation files; with each goes its images' folder, or None to have it found."""
    ids: dict[str, int | str] = {}
    found = boxes.Dataset("COCO JSON", {}, ids)
    for split, entries in places.items():
        whole = found.parts[split] = boxes.Part()
        for path, images in entries:
            try:
                coco = CocoFile(path)
            except BadFileError as error:
                if not any(other.images for other in found.parts.values()):
                    raise
                whole.problems.append(error.problem)
                continue
            whole.extend(part(coco, split, images))
            ids.update({name: value for name, value in coco.ids.items() if name not in ids})
            found.warnings += coco.warnings
    listed = {path for whole in found.parts.values() for path, _ in whole.images}
    homes = sorted({os.path.dirname(path) for path in listed})
    if left := [p for home in homes for p in folders.files_in(home, folders.IMAGE_SUFFIXES) if p not in listed]:
        found.warnings.append(f"{len(left)} images are in no annotation file and are not read, such as {left[0]}.")
    return found
