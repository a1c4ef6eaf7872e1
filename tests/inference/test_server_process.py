"""`official-ext serve` as a real process on loopback, against the files that `predict` writes."""

import base64
import configparser
import contextlib
import csv
import importlib.metadata
import io
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import official_ext
from tests.inference.test_server import PNG, TOKEN, Client, head, status_of, wait_until
from tests.serving.helpers import blocks, encoded, write_raster

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
# A tiny run's detections are all weak.
ALL = {"min_score": 0}


def absent_from_the_docker_image():
    """The modules of those dependencies that the Dockerfile does not install. TensorFlow is one."""
    (setup := configparser.ConfigParser()).read(ROOT / "setup.cfg")
    installed = re.search(r"\$RUNTIME(.*?)\nCOPY", (ROOT / "Dockerfile").read_text(), re.DOTALL)[1].split()
    absent = set(re.findall(r"^[\w-]+", setup["options"]["install_requires"], re.MULTILINE)) - set(installed)
    modules = importlib.metadata.packages_distributions().items()
    return [module for module, names in modules if {name.lower().replace("_", "-") for name in names} <= absent]


@pytest.fixture(scope="module")
def absent():
    modules = absent_from_the_docker_image()
    assert "tensorflow" in modules
    return modules


@contextlib.contextmanager
def process_of(model, *flags, without=(), **variables):
    program = f"import sys; sys.modules.update(dict.fromkeys({list(without)})); from official_ext import cli; cli.run()"
    command = [sys.executable, "-c", program, "serve", model, "--port=0", *flags]
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "OFFICIAL_EXT_TOKEN": "", **variables}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            process.said = ""
            while not (found := re.search(r"Serving on http://127\.0\.0\.1:(\d+)", process.said)):
                process.said += (line := process.stderr.readline())
                assert line, process.said
            with Client(("127.0.0.1", int(found[1]))) as client:
                yield process, client
        finally:
            process.kill()


def assert_as_predicted(answer, folder, stem):
    if (folder / "predictions.json").exists():
        rows = [row for row in json.loads((folder / "predictions.json").read_text()) if stem in row["file_name"]]
    elif (folder / "predictions.csv").exists():
        rows = [
            row
            for row in csv.DictReader(io.StringIO((folder / "predictions.csv").read_text()))
            if stem in row["file_name"]
        ]
        rows = [{key: float(cell) if key.startswith("score") else cell for key, cell in row.items()} for row in rows]
    else:
        (written,) = folder.glob(f"{stem}.*")
        assert base64.b64decode(answer["files"][f"prediction{written.suffix}"]) == written.read_bytes()
        assert sum(row["area"] for row in answer["predictions"]) == np.prod(Image.open(written).size)
        return
    assert rows and answer == {"predictions": [{k: v for k, v in row.items() if k != "file_name"} for row in rows]}


def check(model, options, folder, without):
    (inputs := folder / "in").mkdir()
    loaded = official_ext.load_model(model)
    if loaded.takes_rasters:
        mean, size = np.float32(loaded.metadata["statistics"]["band_mean"]), (50, 70, loaded.metadata["channels"])
        write_raster(inputs / "scene.tif", np.float32(mean * np.random.default_rng(0).uniform(0.2, 2, size)))
    else:
        (inputs / "turned.jpg").write_bytes(encoded(Image.fromarray(blocks(90, 120)), "JPEG", orientation=6))
        (inputs / "grey.png").write_bytes(encoded(Image.fromarray(blocks(50, 40)[..., 0]), "PNG"))
    official_ext.predict(loaded, inputs, folder / "out", pictures=False, **options)
    flags = [f"--{name}={value}" for name, value in options.items()]
    with process_of(model, *flags, without=without) as (process, client):
        assert client.get("/metadata").json()["classes"] == loaded.classes
        for path in inputs.iterdir():
            answer = client.predict(None, files={"file": path.read_bytes()})
            assert answer.ok, answer.text
            assert_as_predicted(answer.json(), folder / "out", path.stem)
        assert client.predict(b"\xff\xd8\xff").status_code == 422
        process.terminate()
        assert process.wait(60) == 0
    return answer.json()["predictions"]


