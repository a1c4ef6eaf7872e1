"""Masks from polygons and run lengths."""

import contextlib
import json
import pickle
import re

import numpy as np
import pytest
from pycocotools import mask as coco_masks

from official_ext.common.errors import UserError
from official_ext.data.readers import label_studio
from official_ext.data.readers.parsers.mask_decoder import MaskOptions
from official_ext.data.source import UNLABELLED
from tests.data.readers import tool_exports as tools
from tests.data.readers.tool_exports import HEIGHT, NAMES, WIDTH, image
from tests.data.readers.writers import at, encode, load, read_boxes, read_masks, write

FORMS = ("coco", "yolo", "cvat", "labelme", "label_studio")
pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")  # pycocotools'


def square(left, top, side):
    return [[left, top], [left + side, top], [left + side, top + side], [left, top + side]]


def masks(source):
    loaded = load(source)
    assert not loaded.problems
    return [example["mask"] for example in loaded.examples]


def counts(source):
    """The pixels of each class in the first mask."""
    values, numbers = np.unique(masks(source)[0], return_counts=True)
    return {None if v == UNLABELLED else source.classes[v]: n for v, n in zip(values, numbers.tolist(), strict=True)}


def written(root, form, drawn, options=None, **request):
    getattr(tools, form)(root, {"a.jpg": drawn}, tuple(dict.fromkeys(name for name, _ in drawn)))
    return read_masks(at(root, **request), options or MaskOptions())


@pytest.mark.parametrize("form", FORMS)
def test_the_same_polygons_in_every_format_give_pycocotools_masks(tmp_path, form):
    random = np.random.default_rng(0)

    def polygon():
        # Some cross themselves, and some reach past the edge.
        points = random.uniform(0, 1, 2) + random.uniform(-0.3, 0.3, (random.integers(3, 12), 2))
        return (points * (WIDTH, HEIGHT)).tolist()

    truth = {f"{n:02}.jpg": [(NAMES[random.integers(3)], polygon()) for _ in range(n % 7)] for n in range(21)}
    getattr(tools, form)(tmp_path, truth)
    source = read_masks(at(tmp_path))
    assert (source.format, source.classes, list(source.warnings)) == (form, ("background", *NAMES), [])
    for mask, drawn in zip(masks(source), truth.values(), strict=True):
        expected = np.zeros((HEIGHT, WIDTH), np.int16)
        for name, points in drawn:
            runs = coco_masks.frPyObjects([np.ravel(points).tolist()], HEIGHT, WIDTH)
            expected[coco_masks.decode(runs)[..., 0] > 0] = 1 + NAMES.index(name)
        assert mask.dtype == np.int16 and (mask != expected).sum() <= 0.01 * (expected > 0).sum()
    again = read_masks(at(tmp_path, classes=tuple(source.classes)))
    assert again.splits["train"].settings == source.splits["train"].settings
    last = pickle.loads(pickle.dumps(list(again.splits["train"].items())[-1]))
    np.testing.assert_array_equal(last.load()["mask"], mask)


@pytest.mark.parametrize("form", ["coco", "cvat", "labelme", "label_studio"])
def test_run_length_masks_are_read_to_the_pixel(tmp_path, form):
    random = np.random.default_rng(1)
    drawn = [random.random((HEIGHT, WIDTH)) < share for share in (0.002, 0.1, 0.5, 0.99, 1)]
    getattr(tools, form)(tmp_path, {f"{n}.jpg": [("cat", pixels)] for n, pixels in enumerate(drawn)}, ("cat",))
    np.testing.assert_array_equal(masks(read_masks(at(tmp_path))), drawn)


