"""Each tool's masks, read as one for each object, and written back as pre-labels."""

import io
import json

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_masks

from official_ext import kinds
from official_ext.common.errors import UserError
from official_ext.data import readers
from official_ext.data.readers import writers
from tests.data.readers import tool_exports as tools
from tests.data.readers.tool_exports import HEIGHT, WIDTH
from tests.data.readers.writers import at, encode, load, write
from tests.kinds.test_instance_masks import KIND, MASKS, blobs, boxes_of

SIZE = HEIGHT, WIDTH
# Two with the same box, which only their outlines tell apart.
POLYGONS = [[(10, 5), (50, 5), (10, 45)], [(50, 45), (50, 5), (10, 45)], [(55.5, 2), (79, 9.25), (70, 48), (64, 20)]]


def read(root, **request):
    return readers.read(at(root, **request), [KIND], readers.BoxOptions())


def assert_holds(source, masks, names=None):
    loaded = load(source)
    assert not loaded.problems, loaded.problems
    (example,) = loaded.examples
    np.testing.assert_array_equal([MASKS.pixels(value, SIZE) for value in example["masks"]], masks)
    assert names is None or [source.classes[label] for label in example["classes"]] == names
    return example


def filled(points):
    return coco_masks.decode(coco_masks.frPyObjects([np.ravel(points).tolist()], *SIZE))[..., 0] > 0


def via(root, truth):
    regions = [
        {
            "shape_attributes": {"name": "polygon", "all_points_x": xs, "all_points_y": ys},
            "region_attributes": {"label": name},
        }
        for name, points in truth["a.jpg"]
        for xs, ys in [zip(*points, strict=True)]
    ]
    tools.image(root / "a.jpg")
    write(root / "via.json", json.dumps({"a": {"filename": "a.jpg", "regions": regions, "file_attributes": {}}}))


@pytest.mark.parametrize("tool", [tools.coco, tools.yolo, tools.cvat, tools.labelme, tools.label_studio, via])
def test_polygons_have_the_pixels_that_pycocotools_gives_them(tmp_path, tool):
    tool(tmp_path, {"a.jpg": [("cat", points) for points in POLYGONS]})
    assert_holds(read(tmp_path), list(map(filled, POLYGONS)), ["cat"] * 3)


@pytest.mark.parametrize("tool", [tools.coco, tools.cvat, tools.labelme, tools.label_studio])
def test_brushes_keep_their_holes_and_pieces(tmp_path, tool):
    masks = blobs(np.random.default_rng(1), SIZE, 3)
    tool(tmp_path, {"a.jpg": [("cat", mask) for mask in masks]})
    assert_holds(read(tmp_path), masks)


def test_corners_that_lie_between_pycocotools_steps_are_rounded_as_it_rounds_them(tmp_path):
    rings = [np.random.default_rng(seed).uniform(20, 48, (8, 2)).round(1).tolist() for seed in range(30)]
    tools.coco(tmp_path, {"a.jpg": [("cat", ring) for ring in rings]})
    assert_holds(read(tmp_path), list(map(filled, rings)))


def test_a_group_is_one_object_and_its_rectangle_is_no_piece_of_it(tmp_path):
    drawn = [{"shape_type": "polygon", "points": POLYGONS[at]} for at in (0, 2)]
    drawn.append({"shape_type": "rectangle", "points": [[10, 2], [79, 48]]})
    tools.image(tmp_path / "a.jpg")
    write(tmp_path / "a.json", json.dumps({"shapes": [{"label": "cat", "group_id": 1, **each} for each in drawn]}))
    assert_holds(read(tmp_path), [filled(POLYGONS[0]) | filled(POLYGONS[2])])


def test_an_annotation_file_gives_the_validation_masks_and_its_own_boxes(tmp_path):
    tools.yolo(tmp_path / "data", {"a.jpg": [("cat", POLYGONS[0])]})
    write(tmp_path / "data/data.yaml", f"{{train: images/train, val: images/train, names: {list(tools.NAMES)}}}")
    document = tools.coco_document([{"bbox": [55, 2, 24, 46], "segmentation": [np.ravel(POLYGONS[2]).tolist()]}])
    options = readers.BoxOptions(str(write(tmp_path / "truth.json", json.dumps(document))))
    (example,) = load(readers.read(at(tmp_path / "data"), [KIND], options), "validation").examples
    np.testing.assert_array_equal(MASKS.pixels(example["masks"][0], SIZE), filled(POLYGONS[2]))
    np.testing.assert_allclose(example["boxes"] * (SIZE * 2), [[2, 55, 48, 79]], rtol=1e-6)


