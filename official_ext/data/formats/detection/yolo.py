"""YOLO text: one `class x_centre y_centre width height` line an object, in fractions of the image."""

import contextlib
import functools
import re
from collections.abc import Iterator, Mapping, Sequence

from official_ext.common import files
from official_ext.common.errors import UserError
from official_ext.data.formats import class_names, folders
from official_ext.data.formats.detection import boxes, label_files
from official_ext.data.formats.text import as_bad_file, parse_number
from official_ext.data.source import BadFileError, note

LAYOUT = "YOLO text"
SUFFIX = ".txt"
MAX_BYTES = 16 << 20
_LARGEST_FRACTION = 1.5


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


def parse(names: Sequence[str], has_keypoints: bool, path: str) -> boxes.Truth:
    found = []
    for number, kind, values in _rows(path):
        values = values[:4] if has_keypoints else values
        if kind >= len(names):
            raise BadFileError(
                path,
                f"line {number}: the class {kind} is outside 0 to {len(names) - 1}. Correct it or name it.",
            )
        if len(values) % 2:
            message = f"line {number} has {len(values) + 1} columns. A box has 5: remove scores and track ids."
            raise BadFileError(path, message)
        if max(values) > _LARGEST_FRACTION:
            raise BadFileError(
                path,
                f"line {number}: {max(values):g} looks like pixels. Divide by the image's width and height.",
            )
        if len(values) == 4:
            x, y, width, height = values
            corners = x - width / 2, y - height / 2, x + width / 2, y + height / 2
        else:
            note("polygons read as the boxes around them")
            corners = min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])
        found.append(boxes.Box(names[kind], corners))
    return boxes.Truth(path, found, in_fractions=True)


def _numbered(splits: Mapping[str, label_files.Listing]) -> list[str]:
    largest = 0
    for path in (path for listing in splits.values() for path in listing.labels):
        # A bad file is reported when its image is loaded, together with all the others.
        with contextlib.suppress(UserError):
            largest = max([largest, *(kind for _, kind, _ in _rows(path))])
    return [str(index) for index in range(largest + 1)]


def dataset(
    splits: Mapping[str, label_files.Listing],
    names: Sequence[str] | None,
    warnings: Sequence[str],
    has_keypoints: bool = False,
) -> boxes.Dataset:
    """Without `names`, the classes are called by their numbers."""
    if not names:
        names = _numbered(splits)
        warnings = [
            *warnings,
            "No file names the classes, so they are numbered. Add a data YAML or classes.txt.",
        ]
    read = functools.partial(parse, [class_names.clean(name) for name in names], has_keypoints)
    return label_files.dataset(LAYOUT, splits, read, class_names.indices(names), warnings)
