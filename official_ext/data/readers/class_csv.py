"""A table of images and their classes. Its columns are found by their names, or else by their cells."""

import dataclasses
import functools
import itertools
import os
import re
from collections.abc import Sequence

from official_ext.common import display
from official_ext.common.errors import UserError
from official_ext.common.registry import AUTO
from official_ext.data import folders
from official_ext.data.readers.base import class_listing, register
from official_ext.data.readers.base.class_listing import Entry, LabelFile, ListedClasses, Listing
from official_ext.data.readers.parsers import missing_labels, tables
from official_ext.data.readers.parsers.tables import Row, Table
from official_ext.data.source import Request, grouped

LABEL_NAMES = (
    *("label", "labels", "class", "classes", "class_name", "class_names", "label_name", "category", "categories"),
    *("category_name", "tags", "tag", "target", "targets", "choice", "choices", "finding_labels", "diagnosis", "dx"),
    *("species", "breed", "class_id", "label_id", "category_id", "class_label", "class_index", "ground_truth"),
)
# Columns of true and false, with the split that each of those means.
_SPLIT_FLAGS = {"isvalid": ("validation", "train"), "istrain": ("train", "test"), "istrainingimg": ("train", "test")}
_USUAL = {
    "image": (*tables.IMAGE_NAMES, "id", "id_code", "name"),
    "label": LABEL_NAMES,
    "split": (*tables.SPLIT_NAMES, *_SPLIT_FLAGS),
}
# Tables with these are of boxes or masks.
_GEOMETRY = ("xmin", "x1", "left", "bbox", "bbox_x", "x_center", "encoded_pixels", "rle", "prediction_string", "mask")
# These are never classes. Label Studio writes the last ones.
_BOOKKEEPING = re.compile(
    r"|unnamed\d*|index|idx|k?fold|width|height|notes?|comments?|annotationid|annotator|(cre|upd)atedat|leadtime"
)
_NUMBERED = re.compile(r"(label|class|tag|category)\d+")
_FLAGS = dict.fromkeys(["1", "true", "yes", "y", "x"], True)
_FLAGS |= dict.fromkeys(["0", "false", "no", "n"], False)
_SAMPLE = 20
_FIX = "Name the columns in a data YAML, as in `{train: train.csv, columns: {image: id, label: breed}}`."


@dataclasses.dataclass(frozen=True)
class Header:
    """A table of images. `is_named` says that its labels are under a usual name or in columns of 0 and 1."""

    table: Table
    is_named: bool
    others: Sequence[int]


def _names_images(file: LabelFile, names: Sequence[str]) -> int:
    return sum(bool(name and file.index.find(name, os.path.dirname(file.path), file.split)) for name in names)


def _is_data(file: LabelFile, row: Sequence[str]) -> bool:
    """Whether a row names an image, and so is no header."""
    is_usual = tables.key(row[0]) in map(tables.key, _USUAL["image"])
    return any(map(folders.has_image_suffix, row)) or (not is_usual and bool(_names_images(file, row[:1])))


def _header_above_images(file: LabelFile) -> Table | None:
    """For columns with names of their own: the header is the row above the first that names an image file."""
    for separator, group in itertools.groupby(tables.first_rows(file.path), lambda each: each[0]):
        for (_, above), (_, row) in itertools.pairwise(group):
            if _is_data(file, above.cells):
                break
            if any(map(folders.has_image_suffix, row.cells)) and len(above.cells) >= len(row.cells):
                return Table(file.path, separator, above.cells, {}, above.line)
    return None


def table_of(file: LabelFile) -> Table | None:
    """The table, if it has names for its columns, whatever they hold."""
    table = tables.find(file.path, _USUAL, (), file.columns)
    is_header = table and table.columns and not _is_data(file, table.names)
    return table if is_header else _header_above_images(file)


def _sample(table: Table) -> list[tuple[str, ...]]:
    rows = (row for own, row in tables.first_rows(table.path) if own == table.separator)
    padding = ("",) * len(table.names)
    return [row.cells + padding for row in rows if row.line > table.header_line][:_SAMPLE]