def numbered(masks, values, dtype):
    return np.tensordot(masks, values, (0, 0)).astype(dtype)


@pytest.mark.parametrize(
    ("name", "values", "dtype"),
    [
        ("masks/a.png", [1, 2, 255], np.uint8),
        ("masks/a.png", [7, 300, 65535], np.uint16),
        ("instances/a.tif", [1, 70000, 2**30], np.int32),
        ("masks/a_mask.png", [(0, 0, 9), (0, 200, 0), (200, 0, 0)], np.uint8),
    ],
)
def test_an_images_values_number_the_objects(tmp_path, name, values, dtype):
    masks = blobs(np.random.default_rng(1), SIZE, 3)
    tools.image(tmp_path / "images/a.jpg")
    write(tmp_path / name, encode(Image.fromarray(numbered(masks, values, dtype)), "TIFF" if "tif" in name else "PNG"))
    example = assert_holds(read(tmp_path), masks, ["object"] * 3)
    np.testing.assert_allclose(example["boxes"], boxes_of(masks))
    with pytest.raises(UserError, match="no detection data"):
        readers.read(at(tmp_path), [kinds.Boxes()])
    with pytest.raises(UserError, match="have one class"):
        read(tmp_path, classes=["cat", "dog"])


def test_a_binary_masks_regions_are_the_objects_and_soft_edges_are_refused(tmp_path):
    masks = [filled(POLYGONS[2]), filled(POLYGONS[0])]
    tools.image(tmp_path / "images/a.jpg")
    write(tmp_path / "masks/a.png", encode(Image.fromarray(numbered(masks, [255, 255], np.uint8))))
    source = read(tmp_path)
    assert "connected region" in source.warnings[0]
    assert_holds(source, masks)
    assert_holds(read(tmp_path, format="instance_masks", format_options={"objects": "values"}), [masks[0] | masks[1]])
    soft = Image.fromarray(numbered(masks, [255, 255], np.uint8)).resize((33, 21)).resize(SIZE[::-1])
    write(tmp_path / "masks/a.png", encode(soft))
    assert "soft edges" in load(read(tmp_path)).problems[0]


def test_voc_and_cvat_give_each_object_the_class_of_its_pixels(tmp_path):
    masks = blobs(np.random.default_rng(1), SIZE, 3)
    tools.image(tmp_path / "JPEGImages/a.jpg")
    write(tmp_path / "labelmap.txt", "# label:color_rgb:parts:actions\nbackground:0,0,0::\nant:9,0,0::\ncat:0,9,0::\n")
    write(tmp_path / "Annotations/a.xml", tools.voc_xml([("cat", tools.BOX)]))
    colors = {"Class": [(0, 9, 0), (9, 0, 0), (0, 9, 0)], "Object": [(0, 0, 1), (0, 0, 2), (0, 0, 3)]}
    for kind, own in colors.items():
        write(tmp_path / f"Segmentation{kind}/a.png", encode(Image.fromarray(numbered(masks, own, np.uint8))))
    assert_holds(read(tmp_path), masks, ["cat", "ant", "cat"])
    assert list(assert_holds(read(tmp_path, classes=["cat", "ant"]), masks)["classes"]) == [0, 1, 0]


class Folder:
    def __init__(self, root):
        self.root = root

    def write(self, name, content):
        write(self.root / name, content)

    def writing_text(self, name):
        return io.TextIOWrapper(write(self.root / name, b"").open("wb"))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", ["coco", "yolo", "label_studio"])
def test_pre_labels_are_read_back_pixel_for_pixel(tmp_path, name, seed):
    masks = blobs(np.random.default_rng(seed), SIZE, 3)
    outputs = {
        "detection_boxes": boxes_of([*masks, masks[0]]),
        "detection_scores": np.full(len(masks) + 1, 0.9),
        "detection_classes": np.arange(len(masks) + 1) % 2,
        "detection_masks": MASKS.encode([*masks, np.zeros(SIZE, bool)]),
    }
    writer = writers.WRITERS[name]["boxes with masks"].part(Folder(tmp_path), ["ant", "cat"], None)
    writer.fields, picture = [MASKS], writers.Picture(f"{writer.subfolders[0]}/a.jpg", "a", *SIZE)
    tools.image(tmp_path / picture.path)
    entry = writers.Entry(picture, 0, writer.add(picture, KIND.annotate(outputs, 0.5)))
    writer.finish(lambda: iter([entry]))
    assert_holds(read(tmp_path), masks, ["ant", "cat", "ant"][: len(masks)])
