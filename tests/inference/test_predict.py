import csv
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from PIL import Image

import official_ext
from official_ext.cli import dispatch
from official_ext.inference import inputs
from tests.serving import helpers
from tests.serving.helpers import blocks, model_of, save

SEGMENTER = model_of(helpers.brightest_channel)


def solid(channel, size=(8, 8)):
    return np.broadcast_to(np.eye(3, dtype=np.uint8)[channel] * 255, (*size, 3))


def test_classes_go_to_a_csv_in_order_and_stay_text(tmp_path):
    batches = []

    def classify(images):
        batches.append(len(images))
        return helpers.mean_color(images)

    for name, channel, size in (("=a", 0, (8, 8)), ("b, é", 1, (9, 5)), ("c[1]", 2, (8, 8)), ("d", 0, (8, 8))):
        save(tmp_path / "in" / f"{name}.png", solid(channel, size))
    (tmp_path / "in/._d.png").write_bytes(b"litter")
    official_ext.predict(model_of(classify, ["=1+1", "-1", 'a,"b"']), tmp_path / "in", tmp_path / "out", batch_size=3)
    with open(tmp_path / "out/predictions.csv", encoding="utf-8", newline="") as file:
        rows = [(row["file_name"], row["class"], float(row["score"])) for row in csv.DictReader(file)]
    assert rows == [("'=a.png", "'=1+1", 1), ("b, é.png", "-1", 1), ("c[1].png", 'a,"b"', 1), ("d.png", "'=1+1", 1)]
    assert batches[1:] == [2, 1, 1]


@pytest.mark.parametrize(("min_score", "count"), [(0.95, 0), (0.25, 1), (0, 2)])
def test_detections_are_named_pixel_boxes(min_score, count, tmp_path):
    found = {
        "detection_boxes": np.float32([[[0.1, 0.2, 0.5, 0.7], [0, 0, 1, 1], [0, 0, 0, 0]]]),
        "detection_scores": np.float32([[0.9, 0.1, 0]]),
        "detection_classes": np.int32([[2, 0, 0]]),
        "num_detections": np.int32([2]),
    }
    image = save(tmp_path / "a.jpg", blocks(50, 200))
    official_ext.predict(model_of(lambda _: found, class_ids=[0, 7, 90]), image, tmp_path / "out", min_score=min_score)
    rows = json.loads((tmp_path / "out/predictions.json").read_text())
    first = {"file_name": "a.jpg", "category": "blue", "category_id": 90, "bbox": [40, 5, 100, 20], "score": 0.9}
    assert len(rows) == count and rows[:1] == [first][:count]
    assert (tmp_path / "out/a.overlay.jpg").exists()


def test_inputs_of_one_stem_keep_their_own_results(tmp_path):
    names = ["x/a.png", "y/a.png", "y/a.bmp", "y/only.png"]
    for number, name in enumerate(names):
        save(tmp_path / "in" / name, solid(number % 3))
    arguments = [tmp_path / "in/x", f"{tmp_path}/in/y/*", tmp_path / "in/y/only.png"]
    assert official_ext.predict(SEGMENTER, arguments, tmp_path / "out").count == 4
    masks = {path.name: np.array(Image.open(path)).max() for path in (tmp_path / "out").glob("*.png")}
    assert masks == {"x_a.png": 0, "y_a.png.png": 1, "y_a.bmp.png": 2, "only.png": 0}


def test_no_two_stems_or_overlays_share_a_name():
    rng, parts = np.random.default_rng(0), ["a", "A", "_", "/a", "-2", ".overlay", ".png", "é", "e\u0301", "x" * 120]
    for _ in range(100):
        names = sorted({"a" + "".join(rng.choice(parts, rng.integers(4))) + ".png" for _ in range(30)})
        results = [stem.casefold() + ending for stem in inputs.unique_stems(names) for ending in ("", ".overlay")]
        assert len(set(results)) == 2 * len(names) and max(len(name.encode()) for name in results) <= 251


