"""YOLO text: a line for each object, with its class and then a box, a box and keypoints, or a polygon, in fractions.

It is written as CVAT's "Ultralytics YOLO" formats.
"""

import collections
import contextlib
import dataclasses
import functools
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import cv2
import numpy as np

from official_ext import kinds
from official_ext.common import files
from official_ext.common.errors import UserError
from official_ext.common.registry import AUTO
from official_ext.common.settings import setting
from official_ext.data import folders
from official_ext.data.readers import dota, writers
from official_ext.data.readers.base import file_per_image, register
from official_ext.data.readers.parsers import boxes, class_names, rasterize, shapes, skeletons
from official_ext.data.readers.parsers.json_xml import as_bad_file, parse_number
from official_ext.data.readers.parsers.shapes import Box, GroundTruth
from official_ext.data.readers.writers import LabelWriter, Picture
from official_ext.data.source import BadFileError
from official_ext.kinds import Annotation, oriented_boxes
from official_ext.kinds.keypoints import numbered

MAX_BYTES = 16 << 20
_LARGEST_FRACTION = 1.5
_SAMPLE_FILES, _SAMPLE_LINES = 200, 10
POLYGON, KEYPOINTS, UNSURE = "polygon", "keypoints", "unsure"
# How far a keypoint may lie outside its box, as a share of the box's side; and a box outside the image.
_BOX_SLACK, _IMAGE_SLACK = 0.15, 0.02
_MOST_LINES, _SOME_LINES = 0.8, 0.25
_LABELS, _LIST, _SPLIT = "labels/train", "train.txt", "train"
_LONGEST_NAME_BYTES = 255


def _rows(path: str) -> Iterator[tuple[int, int, list[float]]]:
    """Each line's number, class index and coordinates."""
    with as_bad_file(path):
        text = files.read_text(path, MAX_BYTES)
    for number, line in enumerate(text.split("\n"), 1):
        line = line.partition("#")[0].strip(folders.BLANKS)
        if not line:
            continue
        words = line.split()
        if len(words) < 5 or words[0].endswith((",", ";")):
            words = re.split(r"\s*;\s*" if ";" in line else r"\s*,\s*", line)
        try:
            kind, *values = map(parse_number, words)
        except ValueError:
            kind, values = -1, []
        if len(values) < 4 or kind % 1 or not 0 <= kind < class_names.MAX_CLASSES:
            message = f"line {number}, '{line[:80]}', is not 'class_index x y width height'. Correct it."
            raise BadFileError(path, message)
        yield number, int(kind), values


def _fits_box(values: np.ndarray, points: np.ndarray) -> bool:
    centre, sides = values[:2], values[2:4]
    # A keypoint that was not marked is at 0 or -1.
    marked = points[(points > 0).any(axis=1)]
    is_in_image = (np.abs(centre - 0.5) + sides / 2 <= 0.5 + _IMAGE_SLACK).all()
    return bool(is_in_image and (np.abs(marked - centre) <= sides * (0.5 + _BOX_SLACK)).all())


def _is_outline(values: np.ndarray) -> bool:
    import shapely

    return bool(values.min() > -1 and shapely.LinearRing(values.reshape(-1, 2)).is_simple)


def _is_parallelogram(values: np.ndarray) -> bool:
    return len(values) == 8 and np.allclose(values[0:2] + values[4:6], values[2:4] + values[6:8], atol=1e-3)


def _long_lines_are(lines: Sequence[Sequence[float]]) -> str:
    """What a data set's lines of more than five numbers are. Keypoints are as many on every line, and in their box."""
    if len({len(line) for line in lines}) != 1:
        return POLYGON
    rows = np.array(lines)
    extra = rows[:, 4:]
    # Each keypoint may come with its visibility: 0, 1 or 2.
    if extra.shape[1] % 3 == 0 and np.isin(extra[:, 2::3], (-1, 0, 1, 2)).all() and (rows[:, 2:4] > 0).all():
        fitting = [_fits_box(row, row[4:].reshape(-1, 3)[:, :2]) for row in rows]
        if extra.max() == 2 or extra.shape[1] % 2 or np.mean(fitting) >= _MOST_LINES:
            return KEYPOINTS
    if extra.shape[1] % 2 or np.mean([_fits_box(row, row[4:].reshape(-1, 2)) for row in rows]) < _MOST_LINES:
        return POLYGON
    if np.mean([not _is_outline(row) for row in rows]) >= _SOME_LINES:
        return KEYPOINTS
    return POLYGON if all(map(_is_parallelogram, rows)) else UNSURE


