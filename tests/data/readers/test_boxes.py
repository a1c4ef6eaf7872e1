import json

import numpy as np
import pytest

from official_ext.common.errors import UserError
from official_ext.data.readers import coco
from tests.data.readers.writers import at, configured, encode, flat, junk, load, read_boxes, write, write_records

WIDTH, HEIGHT = 40, 20
NAMES, IDS = ("ant", "bee é", "cat"), (0, 7, 90)
BOX = (1, 4, 5, 24, 15)  # class, left, top, right, bottom
FRACTIONS = [[0.25, 0.1, 0.75, 0.6]]


def image(path):
    return write(path, flat(width=WIDTH, height=HEIGHT))


def voc_xml(boxes, size=(WIDTH, HEIGHT)):
    sides = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    objects = "".join(f"<object><name>{NAMES[k]}</name><bndbox>{sides.format(*c)}</bndbox></object>" for k, *c in boxes)
    return f"<annotation><size><width>{size[0]}</width><height>{size[1]}</height></size>{objects}</annotation>"


def yolo_text(boxes):
    return "".join(
        f"{k} {(x0 + x1) / 2 / WIDTH} {(y0 + y1) / 2 / HEIGHT} {(x1 - x0) / WIDTH} {(y1 - y0) / HEIGHT}\n"
        for k, x0, y0, x1, y1 in boxes
    )


def coco_json(by_file, **extra):
    return {
        "images": [{"id": f"id-{name}", "file_name": name, "width": WIDTH, "height": HEIGHT} for name in by_file],
        "annotations": [
            {"image_id": f"id-{name}", "category_id": IDS[k], "bbox": [x0, y0, x1 - x0, y1 - y0], **extra}
            for name, boxes in by_file.items()
            for k, x0, y0, x1, y1 in boxes
        ],
        "categories": [{"id": number, "name": name} for number, name in zip(IDS, NAMES, strict=True)][::-1],
    }


def record(boxes, text=True, ids=IDS):
    row = {"image/encoded": flat(width=WIDTH, height=HEIGHT), "image/object/class/label": [ids[b[0]] for b in boxes]}
    for column, side in enumerate(("xmin", "ymin", "xmax", "ymax"), 1):
        row[f"image/object/bbox/{side}"] = [box[column] / (WIDTH if side[0] == "x" else HEIGHT) for box in boxes]
    return row | ({"image/object/class/text": [NAMES[box[0]].encode() for box in boxes]} if text else {})


def one(root, name, content):
    """Reads one image with one label file."""
    image(root / "a.jpg")
    write(root / name, json.dumps(content) if isinstance(content, dict) else content)
    return load(read_boxes(at(root, classes=NAMES)))


def test_the_same_boxes_in_four_formats_are_the_same_examples(tmp_path):
    random = np.random.default_rng(0)
    truth = {}
    for number in range(10):
        corners = np.sort(random.uniform(0, 1, (number, 2, 2)), axis=1) * [WIDTH, HEIGHT]
        truth[f"{number}.jpg"] = [(int(random.integers(3)), *box.ravel().tolist()) for box in corners]
    for name, boxes in truth.items():
        for folder in ("coco/images", "voc/JPEGImages", "yolo/images"):
            image(tmp_path / folder / name)
        write(tmp_path / "voc/Annotations" / name.replace("jpg", "xml"), voc_xml(boxes))
        write(tmp_path / "yolo/labels" / name.replace("jpg", "txt"), yolo_text(boxes))
    write(tmp_path / "coco/result.json", json.dumps(coco_json(truth)))
    write(tmp_path / "yolo/data.yaml", f"train: images\nnames: {list(NAMES)}")
    write_records(tmp_path / "records/train.tfrecord", map(record, truth.values()))
    for form, ids in {"coco": list(IDS), "voc": None, "yolo": [0, 1, 2], "records": list(IDS)}.items():
        source = read_boxes(at(tmp_path / form))
        assert (source.classes, source.class_ids) == (NAMES, ids)
        again = read_boxes(at(tmp_path / form, classes=NAMES))
        assert again.splits["train"].settings == source.splits["train"].settings
        for example, boxes in zip(load(source).examples, truth.values(), strict=True):
            kinds, x0, y0, x1, y1 = np.reshape(boxes, (-1, 5)).T
            expected = np.stack([y0 / HEIGHT, x0 / WIDTH, y1 / HEIGHT, x1 / WIDTH], axis=1)
            np.testing.assert_allclose(example["boxes"], expected, atol=1e-6)
            np.testing.assert_allclose(example["area"], (x1 - x0) * (y1 - y0), atol=1e-3)
            assert example["classes"].tolist() == kinds.tolist() and not example["is_crowd"].any()
            assert [example[key].dtype for key in ("boxes", "classes", "is_crowd")] == ["float32", "int64", "bool"]


