"""What holds for the boxes of every labelling tool's export."""

import pickle

import numpy as np
import pytest

from official_ext import kinds
from official_ext.common.errors import UserError
from official_ext.common.registry import READERS
from official_ext.data import readers
from official_ext.data.readers import cvat, label_studio, labelme
from official_ext.data.readers.parsers import tables
from tests.data.readers import tool_exports as tools
from tests.data.readers.tool_exports import (
    BOX,
    CAT,
    CORNERS,
    CVAT_BOX,
    HEIGHT,
    LINE,
    NAMES,
    OTHER,
    PERCENT,
    PLAIN,
    RESULT,
    SIZED,
    WIDTH,
    files,
    image,
    objects,
    one,
)
from tests.data.readers.writers import at, configured, load, read_boxes

WRITERS = {
    "coco": tools.coco,
    "yolo": tools.yolo,
    "voc": tools.fiftyone_voc,
    "cvat": tools.cvat,
    "labelme": tools.labelme,
    "label_studio": tools.label_studio,
    "box_table": tools.box_table,
}


@pytest.mark.parametrize("form", WRITERS)
def test_the_same_boxes_in_every_format_are_the_same_examples(tmp_path, form):
    random = np.random.default_rng(0)
    truth = {}
    for number in range(10):
        corners = np.sort(random.integers(0, 200, (number, 2, 2)) + np.c_[[0, 0.5]], axis=1) * [WIDTH, HEIGHT] / 200
        truth[f"{number}.jpg"] = [(NAMES[random.integers(3)], tuple(box.ravel().tolist())) for box in corners]
    WRITERS[form](tmp_path, truth)
    source = read_boxes(at(tmp_path))
    assert (source.format, tuple(source.classes), list(source.warnings)) == (form, NAMES, [])
    assert objects(source) == [[(name, *np.round(box, 3)) for name, box in drawn] for drawn in truth.values()]
    assert read_boxes(at(tmp_path, classes=NAMES)).splits["train"].settings == source.splits["train"].settings
    last = pickle.loads(pickle.dumps(list(source.splits["train"].items())[-1]))
    assert len(last.load()["boxes"]) == 9


@pytest.mark.parametrize("form", WRITERS)
def test_a_box_that_is_listed_twice_is_one(tmp_path, form):
    WRITERS[form](tmp_path, {"a.jpg": [("cat", BOX), ("ant", BOX), ("cat", BOX)]})
    source = read_boxes(at(tmp_path))
    assert objects(source) == [[*CAT, ("ant", *BOX)]] and load(source).notes["boxes listed twice, read once"] == 1


@pytest.mark.parametrize("form", ["coco", "yolo", "cvat", "labelme", "label_studio"])
def test_polygons_and_masks_give_the_boxes_around_them(tmp_path, form):
    pixels = np.zeros((HEIGHT, WIDTH), bool)
    pixels[20:25, 10:30] = pixels[29, 49] = True
    drawn = [("cat", [[10, 20], [50, 20], [30, 30]]), ("ant", pixels)][: 1 if form == "yolo" else 2]
    WRITERS[form](tmp_path, {"a.jpg": drawn})
    assert objects(read_boxes(at(tmp_path))) == [[(name, *BOX) for name, _ in drawn]]


ROTATION = "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>"


ROBNDBOX = f"<robndbox><cx>30</cx><cy>25</cy><w>40</w><h>10</h><angle>{np.pi / 2}</angle></robndbox>"


TURNED = [[35, 5], [35, 45], [25, 45], [25, 5]]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("x.json", tools.coco_document([{"bbox": [10, 20, 40, 10], "attributes": {"rotation": 90.0}}], ["cat"])),
        ("a.xml", tools.voc_xml([("cat", BOX)], ROTATION)),
        ("a.xml", f"<annotation><object><name>cat</name>{ROBNDBOX}</object></annotation>"),
        ("x.xml", tools.cvat_xml(tools.cvat_image(CVAT_BOX.format('rotation="270.00"')))),
        ("a.json", tools.labelme_json([{"label": "cat", "shape_type": "rotation", "points": TURNED}])),
        (
            "x.json",
            [
                tools.studio_task(
                    [tools.studio_result("rectanglelabels", "cat", x=43.75, y=10, width=50, height=20, rotation=90)]
                )
            ],
        ),
    ],
    ids=["coco", "voc", "rolabelimg", "cvat", "labelme", "label_studio"],
)
def test_a_rotated_box_gives_the_box_around_it(tmp_path, name, content):
    source = one(tmp_path, name, content)
    assert objects(source) == [[("cat", 25, 5, 35, 45)]]
    assert load(source).notes["rotated boxes read as the boxes around them"] == 1


