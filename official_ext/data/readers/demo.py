"""`--data=demo`: generated shapes on textured backgrounds, for every job."""

import colorsys
import functools
import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from official_ext.data.readers.parsers import skeletons
from official_ext.data.readers.parsers.mask_decoder import MaskOptions
from official_ext.data.readers.parsers.raster_patches import SENTINEL_2_BANDS, RasterOptions
from official_ext.data.readers.parsers.shapes import Box
from official_ext.data.source import Example, Request, Source, Split
from official_ext.kinds import (
    Boxes,
    Class,
    InstanceMasks,
    Keypoints,
    Kind,
    Mask,
    MultiLabel,
    OrientedBoxes,
    oriented_boxes,
)

SHAPES = ("circle", "square", "triangle", "star")
BOATS = ("barge", "ferry")
LAND_COVER = ("water", "trees", "crops", "built")
# Raise this with any change to the pictures: it renews the cache.
_VERSION = 1
_OVERSAMPLING = 3
# The radii of each shape's corners, going round.
_OUTLINES = ((1.0,) * 40, (1.15,) * 4, (1.2,) * 3, (1.2, 0.6) * 5)
_CORNERS, _SPOTS = ("nose", "right_wing", "tail", "left_wing"), ("white", "yellow", "black", "yellow")
_KITE = skeletons.Skeleton(_CORNERS, list(itertools.pairwise((*_CORNERS, _CORNERS[0]))))


def _smooth_noise(random: np.random.Generator, height: int, width: int, cells: int) -> np.ndarray:
    coarse = Image.fromarray(random.standard_normal((cells, cells)).astype(np.float32))
    return np.asarray(coarse.resize((width, height), Image.Resampling.BICUBIC))


def _background(random: np.random.Generator) -> np.ndarray:
    height, width = random.integers(96, 161, 2).tolist()
    tint = np.array(colorsys.hsv_to_rgb(random.random(), random.uniform(0.05, 0.2), random.uniform(0.3, 0.6)))
    texture = 14 * _smooth_noise(random, height, width, 4) + 6 * _smooth_noise(random, height, width, 20)
    return 255 * tint + texture[..., None]


def _paint(
    random: np.random.Generator, canvas: np.ndarray, kind: int, kinds: int, circle: tuple[float, float, float]
) -> np.ndarray:
    """Paints a shape of one of `kinds` kinds, each with its own hue, and returns where it is."""
    height, width = canvas.shape[:2]
    y, x, radius = circle
    radii = np.array(_OUTLINES[kind % len(_OUTLINES)]) * radius / 1.2
    angles = random.uniform(0, 2 * math.pi) + np.linspace(0, 2 * math.pi, len(radii), endpoint=False)
    corners = np.stack([x + radii * np.cos(angles), y + radii * np.sin(angles)], axis=1) * _OVERSAMPLING
    stencil = Image.new("L", (width * _OVERSAMPLING, height * _OVERSAMPLING))
    ImageDraw.Draw(stencil).polygon(corners.ravel().tolist(), fill=255)
    cover = np.asarray(stencil.reduce(_OVERSAMPLING))[..., None] / 255
    hue = (kind + random.uniform(-0.12, 0.12)) / kinds % 1
    color = 255 * np.array(colorsys.hsv_to_rgb(hue, random.uniform(0.6, 0.85), random.uniform(0.8, 0.95)))
    canvas += cover * (color + 8 * _smooth_noise(random, height, width, 6)[..., None] - canvas)
    return cover[..., 0] > 0.5


def _places(
    random: np.random.Generator, canvas: np.ndarray, count: int, sizes: tuple[float, float]
) -> list[tuple[float, float, float]]:
    """Up to `count` circles, at least one, that lie inside the picture and barely touch."""
    height, width = canvas.shape[:2]
    circles: list[tuple[float, float, float]] = []
    for _ in range(10 * count):
        radius = random.uniform(*sizes) * min(height, width)
        y, x = random.uniform(radius, height - radius), random.uniform(radius, width - radius)
        if len(circles) < count and all(math.hypot(y - v, x - u) > 0.9 * (radius + r) for v, u, r in circles):
            circles.append((y, x, radius))
    return circles


def _finish(random: np.random.Generator, canvas: np.ndarray) -> np.ndarray:
    return np.clip(canvas + random.normal(0, 2.5, canvas.shape), 0, 255).astype(np.uint8)


def _classified(classes: Sequence[str], random: np.random.Generator) -> Example:
    canvas, kind = _background(random), int(random.integers(len(classes)))
    _paint(random, canvas, kind, len(classes), _places(random, canvas, 1, (0.32, 0.46))[0])
    return {"image": _finish(random, canvas), "label": np.array(kind, np.int64)}


