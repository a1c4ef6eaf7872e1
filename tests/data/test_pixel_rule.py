"""No picture is destroyed: `check`, training, `predict` and the export read each file alike."""

import json

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import official_ext
from official_ext.common.errors import UserError
from official_ext.data import checks, run_changes, serialization
from official_ext.data.dataset import DataInfo
from official_ext.data.images import decoding, high_bit_depth, pixel_rule
from official_ext.data.images.pixel_rule import PixelRule
from official_ext.data.source import BadFileError, collecting_notes
from official_ext.training import models
from tests import tiny
from tests.data.datasets import open_dataset
from tests.data.pictures import DRAWINGS, STROKES, THERMAL, drawing, geotiff, png16
from tests.data.readers.writers import encode, flat, write, write_records
from tests.serving import helpers

COLORS = np.dstack([THERMAL, THERMAL[::-1], THERMAL[:, ::-1]])
THIRTEEN = np.dstack([THERMAL * 0 + 9, *np.dsplit(COLORS[..., ::-1], 3), *[THERMAL * 0 + 20_000] * 9])


def stretched(values):
    return np.broadcast_to((np.atleast_3d(values) - 7350.0) * 255 / 119, (24, 40, 3))


def classes(root, data, suffix=".png"):
    for place in ("train/a", "train/b", "val/a", "val/b"):
        path = write(root / f"{place}/x{suffix}", data)
    return path


def model_for(dataset):
    rules = json.loads(json.dumps(dataset.source.rules))
    return helpers.model_of(helpers.brightest_channel, rules=rules, network_input_size=None, margin=0)


DEEP = {
    "grey PNG": (png16(THERMAL), ".png", THERMAL),
    "colour PNG": (png16(COLORS), ".png", COLORS),
    "PGM": (encode(THERMAL, "PPM"), ".pgm", THERMAL),
    "big-endian TIFF": (
        encode(Image.frombytes("I;16B", (40, 24), THERMAL.byteswap().tobytes()), "TIFF"),
        ".tif",
        THERMAL,
    ),
    "degrees": (geotiff(np.float32(THERMAL) / 10 - 750), ".tif", THERMAL),
    "signed": (geotiff(np.int16(THERMAL) - 7400), ".tif", THERMAL),
    "float64": (geotiff(np.float64(THERMAL)), ".tif", THERMAL),
    "three bands": (geotiff(COLORS), ".tif", COLORS),
    "RGB in planes": (geotiff(COLORS, photometric="RGB", interleave="band"), ".tiff", COLORS),
    "named bands": (geotiff(THIRTEEN[..., :5], ("coastal", "Blue", "Green", "Red", "nir")), ".tif", COLORS),
}


@pytest.mark.parametrize("case", DEEP)
def test_a_narrow_range_keeps_its_contrast_in_training_and_in_predict(tmp_path, case):
    data, suffix, values = DEEP[case]
    path = classes(tmp_path / "data", data, suffix)
    dataset = open_dataset("vgg16_custom", tmp_path / "data")
    found = checks.examine(dataset)
    assert not found.problems and "is white (task.data.pixel_range)" in "".join(found.describe())
    image, model = dataset["validation"][0]["image"], model_for(dataset)
    np.testing.assert_allclose(image, stretched(values), atol=0.6)
    np.testing.assert_array_equal(model.read(path), image)
    assert official_ext.predict(model, path, tmp_path / "out", pictures=False).count == 1
    (mask,) = (tmp_path / "out").glob("x.*")
    np.testing.assert_array_equal(Image.open(mask), image.argmax(axis=2))


def _masks(root):
    for split in ("train", "val"):
        write(root / f"images/{split}/a.png", png16(THERMAL))
        write(root / f"masks/{split}/a.png", png16(STROKES.astype(np.uint16)))


def _boxes(root):
    for split in ("train", "val"):
        write(root / f"images/{split}/a.png", png16(THERMAL))
        write(root / f"labels/{split}/a.txt", "0 0.5 0.5 0.4 0.4")


def _records(root):
    for split in ("train", "val"):
        write_records(root / f"{split}.tfrecord", [{"image/encoded": png16(THERMAL), "image/class/label": [1]}])


