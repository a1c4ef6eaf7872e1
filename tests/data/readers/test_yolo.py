"""YOLO text: its lists of classes, and lines of more than five numbers."""

import pytest

from official_ext.common.errors import UserError
from tests.data.readers.tool_exports import BOX, CAT, HEIGHT, LINE, WIDTH, files, image, objects, one
from tests.data.readers.writers import at, load, of_format, read_boxes, write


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


@pytest.mark.parametrize(
    "text", ["Classes\nfox\nboar", "names:\nfox\nboar", "fox,boar", "fox; boar\n", "fox\tboar", "['fox', 'boar']"]
)
def test_lists_of_classes_as_people_type_them(tmp_path, text):
    request = files(tmp_path, {"classes.txt": text, "a.txt": f"{LINE}\n1 0.5 0.5 1 1"})
    assert objects(read_boxes(request)) == [[("fox", *BOX), ("boar", 0, 0, WIDTH, HEIGHT)]]


def test_a_first_line_that_may_be_a_class(tmp_path):
    request = files(tmp_path, {"classes.txt": "label\ncap", "a.txt": LINE})
    with pytest.raises(UserError, match=r"classes\.txt: .*'label'.*task\.data\.classes"):
        read_boxes(request)
    for settled in (at(tmp_path, classes=("label", "cap")), of_format(2, tmp_path)):
        assert objects(read_boxes(settled)) == [[("label", *BOX)]]
    assert read_boxes(files(tmp_path, {"a.txt": f"1{LINE[1:]}"})).classes == ("label", "cap")


def test_a_list_with_too_few_classes_is_named(tmp_path):
    request = files(tmp_path, {"classes.txt": "fox boar", "a.txt": f"1{LINE[1:]}"})
    assert str(tmp_path / "classes.txt") in load(read_boxes(request)).problems[0]