@pytest.mark.parametrize(
    ("picture", "label", "file_name"),
    [
        ("{s}2017/a.jpg", "annotations/instances_{s}2017.json", "a.jpg"),
        ("images/{s}/a.jpg", "annotations/instances_{s}.json", "a.jpg"),
        ("{s}/a.jpg", "{s}/_annotations.coco.json", "a.jpg"),
        ("{s}/data/a b.jpg", "{s}/labels.json", "http://localhost/upload/a%20b.jpg"),
        ("images/{s}_a.JPG", "{s}.json", "D:\\set\\images\\{s}_a.jpg"),
        ("{s}/a.jpg", "{s}/a.xml", ""),
        ("zip/{s}/images/a.jpg", "zip/{s}/annotations/a.XML", ""),
        ("images/{s}/a.b.jpg", "labels/{s}/a.b.txt", ""),
        ("{s}/images/é [1].jpg", "{s}/labels/e\u0301 [1].txt", ""),
        ("obj_{s}_data/a.jpg", "obj_{s}_data/a.txt", ""),
    ],
)
def test_layouts(tmp_path, picture, label, file_name):
    for split, box in (("train", (2, 0, 0, 9, 9)), ("val", BOX)):
        junk(image(tmp_path / picture.format(s=split)).parent)
        document = json.dumps(coco_json({file_name.format(s=split): [box]}))
        content = {"json": document, "xml": voc_xml([box]), "txt": yolo_text([box])}[label.lower().split(".")[-1]]
        write(tmp_path / label.format(s=split), content)
    write(tmp_path / "obj.names", "\r\n".join(NAMES))
    source = read_boxes(at(tmp_path))
    for split, name in (("train", "cat"), ("validation", "bee é")):
        loaded = load(source, split)
        assert not loaded.problems and loaded.each("classes") == [[source.classes.index(name)]]
    np.testing.assert_allclose(loaded.each("boxes")[0], FRACTIONS)
    assert not source.warnings


def test_voc_lists_beside_per_class_lists(tmp_path):
    for name in "abc":
        image(tmp_path / f"VOCdevkit/VOC2012/JPEGImages/{name}.jpg")
        write(tmp_path / f"VOCdevkit/VOC2012/Annotations/{name}.xml", voc_xml([BOX]))
    for name, text in {"train": "a\nb", "val": "c", "trainval": "a\nb\nc", "cat_train": "a -1"}.items():
        write(tmp_path / f"VOCdevkit/VOC2012/ImageSets/Main/{name}.txt", text)
    source = read_boxes(at(tmp_path))
    assert {split: len(load(source, split).examples) for split in source.splits} == {"train": 2, "validation": 1}


def test_empty_and_missing_label_files_are_negatives(tmp_path):
    for name in "abc":
        image(tmp_path / f"images/{name}.jpg")
    for name, text in {"a": yolo_text([BOX]), "b": "", "spare": "", "classes": "#\nbee\n"}.items():
        write(tmp_path / f"labels/{name}.txt", text)
    source = read_boxes(at(tmp_path))
    loaded = load(source)
    assert source.classes == ("#", "bee") and [e["boxes"].shape for e in loaded.examples] == [(1, 4), (0, 4), (0, 4)]
    assert loaded.notes["images with no label file, taken to hold no objects"] == 1
    assert source.left_out == {str(tmp_path / "labels/spare.txt"): "label files with no image of the same name"}


def test_a_split_whose_labels_are_all_missing_is_a_problem(tmp_path):
    image(tmp_path / "images/train/a.jpg")
    image(tmp_path / "images/val/a.jpg")
    write(tmp_path / "labels/train/a.txt", yolo_text([BOX]))
    source = read_boxes(at(tmp_path))
    assert source.classes == ("0", "1") and "no image of the validation" in load(source, "validation").problems[0]


def test_boxes_are_clipped_or_dropped_and_counted(tmp_path):
    boxes = [(0, -1, 2.5, 41, 10), (1, 5, 5, 5, 9), (1, 50, 5, 60, 9), (2, 0, 0, 40, 20)]
    loaded = one(tmp_path, "a.xml", voc_xml(boxes))
    assert loaded.each("boxes") == [[[0.125, 0, 0.5, 1], [0, 0, 1, 1]]] and loaded.each("classes") == [[0, 2]]
    assert {what: count for what, count in loaded.notes.items() if what.startswith("boxes")} == {
        "boxes clipped to the image": 1,
        "boxes with no area, dropped": 1,
        "boxes outside the image, dropped": 1,
    }


