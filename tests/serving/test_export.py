import json
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import tensorflow as tf

import official_ext
from official_ext.api import experiments
from official_ext.cli import dispatch
from official_ext.serving import shipped_formats
from official_ext.serving.checking import ExportCheckError
from official_ext.tasks.land_cover.task import LandCoverTask
from official_ext.training import remote, trained
from tests import tiny
from tests.serving import helpers
from tests.serving.helpers import contents

OWN_TASK = Path(__file__).parents[2] / "experiments/own_task/task.py"
GARDEN_TASK = Path(__file__).with_name("garden_task.py")


@pytest.fixture
def run(tiny_run, tmp_path):
    return shutil.copytree(tiny_run("fcn_land_cover"), tmp_path / "run")


def test_the_verb_writes_beside_the_run_and_prints_the_check(run, capsys):
    assert dispatch.main(["export", str(run), "--format=onnx", "--options=opset=15", "--max_score_drop=1"]) == 0
    printed = capsys.readouterr()
    assert onnx.load(run / "export-onnx/model.onnx").opset_import[0].version == 15
    assert "--max_score_drop has no effect" in printed.err
    assert "onnxruntime against the evaluated model, on 5 validation examples" in printed.out
    assert set(contents(run / "export-onnx")) == {"model.onnx", "params.yaml", "metadata.json"}
    metadata = json.loads((run / "export-onnx/metadata.json").read_text())
    assert metadata["margin"] == trained.load(remote.open_run(run)).model.margin
    assert metadata["check"]["max_difference"]["logits"] < 1e-4
    assert metadata["check"]["score"]["evaluated"] == pytest.approx(official_ext.evaluate(run).metrics["mean_iou"])


def test_serving_that_departs_from_evaluation_fails_and_keeps_the_earlier_export(run, exported, tmp_path, monkeypatch):
    shutil.copytree(exported("fcn_land_cover", "onnx"), tmp_path / "earlier")
    before, serve = contents(tmp_path), LandCoverTask.serve
    monkeypatch.setattr(LandCoverTask, "serve", lambda task, model, images: serve(task, model, images * 1.05))
    for name in ("earlier", "new/folder"):
        with pytest.raises(ExportCheckError, match="logits differs"):
            official_ext.export(run, export_dir=tmp_path / name)
    assert contents(tmp_path) == before


def test_a_conversion_that_lets_gaps_spread_fails(run, monkeypatch):
    monkeypatch.setattr(shipped_formats, "_keep_selects", lambda _, nodes: nodes)
    with pytest.raises(ExportCheckError, match="on a raster with gaps"):
        official_ext.export(run, format="onnx")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "mean_iou goes from"),
        ({"trainer.best_checkpoint_eval_metric": "validation_loss"}, "mean_iou goes from"),
        ({"task.data.path": "gone"}, "no score to compare, and mask changes"),
    ],
)
def test_a_quantised_model_that_scores_worse_fails(settings, message, run, monkeypatch):
    def load(path):
        model = official_ext.load_model(run).run_batch
        return lambda images: {**model(images), "mask": np.zeros(images.shape[:3], np.int32)}

    config = trained.stored_config(remote.open_run(run), overrides=[settings])
    (run / "params.yaml").write_text(experiments.config_as_yaml(config))
    monkeypatch.setattr(shipped_formats.Tflite, "write", lambda self, graph, path, *_: path.touch())
    monkeypatch.setattr(shipped_formats.Tflite, "load", staticmethod(load))
    with pytest.raises(ExportCheckError, match=message):
        official_ext.export(run, format="tflite", quantize="float16", max_score_drop=0)


def test_without_the_data_the_check_is_on_generated_inputs(run, tmp_path):
    params = run / "params.yaml"
    params.write_text(params.read_text().replace("path: demo", f"path: {tmp_path / 'gone'}"))
    with helpers.warnings_logged() as warnings:
        check = official_ext.export(run).check
    assert (check.inputs, check.score) == ("generated", None) and "generated inputs" in warnings[-1]
    with pytest.raises(official_ext.UserError, match="int8 is calibrated on data"):
        official_ext.export(run, format="tflite", quantize="int8")
    with pytest.raises(official_ext.UserError, match="mistyped"):
        official_ext.export(run, data=tmp_path / "mistyped")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--format=onxx"], "Did you mean 'onnx'"),
        (["--quantize=int8"], "--format=tflite"),
        (["--format=tflite", "--quantize=int4"], "int8"),
        (["--format=onnx"], "pip install onnx tf2onnx onnxruntime"),
        (["--format=tflite"], "pip install ai-edge-litert"),
        (["--format=onnx", "--options=opst=15"], "Did you mean 'opset'"),
        (["--format=onnx", "--options=opset=99"], "too large"),
        (["--options=opset=15"], "saved_model format: opset: unknown key"),
        (["--max_score_drop=nan"], "must be 0 or more"),
        ([], "no run here"),
    ],
)
def test_wrong_arguments_and_missing_extras(flags, message, tmp_path, monkeypatch):
    for module in ("tf2onnx", "ai_edge_litert"):
        monkeypatch.setitem(sys.modules, module, None)
    with helpers.warnings_logged() as errors:
        assert dispatch.main(["export", str(tmp_path), *flags]) == 2
    assert message in errors[0]


