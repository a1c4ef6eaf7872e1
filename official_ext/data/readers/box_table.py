"""Boxes in a CSV file: one row a box."""

import collections
import contextlib
import functools
import os
import re
from collections.abc import Mapping, Sequence

import numpy as np

from official_ext.common.errors import UserError
from official_ext.common.registry import AUTO
from official_ext.data import folders
from official_ext.data.readers.base import file_per_split, register
from official_ext.data.readers.parsers import boxes, class_names, image_lookup, json_xml, shapes, tables
from official_ext.data.readers.parsers.json_xml import parse_number
from official_ext.data.readers.parsers.shapes import Box, GroundTruth
from official_ext.data.source import BadFileError, Problem

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_USUAL = {
    "image": (*tables.IMAGE_NAMES, "frame", "id", "name"),
    "label": (
        *("class_name", "label_name", "category_name", "class", "label", "category", "labels", "classes", "species"),
        *("name", "object", "annotation_tag", "tag", "type", "class_id", "category_id", "label_id"),
    ),
    "xmin": ("xmin", "x0", "x1", "left", "xtl", "bbox_x", "box_x", "min_x", "bbox_xmin", "bbox_x1", "bbox_left", "x"),
    "ymin": ("ymin", "y0", "y1", "top", "ytl", "bbox_y", "box_y", "min_y", "bbox_ymin", "bbox_y1", "bbox_top", "y"),
    "xmax": ("xmax", "x2", "right", "xbr", "max_x", "bbox_xmax", "bbox_x2", "x1"),
    "ymax": ("ymax", "y2", "bottom", "ybr", "max_y", "bbox_ymax", "bbox_y2", "y1"),
    "x_center": ("x_center", "x_centre", "center_x", "centre_x", "cx", "xc"),
    "y_center": ("y_center", "y_centre", "center_y", "centre_y", "cy", "yc"),
    "box_width": ("box_width", "bbox_width", "bbox_w", "box_w", "w"),
    "box_height": ("box_height", "bbox_height", "bbox_h", "box_h", "h"),
    "image_width": ("image_width", "img_width", "img_w", "image_w"),
    "image_height": ("image_height", "img_height", "img_h", "image_h"),
    # The image's where other columns complete the box, and otherwise the box's.
    "width": ("width",),
    "height": ("height",),
    "bbox": ("bbox", "box", "bounding_box"),
    "rotation": ("rotation", "angle"),
    "is_crowd": ("is_crowd", "is_group_of"),
    "split": tables.SPLIT_NAMES,
}
# The ways to give a box, each with the roles of its columns.
_FORMS = (
    (boxes.CORNERS, _CORNERS),
    (boxes.CENTRES, ("x_center", "y_center", "box_width", "box_height")),
    (boxes.SIZES, ("xmin", "ymin", "box_width", "box_height")),
    (boxes.SIZES, ("bbox",)),
    (boxes.CENTRES, ("x_center", "y_center", "width", "height")),
    (boxes.SIZES, ("xmin", "ymin", "width", "height")),
)
_MISSING = ("", "nan", "na", "n/a", "null", "none", "[]")
_SAMPLE, _FEWEST_LIKE_CORNERS = 1000, 10
_LARGEST_FRACTION = 1.5


def _is_headerless_row(cells: Sequence[str]) -> bool:
    """`path, left, top, right, bottom, class`, as RetinaNet's tools write it."""
    with contextlib.suppress(ValueError):
        return folders.has_image_suffix(cells[0]) and len(list(map(parse_number, cells[1:5]))) == 4
    return False


def _form(table: tables.Table) -> tuple[str, Sequence[str]] | None:
    return next((form for form in _FORMS if table.columns.keys() >= set(form[1])), None)


def _naming(path: str, role: str) -> str:
    return f"Name it in a data YAML of two lines, 'train: {os.path.basename(path)}' and 'columns: {{{role}: NAME}}'."


def _numbers(table: tables.Table, row: tables.Row, roles: Sequence[str]) -> list[float]:
    """A row's four numbers; none for an image with no objects. Raises ValueError."""
    cells = [table.cell(row, role) for role in roles]
    if all(cell.lower() in _MISSING for cell in cells):
        return []
    words = re.split(r"\s*[,;]\s*|\s+", cells[0].strip("[]() ")) if len(cells) == 1 else cells
    with contextlib.suppress(ValueError):
        if len(values := list(map(parse_number, words))) == 4:
            return values
    raise ValueError(f"the box ({', '.join(roles)}) must be four numbers, but is {str(cells)[:100]}")


def _name(table: tables.Table, row: tables.Row) -> str:
    return class_names.clean(table.cell(row, "label"))


def _size(table: tables.Table, row: tables.Row, roles: Sequence[str]) -> tuple[float, float] | None:
    keys = (
        ("image_width", "image_height") if "image_width" in table.columns or "width" in roles else ("width", "height")
    )
    return json_xml.stated_size({key: table.cell(row, key) for key in keys}, *keys)


def _box(table: tables.Table, row: tables.Row, corners: shapes.Corners, numbered: Mapping[str, str]) -> Box:
    if not (name := numbered.get(written := _name(table, row), written)):
        raise ValueError("the box has no class")
    if (degrees := table.cell(row, "rotation")).lower() not in _MISSING and parse_number(degrees):
        raise ValueError("the box is rotated, about a point that a table does not give. Export the tool's own format")
    is_crowd = table.cell(row, "is_crowd").lower() in ("1", "1.0", "true", "yes")
    return Box(name, corners, is_crowd)