def test_results_are_never_inputs_nor_replace_them(tmp_path):
    image = save(tmp_path / "a.png", solid(1))
    for argument in (tmp_path, tmp_path, f"{tmp_path}/**/*.png"):
        assert official_ext.predict(SEGMENTER, argument, tmp_path / "out").count == 1
    with pytest.raises(official_ext.UserError, match="overwrite the input"):
        official_ext.predict(SEGMENTER, image, tmp_path)
    np.testing.assert_array_equal(Image.open(image), solid(1))


def test_bad_files_are_named_and_the_rest_are_done(exported, tmp_path, capsys):
    good = save(tmp_path / "in/good.jpg", blocks(30, 50))
    (tmp_path / "in/half.jpg").write_bytes(good.read_bytes()[:700])
    (tmp_path / "in/empty.png").touch()
    arguments = [exported("icnet_pets", "onnx"), tmp_path / "in", tmp_path / "missing.jpg"]
    assert dispatch.main(["predict", *map(str, arguments), f"--output={tmp_path / 'out'}", "--json"]) == 2
    printed = json.loads(capsys.readouterr().out)
    assert {each["file"].rpartition("/")[2] for each in printed["problems"]} == {"half.jpg", "empty.png", "missing.jpg"}
    assert printed["count"] == 1 and Image.open(tmp_path / "out/good.png").size == (50, 30)


def test_a_rotated_photograph_equals_its_upright_copy_in_every_form(exported, tmp_path):
    model, turned = official_ext.load_model(exported("icnet_pets", "onnx")), tmp_path / "turned.jpg"
    turned.write_bytes(helpers.encoded(Image.fromarray(blocks(20, 40)), "JPEG", orientation=6))
    upright = np.rot90(np.array(Image.open(turned)), -1)
    expected = model(upright)
    for image in (turned, str(turned), Image.open(turned), Image.fromarray(upright).convert("RGBA")):
        np.testing.assert_array_equal(model(image)["logits"], expected["logits"])
    official_ext.predict(model, turned, tmp_path / "out")
    np.testing.assert_array_equal(Image.open(tmp_path / "out/turned.png"), expected["mask"])
    with pytest.raises(official_ext.UserError, match="uint8"):
        model(upright / 255)


def test_a_large_photograph_is_scored_smaller_and_keeps_its_size(tmp_path, monkeypatch):
    monkeypatch.setattr("official_ext.inference.predictor.MOST_LOGITS", 3 * 50 * 100)
    sizes, image = [], np.hstack([solid(1, (100, 60)), solid(2, (100, 140))])
    model = model_of(lambda images: sizes.append(images.shape[1:3]) or helpers.brightest_channel(images))
    official_ext.predict(model, save(tmp_path / "a.png", image), tmp_path / "out")
    assert sizes[-1] == (50, 100)
    np.testing.assert_array_equal(Image.open(tmp_path / "out/a.png"), image.argmax(axis=2))
    model.draw(image)
    assert sizes[-1] == (50, 100)


def test_large_unknown_outputs_go_to_a_numpy_file(tmp_path):
    image = blocks(120, 100)
    model = model_of(lambda images: {"depth": images[..., 0], "count": np.ones(len(images))})
    official_ext.predict(model, save(tmp_path / "a.png", image), tmp_path / "out")
    assert json.loads((tmp_path / "out/predictions.json").read_text()) == [
        {"file_name": "a.png", "depth": "a.npz", "count": 1}
    ]
    np.testing.assert_array_equal(np.load(tmp_path / "out/a.npz")["depth"], image[..., 0])


@pytest.mark.parametrize(
    "option", [{"min_score": 25}, {"tile_size": 0}, {"batch_size": 0}, {"frame_stride": 0}, {"params_override": "a=1"}]
)
def test_wrong_options_are_named(option, tmp_path):
    with pytest.raises(official_ext.UserError, match=f"--{next(iter(option))}"):
        official_ext.predict(SEGMENTER, tmp_path, tmp_path / "out", **option)


