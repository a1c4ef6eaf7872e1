"""Polygons from a GIS as the labels of rasters."""

import json

import numpy as np
import pyogrio
import pytest
import rasterio
import shapely
from rasterio import features, warp

import official_ext
from official_ext import kinds
from official_ext.common.errors import UserError
from official_ext.data import readers
from official_ext.data.readers.parsers import raster_patches, vector_layers
from tests.data.readers.writers import at, load, read_rasters, rules_of_format, write

UTM, GRID = "EPSG:32633", rasterio.Affine(10, 0, 500_000, 0, -10, 4_000_000)


def scene(path, grid=GRID, crs=UTM, size=60):
    path.parent.mkdir(parents=True, exist_ok=True)
    with rasterio.open(path, "w", "GTiff", size, size, 2, crs, grid, "uint16") as file:
        file.write(np.indices((size, size), np.uint16) + 1)


def box(top, left, height, width):
    return shapely.box(left, top, left + width, top + height)


def vectors(path, shapes, crs="EPSG:4326", layer=None, grid=GRID, of=UTM, **columns):
    """Writes shapes that are given in a scene's pixels."""
    path.parent.mkdir(parents=True, exist_ok=True)
    placed = [shapely.affinity.affine_transform(shape, grid.to_shapely()) for shape in shapes]
    moved = [warp.transform_geom(of, crs or of, shape) for shape in placed]
    if path.suffix in (".geojson", ".json"):
        rows = [{key: values[at] for key, values in columns.items()} for at in range(len(shapes))]
        items = [{"type": "Feature", "geometry": g, "properties": row} for g, row in zip(moved, rows, strict=True)]
        named = (
            {"crs": {"type": "name", "properties": {"name": f"urn:ogc:def:crs:{crs.replace(':', '::')}"}}}
            if crs
            else {}
        )
        return write(path, json.dumps({"type": "FeatureCollection", **named, "features": items}))
    data = [np.array(values, object if isinstance(values[0], str) else None) for values in columns.values()]
    wkb = shapely.to_wkb([shapely.geometry.shape(each) for each in moved])
    kind = "Polygon" if path.suffix == ".shp" else "Unknown"
    pyogrio.raw.write(path, wkb, data, list(columns), layer=layer, geometry_type=kind, crs=crs)
    return path


def read(root, request=None, **options):
    chosen = {"format": "vectors", "format_options": options} if options else {}
    return read_rasters(at(root, **chosen, **(request or {})), raster_patches.RasterOptions(patch_size=16))


def mask(source, split="train", size=60):
    """Each pixel's class, by name. The scenes' bands hold the pixels' own places."""
    loaded, whole = load(source, split), np.full((size, size), -1)
    assert not loaded.problems and not source.problems[""]
    for example in loaded.examples:
        rows, columns = example["image"].astype(int).transpose(2, 0, 1) - 1
        whole[rows, columns] = example["mask"]
    return np.array([*source.classes, ""])[whole]


def counts(source, split="train"):
    return dict(zip(*(each.tolist() for each in np.unique(mask(source, split), return_counts=True)), strict=True))


TWO = [box(0, 0, 10, 20), box(30, 30, 20, 20)]


