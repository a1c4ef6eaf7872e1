"""The best threshold, from validation to an export and `predict`."""

import csv
import json

import numpy as np
import pytest
from PIL import Image

import official_ext
from official_ext import kinds
from official_ext.cli import main
from official_ext.kinds import stored
from official_ext.serving.predictor import Predictor
from official_ext.training import remote, trained
from tests.tasks.test_thresholds import counted


def model_giving(kind, outputs, **metadata):
    described = {"classes": ["a", "b"], "raster": None, "network_input_size": None, "outputs": dict.fromkeys(outputs)}
    batched = {name: np.array(value)[None] for name, value in outputs.items()}
    return Predictor(lambda _: batched, {**described, **stored.describe([kind], [kind]), **metadata})


@pytest.fixture
def photo(tmp_path):
    Image.new("RGB", (3, 1)).save(tmp_path / "photo.png")
    return tmp_path / "photo.png"


BOXES = {"detection_boxes": [[0, 0, 1, 1.0]] * 3, "detection_scores": [0.9, 0.45, 0.3], "detection_classes": [0, 1, 0]}
MASK = {"mask": [[1, 0, 0]], "foreground_probability": [[0.9, 0.45, 0.3]]}


def test_it_cuts_boxes_masks_and_labels(photo, tmp_path, capsys):
    labels = {"probs": [0.3, 0.45], "labels": [0, 0]}
    for kind, outputs in ((kinds.Boxes(), BOXES), (kinds.Mask(), MASK), (kinds.MultiLabel(), labels)):
        official_ext.predict(model_giving(kind, outputs, best_threshold=0.4), photo, tmp_path / "out", min_score="best")
    assert [row["score"] for row in json.loads((tmp_path / "out/predictions.json").read_text())] == [0.9, 0.45]
    assert np.array(Image.open(tmp_path / "out/photo.png")).tolist() == [[1, 1, 0]]
    assert next(csv.DictReader((tmp_path / "out/predictions.csv").read_text().splitlines()))["labels"] == "b"
    assert "no effect" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("kind", "outputs", "value", "message"),
    [
        (kinds.Boxes(), BOXES, "best", "no best threshold is stored.* as --min_score"),
        (kinds.Mask(), MASK, "best", "no best threshold is stored.* as task.threshold"),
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
    assert scores["best_f1"] >= scores["f1"]
    with pytest.raises(official_ext.UserError, match="both set the threshold"):
        official_ext.predict(run, photo, tmp_path / "out", min_score="best", params_override="task.threshold=0.3")
    official_ext.export(run, export_dir=tmp_path / "export")
    assert json.loads((tmp_path / "export/metadata.json").read_text())["best_threshold"] == scores["best_threshold"] > 0
    assert main(["predict", str(tmp_path / "export"), str(photo), f"--output={tmp_path}/out", "--min_score=best"]) == 0
    assert f"best threshold, {scores['best_threshold']}" in capsys.readouterr().err


def test_a_detectors_export_has_evals_precision_and_recall_at_its_threshold(detector, tmp_path):
    run, override = detector("detect"), "task.nms.max_detections=1"
    scores = official_ext.evaluate(run, params_override=override, output=tmp_path / "scored").metrics
    official_ext.export(run, export_dir=tmp_path / "export", params_override=override)
    served, model = official_ext.load_model(tmp_path / "export"), trained.load(remote.open_run(run))
    assert served.metadata["best_threshold"] == scores["best_threshold"] != model.scores()["best_threshold"]
    model.open_data()
    images = [(each, served(each["image"])) for each in model.task.dataset["validation"].sample(5)]
    right, false, missed = sum(counted(images, scores["best_threshold"]).values())
    assert (scores["precision"], scores["recall"]) == (right / (right + false), right / (right + missed))
    rows = list(csv.DictReader((tmp_path / "scored/examples.csv").read_text().splitlines()))
    assert [sum(int(row[name]) for row in rows) for name in ("right", "false", "missed")] == [right, false, missed]
    page = official_ext.report(run, output=tmp_path / "report.html").read_text()
    assert f"confidence of <b>{model.scores()['best_threshold']}</b>" in page and "(missed)" in page
