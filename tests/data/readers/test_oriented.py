"""Oriented boxes as each tool writes them, and back from each format of pre-labels."""

import json
import math

import numpy as np
import pytest
import shapely

from official_ext import kinds
from official_ext.data import readers
from official_ext.data.readers import writers
from official_ext.data.readers.parsers import boxes, shapes
from official_ext.inference.output_folder import OutputFolder
from tests.data.readers.writers import at, flat, load, read_boxes, write
from tests.kinds.test_oriented_boxes import FIELD, SIZE, outputs_of, ship, true_iou

KIND = kinds.Boxes(fields=[FIELD])
HEIGHT, WIDTH = SIZE
IMAGE = flat(width=WIDTH, height=HEIGHT)


def drawn(seed):
    """Rows of y, x, length, width and degrees. The last two cross, and have the same upright box."""
    rng = np.random.default_rng(seed)
    rows = rng.uniform([45, 45, 20, 5, 0], [80, 110, 70, 30, 360], (5, 5)).tolist()
    return [*rows, [60, 60, 30, 30, 20], [64, 80, 60, 10, 45], [64, 80, 60, 10, 135]]


def as_text(points):
    return " ".join(map(str, points[:, ::-1].ravel()))


def yolo(root, rows):
    write(root / "labels/a.txt", "".join(f"0 {as_text(ship(*row) / SIZE)}\n" for row in rows))


def yolo_polygons(root, rows):
    rings = (np.insert(ship(*row), 1, ship(*row)[:2].mean(axis=0) * 0.9 + 0.1 * np.array(row[:2]), 0) for row in rows)
    write(root / "labels/a.txt", "".join(f"0 {as_text(ring / SIZE)}\n" for ring in rings))


def dota(root, rows):
    lines = "".join(f"{as_text(ship(*row))} small-vehicle {place % 2}\r\n" for place, row in enumerate(rows))
    write(root / "labelTxt/a.txt", f"imagesource:GoogleEarth\r\ngsd:0.14\r\n{lines}")


def rolabelimg(root, rows):
    frames = (f"<cx>{x}</cx><cy>{y}</cy><w>{w}</w><h>{h}</h><angle>{math.radians(a)}</angle>" for y, x, w, h, a in rows)
    objects = "".join(f"<object><name>ship</name><robndbox>{frame}</robndbox></object>" for frame in frames)
    write(root / "images/a.xml", f"<annotation>{objects}</annotation>")


def cvat(root, rows):
    tags = "".join(
        f'<box label="ship" xtl="{x - w / 2}" ytl="{y - h / 2}" xbr="{x + w / 2}" ybr="{y + h / 2}" rotation="{a}"/>'
        for y, x, w, h, a in rows
    )
    write(root / "annotations.xml", f'<annotations><image id="0" name="a.png">{tags}</image></annotations>')


def label_studio(root, rows):
    results = []
    for y, x, w, h, a in rows:
        cos, sin = math.cos(math.radians(a)), math.sin(math.radians(a))
        left, top = x - w / 2 * cos + h / 2 * sin, y - w / 2 * sin - h / 2 * cos
        shares = {"x": left / WIDTH, "y": top / HEIGHT, "width": w / WIDTH, "height": h / HEIGHT}
        value = {key: 100 * each for key, each in shares.items()} | {"rotation": a, "rectanglelabels": ["ship"]}
        results.append({"original_width": WIDTH, "original_height": HEIGHT, "value": value})
    write(root / "tasks.json", json.dumps([{"data": {"image": "a.png"}, "annotations": [{"result": results}]}]))


def read_corners(root):
    loaded = load(readers.read(at(root), (KIND,)))
    assert not loaded.problems and not boxes.lacking_labels(loaded.notes, len(loaded.examples[0]["boxes"]))
    return loaded.examples[0]["oriented"] * SIZE


