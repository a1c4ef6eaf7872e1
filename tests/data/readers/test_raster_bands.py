"""Rasters as tools really write them: in training, and at prediction by the rules that training stored."""

import json
import os

import numpy as np
import pytest
import rasterio
from PIL import Image
from rasterio.control import GroundControlPoint
from rasterio.enums import ColorInterp

import official_ext
from official_ext.data.readers.parsers.raster_patches import RasterOptions
from tests.data.readers.writers import at, load, misread, read_rasters, rules_of_format, write
from tests.serving import helpers

GRID = rasterio.Affine(10, 0, 500_000, 0, -10, 4_000_000)
NAMES = ("blue", "green", "red", "nir")
BANDS = np.random.default_rng(0).integers(500, 3000, (60, 60, 4)).astype(np.uint16)
HALVES = np.repeat(np.uint8([0, 1]), 1800).reshape(60, 60)
THIRDS = np.repeat(np.uint8([0, 1, 2]), 1200).reshape(60, 60)


def tiff(path, values, tags=None, alpha=False, **profile):
    path.parent.mkdir(parents=True, exist_ok=True)
    values = np.atleast_3d(values)
    height, width, count = values.shape
    profile = {"crs": "EPSG:32633", "transform": GRID, "dtype": values.dtype, **profile}
    with rasterio.open(path, "w", "GTiff", width, height, count, **profile) as file:
        if alpha:
            file.colorinterp = [*file.colorinterp[:-1], ColorInterp.alpha]
        for key, value in (tags or {}).items():
            setattr(file, key, value if isinstance(value, tuple) else (value,) * count)
        file.write(values.transpose(2, 0, 1))
    return path


def scene(root, name="a", image=BANDS, mask=HALVES, of_mask=None, **profile):
    tiff(root / f"masks/{name}.tif", mask, **(of_mask or {}))
    return tiff(root / f"images/{name}.tif", image, **profile)


def read(root, request=None, **options):
    source = read_rasters(at(root, **(request or {})), RasterOptions(**options))
    return source, load(source)


def counts(loaded):
    assert not loaded.problems
    labels = np.concatenate([example["mask"].ravel() for example in loaded.examples])
    return np.bincount(labels[labels >= 0]).tolist()


def model_for(source, channels=4, classes=("a", "b", "c"), **settings):
    """Its class is the largest of the first bands, and it hands its input back."""
    return helpers.model_of(
        lambda images: {"mask": np.nan_to_num(images[..., : len(classes)]).argmax(axis=3).astype(np.int32)},
        classes,
        channels=channels,
        raster=settings or {"bands": None},
        rules=json.loads(json.dumps(source.rules)),
        class_ids=source.class_ids,
        network_input_size=None,
        margin=0,
    )


def test_bands_are_matched_by_name_between_scenes_and_at_prediction(tmp_path):
    order = [2, 1, 0, 3]
    turned = scene(tmp_path, "a", BANDS[..., order], tags={"descriptions": ("Red", "Green", "Blue", "NIR")})
    for name in "bc":
        scene(tmp_path, name, tags={"descriptions": NAMES})
    source, loaded = read(tmp_path)
    assert [np.array_equal(example["image"], BANDS) for example in loaded.examples] == [True] * 3
    assert "a.tif: the bands are matched by name" in source.warnings[0]
    model = model_for(source)
    official_ext.predict(model, turned, tmp_path / "out", pictures=False)
    np.testing.assert_array_equal(helpers.read_raster(tmp_path / "out/a.tif"), BANDS[..., :3].argmax(axis=2))
    more = tiff(tmp_path / "more.tif", BANDS[..., [3, 3, 0, 1, 2]], {"descriptions": ("swir", "nir", *NAMES[:3])})
    np.testing.assert_array_equal(model.read(more), BANDS)
    other = tiff(tmp_path / "other.tif", BANDS, {"descriptions": (*NAMES[:3], "swir")})
    assert "swir" in official_ext.predict(model, other, tmp_path / "out").problems[0].message
    with helpers.warnings_logged() as warnings:
        model.read(tiff(tmp_path / "unnamed.tif", BANDS))
    assert "by position" in warnings[0]
    released, loaded = read(tmp_path, {"rules": rules_of_format(1)})
    np.testing.assert_array_equal(loaded.examples[0]["image"], BANDS[..., order])
    assert "matched by name" in misread(released)["bands_by_position"]


