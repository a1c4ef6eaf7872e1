"""What labelling tools and their users do to boxes' files, and what stored runs made of it."""

import json

import numpy as np
import pytest

from official_ext import kinds
from official_ext.common.errors import UserError
from official_ext.data import readers
from tests.data.readers import tool_exports as tools
from tests.data.readers.tool_exports import HEIGHT, WIDTH, image, objects
from tests.data.readers.writers import at, load, of_format, write

BOX = (10, 20, 50, 30)
CAT = [("cat", *BOX)]
LINE = "0 0.375 0.5 0.5 0.2"
PLAIN = {"bbox": [10, 20, 40, 10]}
MASK = {**PLAIN, "iscrowd": 1, "segmentation": {"counts": [0, WIDTH * HEIGHT], "size": [HEIGHT, WIDTH]}}
PERCENT = {"x": 12.5, "y": 40, "width": 50, "height": 20, "original_width": WIDTH, "original_height": HEIGHT}


def boxes(request):
    return readers.read(request, (kinds.Boxes(),))


def files(root, contents, images=("a.jpg",)):
    for name in images:
        image(root / name)
    for name, content in contents.items():
        write(root / name, content if isinstance(content, str) else json.dumps(content))
    return at(root)


@pytest.mark.parametrize(
    ("annotations", "crowds"),
    [
        ([PLAIN, PLAIN, {**MASK, "attributes": {"occluded": False}}], [False] * 3),
        ([{**MASK, "attributes": {"occluded": False, "is_crowd": True}}], [True]),
        ([PLAIN, MASK, MASK], [False] * 3),
        ([PLAIN, MASK], [False, True]),
        ([{**PLAIN, "iscrowd": 1}], [True]),
    ],
    ids=["cvat", "cvat's own crowd", "a script", "coco", "a box"],
)
def test_masks_that_are_marked_as_crowds(tmp_path, annotations, crowds):
    distinct = [{**item, "category_id": number} for number, item in enumerate(annotations, 1)]
    request = files(tmp_path, {"x.json": tools.coco_document(distinct)})
    assert load(boxes(request)).each("is_crowd") == [crowds]
    assert load(boxes(of_format(2, tmp_path))).each("is_crowd") == [["iscrowd" in item for item in annotations]]


def test_the_frame_that_ends_a_cvat_track_is_no_example(tmp_path):
    box = '<box frame="{}" outside="{}" xtl="10" ytl="20" xbr="50" ybr="30"/>'
    tracks = "".join(f'<track label="cat">{box.format(n, 0)}{box.format(n + 1, 1)}</track>' for n in (0, 1, 4))
    request = files(tmp_path, {"annotations.xml": tools.cvat_xml(tracks)}, [f"frame_00000{n}.PNG" for n in range(6)])
    assert objects(boxes(request)) == [CAT] * 3
    assert objects(boxes(of_format(2, tmp_path))) == [CAT, CAT, [], CAT, []]


def test_cvat_tags_are_classes(tmp_path):
    rows = [("Train", "a", "full"), ("Train", "b", "empty"), ("Train", "c", ""), ("Validation", "a", "empty")]
    body = "".join(
        tools.cvat_image(f'<tag label="{tag}"/>' * bool(tag), f"{name}.jpg", f'subset="{subset}"')
        for subset, name, tag in rows
    )
    request = files(tmp_path, {"annotations.xml": tools.cvat_xml(body)}, [f"images/{s}/{n}.jpg" for s, n, _ in rows])
    source = readers.read(request, (kinds.Class(),))
    assert tuple(source.classes) == ("empty", "full") and not source.problems
    assert load(source).each("label") == [1, 0] and load(source, "validation").each("label") == [0]
    with pytest.raises(UserError, match="looks like classification data, cvat_tags"):
        boxes(request)


