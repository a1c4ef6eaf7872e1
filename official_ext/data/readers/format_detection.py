"""Picks the reader for a request: the one that `task.data.format` names, or else the one that finds the data."""

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from official_ext import kinds
from official_ext.common import manifest
from official_ext.common.errors import UserError
from official_ext.common.registry import AUTO, READERS
from official_ext.data import file_report, folders
from official_ext.data.readers import demo
from official_ext.data.readers.base import BoxOptions, Reader, TaskOptions
from official_ext.data.readers.parsers import class_names, data_yaml, input_paths, missing_labels
from official_ext.data.readers.parsers.mask_decoder import MaskOptions
from official_ext.data.readers.parsers.raster_patches import RasterOptions
from official_ext.data.source import DEMO, READER_RULE, BadFileError, Request, Source, Split, collecting_files

_KEY, _CLASS_FOLDERS = "task.data.format", "class_folders"
# A data set of letters has many.
_MOST_SPELLINGS = 3
# For each shipped kind: its job's name, an experiment that does it, and the options of a task that gives none.
_JOBS: dict[type[kinds.Kind], tuple[str, str, TaskOptions]] = {
    kinds.MultiLabel: ("multi-label classification", "classify with task.multi_label=true", None),
    kinds.Class: ("classification", "classify or --experiment=vgg16_custom", None),
    kinds.Mask: ("segmentation", "segment or --experiment=icnet_custom (fcn_land_cover for rasters)", MaskOptions()),
    kinds.Boxes: ("detection", "detect or --experiment=yolo_custom", BoxOptions()),
}


@dataclasses.dataclass(frozen=True)
class _Reading:
    """A reader that has found data, and what it saw."""

    name: str
    reader: Reader
    evidence: str
    files: list[str]

    def __str__(self) -> str:
        return f"{self.name} ({self.evidence})"


@dataclasses.dataclass(frozen=True)
class _Need:
    """What a task needs of a reader."""

    wanted: Sequence[kinds.Kind]
    options: TaskOptions

    @classmethod
    def of(cls, wanted: Sequence[kinds.Kind], options: TaskOptions = None) -> "_Need":
        defaults = (job[2] for kind in wanted for base, job in _JOBS.items() if isinstance(kind, base))
        return cls(wanted, options or next(filter(None, defaults), None))

    @property
    def image_type(self) -> str:
        return "raster" if isinstance(self.options, RasterOptions) else "photograph"

    @property
    def job(self) -> str:
        names = [_JOBS.get(type(kind), [type(kind).__name__])[0] for kind in self.wanted]
        return "raster" if self.image_type == "raster" else " and ".join(names)

    def is_met_by(self, reader: type[Reader]) -> bool:
        def is_given(kind: kinds.Kind) -> bool:
            required = {name for name, field in kind.label_fields.items() if field.required}
            if reader.reads_shapes:
                required -= {field.name for field in kind.further_fields if field.reads_shapes}
            return any(
                (isinstance(kind, type(own)) or isinstance(own, type(kind))) and required <= set(own.label_fields)
                for own in reader.label_kinds
            )

        return self.image_type in reader.image_types and all(map(is_given, self.wanted))

    def readers(self) -> list[str]:
        return [name for name, entry in READERS.items() if self.is_met_by(entry.part)]

    def make(self, name: str, request: Request) -> Reader:
        entry = READERS[name]
        options = entry.config(**(request.format_options if name == request.format else {})) if entry.config else None
        return entry.part(dataclasses.replace(request, followed={}), options, self.wanted, self.options)


def _readings(names: Iterable[str], request: Request, need: _Need) -> list[_Reading]:
    """Those that find data at one place, best first. A reader's error counts only if no better one has found any."""
    readers = {name: need.make(name, request) for name in names}
    found: list[_Reading] = []
    for name in sorted(readers, key=lambda name: -readers[name].rank()):
        try:
            with collecting_files(files := list[str]()):
                evidence = readers[name].find()
            if evidence:
                found.append(_Reading(name, readers[name], str(evidence), files))
        except UserError:
            if not found:
                raise
    return found


