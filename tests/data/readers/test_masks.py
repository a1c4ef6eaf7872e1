import numpy as np
import pytest

from official_ext.common.errors import UserError
from official_ext.data.readers.parsers import mask_decoder
from tests.data.readers.writers import at, configured, encode, flat, junk, load, read_masks, write


def pair(root, image, mask, level):
    write(root / image, flat(level))
    write(root / mask, encode(np.full((6, 8), level, np.uint8)))


def labels(source, split="train"):
    loaded = load(source, split)
    assert not loaded.problems
    return [int(example["mask"][0, 0]) for example in loaded.examples]


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/{s}/{n}.jpg", "masks/{s}/{n}.png"),
        ("{s}/images/{n}.jpg", "{s}/masks/{n}_mask.png"),
        ("zip/{s}/Images/{n}.JPG", "zip/{s}/Labels/{n}.PNG"),
        ("img_dir/{s}/city/{n}.v2.png", "ann_dir/{s}/city/{n}.v2.png"),
        ("{s}/{n}.jpg", "{s}_masks/{n}_mask.gif"),
        ("{s}_images/{n}_sat.jpg", "{s}_labels/{n}_L.png"),
        ("{s}/{n}.jpg", "{s}/{n}_mask.png"),
        ("images/{s}/é [{n}], x.jpg", "masks/{s}/e\u0301 [{n}], x.jpg.png"),
        ("images/{s}/image_{n}.jpg", "masks/mask_{n}.png"),
    ],
)
def test_arrangements(tmp_path, image, mask):
    for split, number in (("train", 1), ("train", 2), ("valid", 3)):
        pair(tmp_path, image.format(s=split, n=number), mask.format(s=split, n=number), number)
        junk((tmp_path / image.format(s=split, n=number)).parent)
    source = read_masks(at(tmp_path))
    assert labels(source) == load(source).levels == [1, 2] and labels(source, "validation") == [3]
    assert source.classes is None and not source.warnings


def test_unpaired_files_are_named(tmp_path):
    pair(tmp_path, "images/a.jpg", "masks/a.png", 1)
    pair(tmp_path, "images/lonely.jpg", "masks/spare.png", 2)
    pair(tmp_path, "images/a.png", "masks/b.png", 1)
    pair(tmp_path, "images/b.png", "masks/b.bmp", 1)
    source = read_masks(at(tmp_path))
    shared, several, lonely = load(source).problems
    assert "a.png: shares" in shared and "several masks" in several and "lonely.jpg: has no mask" in lonely
    assert "have no image" in source.warnings[0]


def test_a_test_split_with_no_masks_is_left_out(tmp_path):
    pair(tmp_path, "train/images/a.jpg", "train/masks/a.png", 1)
    write(tmp_path / "test/images/b.jpg", flat())
    source = read_masks(at(tmp_path))
    assert list(source.splits) == ["train"] and not source.problems and "left out" in source.warnings[0]


@pytest.mark.parametrize(
    "text",
    [
        "a\nb c\n",
        "\ufeffa \r\n\r\nb c\t\r\n",
        "a\rb c".encode("utf-16"),
        "# list\nJPEGImages\\a.jpg\n/home/x/b c.jpg\na\n._a",
    ],
)
def test_voc_lists(tmp_path, text):
    for level, name in enumerate(("a", "b c", "d")):
        pair(tmp_path, f"JPEGImages/{name}.jpg", f"SegmentationClass/{name}.png", level)
    write(tmp_path / "JPEGImages/for_detection_only.jpg", flat())
    write(tmp_path / "ImageSets/Segmentation/train.txt", text)
    write(tmp_path / "ImageSets/Segmentation/trainval.txt", "a\nb c\nd")
    write(tmp_path / "ImageSets/Segmentation/val.txt", "d\ngone")
    source = read_masks(at(tmp_path))
    assert labels(source) == [0, 1]
    assert "val.txt: lists 'gone'" in load(source, "validation").problems[0]