def test_coco_crowds_parts_and_boxes_with_no_outline(tmp_path):
    crowd = {"size": [HEIGHT, WIDTH], "counts": [HEIGHT * (WIDTH - 2), 2 * HEIGHT]}
    parts = [np.ravel(square(*place)).tolist() for place in ((0, 0, 10), (5, 0, 10))]
    items = [
        {"category_id": 1, "segmentation": crowd, "iscrowd": 1},
        {"category_id": 2, "segmentation": parts},
        {"category_id": 3, "segmentation": [], "bbox": [10, 0, 10, 10]},
    ]
    image(tmp_path / "a.jpg")
    write(tmp_path / "result.json", json.dumps(tools.coco_document(items)))
    source = read_masks(at(tmp_path))
    assert counts(source) == {"ant": 100, "bee é": 150, None: 50, "background": 3700}
    assert masks(source)[0][:, -2:].min() == 1


@pytest.mark.parametrize("form", FORMS)
def test_overlap_holes_and_regions_with_no_label(tmp_path, form):
    drawn = [
        ("ant", square(12, 12, 2)),
        ("cat", square(10, 10, 30)),
        ("_background_", square(20, 20, 10)),
        ("ignore", square(35, 10, 10)),
    ]
    source = written(tmp_path, form, drawn)
    assert source.classes == (("ant", "cat", "_background_") if form == "yolo" else ("_background_", "ant", "cat"))
    assert counts(source) == {"cat": 750, None: 100, "_background_": 3150}
    assert load(source).notes["shapes hidden by later ones"] == 1


def test_cvat_layers_rectangles_and_ellipses(tmp_path):
    shapes = '<ellipse label="ant" cx="40" cy="25" rx="20" ry="10" rotation="90" z_order="1"/>'
    shapes += '<box label="cat" xtl="20" ytl="0" xbr="60" ybr="50" z_order="0"/><tag label="day"/>'
    image(tmp_path / "images/a.jpg")
    write(tmp_path / "annotations.xml", tools.cvat_xml(tools.cvat_image(shapes)))
    (mask,) = masks(read_masks(at(tmp_path)))
    rows, columns = np.mgrid[:HEIGHT, :WIDTH] + 0.5
    expected = np.where(np.hypot((columns - 40) / 10, (rows - 25) / 20) < 1, 1, 2 * (np.abs(columns - 40) < 20))
    assert (mask != expected).sum() < 20


TWO = [("ant", square(0, 0, 10)), ("cat", square(20, 20, 20))]


@pytest.mark.parametrize("form", FORMS)
def test_binary_masks(tmp_path, form):
    options = MaskOptions(binary=True)
    assert counts(written(tmp_path / "one", form, TWO[1:], options)) == {"background": 3600, "cat": 400}
    source = written(tmp_path / "two", form, TWO, options)
    assert counts(source) == {"background": 3500, "foreground": 500} and "ant, cat" in source.warnings[0]
    again = read_masks(at(tmp_path / "two", classes=tuple(source.classes)), options)
    assert counts(again) == counts(source) and again.splits["train"].settings == source.splits["train"].settings


def test_given_classes_need_a_background_unless_it_has_no_label(tmp_path):
    assert masks(written(tmp_path, "coco", TWO, classes=("cat", "ant", "background")))[0][
        [0, 25, 49], [0, 25, 0]
    ].tolist() == [1, 0, 2]
    with pytest.raises(UserError, match="Add 'background'"):
        written(tmp_path, "coco", TWO, classes=("ant", "cat"))
    sparse = written(tmp_path, "coco", TWO, MaskOptions(ignore_label=0))
    assert sparse.classes == ("ant", "cat") and counts(sparse) == {"ant": 100, "cat": 400, None: 3500}
    assert "'ant' is not one of" in load(written(tmp_path, "coco", TWO, classes=("background", "cat"))).problems[0]


def test_numbered_yolo_classes_keep_their_places_in_a_run(tmp_path):
    tools.yolo(tmp_path, {"a.jpg": TWO}, ("ant", "cat"))
    (tmp_path / "data.yaml").unlink()
    for classes in (None, ("background", "0", "1")):
        assert counts(read_masks(at(tmp_path, classes=classes))) == {"background": 3500, "0": 100, "1": 400}


