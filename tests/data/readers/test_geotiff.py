import concurrent.futures

import numpy as np
import pytest
import rasterio
import tensorflow as tf

from official_ext.common.errors import UserError
from official_ext.data.images import rasters
from official_ext.data.readers.parsers.raster_patches import SENTINEL_2_BANDS, RasterOptions
from tests.data.readers.writers import at, load, read_rasters, write, write_records

BANDS = np.arange(4 * 4 * 13, dtype=np.float32).reshape(4, 4, 13)
LABELS = np.arange(16).reshape(4, 4) % 3


def tiff(path, values, nodata=None, east=0, descriptions=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    values = np.atleast_3d(values)
    height, width, count = values.shape
    grid = {"crs": "EPSG:32630", "transform": rasterio.Affine(10, 0, east, 0, -10, 0)}
    with rasterio.open(path, "w", "GTiff", width, height, count, dtype=values.dtype, nodata=nodata, **grid) as file:
        file.write(values.transpose(2, 0, 1))
        if descriptions:
            file.descriptions = descriptions
    return path


def scene(root, name, image=BANDS, mask=LABELS, **options):
    tiff(root / "images" / name, image, **options)
    tiff(root / "masks" / name, mask.astype(np.int16), nodata=99)


def lists():
    bands = {name: BANDS[..., index].ravel().tolist() for index, name in enumerate(SENTINEL_2_BANDS)}
    return {**bands, "landcover": LABELS.ravel().astype(float).tolist(), "latitude": [1.5], "id": b"x"}


def tensors(labels, image=BANDS):
    return {key: tf.io.serialize_tensor(value).numpy() for key, value in (("inputs", image), ("labels", labels))}


@pytest.mark.parametrize("compression", ["GZIP", ""])
@pytest.mark.parametrize(
    "row",
    [
        lists,
        lambda: lists() | {"landcover": LABELS.astype(np.uint8).tobytes()},
        lambda: tensors(LABELS[..., None].astype(np.uint8)),
        lambda: tensors(LABELS),
        lambda: tensors(np.eye(3, dtype=np.float32)[LABELS]),
    ],
)
def test_every_form_of_record_is_the_same_patch(tmp_path, row, compression):
    write_records(tmp_path / "training/a.tfrecord.gz", [row()], compression)
    (example,) = load(read_rasters(at(tmp_path))).examples
    np.testing.assert_array_equal(example["image"], BANDS, strict=True)
    np.testing.assert_array_equal(example["mask"], LABELS.astype(np.int16), strict=True)


def test_bands_are_chosen_and_scaled(tmp_path):
    write_records(tmp_path / "r/a.tfrecord", [lists()])
    scene(tmp_path / "t", "a.tif", descriptions=SENTINEL_2_BANDS)
    for folder, bands in (("r", ("B8A", "B2")), ("t", ("B8A", "B2")), ("t", ("9", "2"))):
        (example,) = load(read_rasters(at(tmp_path / folder), RasterOptions(bands, scale=2, offset=-1))).examples
        np.testing.assert_array_equal(example["image"], BANDS[..., [8, 1]] * 2 - 1)


def test_bad_records_are_named(tmp_path):
    short = {key: value for key, value in lists().items() if key != "B10"}
    path = write_records(tmp_path / "a.tfrecord", [lists(), short, lists() | {"landcover": [0.5] * 16}])
    missing, fractional = load(read_rasters(at(path))).problems
    assert "#1: has no feature 'B10'" in missing and "whole numbers" in fractional
    with pytest.raises(UserError, match=r"label_key to one of: .*landcover"):
        read_rasters(at(path), RasterOptions(label_key="class"))
    write_records(path, [tensors(LABELS), tensors(LABELS, BANDS[..., :12])])
    assert "#1: has 12 bands, not 13" in load(read_rasters(at(path))).problems[0]


@pytest.mark.parametrize(("height", "width", "size", "count"), [(300, 500, 256, 4), (5, 7, 64, 1), (9, 8, 4, 6)])
def test_every_pixel_is_in_one_patch(tmp_path, height, width, size, count):
    numbers = np.arange(height * width).reshape(height, width)
    scene(tmp_path, "a.tif", numbers.astype(np.float32), numbers % 7)
    items = list(read_rasters(at(tmp_path), RasterOptions(patch_size=size)).splits["train"].items())
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        examples = list(pool.map(lambda item: item.load(), items))
    assert len(items) == count and {item.group for item in items} == {str(tmp_path / "images/a.tif")}
    assert sorted(np.concatenate([e["image"].ravel() for e in examples]).tolist()) == numbers.ravel().tolist()
    assert all(np.array_equal(e["image"][..., 0] % 7, e["mask"]) for e in examples)


def test_gaps_are_unlabelled(tmp_path):
    image, mask = BANDS.copy(), LABELS.copy()
    image[0, :3, 5] = -9999, np.nan, np.inf
    mask[1, :3] = -1, 99, 255
    scene(tmp_path, "a.tif", image, mask, nodata=-9999)
    (example,) = load(read_rasters(at(tmp_path))).examples
    assert np.argwhere(np.isnan(example["image"])).tolist() == [[0, 0, 5], [0, 1, 5], [0, 2, 5]]
    assert np.argwhere(example["mask"] == -1).tolist() == [[row, column] for row in (0, 1) for column in range(3)]
    with rasters.open_raster(tmp_path / "images/a.tif") as dataset:
        np.testing.assert_array_equal(rasters.read_window(dataset), example["image"])


def test_bad_scenes_are_all_named(tmp_path):
    scene(tmp_path, "a.tif", BANDS[..., :12])
    scene(tmp_path, "b.tif", mask=LABELS[:3])
    scene(tmp_path, "c.tif", east=500)
    for name in ("d.tif", "e.tif"):
        scene(tmp_path, name)
    write(tmp_path / "images/d.tif", '<VRTDataset rasterXSize="4" rasterYSize="4"><VRTRasterBand/></VRTDataset>')
    loaded = load(read_rasters(at(tmp_path)))
    causes = ("a.tif: has 12 bands", "b.tif: the mask is 4 x 3", "c.tif: covers other", "d.tif: not a readable")
    assert len(loaded.examples) == 1
    assert all(cause in problem for cause, problem in zip(causes, loaded.problems, strict=True))