@pytest.mark.parametrize(
    ("experiment", "make"), [("icnet_custom", _masks), ("yolo_custom", _boxes), ("vgg16_custom", _records)]
)
def test_every_reader_has_the_rule_and_masks_do_not_count(tmp_path, experiment, make):
    make(tmp_path)
    image = open_dataset(experiment, tmp_path)["validation"][0]["image"]
    np.testing.assert_allclose(image, stretched(THERMAL), atol=0.6)


def test_one_range_serves_all_images_and_dead_pixels_do_not_widen_it(tmp_path):
    cold, hot = (np.tile(THERMAL + step, (4, 4)) for step in (0, 120))
    cold[:5], hot[0, :3] = 0, (65535, 40_000, 12)
    classes(tmp_path, png16(cold))
    write(tmp_path / "val/b/x.png", png16(hot))
    for number in range(30):
        write(tmp_path / f"train/a/{number}.png", flat(number))
    dataset = open_dataset("vgg16_custom", tmp_path)
    assert dataset.source.rules["pixels"]["range"] == [7350, 7589]
    assert [dataset["validation"][index]["image"][10:].mean().round() for index in (0, 1)] == pytest.approx(
        [63, 191], abs=1
    )
    assert dataset["train"][0]["image"].max() == 0 and dataset["train"][1]["image"].max() == 1


def test_jpegs_are_not_opened_for_the_rule(tmp_path, monkeypatch):
    classes(tmp_path, flat(kind="JPEG"), ".jpg")
    monkeypatch.setattr(decoding, "read_bytes", None)
    monkeypatch.setattr(high_bit_depth, "may_be_deep", None)
    assert "pixels" not in open_dataset("vgg16_custom", tmp_path).source.rules


def test_many_bands_are_named_and_can_be_picked(tmp_path):
    path = classes(tmp_path / "data", geotiff(THIRTEEN), ".tif")
    dataset = open_dataset("vgg16_custom", tmp_path / "data")
    problems = official_ext.predict(model_for(dataset), path, tmp_path / "out").problems
    for problem in (checks.examine(dataset).problems[0], problems[0]):
        assert "13 bands" in problem.message and "task.data.image_bands=[4,3,2]" in problem.message
    dataset = open_dataset("vgg16_custom", tmp_path / "data", task__data__image_bands=[4, 3, 2])
    for image in (dataset["validation"][0]["image"], model_for(dataset).read(path)):
        np.testing.assert_allclose(image, stretched(COLORS), atol=0.6)


def test_what_the_rule_does_not_suit_is_named(tmp_path):
    path = write(tmp_path / "a.png", png16(THERMAL))
    model = helpers.model_of(helpers.mean_color, rules={})
    assert (
        "task.data.pixel_range=[7350,7469]" in official_ext.predict(model, path, tmp_path / "out").problems[0].message
    )
    for bounds, remark in (("[7350,7469]", None), ("[0,4095]", "outside"), ("[0,65535]", "nearly flat")):
        with helpers.warnings_logged() as warnings:
            result = official_ext.predict(
                model, path, tmp_path / "out", params_override=f"task.data.pixel_range={bounds}"
            )
        assert result.count == 1 and (remark in warnings[0] if remark else not warnings)
    with pytest.raises(UserError, match="a low and a higher"):
        official_ext.predict(model, path, tmp_path / "out", params_override="task.data.pixel_range=[5,5]")
    classes(tmp_path / "data", flat())
    assert (
        "no effect"
        in open_dataset("vgg16_custom", tmp_path / "data", task__data__pixel_range=[0, 9]).source.warnings[0]
    )


@pytest.mark.parametrize("data", [*DRAWINGS.values(), encode(drawing(), "TIFF")], ids=[*DRAWINGS, "TIFF"])
def test_strokes_in_alpha_stay_visible(data):
    image = decoding.decode_image(data, "a").astype(int)
    assert np.abs(image[STROKES][:, None] - image[~STROKES][:1]).min() > 200


def test_a_photograph_keeps_its_colours_whatever_its_alpha():
    colors = helpers.blocks(24, 40)
    with collecting_notes() as notes:
        image = decoding.decode_image(encode(np.dstack([colors, STROKES.astype(np.uint8) * 255])), "a")
    assert np.array_equal(image, colors) and any("alpha" in what for what in notes)