@pytest.mark.parametrize(
    "text", ["Classes\nfox\nboar", "names:\nfox\nboar", "fox,boar", "fox; boar\n", "fox\tboar", "['fox', 'boar']"]
)
def test_lists_of_classes_as_people_type_them(tmp_path, text):
    request = files(tmp_path, {"classes.txt": text, "a.txt": f"{LINE}\n1 0.5 0.5 1 1"})
    assert objects(boxes(request)) == [[("fox", *BOX), ("boar", 0, 0, WIDTH, HEIGHT)]]


def test_a_first_line_that_may_be_a_class(tmp_path):
    request = files(tmp_path, {"classes.txt": "label\ncap", "a.txt": LINE})
    with pytest.raises(UserError, match=r"classes\.txt: .*'label'.*task\.data\.classes"):
        boxes(request)
    for settled in (at(tmp_path, classes=("label", "cap")), of_format(2, tmp_path)):
        assert objects(boxes(settled)) == [[("label", *BOX)]]
    assert boxes(files(tmp_path, {"a.txt": f"1{LINE[1:]}"})).classes == ("label", "cap")


def test_a_list_with_too_few_classes_is_named(tmp_path):
    request = files(tmp_path, {"classes.txt": "fox boar", "a.txt": f"1{LINE[1:]}"})
    assert str(tmp_path / "classes.txt") in load(boxes(request)).problems[0]


@pytest.mark.parametrize("writer", [tools.box_table, tools.fiftyone_voc, tools.labelme, tools.label_studio])
def test_classes_that_are_nearly_one_name(tmp_path, writer):
    writer(tmp_path, {"a.jpg": [("fox", BOX), ("fox.", BOX)]})
    (warning,) = boxes(at(tmp_path)).warnings
    assert warning.startswith("'fox' and 'fox.' are read as two classes")


def test_json_min_lists_a_region_under_each_control(tmp_path):
    task = {"image": "a.jpg", "annotation_id": 1, "rect": [PERCENT], "label": [{**PERCENT, "labels": ["cat"]}]}
    task["state"] = [{**PERCENT, "choices": ["asleep"]}]
    assert objects(boxes(files(tmp_path, {"x.json": [task]}))) == [CAT]


@pytest.mark.parametrize(("suffix", "content"), [("txt", LINE), ("xml", tools.voc_xml([("cat", BOX)]))])
def test_label_files_with_the_prefix_of_an_upload(tmp_path, suffix, content):
    labels = {f"labels/{name}.{suffix}": content for name in ("0a1b2c3d-my_cat", "0a1b2c3e__b%20c", "d")}
    request = files(tmp_path, {**labels, "classes.txt": "cat"}, [f"images/{n}.jpg" for n in ("my cat", "b c", "d")])
    assert objects(boxes(request)) == [CAT] * 3
    assert objects(boxes(of_format(2, tmp_path))) == [[], CAT, []]
    write(tmp_path / f"labels/ffffffff-my_cat.{suffix}", content)
    assert "my cat.jpg: has the label files" in load(boxes(request)).problems[0]