PART = "<part><name>hand</name><bndbox><xmin>1</xmin></bndbox></part></object>"
LATIN = '<?xml version="1.0" encoding="ISO-8859-1"?>'


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\ufeff1 0.35 0.5 0.5 0.5 \r\n\r\n"),
        ("a.txt", "1.0\t3.5e-1\t.5  0.5 0.5".encode("utf-16")),
        ("a.txt", "1, 0.35, 0.5, 0.5, 0.5"),
        ("a.txt", "1 0,35 0,5 0,5 0,500"),
        ("a.txt", "1 0.1 0.25 0.6 0.3 0.3 0.75"),
        ("a.xml", "\ufeff\r\n<?xml version='1.0' encoding='utf-16'?>" + voc_xml([BOX], size=(0, 0))),
        ("a.xml", voc_xml([(1, " 4.0 ", "5,0", "24", "15")]).replace("</object>", PART)),
        ("a.xml", (LATIN + voc_xml([BOX])).encode("latin-1")),
        ("a.xml", "<!DOCTYPE annotation>" + voc_xml([BOX]).replace("<annotation>", "<annotation xmlns='x'>")),
        ("a.json", "\ufeff" + json.dumps(coco_json({"a.jpg": [BOX]}, bbox=["4", 5, 20, 10.0], category_id="7"))),
    ],
    ids=lambda value: str(value)[:12],
)
def test_ordinary_files_read_as_the_clean_one(tmp_path, name, content):
    loaded = one(tmp_path, name, content)
    assert not loaded.problems and loaded.each("classes") == [[1]]
    np.testing.assert_allclose(loaded.each("boxes")[0], FRACTIONS)


ENTITIES = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(9))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "1 14 10 20 10", "line 1: 20 looks like pixels"),
        ("a.txt", "\n3 .5 .5 .1 .1", "line 2: the class 3 is outside 0 to 2"),
        ("a.txt", "cat .5 .5 .1 .1", "class_index"),
        ("a.txt", "1 .5 nan .1 .1", "class_index"),
        ("a.txt", "1 .5 .5 .1 .1 .9", "6 columns"),
        ("a.txt", "1 .5 .5 -.1 .1", "negative size"),
        ("a.xml", voc_xml([(1, 24, 5, 4, 15)]), "negative size"),
        ("a.xml", voc_xml([(1, "1,024", 5, 4, 15)]), "one number in <xmin>"),
        ("a.xml", voc_xml([BOX], size=(80, 40)), "is 80 x 40, but it is 40 x 20"),
        ("a.xml", voc_xml([BOX]).replace("bee é", "cats"), "Did you mean 'cat'"),
        ("a.xml", voc_xml([BOX])[:-5], "not valid XML"),
        ("a.xml", "<annotations><image/></annotations>", "not Pascal VOC"),
        ("a.xml", f'<!DOCTYPE a [<!ENTITY e0 "x">{ENTITIES}]><annotation>&e9;</annotation>', "entities"),
        ("a.json", coco_json({"a.jpg": [BOX]}, bbox=[0.1, 0.2, 0.3, 0.4]), "not as fractions"),
        ("a.json", coco_json({"a.jpg": [BOX]}, bbox=[1, 2, 3]), "needs a bbox"),
        ("a.json", coco_json({"a.jpg": [BOX]}, category_id=5), "category 5"),
        ("a.json", coco_json({"a.jpg": [BOX]}, image_id=5), "that 'images' lacks"),
        ("a.json", coco_json({"gone.jpg": [BOX]}), "'gone.jpg'"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_bad_labels_are_named(tmp_path, name, content, message):
    (problem,) = one(tmp_path, name, content).problems
    assert problem.startswith(f"{tmp_path / name}: ") and message in problem


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"images": [', "not valid JSON"),
        ('{"images": ' + "[" * 100_000, "not valid JSON"),
        ('{"images": [], "images": []}', "stands twice"),
        ('{"images": [{"id": 1}, {"id": "1"}]}', "two 'images' have the id 1"),
        ('{"images": []}' + " " * 200_000, "limit of 150,000 bytes"),
    ],
    ids=lambda value: value[:12],
)
def test_unusable_json_is_refused(tmp_path, monkeypatch, text, message):
    monkeypatch.setattr(coco, "MAX_BYTES", 150_000)
    with pytest.raises(UserError, match=rf"a\.json: .*{message}"):
        one(tmp_path, "a.json", text)


def test_crowds_and_given_areas_are_kept(tmp_path):
    loaded = one(tmp_path, "a.json", coco_json({"a.jpg": [BOX]}, iscrowd=1, area=33.5))
    assert loaded.each("is_crowd") == [[True]] and loaded.each("area") == [[33.5]]


