"""The base of the readers of boxes and shapes: from the objects that a format lists to a Source of the task's kind."""

import abc
import contextlib
import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Protocol

from official_ext import kinds
from official_ext.common.errors import UserError
from official_ext.common.registry import AUTO, READERS
from official_ext.data import folders
from official_ext.data.images import decoding
from official_ext.data.readers.base import Reader
from official_ext.data.readers.parsers import (
    boxes,
    class_names,
    data_yaml,
    input_paths,
    missing_labels,
    rasterize,
    shapes,
    skeletons,
)
from official_ext.data.readers.parsers.shapes import GroundTruth
from official_ext.data.readers.parsers.skeletons import Skeleton
from official_ext.data.source import Example, Item, Problem, Request, Source, Split, note

_SAMPLE, _WHOLLY_COVERED = 10, 0.99
Entries = Mapping[str, Sequence[data_yaml.Entry]]

# The shipped readers of mask images have this priority. Masks that a user has made come before their shapes.
_MASK_IMAGES = -9


@dataclasses.dataclass
class SplitLabels:
    """One split: each image with what reads its objects, and the files that they are in.

    Attributes:
        unlabelled: Those of the images that may not have been labelled yet.
    """

    images: list[tuple[str, Callable[[], GroundTruth]]] = dataclasses.field(default_factory=list)
    label_files: list[str] = dataclasses.field(default_factory=list)
    problems: list[Problem] = dataclasses.field(default_factory=list)
    unlabelled: list[str] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class LabelSet:
    """What a format found.

    Attributes:
        ids: The classes in order, each with the user's id if it has one.
        settings: What alters the examples besides the files and the classes.
        left_out: The reason for each file that is not read.
        lack: What the unlabelled images lack, for messages.
        usual_share: Up to this share of a split, they are taken for background.
        skeletons: The keypoints of each class, or of each file.
    """

    layout: str
    parts: dict[str, SplitLabels] = dataclasses.field(default_factory=dict)
    ids: dict[str, int | str | None] = dataclasses.field(default_factory=dict)
    warnings: list[str] = dataclasses.field(default_factory=list)
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    left_out: dict[str, str] = dataclasses.field(default_factory=dict)
    lack: str = "no label file"
    usual_share: float = missing_labels.USUAL_SHARE
    skeletons: list[Skeleton] = dataclasses.field(default_factory=list)

    def add_classes(self, ids: Mapping[str, int | str | None]) -> None:
        self.ids |= {name: value for name, value in ids.items() if name not in self.ids}

    def part(self, split: str) -> SplitLabels:
        return self.parts.setdefault(split, SplitLabels())


class Replacement(Protocol):
    """The parsed `task.annotation_file`, which replaces one split's boxes. The COCO reader opens it."""

    path: str
    ids: dict[str, int | str | None]
    problems: list[Problem]

    def truth_of(self, name: str, file_name: str, image_id: str) -> GroundTruth: ...


def no_label_file() -> GroundTruth:
    note("images with no label file, taken to hold no objects")
    return GroundTruth("")


def not_listed() -> GroundTruth:
    note("images that the annotations do not list, taken to hold no objects")
    return GroundTruth("")


def scored_split(splits: Collection[str]) -> str:
    """The split whose truth an annotation file gives."""
    for split in ("validation", "test"):
        if split in splits:
            return split
    raise UserError("task.annotation_file gives the validation split's boxes, but the data has no such split.")


def classes_and_ids(
    request: Request, ids: Mapping[str, int | str | None], annotations: Replacement | None
) -> tuple[Sequence[str], list[int | str] | None]:
    ids = {**ids, **(annotations.ids if annotations else {})}
    classes = request.classes or tuple(ids)
    numbers = [ids.get(class_names.clean(name)) for name in classes]
    if all(number is None for number in numbers):
        return classes, None
    return classes, [name if number is None else number for name, number in zip(classes, numbers, strict=True)]


