"""COCO JSON, as converters and tools write it."""

import json

import pytest

from tests.data.readers import tool_exports as tools
from tests.data.readers.tool_exports import BOX, CORNERS, HEIGHT, PLAIN, WIDTH, files, image, objects
from tests.data.readers.writers import at, load, of_format, read_boxes, write

MASK = {**PLAIN, "iscrowd": 1, "segmentation": {"counts": [0, WIDTH * HEIGHT], "size": [HEIGHT, WIDTH]}}


@pytest.mark.parametrize("proof", ["area", "segmentation"])
def test_coco_corners_are_proven_by_an_area_or_an_outline(tmp_path, proof):
    def proofs(x0, y0, x1, y1):
        return {"area": (x1 - x0) * (y1 - y0), "segmentation": [[x0, y0, x1, y0, x1, y1]]}

    for split, items in {
        "train": [{"bbox": box, proof: proofs(*box)[proof]} for box in CORNERS],
        "val": [{"bbox": CORNERS[0]}],
    }.items():
        image(tmp_path / split / "a.jpg")
        write(tmp_path / split / "_annotations.coco.json", json.dumps(tools.coco_document(items)))
    source = read_boxes(at(tmp_path))
    assert objects(source) == [[("ant", *box) for box in CORNERS]] and "holds corners" in source.warnings[0]
    assert objects(source, "validation") == [[("ant", *CORNERS[0])]]


@pytest.mark.parametrize(
    ("annotations", "crowds"),
    [
        ([PLAIN, PLAIN, {**MASK, "attributes": {"occluded": False}}], [False] * 3),
        ([{**MASK, "attributes": {"occluded": False, "is_crowd": True}}], [True]),
        ([PLAIN, MASK, MASK], [False] * 3),
        ([PLAIN, MASK], [False, True]),
        ([{**PLAIN, "iscrowd": 1}], [True]),
    ],
    ids=["cvat", "cvat's own crowd", "a script", "coco", "a box"],
)
def test_masks_that_are_marked_as_crowds(tmp_path, annotations, crowds):
    distinct = [{**item, "category_id": number} for number, item in enumerate(annotations, 1)]
    request = files(tmp_path, {"x.json": tools.coco_document(distinct)})
    assert load(read_boxes(request)).each("is_crowd") == [crowds]
    assert load(read_boxes(of_format(2, tmp_path))).each("is_crowd") == [["iscrowd" in item for item in annotations]]


def test_coco_ids_with_no_categories_are_the_classes(tmp_path):
    assert objects(read_boxes(files(tmp_path, {"x.json": tools.coco_document([PLAIN], ())}))) == [[("1", *BOX)]]
