"""Boxes from each labelling tool's export."""

import base64
import json
import pickle

import numpy as np
import pytest

from official_ext.common.errors import UserError
from official_ext.data.readers.detection import cvat, label_studio, labelme
from official_ext.data.readers.parsers import tables
from tests.data.readers import tool_exports as tools
from tests.data.readers.tool_exports import HEIGHT, NAMES, WIDTH, image, objects
from tests.data.readers.writers import at, configured, load, read_boxes, write

WRITERS = {
    "coco": tools.coco,
    "yolo": tools.yolo,
    "voc": tools.fiftyone_voc,
    "cvat": tools.cvat,
    "labelme": tools.labelme,
    "label_studio": tools.label_studio,
    "box_table": tools.box_table,
}
BOX = (10, 20, 50, 30)
CAT = [("cat", *BOX)]


def one(root, name, content, **request):
    image(root / "a.jpg")
    write(root / name, content if isinstance(content, str) else json.dumps(content))
    return read_boxes(at(root, **request))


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
CVAT_BOX = '<box label="cat" xtl="10" ytl="20" xbr="50" ybr="30" {}/>'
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
    "line",
    [
        "0 0.8 0.8 0.2 0.2 0.75 0.75 0.85 0.75 0.8 0.8 0.76 0.85 0.84 0.85",
        "0 0.8 0.8 0.2 0.2 0.75 0.75 -1 -1",
        "0 0.8 0.8 0.2 0.2 0.75 0.75 2 0 0 0",
        "0 0.8 0.8 0.2 0.2 0.75 0.75 1",
    ],
)
def test_keypoints_with_no_kpt_shape_are_not_a_polygon(tmp_path, line):
    source = one(tmp_path, "a.txt", line, classes=("face",))
    assert objects(source) == [[("face", 56, 35, 72, 45)]] and "kpt_shape" in source.warnings[0]


def test_lines_that_could_be_keypoints_or_polygons(tmp_path):
    line = "0 0.8 0.8 0.2 0.2 0.85 0.75"
    with pytest.raises(UserError, match=r"could be a polygon, or a box.*long_lines=polygon"):
        one(tmp_path, "a.txt", line, classes=("a",))
    for reading, box in {"polygon": (16, 10, 68, 40), "keypoints": (56, 35, 72, 45)}.items():
        source = one(tmp_path, "a.txt", line, classes=("a",), format="yolo", format_options={"long_lines": reading})
        assert objects(source) == [[("a", *box)]] and not source.warnings
    square = one(tmp_path, "a.txt", "0 0.4 0.4 0.6 0.4 0.6 0.6 0.4 0.6", classes=("a",))
    assert objects(square) == [[("a", 32, 20, 48, 30)]] and not square.warnings


def test_each_split_is_read_by_its_own_list_of_classes(tmp_path):
    for split, names in {"train": "cat\ndog", "val": "dog\nfox\ncat"}.items():
        image(tmp_path / split / "a.jpg")
        write(tmp_path / split / "a.txt", "0 0.375 0.5 0.5 0.2")
        write(tmp_path / split / "classes.txt", names)
    source = read_boxes(at(tmp_path))
    assert source.classes == ("cat", "dog", "fox") and "another list of classes" in source.warnings[0]
    assert objects(source) == [CAT] and objects(source, "validation") == [[("dog", *BOX)]]


def test_label_files_whose_format_was_switched_midway(tmp_path):
    for name in "abcd":
        image(tmp_path / f"train/{name}.jpg")
    image(tmp_path / "val/a.jpg")
    write(tmp_path / "train/a.xml", tools.voc_xml([("cat", BOX)]))
    write(tmp_path / "train/c.json", tools.labelme_json([{"label": "fox", "points": [[10, 20], [50, 20], [10, 30]]}]))
    write(tmp_path / "train/d.txt", "A caption, and no label.")
    for path in ("train/b.txt", "val/a.txt"):
        write(tmp_path / path, "1 0.375 0.5 0.5 0.2")
    with pytest.raises(UserError, match=r"several formats.*classes\.txt"):
        read_boxes(at(tmp_path))
    write(tmp_path / "train/classes.txt", "dog\ncat")
    source = read_boxes(at(tmp_path))
    assert objects(source) == [CAT, CAT, [("fox", *BOX)], []] and objects(source, "validation") == [CAT]
    assert objects(read_boxes(at(tmp_path, format="voc", missing_labels="background"))) == [CAT, [], [], []]