def _load(example: Callable[..., Example], path: str, truth: Callable[[], GroundTruth]) -> Example:
    drawn = truth()
    return example(drawn.image or decoding.read_bytes(path), path, drawn)


def _peek(classes_in: Callable[..., list[int]], truth: Callable[[], GroundTruth]) -> list[int]:
    return classes_in(truth())


def _items(part: SplitLabels, example: Callable[..., Example], classes_in: Callable[..., list[int]]) -> Iterator[Item]:
    for path, truth in part.images:
        load, peek = functools.partial(_load, example, path, truth), functools.partial(_peek, classes_in, truth)
        yield Item(path, load, peek_classes=peek)


def _apply_missing_labels(request: Request, found: LabelSet) -> None:
    """Leaves out the images with no label that are no background, and the splits that then have nothing to score."""
    for split, part in list(found.parts.items()):
        total = len(part.images)
        left_out, problems = missing_labels.apply(request, part.unlabelled, total, found.lack, found.usual_share)
        # Competitions list their test images with no labels.
        if split == "test" and problems and len(left_out) == total and len(found.parts) > 1:
            problems = []
        part.images = [image for image in part.images if image[0] not in left_out]
        part.problems += problems
        found.left_out |= left_out
        if split != "train" and left_out and not (part.images or part.problems):
            del found.parts[split]


def _cover_their_images(found: LabelSet) -> bool:
    """Whether the shapes leave no room for a background, in the first images that can be read."""
    shares = []
    for _, truth in itertools.islice((image for part in found.parts.values() for image in part.images), _SAMPLE):
        with contextlib.suppress(UserError):
            shares.append(rasterize.covered_share(truth()))
            if shares[-1] < _WHOLLY_COVERED:
                return False
    return bool(shares)


