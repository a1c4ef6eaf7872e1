"""Corrupts the labels of a tenth of the images, trains on them, and counts how many `audit` puts in its first fifth.

python experiments/benchmarks/label_errors.py cifar|pets|bccd DATA WORK [--stop_after=corrupt|train]

DATA is CIFAR-10 in class folders, Oxford-IIIT Pet or BCCD. Both splits of the copy in WORK are corrupted.
A second call goes on from what the first left there.
"""

import argparse
import collections
import csv
import json
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

import cv2
import harness
import numpy as np
from lxml import etree
from PIL import Image

import official_ext

Rng = np.random.Generator
# By the end of an image's path, what was done to its labels.
Corrupted = dict[str, str]

CIFAR_IMAGES = 1000
LOOK_ALIKES = ("cat dog", "automobile truck", "deer horse", "airplane ship", "bird frog")
MASK_ERRORS = ("another's", "mirrored", "shifted", "classes swapped", "part erased", "region added", "too fat")
BOX_ERRORS = ("wrong class", "one missing", "one moved", "one resized", "one made up", "all shifted", "half missing")
PET, BACKGROUND, BORDER = 1, 2, 3
CORNERS = ("xmin", "ymin", "xmax", "ymax")


def a_tenth(count: int, errors: Sequence[str], rng: Rng) -> dict[int, str]:
    chosen = rng.choice(count, round(count / 10), replace=False)
    return {int(index): errors[turn % len(errors)] for turn, index in enumerate(chosen)}


def wrong_class(name: str, classes: Sequence[str], error: str, rng: Rng) -> str:
    options = next(pair.split() for pair in LOOK_ALIKES if name in pair.split()) if error == "look-alike" else classes
    return str(rng.choice([other for other in options if other != name]))


def copy_cifar(data: Path, copy: Path, rng: Rng) -> Corrupted:
    corrupted, classes = {}, sorted(path.name for path in (data / "train").iterdir())
    for split in ("train", "test"):
        each = CIFAR_IMAGES // len(classes)
        paths = [path for name in classes for path in sorted((data / split / name).iterdir())[:each]]
        errors = a_tenth(len(paths), ("any class", "look-alike"), rng)
        for index, (path, number) in enumerate(zip(paths, rng.permutation(len(paths)), strict=True)):
            name = wrong_class(path.parent.name, classes, errors[index], rng) if index in errors else path.parent.name
            (copy / split / name).mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target := copy / split / name / f"{split}_{number}.png")
            if index in errors:
                corrupted[target.name] = errors[index]
    return corrupted


def wrong_mask(mask: np.ndarray, other: np.ndarray, error: str, rng: Rng) -> np.ndarray:
    (height, width), angle = mask.shape, rng.uniform(0, 2 * np.pi)
    side, mask = min(height, width), mask.copy()
    if error == "another's":
        return cv2.resize(other, (width, height), interpolation=cv2.INTER_NEAREST)
    if error == "mirrored":
        return mask[:, ::-1]
    if error == "shifted":
        x, y = side * rng.uniform(0.08, 0.2) * np.array([np.cos(angle), np.sin(angle)])
        matrix = np.array([[1, 0, x], [0, 1, y]])
        return cv2.warpAffine(mask, matrix, (width, height), flags=cv2.INTER_NEAREST, borderValue=BACKGROUND)
    if error == "classes swapped":
        return np.array([0, BACKGROUND, PET, BORDER], np.uint8)[mask]
    if error == "part erased":
        y, x = np.nonzero(mask != BACKGROUND)
        erased = np.argsort(x * np.cos(angle) + y * np.sin(angle))[: int(len(x) * rng.uniform(0.2, 0.5))]
        mask[y[erased], x[erased]] = BACKGROUND
        return mask
    if error == "region added":
        y, x = rng.choice(np.argwhere(mask == BACKGROUND))
        axes = (side * rng.uniform(0.12, 0.25, 2)).astype(int).tolist()
        return cv2.ellipse(mask, (int(x), int(y)), axes, np.degrees(angle), 0, 360, PET, -1)
    distance = cv2.distanceTransform((mask == BACKGROUND).astype(np.uint8), cv2.DIST_L2, 3)
    reach = side * rng.uniform(0.05, 0.1)
    return np.select([distance < reach, distance < reach + 0.02 * side], [PET, BORDER], BACKGROUND).astype(np.uint8)


def copy_pets(data: Path, copy: Path, rng: Rng) -> Corrupted:
    shutil.copytree(data, copy, copy_function=shutil.copyfile)
    corrupted = {}
    for split in ("trainval", "test"):
        names = [line.split()[0] for line in (data / "annotations" / f"{split}.txt").read_text().splitlines()]
        for index, error in a_tenth(len(names), MASK_ERRORS, rng).items():
            own, other = (f"annotations/trimaps/{names[at]}.png" for at in (index, index - 1))
            masks = [np.array(Image.open(data / name)) for name in (own, other)]
            Image.fromarray(wrong_mask(*masks, error, rng)).save(copy / own)
            corrupted[f"{names[index]}.jpg"] = error
    return corrupted


