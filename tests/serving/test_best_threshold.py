"""The best threshold, from validation to an export and `predict`."""

import csv
import json

import numpy as np
import pytest
from PIL import Image

import official_ext
from official_ext import kinds
from official_ext.cli import main
from official_ext.inference.predictor import Predictor
from official_ext.kinds import dispatch
from official_ext.training import remote, trained
from tests.tasks.test_thresholds import counted


def model_giving(kind, outputs, **metadata):
    described = {"classes": ["a", "b"], "raster": None, "network_input_size": None, "outputs": dict.fromkeys(outputs)}
    batched = {name: np.array(value)[None] for name, value in outputs.items()}
    return Predictor(lambda _: batched, {**described, **dispatch.describe([kind], [kind]), **metadata})


@pytest.fixture
def photo(tmp_path):
    Image.new("RGB", (3, 1)).save(tmp_path / "photo.png")
    return tmp_path / "photo.png"


BOXES = {"detection_boxes": [[0, 0, 1, 1.0]] * 3, "detection_scores": [0.9, 0.45, 0.3], "detection_classes": [0, 1, 0]}
MASK = {"mask": [[1, 0, 0]], "foreground_probability": [[0.9, 0.45, 0.3]]}


def test_it_cuts_boxes_masks_and_labels(photo, tmp_path, capsys):
    labels = {"probs": [0.3, 0.45], "labels": [0, 0]}
    for kind, outputs in ((kinds.Boxes(), BOXES), (kinds.Mask(), MASK), (kinds.MultiLabel(), labels)):
        official_ext.predict(model_giving(kind, outputs, best_threshold=0.4), photo, tmp_path / "out")
    assert [row["score"] for row in json.loads((tmp_path / "out/predictions.json").read_text())] == [0.9, 0.45]
    assert np.array(Image.open(tmp_path / "out/photo.png")).tolist() == [[1, 1, 0]]
    assert next(csv.DictReader((tmp_path / "out/predictions.csv").read_text().splitlines()))["labels"] == "b"
    assert "no effect" not in capsys.readouterr().err


def test_a_call_leaves_out_what_predict_does(photo):
    outputs = {**BOXES, "num_detections": 3}
    model = model_giving(kinds.Boxes(), outputs, best_threshold=0.4)
    assert (model(photo)["detection_scores"].tolist(), model([photo])[0]["num_detections"]) == ([0.9, 0.45, 0], 2)
    assert [model(photo, min_score=each)["num_detections"] for each in (0, 0.5)] == [3, 1]
    assert model_giving(kinds.Boxes(), outputs)(photo)["num_detections"] == 3


def test_counts_has_a_row_for_every_image_and_frame(photo, tmp_path):
    frames = [Image.new("RGB", (8, 8), color) for color in ("red", "blue")]
    frames[0].save(tmp_path / "clip.gif", save_all=True, append_images=frames[1:])
    model = model_giving(kinds.Boxes(), BOXES, classes=["a", "total"], best_threshold=0.4)
    official_ext.predict(model, tmp_path / "clip.gif", tmp_path / "out", batch_size=1, pictures=False)
    official_ext.predict(model, photo, tmp_path / "out", min_score=0.95)
    assert (tmp_path / "out/counts.csv").read_text().splitlines() == [
        "file_name,frame,total,a,total (class)",
        "clip.gif,0,2,1,1",
        "clip.gif,1,2,1,1",
        "photo.png,,0,0,0",
    ]


@pytest.mark.parametrize(
    ("kind", "outputs", "value", "message"),
    [
        (kinds.Boxes(), BOXES, "best", "no best threshold is stored.* as --min_score"),
        (kinds.Mask(), {"mask": [[1, 0, 0]]}, "best", "this model has no threshold"),
        (kinds.Boxes(), BOXES, "good", "from 0 to 1, or `best`"),
    ],
)
def test_a_model_without_one_says_why(kind, outputs, value, message, photo, tmp_path):
    with pytest.raises(official_ext.UserError, match=message):
        official_ext.predict(model_giving(kind, outputs), photo, tmp_path / "out", min_score=value)
    assert not (tmp_path / "out").exists()


def test_a_runs_threshold_is_in_eval_its_export_and_predict(tiny_run, photo, tmp_path, capsys):
    run = tiny_run("icnet_binary")
    capsys.readouterr()
    assert main(["eval", str(run), "--json"]) == 0
    scores = json.loads(capsys.readouterr().out)
    logged = trained.load(remote.open_run(run)).scores()
    assert scores["min_score"] == logged["best_threshold"] and scores["f1"] == pytest.approx(logged["best_f1"])
    assert [scores[name] for name in ("f1", "mean_iou")] == pytest.approx([logged["f1"], logged["mean_iou"]])
    assert main(["eval", str(run), "--json", "--min_score=0"]) == 0
    assert json.loads(capsys.readouterr().out)["recall"] == 1
    assert official_ext.load_model(run, params_override="task.threshold=0.5").min_score == 0.5
    with pytest.raises(official_ext.UserError, match="both set the threshold"):
        official_ext.predict(run, photo, tmp_path / "out", min_score="best", params_override="task.threshold=0.3")
    official_ext.export(run, export_dir=tmp_path / "export")
    assert json.loads((tmp_path / "export/metadata.json").read_text())["best_threshold"] == scores["best_threshold"] > 0
    assert main(["predict", str(tmp_path / "export"), str(photo), f"--output={tmp_path}/out"]) == 0
    served = official_ext.load_model(tmp_path / "export")
    assert served.metadata["inference_settings"]["task.threshold"] == scores["best_threshold"]
    found = served(np.random.default_rng(0).integers(0, 256, (40, 40, 3), np.uint8))
    np.testing.assert_array_equal(found["mask"], found["foreground_probability"] > scores["best_threshold"])
    assert f"best threshold, {scores['best_threshold']}" in capsys.readouterr().err


def test_a_detectors_export_has_evals_precision_and_recall_at_its_threshold(detector, tmp_path):
    run, override = detector("detect"), "task.nms.max_detections=1"
    scores = official_ext.evaluate(run, params_override=override, output=tmp_path / "scored").metrics
    official_ext.export(run, export_dir=tmp_path / "export", params_override=override)
    served, model = official_ext.load_model(tmp_path / "export"), trained.load(remote.open_run(run))
    assert served.metadata["best_threshold"] == scores["best_threshold"] != model.scores()["best_threshold"]
    model.open_data()
    images = [(each, served(each["image"], min_score=0)) for each in model.task.dataset["validation"].sample(5)]
    assert scores["min_score"] == model.scores()["best_threshold"]  # It is not tuned on what is scored.
    right, false, missed = sum(counted(images, scores["min_score"]).values())
    assert (scores["precision"], scores["recall"]) == (right / (right + false), right / (right + missed))
    rows = list(csv.DictReader((tmp_path / "scored/examples.csv").read_text().splitlines()))
    assert [sum(int(row[name]) for row in rows) for name in ("right", "false", "missed")] == [right, false, missed]
    page = official_ext.report(run, output=tmp_path / "report.html").read_text()
    assert f"confidence of <b>{model.scores()['best_threshold']}</b>" in page and "(missed)" in page
    assert f"score under {scores['min_score']} are left out" in page