class ObjectReader(Reader):
    """A subclass finds its files, and lists each image with what reads its boxes or shapes."""

    label_kinds: ClassVar[Sequence[kinds.Kind]] = (kinds.Boxes(),)
    reads_input_paths = applies_annotation_file = has_own_settings = reads_shapes = True

    @abc.abstractmethod
    def find_in_folder(self, root: str) -> str | None:
        """As `find`, for a folder or file that no data YAML describes."""

    @abc.abstractmethod
    def find_in_entries(self, entries: Entries) -> str | None:
        """As `find`, for splits that the data YAML or the config has placed."""

    @abc.abstractmethod
    def list_labels(self) -> LabelSet: ...

    def has_regions(self) -> bool:
        """Whether the files that were found hold more than boxes."""
        return False

    @property
    def for_masks(self) -> bool:
        return isinstance(self.wanted[0], kinds.Mask)

    @property
    def needs_outlines(self) -> bool:
        """Whether the task uses polygons and bitmaps. If not, a reader may drop them to save memory."""
        return self.for_masks or any(field.uses != ("keypoints",) for field in self.wanted[0].further_fields)

    @property
    def needs_keypoints(self) -> bool:
        return any("keypoints" in field.uses for field in self.wanted[0].further_fields)

    @property
    def annotation_file(self) -> str:
        return "" if self.for_masks else str(self.task_options.annotation_file)

    @property
    def unnamed_class(self) -> str:
        """What objects with no class are called: by the one name that is given, if there is one."""
        given = self.request.classes or self.yaml_names or ()
        names = [name for name in given if not rasterize.is_background(name)]
        return class_names.clean(names[0]) if len(names) == 1 else shapes.UNNAMED_CLASS

    def rank_among_formats(self) -> float:
        return self.priority

    def rank(self) -> float:
        return self.rank_among_formats() + _MASK_IMAGES * self.for_masks

    @functools.cached_property
    def yaml(self) -> data_yaml.DataYaml | None:
        return data_yaml.load(self.request.location)

    @property
    def yaml_names(self) -> Sequence[str] | None:
        return self.yaml.names if self.yaml else None

    @functools.cached_property
    def _bare_folders(self) -> dict[str, list[str]]:
        """The config's folders of images whose boxes all come from the annotation file."""
        places = {} if self.request.location else input_paths.plain(self.request)
        scored = scored_split(places) if places and self.annotation_file else None
        return {split: paths for split, paths in places.items() if split == scored and all(map(os.path.isdir, paths))}

    @property
    def is_placed(self) -> bool:
        """Whether a data YAML or the config places the splits."""
        return not self.request.location or data_yaml.find(self.request.location) is not None

    def find(self) -> str | None:
        evidence = self.find_files()
        # Boxes alone are detection data, unless the user has named the format.
        needs_regions = self.for_masks and self.request.format == AUTO
        return None if evidence and needs_regions and not self.has_regions() else evidence

    def find_files(self) -> str | None:
        if self.yaml:
            return self.find_in_entries(self.yaml.splits)
        if self.request.location:
            return self.find_in_folder(self.request.location)
        if not (places := input_paths.plain(self.request)):
            return None
        labelled = {split: paths for split, paths in places.items() if split not in self._bare_folders}
        return self.find_in_entries({split: list(map(data_yaml.Entry, paths)) for split, paths in labelled.items()})

    def _replace_scored_split(self, found: LabelSet, annotations: Replacement) -> None:
        for split, places in self._bare_folders.items():
            bare = (path for place in places for path in folders.list_images(place))
            found.parts[split] = SplitLabels([(path, no_label_file) for path in bare])
        scored = scored_split(found.parts)
        paths = [path for path, _ in found.parts[scored].images]
        truth_of = annotations.truth_of
        images = [(path, functools.partial(truth_of, path, path, folders.stem(path))) for path in paths]
        found.parts[scored] = SplitLabels([*images], [annotations.path], list(annotations.problems))

    def _legend(self, found: LabelSet) -> rasterize.Legend:
        """If a data YAML names all the classes that the masks have, its order holds."""
        given = self.request.classes
        names = given or (rasterize.without_ignored(found.ids) if self.yaml_names else ())
        has_background = any(map(rasterize.is_background, names))
        is_covered = len(names) > 1 and not has_background and _cover_their_images(found)
        # Of two classes, the second is scored as the foreground.
        fits = not rasterize.is_background(names[1]) if len(names) == 2 else not self.task_options.binary
        classes = names if (has_background or is_covered) and fits else given
        return rasterize.legend(found.ids, classes, self.task_options, is_covered)

    def read(self) -> Source:
        # By name, because `coco.py` is built on this file.
        annotations = READERS["coco"].part.replacement(
            self.request, self.annotation_file, self.needs_keypoints, self.needs_outlines
        )
        found = self.list_labels()
        if annotations:
            self._replace_scored_split(found, annotations)
        _apply_missing_labels(self.request, found)
        if self.for_masks:
            legend = self._legend(found)
            classes, class_ids = legend.classes, None
            found.warnings += legend.warnings
            found.settings |= {"mask_values": dict(legend.values), "ground": legend.ground}
            example = functools.partial(rasterize.example, key=legend)
            classes_in = functools.partial(rasterize.classes_in, key=legend)
        else:
            classes, class_ids = classes_and_ids(self.request, found.ids, annotations)
            index = class_names.indices(classes)
            example = functools.partial(boxes.example, index=index, fields=self.wanted[0].further_fields)
            classes_in = functools.partial(boxes.classes_in, index=index)
        splits = {
            split: Split(
                functools.partial(_items, part, example, classes_in),
                [*(path for path, _ in part.images), *part.label_files],
                {"classes": list(classes), "names": [], **found.settings},
            )
            for split, part in found.parts.items()
        }
        problems = {split: part.problems for split, part in found.parts.items() if part.problems}
        source = Source(found.layout, splits, classes, class_ids, problems, found.warnings, left_out=found.left_out)
        if self.needs_keypoints and (skeleton := skeletons.joined(found.skeletons, self.yaml)).names:
            return dataclasses.replace(source, rules={skeletons.RULE: skeleton.to_rule()})
        return source
