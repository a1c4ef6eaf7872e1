"""Label Studio's regions."""

import json

import pytest

from official_ext.common.errors import UserError
from tests.data.readers import tool_exports as tools
from tests.data.readers.tool_exports import CAT, OTHER, PERCENT, RESULT, SIZED, files, image, objects, one
from tests.data.readers.writers import at, of_format, read_boxes, write


@pytest.mark.parametrize(
    "task",
    [
        tools.studio_task([RESULT], "/data/local-files/?d=set%201/my%20cat%20(1).jpg"),
        tools.studio_task([RESULT], "http://localhost/bucket/my cat (1).jpg?signature=a.b"),
        tools.studio_task([RESULT], "/data/upload/3/0a1b2c3d-my_cat_1.jpg"),
        {
            "annotations": [
                {"result": [{"id": "r", "value": PERCENT}, {"id": "r", "value": {**PERCENT, "labels": ["cat"]}}]}
            ]
        },
        {"annotations": [{"result": [{**RESULT, "original_width": 800, "original_height": 500}]}]},
        {"annotations": [{"result": [RESULT], "updated_at": "2026-02"}, {"result": [OTHER], "updated_at": "2026-01"}]},
        {"annotations": [{"result": [RESULT], "ground_truth": True}, {"result": [OTHER], "updated_at": "2026-01"}]},
        {
            "annotations": [{"result": [RESULT]}, {"result": [], "was_cancelled": True}],
            "predictions": [{"result": [OTHER]}],
        },
        {"annotations": [], "predictions": [{"result": [RESULT], "score": 0.5}]},
        {
            "image": "my cat (1).jpg",
            "annotation_id": 1,
            "label": [{**RESULT["value"], "original_width": 80, "original_height": 50}],
        },
    ],
    ids=["local", "bucket", "upload", "labels apart", "resized", "latest", "truth", "cancelled", "predictions", "min"],
)
def test_label_studio_tasks(tmp_path, task):
    image(tmp_path / "photos/my cat (1).jpg")
    data = {} if "image" in task else {"data": {"picture": "my cat (1).jpg"}}
    write(tmp_path / "export.json", json.dumps([{**data, **task}]))
    assert objects(read_boxes(at(tmp_path))) == [CAT]


def test_a_label_studio_task_with_no_annotation_is_no_negative(tmp_path):
    image(tmp_path / "b.jpg")
    source = one(tmp_path, "x.json", [tools.studio_task([RESULT]), {"data": {"image": "b.jpg"}, "annotations": []}])
    assert objects(source) == [CAT] and "not yet annotated" in source.left_out[str(tmp_path / "b.jpg")]


def test_json_min_lists_a_region_under_each_control(tmp_path):
    task = {"image": "a.jpg", "annotation_id": 1, "rect": [SIZED], "label": [{**SIZED, "labels": ["cat"]}]}
    task["state"] = [{**SIZED, "choices": ["asleep"]}]
    assert objects(read_boxes(files(tmp_path, {"x.json": [task]}))) == [CAT]


def test_predictions_are_no_validation_labels(tmp_path):
    result = tools.studio_result("rectanglelabels", "cat", **SIZED)
    predicted = {"data": {"image": "a.jpg"}, "predictions": [{"result": [result]}]}
    exports = {"train/x.json": [tools.studio_task([result])], "val/x.json": [predicted]}
    with pytest.raises(UserError, match="only a model's predictions"):
        read_boxes(files(tmp_path, exports, ["train/a.jpg", "val/a.jpg"]))
    assert objects(read_boxes(of_format(2, tmp_path)), "validation") == [CAT]