def _keypoint_size(lines: Sequence[Sequence[float]]) -> int:
    extras = [line[4:] for line in lines]
    flags = {flag for extra in extras for flag in extra[2::3]}
    has_flags = all(len(extra) % 3 == 0 for extra in extras) and flags <= {-1, 0, 1, 2} and max(flags, default=0) > 0
    return 3 if has_flags or any(len(extra) % 2 for extra in extras) else 2


def _keypoints(values: Sequence[float], size: int) -> np.ndarray | None:
    if len(values) % size:
        return None
    points = np.reshape(values, (-1, size))
    return points if size == 3 else np.column_stack([points, 2 * (points > 0).any(axis=1)])


@dataclasses.dataclass(frozen=True)
class Options(boxes.Options):
    long_lines: str = setting(
        AUTO,
        "What a line of more than five numbers is: a polygon, or a box and its keypoints.",
        choices=(AUTO, POLYGON, KEYPOINTS),
    )


@dataclasses.dataclass(frozen=True)
class _Parser:
    """Reads one data set's files.

    Attributes:
        names: The classes that the numbers stand for.
        origin: Where they are listed, for messages.
        own_names: The same, for the folders that have another list of their own.
        keypoint_size: The numbers that a keypoint has: 2, or 3 with its visibility. 0 where long lines are polygons.
        line_length: How many numbers a line with keypoints has, where they were recognised and not declared.
        keypoint_names: By class, where the task uses keypoints.
        are_oriented: Whether every polygon has four corners, as oriented boxes are written.
    """

    names: Sequence[str]
    origin: str
    own_names: Mapping[str, Sequence[str]]
    box_format: str
    keypoint_size: int = 0
    line_length: int = 0
    keypoint_names: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    are_oriented: bool = False

    def _box(self, names: Sequence[str], kind: int, values: list[float]) -> Box:
        keypoints, own = None, self.keypoint_names.get(names[kind], ()) if kind < len(names) else ()
        if self.keypoint_size and len(values) > 4:
            if own and len(values) != 4 + len(own) * self.keypoint_size:
                raise ValueError(
                    f" has {len(values) + 1} columns, but a box with {len(own)} keypoints has"
                    f" {5 + len(own) * self.keypoint_size}. Correct it, or kpt_shape in the data YAML."
                )
            if self.line_length not in (0, len(values)):
                raise ValueError(f" has {len(values) + 1} columns, unlike the lines of keypoints. Correct it.")
            values, keypoints = values[:4], _keypoints(values[4:], self.keypoint_size)
        if kind >= len(names):
            origin = self.origin if names is self.names else "its folder's list of classes"
            raise ValueError(
                f": the class {kind} is outside 0 to {len(names) - 1}, which {origin} names. Correct the line, or give"
                " that one name for each class."
            )
        if len(values) % 2:
            raise ValueError(
                f" has {len(values) + 1} columns. A box has 5: remove scores and track ids or, if the rest are"
                " keypoints, add kpt_shape to the data YAML."
            )
        if max(values) > _LARGEST_FRACTION:
            raise ValueError(f": {max(values):g} looks like pixels. Divide by the image's width and height.")
        if len(values) > 2 * shapes.MAX_POINTS:
            raise ValueError(f" has more than the limit of {shapes.MAX_POINTS:,} points. Simplify the polygon.")
        if len(values) == 4:
            box = Box(names[kind], boxes.corners_of(values, self.box_format), keypoints=keypoints, keypoint_names=own)
            if own and keypoints is not None and not min(values[2:]):
                return shapes.skeleton(box.name, keypoints, own) or box
            return box
        is_box = self.are_oriented and len(values) == 8
        return shapes.polygons(names[kind], [values], oriented_boxes.FOUR_CORNERS if is_box else "polygons")

    def __call__(self, path: str) -> GroundTruth:
        names, found = self.own_names.get(os.path.dirname(path), self.names), []
        for number, kind, values in _rows(path):
            try:
                found.append(self._box(names, kind, values))
            except ValueError as error:
                raise BadFileError(path, f"line {number}{error}") from None
        return GroundTruth(path, found, in_fractions=True)


