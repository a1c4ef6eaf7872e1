import dataclasses
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import official_ext
from official_ext import serving
from official_ext.cli import dispatch
from official_ext.serving import formats
from tests.serving import helpers

EXAMPLE = Path(__file__).parents[2] / "experiments/own_format/tf_serving_format.py"
BANDS = np.random.default_rng(0).integers(1, 4000, (9, 11, 13), np.int16)


@pytest.fixture(scope="module")
def export(tiny_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("own_format") / "export [1]"
    flags = [f"--import={EXAMPLE}", "--format=tf_serving", "--options=version=3", f"--export_dir={folder}"]
    assert dispatch.main(["export", str(tiny_run("fcn_land_cover")), *flags]) == 0
    return folder


@pytest.fixture
def own_registry(monkeypatch):
    monkeypatch.setattr(formats.FORMATS, "_entries", dict(formats.FORMATS))


def test_the_example_exports_with_its_option_and_predicts(export, tiny_run):
    assert (export / "model/3/saved_model.pb").is_file()
    assert json.loads((export / "metadata.json").read_text())["options"] == {"version": 3}
    expected = official_ext.load_model(tiny_run("fcn_land_cover"))(BANDS)["logits"]
    np.testing.assert_allclose(official_ext.load_model(export / "model")(BANDS)["logits"], expected, atol=1e-5)


def test_a_new_process_needs_the_import_or_the_installed_plug_in(export, tmp_path):
    scene = helpers.write_raster(tmp_path / "a.tif", BANDS)

    def predict(*folders):
        command = [sys.executable, "-m", "official_ext.cli", "predict", export, scene, f"--output={tmp_path / 'out'}"]
        path = os.pathsep.join(map(str, [*folders, EXAMPLE.parents[2]]))
        return subprocess.run(command, env={**os.environ, "PYTHONPATH": path}, capture_output=True, text=True)

    site, source = tmp_path / "site", shutil.copytree(EXAMPLE.parent, tmp_path / "source")
    refused = predict()
    assert refused.returncode == 2 and f"--import={EXAMPLE}" in refused.stderr
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check", "--no-cache-dir"]
    subprocess.run([sys.executable, "-m", "pip", "install", *offline, f"--target={site}", source], check=True)
    done = predict(site)
    assert done.returncode == 0, done.stderr
    np.testing.assert_array_equal(
        helpers.read_raster(tmp_path / "out/a.tif"), official_ext.load_model(export)(BANDS)["mask"]
    )


def test_a_format_that_needs_no_tensorflow_is_imported_and_run_without_it(exported, tmp_path):
    folder = shutil.copytree(exported("fcn_land_cover", "onnx"), tmp_path / "export")
    metadata = json.loads((folder / "metadata.json").read_text())
    (folder / "metadata.json").write_text(json.dumps({**metadata, "export_format": "mine"}))
    (tmp_path / "mine.py").write_text(
        "from official_ext import serving\n"
        "from official_ext.serving.shipped_formats import Onnx\n"
        "serving.register_export_format('mine')(type('Mine', (Onnx,), {}))\n"
    )
    script = (
        "import sys, numpy, official_ext; model = official_ext.load_model(sys.argv[1], imports=sys.argv[2:]);"
        " assert model(numpy.ones((3, 4, 13)))['mask'].shape == (3, 4) and 'tensorflow' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, folder, tmp_path / "mine.py", EXAMPLE], check=True)


def test_a_plug_ins_export_is_checked_and_its_quantize_option_loosens_the_check(own_registry, tiny_run, tmp_path):
    @dataclasses.dataclass
    class Options:
        quantize: str | None = None

    @serving.register_export_format("noisy", Options)
    class Noisy(serving.ExportFormat):
        file, graphs = "model.txt", ()

        def write(self, graph, path, options):
            Noisy.graphs = (graph,)
            path.write_text(str(len(list(graph.calibration(3)))))

        def load(self, path):
            run = self.graphs[0].run
            return lambda images: {**run(images), "logits": run(images)["logits"] + 1}

    with pytest.raises(serving.ExportCheckError, match="logits differs"):
        official_ext.export(tiny_run("fcn_land_cover"), export_dir=tmp_path, format="noisy")
    result = official_ext.export(tiny_run("fcn_land_cover"), export_dir=tmp_path, format="noisy", quantize="int4")
    assert result.check.score["change"] == 0 and (tmp_path / "model.txt").read_text() == "3"


@pytest.mark.parametrize(
    ("name", "members", "message"),
    [
        ("mine", {"file": "model.bin"}, "with `write` and `load`"),
        ("mine", {"write": print, "load": print}, "must set `file`"),
        ("mine", {"write": print, "load": print, "file": "../model.bin"}, "must set `file`"),
        ("onnx", {"write": print, "load": print, "file": "model.bin"}, "already registered"),
    ],
)
def test_a_wrong_format_is_refused_when_it_is_registered(name, members, message, own_registry):
    with pytest.raises(official_ext.UserError, match=message):
        serving.register_export_format(name)(type("Mine", (serving.ExportFormat,), members))
