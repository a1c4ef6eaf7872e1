"""The VGG Image Annotator's files, as boxes, masks and classes."""

import csv
import io
import json
import math
import pickle

import numpy as np
import pytest

from official_ext import kinds
from official_ext.common.errors import UserError
from official_ext.data import readers
from tests.data.readers.tool_exports import image, objects
from tests.data.readers.writers import at, load, write

RECT = {"name": "rect", "x": 10, "y": 20, "width": 40, "height": 10}
POLYGON = {"name": "polygon", "all_points_x": [60, 70, 70, 60], "all_points_y": [5, 5, 15, 15]}
DESK = {"a.jpg": [(RECT, {"label": "book"}), (POLYGON, {"label": "pen"})], "b.jpg": []}


def entries(images, own=None):
    return {
        f"{name}99": {
            "filename": name,
            "size": 99,
            "regions": [{"shape_attributes": shape, "region_attributes": values} for shape, values in regions],
            "file_attributes": (own or {}).get(name, {}),
        }
        for name, regions in images.items()
    }


def export(images, own=None):
    return "via_region_data.json", json.dumps(entries(images, own))


def first_release(images, own=None):
    items = {key: {**item, "regions": dict(enumerate(item["regions"]))} for key, item in entries(images, own).items()}
    return "via_region_data.json", json.dumps(items)


def project(images, own=None):
    return "annotations/desk.json", json.dumps({"_via_settings": {}, "_via_img_metadata": entries(images, own)})


def table(images, own=None):
    rows = csv.writer(text := io.StringIO())
    text.write("#filename,file_size,file_attributes,region_count,region_id,region_shape_attributes,region_attributes\n")
    for name, regions in images.items():
        for number, region in enumerate(regions or [({}, {})]):
            attributes = json.dumps((own or {}).get(name, {}))
            rows.writerow([name, 99, attributes, len(regions), number, *map(json.dumps, region)])
    return "via_export_csv.csv", text.getvalue()


def third_release(images, own=None):
    def numbers(shape):
        if shape["name"] == "rect":
            return [2, *list(shape.values())[1:]]
        return [7, *np.ravel([shape["all_points_x"], shape["all_points_y"]], "F").tolist()]

    choices = ["book", "pen"]
    marks = []
    for number, (name, regions) in enumerate(images.items()):
        whole = [([], own[name])] if name in (own or {}) else []
        for xy, values in [*whole, *((numbers(shape), values) for shape, values in regions)]:
            marks.append({"vid": str(number), "z": [], "xy": xy, "av": {"1": str(choices.index(values["label"]))}})
    document = {
        "project": {"data_format_version": "3.1.1", "vid_list": list(map(str, range(len(images))))},
        "attribute": {"1": {"aname": "label", "type": 4, "options": dict(enumerate(choices))}},
        "file": {number: {"fname": name} for number, name in enumerate(images)},
        "metadata": dict(enumerate(marks)),
        "view": {number: {"fid_list": [number]} for number in range(len(images))},
    }
    return "via_project.json", json.dumps(document)


FORMS = (export, first_release, project, table, third_release)


def read(root, form, images, kind=kinds.Boxes, own=None, **request):
    for name in images:
        image(root / "raw_images" / name)
    image(root / "samples/shown.jpg")
    name, text = form(images, own)
    write(root / name, text)
    return readers.read(at(root, **request), (kind(),))


@pytest.mark.parametrize("form", FORMS)
def test_regions_are_boxes_and_masks(tmp_path, form):
    source = read(tmp_path, form, DESK)
    assert objects(source) == [[("book", 10, 20, 50, 30), ("pen", 60, 5, 70, 15)], []] and not source.warnings
    masks, expected = read(tmp_path, form, DESK, kinds.Mask), np.zeros((2, 50, 80), int)
    expected[0, 20:30, 10:50], expected[0, 5:15, 60:70] = 1, 2
    assert tuple(masks.classes) == ("background", "book", "pen") and load(masks).each("mask") == expected.tolist()
    assert pickle.loads(pickle.dumps(next(iter(masks.splits["train"].items())))).load()["mask"].any()


@pytest.mark.parametrize("form", FORMS)
def test_file_attributes_are_classes(tmp_path, form):
    own = {"a.jpg": {"label": "pen"}, "b.jpg": {"label": "book"}}
    source = read(tmp_path, form, dict.fromkeys([*own, "c.jpg"], ()), kinds.Class, own)
    assert tuple(source.classes) == ("book", "pen") and load(source).each("label") == [1, 0]
    with pytest.raises(UserError, match="looks like classification data, via_attributes"):
        readers.read(at(tmp_path), (kinds.Boxes(),))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "boxes"),
    [
        ({"name": "circle", "cx": 20, "cy": 20, "r": 5}, [(15, 15, 25, 25)]),
        ({"name": "ellipse", "cx": 20, "cy": 20, "rx": 10, "ry": 5, "theta": math.pi / 2}, [(15, 10, 25, 30)]),
        ({**RECT, "x": 50, "width": -40}, [(10, 20, 50, 30)]),
        ({"name": "polyline", "all_points_x": [10, 50, 50, 11], "all_points_y": [20, 20, 30, 21]}, [(10, 20, 50, 30)]),
        ({**POLYGON, "name": "polyline"}, []),
        ({"name": "point", "cx": 1, "cy": 1}, []),
    ],
)
def test_shapes_with_no_attributes_are_one_class(tmp_path, shape, boxes):
    source = read(tmp_path, export, {"a.jpg": [(shape, {})]})
    assert objects(source) == [[("object", *box) for box in boxes]]


@pytest.mark.slow
def test_the_attribute_that_holds_the_class(tmp_path):
    def classes(values, **request):
        return tuple(read(tmp_path, export, {"a.jpg": [(RECT, values)]}, **request).classes)

    assert classes({"Tier": "fox\n", "note": ""}) == ("fox",)
    assert classes({"Class": {"fox": True, "boar": False}, "quality": "good"}) == ("fox",)
    with pytest.raises(UserError, match=r"attributes name, type.*task.data.format=via,task.data.format.attribute=name"):
        classes({"name": "Rex", "type": "dog"})
    assert classes({"name": "Rex", "type": "dog"}, format="via", format_options={"attribute": "type"}) == ("dog",)
    with pytest.raises(UserError, match="no attribute 'typo'"):
        classes({"type": "dog"}, format="via", format_options={"attribute": "typo"})


@pytest.mark.slow
def test_a_region_with_no_class_beside_others_is_named(tmp_path):
    source = read(tmp_path, export, {"a.jpg": [(RECT, {"label": "book"}), (POLYGON, {})]})
    assert "region 2 of a.jpg has no 'label'" in load(source).problems[0]
