"""Layouts that could be taken for others, and lists of classes that differ between splits."""

import json

import numpy as np
import pytest

import official_ext
from official_ext import UserError
from official_ext.data.readers.parsers import legends
from official_ext.data.readers.parsers.mask_decoder import MaskOptions
from official_ext.inference import inputs
from tests.data.readers.test_mask_rules import BLACK, GREEN, RED, bands, labels, masks_in, read
from tests.data.readers.writers import (
    at,
    encode,
    flat,
    load,
    misread,
    read_boxes,
    read_classes,
    read_masks,
    rules_of_format,
    write,
)

VOC = (
    "<annotation><object><name>cat</name>"
    "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>5</xmax><ymax>5</ymax></bndbox></object></annotation>"
)


def photo(seed):
    return encode(np.random.default_rng(seed).integers(0, 256, (12, 10, 3), np.uint8))


def folders_of(root, *pairs, mask_ending=".png"):
    for images, masks in pairs:
        for number in range(2):
            write(root / images / f"{number}.png", photo(number))
            write(root / masks / f"{number}{mask_ending}", encode(bands(0, 255)))


@pytest.mark.parametrize(
    ("pairs", "ending", "counts"),
    [
        ([("Original", "Ground Truth")], ".png", [2]),
        ([("train/input", "train/target"), ("val/input", "val/target")], ".png", [2, 2]),
        ([("frames/train", "masks/train"), ("frames/val", "masks/val")], ".png", [2, 2]),
        ([("Tile 1/images", "Tile 1/masks"), ("Tile 2/images", "Tile 2/masks")], ".png", [4]),
        ([("benign", "benign"), ("malignant", "malignant")], "_mask.png", [4]),
        ([("train", "trainannot"), ("val", "valannot")], ".png", [2, 2]),
    ],
)
def test_images_with_masks_are_read_as_such_and_never_as_classes(tmp_path, pairs, ending, counts):
    folders_of(tmp_path, *pairs, mask_ending=ending)
    source = read_masks(at(tmp_path), MaskOptions(binary=True, ignore_label=None))
    assert [load(source, split).each("mask") for split in source.splits] == [[bands(0, 1).tolist()] * n for n in counts]
    with pytest.raises(UserError, match=r"--experiment=segment.*\n.*task.data.format=class_folders"):
        read_classes(at(tmp_path))
    assert misread(read_classes(at(tmp_path, rules=rules_of_format(1))))["layouts_as_classes"]


def test_masks_are_told_by_their_pixels_and_not_by_their_folders_name(tmp_path):
    folders_of(tmp_path / "a", ("x", "y"))
    with pytest.raises(UserError, match="the folders x, y are those of another layout"):
        read_classes(at(tmp_path / "a"))
    for name, image in {
        "b/mask": photo(0),
        "b/no_mask": photo(1),
        **dict.fromkeys(["c/0", "c/1"], encode(bands(0, 9))),
    }.items():
        write(tmp_path / name / "0.png", image)
    assert [read_classes(at(tmp_path / name)).classes for name in "bc"] == [("mask", "no_mask"), ("0", "1")]


def test_masks_in_class_folders_are_no_examples(tmp_path):
    folders_of(tmp_path, ("ill/images", "ill/masks"), ("well/images", "well/masks"))
    found = official_ext.check("vgg16_custom", data=tmp_path, params_override="task.data.format=class_folders")
    assert found.splits["train"].class_counts == {"ill": 2, "well": 2} and found.files.left_out[0].count == 4


@pytest.mark.parametrize(
    ("names", "are_classes"),
    [
        (["blood_test", "urine_test"], True),
        (["cardio_training", "strength_training"], True),
        (["invalid", "valid"], True),
        (["test_v2", "train_v2"], False),
        (["testA", "testB", "trainA", "trainB"], False),
        (["new_train", "old_test"], False),
    ],
)
def test_names_like_those_of_splits(tmp_path, names, are_classes):
    for name in names:
        write(tmp_path / name / "a.png", flat())
    if are_classes:
        assert list(read_classes(at(tmp_path)).classes) == names
    else:
        with pytest.raises(UserError, match="no classification data"):
            read_classes(at(tmp_path))


def test_label_files_in_a_folder_for_each_day(tmp_path):
    for number, day in enumerate(("monday", "tuesday", "unlabelled")):
        write(tmp_path / day / "a.png", flat(number))
    for day in ("monday", "tuesday"):
        write(tmp_path / day / "a.xml", VOC)
    assert load(read_boxes(at(tmp_path))).levels == [0, 1]