def test_splits_with_other_ids_and_roboflows_parent_category(tmp_path):
    for split, number in (("train", 7), ("valid", 1)):
        document = coco_json({"a.jpg": [BOX]}, category_id=number)
        document["categories"] = [
            {"id": 0, "name": "bee", "supercategory": "none"},
            {"id": number, "name": "bee", "supercategory": "bee"},
            {"id": 3, "name": "ant", "supercategory": "bee"},
        ]
        image(tmp_path / split / "a.jpg")
        write(tmp_path / split / "_annotations.coco.json", json.dumps(document))
    source = read_boxes(at(tmp_path))
    assert (source.classes, source.class_ids) == (("ant", "bee"), [3, 7])
    assert load(source, "validation").each("classes") == [[1]]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_boxes_cover_the_same_pixels_of_a_turned_image(tmp_path, orientation):
    stored = np.zeros((HEIGHT, WIDTH), np.uint8)
    stored[2:9, 4:14] = 255
    write(tmp_path / "a.png", encode(stored, orientation=orientation))
    write(tmp_path / "a.xml", voc_xml([(0, 4, 2, 14, 9)]))
    (example,) = load(read_boxes(at(tmp_path))).examples
    # Where the size cannot show that the boxes are on the stored pixels, they are taken as upright.
    rows, columns = np.nonzero(example["image"][..., 0] if orientation > 4 else stored)
    expected = [rows.min(), columns.min(), rows.max() + 1, columns.max() + 1]
    np.testing.assert_allclose(example["boxes"][0] * (example["image"].shape[:2] * 2), expected, atol=1e-4)


def test_records_with_ids_alone(tmp_path):
    path = write_records(tmp_path / "a.record", [record([BOX, (2, 0, 0, 9, 9)], text=False, ids=(1, 2, 3))])
    source = read_boxes(at(path))
    assert (source.classes, source.class_ids) == (("2", "3"), [2, 3])
    assert load(read_boxes(at(path, classes=NAMES))).each("classes") == [[1, 2]]
    items = (
        f"item {{\n  name: '/m/{n}'\n  id: {n + 1}\n  display_name: \"{name}\"\n}}" for n, name in enumerate(NAMES)
    )
    write(tmp_path / "label_map.pbtxt", "\n".join(items))
    source = read_boxes(at(path))
    assert (source.classes, source.class_ids) == (NAMES, [1, 2, 3]) and load(source).each("classes") == [[1, 2]]


def test_an_annotation_file_gives_the_validation_truth(tmp_path):
    given = write(tmp_path / "given.json", json.dumps(coco_json({"a.jpg": [BOX]}, iscrowd=1)))
    other = record([(0, 0, 0, 9, 9)], text=False)
    names = [{"image/source_id": b"id-a.jpg"}, {"image/filename": b"x/a.jpg"}, {"image/source_id": b"9"}]
    path = write_records(tmp_path / "r/a.tfrecord", [other | name for name in names])
    source = read_boxes(configured(train=path, validation=path), str(given))
    loaded = load(source, "validation")
    assert source.classes == NAMES and load(source).each("classes") == [[0]] * 3
    assert loaded.each("classes") == [[1], [1]] and "#2: is not in" in loaded.problems[0]
    assert str(given) in source.splits["validation"].files

    for split in ("train", "val"):
        image(tmp_path / f"f/{split}/a.jpg")
        write(tmp_path / f"f/{split}/a.xml", voc_xml([(2, 0, 0, 9, 9)]))
    for request in (at(tmp_path / "f"), configured(train=tmp_path / "f/train", validation=tmp_path / "f/val")):
        assert load(read_boxes(request, str(given)), "validation").each("is_crowd") == [[True]]


def test_a_data_yaml_may_place_coco_files(tmp_path):
    image(tmp_path / "pictures/a.jpg")
    write(tmp_path / "x/boxes.json", json.dumps(coco_json({"a.jpg": [BOX]})))
    data = write(tmp_path / "d.yml", "train: {images: pictures, annotations: x/boxes.json}")
    assert load(read_boxes(at(data))).each("classes") == [[1]]


def test_label_files_named_like_split_lists(tmp_path):
    for name in ("train1", "train2", "test"):
        image(tmp_path / f"{name}.jpg")
        write(tmp_path / f"{name}.txt", yolo_text([BOX]))
    assert load(read_boxes(at(tmp_path))).each("classes") == [[1]] * 3


def test_spellings_of_one_class(tmp_path):
    for number, name in enumerate(("honey bee", " honey\xa0bee\n", "Honey bee")):
        image(tmp_path / f"{number}.jpg")
        write(tmp_path / f"{number}.xml", voc_xml([BOX]).replace("bee é", name))
    source = read_boxes(at(tmp_path))
    assert source.classes == ("Honey bee", "honey bee") and "two classes" in source.warnings[0]


@pytest.mark.parametrize("name", ["data.yaml", "result.json", "ImageSets/Main/train.txt"])
def test_a_failed_export_is_named(tmp_path, name):
    write(tmp_path / name, "")
    with pytest.raises(UserError, match=name):
        one(tmp_path, "a.xml", voc_xml([BOX]))
