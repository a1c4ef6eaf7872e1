import subprocess
import sys
import unicodedata

import pytest

from official_ext.common.errors import UserError
from official_ext.data import folders
from tests.data.readers.writers import at, configured, flat, junk, load, misread, read_classes, rules_of_format, write


def classes(folder, **levels):
    for name, level in levels.items():
        write(folder / name / "a.png", flat(level))


@pytest.mark.parametrize("name", ["val", "valid", "validation", "Validation", "val2017", "val_set", "seg_val"])
def test_a_class_missing_from_one_split_keeps_its_index(tmp_path, name):
    classes(tmp_path / "train", ant=1, bee=2, cat=3)
    classes(tmp_path / name, cat=4)
    source = read_classes(at(tmp_path))
    assert source.classes == ("ant", "bee", "cat")
    assert load(source).each("label") == [0, 1, 2]
    assert load(source, "validation").each("label") == [2]


def test_junk_and_odd_names(tmp_path):
    root = tmp_path / "my data, [v2] (é)"
    classes(root / "train", **{"10": 1, "2": 2, unicodedata.normalize("NFD", "café"): 3})
    classes(root / "test", **{"café": 4})
    write(root / "train/2/deeper/b [1].JPG", flat(5))
    write(root / "train/2/notes.txt", "x")
    for folder in (root, root / "train", root / "train/2"):
        junk(folder)
    (root / "train/2/loop").symlink_to(root / "train/2")
    source = read_classes(at(root))
    assert source.classes == ("2", "10", "café") and list(source.splits) == ["train", "test"]
    assert (load(source).levels, load(source).each("label")) == ([2, 5, 1, 3], [0, 0, 1, 2])
    assert load(source, "test").each("label") == [2] and not source.problems and not source.warnings


def test_a_class_may_be_called_train(tmp_path):
    classes(tmp_path, bus=1, train=2)
    assert read_classes(at(tmp_path)).classes == ("bus", "train")


def test_kaggle_wrappers_and_unlabelled_test_images(tmp_path):
    classes(tmp_path / "archive/train/train", cat=1, dog=2)
    write(tmp_path / "archive/test/test/1.png", flat())
    source = read_classes(at(tmp_path))
    assert source.classes == ("cat", "dog") and list(source.splits) == ["train"]
    assert "left out" in source.warnings[0]


def test_given_classes_map_by_name_and_keep_the_cache_key(tmp_path):
    classes(tmp_path, cat=1, dog=2)
    found = read_classes(at(tmp_path)).splits["train"]
    assert read_classes(at(tmp_path, classes=("cat", "dog"))).splits["train"].settings == found.settings
    loaded = load(read_classes(at(tmp_path, classes=("dogs", "x", "cat"))))
    assert loaded.each("label") == [2] and "Did you mean 'dogs'" in loaded.problems[0]


def test_all_problems_are_named(tmp_path):
    classes(tmp_path, cat=1, dog=2)
    write(tmp_path / "loose.png", flat())
    write(tmp_path / "cat/empty.jpg", b"")
    write(tmp_path / "dog/half.png", flat()[:45])
    problems = load(read_classes(at(tmp_path))).problems
    assert [p.split(":")[0].rsplit("/")[-1] for p in problems] == ["loose.png", "empty.jpg", "half.png"]


@pytest.mark.parametrize(
    ("others", "message"),
    [(["val/Cat"], "calls this class 'cat'"), (["val/cat", "valid/cat"], "both 'val' and 'valid'")],
)
def test_ambiguous_folders_are_refused(tmp_path, others, message):
    classes(tmp_path, **dict.fromkeys(["train/cat", "train/dog", *others], 1))
    with pytest.raises(UserError, match=message):
        read_classes(at(tmp_path))


def test_data_yaml_and_input_path(tmp_path):
    classes(tmp_path / "a", cat=1, dog=2)
    classes(tmp_path / "b", dog=3)
    data = write(tmp_path / "d.yaml", "train: a\nval: b\nnames: [dog, cat]")
    assert load(read_classes(at(data)), "validation").each("label") == [0]
    source = read_classes(configured(train=tmp_path / "a", validation=tmp_path / "b"))
    assert load(source, "validation").each("label") == [1]


def test_what_is_not_a_data_set(tmp_path):
    write(tmp_path / "a.png", flat())
    for place, message in (
        (tmp_path, r"(?s)It holds .*a\.png.*<class>/<image>"),
        (tmp_path / "gone", "no such file"),
        (write(tmp_path / "x.zip", b"PK"), "Unpack it"),
        ("", "--data=FOLDER"),
    ):
        with pytest.raises(UserError, match=message):
            read_classes(at(place))


@pytest.mark.parametrize("name", ["trainval", "contest", "latest", "value", "train_masks", "restrain"])
def test_names_that_are_not_splits(name):
    assert folders.split_of(name) is None


@pytest.mark.slow
def test_folders_need_neither_tensorflow_nor_rasterio(tmp_path):
    classes(tmp_path, cat=1, dog=2)
    script = (
        "import sys; from official_ext.data.source import Request;"
        "from official_ext import kinds; from official_ext.data import readers;"
        "[i.load() for i in readers.read(Request(sys.argv[1]), (kinds.Class(),)).splits['train'].items()];"
        "assert not {'tensorflow', 'tensorflow_datasets', 'rasterio'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)


@pytest.mark.parametrize(
    "names",
    [
        ["freight_train", "passenger_train"],
        ["bus", "freight_train/old", "passenger_train/new"],
        ["mask", "no_mask"],
        ["cat_images", "dog_images"],
        ["bottles", "labels", "masks"],
        ["0", "1"],
    ],
)
def test_classes_that_are_named_like_splits_or_layouts(tmp_path, names):
    classes(tmp_path, **dict.fromkeys(names, 1))
    source = read_classes(at(tmp_path))
    assert source.classes == tuple(name.split("/")[0] for name in names) and not misread(source)


@pytest.mark.parametrize(
    "names",
    [
        ["JPEGImages", "SegmentationClass"],
        ["train_images", "test_images"],
        ["Images", "Ground Truth", "previews"],
        ["img_dir", "ann_dir"],
        ["images_001", "images_002"],
        ["train", "train_masks", "test"],
    ],
)
def test_a_layouts_own_folders_are_not_classes(tmp_path, names):
    classes(tmp_path, **dict.fromkeys(names, 1))
    with pytest.raises(UserError, match="no classification data"):
        read_classes(at(tmp_path))
    assert set(read_classes(at(tmp_path, format="class_folders")).classes) == set(names)
    released = read_classes(at(tmp_path, rules=rules_of_format(1)))
    assert set(released.classes) == set(names) and misread(released)["layouts_as_classes"]


@pytest.mark.parametrize("names", [["images"], ["images", "masks"]])
def test_a_layouts_folders_within_splits_are_not_classes(tmp_path, names):
    for split in ("train", "val"):
        classes(tmp_path / split, **dict.fromkeys(names, 1))
    with pytest.raises(UserError, match="no classification data"):
        read_classes(at(tmp_path))