@pytest.mark.parametrize(
    ("experiment", "form", "options", "key"),
    [
        ("classify", "onnx", {}, "class"),
        ("classify", "tflite", {}, "class"),
        ("segment", "onnx", {}, "pixel_value"),
        ("segment", "tflite", {"tile_size": 48}, "pixel_value"),
        ("fcn_land_cover", "onnx", {"tile_size": 32}, "pixel_value"),
        ("fcn_land_cover", "tflite", {}, "pixel_value"),
        ("detect", "onnx", {**ALL, "tile_size": 64}, "bbox"),
        ("detect", "tflite", ALL, "bbox"),
        ("segment_instances", "onnx", ALL, "segmentation"),
        ("detect_oriented", "onnx", ALL, "corners"),
        ("detect_keypoints", "onnx", ALL, "keypoints"),
    ],
)
def test_an_export_gives_predicts_answer_without_tensorflow(experiment, form, options, key, exported, absent, tmp_path):
    assert key in check(exported(experiment, form), options, tmp_path, absent)[0]


@pytest.mark.parametrize(("experiment", "model", "options"), [("detect", "run/export", ALL), ("segment", "run", {})])
def test_a_stored_saved_model_and_a_stored_run_give_predicts_answer(experiment, model, options, tmp_path):
    with tarfile.open(ROOT / f"tests/fixtures/format_2/{experiment}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    check(tmp_path / model, options, tmp_path, without=())


def test_a_detector_is_served_at_its_stored_threshold(exported, absent, tmp_path):
    export, image = exported("detect", "onnx"), blocks(50, 40)
    scores = official_ext.load_model(export, min_score=0)(image)["detection_scores"]
    cut, metadata = float(scores[2] + scores[3]) / 2, json.loads((export / "metadata.json").read_text())
    (tmp_path / "metadata.json").write_text(json.dumps({**metadata, "best_threshold": cut}))
    (tmp_path / "model.onnx").symlink_to(export / "model.onnx")
    with process_of(tmp_path, without=absent) as (_, client):
        rows = client.predict(encoded(Image.fromarray(image), "PNG")).json()["predictions"]
        assert client.get("/metadata").json()["min_score"] == cut
    assert [row["score"] for row in rows] == pytest.approx(scores[:3].tolist())


def is_closed(address):
    with socket.socket() as probe:
        return probe.connect_ex(address) != 0


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_lets_the_requests_in_hand_finish_with_a_plugins_kind_and_a_token(number, absent, tmp_path):
    metadata = {"export_format": "gated", "holds_preprocessing": True, "raster": None, "margin": None, "classes": []}
    metadata |= {"channels": 3, "network_input_size": None, "outputs": {"level": {}}}
    metadata |= {"output_kinds": [{"kind": "brightness", "settings": {}}]}
    (tmp_path / "metadata.json").write_text(json.dumps(metadata))
    (tmp_path / "token").write_text(TOKEN + "\n")
    flags, variables = [f"--import={Path(__file__).with_name('server_plugin.py')}"], {"OFFICIAL_EXT_TOKEN": TOKEN}
    if number == signal.SIGINT:
        flags, variables = [*flags, f"--token_file={tmp_path / 'token'}"], {}
    start = head(len(PNG), f"Authorization: Bearer {TOKEN}\r\n".encode())
    with process_of(tmp_path, *flags, without=absent, **variables) as (process, client):
        with client.raw(start + PNG) as running, client.raw(start + PNG) as queued, client.raw(start) as arriving:
            wait_until((tmp_path / "started").exists)
            assert client.predict().status_code == 401
            process.send_signal(number)
            wait_until(lambda: is_closed(client.address))
            arriving.sendall(PNG)
            (tmp_path / "gate").touch()
            assert status_of(queued) == status_of(arriving) == 200
            with running.makefile("rb") as answer:
                rows = json.loads(answer.read().partition(b"\r\n\r\n")[2])["predictions"]
        assert rows == [{"percent": round(blocks(20, 30).mean() / 2.55), "width": 30}]
        assert process.wait(60) == 0 and TOKEN not in process.said + process.stderr.read()
