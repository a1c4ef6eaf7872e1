"""Writes objects as each labelling tool exports them.

An object is a class with either four corners, a list of points, or boolean pixels.
"""

import base64
import json

import numpy as np
from pycocotools import mask as coco_masks

from tests.data.readers.writers import at, encode, flat, load, read_boxes, write

WIDTH, HEIGHT = 80, 50
NAMES = ("ant", "bee é", "cat")


def image(path, width=WIDTH, height=HEIGHT):
    return write(path, flat(width=width, height=height))


def objects(source, split="train"):
    """Each image's classes and corners, in pixels."""
    loaded = load(source, split)
    assert not loaded.problems, loaded.problems
    return [
        [
            (source.classes[kind], *np.round(box[[1, 0, 3, 2]].astype(float) * ((WIDTH, HEIGHT) * 2), 3))
            for kind, box in zip(each["classes"], each["boxes"], strict=True)
        ]
        for each in loaded.examples
    ]


def _images(folder, truth):
    for name in truth:
        image(folder / name)


def _stem(name):
    return name.rpartition(".")[0]


def coco_document(annotations, names=NAMES, files=("a.jpg",)):
    return {
        "images": [{"id": n, "file_name": name, "width": WIDTH, "height": HEIGHT} for n, name in enumerate(files)],
        "categories": [{"id": n + 1, "name": name} for n, name in enumerate(names)],
        "annotations": [{"image_id": 0, "category_id": 1, **item} for item in annotations],
    }


def coco(root, truth, names=NAMES):
    def fields(drawn):
        if isinstance(drawn, np.ndarray):
            counts = coco_masks.encode(np.asfortranarray(drawn, np.uint8))["counts"].decode()
            return {"bbox": [], "segmentation": {"size": [HEIGHT, WIDTH], "counts": counts}}
        if isinstance(drawn, list):
            return {"bbox": [], "segmentation": [np.ravel(drawn).tolist()]}
        return {"bbox": [drawn[0], drawn[1], drawn[2] - drawn[0], drawn[3] - drawn[1]], "segmentation": []}

    _images(root / "images", truth)
    annotations = [
        {"image_id": number, "category_id": names.index(name) + 1, **fields(drawn)}
        for number, objects in enumerate(truth.values())
        for name, drawn in objects
    ]
    return write(root / "annotations/instances_default.json", json.dumps(coco_document(annotations, names, truth)))


def yolo(root, truth, names=NAMES):
    def values(drawn):
        points = np.reshape(drawn, (-1, 2)) / (WIDTH, HEIGHT)
        return points.ravel() if isinstance(drawn, list) else [*points.mean(axis=0), *(points[1] - points[0])]

    _images(root / "images/train", truth)
    for file, objects in truth.items():
        lines = (" ".join(map(str, [names.index(name), *values(drawn)])) for name, drawn in objects)
        write(root / f"labels/train/{_stem(file)}.txt", "\n".join(lines))
    write(root / "data.yaml", f"train: images/train\nnames: {list(names)}")


def voc_xml(objects, extra=""):
    sides = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    items = (
        f"<object><name>{name}</name><bndbox>{sides.format(*box)}</bndbox>{extra}</object>" for name, box in objects
    )
    return f"<annotation>{''.join(items)}</annotation>"


def fiftyone_voc(root, truth, names=NAMES):
    _images(root / "data", truth)
    for file, objects in truth.items():
        write(root / f"labels/{_stem(file)}.xml", voc_xml(objects))


def cvat_xml(body, labels=()):
    declared = "".join(f"<label><name>{name}</name><type>any</type></label>" for name in labels)
    meta = f"<meta><job><labels>{declared}</labels></job></meta>"
    return (
        f'<?xml version="1.0" encoding="utf-8"?>\n<annotations>\n<version>1.1</version>{meta}\n{body}\n</annotations>'
    )


def cvat_image(shapes, name="a.jpg", more=""):
    return f'<image id="{_stem(name)}" name="{name}" width="{WIDTH}" height="{HEIGHT}" {more}>\n{shapes}</image>\n'


def cvat(root, truth, names=NAMES):
    def element(name, drawn):
        if isinstance(drawn, np.ndarray):
            rows, columns = np.nonzero(drawn)
            crop = drawn[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]
            edges = np.flatnonzero(np.diff(crop.ravel(), prepend=False))
            rle = ", ".join(map(str, np.diff([0, *edges, crop.size])))
            place = f'left="{columns.min()}" top="{rows.min()}" width="{crop.shape[1]}" height="{crop.shape[0]}"'
            return f'<mask label="{name}" rle="{rle}" {place} z_order="0"/>\n'
        if isinstance(drawn, list):
            return f'<polygon label="{name}" points="{";".join(f"{x},{y}" for x, y in drawn)}" z_order="0"/>\n'
        return '<box label="{}" occluded="0" xtl="{}" ytl="{}" xbr="{}" ybr="{}"/>\n'.format(name, *drawn)

    _images(root / "images", truth)
    body = "".join(cvat_image("".join(element(*item) for item in objects), file) for file, objects in truth.items())
    return write(root / "annotations.xml", cvat_xml(body, names))


