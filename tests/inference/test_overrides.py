import json

import numpy as np
import pytest
import yaml

import official_ext
from official_ext.cli import dispatch
from tests.serving.helpers import blocks

IMAGE = blocks(60, 80)


def test_an_export_and_a_run_honour_the_same_suppression(tiny_run, tmp_path):
    # Across classes, a demoted box keeps its row, so the first three of ten need not be those of a limit of three.
    run, by_class = tiny_run("yolo_custom"), "task.nms.across_classes=false"
    given = f"{by_class},task.nms.max_detections=3,task.nms={{min_score: 0, vote_threshold: null}}"
    command = ["export", str(run), "--format=onnx", f"--export_dir={tmp_path}", f"--params_override={given}"]
    assert dispatch.main(command) == 0
    usual = official_ext.load_model(run, params_override=by_class)(IMAGE, min_score=0)
    for source in (run, tmp_path):
        found = official_ext.load_model(source, params_override=given)(IMAGE, min_score=0)
        assert len(usual["detection_scores"]) == 10
        np.testing.assert_allclose(found["detection_scores"], usual["detection_scores"][:3], atol=1e-5)
    metadata = json.loads((tmp_path / "metadata.json").read_text())
    assert metadata["inference_settings"]["task.nms.max_detections"] == 3
    assert yaml.safe_load((tmp_path / "params.yaml").read_text())["task"]["nms"]["max_detections"] == 3
    with pytest.raises(official_ext.UserError, match=r"has task\.nms\.max_detections=3 built in.*`export`"):
        official_ext.load_model(tmp_path, params_override="task.nms.max_detections=4")


def test_a_binary_masks_threshold_moves(tiny_run):
    model = official_ext.load_model(tiny_run("icnet_binary"), params_override={"task": {"threshold": 0.0}})
    outputs = model(IMAGE)
    assert outputs["mask"].all() and outputs["foreground_probability"].min() < 0.5


@pytest.mark.parametrize(
    ("experiment", "given", "message"),
    [
        ("yolo_custom", "task.model.neck_blocks=2", r"neck_blocks cannot be changed.*task\.nms\.iou_threshold"),
        ("yolo_custom", "task.nms.iou_threshold=7", r"task\.nms\.iou_threshold: 7.* too large"),
        ("icnet_pets", "task.threshold=0.3", r"task\.threshold cannot be changed.*These can: task\.data\."),
    ],
)
def test_other_overrides_are_refused_by_name(experiment, given, message, tiny_run, tmp_path):
    with pytest.raises(official_ext.UserError, match=message):
        official_ext.load_model(tiny_run(experiment), params_override=given)
    with pytest.raises(official_ext.UserError, match=message):
        official_ext.export(tiny_run(experiment), export_dir=tmp_path / "export", params_override=given)
    assert not list(tmp_path.iterdir())


def test_an_export_says_that_it_reads_no_file(tiny_run, tmp_path):
    with pytest.raises(official_ext.UserError, match=r"cannot honour task\.scale"):
        official_ext.export(tiny_run("fcn_land_cover"), export_dir=tmp_path, params_override="task.scale=2")