def test_cvat_colours_map_onto_given_classes(tmp_path):
    write(tmp_path / "JPEGImages/a.jpg", flat(width=2, height=1))
    write(tmp_path / "SegmentationClass/a.png", encode(np.array([[(0, 0, 0), (250, 50, 83)]], np.uint8)))
    write(tmp_path / "labelmap.txt", "# label:color_rgb:parts:actions\nbackground:0,0,0::\nred car:250,50,83::\n")
    write(tmp_path / "ImageSets/Segmentation/default.txt", "a")
    source = read_masks(at(tmp_path))
    assert source.classes == ("background", "red car") and load(source).each("mask") == [[[0, 1]]]
    again = read_masks(at(tmp_path, classes=source.classes))
    assert again.splits["train"].settings == source.splits["train"].settings
    assert load(read_masks(at(tmp_path, classes=("red car", "background")))).each("mask") == [[[1, 0]]]
    assert "'red car' is not one" in load(read_masks(at(tmp_path, classes=("background", "x")))).problems[0]


def test_roboflow_class_table(tmp_path):
    pair(tmp_path, "train/a_jpg.rf.1f.jpg", "train/a_jpg.rf.1f_mask.png", 1)
    write(tmp_path / "train/_classes.csv", "Pixel Value, Class\n0, background\n1, crack")
    source = read_masks(at(tmp_path))
    assert source.classes == ("background", "crack") and labels(source) == [1]


def test_pets_are_trimaps_less_one(tmp_path):
    for level in (1, 2, 3):
        pair(tmp_path, f"images/p_{level}.jpg", f"annotations/trimaps/p_{level}.png", level)
    write(tmp_path / "annotations/trainval.txt", "p_1 1 1 1\np_2 1 1 1\n")
    write(tmp_path / "annotations/test.txt", "p_3 1 1 1\n")
    source = read_masks(at(tmp_path))
    assert source.classes == ("pet", "background", "border")
    assert labels(source) == [0, 1] and labels(source, "test") == [2]
    assert labels(read_masks(at(tmp_path), mask_decoder.MaskOptions(binary=True))) == [1, 0]


@pytest.mark.parametrize(
    "text",
    [
        "train: images/a\nval: images/b",
        "path: .\nTrain: [images/a/]\nvalidation: .\\images\\b\ntest:",
        "path: ../datasets/elsewhere\ntrain: a.txt\nval: {images: images/b, masks: masks/b}",
        "train: ../images/a\nvalid: ../images/b\ntest: ../images/test\nroboflow: {version: 1}",
        "train: C:\\Users\\me\\set\\images\\a\nval: /content/set/images/b",
    ],
)
def test_data_yaml(tmp_path, text):
    pair(tmp_path, "images/a/1.jpg", "masks/a/1.png", 0)
    pair(tmp_path, "images/b/1.jpg", "masks/b/1.png", 1)
    write(tmp_path / "a.txt", "./images/a/1.jpg")
    write(tmp_path / "data.yaml", text + "\nnames: {1: 010, 0: no}")
    source = read_masks(at(tmp_path))
    assert source.classes == ("no", "010") and labels(source) == [0] and labels(source, "validation") == [1]
    assert any("in its place" in warning for warning in source.warnings) == ("Users" in text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("vall: images", "Did you mean 'val'"),
        ("val: gone/images", "gone/images, which is not in"),
        ("nc: 3\nnames: [a, b]", "'nc' is 3"),
        ("names: [a, a]", "repeated"),
        ("names: {1: a, b: b}", "whole numbers"),
        ("names: a b", "must list"),
        ("classes: [a]", "Did you mean 'names'"),
        ("colors: [[0, 0, 300]]", "0 to 255"),
        ("train: images", "duplicate key"),
        ("names: !!python/list [a]", "remove the tag"),
    ],
)
def test_a_wrong_data_yaml_is_refused(tmp_path, text, message):
    pair(tmp_path, "images/1.jpg", "masks/1.png", 0)
    with pytest.raises(UserError, match=rf"data\.yaml: .*{message}"):
        read_masks(at(write(tmp_path / "data.yaml", "train: images\n" + text)))


def test_input_path_folders(tmp_path):
    pair(tmp_path, "images/a/1.jpg", "masks/a/1.png", 1)
    pair(tmp_path, "b/images/1.jpg", "b/masks/1.png", 2)
    source = read_masks(configured(train=tmp_path / "images/a", validation=tmp_path / "b"))
    assert labels(source) == [1] and labels(source, "validation") == [2]