def _image_place(file: LabelFile, table: Table, sample: Sequence[Sequence[str]]) -> int | None:
    """The column that names the most images. A table may have an `id` and a `path` too."""
    if "image" in file.columns:
        return table.columns["image"]
    by_suffix = [at for at in range(len(table.names)) if any(folders.has_image_suffix(row[at]) for row in sample)]
    usual = table.places(_USUAL["image"])
    places = [*(at for at in usual if at in by_suffix), *by_suffix, *usual, 0]
    counts = {at: _names_images(file, [row[at] for row in sample]) for at in dict.fromkeys(places)}
    best = max(counts, key=counts.__getitem__)
    # With no image there, only plain names show that the table is meant for them.
    return best if counts[best] or (table.places(tables.IMAGE_NAMES) and "label" in table.columns) else None


def _find_header(file: LabelFile, request: Request) -> Header | None:
    """The header of a table that lists images, and is not of their boxes. It reads only the file's start."""
    if (table := table_of(file)) is None:
        return None
    has_geometry = table.places(_GEOMETRY) or len(table.places(["x", "y"])) == 2
    sample = _sample(table)
    if (has_geometry and request.format == AUTO and not file.columns) or (
        image := _image_place(file, table, sample)
    ) is None:
        return None
    table = dataclasses.replace(table, columns={**table.columns, "image": image})
    taken = {image, *table.places([*_USUAL["image"], *_USUAL["split"], *file.columns.get("split", ())])}
    others = [
        at for at, name in enumerate(table.names) if at not in taken and not _BOOKKEEPING.fullmatch(tables.key(name))
    ]
    label = table.columns.get("label", others[0] if len(others) == 1 else None)
    if label is not None and any(row[label][:2] == "[{" or folders.has_image_suffix(row[label]) for row in sample):
        return None  # Label Studio's regions, or each image's mask.
    is_named = "label" in table.columns or len(_flag_places(sample, others)) > 1 or len(_numbered(table, others)) > 1
    return Header(table, is_named, others)


@functools.lru_cache(1024)
def _plain(cell: str) -> str:
    return tables.whole_number(cell) or cell.lower()


def _numbered(table: Table, places: Sequence[int]) -> list[int]:
    return [at for at in places if _NUMBERED.fullmatch(tables.key(table.names[at]))]


def _flag_places(rows: Sequence[Sequence[str]], places: Sequence[int]) -> list[int]:
    """The columns that hold only yes and no, but for a few slips."""

    def is_flag(at: int) -> bool:
        filled = [_plain(row[at]) for row in rows if row[at]]
        # A grade from 0 to 4 is mostly 0 and 1 too. The last row may hold totals.
        grades = sum(cell.isdecimal() and cell not in _FLAGS for cell in filled[:-1])
        return 2 * sum(cell in _FLAGS or cell == "-1" for cell in filled) > len(filled) >= 100 * grades

    return list(filter(is_flag, places))


def _quoted(table: Table, places: Sequence[int]) -> str:
    return display.some_names([f"'{table.names[at]}'" for at in places], 8)


def _one_of_several(table: Table, rows: Sequence[Sequence[str]], places: Sequence[int]) -> int:
    """Of several usual columns: the one with names, if all sort the images alike."""
    places = [at for at in places if any(row[at] for row in rows)] or places
    combinations = {tuple(row[at] for at in places) for row in rows}
    if any(len({each[at] for each in combinations}) != len(combinations) for at in range(len(places))):
        raise UserError(f"{table.path}: the labels could be in any of the columns {_quoted(table, places)}. {_FIX}")
    return min(places, key=lambda at: all(row[at].isdecimal() for row in rows))