@pytest.mark.parametrize(
    ("form", "name", "content"),
    [
        ("coco", "x.json", tools.coco_document([{"bbox": box} for box in CORNERS])),
        (
            "yolo",
            "a.txt",
            "\n".join("0 {} {} {} {}".format(*np.divide(b, (WIDTH, HEIGHT) * 2)) for b in [*CORNERS, (0, 0, 20, 20)]),
        ),
        (
            "box_table",
            "x.csv",
            "image,class,width,height,bbox\n" + "\n".join(f'a.jpg,ant,80,50,"{list(b)}"' for b in CORNERS),
        ),
    ],
    ids=["coco", "yolo", "box_table"],
)
def test_boxes_that_fit_only_as_corners_need_a_setting(tmp_path, form, name, content):
    with pytest.raises(UserError, match=rf"as corners .* all fit.*format={form},task\.data\.format\.box_format=xyxy"):
        one(tmp_path, name, content)
    source = one(tmp_path, name, content, classes=NAMES, format=form, format_options={"box_format": "xyxy"})
    assert set(objects(source)[0]) >= {("ant", *box) for box in CORNERS}


@pytest.mark.parametrize("form", ["cvat", "label_studio", "box_table"])
def test_an_export_may_be_given_as_a_file_or_as_an_input_path(tmp_path, form):
    path = WRITERS[form](tmp_path, {"a.jpg": [("cat", BOX)]})
    for request in (at(path), configured(train=path), configured(train=tmp_path)):
        assert objects(read_boxes(request)) == [CAT]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("x.xml", tools.cvat_xml(tools.cvat_image('<box label="cat" xtl="1"/>')), "a <box> of a.jpg has no 'ytl'"),
        ("x.xml", tools.cvat_xml(tools.cvat_image("", "gone.jpg")), "'gone.jpg'"),
        ("x.xml", tools.cvat_xml(tools.cvat_image(CVAT_BOX.format("")).replace('"80"', '"90"')), "is 90 x 50"),
        ("a.json", tools.labelme_json([{"label": "cat", "points": [[1, 2, 3]]}]), "not pairs"),
        ("a.json", tools.labelme_json([{"points": TURNED}]), "has no 'label'"),
        ("x.json", [tools.studio_task([{"value": PERCENT}, OTHER])], "has no 'label'"),
        ("x.json", [tools.studio_task([{**RESULT, "original_width": 50, "original_height": 80}])], "is 50 x 80"),
        ("x.csv", "image,class,xmin,ymin,xmax,ymax\na.jpg,cat,10,20,,30", "line 2 cannot be read"),
        ("x.csv", "image,class,xmin,ymin,xmax,ymax,angle\na.jpg,cat,10,20,50,30,45", "rotated"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_bad_exports_are_named(tmp_path, name, content, message):
    (problem,) = load(one(tmp_path, name, content)).problems
    assert problem.startswith(f"{tmp_path / name}: ") and message in problem


@pytest.mark.parametrize(
    ("form", "module"), {"cvat": cvat, "labelme": labelme, "label_studio": label_studio, "box_table": tables}.items()
)
def test_a_file_over_the_limit_is_refused(tmp_path, monkeypatch, form, module):
    WRITERS[form](tmp_path, {"a.jpg": [("cat", BOX)]})
    monkeypatch.setattr(module, "MAX_BYTES", 50)
    with pytest.raises(UserError, match="limit of 50 bytes"):
        next(iter(read_boxes(at(tmp_path)).splits["train"].items())).load()


@pytest.mark.parametrize("writer", [tools.box_table, tools.fiftyone_voc, tools.labelme, tools.label_studio])
def test_classes_that_are_nearly_one_name(tmp_path, writer):
    writer(tmp_path, {"a.jpg": [("fox", BOX), ("fox.", BOX)]})
    (warning,) = read_boxes(at(tmp_path)).warnings
    assert warning.startswith("'fox' and 'fox.' are read as two classes")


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
    assert objects(read_boxes(request)) == [CAT]
    image(tmp_path / "copies/a.jpg")
    with pytest.raises((UserError, AssertionError), match="data YAML"):
        objects(read_boxes(request))
    place = next(iter(labels)) if len(labels) == 1 and "/a." not in str(labels) else next(iter(labels)).split("/")[0]
    assert objects(read_boxes(files(tmp_path, {"data.yaml": f"train: {{images: pics, labels: {place}}}"}, ()))) == [CAT]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("x.json", {**tools.coco_document([], ()), "annotations": [{"image_id": 0, **PLAIN}]}),
        ("x.json", [{"image": "a.jpg", "annotation_id": 1, "rect": [SIZED]}]),
        ("x.csv", "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name\n,10,20,40,10,a.jpg"),
    ],
    ids=["coco", "label_studio", "box_table"],
)
def test_objects_with_no_class_are_of_one(tmp_path, name, content):
    assert objects(read_boxes(files(tmp_path, {name: content}))) == [[("object", *BOX)]]
    assert objects(read_boxes(at(tmp_path, classes=("cat",)))) == [CAT]