def _truth(
    table: tables.Table,
    roles: Sequence[str],
    box_format: str,
    in_fractions: bool,
    numbered: Mapping[str, str],
    rows: Sequence[tables.Row],
) -> GroundTruth:
    found = []
    for row in rows:
        with json_xml.reading(table.path, f"line {row.line}"):
            if values := _numbers(table, row, roles):
                found.append(_box(table, row, boxes.corners_of(values, box_format), numbered))
    sizes = {_size(table, row, roles) for row in rows} - {None}
    if len(sizes) > 1:
        raise BadFileError(
            table.path, f"line {rows[0].line}: the rows of its image give it several sizes. Correct them."
        )
    return GroundTruth(table.path, found, in_fractions, next(iter(sizes), None))


@register("box_table", boxes.Options)
class BoxTable(file_per_split.AnnotationFileReader):
    layouts = ("a CSV file with a row a box: filename, class, xmin, ymin, xmax, ymax", "a data YAML")
    layout, suffixes = "CSV of boxes", tables.SUFFIXES
    priority = -8

    def _table(self, path: str) -> tables.Table | None:
        """The table, if its columns give boxes."""
        table = tables.find(path, _USUAL, (), self.yaml.columns if self.yaml else {})
        if table and _form(table):
            if "image" not in table.columns:
                raise UserError(f"{path}: has boxes, but no column of images. {_naming(path, 'image')}")
            return table
        if table and len(table.columns.keys() & {*_CORNERS, "x_center", "y_center"}) > 2:
            missing = next(role for role in _CORNERS if role not in table.columns)
            raise UserError(f"{path}: has no column '{missing}'. {_naming(path, missing)}")
        return tables.find_headerless(path, ("image", *_CORNERS, "label"), _is_headerless_row)

    def accepts(self, path: str) -> bool:
        return self._table(path) is not None

    def parse(self, path: str) -> file_per_split.AnnotationFile:
        if (table := self._table(path)) is None:
            raise UserError(f"{path}: no columns of boxes were found. Name them under 'columns' in a data YAML.")
        classes = self.yaml_names or self.request.classes
        box_format = self.options.box_format
        form = _form(table)
        assert form
        roles = form[1]
        problems: list[Problem] = []
        by_image = collections.defaultdict(list)
        boxed = []
        for row in table.rows(problems):
            if not (image := image_lookup.clean_path(table.cell(row, "image"))):
                problems.append(table.problem(row, "names no image. Fill it in on every row."))
                continue
            by_image[image, table.cell(row, "split")].append(row)
            # A bad row is reported when its image is loaded, together with all the others.
            with contextlib.suppress(ValueError):
                if values := _numbers(table, row, roles):
                    boxed.append((row, values))
        numbers = np.reshape([values for _, values in boxed], (-1, 4))
        in_fractions = bool((numbers % 1).any() and np.median(numbers.max(axis=1)) <= _LARGEST_FRACTION)
        if box_format == AUTO:
            box_format = form[0]
            sizes = [((1, 1) if in_fractions else _size(table, row, roles), values) for row, values in boxed[:_SAMPLE]]
            fractions = [np.divide(values, size * 2).tolist() for size, values in sizes if size]
            boxes.refuse_if_misplaced(fractions, box_format, table.path, "box_table")
            may_be_corners = len(numbers) >= _FEWEST_LIKE_CORNERS and (numbers[:, 2:] > numbers[:, :2]).all()
            if roles == ("bbox",) and may_be_corners and not self.request.follows("table_boxes_as_sizes"):
                raise UserError(
                    f"{table.path}: all {len(numbers):,} boxes could be {boxes.WORDS[boxes.CORNERS]} or"
                    f" {boxes.WORDS[box_format]}. Say which with --params_override=task.data.format=box_table,"
                    "task.data.format.box_format=xyxy (or xywh)."
                )
        names = sorted({_name(table, row) for row, _ in boxed} - {""}, key=folders.natural_key)
        # Where the table's classes are numbers and the given ones are not, the numbers index them.
        numbered = {}
        if boxed and not names:
            numbered, names = {"": self.unnamed_class}, [self.unnamed_class]
        elif classes and all(map(str.isdecimal, names)) and not any(map(str.isdecimal, classes)):
            numbered = {str(index): class_names.clean(name) for index, name in enumerate(classes)}
            names = list(numbered.values())
        read = functools.partial(_truth, table, roles, box_format, in_fractions, numbered)
        entries = [
            file_per_split.Entry(image, f"line {rows[0].line}", functools.partial(read, rows), subset)
            for (image, subset), rows in by_image.items()
        ]
        warnings = []
        if "label" not in table.columns:
            unused = [name for place, name in enumerate(table.names) if place not in table.columns.values()]
            hint = f" Is it {' or '.join(unused[:5])}? {_naming(table.path, 'label')}" if unused else ""
            warnings.append(
                f"{table.path}: has no column of classes, so every box has the class '{self.unnamed_class}'.{hint}"
            )
        ids = dict.fromkeys(class_names.checked(names, table.path))
        return file_per_split.AnnotationFile(table.path, entries, ids, problems, warnings, lists_only_objects=True)