@pytest.mark.filterwarnings("ignore:'crs' was not provided")
@pytest.mark.parametrize("seed", range(12))
def test_any_polygons_in_any_format_and_crs_give_the_pixels_whose_centres_they_hold(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(readers.vectors, "_BLOCK", 32)
    rng, grid = np.random.default_rng(seed), rasterio.Affine(10, seed, 500_000, seed, -10, 4_000_000)
    shapes = [
        shapely.convex_hull(shapely.multipoints(rng.uniform(-15, 45, 2) + rng.uniform(0, 35, (6, 2)))) for _ in range(8)
    ]
    shapes[0] = shapes[0].difference(shapes[0].centroid.buffer(2))
    names = ["forêt", "water", *rng.choice(["forêt", "water", "ignore"], 6).tolist()]
    scene(tmp_path / "images/a.tif", grid)
    suffix, crs = ("geojson", "gpkg", "shp")[seed % 3], ("EPSG:4326", "EPSG:3857", "EPSG:3035", None)[seed % 4]
    vectors(tmp_path / f"labels/a.{suffix}", shapes, crs, grid=grid, Class=names)
    rows, columns = np.indices((60, 60)) + 0.5
    expected = np.full((60, 60), "", object)
    for shape, name in sorted(zip(shapes, names, strict=True), key=lambda each: (each[1] == "ignore", -each[0].area)):
        expected[shapely.contains_xy(shape, columns, rows)] = "" if name == "ignore" else name
    assert (mask(read(tmp_path, background="none")) != expected).sum() <= 1


def test_what_a_pixel_in_no_polygon_is(tmp_path):
    scene(tmp_path / "a.tif")
    vectors(tmp_path / "labels.geojson", TWO, label=["crop", "water"])
    assert counts(read(tmp_path)) == {"": 3000, "crop": 200, "water": 400}
    assert counts(read(tmp_path, background="rest")) == {"rest": 3000, "crop": 200, "water": 400}
    vectors(tmp_path / "area.shp", [box(0, 0, 40, 60)], "EPSG:3857")
    assert counts(source := read(tmp_path)) == {"": 1200, "background": 2000, "crop": 200, "water": 200}
    assert load(source).notes["pixels of polygons outside the area, left unlabelled"] == 200
    with pytest.raises(UserError, match=r"Add 'background' to task\.data\.classes"):
        read(tmp_path, {"classes": ("crop", "water")})
    assert counts(read(tmp_path, {"classes": ("crop", "water", "town")}))["town"] == 2000
    vectors(tmp_path / "area.shp", TWO)
    assert read(tmp_path).classes == ["crop", "water"]


def test_one_class_has_a_background_and_an_empty_file_is_a_scene_of_it(tmp_path):
    for name in ("train/images/a", "train/images/unlabelled", "val/images/b"):
        scene(tmp_path / f"{name}.tif")
    vectors(tmp_path / "train/labels/a_buildings.geojson", TWO, id=[1, 2])
    vectors(tmp_path / "val/labels/b_buildings.geojson", [])
    source = read(tmp_path)
    assert counts(source) == {"background": 3000, "buildings": 600}
    assert counts(source, "validation") == {"background": 3600}
    assert list(source.left_out) == [str(tmp_path / "train/images/unlabelled.tif")]


def test_layers_as_classes_areas_and_splits(tmp_path):
    scene(tmp_path / "a.tif")
    for name, shape in {"water": TWO[0], "burnt_area": TWO[1], "surveyed": box(0, 0, 50, 60)}.items():
        vectors(tmp_path / "work.gpkg", [shape], layer=name)
    assert counts(read(tmp_path, area="surveyed")) == {"": 600, "background": 2400, "burnt area": 400, "water": 200}
    (tmp_path / "work.gpkg").unlink()
    for split, shape in zip(("train", "val"), TWO, strict=True):
        vectors(tmp_path / f"{split}.geojson", [shape], label=["roof"])
    with pytest.raises(UserError, match="two splits"):
        read(tmp_path)
    for split, top in (("train", 0), ("val", 30)):
        vectors(tmp_path / f"{split}_area.geojson", [box(top, 0, 30, 60)])
    assert [counts(read(tmp_path), split)["roof"] for split in ("train", "validation")] == [200, 400]


@pytest.mark.parametrize(
    ("columns", "yaml", "classes", "class_ids"),
    [
        ({"DN": [0, 1.0]}, "", ["0", "1"], None),
        ({"code": ["10", 80]}, "", ["10", "80"], [10, 80]),
        ({"code": [10, 80]}, "names: {10: trees, 80: water}", ["trees", "water"], [10, 80]),
        ({"class": [1, 2]}, "names: [trees, water]", ["trees", "water"], [1, 2]),
        ({"Classvalue": [7, 3], "Classname": ["trees", "water "]}, "", ["trees", "water"], None),
        ({"class": ["trees", "water"]}, "names: {10: trees, 80: water}", ["trees", "water"], [10, 80]),
        ({"class": ["x", "x"], "crop": ["oats", "rye"]}, "columns: {class: crop}", ["oats", "rye"], None),
    ],
)
def test_the_class_attribute_and_its_codes(tmp_path, columns, yaml, classes, class_ids):
    scene(tmp_path / "images/a.tif")
    vectors(tmp_path / "drawn.geojson", TWO, **columns)
    write(tmp_path / "data.yaml", f"train: {{images: images, labels: drawn.geojson}}\n{yaml}")
    source = read(tmp_path)
    assert (list(source.classes), source.class_ids, source.warnings) == (classes, class_ids, [])
    assert counts(source) == {"": 3000, classes[0]: 200, classes[1]: 400}
    # A run reads other data by its own rule, though that has one class only.
    vectors(tmp_path / "drawn.geojson", TWO[1:], **{key: values[1:] for key, values in columns.items()})
    run = {"classes": tuple(classes), "rules": json.loads(json.dumps(source.rules))}
    assert counts(read(tmp_path, run)) == {"": 3200, classes[1]: 400}


def test_what_is_unclear_or_left_out_is_named(tmp_path):
    scene(tmp_path / "a.tif")
    vectors(tmp_path / "a.geojson", TWO, crop=["oats", "rye"], owner=["Ada", "Ben"])
    with pytest.raises(UserError, match=r"a\.geojson: .*crop \(oats, rye\).*class_attribute"):
        read(tmp_path)
    with pytest.raises(UserError, match="Did you mean 'crop'"):
        read(tmp_path, class_attribute="crops")
    bow_tie = shapely.Polygon([(20, 0), (40, 10), (40, 0), (20, 10)])
    shapes = [*TWO, bow_tie, shapely.Point(3, 3), box(900, 0, 5, 5), box(50, 0, 10, 10)]
    vectors(tmp_path / "a.geojson", shapes, None, label=["oats", "rye", "oats", "rye", "far", None])
    source = read(tmp_path)
    assert counts(source) == {"": 2900, "oats": 300, "rye": 400}
    for remark in ("1 features are points", "1 features lie on no scene", "have no CRS", "1 features have no 'label'"):
        assert remark in "".join(source.warnings)
    vectors(tmp_path / "a.geojson", [box(900, 0, 5, 5)], label=["far"])
    assert "Check its CRS" in read(tmp_path).problems[""][0].message


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.geojson", '{"features": [{"geometry": {"type": "Polygon", "coordinates": [[1, 2]]}}]}', "feature 1"),
        ("a.geojson", '{"features": [], "crs": {"type": "link", "properties": {"href": "a.prj"}}}', "crs"),
        ("a.geojson", '{"features": [{"geometry": null}, {"geometry": null}, {"geometry": null}]}', "limit of 2"),
        ("a.gpkg", "<OGRVRTDataSource/>", "does not begin"),
        ("a.gpkg", "SQLite format 3\0 and no more", "cannot be read"),
        ("a.shp", b"\0\0\x27\x0a", ".dbf"),
    ],
)
def test_bad_files_are_named(tmp_path, monkeypatch, name, content, cause):
    monkeypatch.setattr(vector_layers, "MAX_FEATURES", 2)
    scene(tmp_path / "a.tif")
    write(tmp_path / name, content)
    (problem,) = read(tmp_path).problems[""]
    assert problem.file.endswith(name) and cause in problem.message