COCO = {
    "images": [{"id": 1, "file_name": "a.png"}],
    "annotations": [{"id": 1, "image_id": 1, "category_id": 1, "segmentation": [[1, 1, 5, 1, 5, 5]]}],
    "categories": [{"id": 1, "name": "cat"}],
}


@pytest.mark.parametrize(
    ("files", "reader", "advice"),
    [
        ({"images/a.png": 0, "masks/a.png": 0, "data.yaml": "train: images"}, read_boxes, "experiment=segment"),
        ({"images/a.png": 0, "masks/a.png": 0, "data.yaml": "train: images"}, read_classes, "experiment=segment"),
        ({"train/a/1.png": 0, "train/b/1.png": 0, "data.yaml": "train: train"}, read_masks, "experiment=classify"),
        ({"images/a.png": 0, "train.csv": "id,label\na,cat"}, read_boxes, "experiment=classify"),
        ({"images/a.png": 0, "labels/a.txt": "0 .5 .5 .2 .2"}, read_masks, "experiment=detect"),
        ({"a.png": 0, "coco.json": json.dumps(COCO)}, read_classes, "experiment=detect.*suit segment too"),
        ({"a/1.dcm": "", "b/1.dcm": ""}, read_classes, r"2 files are left out \(.dcm is not a type"),
        ({"images/a.png": 0, "masks/a.npy": ""}, read_masks, r"\.npy is not a type.*masks/a\.npy"),
        ({"images/a.png": 0, "labels.xlsx": ""}, read_classes, "saved as CSV"),
        ({"images/a.png": 0, "train.csv": "id,label\na,cat", "val.csv": "id,label"}, read_classes, "val.csv: has no"),
    ],
)
def test_a_refusal_says_what_was_seen(tmp_path, files, reader, advice):
    for name, content in files.items():
        write(tmp_path / name, flat() if content == 0 else content)
    with pytest.raises(UserError, match=advice):
        reader(at(tmp_path))


def test_predict_names_the_files_that_it_passes_over(tmp_path, capsys):
    for name in ("a.png", "b.dcm", "download", "a.txt", "README.md", ".DS_Store"):
        write(tmp_path / "in" / name, flat())
    assert [file.name for file in inputs.find([tmp_path / "in"], {".png"}, tmp_path / "out")[0]] == ["a.png"]
    said = capsys.readouterr().err
    assert said.count("left out") == 2 and "b.dcm" in said and "download" in said


@pytest.mark.parametrize(
    ("name", "texts", "mask"),
    [
        ("classes.txt", ["sky\nroad", "road\nsky"], bands(0, 1)),
        ("_classes.csv", ["Pixel Value, Class\n0, sky\n9, road", "Pixel Value, Class\n9, sky\n0, road"], bands(0, 9)),
        ("labelmap.txt", ["sky:0,0,0::\nroad:255,0,0::", "sky:255,0,0::\nroad:0,0,0::"], bands(BLACK, RED)),
    ],
)
def test_each_splits_masks_are_read_by_its_own_legend(tmp_path, name, texts, mask):
    for split, text in zip(("train", "val"), texts, strict=True):
        write(tmp_path / split / "images/a.png", photo(0))
        write(tmp_path / split / "masks/a.png", encode(mask[:, :, None].repeat(3, 2) if mask.ndim == 2 else mask))
        write(tmp_path / split / name, text)
    source = read_masks(at(tmp_path))
    assert tuple(source.classes) == ("sky", "road")
    assert [load(source, split).examples[0]["mask"][::6, 0].tolist() for split in source.splits] == [[0, 1], [1, 0]]
    assert "own list" in misread(read_masks(at(tmp_path, rules=rules_of_format(1))))["one_legend"]


def test_each_splits_list_is_read_by_its_own_classes(tmp_path):
    for split, names in (("train", "cat\ndog"), ("val", "fox\ndog\ncat")):
        for number in range(2):
            write(tmp_path / split / f"{number}.png", flat(number))
        write(tmp_path / split / "labels.txt", "0.png 0\n1.png 1")
        write(tmp_path / split / "classes.txt", names)
    source = read_classes(at(tmp_path))
    assert [source.classes[label] for label in load(source, "validation").each("label")] == ["fox", "dog"]


