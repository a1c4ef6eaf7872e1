"""Public data sets, in their own layouts, against their published counts."""

import tarfile

import numpy as np
import pytest
from pycocotools.coco import COCO

from official_ext.data.readers.parsers import mask_decoder
from tests.data.readers.writers import at, load, read_boxes, read_classes, read_masks, read_rasters, write


def counts(source):
    return {name: sum(1 for _ in split.items()) for name, split in source.splits.items()}


@pytest.mark.parametrize(
    ("reader", "folder", "expected", "classes"),
    [
        (read_masks, "oxford_pet", {"train": 300, "test": 298}, 3),
        (
            lambda request: read_masks(request, mask_decoder.MaskOptions(binary=True)),
            "roads",
            {"train": 64, "validation": 16},
            2,
        ),
        (read_classes, "flowers", {"train": 72, "validation": 24}, 6),
        (read_boxes, "bccd", {"train": 205, "validation": 87}, 3),
        (read_boxes, "coco_json", {"train": 50, "validation": 50}, 80),
        (read_boxes, "coco_yolo", {"train": 22, "validation": 11}, 80),
        (read_rasters, "land_cover", {"train": 3275, "validation": 325}, 0),
        (read_rasters, "sentinel2_flood", {"train": 64}, 0),
    ],
)
def test_counts(shared_data, reader, folder, expected, classes):
    source = reader(at(shared_data / folder))
    assert counts(source) == expected and len(source.classes or ()) == classes and not source.problems


def test_cifar(shared_data, tmp_path):
    with tarfile.open(shared_data / "cifar10.tar.gz") as archive:
        for member in archive:
            path = tmp_path / member.name
            if member.isfile():
                write(path, b"")
    source = read_classes(at(tmp_path))
    assert counts(source) == {"train": 10_000, "test": 2_000} and len(source.classes) == 10


def test_coco_boxes_are_those_of_pycocotools(shared_data):
    truth = COCO(shared_data / "coco_json/annotations/instances_val2017.json")
    source = read_boxes(at(shared_data / "coco_json"))
    examples = load(source, "validation").examples
    for example, image_id in zip(examples, sorted(truth.imgs), strict=True):
        expected = truth.imgToAnns[image_id]
        top, left, bottom, right = (example["boxes"] * (example["image"].shape[:2] * 2)).T
        boxes = np.stack([left, top, right - left, bottom - top], axis=1)
        np.testing.assert_allclose(boxes, np.reshape([a["bbox"] for a in expected], (-1, 4)), atol=0.02)
        np.testing.assert_allclose(example["area"], [a["area"] for a in expected], rtol=1e-6)
        assert [source.class_ids[index] for index in example["classes"]] == [a["category_id"] for a in expected]
    assert sum(example["is_crowd"].sum() for example in examples) == 5


def test_the_known_oddities_are_counted(shared_data):
    bccd = load(read_boxes(at(shared_data / "bccd")), "validation")
    assert bccd.notes == {"boxes with no area, dropped": 1} and not bccd.problems
    yolo = load(read_boxes(at(shared_data / "coco_yolo")))
    assert yolo.notes["images with no label file, taken to hold no objects"] == 2 and not yolo.problems
    roads = load(read_masks(at(shared_data / "roads"), mask_decoder.MaskOptions(binary=True)), "validation")
    assert roads.notes == {"masks with soft edges, cut at half": 16}
    flood = load(read_rasters(at(shared_data / "sentinel2_flood")))
    assert np.unique(flood.each("mask")).tolist() == [-1, 0, 1]