def _places(request: Request) -> Iterator[Request]:
    """The request, then the same within the lone folders that unpacking an archive leaves."""
    for place in folders.unwrapped(request.location) if request.location else [""]:
        yield dataclasses.replace(request, location=place)


def _search(names: Sequence[str], request: Request, need: _Need) -> list[_Reading]:
    fallbacks = [name for name in names if READERS[name].part.is_fallback]
    for place in _places(request):
        if found := _readings((name for name in names if name not in fallbacks), place, need):
            return found
        if names != fallbacks and place.location and data_yaml.find(place.location):
            return []  # It says where the data is, so nothing else in its folder is.
    return _readings(fallbacks, request, need)


def _usable(names: Iterable[str], request: Request) -> list[str]:
    return [name for name in names if request.location or READERS[name].part.reads_input_paths]


def _other_readings(request: Request, need: _Need) -> str:
    """Advice for data that the readers which were asked did not find, where another would."""
    with contextlib.suppress(UserError):
        if request.format != AUTO and (found := _search(_usable(need.readers(), request), request, need)):
            return f"It can be read as {found[0]}: set {_KEY}={found[0].name}, or {AUTO}."
    with contextlib.suppress(UserError):
        asks = request.location and need.image_type != "raster"
        if asks and (found := _search(["vectors"], request, _Need.of([kinds.Mask()], RasterOptions()))):
            return f"It looks like rasters with polygons, {found[0]}. If it is, use --experiment=fcn_land_cover."
    with contextlib.suppress(UserError):
        poses = _Need.of([kinds.Boxes(fields=[kinds.Keypoints()])])
        for each in _search(["coco", "deeplabcut"], request, poses) if request.location else ():
            if each.name != "coco" or "keypoints" in os.path.basename(each.evidence):
                return f"It looks like keypoint data, {each}. If it is, use --experiment=detect_keypoints."
    # Almost any folders pass for classes, so those come last.
    for kind, (job, experiment, _) in reversed(_JOBS.items() if request.location else {}.items()):
        other = _Need.of([kind()])
        # A reader of shapes finds boxes for one job, and polygons for another.
        names = [name for name in other.readers() if name not in need.readers() or job != need.job]
        with contextlib.suppress(UserError):
            if found := _search(names, request, other):
                if kind is kinds.Class and list(need.wanted) == [kinds.MultiLabel()]:
                    return f"It has one class an image, as {found[0]}. Leave task.multi_label unset."
                if found[0].name == _CLASS_FOLDERS and file_report.has_label_files(request.location):
                    break
                too = " Its shapes suit segment too." * (kind is kinds.Boxes and _has_shapes(found[0], request))
                return f"It looks like {job} data, {found[0]}. If it is, use --experiment={experiment}.{too}"
    return ""


def _has_shapes(reading: _Reading, request: Request) -> bool:
    masks = _Need.of([kinds.Mask()])
    return reading.name in masks.readers() and bool(_search([reading.name], request, masks))


def _refused_classes(names: Sequence[str], request: Request, need: _Need) -> str:
    """Advice for folders that were not taken for classes."""
    with contextlib.suppress(UserError):
        if _CLASS_FOLDERS in names and (
            found := _search([_CLASS_FOLDERS], dataclasses.replace(request, format=_CLASS_FOLDERS), need)
        ):
            return (
                f"By their names or their masks, {found[0].evidence} are those of another layout."
                f" If they are the classes, set {_KEY}={_CLASS_FOLDERS}."
            )
    return ""


def _nothing_found(names: Sequence[str], request: Request, need: _Need) -> UserError:
    # The most particular come first: last are a layout that several readers take, and the readers of every kind.
    by_breadth = sorted(names, key=lambda name: len(READERS[name].part.label_kinds))
    named = [layout for name in by_breadth for layout in READERS[name].part.layouts or [name]]
    layouts = sorted(dict.fromkeys(named), key=named.count)
    where = request.location or input_paths.first_path(request)
    job = need.job if request.format == AUTO else request.format
    described = next(filter(None, (data_yaml.find(place.location) for place in _places(request) if place.location)), "")
    message = str(folders.no_layout(where, job, list(layouts)))
    if described:
        message = f"{described}: its images have no labels for this task. {message.removeprefix(f'{described}: ')}"
    advice = [_other_readings(request, need)]
    if not advice[0] and os.path.isdir(where):
        advice = list(map(str, file_report.unread(where, folders.IMAGE_SUFFIXES, with_labels=True)))
    return UserError("\n".join(filter(None, [message, *advice, _refused_classes(names, request, need)])))


