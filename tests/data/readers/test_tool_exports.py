"""Classes and masks as CVAT, Datumaro, LabelMe, spreadsheets and published data sets leave them."""

import numpy as np
import pytest

import official_ext
from official_ext import UserError, kinds
from official_ext.data import readers
from official_ext.data.readers import MaskOptions
from tests.data.readers.test_class_listing import data, labels, problems
from tests.data.readers.writers import at, encode, flat, load, misread, rules_of_format, write


def classes(root, **fields):
    return readers.read(at(root, **fields), (kinds.Class(),))


def masks(root, options=None, **fields):
    return readers.read(at(root, **fields), (kinds.Mask(),), options)


def pictures(root, *names):
    for level, name in enumerate(names, 1):
        write(root / name, flat(level))
    return root


def named(source, split="train"):
    """Each mask's classes by name, in its first row."""
    loaded = load(source, split)
    assert not loaded.problems
    return [np.array([*source.classes, ""])[each["mask"][0]].tolist() for each in loaded.examples]


@pytest.mark.parametrize("name", ["no_label", "Unlabeled", "unlabelled"])
@pytest.mark.parametrize("in_table", [False, True])
def test_untagged_images_are_no_class(tmp_path, name, in_table):
    def written(root, *names):
        if in_table:
            rows = "".join(f"{number}.png,{each}\n" for number, each in enumerate(names, 1))
            return data(root, {"a.csv": f"image,label\n{rows}"}, count=len(names))
        return pictures(root, *(f"{each}/a.png" for each in names))

    source = classes(root := written(tmp_path / "a", "cat", "dog", name))
    assert source.classes == ("cat", "dog") and labels(source) == {1: "cat", 2: "dog"} and len(source.left_out) == 1
    assert labels(classes(root, classes=("cat", "dog", name)))[3] == name
    assert len(classes(written(tmp_path / "b", "has_label", name)).classes) == 2
    with pytest.raises(UserError, match=r"fewer than two classes.*task\.data\.classes"):
        classes(written(tmp_path / "c", "defect", name))


@pytest.mark.parametrize(
    ("folder", "file", "text"),
    [
        ("val/images", "val/val_annotations.txt", "a.png\tdog\t0\t0\t9\t9\nb.png\tcat\t0\t0\t9\t9"),
        ("val", "LOC_val_solution.csv", "ImageId,PredictionString\na,dog 1 2 3 4\nb,cat 1 2 3 4"),
        ("val/all", "val.txt", "val/all/a.png dog\nval/all/b.png cat"),
    ],
)
def test_a_validation_folder_that_is_not_sorted_is_read_by_its_list(tmp_path, folder, file, text):
    pictures(tmp_path, "train/cat/images/1.png", "train/dog/images/1.png", f"{folder}/a.png", f"{folder}/b.png")
    if folder != "val":
        with pytest.raises(UserError, match="none of the training classes"):
            classes(tmp_path)
    write(tmp_path / file, text)
    source = classes(tmp_path)
    assert source.classes == ("cat", "dog") and labels(source, "validation") == {3: "dog", 4: "cat"}


@pytest.mark.parametrize("name", ["trainval", "train_val"])
def test_trainval_trains_beside_a_test_split(tmp_path, name):
    root = pictures(tmp_path / "a", f"{name}/cat/1.png", f"{name}/dog/2.png", "test/3.png")
    assert labels(classes(root)) == {1: "cat", 2: "dog"}
    root = pictures(tmp_path / "b", f"images/{name}/a.png", "images/test/b.png")
    write(root / f"masks/{name}/a.png", encode(np.zeros((6, 8), np.uint8)))
    if name == "trainval":
        assert list(masks(root).splits) == ["train"] and load(masks(root)).levels == [1]
    write(root / "masks/test/b.png", encode(np.zeros((6, 8), np.uint8)))
    assert [load(masks(root), split).levels for split in ("train", "test")] == [[1], [2]]