def _refuse_unknown_flags(
    table: Table, rows: Sequence[Sequence[str]], places: Sequence[int], classes: Sequence[str]
) -> None:
    """A spreadsheet writes true and false in its own language, and which is which is not for a reader to guess."""
    by_words = grouped((frozenset(row[at] for row in rows if row[at]), at) for at in places)
    for pair in (words for words in by_words if len(words) == 2 and not words <= set(classes)):
        own = sorted(at for words, group in by_words.items() if words and words <= pair for at in group)
        if len(own) > 1 and not _numbered(table, own) and not _flag_places(rows, own):
            first, second = (word[:80] for word in sorted(pair, reverse=True))
            raise UserError(
                f"{table.path}: the columns {_quoted(table, own)} hold '{first}' and '{second}', which are not read as"
                " yes and no. If each column is a class, replace them with 1 and 0. If one column has the labels,"
                f" name it in a data YAML: `{{train: {os.path.basename(table.path)}, columns: {{label: NAME}}}}`."
            )


def _label_places(
    header: Header, file: LabelFile, rows: Sequence[Sequence[str]], classes: Sequence[str]
) -> tuple[list[int], bool]:
    """The columns of the labels, and whether each is one class's yes or no."""
    table = header.table
    if chosen := table.places(file.columns.get("label", ())):
        _refuse_unknown_flags(table, rows, chosen, classes)
        return chosen, len(chosen) > 1 and bool(_flag_places(rows, chosen))
    flags, usual = _flag_places(rows, header.others), table.places(LABEL_NAMES)
    if usual:
        return [_one_of_several(table, rows, usual)], False
    if len(flags) > 1:
        return flags, True
    if len(numbered := _numbered(table, header.others)) > 1:
        return numbered, False
    if len(header.others) == 1:
        return list(header.others), False
    _refuse_unknown_flags(table, rows, header.others, classes)
    names = _quoted(table, header.others)
    raise UserError(f"{table.path}: it is not clear which of the columns {names} has the labels. {_FIX}")


def _refuse_measurements(table: Table, values: Sequence[str], place: int) -> None:
    """Ages, prices and captions are no classes."""
    distinct = set(values)
    fractions = sum(bool(re.fullmatch(r"-?\d*[.,]\d*[1-9]\d*", value)) for value in distinct)
    is_text = len(distinct) == len(values) and place not in table.places(LABEL_NAMES)
    if len(values) > _SAMPLE and (is_text or fractions > len(values) / 2):
        raise UserError(
            f"{table.path}: the column '{table.names[place]}' has {len(distinct):,} values in {len(values):,} rows,"
            f" so it does not look like classes. {_FIX}"
        )


def _read_flags(listing: Listing, table: Table, rows: Sequence[Row], places: Sequence[int]) -> None:
    values = {_plain(row.cells[at]) for row in rows for at in places}
    has_zeros = any(_FLAGS.get(value) is False for value in values)
    # CelebA writes -1 for no. Beside 0 it means "not sure", which is not for a reader to decide.
    meanings = {**_FLAGS, "": False, **({} if has_zeros else {"-1": False})}
    if has_zeros and "" in values:
        listing.warnings.append(f"{table.path}: empty cells in the classes' columns are read as 0.")
    is_roboflow = os.path.basename(table.path).lower() == "_classes.csv"
    places = [at for at in places if not (is_roboflow and table.names[at] == "Unlabeled")]
    listing.classes, listing.remark = [table.names[at] for at in places], "a column for each class"
    if len(set(listing.classes)) < len(places):
        raise UserError(f"{table.path}: two of the classes' columns have one name. Rename one.")
    for row in rows:
        entry = Entry(f"line {row.line}", table.cell(row, "image"))
        flags = {at: meanings.get(_plain(row.cells[at])) for at in places}
        if (odd := next((at for at, flag in flags.items() if flag is None), None)) is not None:
            listing.add_problem(entry, f"'{table.names[odd]}' is '{row.cells[odd][:80]}'. Make it 0 or 1.")
        else:
            entry.labels = [table.names[at] for at, flag in flags.items() if flag]
            _add(listing, table, row, entry)


