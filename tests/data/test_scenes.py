"""Rasters as a data set: their sidecar files, empty bands and held-out share."""

import numpy as np
import pytest
import rasterio

import official_ext
from official_ext.data import fingerprint
from tests.data.datasets import open_dataset
from tests.data.readers.writers import write

PLACE = {"driver": "GTiff", "crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 0, 0, -10, 0)}


def write_scene(root, name, image, mask):
    for folder, values in (("images", image), ("masks", mask[None].astype(np.uint8))):
        (root / folder / name).parent.mkdir(parents=True, exist_ok=True)
        count, height, width = values.shape
        with rasterio.open(
            root / folder / name, "w", height=height, width=width, count=count, dtype=values.dtype, **PLACE
        ) as file:
            file.write(values)


def scene(seed=0):
    image = np.random.default_rng(seed).integers(100, 999, (3, 8, 16)).astype(np.float32)
    image[:, :2] = 7
    return image, np.indices((8, 16))[1] % 2


def band_metadata(text):
    bands = "".join(f'<PAMRasterBand band="{band}">{text}</PAMRasterBand>' for band in (1, 2, 3))
    return f"<PAMDataset>{bands}</PAMDataset>"


@pytest.mark.parametrize("stream", [False, True])
def test_sidecars_count_where_they_alter_the_examples(tmp_path, stream):
    write_scene(tmp_path, "train/a.tif", *scene())
    write_scene(tmp_path, "val/b.tif", *scene(1))

    def read():
        summary = open_dataset("fcn_land_cover", tmp_path, task__train_data__stream=stream)["train"].summary
        return summary.class_counts.total(), summary.fingerprint

    plain, sidecar = read(), tmp_path / "images/train/a.tif.aux.xml"
    write(sidecar, band_metadata('<Metadata><MDI key="STATISTICS_MEAN">5</MDI></Metadata>'))
    assert read() == plain
    write(sidecar, band_metadata("<NoDataValue>7</NoDataValue>"))
    pixels, with_nodata = read()
    assert (plain[0], pixels) == (128, 96)
    stored = {"data_fingerprint": {"train": plain[1]}}
    assert not fingerprint.is_unchanged(with_nodata, {"format_version": 2, **stored}, "train")
    assert fingerprint.is_unchanged(with_nodata, {"format_version": 1, **stored}, "train")
    sidecar.unlink()
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False), rasterio.open(sidecar.with_name("a.tif"), "r+") as file:
        file.write_mask(np.indices((8, 16))[0] > 0)
    masked = read()
    sidecar.with_name("a.tif.msk").unlink()
    assert (masked[0], read()[0]) == (112, 128) and masked[1] != read()[1]


def test_a_band_with_no_value_is_named(tmp_path):
    image, mask = scene()
    write_scene(tmp_path, "val/b.tif", image, mask)
    image[1] = np.nan
    write_scene(tmp_path, "train/a.tif", image, mask)
    (problem,) = official_ext.check("fcn_land_cover", data=tmp_path).problems
    assert "band 2 is NaN or nodata in all of the train split" in problem.message


def test_validating_on_the_one_training_scene_is_warned_of(tmp_path):
    def is_warned():
        found = official_ext.check("fcn_land_cover", data=tmp_path, params_override={"task.patch_size": 4})
        return any("cut from the one training scene" in warning for warning in found.warnings)

    write_scene(tmp_path, "a.tif", *scene())
    assert is_warned()
    write_scene(tmp_path, "b.tif", *scene(1))
    assert not is_warned()
