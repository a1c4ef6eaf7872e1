"""Cityscapes and CamVid, in the layouts that they are published in."""

import numpy as np
import pytest

import official_ext
from official_ext import UserError
from official_ext.data.readers.parsers.mask_decoder import MaskOptions
from tests.data.readers.writers import at, encode, flat, load, read_masks, write

# By label id, from the data set's own table.
TRAIN_IDS = np.array(
    [-1] * 7 + [0, 1, -1, -1, 2, 3, 4, -1, -1, -1, 5, -1, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, -1, -1, 16, 17, 18]
)


def frame(root, split, number, **masks):
    name = f"{split}/town/town_{number:06}_000019"
    write(root / f"leftImg8bit/{name}_leftImg8bit.png", flat(number + 50 * len(split)))
    for sort, mask in masks.items():
        write(root / f"gtFine/{name}_gtFine_{sort}.png", encode(np.broadcast_to(mask, (6, 8)).astype(np.uint8)))


@pytest.mark.parametrize("seed", range(4))
def test_label_ids_and_training_ids_give_the_same_masks(tmp_path, seed):
    ids = np.random.default_rng(seed).integers(0, 34, (3, 6, 8))
    for number, each in enumerate(ids):
        frame(tmp_path / "a", "train", number, labelIds=each, color=0, instanceIds=0)
        frame(tmp_path / "b", "train", number, labelTrainIds=TRAIN_IDS[each] % 256)
    if seed % 2:
        write(tmp_path / "b/data.yaml", "train: {images: leftImg8bit/train, masks: gtFine/train}")
    first, second = (read_masks(at(tmp_path / name)) for name in "ab")
    assert load(first).each("mask") == load(second).each("mask") == TRAIN_IDS[ids].tolist()
    assert TRAIN_IDS[first.class_ids].tolist() == list(range(19)) and second.class_ids is None
    assert first.classes[13] == "car" and not first.warnings and not second.warnings


def test_cityscapes_is_accounted_for(tmp_path):
    for split, value in (("train", 7), ("val", 26), ("test", 1)):
        frame(tmp_path, split, 0, labelIds=value, color=0)
    frame(tmp_path, "train", 1, labelIds=34)
    found = official_ext.check("icnet_cityscapes", data=tmp_path)
    assert list(found.splits) == ["train", "validation"] and found.splits["validation"].class_counts["car"] == 48
    assert "34 is outside 0 to 33" in found.problems[0].message
    counts = {each.reason: each.count for each in found.files.left_out}
    assert (
        counts["the same labels in other forms"] == 3 and counts["the test split, whose labels are not published"] == 2
    )
    with pytest.raises(UserError, match="several classes"):
        read_masks(at(tmp_path), MaskOptions(binary=True))


def test_cvats_export_in_this_layout_has_classes_of_its_own(tmp_path):
    write(tmp_path / "imgsFine/leftImg8bit/default/a_leftImg8bit.png", flat(0, 2, 1))
    write(tmp_path / "gtFine/default/a_gtFine_labelIds.png", encode(np.uint8([[0, 1]])))
    write(tmp_path / "label_colors.txt", "0 0 0 background\n9 9 9 red car")
    source = read_masks(at(tmp_path))
    assert source.classes == ("background", "red car") and load(source).each("mask") == [[[0, 1]]]


CAMVID = [
    ((128, 128, 128), "Sky", "Sky"),
    ((64, 192, 0), "Wall", "Building"),
    ((128, 0, 192), "LaneMkgsDriv", "Road"),
    ((192, 128, 192), "Truck_Bus", "Car"),
    ((192, 128, 64), "Child", "Pedestrian"),
    ((0, 0, 0), "", ""),
]
FRAMES = {
    "train": ["0001TP_008520", "0006R0_f00930", "0016E5_07920", "0016E5_08190"],
    "validation": ["0016E5_07959", "0016E5_08159"],
    "test": ["0001TP_008550", "Seq05VD_f00000"],
}


@pytest.mark.parametrize("seed", range(4))
def test_camvid_in_colour(tmp_path, seed):
    random, picked, all_classes = np.random.default_rng(seed), {}, bool(seed % 2)
    for name in (name for names in FRAMES.values() for name in names):
        picked[name] = random.integers(0, len(CAMVID), (20, 20))
        mask = np.uint8([color for color, *_ in CAMVID])[picked[name]]
        mask[0, 0], picked[name][0, 0] = (1, 2, 3), -1
        write(tmp_path / f"701_StillsRaw_full/{name}.png", flat(0, 20, 20))
        write(tmp_path / f"{'LabeledApproved_full/' * (seed < 2)}{name}_L.png", encode(mask))
    source = read_masks(at(tmp_path, format="camvid", format_options={"all_classes": all_classes}))
    assert len(source.classes) == (31 if all_classes else 11)
    names = np.array([each[1 if all_classes else 2] for each in CAMVID])
    for split, frames in FRAMES.items():
        found = np.array([*source.classes, ""])[np.array(load(source, split).each("mask"))]
        assert np.array_equal(found, names[np.array([picked[name] for name in frames])])


def test_camvid_refuses_a_mask_of_other_colours(tmp_path):
    write(tmp_path / "701_StillsRaw_full/a.png", flat())
    write(tmp_path / "LabeledApproved_full/a_L.png", flat(7))
    assert "(7, 7, 7) is not in the colour table" in load(read_masks(at(tmp_path))).problems[0]
    write(tmp_path / "label_colors.txt", "128 128 128\tSky\n0 0 0\t\tVoid\n7 7 7\tSnow")
    with pytest.raises(UserError, match=r"'Snow' with the colour \(7, 7, 7\) is not one of CamVid's"):
        read_masks(at(tmp_path))


def test_camvid_by_index(tmp_path):
    for split in ("train", "val"):
        write(tmp_path / f"{split}/0001TP_006690.png", flat(0, 3, 1))
        write(tmp_path / f"{split}annot/0001TP_006690.png", encode(np.uint8([[0, 10, 11]])))
    source = read_masks(at(tmp_path))
    assert source.classes[10] == "Bicyclist" and load(source, "validation").each("mask") == [[[0, 10, -1]]]