CORNERS = [(10, 5, 30, 20), (40, 20, 70, 45), (50, 30, 75, 40)]


@pytest.mark.parametrize("proof", ["area", "segmentation"])
def test_coco_corners_are_proven_by_an_area_or_an_outline(tmp_path, proof):
    def proofs(x0, y0, x1, y1):
        return {"area": (x1 - x0) * (y1 - y0), "segmentation": [[x0, y0, x1, y0, x1, y1]]}

    for split, items in {
        "train": [{"bbox": box, proof: proofs(*box)[proof]} for box in CORNERS],
        "val": [{"bbox": CORNERS[0]}],
    }.items():
        image(tmp_path / split / "a.jpg")
        write(tmp_path / split / "_annotations.coco.json", json.dumps(tools.coco_document(items)))
    source = read_boxes(at(tmp_path))
    assert objects(source) == [[("ant", *box) for box in CORNERS]] and "holds corners" in source.warnings[0]
    assert objects(source, "validation") == [[("ant", *CORNERS[0])]]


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


def test_cvat_subsets_are_splits_and_others_are_named(tmp_path):
    subsets = ("Train", "Validation", "default")
    for subset in subsets:
        image(tmp_path / "images" / subset / "a.jpg")
    body = "".join(tools.cvat_image(CVAT_BOX.format(""), more=f'subset="{subset}"') for subset in subsets)
    write(tmp_path / "annotations.xml", tools.cvat_xml(body))
    source = read_boxes(at(tmp_path))
    names = {split: [item.name for item in found.items()] for split, found in source.splits.items()}
    assert names == {name.lower(): [str(tmp_path / "images" / name / "a.jpg")] for name in subsets[:2]}
    assert "subset 'default'" in source.left_out[str(tmp_path / "images/default/a.jpg")]


def test_cvat_tracks_give_the_boxes_of_their_frames(tmp_path):
    for number in range(2):
        image(tmp_path / f"images/frame_00000{number}.PNG")
    frames = "".join(CVAT_BOX.replace('label="cat"', "").format(f'frame="{n}" outside="{n}"') for n in range(2))
    write(tmp_path / "annotations.xml", tools.cvat_xml(f'<track id="0" label="cat">{frames}</track>'))
    assert objects(read_boxes(at(tmp_path))) == [CAT]


def test_parts_of_one_object_and_shapes_with_no_area(tmp_path):
    parts = [[[10, 20], [20, 20], [20, 25]], [[40, 25], [50, 30], [40, 30]]]
    shapes = [{"label": "cat", "group_id": 0, "points": points} for points in parts]
    shapes += [{"label": "eye", "shape_type": "point", "points": [[1, 1]]}, {"label": "__ignore__", "points": parts[0]}]
    shapes += [{"label": "ball", "shape_type": "circle", "points": [[20, 20], [23, 24]]}]
    source = one(tmp_path, "a.json", tools.labelme_json(shapes))
    assert source.classes == ("ball", "cat") and objects(source) == [[*CAT, ("ball", 15, 15, 25, 25)]]
    assert load(source).notes["shapes with no area (point), left out"] == 1


def test_labelme_files_apart_from_their_images_or_holding_them(tmp_path):
    document = json.loads(tools.labelme_json([{"label": "cat", "points": [[10, 20], [50, 20], [10, 30]]}]))
    data = base64.b64encode(image(tmp_path / "shots/a.jpg").read_bytes()).decode()
    write(tmp_path / "drawn/1.json", json.dumps({**document, "imagePath": "..\\shots\\a.jpg"}))
    write(tmp_path / "drawn/2.json", json.dumps({**document, "imageData": data}))
    assert objects(read_boxes(at(tmp_path))) == [CAT, CAT]
    write(tmp_path / "drawn/3.json", json.dumps(document))
    assert "3.json: its image, a.jpg, is not there" in load(read_boxes(at(tmp_path))).problems[0]


PERCENT = {"x": 12.5, "y": 40, "width": 50, "height": 20}
RESULT = tools.studio_result("rectanglelabels", "cat", **PERCENT)
OTHER = tools.studio_result("rectanglelabels", "cat", x=1, y=1, width=9, height=9)