@pytest.mark.parametrize("empty", [["val"], ["test"], ["val", "test"]])
def test_an_empty_folder_is_no_split(tmp_path, empty):
    pictures(tmp_path / "a", *(f"train/{name}/{number}.png" for name in ("cat", "dog") for number in range(4)))
    pictures(tmp_path / "b", "images/train/a.png")
    write(tmp_path / "b/masks/train/a.png", encode(np.zeros((6, 8), np.uint8)))
    for split in empty:
        for folder in (f"a/{split}/cat", f"b/images/{split}", f"b/masks/{split}"):
            (tmp_path / folder).mkdir(parents=True)
    assert list(masks(tmp_path / "b").splits) == ["train"]
    found = official_ext.check("vgg16_custom", data=tmp_path / "a")
    assert not found.problems and "held out" in found.validation


@pytest.mark.parametrize(("yes", "no"), [("WAHR", "FALSCH"), ("VRAI", "FAUX"), ("ИСТИНА", "ЛОЖЬ")])
def test_true_and_false_in_another_language_are_named(tmp_path, yes, no):
    table = f"filename;rust;scab\n1.png;{yes};{no}\n2.png;{yes};{no}\n3.png;{no};{yes}"
    data(tmp_path, {"a.csv": table})
    for _ in range(2):
        with pytest.raises(UserError, match="replace them with 1 and 0") as error:
            classes(tmp_path)
        assert yes in str(error.value) and no in str(error.value)
        write(tmp_path / "data.yaml", "train: a.csv\ncolumns: {label: [rust, scab]}")
    write(tmp_path / "a.csv", table.replace(yes, "1").replace(no, "0"))
    assert labels(classes(tmp_path)) == {1: "rust", 2: "rust", 3: "scab"}
    root = data(tmp_path / "b", {"a.csv": f"name,label,is_valid\n1.png,cat,{no}\n2.png,dog,{yes}"})
    with pytest.raises(UserError, match=f"'is_valid' holds .*{yes}"):
        classes(root)
    assert misread(classes(root, rules=rules_of_format(2))) == {"split_flags_unread": "is_valid"}


def test_a_lone_word_among_numbers_is_a_slip(tmp_path):
    data(tmp_path, {"a.csv": "image,label\n1,0\n2,0\n3,1\n4,1\n5,O"}, count=5)
    source = classes(tmp_path)
    assert source.classes == ("0", "1") and "line 6: the labels are numbers, but this is 'O'" in problems(source)[0]
    assert labels(classes(tmp_path, classes=("0", "1", "O")))[5] == "O"


@pytest.mark.parametrize("listed", ["classes.txt", "data.yaml"])
def test_labelmes_ignore_is_not_the_name_of_0(tmp_path, listed):
    names = ["__ignore__", "_background_", "road", "grass"]
    write(tmp_path / listed, "\n".join(names) if listed == "classes.txt" else f"train: images\nnames: {names}")
    write(tmp_path / "images/a.png", flat(0, 4, 1))
    write(tmp_path / "masks/a.png", encode(np.uint8([[0, 1, 2, 255]])))
    source = masks(tmp_path)
    assert named(source) == named(masks(tmp_path, classes=source.classes, rules=source.rules)) == [[*names[1:], ""]]
    assert named(masks(tmp_path, classes=tuple(names), rules=rules_of_format(2))) == [[*names[:3], ""]]