@pytest.mark.parametrize("seed", range(12))
def test_any_colour_table_reads_back(tmp_path, seed):
    random = np.random.default_rng(seed)
    names = [f"{random.choice(['road', 'red car', 'é', '1.10'])} {number}" for number in range(random.integers(1, 9))]
    colors = tuple(map(tuple, random.integers(0, 256, (len(names), 3)).tolist()))
    header, row, file = [
        ("# label:color_rgb:parts:actions", "{name}:{r},{g},{b}::", "labelmap.txt"),
        ("", "{r} {g} {b}\t\t{name}", "label_colors.txt"),
        ("", "{name}, {r}, {g}, {b}", "class_dict.csv"),
        ("Our classes\n\nID;Blue;Green;Red;Name", "7;{b}.0;{g};{r};{name}", "class_dict.csv"),
        ("class,colour", "{name},#{r:02x}{g:02x}{b:02x}", "class_dict_seg.csv"),
        ("label,rgb", '{name},"({r}, {g}, {b})"', "class_dict.csv"),
    ][seed % 6]
    rows = [row.format(name=name, r=r, g=g, b=b) for name, (r, g, b) in zip(names, colors, strict=True)]
    write(tmp_path / file, str(random.choice(["\n", "\r\n", "\n\n"])).join([header, *rows]))
    assert legends.find(at(tmp_path), str(tmp_path)) == {"": legends.Legend(tuple(names), colors=colors)}


def test_a_colour_table_that_the_first_release_misread(tmp_path):
    write(masks_in(tmp_path, bands(RED, GREEN)) / "class_dict.csv", "name,b,g,r\na,255,0,0\nb,0,255,0\nc,0,0,255")
    assert labels(read(tmp_path)) == [[2, 1]]
    released = read(tmp_path, rules=rules_of_format(1))
    assert labels(released) == [[0, 1]] and "by its header" in misread(released)["one_legend"]


def test_a_class_that_is_called_void_is_named(tmp_path):
    write(masks_in(tmp_path, bands(RED, BLACK)) / "label_colors.txt", "255 0 0 Car\n0 0 0 Void")
    assert "task.ignore_color=[0, 0, 0]" in read(tmp_path).warnings[0]
    told = read(tmp_path, ignore_color=BLACK)
    assert labels(told) == [[0, -1]] and not told.warnings


def test_a_void_colour_beside_two_classes_has_no_label(tmp_path):
    table = write(masks_in(tmp_path, bands(RED, BLACK, GREEN)) / "label_colors.txt", "")
    table.write_text("{} {} {} Car\n0 0 0 Void\n{} {} {} Tree".format(*RED, *GREEN))
    new = read_masks(at(tmp_path))
    assert (new.classes, labels(new), new.warnings) == (("Car", "Tree"), [[0, -1, 1]], [])
    assert labels(read_masks(at(tmp_path, classes=new.classes, rules=new.rules))) == [[0, -1, 1]]
    assert labels(read_masks(at(tmp_path, classes=("Car", "Tree", "Void")))) == [[0, 2, 1]]
    stored = read_masks(at(tmp_path, rules=rules_of_format(2)))
    assert (labels(stored), misread(stored)) == ([[0, 1, 2]], {"void_as_class": "Void"})
    # It may be the only background there is.
    table.write_text(table.read_text().replace("Void", "unlabeled"))
    assert labels(read_masks(at(tmp_path))) == [[0, 1, 2]]


@pytest.mark.parametrize(("annotated", "is_refused"), [(["shots"], True), (["shots", "spare"], False)])
def test_the_folders_of_detection_data_are_no_classes(tmp_path, annotated, is_refused):
    for folder in ("shots", "spare"):
        write(tmp_path / folder / f"{folder}.png", flat())
    rows = "".join(f"{folder}/{folder}.png,1,1,4,4,pen\n" for folder in annotated)
    write(tmp_path / "annotations/boxes.csv", f"filename,xmin,ymin,xmax,ymax,class\n{rows}")
    assert read_classes(at(tmp_path, format="class_folders")).classes == ("shots", "spare")
    if is_refused:
        with pytest.raises(UserError, match="--experiment=detect"):
            read_classes(at(tmp_path))
    else:
        assert read_classes(at(tmp_path)).classes == ("shots", "spare")


def test_a_list_of_only_the_images_to_validate_on(tmp_path):
    folders_of(tmp_path, ("images", "labels"), mask_ending="_P.png")
    write(tmp_path / "valid.txt", "1.png")
    source = read_masks(at(tmp_path))
    assert {name: split.files[0][-5:] for name, split in source.splits.items()} == {
        "train": "0.png",
        "validation": "1.png",
    }