def _segmented(classes: Sequence[str], random: np.random.Generator) -> Example:
    canvas = _background(random)
    background = classes.index("background") if "background" in classes else 0
    border = classes.index("border") if "border" in classes[1:] and len(classes) > 2 else None
    objects = [index for index in range(len(classes)) if index not in (background, border)] or [background]
    kinds = len(objects) if len(objects) > 1 else len(SHAPES)
    mask = np.full(canvas.shape[:2], background, np.int16)
    for circle in _places(random, canvas, int(random.integers(2, 5)), (0.18, 0.34)):
        kind = int(random.integers(kinds))
        inside = _paint(random, canvas, kind, kinds, circle)
        if border is not None:
            rim = np.asarray(Image.fromarray(inside.astype(np.uint8)).filter(ImageFilter.MaxFilter(9))) > inside
            canvas[rim] = 0.3 * canvas[rim] + 170
            mask[rim] = border
        mask[inside] = objects[kind % len(objects)]
    return {"image": _finish(random, canvas), "mask": mask}


def _boxed(classes: Sequence[str], random: np.random.Generator) -> Example:
    canvas = _background(random)
    corners, kinds = [], []
    for circle in _places(random, canvas, int(random.integers(1, 6)), (0.12, 0.3)):
        kinds.append(int(random.integers(len(classes))))
        rows, columns = np.nonzero(_paint(random, canvas, kinds[-1], len(classes), circle))
        corners.append((rows.min(), columns.min(), rows.max() + 1, columns.max() + 1))
    pixels = np.array(corners, np.float32)
    return {
        "image": _finish(random, canvas),
        "boxes": pixels / np.array(canvas.shape[:2] * 2, np.float32),
        "classes": np.array(kinds, np.int64),
        "is_crowd": np.zeros(len(kinds), bool),
        "area": (pixels[:, 2] - pixels[:, 0]) * (pixels[:, 3] - pixels[:, 1]),
    }


def _posed(field: Keypoints, classes: Sequence[str], random: np.random.Generator) -> Example:
    """Kites that point roughly upwards, with a spot at each corner. Now and then a corner has none, and no label."""
    canvas, drawn = _background(random), []
    picture = Image.fromarray(_finish(random, canvas))
    pen, names = ImageDraw.Draw(picture), _KITE.names
    for y, x, radius in _places(random, canvas, int(random.integers(1, 4)), (0.18, 0.32)):
        kind = int(random.integers(len(classes)))
        angles = random.uniform(-0.8, 0.8) + np.radians([-90, -20, 90, 200]) + random.uniform(-0.2, 0.2, 4)
        radii = radius * random.uniform(0.65, 1, 4) - 3
        corners = np.rint([x + radii * np.cos(angles), y + radii * np.sin(angles)]).T
        color = tuple(round(255 * part) for part in colorsys.hsv_to_rgb(kind / len(classes), 0.75, 0.85))
        pen.polygon(corners.ravel().tolist(), color)
        is_seen = np.append(True, random.random(3) > 0.1)
        for (across, down), spot in itertools.compress(zip(corners.tolist(), _SPOTS, strict=True), is_seen):
            pen.ellipse((across - 3, down - 3, across + 3, down + 3), spot)
        box = (*corners.min(axis=0) - 3, *corners.max(axis=0) + 4)
        points = np.column_stack([corners + 0.5, 2 * is_seen])
        drawn.append((kind, Box(classes[kind], box, keypoints=points, keypoint_names=names)))
    size = canvas.shape[:2]
    return {
        "image": np.array(picture),
        "boxes": (np.array([box.corners for _, box in drawn])[:, [1, 0, 3, 2]] / (size * 2))
        .clip(0, 1)
        .astype(np.float32),
        "classes": np.array([kind for kind, _ in drawn], np.int64),
        field.name: field.read([box for _, box in drawn], size),
    }


def _moored(name: str, classes: Sequence[str], random: np.random.Generator) -> Example:
    """Rows of up to three boats that lie side by side, at any angle."""
    canvas, boxes = _background(random), []
    size = np.array(canvas.shape[:2])
    for y, x, radius in _places(random, canvas, int(random.integers(1, 4)), (0.22, 0.34)):
        count, angle = int(random.integers(1, 4)), random.uniform(0, math.pi)
        width = radius * random.uniform(0.3, 0.4 if count > 1 else 1.1)
        for offset in (np.arange(count) - (count - 1) / 2) * 1.15 * width:
            boxes.append([y + offset * math.cos(angle), x - offset * math.sin(angle), 1.4 * radius, width, angle])
    corners, kinds = oriented_boxes.corners_of(np.array(boxes)), random.integers(len(classes), size=len(boxes))
    for ring, kind in zip(corners, kinds.tolist(), strict=True):
        stencil = Image.new("L", (size[::-1] * _OVERSAMPLING).tolist())
        ImageDraw.Draw(stencil).polygon((ring[:, ::-1] * _OVERSAMPLING - 0.5).ravel().tolist(), fill=255)
        color = 255 * np.array(colorsys.hsv_to_rgb(kind / len(classes), 0.7, random.uniform(0.75, 1)))
        canvas += np.asarray(stencil.reduce(_OVERSAMPLING))[..., None] / 255 * (color - canvas)
    fractions = (corners / size).astype(np.float32)
    around = oriented_boxes.bounds(fractions).clip(0, 1)
    return {"image": _finish(random, canvas), "boxes": around, "classes": kinds, name: fractions}


