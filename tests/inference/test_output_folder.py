"""`predict` replaces only its own files, and a failed write loses nothing."""

import csv
import json
import os
import shutil

import numpy as np
import pytest
import rasterio
from PIL import Image

import official_ext
from official_ext.common import files
from official_ext.common.errors import ReportedError
from official_ext.inference import output_folder
from tests.serving import helpers
from tests.serving.helpers import blocks, contents, model_of, read_raster, save, write_raster

TRAINED_ON = {"splits": {"train": {"heights": [256], "widths": [256]}}}
EQUAL_EARTH = "+proj=eqearth +lon_0=10 +datum=WGS84"


def segmenter(shift=0):
    return model_of(lambda images: {"mask": (images.argmax(axis=3).astype(np.int32) + shift) % 3}, data=TRAINED_ON)


def detector(shift=0):
    found = {
        "detection_boxes": np.float32([[[0, 0, 0.5, 0.5]]]),
        "detection_scores": np.float32([[0.9]]),
        "detection_classes": np.int32([[shift]]),
    }
    return model_of(lambda images: {name: value.repeat(len(images), 0) for name, value in found.items()})


def classifier(shift=0):
    return model_of(lambda images: {"probs": np.roll(helpers.mean_color(images)["probs"], shift, axis=1)})


def depth(shift=0):
    return model_of(lambda images: {"depth": images[..., shift]})


RESULTS = [
    (segmenter, "a.jpg", "a.png"),
    (segmenter, "a.jpg", "a.overlay.jpg"),
    (segmenter, "a.tif", "a.tif"),
    (classifier, "a.jpg", "predictions.csv"),
    (detector, "a.jpg", "predictions.json"),
    (depth, "a.jpg", "a.npz"),
]


def source(folder, name):
    return (write_raster if name.endswith(".tif") else save)(folder / name, blocks(120, 100))


@pytest.mark.parametrize(("make", "given", "name"), RESULTS)
def test_only_our_own_unchanged_result_is_replaced(make, given, name, tmp_path):
    image, out, calls = source(tmp_path, given), tmp_path / "out", []
    out.mkdir()
    (out / "notes.txt").write_text("mine")
    watched = type(make())(calls.append, make().metadata)
    for _ in ("the user's own file", "our result, edited"):
        with open(out / name, "ab") as file:
            file.write(b"by hand")
        before = contents(out)
        with pytest.raises(official_ext.UserError, match=f"{name}.*--overwrite"):
            official_ext.predict(watched, image, out)
        assert contents(out) == before and not calls
        official_ext.predict(make(), image, out, overwrite=True)
        first = (out / name).read_bytes()
        official_ext.predict(make(1), image, out)
        assert b"by hand" not in first and (out / name).read_bytes() != first
    assert (out / "notes.txt").read_text() == "mine"


def test_files_that_are_not_in_the_way_are_no_obstacle(tmp_path):
    image = save(tmp_path / "a.jpg", blocks(9, 9))
    for name in ("a.tif", "a.overlay.jpg", "predictions.csv"):
        (tmp_path / name).write_text("mine")
    assert official_ext.predict(segmenter(), image, tmp_path, pictures=False).count == 1


def test_overwrite_replaces_no_input_and_no_folder(tmp_path):
    image = save(tmp_path / "a.png", blocks(9, 9))
    (tmp_path / "out/a.png").mkdir(parents=True)
    for out, message in ((tmp_path, "overwrite the input"), (tmp_path / "out", "is a folder")):
        with pytest.raises(official_ext.UserError, match=message):
            official_ext.predict(segmenter(), image, out, overwrite=True)


def test_a_file_saved_during_the_work_is_kept(tmp_path):
    def run(images):
        (tmp_path / "out/a.png").write_text("mine")
        return helpers.brightest_channel(images)

    with pytest.raises(official_ext.UserError, match="--overwrite"):
        model = type(segmenter())(run, segmenter().metadata)
        official_ext.predict(model, source(tmp_path, "a.jpg"), tmp_path / "out")
    assert (tmp_path / "out/a.png").read_text() == "mine"


@pytest.mark.parametrize("after_the_rename", [False, True])
def test_an_interrupted_run_can_be_repeated(after_the_rename, tmp_path, monkeypatch):
    image, out = save(tmp_path / "a.bmp", blocks(20, 20)), tmp_path / "out"
    official_ext.predict(segmenter(), image, out)

    def interrupted(source, target, replace=os.replace):
        if after_the_rename:
            replace(source, target)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "replace", interrupted)
        official_ext.predict(segmenter(1), image, out)
    with open(out / output_folder.MANIFEST, "a") as manifest:
        manifest.write('\n{"file": "a.p')
    (leftover := files.partial_name(out / "a.png")).write_text("half")
    for _ in range(2):
        official_ext.predict(segmenter(2), image, out)
    assert not leftover.exists()
    np.testing.assert_array_equal(Image.open(out / "a.png"), (blocks(20, 20).argmax(axis=2) + 2) % 3)