def wrong_boxes(
    boxes: np.ndarray, labels: np.ndarray, count: int, error: str, rng: Rng
) -> tuple[np.ndarray, np.ndarray]:
    """Boxes are in fractions. A class is drawn first, and then one of its boxes, so that rare classes get errors."""
    boxes, labels = boxes.copy(), labels.copy()
    one = rng.choice(np.flatnonzero(labels == rng.choice(np.unique(labels))))
    size, kept = boxes[one, 2:] - boxes[one, :2], np.arange(len(boxes))
    inwards = np.where(boxes[one, :2] + size / 2 < 0.5, 1, -1)
    if error == "wrong class":
        labels[one] = (labels[one] + rng.integers(1, count)) % count
    elif error == "one missing":
        kept = kept[kept != one]
    elif error == "half missing":
        kept = np.sort(rng.permutation(kept)[: len(kept) // 2])
    elif error == "one moved":
        boxes[one] += np.tile(size * inwards * rng.uniform(0.25, 0.7, 2), 2)
    elif error == "all shifted":
        boxes += np.tile(inwards * rng.uniform(0.03, 0.08, 2), 2)
    elif error == "one resized":
        boxes[one] += np.concatenate([-size, size]) * (rng.choice([0.5, 1.8]) - 1) / 2
    else:
        corner = rng.uniform(0, 1 - size)
        boxes, labels = np.vstack([boxes, [*corner, *corner + size]]), np.append(labels, labels[one])
        kept = np.arange(len(boxes))
    boxes, labels = boxes[kept].clip(0, 1), labels[kept]
    is_visible = (boxes[:, 2:] - boxes[:, :2] > 0.005).all(axis=1)
    return boxes[is_visible], labels[is_visible]


def copy_bccd(data: Path, copy: Path, rng: Rng) -> Corrupted:
    shutil.copytree(data, copy, copy_function=shutil.copyfile)
    corrupted, classes = {}, ["Platelets", "RBC", "WBC"]
    for split in ("train", "val"):
        names = (data / "ImageSets" / "Main" / f"{split}.txt").read_text().split()
        for index, error in a_tenth(len(names), BOX_ERRORS, rng).items():
            root = etree.parse(path := copy / "Annotations" / f"{names[index]}.xml").getroot()
            objects = root.findall("object")
            scale = np.array([float(root.findtext(f"size/{side}")) for side in ("width", "height")] * 2)
            boxes = np.array([[float(each.findtext(f"bndbox/{tag}")) for tag in CORNERS] for each in objects]) / scale
            labels = np.array([classes.index(each.findtext("name")) for each in objects])
            etree.strip_elements(root, "object")
            for box, label in zip(*wrong_boxes(boxes, labels, len(classes), error, rng), strict=True):
                corners = "".join(f"<{tag}>{at:.0f}</{tag}>" for tag, at in zip(CORNERS, box * scale, strict=True))
                root.append(etree.XML(f"<object><name>{classes[label]}</name><bndbox>{corners}</bndbox></object>"))
            path.write_bytes(etree.tostring(root))
            corrupted[f"{names[index]}.jpg"] = error
    return corrupted


# The copier, the experiment, its input size and its steps: far less than the defaults, to be quick.
CASES: dict[str, tuple[Callable[[Path, Path, Rng], Corrupted], str, list[int], int]] = {
    "cifar": (copy_cifar, "classify", [112, 112], 500),
    "pets": (copy_pets, "segment", [168, 168], 300),
    "bccd": (copy_bccd, "detect", [256, 320], 400),
}


def count_found(listed: Sequence[str], corrupted: Corrupted) -> dict[str, object]:
    errors = [corrupted.get(Path(name).name) for name in listed]
    found, present = (collections.Counter(filter(None, part)) for part in (errors[: len(errors) // 5], errors))
    by_error = {error: f"{found[error]}/{count}" for error, count in sorted(present.items())}
    return {"images": len(listed), "corrupted": present.total(), "share": found.total() / present.total(), **by_error}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--stop_after", choices=("corrupt", "train"))
    flags = parser.parse_args()
    copier, experiment, size, steps = CASES[flags.case]
    copy, run, record = (flags.work / flags.case / name for name in ("data", "run", "corrupted.json"))
    if not record.exists():
        record.write_text(json.dumps(copier(flags.data, copy, np.random.default_rng(0))))
    if flags.stop_after == "corrupt":
        return
    settings = {"task.model.input_size": size, "trainer.train_steps": steps, "task.feature_cache.views": 1}
    settings["tracking.report"] = False
    official_ext.train(experiment, data=copy, model_dir=run, mode="train", params_override=settings)
    for split in () if flags.stop_after else ("validation", "train"):
        official_ext.audit(run, flags.work / flags.case / split, split=split)
        with open(flags.work / flags.case / split / "suspects.csv", newline="") as file:
            listed = [row["file_name"] for row in csv.DictReader(file)]
        harness.report(case=flags.case, split=split, **count_found(listed, json.loads(record.read_text())))


if __name__ == "__main__":
    main()