def _masked(field: InstanceMasks, classes: Sequence[str], random: np.random.Generator) -> Example:
    canvas = _background(random)
    circles, numbers = _places(random, canvas, int(random.integers(1, 6)), (0.14, 0.3)), np.zeros(canvas.shape[:2], int)
    kinds = random.integers(len(classes), size=len(circles))
    for number, (kind, circle) in enumerate(zip(kinds.tolist(), circles, strict=True), 1):
        numbers[_paint(random, canvas, kind, len(classes), circle)] = number
    masks = [numbers == number for number in range(1, len(circles) + 1)]
    corners = [[*places.min(axis=0), *places.max(axis=0) + 1] for places in map(np.argwhere, masks)]
    return {
        "image": _finish(random, canvas),
        "boxes": (np.array(corners) / (canvas.shape[:2] * 2)).astype(np.float32),
        "classes": kinds,
        "area": np.sum(masks, axis=(1, 2)).astype(np.float32),
        field.name: field.encode(masks),
    }


def _tagged(classes: Sequence[str], random: np.random.Generator) -> Example:
    canvas, labels = _background(random), np.zeros(len(classes), bool)
    for circle in _places(random, canvas, int(random.integers(1, 4)), (0.18, 0.3)):
        labels[kind := int(random.integers(len(classes)))] = True
        _paint(random, canvas, kind, len(classes), circle)
    return {"image": _finish(random, canvas), "labels": labels}


def _land(bands: int, classes: Sequence[str], random: np.random.Generator) -> Example:
    size = 32
    spectra = np.random.default_rng(0).uniform(300, 4000, (len(classes), bands))
    mask = np.argmax([_smooth_noise(random, size, size, 3) for _ in classes], axis=0)
    light = 1 + 0.1 * _smooth_noise(random, size, size, 4)[..., None]
    image = spectra[mask] * light * random.lognormal(0, 0.15, (size, size, bands))
    return {"image": image.astype(np.float32), "mask": mask.astype(np.int16)}


def generate(request: Request, wanted: Sequence[Kind], options: object = None) -> Source | None:
    """None for labels that there are no pictures for. `options` are the task's."""
    default: Sequence[str]
    make: Callable[[Sequence[str], np.random.Generator], Example]
    rules = {}
    match wanted, options:
        case _, RasterOptions(bands=bands):
            count = len(bands or SENTINEL_2_BANDS)
            job, default, make = f"{count}-band rasters", LAND_COVER, functools.partial(_land, count)
        case [Class()], _:
            job, default, make = "classification", SHAPES, _classified
        case [MultiLabel()], _:
            job, default, make = "multi-label classification", SHAPES, _tagged
        case [Mask()], MaskOptions(binary=True):
            job, default, make = "segmentation", ("background", "foreground"), _segmented
        case [Mask()], _:
            job, default, make = "segmentation", ("background", *SHAPES[:3]), _segmented
        case [Boxes(fields=[Keypoints() as field])], _:
            job, default, make = "keypoints", ("kite",), functools.partial(_posed, field)
            rules[skeletons.RULE] = _KITE.to_rule()
        case [Boxes(fields=[OrientedBoxes(name=name)])], _:
            job, default, make = "oriented detection", BOATS, functools.partial(_moored, name)
        case [Boxes(fields=[InstanceMasks() as masks])], _:
            job, default, make = "instance segmentation", SHAPES[1:], functools.partial(_masked, masks)
        case [Boxes()], _:
            job, default, make = "detection", SHAPES[:3], _boxed
        case _:
            return None
    classes = tuple(request.classes or default)
    counts = {"train": request.demo_examples, "validation": max(1, request.demo_examples // 4)}
    splits = {}
    for seed, (split, count) in enumerate(counts.items()):
        made = Split.generated(f"demo/{job}/{split}", count, functools.partial(make, classes), seed)
        splits[split] = Split(made.items, settings={**made.settings, "classes": list(classes), "version": _VERSION})
    return Source("generated demo data", splits, classes, rules=rules)
