"""`export` replaces only its own files, here and on an object store."""

import json
import tarfile
import uuid
from pathlib import Path

import pytest
import tensorflow as tf

import official_ext
from official_ext.serving import output_paths
from official_ext.training import trained
from tests.serving.helpers import place

gfile = tf.io.gfile
MODEL = "saved_model/saved_model.pb"


@pytest.fixture(params=["local", "remote"])
def parent(request, tmp_path):
    return str(tmp_path / "models [1]") if request.param == "local" else f"ram://{uuid.uuid4().hex}"


def read(location):
    return {name: gfile.GFile(f"{location}/{name}", "rb").read() for name in output_paths.listing(location)}


def write(path, text):
    gfile.makedirs(path.rpartition("/")[0])
    if gfile.exists(path):
        gfile.remove(path)
    with gfile.GFile(path, "w") as file:
        file.write(text)


def test_an_earlier_export_of_any_format_is_replaced(parent):
    place(f"{parent}/export", MODEL, "old")
    place(f"{parent}/export-onnx", "model.onnx", "beside it")
    place(f"{parent}/export", "model.onnx", "new")
    found = read(f"{parent}/export")
    assert found.keys() == {"metadata.json", "model.onnx"} and found["model.onnx"] == b"new"


@pytest.mark.parametrize("name", ["saved_model/assets.extra/warmup", "model.onnx", "notes.txt", MODEL, "metadata.json"])
def test_a_file_added_or_changed_is_refused_and_overwrite_replaces_only_our_names(name, parent):
    location = f"{parent}/export"
    place(location, MODEL, "old")
    edited = json.dumps({**json.loads(read(location)["metadata.json"]), "classes": ["renamed"]})
    write(f"{location}/{name}", edited)
    before = read(location)
    with pytest.raises(official_ext.UserError, match=f"holds {name}, .*--overwrite"):
        place(location, MODEL, "new")
    assert read(location) == before
    place(location, MODEL, "new", overwrite=True)
    after = read(location)
    assert after.keys() == before.keys() and after[MODEL] == b"new"
    assert (after[name] == edited.encode()) == (name not in (MODEL, "metadata.json"))


def test_a_run_a_file_and_a_link_are_refused_even_with_overwrite(tmp_path):
    write(f"{tmp_path}/run/metadata.json", '{"format_version": 1}')
    write(f"{tmp_path}/elsewhere/saved_model.pb", "mine")
    (tmp_path / "linked").mkdir()
    (tmp_path / "linked/saved_model").symlink_to(tmp_path / "elsewhere")
    for name, message in (("run", "is a run"), ("run/metadata.json", "is a file"), ("linked", "in the way")):
        with pytest.raises(official_ext.UserError, match=message):
            place(tmp_path / name, MODEL, "new", overwrite=True)
    assert read(f"{tmp_path}/elsewhere") == {"saved_model.pb": b"mine"}


@pytest.mark.slow
def test_an_export_of_format_1_is_replaced_unless_something_was_added(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).parents[1] / "fixtures/format_1/fcn_land_cover.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    export = tmp_path / "run/export"
    monkeypatch.delattr(trained, "load")  # The refusal comes before the model is built.
    (export / "model.onnx").write_text("mine")
    with pytest.raises(official_ext.UserError, match=r"holds model\.onnx, which"):
        official_ext.export(tmp_path / "run")
    (export / "model.onnx").unlink()
    place(export, MODEL, "new")
    assert read(str(export)).keys() == {"metadata.json", MODEL}


def test_metadata_cannot_claim_a_file_outside_the_export(tmp_path):
    (tmp_path / "thesis.txt").write_text("mine")
    claimed = {"../thesis.txt": output_paths.digest(f"{tmp_path}/thesis.txt")}
    write(f"{tmp_path}/export/metadata.json", json.dumps({"export_format": "onnx", "files": claimed}))
    place(tmp_path / "export", MODEL, "new", overwrite=True)
    assert (tmp_path / "thesis.txt").read_text() == "mine"


@pytest.mark.parametrize("failing_rename", range(5))
@pytest.mark.parametrize("can_undo", [True, False], ids=["an error", "a kill"])
def test_an_interrupted_upload_is_undone_or_can_be_repeated(failing_rename, can_undo, monkeypatch):
    location, rename, calls = f"ram://{uuid.uuid4().hex}/export", output_paths._rename, iter(range(100))
    place(location, MODEL, "old")
    before = read(location)

    def unreliable(source, target):
        if (call := next(calls)) == failing_rename or (call > failing_rename and not can_undo):
            raise tf.errors.UnavailableError(None, None, "The line is down")
        rename(source, target)

    with monkeypatch.context() as patch, pytest.raises(Exception, match="The line is down"):
        patch.setattr(output_paths, "_rename", unreliable)
        place(location, "model.onnx", "new")
    assert read(location) == before or not can_undo
    place(location, "model.onnx", "newer")
    assert read(location).keys() == {"metadata.json", "model.onnx"}


def test_storage_that_cannot_be_read_is_not_taken_for_empty(monkeypatch):
    def denied(path):
        raise tf.errors.UnauthenticatedError(None, None, "401")

    monkeypatch.setattr(gfile, "isdir", lambda path: False)
    monkeypatch.setattr(gfile, "exists", denied)
    with pytest.raises(official_ext.UserError, match="cannot be read: 401"):
        place("ram://denied/export", MODEL, "new")