def labelme_json(shapes):
    return json.dumps({"shapes": shapes, "imagePath": "a.jpg", "imageWidth": WIDTH, "imageHeight": HEIGHT}, indent=1)


def labelme(root, truth, names=NAMES):
    def fields(drawn):
        if isinstance(drawn, np.ndarray):
            rows, columns = np.nonzero(drawn)
            crop = drawn[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1].astype(np.uint8)
            points = np.array([[columns.min(), rows.min()], [columns.max(), rows.max()]]).tolist()
            return {"shape_type": "mask", "points": points, "mask": base64.b64encode(encode(crop)).decode()}
        if isinstance(drawn, list):
            return {"shape_type": "polygon", "points": drawn}
        return {"shape_type": "rectangle", "points": [[drawn[2], drawn[1]], [drawn[0], drawn[3]]]}

    _images(root, truth)
    for file, objects in truth.items():
        shapes = [{"label": name, "group_id": None, **fields(drawn)} for name, drawn in objects]
        write(root / f"{_stem(file)}.json", labelme_json(shapes))


def brush(pixels):
    """Label Studio's packing of a canvas. Short runs are written as lists of values, as its browser does."""
    rgba = (pixels[..., None] * np.array([200, 0, 90, 255])).ravel()
    bits = f"{rgba.size:032b}{7:05b}" + "".join(f"{size - 1:04b}" for size in (3, 4, 8, 16))
    edges = [0, *(np.flatnonzero(np.diff(rgba)) + 1), rgba.size]
    start = 0
    for end in edges[1:]:
        run = rgba[start:end]
        if len(run) > 8 and not np.ptp(run):
            bits += f"111{len(run) - 1:016b}{run[0]:08b}"
        elif len(run) > 8 or end == rgba.size:
            bits += f"011{len(run) - 1:016b}" + "".join(f"{value:08b}" for value in run)
        else:
            continue
        start = end
    return np.packbits(list(map(int, bits))).tolist()


def studio_result(kind, name, **value):
    size = {"original_width": WIDTH, "original_height": HEIGHT, "image_rotation": 0}
    return {"type": kind, "from_name": "label", "to_name": "image", **size, "value": {**value, kind: [name]}}


def studio_task(results, url="/data/upload/1/0a1b2c3d-a.jpg", **more):
    return {"annotations": [{"result": results, "was_cancelled": False}], "data": {"image": url}, **more}


def label_studio(root, truth, names=NAMES):
    def result(name, drawn):
        if isinstance(drawn, np.ndarray):
            return studio_result("brushlabels", name, format="rle", rle=brush(drawn))
        points = np.reshape(drawn, (-1, 2)) / (WIDTH, HEIGHT) * 100
        if isinstance(drawn, list):
            return studio_result("polygonlabels", name, points=points.tolist())
        (x, y), (width, height) = points[0], points[1] - points[0]
        return studio_result("rectanglelabels", name, x=x, y=y, width=width, height=height, rotation=0)

    _images(root / "images", truth)
    tasks = [
        studio_task([result(*item) for item in objects], f"/data/upload/1/0a1b2c3d-{file}", id=number)
        for number, (file, objects) in enumerate(truth.items())
    ]
    return write(root / "project-1-at-2026-01-01-10-00-0a1b2c3d.json", json.dumps(tasks, indent=1))


def box_table(root, truth, names=NAMES):
    _images(root, truth)
    rows = [[file, WIDTH, HEIGHT, name, *box] for file, objects in truth.items() for name, box in objects]
    lines = ["filename,width,height,class,xmin,ymin,xmax,ymax", *(",".join(map(str, row)) for row in rows)]
    return write(root / "_annotations.csv", "\n".join(lines) + "\n")


# One cat, as each format has it.
BOX = (10, 20, 50, 30)
CAT = [("cat", *BOX)]
CVAT_BOX = '<box label="cat" xtl="10" ytl="20" xbr="50" ybr="30" {}/>'
CORNERS = [(10, 5, 30, 20), (40, 20, 70, 45), (50, 30, 75, 40)]
PERCENT = {"x": 12.5, "y": 40, "width": 50, "height": 20}
RESULT = studio_result("rectanglelabels", "cat", **PERCENT)
OTHER = studio_result("rectanglelabels", "cat", x=1, y=1, width=9, height=9)
LINE = "0 0.375 0.5 0.5 0.2"
PLAIN = {"bbox": [10, 20, 40, 10]}
SIZED = {"x": 12.5, "y": 40, "width": 50, "height": 20, "original_width": WIDTH, "original_height": HEIGHT}


def one(root, name, content, **request):
    image(root / "a.jpg")
    write(root / name, content if isinstance(content, str) else json.dumps(content))
    return read_boxes(at(root, **request))


def files(root, contents, images=("a.jpg",)):
    for name in images:
        image(root / name)
    for name, content in contents.items():
        write(root / name, content if isinstance(content, str) else json.dumps(content))
    return at(root)
