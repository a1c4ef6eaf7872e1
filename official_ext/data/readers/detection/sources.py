"""What a format has listed, as a Source of boxes or masks. An annotation file may replace one split's boxes."""

import contextlib
import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from official_ext.common.errors import UserError
from official_ext.data import images
from official_ext.data.readers.detection import box_records, boxes, coco, painting, shapes
from official_ext.data.readers.parsers import class_names, missing_labels, record_files
from official_ext.data.readers.parsers.mask_decoder import MaskOptions
from official_ext.data.source import Example, Item, Request, Source, Split

_SAMPLE, _WHOLLY_COVERED = 10, 0.99


def annotations(request: Request, path: str) -> coco.CocoFile | None:
    """The parsed `task.annotation_file`, if there is one."""
    return coco.CocoFile(os.path.abspath(os.path.expanduser(path)), request) if path else None


def scored_split(splits: Collection[str]) -> str:
    """The split whose truth an annotation file gives."""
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
    drawn = truth()
    objects = dataclasses.replace(drawn, boxes=shapes.as_boxes(drawn.boxes))
    return boxes.example(drawn.image or images.read_bytes(path), path, objects, index)


def _classes_in(truth: Callable[[], boxes.Truth], index: Mapping[str, int]) -> list[int]:
    return [index[box.name] for box in truth().boxes if box.name in index and not box.is_crowd]


def _load_mask(path: str, truth: Callable[[], boxes.Truth], legend: painting.Legend) -> Example:
    drawn = truth()
    return painting.example(drawn.image or images.read_bytes(path), path, drawn, legend)


def _mask_classes(truth: Callable[[], boxes.Truth], legend: painting.Legend) -> list[int]:
    return painting.classes_in(truth(), legend)


def _items(part: boxes.Part, load: Callable[..., Example], peek: Callable[..., list[int]], key: Any) -> Iterator[Item]:
    for path, truth in part.images:
        yield Item(path, functools.partial(load, path, truth, key), peek_classes=functools.partial(peek, truth, key))


def _source(
    found: boxes.Dataset,
    items: Callable[[boxes.Part], Iterator[Item]],
    settings: Mapping[str, Any],
    classes: Sequence[str],
    class_ids: Sequence[int | str] | None = None,
) -> Source:
    splits = {
        split: Split(
            functools.partial(items, part),
            [*(path for path, _ in part.images), *part.label_files],
            {"classes": list(classes), "names": [], **found.settings, **settings},
        )
        for split, part in found.parts.items()
    }
    problems = {split: part.problems for split, part in found.parts.items() if part.problems}
    source = Source(found.layout, splits, classes, class_ids, problems, found.warnings)
    return dataclasses.replace(source, left_out=found.left_out, corrections=found.corrections)


def _annotated(paths: Sequence[str], annotations: coco.CocoFile) -> boxes.Part:
    part = boxes.Part(label_files=[annotations.path], problems=list(annotations.problems))
    for path in paths:
        stem = os.path.splitext(os.path.basename(path))[0]
        part.images.append((path, functools.partial(annotations.truth_of, path, path, stem)))
    return part


def _settle_unlabelled(request: Request, found: boxes.Dataset) -> None:
    """Leaves out the images with no label that are no background, and the splits that then have nothing to score."""
    for split, part in list(found.parts.items()):
        total = len(part.images)
        left_out, problems = missing_labels.settle(request, part.unlabelled, total, found.lack, found.usual_share)
        # Competitions list their test images with no labels.
        if split == "test" and problems and len(left_out) == total and len(found.parts) > 1:
            problems = []
        part.images = [image for image in part.images if image[0] not in left_out]
        part.problems += problems
        found.left_out |= left_out
        if split != "train" and left_out and not (part.images or part.problems):
            del found.parts[split]


def from_parts(request: Request, annotations: coco.CocoFile | None, found: boxes.Dataset) -> Source:
    classes, class_ids = _classes(request, found.ids, annotations)
    if annotations:
        scored = scored_split(found.parts)
        found.parts[scored] = _annotated([path for path, _ in found.parts[scored].images], annotations)
    _settle_unlabelled(request, found)
    items = functools.partial(_items, load=_load, peek=_classes_in, key=class_names.indices(classes))
    return _source(found, items, {}, classes, class_ids)


def _cover_their_images(found: boxes.Dataset) -> bool:
    """Whether the shapes leave no room for a background, in the first images that can be read."""
    shares = []
    for _, truth in itertools.islice((image for part in found.parts.values() for image in part.images), _SAMPLE):
        with contextlib.suppress(UserError):
            shares.append(painting.covered_share(truth()))
            if shares[-1] < _WHOLLY_COVERED:
                return False
    return bool(shares)


def masks_from_parts(request: Request, options: MaskOptions, found: boxes.Dataset, are_listed: bool = False) -> Source:
    """`are_listed` says that a data YAML names the classes. If they are all that the masks have, its order holds."""
    _settle_unlabelled(request, found)
    names = request.classes or (painting.without_ignored(found.ids) if are_listed else ())
    has_background = any(map(painting.is_background, names))
    is_covered = len(names) > 1 and not has_background and _cover_their_images(found)
    # Of two classes, the second is scored as the foreground.
    fits = not painting.is_background(names[1]) if len(names) == 2 else not options.binary
    given = names if (has_background or is_covered) and fits else request.classes
    legend = painting.legend(found.ids, given, options, is_covered)
    found.warnings += legend.warnings
    items = functools.partial(_items, load=_load_mask, peek=_mask_classes, key=legend)
    return _source(found, items, {"mask_values": dict(legend.values), "ground": legend.ground}, legend.classes)


def _decode(
    names: Mapping[int, str], index: Mapping[str, int], given: coco.CocoFile | None, record: record_files.Record
) -> Example:
    truth = given.truth_of(record.name, *box_records.identity(record)) if given else box_records.truth(names, record)
    return boxes.example(box_records.image_bytes(record), record.name, truth, index)


def from_records(request: Request, annotations: coco.CocoFile | None, sets: record_files.RecordSets) -> Source:
    known = {int(key): name for key, name in annotations.names.items() if key.isdecimal()} if annotations else {}
    names, ids = box_records.find_classes(request, sets, known)
    classes, class_ids = _classes(request, ids, annotations)
    index = class_names.indices(classes)
    scored = scored_split(sets) if annotations else None
    settings = {"classes": list(classes), "names": sorted(map(list, names.items()))}
    splits = {}
    for split, found in sets.items():
        given = annotations if split == scored else None
        made = found.split(functools.partial(_decode, names, index, given), settings)
        splits[split] = Split(made.items, [*made.files, given.path], made.settings, made.seekable) if given else made
    return Source(found.layout, splits, classes, class_ids)
