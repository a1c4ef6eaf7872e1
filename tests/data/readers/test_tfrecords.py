import pytest
import tensorflow as tf

from official_ext.common.errors import UserError
from official_ext.data.readers.tfrecords import read_label_map
from tests.data.readers.writers import (
    at,
    configured,
    flat,
    junk,
    load,
    read_classes,
    read_masks,
    write,
    write_records,
)


def rows(*levels):
    return [{"image/encoded": flat(level), "image/class/label": [level]} for level in levels]


@pytest.mark.parametrize("compression", ["", "GZIP"])
@pytest.mark.parametrize("place", ["/*.tfrecord", ""])
def test_remote_globs_and_folders(tmp_path, compression, place):
    folder = f"ram://{tmp_path.name}"
    tf.io.gfile.makedirs(folder)
    write_records(f"{folder}/b.tfrecord", rows(3), compression)
    write_records(f"{folder}/a.tfrecord", rows(1, 2), compression)
    source = read_classes(configured(train=folder + place))
    assert load(source).levels == load(source).each("label") == [1, 2, 3]
    assert source.classes is None and source.splits["train"].seekable == (not compression)


def test_plain_items_hold_no_bytes_and_load_in_any_order(tmp_path):
    path = write_records(tmp_path / "a [1].tfrecord", rows(1, 2, 3))
    items = list(read_classes(configured(train=path)).splits["train"].items())
    assert [int(item.load()["label"]) for item in items[::-1]] == [3, 2, 1]
    write_records(path, rows(7, 2, 3))
    assert items[0].name == f"{path}#0" and items[0].load()["label"] == 7


@pytest.mark.parametrize("names", [("train-00000-of-00001", "val-00000-of-00001"), ("train/a.tfrec", "valid/a.tfrec")])
def test_splits_are_found_by_name(tmp_path, names):
    for level, name in enumerate(names):
        write_records(tmp_path / name, rows(level))
    junk(tmp_path)
    source = read_classes(at(tmp_path))
    assert load(source).levels == [0] and load(source, "validation").levels == [1]


@pytest.mark.parametrize("compression", ["", "GZIP"])
@pytest.mark.parametrize("damage", ["cut", "flipped", "text"])
def test_damage_is_named_and_other_files_are_still_read(tmp_path, compression, damage):
    data = bytearray(write_records(tmp_path / "a.tfrecord", rows(1, 2), compression).read_bytes())
    data[-7] ^= damage == "flipped"
    write(tmp_path / "a.tfrecord", {"cut": data[:-9], "flipped": data, "text": b"not records at all"}[damage])
    write_records(tmp_path / "b.tfrecord", rows(3))
    loaded = load(read_classes(at(tmp_path)))
    assert len(loaded.problems) == 1 and "a.tfrecord" in loaded.problems[0] and loaded.levels[-1] == 3


def test_wrong_features_and_paths_are_named(tmp_path):
    path = write_records(tmp_path / "a.tfrecord", [{"picture": flat()}, rows(1)[0] | {"image/class/label": [-1]}])
    missing, negative = load(read_classes(at(path))).problems
    assert "#0: has no feature 'image/class/label', only: picture" in missing and "[-1]" in negative
    with pytest.raises(UserError, match=r"task\.train_data\.input_path: no TFRecord file matches"):
        read_classes(configured(train=tmp_path / "gone*"))


def test_segmentation_records(tmp_path):
    masks = [{"image/encoded": flat(), "image/segmentation/class/encoded": flat(level)} for level in (2, 255)]
    source = read_masks(at(write_records(tmp_path / "a.tfrecord", masks)))
    assert [mask[0][0] for mask in load(source).each("mask")] == [2, -1]


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("item { id: 010, name: 'b' },\nitem: { name: \"a\"; id: 08 }", {8: "a", 10: "b"}),
        (r'item { id: 1 name: "caf\303\251" } item { id: 2 name: "a \"b\"" }', {1: "café", 2: 'a "b"'}),
        ("item { id: 1 name: 'a'  # name: 'old'\n}", {1: "a"}),
        ("item { keypoints { id: 0 label: 'nose' } name: '/m/1' id: 5 display_name: 'é' }", {5: "é"}),
        ("node { name: 'graph' }", {}),
    ],
)
def test_label_maps(tmp_path, text, names):
    (tmp_path / "a.pbtxt").write_text(text)
    assert read_label_map(str(tmp_path / "a.pbtxt")) == names


@pytest.mark.parametrize(
    "text",
    ["item { id: 1 }", "item { name: 'a' }", "item { id: 1 name: 'a' }" * 2, "item { id: x }", "item {" * 5000],
    ids=lambda text: text[:20],
)
def test_a_bad_label_map_is_named(tmp_path, text):
    (tmp_path / "a.pbtxt").write_text(text)
    with pytest.raises(UserError, match=r"a\.pbtxt"):
        read_label_map(str(tmp_path / "a.pbtxt"))