def test_scale_and_offset_tags_bring_scenes_to_one_unit(tmp_path):
    scene(tmp_path, "a", tags={"scales": 1e-4})
    shifted = scene(tmp_path, "b", BANDS + 1000, tags={"scales": 1e-4, "offsets": -0.1})
    source, loaded = read(tmp_path)
    for image in (*(example["image"] for example in loaded.examples), model_for(source).read(shifted)):
        np.testing.assert_allclose(image, BANDS, atol=0.01)
    assert "b.tif: the values are converted" in source.warnings[0]
    scene(tmp_path, "b", np.float32(BANDS * 1e-4))
    assert "task.unit_tags=apply" in read(tmp_path)[1].problems[0]
    np.testing.assert_allclose(read(tmp_path, unit_tags="apply")[1].examples[1]["image"], BANDS, atol=0.01)


def test_further_pages_are_named(tmp_path):
    page = Image.fromarray(HALVES)
    page.save(scene(tmp_path), save_all=True, append_images=[page, page])
    assert "a.tif: only the first of 3 pages" in read(tmp_path)[0].warnings[0]


def test_other_units_are_named(tmp_path):
    scene(tmp_path, "a", tags={"units": "m"})
    scene(tmp_path, "b", tags={"units": "m"})
    scene(tmp_path, "c", tags={"units": "ft"})
    scene(tmp_path, "d", np.float32(BANDS * 1e-4))
    source, loaded = read(tmp_path)
    assert "c.tif: has the unit 'ft'" in loaded.problems[0]
    assert "d.tif: the values are over 100 times smaller" in source.warnings[0]


@pytest.mark.parametrize(
    ("dtype", "fill", "options"),
    [("float32", -3.4028235e38, {}), ("float64", -1.797e308, {}), ("int16", -9999, {}), ("uint16", 0, {"nodata": 0})],
)
def test_a_rim_with_no_nodata_tag_is_a_gap(tmp_path, dtype, fill, options):
    image = BANDS.astype(dtype)
    image[:, :10] = fill
    path = scene(tmp_path, image=image)
    source, loaded = read(tmp_path, **options)
    assert counts(loaded) == [1500, 1500]
    assert np.isnan(model_for(source, **options).read(path)).all(axis=2).sum() == 600