@pytest.mark.parametrize("option", [{"min_score": 0.5}, {"frame_stride": 2}, {}])
def test_an_option_with_no_effect_is_warned_of(option, tmp_path):
    with helpers.warnings_logged() as warnings:
        official_ext.predict(SEGMENTER, save(tmp_path / "a.png", solid(0)), tmp_path / "out", **option)
    assert [warning.split()[0] for warning in warnings] == [f"--{name}" for name in option]


def test_a_loaded_model_takes_no_checkpoint(tmp_path):
    with pytest.raises(official_ext.UserError, match="loaded already"):
        official_ext.predict(SEGMENTER, tmp_path, tmp_path / "out", checkpoint="last")


def test_a_missing_model_is_named(tmp_path):
    with pytest.raises(official_ext.UserError, match="export-onnx: no run here, and no export"):
        official_ext.load_model(tmp_path / "export-onnx")


def changed_export(exported, folder, **changes):
    shutil.copytree(exported("fcn_land_cover", "onnx"), folder)
    metadata = json.loads((folder / "metadata.json").read_text())
    (folder / "metadata.json").write_text(json.dumps({**metadata, **changes}))
    return folder


def test_an_exports_metadata_gets_nothing_imported_or_read(exported, tmp_path):
    code, other = tmp_path / "their code.py", tmp_path / "other.onnx"
    code.write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    other.write_text("not a model")
    named = {"imports": [str(code)], "format_import": str(code), "file": "../other.onnx"}
    assert official_ext.load_model(changed_export(exported, tmp_path / "a", **named))(np.ones((3, 3, 13)))
    with pytest.raises(official_ext.UserError, match=f"pass '--import={code}'"):
        official_ext.load_model(changed_export(exported, tmp_path / "b", export_format="theirs", **named))
    assert not (tmp_path / "ran").exists()
    with pytest.raises(official_ext.UserError, match="cannot read `classes`"):
        official_ext.load_model(changed_export(exported, tmp_path / "c", classes=7))


def test_onnx_weights_are_not_read_from_outside_the_export(exported, tmp_path):
    folder = changed_export(exported, tmp_path / "export")
    path = str(folder / "model.onnx")
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights", size_threshold=256)
    assert official_ext.load_model(folder).classes
    (folder / "weights").rename(tmp_path / "weights")
    model = onnx.load(path, load_external_data=False)
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        entry.value = "../weights" if entry.key == "location" else entry.value
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(official_ext.UserError, match="cannot be loaded"):
        official_ext.load_model(folder)


def test_only_the_exports_own_model_file_stands_for_it(exported, tmp_path):
    folder = changed_export(exported, tmp_path / "export.onnx")
    shutil.copy(folder / "model.onnx", folder / "pruned.onnx")
    assert official_ext.load_model(folder).classes == official_ext.load_model(folder / "model.onnx").classes
    with pytest.raises(official_ext.UserError, match=r"pruned\.onnx: no run here"):
        official_ext.load_model(folder / "pruned.onnx")


@pytest.mark.slow
def test_onnx_runtime_is_told_to_send_nothing_before_it_starts():
    script = "import os, sys, official_ext; print(os.environ['ORT_DISABLE_TELEMETRY'], 'onnxruntime' in sys.modules)"
    unset = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    assert subprocess.check_output([sys.executable, "-c", script], env=unset, text=True).split() == ["1", "False"]


def test_a_damaged_export_is_named(exported, tmp_path):
    folder = shutil.copytree(exported("fcn_land_cover", "onnx"), tmp_path / "export")
    (folder / "model.onnx").write_bytes(b"half")
    with pytest.raises(official_ext.UserError, match=r"model\.onnx: cannot be loaded"):
        official_ext.load_model(folder)