@pytest.mark.parametrize(("make", "given", "name"), RESULTS)
def test_a_full_disk_is_an_error_and_keeps_the_earlier_result(make, given, name, tmp_path):
    image, out = source(tmp_path, given), tmp_path / "out"
    options = {"pictures": "overlay" in name}
    official_ext.predict(make(1), image, tmp_path / "whole", **options)
    official_ext.predict(make(), image, out, **options)
    size, before = (tmp_path / "whole" / name).stat().st_size, contents(out)
    for limit in (0, size // 2, size - 1):
        with pytest.raises((OSError, ReportedError)), helpers.files_of_at_most(limit):
            official_ext.predict(make(1), image, out, **options)
        assert contents(out).keys() == before.keys() and contents(out)[name] == before[name]
    official_ext.predict(make(1), image, out, **options)
    assert contents(out)[name] == contents(tmp_path / "whole")[name]


def test_a_geotiff_that_fails_only_at_close_is_an_error(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (300, 300, 3), np.uint8)
    image, out = write_raster(tmp_path / "a.tif", noise), tmp_path / "out"
    official_ext.predict(segmenter(), image, out, pictures=False)
    with pytest.raises(ReportedError, match=r"a\.tif could not be written"), helpers.files_of_at_most(10_000):
        official_ext.predict(segmenter(1), image, out, pictures=False)
    np.testing.assert_array_equal(read_raster(out / "a.tif"), noise.argmax(axis=2))


def test_overviews_of_the_earlier_prediction_are_set_aside(tmp_path):
    pixels = np.zeros((64, 64, 3), np.uint8) + np.uint8([9, 1, 1])
    image, out = write_raster(tmp_path / "a.tif", pixels), tmp_path / "out"
    official_ext.predict(segmenter(), image, out)
    write_raster(out / "a.tif.ovr", np.zeros((16, 16, 1), np.uint8))
    overviews = (out / "a.tif.ovr").read_bytes()
    official_ext.predict(segmenter(), image, out)
    with rasterio.open(out / "a.tif") as same:
        assert same.overviews(1) == [4]
    official_ext.predict(segmenter(1), image, out)
    with rasterio.open(out / "a.tif") as result:
        assert (result.read(1, out_shape=(16, 16)) == 1).all()
    assert (out / "a.tif.ovr.old").read_bytes() == overviews


def test_a_sidecar_with_no_raster_of_ours_is_in_the_way(tmp_path):
    image, out = source(tmp_path, "a.tif"), tmp_path / "out"
    out.mkdir()
    (out / "a.tif.aux.xml").write_text("<PAMDataset><SRS>EPSG:4326</SRS></PAMDataset>")
    with pytest.raises(official_ext.UserError, match=r"a\.tif\.aux\.xml"):
        official_ext.predict(segmenter(), image, out)
    official_ext.predict(segmenter(), image, out, overwrite=True)
    with rasterio.open(out / "a.tif") as result:
        assert result.crs == helpers.PLACE["crs"]


def test_a_crs_that_needs_a_sidecar_comes_and_goes_with_it(tmp_path):
    for crs, sidecars in ((EQUAL_EARTH, ["a.tif.aux.xml"]), (EQUAL_EARTH, ["a.tif.aux.xml"]), ("EPSG:32630", [])):
        image = write_raster(tmp_path / "a.tif", blocks(20, 20), crs=crs)
        official_ext.predict(segmenter(), image, tmp_path / "out", pictures=False)
        with rasterio.open(image) as given, rasterio.open(tmp_path / "out/a.tif") as result:
            assert given.crs and result.crs == given.crs
        assert sorted(contents(tmp_path / "out")) == [output_folder.MANIFEST, "a.tif", *sidecars]


def test_inputs_and_outputs_in_folders_with_brackets(tmp_path):
    folder = tmp_path / "photos [1]"
    save(tmp_path / "photos 1/other.jpg", blocks(9, 9))
    save(folder / "a[0].jpg", blocks(9, 9))
    write_raster(folder / "b*.tif", blocks(9, 9))
    for arguments in (folder, f"{folder}/*", f"{folder}/**/*", [folder / "a[0].jpg", folder / "b*.tif"]):
        assert official_ext.predict(segmenter(), arguments, tmp_path / "out [?]", pictures=False).count == 2
        assert sorted(contents(tmp_path / "out [?]")) == [output_folder.MANIFEST, "a[0].png", "b*.tif"]


def rows_in(folder):
    if (folder / "predictions.json").exists():
        return json.loads((folder / "predictions.json").read_text())
    with open(folder / "predictions.csv", newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("make", [classifier, detector])
def test_two_commands_leave_what_one_would(make, tmp_path):
    images = [save(tmp_path / "in" / name, blocks(9, 9, seed)) for seed, name in enumerate(["=é,.png", "b.png"])]
    official_ext.predict(make(), tmp_path / "in", tmp_path / "once")
    for image in (*images, images[1]):
        official_ext.predict(make(), image, tmp_path / "twice")
    assert rows_in(tmp_path / "twice") == rows_in(tmp_path / "once") and len(rows_in(tmp_path / "once")) == 2
    assert contents(tmp_path / "twice").keys() == contents(tmp_path / "once").keys()


def test_an_image_replaces_its_own_rows_and_not_a_namesakes(tmp_path):
    out = tmp_path / "out"
    for seed, day in enumerate(["monday", "tuesday"]):
        official_ext.predict(detector(), save(tmp_path / "in" / day / "a.png", blocks(9, 9, seed)), out)
    assert [row["file_name"] for row in rows_in(out)] == ["a.png", "tuesday/a.png"]
    assert (out / "a.overlay.jpg").exists() and (out / "tuesday_a.overlay.jpg").exists()
    moved = shutil.move(tmp_path / "in", tmp_path / "moved")
    official_ext.predict(detector(1), moved, out)
    assert [(row["file_name"], row["category"]) for row in rows_in(out)] == [
        ("a.png", "green"),
        ("tuesday/a.png", "green"),
    ]
    with helpers.warnings_logged() as warnings:
        official_ext.predict(detector(1), moved / "monday", out, min_score=0.95)
    assert [row["file_name"] for row in rows_in(out)] == ["tuesday/a.png"]
    assert "another model or threshold for tuesday/a.png" in warnings[0]


def test_a_table_takes_the_columns_of_frames_and_of_another_model(tmp_path):
    first, second = (Image.fromarray(blocks(9, 9, seed)) for seed in range(2))
    first.save(tmp_path / "a.gif", save_all=True, append_images=[second])
    official_ext.predict(classifier(), tmp_path / "a.gif", tmp_path / "out", pictures=False)
    before = rows_in(tmp_path / "out")
    other = model_of(lambda images: {"probs": np.float32([[0.2, 0.8]])}, ["no", "yes"])
    official_ext.predict(other, source(tmp_path, "b.png"), tmp_path / "out")
    *kept, new = rows_in(tmp_path / "out")
    assert kept == before and (new["frame"], new["class"], new["class_3"]) == ("", "yes", "")


def test_a_killed_command_keeps_the_rows_and_one_that_ends_meanwhile_is_kept(tmp_path):
    a, b, c = (source(tmp_path, f"{name}.png") for name in "abc")
    official_ext.predict(classifier(), a, out := tmp_path / "out")

    calls = iter(range(9))

    def killed(images):
        if next(calls):
            raise KeyboardInterrupt
        return helpers.mean_color(images)

    def overtaken(images):
        official_ext.predict(classifier(), b, out)
        return helpers.mean_color(images)

    before, model = rows_in(out), classifier()
    with pytest.raises(KeyboardInterrupt):
        official_ext.predict(type(model)(killed, model.metadata), [a, b], out, batch_size=1)
    assert rows_in(out) == before
    official_ext.predict(type(model)(overtaken, model.metadata), c, out)
    assert [row["file_name"] for row in rows_in(out)] == ["a.png", "b.png", "c.png"]


def test_a_folder_whose_manifest_lists_no_inputs_keeps_its_rows(tmp_path):
    """As format 2 wrote it."""
    a, b, c = (source(tmp_path, f"{name}.png") for name in "abc")
    official_ext.predict(detector(), [a, b], out := tmp_path / "out")
    lines = (out / output_folder.MANIFEST).read_text().split("\n")
    (out / output_folder.MANIFEST).write_text("\n".join(line for line in lines if '"sha256"' in line))
    official_ext.predict(detector(1), [b, c], out)
    assert [(row["file_name"][0], row["category"][0]) for row in rows_in(out)] == [("a", "r"), ("b", "g"), ("c", "g")]