@pytest.mark.parametrize(
    "task",
    [
        tools.studio_task([RESULT], "/data/local-files/?d=set%201/my%20cat%20(1).jpg"),
        tools.studio_task([RESULT], "http://localhost/bucket/my cat (1).jpg?signature=a.b"),
        tools.studio_task([RESULT], "/data/upload/3/0a1b2c3d-my_cat_1.jpg"),
        {
            "annotations": [
                {"result": [{"id": "r", "value": PERCENT}, {"id": "r", "value": {**PERCENT, "labels": ["cat"]}}]}
            ]
        },
        {"annotations": [{"result": [{**RESULT, "original_width": 800, "original_height": 500}]}]},
        {"annotations": [{"result": [RESULT], "updated_at": "2026-02"}, {"result": [OTHER], "updated_at": "2026-01"}]},
        {"annotations": [{"result": [RESULT], "ground_truth": True}, {"result": [OTHER], "updated_at": "2026-01"}]},
        {
            "annotations": [{"result": [RESULT]}, {"result": [], "was_cancelled": True}],
            "predictions": [{"result": [OTHER]}],
        },
        {"annotations": [], "predictions": [{"result": [RESULT], "score": 0.5}]},
        {
            "image": "my cat (1).jpg",
            "annotation_id": 1,
            "label": [{**RESULT["value"], "original_width": 80, "original_height": 50}],
        },
    ],
    ids=["local", "bucket", "upload", "labels apart", "resized", "latest", "truth", "cancelled", "predictions", "min"],
)
def test_label_studio_tasks(tmp_path, task):
    image(tmp_path / "photos/my cat (1).jpg")
    data = {} if "image" in task else {"data": {"picture": "my cat (1).jpg"}}
    write(tmp_path / "export.json", json.dumps([{**data, **task}]))
    assert objects(read_boxes(at(tmp_path))) == [CAT]


def test_a_label_studio_task_with_no_annotation_is_no_negative(tmp_path):
    image(tmp_path / "b.jpg")
    source = one(tmp_path, "x.json", [tools.studio_task([RESULT]), {"data": {"image": "b.jpg"}, "annotations": []}])
    assert objects(source) == [CAT] and "not yet annotated" in source.left_out[str(tmp_path / "b.jpg")]


@pytest.mark.parametrize(
    "text",
    [
        "Boxes of May\n\nFile Name;Label;X Min;Y Min;X Max;Y Max\n;;;;;\nD:\\set\\a.jpg;cat;10,0;20;50;30\n",
        "image_id,class,x,y,width,height\na,cat,10,20,40,10",
        "image,label,x0,y0,x1,y1\na.jpg,cat,10,20,50,30",
        "image,label,x1,y1,x2,y2\na.jpg,cat,10,20,50,30",
        'image_id,width,height,bbox,category\na,80,50,"[10.0, 20.0, 40.0, 10.0]",cat',
        "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name,image_width,image_height\ncat,10,20,40,10,a.jpg,80,50",
        "ImageID,LabelName,XMin,XMax,YMin,YMax\na,cat,0.125,0.625,0.4,0.6",
        "image,class,x_center,y_center,width,height\na.jpg,cat,0.375,0.5,0.5,0.2",
        "a.jpg,10,20,50,30,cat",
    ],
    ids=lambda text: text[:24],
)
def test_tables_of_boxes(tmp_path, text):
    assert objects(one(tmp_path, "boxes.csv", text)) == [CAT]


def test_a_table_of_class_numbers_beside_a_folder_for_each_split(tmp_path):
    for split in ("train", "test"):
        image(tmp_path / f"{split}_images/a.jpg")
    write(tmp_path / "train.csv", "image_id,class_id,x_min,y_min,x_max,y_max\na,2,10,20,50,30")
    assert objects(read_boxes(at(tmp_path))) == [[("2", *BOX)]]
    assert objects(read_boxes(at(tmp_path, classes=NAMES))) == [CAT]


def test_a_table_with_its_own_columns_and_splits(tmp_path):
    for name in "abc":
        image(tmp_path / f"pictures/{name}.jpg")
    rows = "a,cat,10,20,50,30,train\nb,,,,,,train\nc,cat,10,20,50,30,val"
    write(tmp_path / "t.csv", f"foto,tier,left,top,right,bottom,split\n{rows}")
    with pytest.raises(UserError, match="no column of images"):
        read_boxes(at(tmp_path))
    write(tmp_path / "data.yaml", "train: {images: pictures, labels: t.csv}\ncolumns: {image: foto, label: tier}")
    source = read_boxes(at(tmp_path))
    assert objects(source) == [CAT, []] and objects(source, "validation") == [CAT]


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