@pytest.mark.parametrize(
    "labels",
    [
        {"annotations/x.json": tools.coco_document([PLAIN], ["cat"])},
        {"labels/x.json": tools.coco_document([PLAIN], ["cat"])},
        {"x.json": tools.coco_document([PLAIN], ["cat"])},
        {"annotations/x.csv": "image,class,xmin,ymin,xmax,ymax\na.jpg,cat,10,20,50,30"},
        {"Annotations/a.xml": tools.voc_xml([("cat", BOX)])},
        {"drawn by me/a.txt": LINE, "classes.txt": "cat"},
    ],
    ids=lambda labels: next(iter(labels)),
)
def test_images_in_a_folder_of_any_name(tmp_path, labels):
    request = files(tmp_path, labels, ["pics/a.jpg", "samples/shown.jpg"])
    assert objects(boxes(request)) == [CAT]
    image(tmp_path / "copies/a.jpg")
    with pytest.raises((UserError, AssertionError), match="data YAML"):
        objects(boxes(request))
    place = next(iter(labels)) if len(labels) == 1 and "/a." not in str(labels) else next(iter(labels)).split("/")[0]
    assert objects(boxes(files(tmp_path, {"data.yaml": f"train: {{images: pics, labels: {place}}}"}, ()))) == [CAT]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("x.json", {**tools.coco_document([], ()), "annotations": [{"image_id": 0, **PLAIN}]}),
        ("x.json", [{"image": "a.jpg", "annotation_id": 1, "rect": [PERCENT]}]),
        ("x.csv", "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name\n,10,20,40,10,a.jpg"),
    ],
    ids=["coco", "label_studio", "box_table"],
)
def test_objects_with_no_class_are_of_one(tmp_path, name, content):
    assert objects(boxes(files(tmp_path, {name: content}))) == [[("object", *BOX)]]
    assert objects(boxes(at(tmp_path, classes=("cat",)))) == [CAT]


def test_coco_ids_with_no_categories_are_the_classes(tmp_path):
    assert objects(boxes(files(tmp_path, {"x.json": tools.coco_document([PLAIN], ())}))) == [[("1", *BOX)]]


@pytest.mark.parametrize(
    "labels",
    [
        {"Annotations/trainval/a.xml": tools.voc_xml([("cat", BOX)])},
        {"annotations/instances_trainval.json": tools.coco_document([PLAIN], ["cat"])},
    ],
)
def test_trainval_beside_an_unlabelled_test_split(tmp_path, labels):
    source = boxes(files(tmp_path, labels, ["Images/trainval/a.jpg", "Images/test/c.jpg"]))
    assert list(source.splits) == ["train"] and objects(source) == [CAT]


@pytest.mark.parametrize("labels", [{"train/a.txt": LINE}, {"train/x.json": tools.coco_document([PLAIN], ["cat"])}])
def test_a_data_yaml_names_an_empty_validation_folder(tmp_path, labels):
    (tmp_path / "val").mkdir()
    source = boxes(files(tmp_path, {**labels, "data.yaml": "train: train\nval: val\nnames: [cat]"}, ["train/a.jpg"]))
    assert list(source.splits) == ["train"] and objects(source) == [CAT]


def test_folders_beside_unread_label_files_are_not_called_classes(tmp_path):
    request = files(tmp_path, {"annotations/own.json": {"boxes": []}}, ["shots/a.jpg", "samples/b.jpg"])
    with pytest.raises(UserError, match=r"own\.json") as raised:
        boxes(request)
    assert "classify" not in str(raised.value)


def test_a_table_whose_boxes_could_all_be_corners(tmp_path):
    rows = "".join(f'\na.jpg,cat,"[{n}, 1, 20, 20]"' for n in range(10))
    with pytest.raises(UserError, match=r"task\.data\.format\.box_format=xyxy"):
        boxes(files(tmp_path, {"x.csv": f"image,class,bbox{rows}"}))
    source = boxes(at(tmp_path, format="box_table", format_options={"box_format": "xyxy"}))
    assert objects(source)[0][9] == ("cat", 9, 1, 20, 20)
    np.testing.assert_equal(objects(boxes(of_format(2, tmp_path)))[0][9], ("cat", 9, 1, 29, 21))


def test_predictions_are_no_validation_labels(tmp_path):
    result = tools.studio_result("rectanglelabels", "cat", **PERCENT)
    predicted = {"data": {"image": "a.jpg"}, "predictions": [{"result": [result]}]}
    exports = {"train/x.json": [tools.studio_task([result])], "val/x.json": [predicted]}
    with pytest.raises(UserError, match="only a model's predictions"):
        boxes(files(tmp_path, exports, ["train/a.jpg", "val/a.jpg"]))
    assert objects(boxes(of_format(2, tmp_path)), "validation") == [CAT]
