"""Finds which format a data set's boxes are in, and lists its examples."""

import functools
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from official_ext.common.errors import UserError
from official_ext.data import images
from official_ext.data.formats import class_names, data_yaml, demo, folders, locations, records
from official_ext.data.formats.detection import box_records, boxes, coco, label_files, voc, yolo
from official_ext.data.source import DEMO, Example, Item, Request, Source, Split

_LAYOUTS = (
    "COCO JSON: annotations/instances_<split>.json, or one JSON file with the images",
    "Pascal VOC: JPEGImages/ and Annotations/, or an XML file beside each image",
    "YOLO text: images/ and labels/, or a text file beside each image",
    "a data YAML",
)


def _scored_split(splits: Collection[str], annotations: coco.CocoFile | None) -> str | None:
    """The split whose truth an annotation file gives."""
    if annotations is None:
        return None
    for split in ("validation", "test"):
        if split in splits:
            return split
    raise UserError("task.annotation_file gives the validation split's boxes, but the data has no such split.")


def _classes(
    request: Request, ids: Mapping[str, int | str | None], annotations: coco.CocoFile | None
) -> tuple[Sequence[str], list[int | str] | None]:
    ids = {**ids, **(annotations.ids if annotations else {})}
    classes = request.classes or tuple(ids)
    numbers = [ids.get(class_names.clean(name)) for name in classes]
    if all(number is None for number in numbers):
        return classes, None
    return classes, [name if number is None else number for name, number in zip(classes, numbers, strict=True)]


def _load(path: str, truth: Callable[[], boxes.Truth], index: Mapping[str, int]) -> Example:
    return boxes.example(images.read_bytes(path), path, truth(), index)


def _classes_in(truth: Callable[[], boxes.Truth], index: Mapping[str, int]) -> list[int]:
    return [index[box.name] for box in truth().boxes if box.name in index and not box.is_crowd]


def _items(part: boxes.Part, index: Mapping[str, int]) -> Iterator[Item]:
    for path, truth in part.images:
        peek = functools.partial(_classes_in, truth, index)
        yield Item(path, functools.partial(_load, path, truth, index), peek_classes=peek)


def _annotated(paths: Sequence[str], annotations: coco.CocoFile) -> boxes.Part:
    part = boxes.Part(label_files=[annotations.path], problems=list(annotations.problems))
    for path in paths:
        stem = os.path.splitext(os.path.basename(path))[0]
        part.images.append((path, functools.partial(annotations.truth_of, path, path, stem)))
    return part


def _source(request: Request, annotations: coco.CocoFile | None, found: boxes.Dataset) -> Source:
    classes, class_ids = _classes(request, found.ids, annotations)
    if annotations and (scored := _scored_split(found.parts, annotations)):
        found.parts[scored] = _annotated([path for path, _ in found.parts[scored].images], annotations)
    index = class_names.indices(classes)
    # A YOLO file's numbers mean nothing without the names, which no label file holds.
    settings = {"classes": list(classes), "names": list(found.ids) if found.layout == yolo.LAYOUT else []}
    splits = {
        split: Split(
            functools.partial(_items, part, index),
            [*(path for path, _ in part.images), *part.label_files],
            settings,
        )
        for split, part in found.parts.items()
    }
    problems = {split: part.problems for split, part in found.parts.items() if part.problems}
    return Source(found.layout, splits, classes, class_ids, problems, found.warnings)


def _names_near(root: str, splits: Mapping[str, label_files.Listing]) -> tuple[str, ...] | None:
    homes = [os.path.dirname(listing.labels[0]) for listing in splits.values() if listing.labels]
    return class_names.find_names(root, *homes, *(os.path.dirname(home) for home in homes if home != root))