@pytest.mark.parametrize("form", FORMS)
def test_boxes_alone_are_detection_data(tmp_path, form):
    with pytest.raises(UserError, match="yolo_custom"):
        written(tmp_path, form, [("cat", (10, 10, 20, 20))])


def test_mask_images_come_before_shapes(tmp_path):
    write(tmp_path / "masks/a.png", encode(np.ones((HEIGHT, WIDTH), np.uint8)))
    assert written(tmp_path, "cvat", TWO).format == "masks"


def test_shapes_follow_an_image_that_is_turned_or_resized(tmp_path):
    tools.cvat(tmp_path / "turned", {"a.png": TWO[1:]}, ("cat",))
    stored = np.zeros((HEIGHT, WIDTH), np.uint8)
    stored[20:40, 20:40] = 255
    write(tmp_path / "turned/images/a.png", encode(stored, orientation=6))
    tools.label_studio(tmp_path / "resized", {"a.png": [("cat", stored > 0)]})
    write(tmp_path / "resized/images/a.png", encode(stored[::2, ::2]))
    for name, shape in {"turned": (WIDTH, HEIGHT), "resized": (25, 40)}.items():
        (example,) = load(read_masks(at(tmp_path / name))).examples
        assert example["mask"].shape == shape and np.array_equal(example["mask"] * 255, example["image"][..., 0])


@pytest.mark.parametrize(
    ("region", "message"),
    [
        ({"size": [HEIGHT, WIDTH], "counts": [5, 5]}, "add up to 10 pixels"),
        ({"size": [WIDTH, HEIGHT], "counts": [0, WIDTH * HEIGHT]}, "not of the image's size"),
        ({"size": [10**5, 10**5], "counts": [10**10]}, "limit of 80,000,000 pixels"),
        ([[0, 0, 1e9, 0, 9, 9]], "far outside"),
        ([[0.1, 0.1, 0.5, 0.1, 0.5, 0.5]], "not as fractions"),
        ([[1, 2, 3, 4, 5]], "not pairs"),
    ],
)
def test_bad_regions_are_named(tmp_path, region, message):
    image(tmp_path / "a.jpg")
    write(tmp_path / "result.json", json.dumps(tools.coco_document([{"segmentation": region}])))
    (problem,) = load(read_masks(at(tmp_path))).problems
    assert "result.json: " in problem and message in problem


def test_a_brush_mask_that_is_cut_short_is_refused():
    with pytest.raises(ValueError, match="cut short"):
        label_studio.decode_brush(tools.brush(np.eye(8, dtype=bool))[:-9], 8, 8)


@pytest.mark.parametrize("form", [*FORMS, "box_table"])
def test_a_damaged_export_is_read_or_refused_and_never_crashes(tmp_path, form):
    drawn = [("cat", (10, 10, 20, 20)), TWO[0], ("ant", np.eye(HEIGHT, WIDTH, dtype=bool) & (np.arange(WIDTH) < 2))]
    getattr(tools, form)(tmp_path, {"a.jpg": drawn[: {"box_table": 1, "yolo": 2}.get(form, 3)]})
    (path,) = (path for path in tmp_path.rglob("*") if path.suffix in (".json", ".xml", ".txt", ".csv"))
    text, random = path.read_text(), np.random.default_rng(2)
    values = list(re.finditer(r'"[^"]*"|[\d.]+|null|\[[^][]*\]', text))
    for _ in range(30):
        start, end = values[random.integers(len(values))].span()
        other = random.choice(
            ["null", '""', '"x"', "[]", "{}", "[[]]", "[{}]", "-1", "0", "1e300", "NaN", "true", '"-7"']
        )
        path.write_text(text[:start] + other + text[end:])
        for read in (read_boxes, read_masks):
            with contextlib.suppress(UserError):
                source = read(at(tmp_path))
                examples = [example for split in source.splits for example in load(source, split).examples]
                assert all(0 <= value <= 1 for example in examples for value in np.ravel(example.get("boxes", [])))