def _readable_rows(paths: Iterable[str]) -> Iterator[tuple[int, int, list[float]]]:
    for path in paths:
        # A bad file is reported when its image is loaded, together with all the others.
        with contextlib.suppress(UserError):
            yield from _rows(path)


@register("yolo", Options)
class Yolo(file_per_image.LabelFileReader):
    label_kinds = (kinds.Boxes(), kinds.Mask())
    layouts = ("YOLO text: images/ and labels/, or a text file beside each image", "a data YAML")
    suffix = ".txt"

    def rank_among_formats(self) -> float:
        """First among the formats of boxes where a data YAML suggests YOLO's tools, and otherwise last."""
        return -3 if self.is_placed else -5

    def find_files(self) -> str | None:
        evidence = super().find_files()
        return None if evidence and self.request.format == AUTO and dota.are_dota(self.labels) else evidence

    def accepts(self, path: str) -> bool:
        """Tells labels from the captions and notes that may lie beside images too."""
        return any(_readable_rows([path]))

    @functools.cached_property
    def _sample(self) -> list[list[float]]:
        """The numbers of some lines, from files spread evenly over the data set."""
        spread = self.labels[:: max(len(self.labels) // _SAMPLE_FILES, 1)]
        return [row[2] for path in spread for row in itertools.islice(_readable_rows([path]), _SAMPLE_LINES)]

    @functools.cached_property
    def _last_class(self) -> int:
        return max((row[1] for row in _readable_rows(self.labels)), default=0)

    @property
    def _long_lines(self) -> list[list[float]]:
        return [values for values in self._sample if len(values) > 5]

    @property
    def _declared_reading(self) -> str:
        """What the settings or the data YAML say that long lines are; AUTO if neither does."""
        chosen: str = self.options.long_lines
        return KEYPOINTS if self.yaml and "kpt_shape" in self.yaml.keypoints and chosen != POLYGON else chosen

    @functools.cached_property
    def _reading(self) -> str:
        return _long_lines_are(self._long_lines) if self._declared_reading == AUTO else self._declared_reading

    def has_regions(self) -> bool:
        return self._reading != KEYPOINTS and any(len(row[2]) > 5 for row in _readable_rows(self.labels))

    def _upwards(self, folder: str) -> Iterator[str]:
        """A folder of label files, and those above it as far as the data set's own."""
        yield folder
        if folder != self.root:
            parent = os.path.dirname(folder)
            yield from self._upwards(parent) if parent.startswith(self.root) else (parent, self.root)

    def _config_names(self) -> Sequence[str] | None:
        """The config's or the run's classes, as far as label files can stand for them."""
        if not self.for_masks:
            return self.request.classes
        given = () if self.task_options.binary else self.request.classes or ()
        return [name for name in given if not rasterize.is_background(name)]

    def _names(self, warnings: list[str]) -> tuple[Sequence[str] | None, str, dict[str, tuple[str, ...]]]:
        """The classes, where they are listed, and the folders that have another list of their own."""
        data, homes = self.yaml, dict.fromkeys(map(os.path.dirname, self.labels))
        declared = data.names if data else None
        request = dataclasses.replace(self.request, classes=declared or self.request.classes)
        find_names = functools.partial(class_names.find_names, request, is_used=lambda index: self._last_class >= index)
        # A labelling tool writes the list for each folder in the order in which its classes were first used.
        nearest = {home: own for home in homes if (own := find_names(*self._upwards(home)))}
        listed = declared or find_names(self.root) or next(iter(nearest.values()), None)
        names = listed or self._config_names() or tuple(map(str, range((data and data.count) or 0)))
        beside = class_names.names_file(self.root, *(place for home in homes for place in self._upwards(home)))
        origin = data.file if data and (declared or not listed) else beside or "task.data.classes"
        # The start of the list numbers its classes as the whole does.
        differing = {home: own for home, own in nearest.items() if listed and own != listed[: len(own)]}
        for home, own in itertools.islice(differing.items(), 1):
            used = "The data YAML's names are used: remove them to use each folder's."
            if not declared:
                used = "Each folder is read by its own."
                self.request.follows("one_class_list", home)
            warnings.append(
                f"{home} has another list of classes ({', '.join(own[:5])}) than {', '.join(names[:5])}. {used}"
            )
        return names, origin, {} if declared else differing

    def _undeclared_line_length(self, warnings: list[str]) -> int:
        """That of lines which are read as keypoints though nothing says so; otherwise 0."""
        if self._reading in (POLYGON, self._declared_reading):
            return 0
        length, key = len(self._long_lines[0]), "--params_override=task.data.format=yolo,task.data.format.long_lines"
        if self._reading == KEYPOINTS:
            self.request.follows("keypoints_as_polygons")
            warnings.append(
                f"Lines of {length + 1} numbers are read as a box and its keypoints, since they make no polygon."
                f" To confirm it, add kpt_shape to a data YAML; to overrule it, add {key}=polygon."
            )
            return length
        # Whoever asks for masks has drawn polygons, and whoever asks for keypoints has marked some.
        if self.needs_keypoints:
            return length
        if self.needs_outlines or self.request.follows("unsure_lines_as_polygons"):
            return 0
        raise UserError(
            f"{os.path.dirname(self.labels[0])}: lines of {length + 1} numbers could be a polygon, or a box and its"
            f" keypoints. Say which with {key}=polygon (or keypoints), or add kpt_shape to a data YAML."
        )

    def _skeletons(self, classes: Sequence[str], keypoint_size: int) -> tuple[dict[str, skeletons.Skeleton], int]:
        """Each class's keypoints, and how many numbers one of them has."""
        written, file = (self.yaml.keypoints, self.yaml.file) if self.yaml else ({}, self.root)
        lengths = collections.Counter(map(len, self._long_lines)).most_common(1)
        shape = written.get("kpt_shape") or [(lengths[0][0] - 4) // keypoint_size if lengths else 1, keypoint_size]
        if not (isinstance(shape, list) and list(map(type, shape)) == [int, int] and shape[1] in (2, 3)):
            raise UserError(f"{file}: 'kpt_shape' must be the number of keypoints and 2 or 3, such as [17, 3].")
        if not 0 < shape[0] <= skeletons.MAX_KEYPOINTS:
            raise UserError(f"{file}: has {shape[0]} keypoints. Give from 1 to {skeletons.MAX_KEYPOINTS:,}.")
        given = written.get("kpt_names") or numbered(shape[0])
        listed = {str(key): own for key, own in given.items()} if isinstance(given, dict) else {"": given}
        found = {
            name: skeletons.named(listed.get(str(label)) or listed.get(name) or next(iter(listed.values())), file)
            for label, name in enumerate(classes)
        }
        if any(len(each.names) != shape[0] for each in found.values()):
            raise UserError(f"{file}: 'kpt_names' must have {shape[0]} names for each class, one for each keypoint.")
        return found, shape[1]

    def label_format(self) -> file_per_image.LabelFormat:
        warnings: list[str] = []
        given, origin, own_names = self._names(warnings)
        if not given:
            warnings.append("No file names the classes, so they are numbered. Add a data YAML or classes.txt.")
        names = list(map(class_names.clean, given or range(1 + self._last_class)))
        line_length = self._undeclared_line_length(warnings)
        if (box_format := self.options.box_format) == AUTO:
            box_format = boxes.CENTRES
            plain = [values for values in self._sample if len(values) == 4 and max(values) <= _LARGEST_FRACTION]
            boxes.refuse_if_misplaced(plain, box_format, os.path.dirname(self.labels[0]), "yolo")
        # The numbers mean nothing without the names, which no label file holds.
        settings: dict[str, Any] = {"names": names}
        if own_names:
            settings["own_names"] = list(map(list, own_names.values()))
        if box_format != boxes.CENTRES:
            settings["box_format"] = box_format
        keypoint_size = _keypoint_size(self._long_lines) if self._reading == KEYPOINTS or line_length else 0
        are_oriented = all(len(values) == 8 for values in self._long_lines)
        ids = class_names.indices(list(dict.fromkeys(itertools.chain(names, *own_names.values()))))
        poses: dict[str, skeletons.Skeleton] = {}
        if keypoint_size and self.needs_keypoints:
            poses, keypoint_size = self._skeletons(list(ids), keypoint_size)
        keypoint_names = {name: each.names for name, each in poses.items()}
        settings |= {"keypoints": {name: list(own) for name, own in keypoint_names.items()}} if poses else {}
        parser = _Parser(names, origin, own_names, box_format, keypoint_size, line_length, keypoint_names, are_oriented)
        return file_per_image.LabelFormat("YOLO text", parser, ids, warnings, settings, bool(given), [*poses.values()])


def _pixel_corners(contour: np.ndarray) -> np.ndarray:
    points = (contour[:, 0] + 1) // 2
    return points[(points != np.roll(points, 1, axis=0)).any(axis=1)]


def _with_holes(outer: np.ndarray, holes: Sequence[np.ndarray]) -> np.ndarray:
    """One outline, which goes from its nearest corner to each hole, round it and back the same way."""
    if not holes:
        return outer
    from scipy import spatial  # It is slow to import, and `check` has no need of it.

    _, nearest = spatial.KDTree(outer).query([hole[0] for hole in holes])
    detours = [np.vstack([outer[place], hole, hole[0]]) for place, hole in zip(nearest, holes, strict=True)]
    return np.insert(outer, np.repeat(nearest, list(map(len, detours))), np.vstack(detours), axis=0)


def _is_readable(ring: np.ndarray) -> bool:
    length = np.abs(ring - np.roll(ring, 1, axis=0)).sum()
    return len(ring) <= shapes.MAX_POINTS and length < shapes.MAX_OUTLINE_PIXELS


def trace_polygons(pixels: np.ndarray) -> list[np.ndarray]:
    """Outlines along the pixels' edges, as int [points, 2] of x and y. A region too intricate for one is cut up."""
    left, top, width, height = cv2.boundingRect(pixels.astype(np.uint8))
    if not width:
        return []
    pixels = pixels[top : top + height, left : left + width]
    # OpenCV traces pixels' centres. At twice the size, each of those stands for a corner.
    doubled = pixels.astype(np.uint8).repeat(2, axis=0).repeat(2, axis=1)
    contours, tree = cv2.findContours(doubled, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    parents = tree[0, :, 3].tolist()
    holes: dict[int, list[np.ndarray]] = {place: [] for place, parent in enumerate(parents) if parent < 0}
    for contour, parent in zip(contours, parents, strict=True):
        if parent >= 0:
            holes[parent].append(_pixel_corners(contour))
    rings = [_with_holes(_pixel_corners(contours[place]), own) for place, own in holes.items()]
    if not all(map(_is_readable, rings)):
        axis = int(width > height)
        first, second = np.array_split(pixels, 2, axis)
        shift = np.array([first.shape[1], 0] if axis else [0, len(first)])
        rings = [*trace_polygons(first), *(ring + shift for ring in trace_polygons(second))]
    return [ring + np.array([left, top]) for ring in rings]


@writers.register_writer("yolo", "boxes", "masks")
class YoloWriter(LabelWriter):
    subfolders, lists = ("images/train", _LABELS), (_LIST, writers.DATA_YAML)

    def _shapes(self, picture: Picture, annotation: Annotation) -> Iterator[tuple[int, np.ndarray]]:
        """Each line's class and its pairs of numbers, in pixels."""
        for label, _, left, top, right, bottom in writers.pixel_boxes(annotation, picture):
            yield label, np.array([[(left + right) / 2, (top + bottom) / 2], [right - left, bottom - top]])
        for label, pixels in rasterize.regions_by_class(annotation.mask, self.classes):
            yield from ((label, ring) for ring in trace_polygons(pixels))

    def add(self, picture: Picture, annotation: Annotation) -> None:
        lines = []
        for label, pairs in self._shapes(picture, annotation):
            fractions = (pairs / [picture.width, picture.height]).ravel().tolist()
            lines.append(f"{label} {' '.join(f'{value:.6f}' for value in fractions)}\n")
        if len(content := "".join(lines).encode()) > MAX_BYTES:
            raise ValueError(f"its polygons take more than the limit of {MAX_BYTES:,} bytes. Use --labels=coco")
        self.folder.write(f"{_LABELS}/{picture.stem}.txt", content)

    def finish(self, entries: Callable[[], Iterator[writers.Entry]]) -> None:
        self.write_lines(_LIST, (entry.picture.path for entry in entries()))
        self.write_data_yaml(path=".", train=_LIST)


@writers.register_writer("yolo", "boxes with keypoints")
class YoloPoseWriter(skeletons.KeypointWriter, YoloWriter):
    def add(self, picture: Picture, annotation: Annotation) -> None:
        lines, (width, height) = [], (picture.width, picture.height)
        for (label, _, left, top, right, bottom), points in self.poses(picture, annotation):
            box = (
                np.array([left + right, top + bottom, 2 * (right - left), 2 * (bottom - top)])
                / 2
                / ([width, height] * 2)
            )
            marks = (f"{x / width:.6f} {y / height:.6f} {visibility:.0f}" for x, y, visibility in points.tolist())
            lines.append(" ".join([str(label), *(f"{value:.6f}" for value in box), *marks]))
        self.write_lines(f"{_LABELS}/{picture.stem}.txt", lines)


@writers.register_writer("yolo", "boxes with angles")
class OrientedWriter(YoloWriter):
    field_kinds = (kinds.OrientedBoxes,)

    def _shapes(self, picture: Picture, annotation: Annotation) -> Iterator[tuple[int, np.ndarray]]:
        """YOLO's tools refuse a corner outside the image."""
        for box, corners in writers.pixel_corners(annotation, picture, self.fields[0]):
            yield box.label, corners[:, ::-1].clip(0, (picture.width, picture.height))


@writers.register_writer("yolo", "boxes with masks")
class YoloMaskWriter(YoloWriter):
    """An object is one line, so its pieces are joined as its holes are: by a path there and back."""

    field_kinds = (kinds.InstanceMasks,)

    def _shapes(self, picture: Picture, annotation: Annotation) -> Iterator[tuple[int, np.ndarray]]:
        for box, field, value in writers.pixel_masks(annotation, picture, self.fields[0]):
            pixels, left, top = field.patch(value, (picture.height, picture.width))
            first, *others = trace_polygons(pixels)
            if not _is_readable(ring := _with_holes(first, others)):
                raise ValueError("one of its masks is too intricate for a polygon. Use --labels=coco")
            yield box.label, ring + np.array([left, top])


@writers.register_writer("yolo", "one class an image")
class ClassFolderWriter(LabelWriter):
    subfolders, lists = (_SPLIT,), (writers.DATA_YAML,)

    @staticmethod
    def bad_name(classes: Sequence[str]) -> str | None:
        spellings = collections.Counter(name.casefold() for name in classes)  # Some disks ignore case.
        for name in classes:
            is_plain = not (folders.is_junk(name) or {"/", "\\"} & set(name)) and spellings[name.casefold()] == 1
            if not is_plain or len(os.fsencode(name)) > _LONGEST_NAME_BYTES:
                return name
        return None

    def image_folder(self, annotation: Annotation) -> str:
        return f"{_SPLIT}/{self.classes[annotation.classes[0]]}"

    def add(self, picture: Picture, annotation: Annotation) -> None:
        """Its folder is its label."""

    def finish(self, entries: Callable[[], Iterator[writers.Entry]]) -> None:
        self.write_data_yaml(train=_SPLIT)