def test_masks_come_first_and_other_experiments_point_here(tmp_path):
    scene(tmp_path / "images/a.tif")
    vectors(tmp_path / "labels/a.geojson", TWO)
    with pytest.raises(UserError, match=r"vectors.*--experiment=fcn_land_cover"):
        readers.read(at(tmp_path), (kinds.Mask(),))
    scene(tmp_path / "masks/a.tif")
    assert read(tmp_path).format == "geotiff"
    assert counts(read(tmp_path, background="auto")) == {"background": 3000, "foreground": 600}


def test_long_edges_and_the_antimeridian(tmp_path):
    """The parallel at 60 degrees north is a straight edge in longitude and latitude, and bends across the scene."""
    grid = rasterio.Affine(4000, 0, 550_000, 0, -4000, 6_770_000)
    scene(tmp_path / "a.tif", grid, "EPSG:32660")
    north = [shapely.box(100, 60, 180, 80), shapely.box(-180, 60, -100, 80)]
    vectors(tmp_path / "ice.geojson", north, grid=rasterio.Affine.identity(), of="EPSG:4326")
    rows, columns = np.indices((60, 60)).reshape(2, -1)
    longitude, latitude = warp.transform("EPSG:32660", "EPSG:4326", *rasterio.transform.xy(grid, rows, columns))
    assert min(longitude) < 0 < max(longitude)
    np.testing.assert_array_equal(mask(read(tmp_path)).ravel() == "ice", np.array(latitude) > 60)


