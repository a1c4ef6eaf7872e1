"""Data for the tutorial and the notebook: pictures of shapes, with boxes in YOLO's layout, some of them wrong.

    python shapes.py make
    python shapes.py correct shapes audit/suspects.csv --first=20

A picture and its true boxes follow from the number in its name. So `correct` can stand in for a labelling tool.
"""

import argparse
import colorsys
import csv
import itertools
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image, ImageDraw

CLASSES = ("circle", "square", "triangle")
SIDE, TRAIN, VALIDATION, UNLABELLED, FRAMES = 256, 80, 30, 30, 40


class Shape(NamedTuple):
    """Its centre and size are shares of the picture's side."""

    kind: int
    x: float
    y: float
    size: float


def shapes_of(number: int) -> list[Shape]:
    """One to three shapes, each in a quarter of its own."""
    random, shapes = np.random.default_rng(number), []
    for quarter in random.permutation(4)[: random.integers(1, 4)]:
        size = random.uniform(0.2, 0.4)
        x, y = np.array(divmod(quarter, 2)) / 2 + random.uniform(size / 2, 0.5 - size / 2, 2)
        shapes.append(Shape(int(random.integers(len(CLASSES))), x, y, size))
    return shapes


def draw(number: int, shapes: list[Shape]) -> Image.Image:
    random = np.random.default_rng([number, 1])
    blots = Image.fromarray(random.integers(70, 120, (6, 6, 3), np.uint8))
    picture = blots.resize((SIDE, SIDE), Image.Resampling.BICUBIC)
    pen = ImageDraw.Draw(picture)
    for kind, x, y, size in shapes:
        left, top, right, bottom = (SIDE * (middle + side * size / 2) for side in (-1, 1) for middle in (x, y))
        colour = tuple(round(255 * part) for part in colorsys.hsv_to_rgb(random.random(), 0.6, 0.95))
        if CLASSES[kind] == "triangle":
            pen.polygon([(left, bottom), (right, bottom), (SIDE * x, top)], colour)
        else:
            (pen.ellipse if CLASSES[kind] == "circle" else pen.rectangle)((left, top, right, bottom), colour)
    return picture


def with_a_mistake(number: int, shapes: list[Shape]) -> list[Shape]:
    """In every tenth picture, the first shape has the wrong class or no box."""
    first, *rest = shapes
    if number % 10:
        return shapes
    return rest if number % 20 else [first._replace(kind=(first.kind + 1) % len(CLASSES)), *rest]


def _as_labels(shapes: list[Shape]) -> str:
    return "".join(f"{kind} {x:.4f} {y:.4f} {size:.4f} {size:.4f}\n" for kind, x, y, size in shapes)


def _write_clip(path: Path) -> None:
    video = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), 10, (SIDE, SIDE))
    for moved in np.linspace(0, 0.6, FRAMES):
        frame = draw(0, [Shape(0, 0.2 + moved, 0.25, 0.3), Shape(2, 0.8 - moved, 0.7, 0.3)])
        video.write(cv2.cvtColor(np.asarray(frame), cv2.COLOR_RGB2BGR))
    video.release()


def make() -> None:
    """Writes shapes/, which is labelled, and unlabelled/ and clip.mp4, into the working directory."""
    if taken := [name for name in ("shapes", "unlabelled", "clip.mp4") if Path(name).exists()]:
        raise SystemExit(f"{taken[0]} is here already. Start in an empty folder.")
    numbers = itertools.count(1)
    for split, count in (("train", TRAIN), ("val", VALIDATION)):
        (images := Path("shapes/images", split)).mkdir(parents=True)
        (labels := Path("shapes/labels", split)).mkdir(parents=True)
        for number in itertools.islice(numbers, count):
            draw(number, shapes := shapes_of(number)).save(images / f"{number:04}.png")
            labelled = with_a_mistake(number, shapes) if split == "train" else shapes
            (labels / f"{number:04}.txt").write_text(_as_labels(labelled))
    Path("shapes/data.yaml").write_text(f"train: images/train\nval: images/val\nnames: [{', '.join(CLASSES)}]\n")
    Path("unlabelled").mkdir()
    for number in itertools.islice(numbers, UNLABELLED):
        draw(number, shapes_of(number)).save(f"unlabelled/{number:04}.png")
    _write_clip(Path("clip.mp4"))


def correct(data: str, table: str, first: int | None = None) -> list[str]:
    """Gives the training pictures in a table's first rows their true boxes. Returns those whose labels changed."""
    with open(table, newline="") as file:
        names = [Path(row["file_name"]).stem for row in itertools.islice(csv.DictReader(file), first)]
    changed = []
    for name in names:
        path, truth = Path(data, "labels/train", f"{name}.txt"), _as_labels(shapes_of(int(name)))
        if path.read_text() != truth:
            path.write_text(truth)
            changed.append(name)
    return changed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("make", help=make.__doc__)
    correcting = commands.add_parser("correct", help=correct.__doc__)
    correcting.add_argument("data", help="A data set in YOLO's layout.")
    correcting.add_argument("table", help="suspects.csv or uncertainty.csv.")
    correcting.add_argument("--first", type=int, help="How many of its rows to go through; by default all.")
    arguments = parser.parse_args()
    if arguments.command == "make":
        make()
    else:
        print("Corrected:", *correct(arguments.data, arguments.table, arguments.first))