def _from_entries(
    request: Request, entries: Mapping[str, Sequence[data_yaml.Entry]], data: data_yaml.DataYaml | None = None
) -> boxes.Dataset | None:
    """Reads splits that a data YAML or the config has placed."""

    def coco_place(entry: data_yaml.Entry, split: str) -> tuple[str, str | None] | None:
        if entry.labels:
            return (entry.labels, entry.images) if folders.suffix(entry.labels) == ".json" else None
        if folders.suffix(entry.images) == ".json":
            return entry.images, None
        inside = coco.find(entry.images) if os.path.isdir(entry.images) else {}
        path = inside.get(split) or inside.get("train")
        return (path, None) if path else None

    names, warnings = (data.names, data.warnings) if data else (None, [])
    root = data.root if data else next(iter(entries.values()))[0].images
    root = root if os.path.isdir(root) else os.path.dirname(root)
    given = [path for group in entries.values() for entry in group for path in (entry.images, entry.labels or "")]
    for suffix in () if ".json" in map(folders.suffix, given) else (yolo.SUFFIX, voc.SUFFIX):
        splits = {
            split: label_files.joined(label_files.list_place(e.images, suffix, e.labels, root) for e in group)
            for split, group in entries.items()
        }
        if not any(listing.labels for listing in splits.values()):
            continue
        if suffix == voc.SUFFIX:
            return voc.dataset(splits, request.classes or names, warnings)
        numbered = tuple(map(str, range(data.count or 0))) if data else None
        names = names or _names_near(root, splits) or request.classes or numbered
        return yolo.dataset(splits, names, warnings, bool(data and data.has_keypoints))
    places = {split: [coco_place(entry, split) for entry in group] for split, group in entries.items()}
    if not all(place for group in places.values() for place in group):
        return None
    found = coco.dataset({split: list(filter(None, group)) for split, group in places.items()})
    found.warnings += warnings
    if names:
        found.ids = {name: found.ids.get(name) for name in names}
    return found


def _find(request: Request, root: str) -> boxes.Dataset | None:
    if yaml_file := data_yaml.find(root):
        data = data_yaml.read(yaml_file)
        found = _from_entries(request, data.splits, data)
        if found is None:
            raise UserError(
                f"{yaml_file}: its images have no labels. Looked for .txt and .xml files beside the images "
                "and in labels/ beside images/, and for COCO JSON."
            )
        return found
    if not os.path.isdir(root):
        return coco.dataset({"train": [(root, None)]}) if folders.suffix(root) == ".json" else None
    if files := coco.find(root):
        return coco.dataset({split: [(path, None)] for split, path in files.items()})
    if listed := label_files.find(root, voc.SUFFIX):
        return voc.dataset(listed[0], request.classes, listed[1])
    if listed := label_files.find(root, yolo.SUFFIX):
        return yolo.dataset(listed[0], _names_near(root, listed[0]) or request.classes, listed[1])
    return None


def _from_places(request: Request, annotations: coco.CocoFile | None, places: dict[str, list[str]]) -> Source:
    scored = _scored_split(places, annotations)
    bare = {split: paths for split, paths in places.items() if split == scored and all(map(os.path.isdir, paths))}
    entries = {split: [data_yaml.Entry(p) for p in paths] for split, paths in places.items() if split not in bare}
    found = _from_entries(request, entries) if entries else boxes.Dataset("COCO JSON", {}, {})
    if found is None:
        raise folders.no_layout(next(iter(entries.values()))[0].images, "detection", _LAYOUTS[:3])
    for split, paths in bare.items():
        found.parts[split] = boxes.Part([(p, boxes.no_label_file) for path in paths for p in folders.list_images(path)])
    return _source(request, annotations, found)


def _decode(
    names: Mapping[int, str], index: Mapping[str, int], given: coco.CocoFile | None, record: records.Record
) -> Example:
    truth = given.truth_of(record.name, *box_records.identity(record)) if given else box_records.truth(names, record)
    return boxes.example(box_records.image_bytes(record), record.name, truth, index)


def _from_records(request: Request, annotations: coco.CocoFile | None, sets: locations.RecordSets) -> Source:
    warnings: list[str] = []
    known = {int(key): name for key, name in annotations.names.items() if key.isdecimal()} if annotations else {}
    names, ids = box_records.find_classes(sets, request.classes, known, warnings)
    classes, class_ids = _classes(request, ids, annotations)
    index = class_names.indices(classes)
    scored = _scored_split(sets, annotations)
    settings = {"classes": list(classes), "names": sorted(map(list, names.items()))}
    splits = {}
    for split, found in sets.items():
        given = annotations if split == scored else None
        made = found.split(functools.partial(_decode, names, index, given), settings)
        splits[split] = Split(made.items, [*made.files, given.path], made.settings, made.seekable) if given else made
    return Source(found.layout, splits, classes, class_ids, warnings=warnings)


def read(request: Request, annotation_file: str = "") -> Source:
    """Finds the format that the request points at and lists its examples, each an `image` with its boxes.

    Args:
        request: What to read.
        annotation_file: A COCO JSON file that replaces the validation split's own boxes. DEMO ignores it.
    """
    if request.location == DEMO:
        return demo.detection(request)
    annotations = coco.CocoFile(os.path.abspath(os.path.expanduser(annotation_file))) if annotation_file else None

    def from_folder(root: str) -> Source | None:
        found = _find(request, root)
        return _source(request, annotations, found) if found else None

    return locations.read(
        request,
        "detection",
        _LAYOUTS,
        from_folder,
        functools.partial(_from_places, request, annotations),
        functools.partial(_from_records, request, annotations),
    )