@pytest.mark.parametrize("tags", [{"descriptions": NAMES}, {}])
def test_near_infrared_that_is_tagged_as_alpha_is_a_band(tmp_path, tags):
    image = (BANDS // 12).astype(np.uint8)
    image[HALVES == 1, 3] = 0
    path = scene(tmp_path, image=image, tags=tags)
    source, loaded = read(tmp_path)
    assert counts(loaded) == [1800, 1800]
    np.testing.assert_array_equal(model_for(source).read(path), image)
    assert counts(read(tmp_path, alpha="transparency")[1]) == [1800]


@pytest.mark.parametrize(("dtype", "count", "opaque"), [("uint16", 5, 65535), ("float32", 3, 1), ("uint8", 3, 255)])
def test_alpha_marks_gaps_and_is_no_band(tmp_path, dtype, count, opaque):
    image = np.full((60, 60, count + 1), opaque, dtype)
    image[..., :count], image[:, :10, count] = 7, 0
    path = scene(tmp_path, image=image, alpha=True)
    source, loaded = read(tmp_path)
    assert counts(loaded) == [1500, 1500] and loaded.examples[0]["image"].shape[2] == count
    official_ext.predict(model_for(source, count), path, tmp_path / "out", pictures=False)
    assert (helpers.read_raster(tmp_path / "out/a.tif") == 255).sum() == 600


@pytest.mark.parametrize(
    ("mask", "classes", "options", "expected"),
    [
        (HALVES, None, {}, [1800, 1800]),
        (HALVES * 255, None, {"ignore_label": None}, [1800, 1800]),
        (HALVES, None, {"ignore_label": 0}, [0, 1800]),
        (THIRDS, ("land", "water", "ice"), {}, [1200, 1200, 1200]),
        (THIRDS, ("water", "ice"), {}, [1200, 1200]),
        (THIRDS, None, {}, [0, 1200, 1200]),
        (THIRDS, None, {"class_values": (0, 1, 2)}, [1200, 1200, 1200]),
    ],
)
def test_the_nodata_of_a_mask_is_a_class_or_is_named(tmp_path, mask, classes, options, expected):
    scene(tmp_path, mask=mask, of_mask={"nodata": 0})
    source, loaded = read(tmp_path, {"classes": classes}, **options)
    assert counts(loaded) == expected
    assert options.get("ignore_label") == 0 or "nodata" in source.warnings[0]


@pytest.mark.parametrize(("codes", "nodata"), [((10, 40, 80), 255), ((1, 2, 255), 254), ((111, 311, 512), 65535)])
def test_land_cover_codes_are_classes_and_are_written_back(tmp_path, codes, nodata):
    path = scene(tmp_path, mask=np.uint16(codes)[THIRDS])
    write(tmp_path / "data.yaml", "train: images\nnames: {{{}: trees, {}: crops, {}: water}}".format(*codes))
    source, loaded = read(tmp_path)
    assert counts(loaded) == [1200] * 3 and list(source.classes) == ["trees", "crops", "water"]
    official_ext.predict(model_for(source, classes=source.classes), path, tmp_path / "out")
    with rasterio.open(tmp_path / "out/a.tif") as result:
        np.testing.assert_array_equal(result.read(1), np.array(codes)[BANDS[..., :3].argmax(axis=2)])
        assert result.nodata == nodata and result.tags(1)[f"class_{codes[2]}"] == "water"


@pytest.mark.parametrize(
    ("image_crs", "mask_crs", "shift", "is_accepted"),
    [
        ("EPSG:3035", "+proj=laea +lat_0=52 +lon_0=10 +x_0=4321000 +y_0=3210000 +ellps=GRS80 +units=m", 0, True),
        ("EPSG:32633+5773", "EPSG:32633", 0, True),
        ("EPSG:32633", "EPSG:32634", 0, False),
        (None, None, 0, True),
        (None, None, 16, False),
        ("EPSG:32633", None, 16, False),
    ],
)
def test_a_mask_must_lie_on_its_image_however_the_crs_is_spelt(tmp_path, image_crs, mask_crs, shift, is_accepted):
    grid = rasterio.Affine(10, 0, GRID.c + 10 * shift, 0, -10, GRID.f)
    scene(tmp_path, crs=image_crs, of_mask={"crs": mask_crs, "transform": grid})
    problems = read(tmp_path)[1].problems
    assert not problems if is_accepted else "covers other ground" in problems[0]


@pytest.mark.parametrize(
    ("image", "crs"),
    [(HALVES * 200, "EPSG:32633"), (np.dstack([HALVES * 200] * 3), None), (BANDS[..., 0], "EPSG:32633")],
)
def test_a_model_for_photographs_keeps_the_place(tmp_path, image, crs):
    model = helpers.model_of(
        lambda images: {"mask": (images[..., 1] > 5).astype(np.int32)}, margin=0, network_input_size=None
    )
    path = tiff(tmp_path / "a.tif", image, crs=crs)
    official_ext.predict(model, path, tmp_path / "out", tile_size=32, pictures=False)
    with rasterio.open(tmp_path / "out/a.tif") as result:
        assert (result.crs, result.transform) == (crs, GRID)
        np.testing.assert_array_equal(result.read(1), model(path)["mask"])


@pytest.mark.parametrize("output", [b"out", b"r\xe9sultats"])
def test_odd_rasters_do_not_stop_the_others(tmp_path, output):
    folder, output = tmp_path / "in", tmp_path / os.fsdecode(output)
    points = [GroundControlPoint(row, column, column * 2, row * 3) for row, column in ((0, 0), (0, 60), (60, 0))]
    tiff(folder / "a.tif", BANDS, gcps=points, crs=rasterio.CRS(), transform=None)
    tiff(folder / "b.tif", BANDS.astype(np.complex64), dtype="complex_int16")
    tiff(folder / "c.tif", BANDS).rename(folder / os.fsdecode(b"caf\xe9.tif"))
    scene(tmp_path / "data")
    result = official_ext.predict(model_for(read(tmp_path / "data")[0]), folder, output)
    assert result.count == 2 and "complex" in result.problems[0].message
    output = output.rename(tmp_path / "done")
    with rasterio.open(output / "a.tif") as first:
        assert [point.x for point in first.gcps[0]] == [0, 120, 0]
    np.testing.assert_array_equal(helpers.read_raster(output / "caf.tif"), BANDS[..., :3].argmax(axis=2))
