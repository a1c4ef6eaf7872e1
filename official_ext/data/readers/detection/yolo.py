"""YOLO text: one `class x_centre y_centre width height` or `class x y x y ...` line an object, in fractions."""

import contextlib
import dataclasses
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from official_ext.common import files
from official_ext.common.errors import UserError
from official_ext.common.settings import setting
from official_ext.data import folders
from official_ext.data.readers.detection import box_formats, boxes, label_files, landmarks, shapes
from official_ext.data.readers.parsers import class_names
from official_ext.data.readers.parsers.json_xml import as_bad_file, parse_number
from official_ext.data.source import BadFileError, Request, note, note_correction

LAYOUT = "YOLO text"
SUFFIX = ".txt"
MAX_BYTES = 16 << 20
_LARGEST_FRACTION = 1.5
_SAMPLE_FILES, _SAMPLE_LINES = 200, 10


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
            raise BadFileError(
                path,
                f"line {number}, '{line[:80]}', is not 'class_index x y width height'. Correct it.",
            )
        yield number, int(kind), values


@dataclasses.dataclass(frozen=True)
class Options(box_formats.Options):
    long_lines: str = setting(
        box_formats.AUTO,
        "What a line of more than five numbers is: a polygon, or a box and its keypoints.",
        choices=(box_formats.AUTO, landmarks.POLYGON, landmarks.KEYPOINTS),
    )


@dataclasses.dataclass(frozen=True)
class _Parser:
    """Reads one data set's files.

    Attributes:
        names: The classes that the numbers stand for.
        origin: Where they are listed, for messages.
        own_names: The same, for the folders that have another list of their own.
        keypoint_values: How many numbers a line with keypoints has, where they were recognised and not declared.
    """

    names: Sequence[str]
    origin: str
    own_names: Mapping[str, Sequence[str]]
    box_format: str
    has_keypoints: bool
    keypoint_values: int = 0

    def _box(self, names: Sequence[str], kind: int, values: list[float]) -> boxes.Box:
        if self.has_keypoints and len(values) > 4:
            if self.keypoint_values not in (0, len(values)):
                raise ValueError(f" has {len(values) + 1} columns, unlike the lines of keypoints. Correct it.")
            (note_correction if self.keypoint_values else note)("boxes whose keypoints were passed over")
            values = values[:4]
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
            return boxes.Box(names[kind], box_formats.corners(values, self.box_format))
        return shapes.polygons(names[kind], [values])

    def __call__(self, path: str) -> boxes.Truth:
        names, found = self.own_names.get(os.path.dirname(path), self.names), []
        for number, kind, values in _rows(path):
            try:
                found.append(self._box(names, kind, values))
            except ValueError as error:
                raise BadFileError(path, f"line {number}{error}") from None
        return boxes.Truth(path, found, in_fractions=True)


def _readable_rows(paths: Iterable[str]) -> Iterator[tuple[int, int, list[float]]]:
    for path in paths:
        # A bad file is reported when its image is loaded, together with all the others.
        with contextlib.suppress(UserError):
            yield from _rows(path)


def last_class(paths: Sequence[str]) -> int:
    return max((row[1] for row in _readable_rows(paths)), default=0)


def _sample(paths: Sequence[str]) -> list[list[float]]:
    """The numbers of some lines, from files spread evenly over the data set."""
    spread = paths[:: max(len(paths) // _SAMPLE_FILES, 1)]
    return [row[2] for path in spread for row in itertools.islice(_readable_rows([path]), _SAMPLE_LINES)]


def _is_long(values: Sequence[float]) -> bool:
    return len(values) > 5


def may_be_yolo(path: str) -> bool:
    """Tells labels from the captions and notes that may lie beside images too."""
    return any(_readable_rows([path]))


def has_regions(paths: Sequence[str], long_lines: str) -> bool:
    if long_lines == box_formats.AUTO:
        long_lines = landmarks.reading(list(filter(_is_long, _sample(paths))))
    return long_lines != landmarks.KEYPOINTS and any(_is_long(row[2]) for row in _readable_rows(paths))


def label_format(
    request: Request,
    paths: Sequence[str],
    names: Sequence[str] | None,
    origin: str,
    own_names: Mapping[str, Sequence[str]],
    options: Options,
    for_masks: bool,
) -> label_files.Format:
    """Without `names`, the classes are called by their numbers. `own_names` replace them in some folders."""
    warnings = []
    if not (has_names := bool(names)):
        warnings.append("No file names the classes, so they are numbered. Add a data YAML or classes.txt.")
    names = list(map(class_names.clean, names or range(1 + last_class(paths))))
    sample = _sample(paths)
    long_lines, keypoint_values = list(filter(_is_long, sample)), 0
    reading = landmarks.reading(long_lines) if options.long_lines == box_formats.AUTO else options.long_lines
    advice = "--params_override=task.data.format=yolo,task.data.format.long_lines"
    # Whoever asks for masks has drawn polygons.
    if reading == landmarks.UNSURE and not for_masks and not request.follows("unsure_lines_as_polygons"):
        raise UserError(
            f"{os.path.dirname(paths[0])}: lines of {len(long_lines[0]) + 1} numbers could be a polygon, or a box and"
            f" its keypoints. Say which with {advice}=polygon (or keypoints), or add kpt_shape to a data YAML."
        )
    if reading == landmarks.KEYPOINTS != options.long_lines:
        keypoint_values = len(long_lines[0])
        warnings.append(
            f"Lines of {keypoint_values + 1} numbers are read as a box and its keypoints, since they make no polygon."
            f" To confirm it, add kpt_shape to a data YAML; to overrule it, add {advice}=polygon."
        )
    box_format = options.box_format
    if box_format == box_formats.AUTO:
        box_format = box_formats.CENTRES
        plain = [values for values in sample if len(values) == 4 and max(values) <= _LARGEST_FRACTION]
        box_formats.refuse_if_misplaced(plain, box_format, os.path.dirname(paths[0]), "yolo")
    # The numbers mean nothing without the names, which no label file holds.
    settings: dict[str, Any] = {"names": names}
    if own_names:
        settings["own_names"] = list(map(list, own_names.values()))
    if box_format != box_formats.CENTRES:
        settings["box_format"] = box_format
    parser = _Parser(names, origin, own_names, box_format, reading == landmarks.KEYPOINTS, keypoint_values)
    every_name = dict.fromkeys(itertools.chain(names, *own_names.values()))
    return label_files.Format(LAYOUT, parser, class_names.indices(list(every_name)), warnings, settings, has_names)
