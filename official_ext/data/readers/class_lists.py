"""Lines of an image's path and its label, with no header, as Caffe's lists and Vertex AI's import files have them."""

import csv
import os
import re
from collections.abc import Sequence

from official_ext.common import files
from official_ext.data import folders
from official_ext.data.images.decoding import IMAGE_SUFFIXES
from official_ext.data.readers import class_csv
from official_ext.data.readers.base import class_listing, register
from official_ext.data.readers.base.class_listing import MULTI_LABEL, Entry, LabelFile, ListedClasses, Listing
from official_ext.data.readers.parsers import tables
from official_ext.data.source import Problem

_START_BYTES, _SAMPLE = 1 << 14, 10
_SEPARATORS = ("\t", ",", ";", " ")
# A path may have spaces if it has quotes or an extension.
_SPACED = re.compile(rf"""("[^"]+"|.+?(?:{"|".join(map(re.escape, sorted(IMAGE_SUFFIXES)))})|\S+)(?: +(.*))?""", re.I)
_FRACTION = re.compile(r"\d\.\d*[1-9]")
# Four numbers and a class, as lists of boxes have them. One of them is above 1.
_CORNERS = re.compile(r"[ ,;\t](?![01,]*(?: |$))(?:[\d.]+,){4}[^, ]+(?: |$)")


def _cells(line: str, separator: str) -> list[str]:
    if separator == " ":
        match = _SPACED.fullmatch(line)
        return [match[1].strip('"'), match[2] or ""] if match else [line]
    return [cell.strip(folders.BLANKS) for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]


def _entry(where: str, row: Sequence[str], image_place: int) -> Entry:
    """What stands before the image is its split, if labels follow it; otherwise its label."""
    before, image, after = row[:image_place], "".join(row[image_place : image_place + 1]), row[image_place + 1 :]
    split = folders.split_of(before[0]) if before and after else None
    written = list(filter(None, after if after else before))
    if len(written) != 1:
        return Entry(where, image, written, split=split)
    names = class_listing.parse_list(written[0])
    return Entry(where, image, names or (), written[0] if names is None else "", split)


def _form(file: LabelFile, needs_paths: bool) -> tuple[str, int] | None:
    """The separator and the image's place by which most of the first lines are an image and a class.

    With `needs_paths` a bare name does not count: `0 cat` may number the classes, beside a `cat/0.jpg`.
    """
    lines = (line.strip(folders.BLANKS) for line in files.read_text_start(file.path, _START_BYTES).split("\n"))
    sample = [folders.normal(line) for line in lines if line and not line.startswith("#")][:_SAMPLE]
    if 2 * sum(bool(_CORNERS.search(line)) for line in sample) > len(sample):
        return None

    def count(form: tuple[str, int]) -> int:
        entries = [_entry("", _cells(line, form[0]), form[1]) for line in sample]
        labelled = [(entry.image, " ".join([entry.cell, *entry.labels]).strip()) for entry in entries]
        # A mask's path and a box's coordinates are no labels.
        if any(folders.has_image_suffix(text) or len(_FRACTION.findall(text)) > 1 for _, text in labelled):
            return 0
        names = [name for name, text in labelled if name and text and (not needs_paths or set(name) & set("./"))]
        return sum(bool(file.index.find(name, os.path.dirname(file.path), file.split)) for name in names)

    forms = [(separator, place) for place in (0, 1) for separator in _SEPARATORS if (separator, place) != (" ", 1)]
    counts = {form: count(form) for form in forms}
    best = max(counts, key=counts.__getitem__)
    return best if counts[best] and counts[best] >= len(sample) // 3 else None


def _read_columns(listing: Listing, is_multi_label: bool) -> None:
    """Rows that all have as many numbers are columns: a yes or no for each class, or a class and further facts."""
    rows = [list(entry.labels) or re.split(r"[ ,;]+", entry.cell) for entry in listing.entries]
    is_one_width = len({len(row) for row in rows}) == 1 and len(rows[0]) > 1
    values = {value for row in rows for value in row}
    if is_one_width and values <= {"0", "1"}:
        listing.classes, listing.remark = [str(at) for at in range(len(rows[0]))], "a 0 or 1 for each class"
        for entry, row in zip(listing.entries, rows, strict=True):
            entry.cell, entry.labels = "", [str(at) for at, value in enumerate(row) if value == "1"]
    elif is_one_width and len(rows) > _SAMPLE and all(map(str.isdecimal, values)):
        how = (
            "Each is read as a label."
            if is_multi_label
            else f"The first is read as its class. For all, add {MULTI_LABEL}."
        )
        listing.warnings.append(f"{listing.file.path}: every image has {len(rows[0])} numbers. {how}")
        for entry, row in zip(listing.entries, rows, strict=True):
            entry.cell, entry.labels = "", row if is_multi_label else row[:1]


@register("class_lists")
class ClassLists(ListedClasses):
    layouts = ("lines of an image's path and its label, such as train.txt",)
    priority = -8
    suffixes = (".txt", ".lst", ".list", *tables.SUFFIXES)
    layout = "lists of paths and labels"

    def accepts(self, file: LabelFile) -> bool:
        stem = os.path.splitext(file.path)[0]
        is_an_images_own = any(os.path.exists(stem + suffix) for suffix in (".jpg", ".jpeg", ".png"))
        is_table = folders.suffix(file.path) in tables.SUFFIXES and class_csv.table_of(file)
        return not is_an_images_own and not is_table and _form(file, bool(self.class_folders)) is not None

    def parse(self, file: LabelFile) -> Listing:
        form, listing = _form(file, needs_paths=False), Listing(file)
        assert form is not None
        here = os.path.dirname(file.path)
        for number, text in enumerate(files.read_text(file.path, tables.MAX_BYTES).split("\n"), 1):
            if not (line := folders.normal(text.strip(folders.BLANKS))).strip(form[0]) or line.startswith("#"):
                continue
            try:
                entry = _entry(f"line {number}", _cells(line, form[0]), form[1])
            except csv.Error as error:
                listing.problems.append(Problem(file.path, f"line {number} cannot be read ({error}). Correct it."))
                continue
            is_header = not listing.entries and tables.key(entry.image) in map(tables.key, (*tables.IMAGE_NAMES, "id"))
            is_title = not (listing.entries or entry.cell or entry.labels or file.index.find(entry.image, here))
            listing.entries += [entry] * (not is_header and not is_title)
        _read_columns(listing, self.is_multi_label)
        return listing