@pytest.mark.parametrize(
    ("suffix", "crs", "drawn"),
    [("geojson", "EPSG:3857", (0, 1)), ("gpkg", "EPSG:32630", (1,)), ("shp", "EPSG:3035", (0, 1))],
)
def test_the_flood_mask_as_polygons_gives_its_own_counts(tmp_path, shared_data, suffix, crs, drawn):
    (image,) = (shared_data / "sentinel2_flood/images").glob("*.tif")
    (tmp_path / image.name).symlink_to(image)
    with rasterio.open(shared_data / "sentinel2_flood/masks" / image.name) as file:
        values, place = file.read(1), {"grid": file.transform, "of": file.crs}
    found = [(shapely.geometry.shape(shape), int(value)) for shape, value in features.shapes(values)]
    shapes, codes = zip(*(each for each in found if each[1] in drawn), strict=True)
    vectors(tmp_path / f"flood.{suffix}", shapes, crs, DN=codes, **place)
    if len(drawn) == 1:
        vectors(tmp_path / f"area.{suffix}", [shape for shape, value in found if value >= 0], crs, **place)
    result = official_ext.check("fcn_land_cover", data=tmp_path)
    assert not result.problems and not result.files.left_out
    expected = {str(value): int((values == value).sum()) for value in (0, 1)}
    assert result.splits["train"].class_counts == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("name", ["a.geojson", "a.gpkg"])
def test_a_point_labels_its_pixel(tmp_path, name):
    scene(tmp_path / "a.tif")
    places = np.random.default_rng(0).permutation(3600)[:6]
    points = shapely.points(np.stack([places % 60 + 0.3, places // 60 + 0.7], axis=1))
    vectors(tmp_path / name, [*points[:4], shapely.multipoints(points[4:])], label=["oak"] * 4 + ["lake"])
    found = mask(read(tmp_path)).ravel()
    assert found[places].tolist() == ["oak"] * 4 + ["lake"] * 2 and np.count_nonzero(found) == 6
    (tmp_path / name).unlink()
    vectors(tmp_path / name, points, label=["oak"] * 6)
    with pytest.raises(UserError, match="needs two classes"):
        read(tmp_path)
    assert counts(read(tmp_path, background="grass")) == {"grass": 3594, "oak": 6}


def test_points_beside_polygons_count_if_they_have_the_class_attribute(tmp_path):
    scene(tmp_path / "a.tif")
    vectors(tmp_path / "fields.geojson", TWO, label=["oats", "rye"])
    vectors(tmp_path / "wells.geojson", [shapely.Point(55.5, 1.5)], depth=[3])
    vectors(tmp_path / "more.geojson", [shapely.Point(55.5, 5.5)], label=["rye"])
    assert counts(read(tmp_path)) == {"": 2999, "oats": 200, "rye": 401}
    assert counts(read(tmp_path, {"rules": rules_of_format(2)}))["rye"] == 400


@pytest.mark.parametrize(
    "name",
    [
        "urn:ogc:def:crs,crs:EPSG::32633,crs:EPSG::5773",
        "EPSG:32633+5773",
        "urn:ogc:def:crs:EPSG:6.18.3:32633",
        "http://www.opengis.net/def/crs/EPSG/0/32633",
    ],
)
def test_a_crs_with_heights_is_read_by_its_first_part(tmp_path, name):
    scene(tmp_path / "a.tif")
    document = json.loads(vectors(tmp_path / "a.geojson", TWO, UTM, label=["oats", "rye"]).read_text())
    write(tmp_path / "a.geojson", json.dumps({**document, "crs": {"type": "name", "properties": {"name": name}}}))
    source = read(tmp_path)
    assert counts(source) == {"": 3000, "oats": 200, "rye": 400} and not source.warnings


def test_a_scene_with_no_mask_follows_missing_labels(tmp_path):
    for name in ("images/a.tif", "images/b.tif"):
        scene(tmp_path / name, size=8)
    (tmp_path / "masks").mkdir()
    with rasterio.open(tmp_path / "masks/a.tif", "w", "GTiff", 8, 8, 1, UTM, GRID, "uint8") as file:
        file.write(np.eye(8, dtype=np.uint8)[None])
    assert "missing_labels" in load(read(tmp_path)).problems[0]
    for setting, sums in (("skip", [8]), ("background", [8, 0])):
        assert list(map(np.sum, load(read(tmp_path, {"missing_labels": setting})).each("mask"))) == sums
