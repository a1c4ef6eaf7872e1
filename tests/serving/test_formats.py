import json
import subprocess
import sys
import types

import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from PIL import Image

import official_ext
from official_ext.serving.shipped_formats import Onnx, OnnxOptions
from official_ext.training import remote, trained
from tests.serving import helpers

OPS = schema.BuiltinOperator


def tflite_model(folder):
    model = schema.ModelT.InitFromPackedBuf((folder / "model.tflite").read_bytes())
    return model, [max(code.builtinCode, code.deprecatedBuiltinCode) for code in model.operatorCodes]


def unseen_batches(metadata):
    """Sizes that no check has seen, one of them more than twice the network's."""
    if metadata["raster"] is None:
        return [np.stack([helpers.blocks(*size, seed) for seed in range(3)]) for size in ((21, 50), (203, 141))]
    rng, statistics = np.random.default_rng(0), metadata["statistics"]
    batches = [
        rng.normal(statistics["band_mean"], statistics["band_deviation"], (3, *size, 13)).astype(np.float32)
        for size in ((3, 7), (45, 38))
    ]
    batches[1][:, 5:9, 5:9, 2] = np.nan
    return batches


def assert_agree(expected, found, size):
    assert {name: value.shape for name, value in found.items()} == {k: v.shape for k, v in expected.items()}
    if "detection_boxes" in expected:
        np.testing.assert_array_equal(found["num_detections"], expected["num_detections"])
        np.testing.assert_allclose(found["detection_scores"], expected["detection_scores"], rtol=1e-4)
        # Scores this close may swap places, so each box looks for its twin.
        pixels = np.abs(expected["detection_boxes"][:, :, None] - found["detection_boxes"][:, None]) * [*size, *size]
        same_class = expected["detection_classes"][:, :, None] == found["detection_classes"][:, None]
        assert expected["num_detections"].min() > 0
        assert ((pixels.max(axis=3) < 1) & same_class).any(axis=2).mean() >= 0.9
        return
    np.testing.assert_allclose(found["logits"], expected["logits"], atol=1e-4)
    key = "mask" if "mask" in expected else "classes"
    assert (found[key] == expected[key]).mean() >= 0.999


def test_onnx_resizes_between_any_fixed_sizes(tmp_path):
    sizes = [(side, side + 1) for side in range(1, 48)]
    spec = tf.TensorSpec([None, 3, 6, 2], name="inputs")
    resized = tf.function(lambda inputs: {f"to_{size[0]}": tf.image.resize(inputs, size) for size in sizes})
    Onnx().write(
        types.SimpleNamespace(function=lambda: resized, spec=lambda: spec, metadata={}),
        tmp_path / "model.onnx",
        OnnxOptions(opset=17),
    )
    maps = np.random.default_rng(0).random((2, 3, 6, 2), np.float32)
    found = Onnx().load(tmp_path / "model.onnx")(maps)
    for name, expected in resized(maps).items():
        np.testing.assert_allclose(found[name], expected, atol=1e-5, err_msg=name)


@pytest.mark.parametrize(
    "experiment", ["vgg16_custom", "icnet_pets", "yolo_custom", "fcn_land_cover", "classify", "segment", "detect"]
)
def test_formats_agree_on_any_batch_and_size(experiment, exported, tiny_run):
    run = official_ext.load_model(tiny_run(experiment))
    models = [official_ext.load_model(exported(experiment, form)) for form in ("onnx", "tflite")]
    for batch in unseen_batches(run.metadata):
        for model in models:
            assert_agree(run.run_batch(batch), model.run_batch(batch), batch.shape[1:3])
    helpers.assert_same_in_openvino(exported(experiment, "onnx"), batch[:2])
    assert OPS.CUSTOM not in tflite_model(exported(experiment, "tflite"))[1]
    assert [model.metadata["input"]["shape"][:3] for model in models] == [[None, None, None], [1, None, None]]
    assert [bool(model.metadata["limits"]) for model in models] == [False, True]


@pytest.mark.slow
@pytest.mark.parametrize("form", ["onnx", "tflite"])
def test_the_transposed_convolution_takes_any_size(form, reference_fcn, tmp_path):
    run = official_ext.load_model(reference_fcn)
    model = official_ext.load_model(official_ext.export(reference_fcn, export_dir=tmp_path, format=form).export_dir)
    for batch in unseen_batches(run.metadata):
        assert_agree(run.run_batch(batch), model.run_batch(batch), batch.shape[1:3])