def _candidates(request: Request, need: _Need) -> list[str]:
    if request.format == AUTO:
        if not need.readers():
            raise UserError(
                f"No registered reader gives the labels that this task needs: {need.job}."
                " Register one and pass it with --import, or give the task a read_data of its own."
            )
        return _usable(need.readers(), request)
    reader = READERS.require(request.format, _KEY).part
    if not need.is_met_by(reader):
        gives = " or ".join(_Need.of([kind]).job for kind in reader.label_kinds)
        raise UserError(
            f"{_KEY}: {request.format} reads {gives} data with {' or '.join(reader.image_types)}s, but this task needs"
            f" {need.job} data. Choose from: {', '.join([AUTO, *need.readers()])}."
        )
    if not _usable([request.format], request):
        raise UserError(f"{_KEY}: {request.format} reads only what --data names. Give it the folder.")
    return [request.format]


def _demo(request: Request, need: _Need) -> Source:
    if request.format != AUTO:
        raise UserError(f"{_KEY}: --data=demo is generated, so {request.format} has nothing to read. Set it to {AUTO}.")
    if source := demo.generate(request, need.wanted, need.options):
        return source
    raise UserError(f"--data=demo: there is no demo data for {need.job}. Give --data a folder.")


def _with_settings(source: Source, reading: _Reading) -> Source:
    """Adds all that the reader was told to each split's settings, so that a change renews the cache."""
    reader, classes = reading.reader, list(source.classes or ())
    is_numbered = classes == [str(index) for index in range(len(classes))]
    told: dict[str, Any] = {"name": reading.name, "classes": [] if is_numbered else classes}
    for key, options in (("options", reader.options), ("task_options", reader.task_options)):
        told[key] = options and dataclasses.asdict(options)
    splits = {
        name: dataclasses.replace(split, settings={**split.settings, "reader": told})
        for name, split in source.splits.items()
    }
    return dataclasses.replace(source, splits=splits)


def _without_empty_splits(source: Source) -> dict[str, Split]:
    """Tools make the folders of every split, and users leave some empty. Those must not serve for validation."""
    splits = dict(source.splits)
    for name in [name for name in ("validation", "test") if name in splits and "train" in splits]:
        has_images = any(folders.has_image_suffix(str(path)) for path in splits[name].files)
        with contextlib.suppress(BadFileError):  # It is named when the split is checked.
            if not (has_images or source.problems.get(name) or any(splits[name].items())):
                del splits[name]
                continue
        break
    return splits


def _read(reading: _Reading, others: Sequence[_Reading]) -> Source:
    reader, wanted = reading.reader, reading.reader.request.classes
    options = reader.task_options
    if isinstance(options, BoxOptions) and options.annotation_file and not reader.applies_annotation_file:
        raise UserError(f"task.annotation_file: the reader {reading.name} does not use it. Leave it empty.")
    with collecting_files(reading.files):
        source = reader.read()
    if wanted and source.classes and class_names.indices(source.classes) != class_names.indices(wanted):
        raise UserError(
            f"The reader {reading.name} numbered its labels by its own classes, not by those of the config or the run."
            " It must take them from self.class_index(names)."
        )
    warnings = [
        f"The data is read as {reading}, but it could also be read as {other}. Set {_KEY} to the one that you mean."
        for other in others
        if other.name not in reader.supersedes
        if not any(other.evidence in split.files for split in source.splits.values())
    ]
    warnings += class_names.spelling_warnings(source.classes or ())[:_MOST_SPELLINGS]
    place = reader.request.location
    place = os.path.dirname(place) if os.path.isfile(place) else place
    if place and manifest.is_as_written(Path(place), folders.walk(place, None)):
        warnings.append(
            f"{place}: its labels are a model's, as `predict` wrote them. A score on them says how alike two models"
            " are, not how good one is. Correct them first."
        )
    files = [*source.other_files, *reading.files]
    source = dataclasses.replace(
        source,
        splits=_without_empty_splits(source),
        format=reading.name,
        warnings=[*source.warnings, *warnings],
        other_files=files,
        rules={**source.rules, **reader.request.followed},
    )
    return source if reader.has_own_settings else _with_settings(source, reading)