def _split_in(table: Table, row: Row) -> str | None:
    cell = table.cell(row, "split")
    if either := _SPLIT_FLAGS.get(tables.key(table.names[table.columns["split"]])):
        return either[not _FLAGS[_plain(cell)]] if _plain(cell) in _FLAGS else None
    return folders.split_in(cell)


def _add(listing: Listing, table: Table, row: Row, entry: Entry) -> None:
    if "split" in table.columns:
        entry.split = _split_in(table, row)
        if entry.split is None:
            listing.add_problem(entry, f"the split is '{table.cell(row, 'split')[:80]}'. Make it train, val or test.")
            return
    listing.entries.append(entry)


def _read_table(header: Header, file: LabelFile, request: Request) -> Listing:
    table, listing = header.table, Listing(file)
    rows = list(table.rows(listing.problems))
    if not rows:
        raise UserError(f"{file.path}: has no usable row below its header. {' '.join(map(str, listing.problems[:1]))}")
    if "split" in table.columns and "split" not in file.columns and not any(_split_in(table, row) for row in rows):
        name = table.names[table.columns["split"]]
        words = sorted({table.cell(row, "split")[:80] for row in rows} - {""})
        if tables.key(name) in _SPLIT_FLAGS and words and not request.follows("split_flags_unread", name):
            raise UserError(f"{file.path}: the column '{name}' holds {str(words[:3])[1:-1]}. Make its cells 1 and 0.")
        listing.warnings.append(f"{file.path}: the column '{name}' does not say train, val or test, and is not used.")
        table = dataclasses.replace(table, columns={"image": table.columns["image"]})
    grid = [row.cells for row in rows]
    places, are_flags = _label_places(header, file, grid, request.classes or ())
    unused = [at for at in header.others if at not in places]
    if "label" not in file.columns and (doubtful := unused if are_flags else _flag_places(grid, unused)[1:] and unused):
        listing.warnings.append(f"{file.path}: the columns {_quoted(table, doubtful)} are not read as classes. {_FIX}")
    if are_flags:
        _read_flags(listing, table, rows, places)
        return listing
    if "label" not in file.columns:
        _refuse_measurements(table, [row[places[0]] for row in grid], places[0])
    listing.remark = f"labels in {_quoted(table, places)}"
    listing.are_tags = tables.key(table.names[places[0]]) == "tags"
    if is_label_studio := bool(table.places(["annotation_id"])):
        latest = list({table.cell(row, "image"): row for row in rows}.values())
        if len(latest) < len(rows):
            listing.warnings.append(f"{file.path}: some images have several annotations. The last of each is read.")
        # A task with no annotation is not one with no class.
        rows = [row for row in latest if row.cells[table.places(["annotation_id"])[0]]]
    else:
        listing.usual_blank_share = missing_labels.LISTED_SHARE
    for row in rows:
        entry, written = Entry(f"line {row.line}", table.cell(row, "image")), [row.cells[at] for at in places]
        if len(places) > 1:
            entry.labels = written
        elif (names := class_listing.parse_list(written[0])) is not None:
            entry.labels = names
        elif is_label_studio:  # It writes several choices as a list.
            entry.labels = written
        else:
            entry.cell = written[0]
        _add(listing, table, row, entry)
    return listing


@register("class_csv")
class ClassCsv(ListedClasses):
    layouts = ("a CSV file of image names and labels, such as train.csv",)
    priority = -6
    suffixes = (*tables.SUFFIXES, ".txt")
    layout = "a table"

    def accepts(self, file: LabelFile) -> bool:
        if not (header := _find_header(file, self.request)) or not (header.is_named or header.others):
            return False
        # A competition's test.csv has all the columns but the labels', and class folders may come with other facts.
        return header.is_named or not ((file.split == "test" and len(header.others) > 1) or self.class_folders)

    def parse(self, file: LabelFile) -> Listing:
        header = _find_header(file, self.request)
        assert header is not None
        return _read_table(header, file, self.request)