@pytest.mark.parametrize("tool", [yolo, yolo_polygons, dota, rolabelimg, cvat, label_studio])
def test_each_tools_boxes_are_read_as_drawn(tmp_path, tool):
    write(tmp_path / "images/a.png", IMAGE)
    tool(tmp_path, rows := drawn(0))
    np.testing.assert_allclose(true_iou(read_corners(tmp_path), [ship(*row) for row in rows]).diagonal(), 1, atol=1e-4)
    fitting = "segment_instances" if tool is yolo_polygons else "detect_oriented"
    assert list(boxes.unused_labels(load(read_boxes(at(tmp_path))).notes).values()) == [fitting]
    assert bool(boxes.unused_labels(load(readers.read(at(tmp_path), (KIND,))).notes)) == (tool is yolo_polygons)


def test_upright_boxes_alone_lack_the_angle(tmp_path):
    write(tmp_path / "images/a.png", IMAGE)
    write(tmp_path / "labels/a.txt", "0 0.5 0.5 0.2 0.4\n")
    assert boxes.lacking_labels(load(readers.read(at(tmp_path), (KIND,))).notes, 1) == ["angle"]


def test_corners_that_were_clipped_to_the_frame_stay_and_crossed_ones_are_put_in_order(tmp_path):
    write(tmp_path / "images/a.png", IMAGE)
    clipped, whole = ship(20, 80, 90, 20, 40).clip(0), ship(70, 80, 50, 20, 10)
    write(tmp_path / "labels/a.txt", f"0 {as_text(clipped / SIZE)}\n0 {as_text(whole[[0, 1, 3, 2]] / SIZE)}")
    np.testing.assert_allclose(true_iou(read_corners(tmp_path), [clipped, whole]).diagonal(), 1, atol=1e-4)


def test_an_outline_or_a_mask_gives_its_smallest_rectangle():
    rng = np.random.default_rng(0)
    for points in (rng.uniform(40, 80, (count, 2)) for count in (3, 4, 4, 9, 30)):
        found = shapely.Polygon(FIELD.read([shapes.polygons("a", [points])], SIZE)[0, :, ::-1] * SIZE[::-1])
        cloud = shapely.MultiPoint(points)
        turned = (shapely.affinity.rotate(cloud, angle / 4).envelope.area for angle in range(360))
        assert found.buffer(1e-3).covers(cloud) and found.area <= min(turned) + 1e-2
    corners = FIELD.read([shapes.bitmap("a", np.ones((3, 5), bool), 10, 20)], SIZE)[0] * SIZE
    np.testing.assert_allclose(corners, [[20, 10], [20, 15], [23, 15], [23, 10]], atol=1e-3)


def test_dota_in_splits_names_its_classes_and_a_bad_line(tmp_path):
    for split, name in (("train", "plane"), ("val", "storage tank")):
        write(tmp_path / split / "images/a.png", IMAGE)
        write(tmp_path / split / "labelTxt/a.txt", f"1 1 9 1 9 9 1 9 {name} 0\n")
    write(tmp_path / "train/images/b.png", IMAGE)
    write(tmp_path / "train/labelTxt/b.txt", "1 1 9 1 9 9 1 9 plane\n1 1 9 1 9 plane 0\n")
    source = readers.read(at(tmp_path), (KIND,))
    assert (source.format, list(source.classes), list(source.warnings)) == ("dota", ["plane", "storage tank"], [])
    assert "b.txt: line 2" in load(source).problems[0] and load(source, "validation").each("classes") == [[1]]


@pytest.mark.parametrize("name", ["yolo", "dota", "voc", "coco", "label_studio"])
def test_pre_labels_are_read_back(tmp_path, name):
    pixels, folder = np.array([ship(*row) for row in drawn(1)]), OutputFolder(tmp_path)
    writer = writers.WRITERS[name]["boxes with angles"].part(folder, ["ship"], None)
    writer.fields, picture = [FIELD], writers.Picture(f"{writer.subfolders[0]}/a.png", "a", *SIZE)
    write(tmp_path / picture.path, IMAGE)
    kept = writer.add(picture, KIND.annotate(outputs_of(pixels), 0.5))
    writer.finish(lambda: iter([writers.Entry(picture, 0, kept)]))
    np.testing.assert_allclose(true_iou(read_corners(tmp_path), pixels).diagonal(), 1, atol=5e-3)