@pytest.mark.parametrize(
    "labels",
    [
        {"Annotations/trainval/a.xml": tools.voc_xml([("cat", BOX)])},
        {"annotations/instances_trainval.json": tools.coco_document([PLAIN], ["cat"])},
    ],
)
def test_trainval_beside_an_unlabelled_test_split(tmp_path, labels):
    source = read_boxes(files(tmp_path, labels, ["Images/trainval/a.jpg", "Images/test/c.jpg"]))
    assert list(source.splits) == ["train"] and objects(source) == [CAT]


@pytest.mark.parametrize("labels", [{"train/a.txt": LINE}, {"train/x.json": tools.coco_document([PLAIN], ["cat"])}])
def test_a_data_yaml_names_an_empty_validation_folder(tmp_path, labels):
    (tmp_path / "val").mkdir()
    source = read_boxes(
        files(tmp_path, {**labels, "data.yaml": "train: train\nval: val\nnames: [cat]"}, ["train/a.jpg"])
    )
    assert list(source.splits) == ["train"] and objects(source) == [CAT]


def test_folders_beside_unread_label_files_are_not_called_classes(tmp_path):
    request = files(tmp_path, {"annotations/own.json": {"boxes": []}}, ["shots/a.jpg", "samples/b.jpg"])
    with pytest.raises(UserError, match=r"own\.json") as raised:
        read_boxes(request)
    assert "classify" not in str(raised.value)


def parsed(request, kind=kinds.Boxes):
    """The first image's objects, as its reader gives them."""
    entry = READERS[read_boxes(request).format]
    reader = entry.part(request, entry.config and entry.config(), (kind(),), readers.BoxOptions())
    assert reader.find_files()
    return reader.list_labels().parts["train"].images[0][1]().boxes


@pytest.mark.parametrize(
    ("name", "content", "keypoints"),
    [
        ("x.json", tools.coco_document([{**PLAIN, "keypoints": [20, 25, 1, 0, 0, 0]}]), [[20, 25, 1], [0, 0, 0]]),
        ("a.txt", f"{LINE} 0.25 0.5 1 0 0 0", [[0.25, 0.5, 1], [0, 0, 0]]),
        ("a.txt", f"{LINE} 0.25 0.5 0 0 0 0", [[0.25, 0.5, 2], [0, 0, 0], [0, 0, 0]]),
    ],
    ids=["coco", "yolo", "yolo with no visibility"],
)
def test_an_object_keeps_its_keypoints(tmp_path, name, content, keypoints):
    (box,) = parsed(files(tmp_path, {name: content, "data.yaml": "train: .\nkpt_shape: [2, 3]"}))
    assert box.keypoints.tolist() == keypoints


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.xml", tools.voc_xml([("cat", BOX)], ROTATION)),
        ("x.xml", tools.cvat_xml(tools.cvat_image(CVAT_BOX.format('rotation="90"')))),
        ("a.json", tools.labelme_json([{"label": "cat", "shape_type": "rotation", "points": TURNED}])),
    ],
    ids=["voc", "cvat", "labelme"],
)
def test_an_object_keeps_its_rotation_and_corners(tmp_path, name, content):
    (box,) = parsed(files(tmp_path, {name: content}))
    assert box.rotation == pytest.approx(90)
    np.testing.assert_allclose(box.polygons, [TURNED])