def cvat_export(root, layout, count, drawn):
    """The first `drawn` images have a shape. Only VOC's colour table lists the background."""
    color, index = encode(np.uint8([[[0, 0, 0], [250, 50, 83]]])), encode(np.uint8([[0, 1]]))
    image, mask, content = {
        "voc": ("JPEGImages/{}.png", "SegmentationClass/{}.png", color),
        "camvid": ("default/{}.png", "defaultannot/{}.png", color),
        "camvid project": ("Train/{}.png", "Trainannot/{}.png", color),
        "cityscapes": (
            "imgsFine/leftImg8bit/default/{}_leftImg8bit.png",
            "gtFine/default/{}_gtFine_labelIds.png",
            index,
        ),
    }[layout]
    for number in range(count):
        write(root / image.format(number), flat(number, 2, 1))
        if number < drawn:
            write(root / mask.format(number), content)
    if layout == "voc":
        write(root / "labelmap.txt", "background:0,0,0::\ndefect:250,50,83::")
        write(root / "ImageSets/Segmentation/default.txt", "\n".join(map(str, range(count))))
    else:
        write(root / "label_colors.txt", "250 50 83 defect")
    if layout == "camvid":
        lines = (f"/{image.format(n)} {mask.format(n) * (n < drawn)}" for n in range(count))
        write(root / "default.txt", "\n".join(lines))
    return root


@pytest.mark.parametrize("layout", ["voc", "camvid", "camvid project", "cityscapes"])
def test_cvat_writes_no_mask_for_an_image_with_no_shape(tmp_path, layout):
    drawn, blank = ["background", "defect"], ["background"] * 2
    root = cvat_export(tmp_path / "a", layout, 4, 3)
    assert named(masks(root)) == [drawn] * 3 + [blank]
    assert "has no mask" in problems(masks(root, rules=rules_of_format(2)))[0]
    root = cvat_export(tmp_path / "b", layout, 6, 2)
    assert "4 of 6 images have no mask" in problems(masks(root))[0]
    assert named(masks(root, missing_labels="skip")) == [drawn] * 2
    assert named(masks(root, missing_labels="background")) == [drawn] * 2 + [blank] * 4


def test_elsewhere_a_missing_mask_needs_the_setting(tmp_path):
    pictures(tmp_path, "images/a.png", "images/b.png")
    write(tmp_path / "masks/a.png", encode(np.ones((6, 8), np.uint8)))
    assert "task.data.missing_labels" in problems(masks(tmp_path))[0]
    assert [np.max(mask) for mask in load(masks(tmp_path, missing_labels="background")).each("mask")] == [1, 0]


@pytest.mark.parametrize("ignore_label", [255, 19])
@pytest.mark.parametrize("sort", ["labelTrainIds", "labelIds"])
def test_datumaros_cityscapes_has_19_for_no_label(tmp_path, sort, ignore_label):
    names = "road sidewalk building wall fence pole trafficlight trafficsign vegetation terrain sky person rider car"
    lines = [f"1 1 {at} {name}" for at, name in enumerate(f"{names} truck bus train motorcycle bicycle".split())]
    write(tmp_path / "leftImg8bit/train/a_leftImg8bit.png", flat(0, 4, 1))
    write(tmp_path / f"gtFine/train/a_gtFine_{sort}.png", encode(np.uint8([[0, 6, 19, 255]])))
    if sort == "labelIds":
        write(tmp_path / "label_colors.txt", "\n".join([*lines, "0 0 0 background"]))
    assert named(masks(tmp_path, MaskOptions(ignore_label=ignore_label))) == [["road", "traffic light", "", ""]]


def test_soft_edges_are_not_classes(tmp_path):
    distance = np.hypot(*np.indices((40, 40)) - 20.3)
    write(tmp_path / "images/a.png", flat(0, 40, 40))
    write(tmp_path / "masks/a.png", encode((np.rint((12 - distance).clip(0, 1) * 15) * 17).astype(np.uint8)))
    with pytest.raises(UserError, match=r"soft edges.*task\.binary_masks=true"):
        masks(tmp_path)
    assert np.array_equal(load(masks(tmp_path, MaskOptions(binary=True))).each("mask")[0], distance < 11.5)
    found = official_ext.check("segment", data=tmp_path)
    assert found.classes == ["background", "foreground"]
