"""DOTA text: a line for each object, with its four corners in pixels, its class and whether it is difficult."""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from official_ext import kinds
from official_ext.common import files
from official_ext.common.errors import UserError
from official_ext.data import folders
from official_ext.data.readers import writers
from official_ext.data.readers.base import file_per_image, register
from official_ext.data.readers.parsers import class_names, shapes
from official_ext.data.readers.parsers.json_xml import as_bad_file, parse_number
from official_ext.data.readers.parsers.shapes import Box, GroundTruth
from official_ext.data.readers.writers import LabelWriter, Picture
from official_ext.data.source import BadFileError
from official_ext.kinds import Annotation, oriented_boxes

MAX_BYTES = 16 << 20
_HEADING = re.compile(r"(?i)(imagesource|gsd|acquisition dates?)\s*:")
_PROBED_FILES = 50


def _is_number(word: str) -> bool:
    with contextlib.suppress(ValueError):
        parse_number(word)
        return True
    return False


def _lines(path: str) -> Iterator[tuple[int, list[str]]]:
    with as_bad_file(path):
        text = files.read_text(path, MAX_BYTES)
    for number, line in enumerate(text.split("\n"), 1):
        if (line := line.strip(folders.BLANKS)) and not _HEADING.match(line):
            yield number, line.split()


def _is_object(words: Sequence[str]) -> bool:
    return len(words) > 8 and all(map(_is_number, words[:8]))


def _boxes(path: str) -> Iterator[Box]:
    for number, words in _lines(path):
        if not _is_object(words):
            shown = " ".join(words)[:80]
            raise BadFileError(path, f"line {number}, '{shown}', is not 'x1 y1 x2 y2 x3 y3 x4 y4 class'. Correct it.")
        name = words[8:-1] if len(words) > 9 and words[-1] in ("0", "1", "2") else words[8:]
        corners = [list(map(parse_number, words[:8]))]
        yield shapes.polygons(class_names.clean(" ".join(name)), corners, oriented_boxes.FOUR_CORNERS)


def parse(path: str) -> GroundTruth:
    return GroundTruth(path, list(_boxes(path)))


def is_dota(path: str) -> bool | None:
    """By a file's first object; None if it has none. A YOLO line has no word in it, and no pixels after its class."""
    with contextlib.suppress(UserError):
        for _, words in _lines(path):
            is_in_pixels = len(words) == 10 and _is_object(words) and min(map(parse_number, words[:8:2])) > 1
            return _is_object(words) and (not _is_number(words[8]) or (is_in_pixels and words[9] in ("0", "1")))
    return None


def are_dota(paths: Iterable[str]) -> bool:
    verdicts = list(itertools.islice((own for own in map(is_dota, paths) if own is not None), _PROBED_FILES))
    return 2 * sum(verdicts) > len(verdicts)


@register("dota")
class Dota(file_per_image.LabelFileReader):
    layouts = ("DOTA text: images/ and labelTxt/", "a data YAML")
    suffix = ".txt"
    priority = -5.2

    def accepts(self, path: str) -> bool:
        return bool(is_dota(path))

    def find_files(self) -> str | None:
        evidence = super().find_files()
        return evidence if evidence and (self.request.format == "dota" or are_dota(self.labels)) else None

    def label_format(self) -> file_per_image.LabelFormat:
        ids = self.classes_named_by(lambda path: (box.name for box in _boxes(path)))
        return file_per_image.LabelFormat("DOTA text", parse, ids)


@writers.register_writer("dota", "boxes with angles")
class DotaWriter(LabelWriter):
    subfolders, lists = ("images", "labelTxt"), (writers.DATA_YAML,)
    field_kinds = (kinds.OrientedBoxes,)

    @staticmethod
    def bad_name(classes: Sequence[str]) -> str | None:
        return next((name for name in classes if len(name.split()) != 1), None)

    def add(self, picture: Picture, annotation: Annotation) -> None:
        lines = (
            f"{' '.join(f'{value:.2f}' for value in corners[:, ::-1].ravel())} {self.classes[box.label]} 0"
            for box, corners in writers.pixel_corners(annotation, picture, self.fields[0])
        )
        self.write_lines(f"{self.subfolders[1]}/{picture.stem}.txt", lines)

    def finish(self, entries: Callable[[], Iterator[writers.Entry]]) -> None:
        self.write_data_yaml(train={"images": self.subfolders[0], "annotations": self.subfolders[1]})