def test_a_remote_export_replaces_an_earlier_one_and_predicts(run):
    helpers.place("ram://models/cover", "model.onnx", "old")
    official_ext.export(run, export_dir="ram://models/cover")
    assert [name.strip("/") for name in tf.io.gfile.listdir("ram://models")] == ["cover"]
    assert not tf.io.gfile.exists("ram://models/cover/model.onnx")
    bands = np.random.default_rng(0).uniform(0, 4000, (9, 9, 13))
    np.testing.assert_allclose(
        official_ext.load_model("ram://models/cover")(bands)["logits"],
        official_ext.load_model(run)(bands)["logits"],
        atol=1e-5,
    )


def test_overwrite_keeps_the_users_files_and_does_not_send_them_to_mlflow(run, tmp_path, monkeypatch):
    (export := tmp_path / "models").mkdir()
    for name in ("model.onnx", "private.txt"):
        (export / name).write_text("mine")
    sent = {}
    monkeypatch.setattr("official_ext.api.export.log_export", lambda *given: sent.update(contents(Path(given[2]))))
    command = ["export", str(run), "--format=onnx", f"--export_dir={export}"]
    assert (dispatch.main(command), dispatch.main([*command, "--overwrite"])) == (2, 0)
    assert contents(export) == {**sent, "private.txt": b"mine"} and "private.txt" not in sent
    assert official_ext.load_model(export).classes


def test_the_options_of_the_saved_model_and_of_int8_have_their_effect(tiny_run, run, tmp_path, monkeypatch):
    official_ext.export(tiny_run("vgg16_custom"), export_dir=tmp_path / "pixels", options={"image_bytes": False})
    assert list(tf.saved_model.load(str(tmp_path / "pixels/saved_model")).signatures) == ["serving_default"]
    with pytest.raises(official_ext.UserError, match="only for int8"):
        official_ext.export(run, format="tflite", options="calibration_examples=3")
    counts = []
    monkeypatch.setattr(
        shipped_formats,
        "_to_int8",
        lambda model, graph, count: counts.append(len([*graph.calibration(count)])) or model,
    )
    result = official_ext.export(run, format="tflite", options="quantize=int8,calibration_examples=3")
    assert counts == [3] and result.export_dir.endswith("export-tflite-int8")


def test_a_saved_model_in_a_path_with_glob_characters(run, tmp_path):
    export = tmp_path / "model [lr=0.1]" / "v*"
    official_ext.export(run, export_dir=export)
    scene = helpers.write_raster(tmp_path / "a.tif", np.random.default_rng(0).integers(1, 4000, (9, 9, 13), np.int16))
    official_ext.predict(export / "saved_model", scene, tmp_path / "out")
    np.testing.assert_array_equal(
        helpers.read_raster(tmp_path / "out/a.tif"), official_ext.load_model(run)(scene)["mask"]
    )


@pytest.mark.parametrize("form", ["saved_model", "onnx", "tflite"])
def test_a_full_disk_is_named_and_keeps_the_earlier_export(form, run, exported, tmp_path):
    export = shutil.copytree(exported("fcn_land_cover", form), tmp_path / "export")
    before, largest = contents(tmp_path), max(path.stat().st_size for path in export.rglob("*"))
    with helpers.warnings_logged() as errors, helpers.files_of_at_most(largest * 3 // 4):
        assert dispatch.main(["export", str(run), f"--format={form}", f"--export_dir={export}"]) == 1
    assert f"File too large: '{export}'" in errors[-1] and "Traceback" not in errors[-1]
    assert contents(tmp_path) == before


@pytest.mark.slow
def test_outputs_of_an_unknown_kind_are_served_without_the_tasks_code(tmp_path):
    overrides = "trainer.train_steps=1,task.data.demo_examples=8,task.filters=2,tracking.report=false"
    official_ext.train("own_task", model_dir=tmp_path / "run", params_override=overrides, imports=OWN_TASK)
    export = Path(official_ext.export(tmp_path / "run", format="onnx").export_dir)
    (export / "params.yaml").unlink()  # Nothing now says how to build the task.
    image = helpers.save(tmp_path / "dot.png", helpers.blocks(60, 80))
    official_ext.predict(export, image, tmp_path / "out")
    expected = official_ext.load_model(tmp_path / "run")(image)["point"]
    rows = json.loads((tmp_path / "out/predictions.json").read_text())
    assert rows == [{"file_name": "dot.png", "point": pytest.approx(expected, abs=1e-3)}]


@pytest.mark.slow
def test_a_model_garden_task_exports_its_bare_model(tmp_path):
    official_ext.train("test_bare", model_dir=tmp_path, imports=GARDEN_TASK, params_override="tracking.report=false")
    assert official_ext.export(tmp_path).check.num_examples == 3
    bias, kernel = (value for _, value in sorted(tiny.tensors(tmp_path, "model/").items()))
    features = np.float32([[1, 2, 3]])
    outputs = shipped_formats.SavedModel().load(tmp_path / "export/saved_model")(features)
    np.testing.assert_allclose(outputs["outputs"], features @ kernel + bias, rtol=1e-6)
    with pytest.raises(official_ext.UserError, match="no `serve`"):
        official_ext.load_model(tmp_path / "export")
