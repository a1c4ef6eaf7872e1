"""DeepLabCut's CollectedData CSV, for one animal or several: a row for each frame, and no boxes."""

import csv
import dataclasses
import functools
import io
import itertools
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from official_ext.common import files, safe_yaml
from official_ext.common.errors import UserError
from official_ext.data import folders
from official_ext.data.readers import writers
from official_ext.data.readers.base import file_per_split, register
from official_ext.data.readers.parsers import (
    class_names,
    image_lookup,
    json_xml,
    missing_labels,
    shapes,
    skeletons,
    tables,
)
from official_ext.data.readers.parsers.shapes import GroundTruth
from official_ext.data.readers.writers import Picture
from official_ext.data.source import BadFileError, Problem, grouped
from official_ext.kinds import Annotation

_HEADERS = (["scorer", "bodyparts", "coords"], ["scorer", "individuals", "bodyparts", "coords"])
# Below a title, the next row must be the header's too: `scorer` could be a class in another kind of table.
_FIRST_CELL = re.compile(
    rb'(?i)(?:\A|[\r\n](?=[ "]*+scorer[^\r\n]*+[\s,;"]*+(?:bodyparts|individuals)))[ "]*+scorer[ "]*+([,;\t])'
)
# The individual that holds the points of no animal, such as the corners of the arena.
_UNIQUE = "single"
_FRAMES, _PREFIX, _UNREVIEWED = "labeled-data", "collecteddata", "machinelabels"
_MISSING = ("", "nan", "na")
_SCORER, _FOLDER = "model", f"{_FRAMES}/predicted"
_TABLE = f"{_FOLDER}/CollectedData_{_SCORER}.csv"


@dataclasses.dataclass(frozen=True)
class _Individual:
    """Its class, its points' names, and the columns of each one's x and y."""

    name: str
    points: tuple[str, ...]
    columns: Sequence[tuple[int, int]]


def _separator(path: str) -> str | None:
    """That of a file which has DeepLabCut's header. A spreadsheet may have saved it with another than the comma."""
    found = _FIRST_CELL.search(json_xml.head(path))
    return found[1].decode() if found else None


def _individuals(header: Sequence[Sequence[str]], animal: str, path: str) -> list[_Individual]:
    owners = header[1] if len(header) == len(_HEADERS[1]) else itertools.repeat("")
    keys = list(zip(owners, header[-2], header[-1], strict=False))
    places = {key: place for place, key in enumerate(keys) if key[2] in ("x", "y")}
    if not places or len(places) != sum(key[2] in ("x", "y") for key in keys):
        raise BadFileError(path, "needs one column of x and one of y for each body part. Keep one scorer's columns.")
    found = []
    for owner, parts in grouped(dict.fromkeys(key[:2] for key in places)).items():
        for part, axis in itertools.product(parts, "xy"):
            if (owner, part, axis) not in places:
                raise BadFileError(path, f"has no column of {axis} for '{part}'. Add it, or correct the names.")
        columns = [(places[owner, part, "x"], places[owner, part, "y"]) for part in parts]
        found.append(
            _Individual(_UNIQUE if owner == _UNIQUE else animal, tuple(skeletons.named(parts, path).names), columns)
        )
    return found


def _points(individual: _Individual, cells: Sequence[str]) -> np.ndarray:
    """[points, 3] x, y and visibility. A hidden point's cells are empty."""
    points = np.zeros((len(individual.columns), 3))
    for point, columns in zip(points, individual.columns, strict=True):
        words = [cells[column] if column < len(cells) else "" for column in columns]
        if not any(word.lower() in _MISSING for word in words):
            point[:] = *map(json_xml.parse_number, words), 2
    return points


def _truth(path: str, individuals: Sequence[_Individual], line: int, cells: Sequence[str]) -> GroundTruth:
    with json_xml.reading(path, f"line {line}"):
        found = [shapes.skeleton(each.name, _points(each, cells), each.points) for each in individuals]
    return GroundTruth(path, list(filter(None, found)))


def _rows(text: str, separator: str, path: str) -> list[tuple[int, list[str]]]:
    """Those that are not empty, with their numbers, from the header on."""
    try:
        rows = ([cell.strip() for cell in row] for row in csv.reader(io.StringIO(text), delimiter=separator))
        filled = ((line, cells) for line, cells in enumerate(rows, 1) if any(cells))
        return list(itertools.dropwhile(lambda row: row[1][0].lower() != "scorer", filled))
    except csv.Error as error:
        raise BadFileError(path, f"is not CSV ({error}). Check its quotes.") from None


def _header(rows: Sequence[Sequence[str]], path: str) -> Sequence[Sequence[str]]:
    for titles in _HEADERS:
        if ["".join(row[:1]).lower() for row in rows[: len(titles)]] == titles:
            return rows[: len(titles)]
    raise BadFileError(path, "not DeepLabCut's CSV: its first rows must begin with scorer, bodyparts and coords.")


def _project_links(path: str) -> Mapping[str, object]:
    """The `skeleton` in the config.yaml of the project that a table belongs to."""
    above = os.path.dirname(os.path.dirname(path))
    root = os.path.dirname(above) if os.path.basename(above) == _FRAMES else os.path.dirname(path)
    config = folders.child(root, "config.yaml")
    links = safe_yaml.read_mapping(config).get("skeleton") if config else None
    # An entry may be a chain of several points.
    chains = [list(map(str, each)) for each in links if isinstance(each, list)] if isinstance(links, list) else []
    return {"skeleton": [list(pair) for chain in chains for pair in itertools.pairwise(chain)]}