def read(request: Request, label_kinds: kinds.Declared, task_options: TaskOptions = None) -> Source:
    """Finds the data that the request points at, and lists its examples.

    Args:
        request: What to read.
        label_kinds: The labels that the examples must have.
        task_options: How to read masks or boxes. With RasterOptions, the images are rasters.
    """
    if not label_kinds:
        raise UserError(
            "The task names no labels to read. Give it label_kinds, such as (kinds.Class(),), or read_data."
        )
    need = _Need.of(label_kinds, task_options)
    if request.missing_labels == missing_labels.BACKGROUND and list(label_kinds) == [kinds.Class()]:
        raise UserError(
            f"{missing_labels.KEY}: with one class an image there is no background. Set it to skip or null."
        )
    if request.location == DEMO:
        return _demo(request, need)
    if request.location:
        request = dataclasses.replace(request, location=folders.existing(request.location))
    else:
        input_paths.given(request)
    names = _candidates(request, need)
    if request.has_rule(READER_RULE):
        return _read_as_stored(names, request, need)
    return _read_best(names, request, need)


def _read_as_stored(names: Sequence[str], request: Request, need: _Need) -> Source:
    """A run keeps its reader, even where one that was added since suits the files better."""
    rule = (request.rules or {})[READER_RULE]
    try:
        if not (found := _search([name for name in names if name not in rule["passed_over"]], request, need)):
            return _read_best(names, request, need)
        source = _read(found[0], found[1:])
    except UserError as error:
        raise UserError(f"{error}\n{rule.get('advice', '')}".strip()) from None
    with contextlib.suppress(UserError):
        if (today := _search(names, request, need)) and today[0].name != found[0].name:
            detail = f"it took them for {found[0].name}, as this run still does, but they are {today[0]}"
            return dataclasses.replace(source, rules={**source.rules, READER_RULE: {"detail": detail}})
    return source


def _read_best(names: Sequence[str], request: Request, need: _Need) -> Source:
    found = _search(names, request, need)
    if not found:
        raise _nothing_found(names, request, need)
    if tied := [each for each in found[1:] if each.reader.rank() == found[0].reader.rank()]:
        raise UserError(
            f"{request.location or 'The data'}: can be read as {' or as '.join(map(str, [found[0], *tied]))}."
            f" Say which with --params_override={_KEY}={found[0].name}."
        )
    source = _read(found[0], found[1:])
    if found[0].name == _CLASS_FOLDERS and request.format == AUTO and not request.classes:
        _refuse_folders_of_detection_data(source, request)
    return source


def _refuse_folders_of_detection_data(source: Source, request: Request) -> None:
    """Where annotations lie apart and are all for one folder's images, the other folders are no classes."""
    if not os.path.isdir(request.location) or not file_report.has_label_files(request.location):
        return
    boxes = _Need.of([kinds.Boxes()])
    try:
        if not (found := _search(boxes.readers(), request, boxes)):
            return
        detection = found[0].reader.read()
    except UserError:
        return
    files = {os.fspath(path) for split in detection.splits.values() for path in split.files}
    items = [item for split in source.splits.values() for item in split.items() if item.name in files]
    names = {(source.classes or ())[label] for item in items if item.peek_classes for label in item.peek_classes()}
    if len(names) != 1 or (name := names.pop()).casefold() in map(str.casefold, detection.classes or ()):
        return
    if name not in Path(os.path.relpath(found[0].evidence, request.location)).parts:
        raise UserError(
            f"{request.location}: looks like detection data, {found[0]}, with its images in '{name}'. If it is, use"
            f" --experiment=detect. If the folders are the classes, set {_KEY}={_CLASS_FOLDERS}."
        )
