"""Images that have no label: a few are background, and many need `task.data.missing_labels`."""

import json

import pytest

import official_ext
from official_ext import kinds
from official_ext.common.errors import UserError
from official_ext.data import readers
from tests.data.readers import tool_exports as tools
from tests.data.readers.test_via import POLYGON, export
from tests.data.readers.tool_exports import image
from tests.data.readers.writers import at, load, of_format, write

TRIANGLE = [[10, 20], [50, 20], [30, 30]]


def via(root, truth):
    for name in truth:
        image(root / name)
    regions = {name: [(POLYGON, {"label": "cat"})] * len(drawn) for name, drawn in truth.items()}
    write(root / "via.json", export(regions)[1])


# Each format's writer, and the folder for images that its files do not mention. None: they list them all.
FORMS = {
    "yolo": (tools.yolo, "images/train"),
    "voc": (tools.fiftyone_voc, "data"),
    "labelme": (tools.labelme, ""),
    "box_table": (tools.box_table, ""),
    "coco": (tools.coco, None),
    "cvat": (tools.cvat, None),
    "via": (via, None),
}
CASES = [(form, kinds.Boxes) for form in FORMS] + [(f, kinds.Mask) for f in FORMS if f not in ("voc", "box_table")]


def partly_labelled(root, form, labelled, unlabelled, kind=kinds.Boxes):
    writer, folder = FORMS[form]
    truth = {f"a{n}.jpg": [("cat", TRIANGLE if kind is kinds.Mask else (10, 20, 50, 30))] for n in range(labelled)}
    others = [f"b{n}.jpg" for n in range(unlabelled)]
    writer(root, truth | dict.fromkeys(others if folder is None else (), ()))
    for name in () if folder is None else others:
        image(root / folder / name)


def count(request, kind=kinds.Boxes):
    loaded = load(readers.read(request, (kind(),)))
    return len(loaded.examples), loaded.problems


@pytest.mark.parametrize(("form", "kind"), CASES)
def test_many_unlabelled_images_need_the_setting(tmp_path, form, kind):
    partly_labelled(tmp_path, form, 2, 5, kind)
    examples, (problem,) = count(at(tmp_path), kind)
    assert examples == 2 and "5 of 7 images have no" in problem and "task.data.missing_labels=skip" in problem
    assert count(at(tmp_path, missing_labels="skip"), kind) == (2, [])
    assert count(at(tmp_path, missing_labels="background"), kind) == (7, [])
    assert count(of_format(2, tmp_path), kind) == (7, [])


@pytest.mark.parametrize("form", FORMS)
def test_a_few_are_background(tmp_path, form):
    partly_labelled(tmp_path, form, 17, 3)
    assert count(at(tmp_path)) == (20, [])
    assert count(at(tmp_path, missing_labels="skip")) == (17, [])


@pytest.mark.parametrize("writer", [tools.yolo, tools.fiftyone_voc, tools.labelme, tools.label_studio])
def test_an_empty_label_is_background_however_many_there_are(tmp_path, writer):
    writer(tmp_path, {"a.jpg": [("cat", (10, 20, 50, 30))], **{f"b{n}.jpg": [] for n in range(5)}})
    assert count(at(tmp_path)) == count(at(tmp_path, missing_labels="skip")) == (6, [])


@pytest.mark.parametrize("writer", [tools.coco, tools.cvat, tools.label_studio])
def test_images_that_a_file_does_not_list_are_background_only_if_told(tmp_path, writer):
    writer(tmp_path, {"a.jpg": [("cat", (10, 20, 50, 30))]})
    image(tmp_path / "images/b.jpg")
    assert count(at(tmp_path)) == (1, []) and count(at(tmp_path, missing_labels="background")) == (2, [])


def test_a_split_with_no_label_files(tmp_path):
    partly_labelled(tmp_path, "yolo", 2, 0)
    image(tmp_path / "images/val/a.jpg")
    (tmp_path / "data.yaml").unlink()
    assert "missing_labels" in str(readers.read(at(tmp_path), (kinds.Boxes(),)).problems["validation"][0])
    assert list(readers.read(at(tmp_path, missing_labels="skip"), (kinds.Boxes(),)).splits) == ["train"]
    background = readers.read(at(tmp_path, missing_labels="background"), (kinds.Boxes(),))
    assert load(background, "validation").each("classes") == [[]] and not background.problems


def test_a_test_split_that_is_listed_with_no_annotations_is_left_out(tmp_path):
    for split, annotations in {"train": [{"bbox": [1, 1, 9, 9]}], "test": []}.items():
        names = ["a.jpg"] if annotations else ["b.jpg", "c.jpg", "d.jpg"]
        write(tmp_path / split / "coco.json", json.dumps(tools.coco_document(annotations, files=names)))
        for name in names:
            image(tmp_path / split / name)
    source = readers.read(at(tmp_path), (kinds.Boxes(),))
    assert list(source.splits) == ["train"] and not source.problems


def test_many_untagged_images_are_not_taken_to_have_none_of_the_classes(tmp_path):
    tags = ['<tag label="a"/><tag label="b"/>', '<tag label="a"/>', "", "", ""]
    for number in range(5):
        image(tmp_path / f"images/{number}.jpg")
    body = "".join(tools.cvat_image(own, f"{number}.jpg") for number, own in enumerate(tags))
    write(tmp_path / "annotations.xml", tools.cvat_xml(body))
    assert "3 of 5 images have no label" in str(readers.read(at(tmp_path), (kinds.MultiLabel(),)).problems)
    assert count(at(tmp_path, missing_labels="skip"), kinds.MultiLabel) == (2, [])
    assert count(at(tmp_path, missing_labels="background"), kinds.MultiLabel) == (5, [])


def test_one_class_an_image_has_no_background(tmp_path):
    image(tmp_path / "a/1.jpg"), image(tmp_path / "b/1.jpg")
    with pytest.raises(UserError, match=r"task\.data\.missing_labels"):
        count(at(tmp_path, missing_labels="background"), kinds.Class)


def test_the_advice_of_check_works(tmp_path):
    partly_labelled(tmp_path, "yolo", 4, 6)
    (problem,) = official_ext.check("yolo_custom", data=str(tmp_path)).problems
    override = problem.message.rpartition("--params_override=")[2].rstrip(".")
    found = official_ext.check("yolo_custom", data=str(tmp_path), params_override=override)
    assert not found.problems and found.splits["train"].num_examples == 4