def test_arrays_and_pillow_images_are_read_as_their_files():
    model = helpers.model_of(helpers.mean_color, rules={"pixels": PixelRule((7350, 7469)).to_json()})
    for given in (THERMAL, Image.fromarray(THERMAL)):
        np.testing.assert_allclose(model.read(given), stretched(THERMAL), atol=0.6)
    for given in (drawing(), Image.fromarray(drawing())):
        np.testing.assert_array_equal(model.read(given)[..., 0], ~STROKES * 255)


def test_a_large_cached_image_does_not_lose_its_rule(monkeypatch):
    monkeypatch.setattr(serialization, "LARGE_BYTES", 1)
    with pixel_rule.using(PixelRule((7350, 7469))), decoding.remembering_files(1) as files:
        image = decoding.decode_image(png16(np.tile(THERMAL, (8, 8))), "a")
    np.testing.assert_array_equal(
        serialization.decode(bytearray(serialization.encode({"image": image}, files)))["image"], image
    )


@pytest.mark.parametrize(
    ("data", "level", "cause"),
    [(png16(THERMAL), 29, "flat colour"), (DRAWINGS["RGBA"], 0, "erased")],
    ids=["16", "alpha"],
)
def test_a_released_run_reads_as_it_did_and_is_told_so(tmp_path, data, level, cause):
    path = classes(tmp_path, data)
    config = official_ext.load_config("vgg16_custom", params_override=tiny.settings("vgg16_custom"), data=tmp_path)
    metadata = {**vars(DataInfo(["a", "b"])), "rules": None, "data": {"splits": {}}}
    dataset = models.make_task(config).for_stored_run(metadata).open_dataset(["a", "b"])
    with helpers.warnings_logged() as warnings:
        run_changes.warn_if_misread(dataset, metadata)
        for image in (dataset["validation"][0]["image"], helpers.model_of(helpers.mean_color).read(path)):
            assert (image == level).all()
    assert [cause in warning and "release" in warning for warning in warnings] == [True, True]


@pytest.mark.parametrize("case", ["degrees", "signed"])
def test_a_released_run_still_refuses_values_outside_the_type_s_range(case):
    with pixel_rule.using(PixelRule(is_format_1=True)), pytest.raises(BadFileError, match="outside 0 to"):
        decoding.decode_image(DEEP[case][0], "a")


def test_a_released_run_is_told_of_scrambled_bands():
    with pixel_rule.using(PixelRule(is_format_1=True)), collecting_notes() as notes:
        decoding.decode_image(DEEP["RGB in planes"][0], "a")
    assert notes[pixel_rule.LOST_BANDS] == 1


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", ["colour PNG", "three bands", "degrees"])
def test_damage_gives_an_image_or_a_named_error(case):
    random, refused = np.random.default_rng(1), 0
    for _ in range(40):
        data = np.frombuffer(DEEP[case][0], np.uint8).copy()
        data[random.integers(4, 200, 3)] = random.integers(0, 256, 3)
        try:
            with pixel_rule.using(PixelRule((0, 9000))):
                assert decoding.decode_image(data.tobytes(), "a").shape[2] == 3
        except BadFileError:
            refused += 1
    assert refused


@pytest.mark.slow
def test_the_range_goes_from_training_into_the_export(tmp_path):
    path = classes(tmp_path / "data", png16(THERMAL))
    changes = {"task.data.path": str(tmp_path / "data"), "trainer.train_steps": 1, **tiny.EAGER}
    tiny.train("vgg16_custom", tmp_path / "run", **changes)
    folder = official_ext.export(tmp_path / "run", export_dir=tmp_path / "export").export_dir
    model = official_ext.load_model(folder)
    np.testing.assert_allclose(model.read(path), stretched(THERMAL), atol=0.6)
    served = tf.saved_model.load(f"{folder}/saved_model").signatures["image_bytes"](
        inputs=tf.constant([png16(THERMAL)])
    )
    np.testing.assert_allclose(served["logits"][0], model(path)["logits"], rtol=1e-5)