@register("deeplabcut")
class DeepLabCut(file_per_split.AnnotationFileReader):
    layouts = ("DeepLabCut: labeled-data/<video>/CollectedData_<scorer>.csv, or one such file with the images",)
    layout, suffixes = "DeepLabCut CSV", tables.SUFFIXES
    max_bytes = tables.MAX_BYTES
    priority = -4

    def accepts(self, path: str) -> bool:
        return _separator(path) is not None and not os.path.basename(path).lower().startswith(_UNREVIEWED)

    def find_in_folder(self, root: str) -> str | None:
        if (found := super().find_in_folder(root)) or not os.path.isdir(root):
            return found
        places: list[file_per_split.Place] = []
        for folder in folders.subfolders(folders.inside(root, _FRAMES) or root).values():
            paths = folders.files_in(folder, self.suffixes)
            own = [path for path in paths if os.path.basename(path).lower().startswith(_PREFIX) and self.accepts(path)]
            if len(own) > 1:
                raise UserError(f"{folder}: both {own[0]} and {own[1]} label its frames. Move one away.")
            places += [(path, folder) for path in own]
        self.places = {"train": places} if places else {}
        return next(iter(self.files), None)

    def parse(self, path: str) -> file_per_split.AnnotationFile:
        with json_xml.as_bad_file(path):
            rows = _rows(files.read_text(path, self.max_bytes), _separator(path) or ",", path)
        header = _header([cells for _, cells in rows], path)
        individuals = _individuals(header, self.unnamed_class, path)
        # An image's path is in one column, or in three.
        first = min(min(pair) for each in individuals for pair in each.columns)
        used = [column for each in individuals for pair in each.columns for column in pair]
        entries, problems, left_out = [], [], {}
        for line, cells in rows[len(header) :]:
            name = image_lookup.clean_path("/".join(filter(None, cells[:first])))
            is_blank = all(cells[column].lower() in _MISSING for column in used if column < len(cells))
            if not name:
                problems += [Problem(path, f"line {line} names no image. Fill it in.")] * (not is_blank)
            elif is_blank and self.request.missing_labels != missing_labels.BACKGROUND:
                # DeepLabCut lists every frame that was extracted, labelled or not.
                left_out[name] = "no keypoint is labelled"
            else:
                truth = functools.partial(_truth, path, individuals, line, cells)
                entries.append(file_per_split.Entry(name, f"line {line}", truth))
        links = _project_links(path) if self.needs_keypoints else {}
        return file_per_split.AnnotationFile(
            path,
            entries,
            dict.fromkeys(class_names.checked(dict.fromkeys(each.name for each in individuals), path)),
            problems,
            left_out=left_out,
            skeletons=[skeletons.with_tables(skeletons.Skeleton(each.points), links, path) for each in individuals],
        )


@writers.register_writer("deeplabcut", "boxes with keypoints")
class DeepLabCutWriter(skeletons.KeypointWriter):
    """The table has no boxes, and no place for an unsure point, which is left empty."""

    subfolders, lists = (_FOLDER,), (_TABLE, writers.DATA_YAML)

    @staticmethod
    def bad_name(classes: Sequence[str]) -> str | None:
        """It holds one class."""
        return next(iter(classes[1:]), None)

    def add(self, picture: Picture, annotation: Annotation) -> list[list[str]]:
        """Each animal's cells."""
        if formula := next((name for name in self.keypoints.names if name.startswith(tuple("=+-@"))), None):
            raise ValueError(f"a spreadsheet would take the keypoint '{formula}' for a formula. Use --labels=coco")
        poses = (points.tolist() for _, points in self.poses(picture, annotation))
        return [[str(value) if seen == 2 else "" for *place, seen in own for value in place] for own in poses]

    def earlier(self) -> Callable[[Picture], writers.Entry | None]:
        with self.folder.reading_own(_TABLE) as file:
            rows = {row[0]: row[1:] for row in csv.reader(file) if row}
        width = 2 * len(self.keypoints.names)

        def entry(picture: Picture) -> writers.Entry | None:
            if (cells := rows.get(picture.path)) is None:
                return None
            animals = (cells[start : start + width] for start in range(0, len(cells), width))
            return writers.Entry(picture, 0, list(filter(any, animals)))

        return entry

    def finish(self, entries: Callable[[], Iterator[writers.Entry]]) -> None:
        count = max((len(entry.kept) for entry in entries()), default=0) or 1
        animals = [f"individual{number + 1}" for number in range(count)]
        columns = list(itertools.product([_SCORER], animals, self.keypoints.names, "xy"))
        header = zip(_HEADERS[1], zip(*columns, strict=True), strict=True)
        with self.folder.writing_text(_TABLE) as file:
            table = csv.writer(file)
            table.writerows([title, *cells] for title, cells in header if title in _HEADERS[count > 1])
            for picture, _, kept in entries():
                cells = list(itertools.chain(*kept))
                table.writerow([picture.path, *cells, *[""] * (len(columns) - len(cells))])
        self.write_data_yaml(train=_TABLE)