def test_int8_leaves_the_bands_and_the_output_layer_in_float(tiny_run, tmp_path):
    run = tiny_run("fcn_land_cover")
    check = official_ext.export(run, export_dir=tmp_path, format="tflite", quantize="int8").check
    model, codes = tflite_model(tmp_path)
    graph = model.subgraphs[0]
    types = [(codes[op.opcodeIndex], graph.tensors[op.outputs[0]].type) for op in graph.operators]
    *hidden, last = [kind for code, kind in types if code == OPS.CONV_2D]
    assert (set(hidden), last) == ({schema.TensorType.INT8}, schema.TensorType.FLOAT32)
    assert {kind for code, kind in types if code in (OPS.ABS, OPS.SUB)} == {schema.TensorType.FLOAT32}
    assert check.max_difference["logits"] > 1e-4 and check.equal_share["mask"] > 0.9
    assert check.score["evaluated"] == pytest.approx(official_ext.evaluate(run).metrics["mean_iou"])
    exact, quantized = official_ext.load_model(run), official_ext.load_model(tmp_path)
    data = trained.load(remote.open_run(run))
    data.open_data()
    for height, width in ((3, 7), (64, 19)):
        bands = np.vstack([example["image"] for example in data.task.dataset["validation"].sample(2)])
        logits = [each(bands[:height, :width])["logits"].ravel() for each in (exact, quantized)]
        assert np.corrcoef(logits)[0, 1] > 0.95
    assert json.loads((tmp_path / "metadata.json").read_text())["check"]["score"] == check.score


def test_float16_stores_half_precision_weights(tiny_run, tmp_path):
    check = official_ext.export(
        tiny_run("fcn_land_cover"), export_dir=tmp_path, format="tflite", quantize="float16"
    ).check
    assert schema.TensorType.FLOAT16 in {tensor.type for tensor in tflite_model(tmp_path)[0].subgraphs[0].tensors}
    assert 0 < check.max_difference["logits"] < 0.1


def test_the_saved_model_holds_only_the_weights(exported, tiny_run):
    def count(checkpoint, root):
        return sum(np.prod(shape) for name, shape in tf.train.list_variables(str(checkpoint)) if name.startswith(root))

    saved = exported("icnet_pets", "saved_model") / "saved_model/variables/variables"
    assert count(saved, "") - count(saved, "_CHECKPOINTABLE") == count(tiny_run("icnet_pets"), "ema/")


def test_the_saved_model_needs_only_tensorflow(exported):
    script = (
        "import sys, tensorflow as tf; model = tf.saved_model.load(sys.argv[1]);"
        " mask = model.signatures['serving_default'](inputs=tf.zeros([3, 17, 40, 3], tf.uint8))['mask'];"
        " assert mask.shape == [3, 17, 40] and 'official_ext' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, exported("icnet_pets", "saved_model") / "saved_model"], check=True)


def test_image_bytes_turns_photographs_upright_and_takes_mixed_sizes(exported):
    folder = exported("icnet_pets", "saved_model")
    saved, model = (
        tf.saved_model.load(str(folder / "saved_model")),
        official_ext.load_model(exported("icnet_pets", "onnx")),
    )
    upright, other = helpers.blocks(40, 20), helpers.blocks(24, 30, seed=1)
    files = [
        helpers.encoded(Image.fromarray(np.rot90(upright)), "PNG", 6),
        helpers.encoded(Image.fromarray(other), "PNG"),
    ]
    outputs = saved.signatures["image_bytes"](inputs=tf.constant(files))
    np.testing.assert_allclose(outputs["logits"][0, :, :20], model(upright)["logits"], atol=1e-4)
    np.testing.assert_allclose(outputs["logits"][1, :24], model(other)["logits"], atol=1e-4)
    mask = outputs["mask"].numpy()
    assert mask.shape == (2, 40, 30) and (mask[0, :, 20:] == -1).all() and (mask[1, 24:] == -1).all()


@pytest.mark.parametrize("form", ["onnx", "tflite"])
def test_predict_starts_without_tensorflow(form, exported, tmp_path):
    scene = helpers.write_raster(tmp_path / "scene.tif", np.full((9, 9, 13), 2000, np.int16))
    script = (
        "import sys; from official_ext.cli import dispatch;"
        " sys.exit(dispatch.main(sys.argv[1:]) or 'tensorflow' in sys.modules)"
    )
    arguments = ["predict", exported("fcn_land_cover", form), scene, f"--output={tmp_path / 'out'}"]
    subprocess.run([sys.executable, "-c", script, *arguments], check=True)
    assert helpers.read_raster(tmp_path / "out/scene.tif").shape == (9, 9)
