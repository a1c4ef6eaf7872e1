import numpy as np
import pytest
import rasterio

import official_ext
from official_ext.inference import drawing
from official_ext.inference.output_folder import MANIFEST
from official_ext.inference.scenes import Tiling
from tests.serving import helpers
from tests.serving.helpers import read_raster, write_raster


@pytest.fixture(scope="module")
def model(reference_fcn):
    return official_ext.load_model(reference_fcn)


def scene(height, width):
    return np.random.default_rng(0).integers(1, 6000, (height, width, 13), np.int16)


def test_tiles_cover_each_pixel_once_with_their_margin():
    rng = np.random.default_rng(0)
    for _ in range(200):
        height, width, size, margin = rng.integers([1, 1, 3, 0], [60, 60, 40, 9]).tolist()
        tiling, covered = Tiling((height, width), size, margin, even=rng.random() < 0.5), np.zeros((height, width))
        for tile, wider in tiling:
            covered[tile.top : tile.top + tile.height, tile.left : tile.left + tile.width] += 1
            for start, length, first, span, limit in zip(
                tile[:2], tile[2:], wider[:2], wider[2:], covered.shape, strict=True
            ):
                assert (
                    0 <= first <= max(start - margin, 0)
                    and min(start + length + margin, limit) <= first + span <= limit
                )
        assert (covered == 1).all() and len(tiling) == len(list(tiling))


@pytest.mark.slow
@pytest.mark.parametrize(("size", "tile_size"), [((300, 500), 256), ((33, 49), 16), ((3, 2), 256)])
def test_tiles_leave_no_seam(size, tile_size, model, tmp_path):
    bands = scene(*size)
    official_ext.predict(model, write_raster(tmp_path / "a.tif", bands), tmp_path / "out", tile_size=tile_size)
    np.testing.assert_array_equal(read_raster(tmp_path / "out/a.tif"), model(bands)["mask"])


@pytest.mark.slow
def test_a_narrower_margin_would_leave_one(model, tmp_path):
    bands, narrow = scene(64, 64), type(model)(model.run_batch, {**model.metadata, "margin": 2})
    official_ext.predict(narrow, write_raster(tmp_path / "a.tif", bands), tmp_path / "out", tile_size=16)
    assert (read_raster(tmp_path / "out/a.tif") != model(bands)["mask"]).any()


def test_the_real_scene_in_tiles_of_96_equals_it_in_one_piece(model, shared_data, tmp_path):
    (path,) = (shared_data / "sentinel2_flood/images").glob("*.tif")
    official_ext.predict(model, path, tmp_path, tile_size=96)
    with rasterio.open(path) as source, rasterio.open(tmp_path / path.name) as result:
        assert (result.crs, result.bounds) == (source.crs, source.bounds)
        np.testing.assert_array_equal(result.read(1), model(path)["mask"])


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "gap", "nodata"), [(np.int16, -9999, -9999), (np.float32, np.nan, None)])
def test_the_output_keeps_the_place_and_the_gaps(dtype, gap, nodata, model, tmp_path):
    bands = scene(300, 270).astype(dtype)
    bands[:110, :110], bands[200, 201, 5] = gap, gap
    official_ext.predict(model, write_raster(tmp_path / "a.tif", bands, nodata=nodata), tmp_path / "out", tile_size=100)
    with rasterio.open(tmp_path / "out/a.tif") as result:
        assert (result.crs, result.transform) == (helpers.PLACE["crs"], helpers.PLACE["transform"])
        assert result.block_shapes == [(256, 256)] and result.compression.name == "deflate"
        assert list(result.colormap(1)[1][:3]) == drawing.palette(2)[1].tolist()
        assert result.tags(1)["class_1"] == model.classes[1]
        np.testing.assert_array_equal(result.read_masks(1) == 0, ~(bands > 0).all(axis=2))


@pytest.mark.slow
def test_bad_rasters_are_named_and_leave_nothing(model, tmp_path):
    write_raster(tmp_path / "twelve.tif", scene(20, 20)[..., :12])
    whole = write_raster(tmp_path / "whole.tif", scene(90, 90)).read_bytes()
    (tmp_path / "cut.tif").write_bytes(whole[: len(whole) // 2])
    cut, twelve = official_ext.predict(model, tmp_path, tmp_path / "out", tile_size=32).problems
    assert cut.file.endswith("cut.tif") and "has 12 bands, but the model was trained on 13" in twelve.message
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"whole.tif", "whole.overlay.jpg", MANIFEST}


@pytest.mark.slow
def test_other_units_are_refused_and_can_be_converted(model, tmp_path):
    bands = scene(40, 40)
    path = write_raster(tmp_path / "a.tif", np.float32(bands[..., ::-1] - 1024) / 8192)
    (problem,) = official_ext.predict(model, path, tmp_path / "out", tile_size=16).problems
    assert "task.scale" in problem.message and not (tmp_path / "out/a.tif").exists()
    overrides = f"task.scale=8.192e3,task.offset=1024,task.bands={list(range(13, 0, -1))}"
    assert not official_ext.predict(model, path, tmp_path / "out", params_override=overrides).problems
    np.testing.assert_array_equal(read_raster(tmp_path / "out/a.tif"), model(bands)["mask"])


def test_an_rgb_model_takes_an_orthophoto_at_its_training_scale_and_refuses_other_bands(tmp_path):
    sizes, pixels = set(), helpers.blocks(100, 70)
    model = helpers.model_of(
        lambda images: sizes.add(images.shape[1:3]) or helpers.brightest_channel(images),
        data={"splits": {"train": {"heights": [32, 40], "widths": [32, 40]}}},
    )
    sizes.clear()
    write_raster(tmp_path / "photo.tif", pixels)
    write_raster(tmp_path / "sentinel.tif", scene(9, 9), interleave="band")
    (problem,) = official_ext.predict(model, tmp_path, tmp_path / "out").problems
    assert "13 bands" in problem.message and sizes == {(40, 40)}
    np.testing.assert_array_equal(read_raster(tmp_path / "out/photo.tif"), pixels.argmax(axis=2))
