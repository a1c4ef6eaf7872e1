"""A detector's AP on mosaics of validation images, predicted in tiles, beside its AP on those images one by one.

    python experiments/benchmarks/tiled_mosaic.py runs/bccd --data=bccd

The model need not have been trained on tiles. By default a tile's longer side is the images', so that objects keep
the size at which the model knows them. Overlapping windows do not follow the mosaic's seams. Masks, oriented
boxes and keypoints are scored by their own AP. Prints a JSON line.
"""

import argparse
import dataclasses
import hashlib
import json
from pathlib import Path

import numpy as np

import official_ext
from official_ext import kinds
from official_ext.config import locations
from official_ext.inference.predictor import Predictor
from official_ext.kinds.dispatch import boxes_kind
from official_ext.kinds.instances import BOXES
from official_ext.tasks import Example, boxes
from official_ext.training import models, remote, trained


def mosaic_of(examples: list[Example], across: int, kind: kinds.Boxes) -> Example:
    """Each image is in the top left corner of a cell as large as the largest."""
    cell = np.max([each["image"].shape[:2] for each in examples], axis=0)
    image, placed = np.zeros((*cell * across, 3), np.uint8), []
    for number, each in enumerate(examples):
        (top, left), (height, width) = cell * divmod(number, across), each["image"].shape[:2]
        image[top : top + height, left : left + width] = each["image"]
        placed.append(kind.instances(each).warp(kinds.Projective.into(image.shape[:2], top, left, height, width)))
    areas = np.concatenate([each["area"] for each in examples])
    return {"image": image, **kinds.Instances.concatenate(placed).arrays, "area": areas}


def keeping_outputs(model: Predictor, folder: Path) -> Predictor:
    """The model, with its raw outputs for each input stored in `folder`, and read from there again."""
    folder.mkdir(parents=True, exist_ok=True)

    def run_batch(images: np.ndarray) -> dict[str, np.ndarray]:
        paths = [folder / f"{hashlib.sha256(image.tobytes()).hexdigest()[:24]}.npz" for image in images]
        for path, image in zip(paths, images, strict=True):
            if not path.exists():
                np.savez(path, **model.run_batch(image[None]))
        stored = [dict(np.load(path)) for path in paths]
        return {name: np.concatenate([each[name] for each in stored]) for name in stored[0]}

    return dataclasses.replace(model, run_batch=run_batch)


def scores(model: Predictor, examples: list[Example], field: kinds.FieldKind) -> dict[str, float]:
    matches, confident = [], 0
    for example in examples:
        found = model(example["image"], min_score=0)
        tiles = len(model.tiler.windows(example["image"].shape)) if model.tiler else 1
        matches.append(boxes.match(example, found, tiles, field))
        confident += int((found["detection_scores"] >= 0.25).sum())
    figures = boxes.coco_scores(matches, model.classes)
    return {**{name: round(figures[name], 4) for name in ("AP", "AP50", "AP75")}, "boxes_over_0.25": confident}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("--data", help="By default, the run's own.")
    parser.add_argument("--across", type=int, default=4, help="Images along each side of a mosaic.")
    parser.add_argument("--mosaics", type=int, default=1, help="How many, each of the next validation images.")
    parser.add_argument("--tile_size", type=int)
    parser.add_argument("--keep", type=Path, help="A folder for this run's raw outputs, to try another merging on.")
    options = parser.parse_args()

    model, run = official_ext.load_model(options.run), remote.open_run(options.run)
    task = models.make_task(locations.with_data(trained.stored_config(run), options.data))
    task = task.for_stored_run(run.read_metadata())
    split, count, kind = task.dataset["validation"], options.across**2, boxes_kind(task.label_kinds)
    field = next((each for each in kind.fields if each.has_similarity), BOXES)
    if len(split) < count * options.mosaics:
        parser.error(f"the validation split has only {len(split)} images")
    examples = [split[index] for index in range(count * options.mosaics)]
    mosaics = [
        mosaic_of(examples[first : first + count], options.across, kind) for first in range(0, len(examples), count)
    ]
    model = keeping_outputs(model, options.keep) if options.keep else model
    tile_size = options.tile_size or max(max(each["image"].shape[:2]) for each in examples)
    results = {
        "scored_by": field.name,
        "tile_size": tile_size,
        "true_boxes": sum(len(each["boxes"]) for each in examples),
        "one_by_one": scores(model, examples, field),
        "mosaic_in_tiles": scores(model.in_tiles(tile_size), mosaics, field),
        "mosaic_as_the_run_takes_it": scores(model, mosaics, field),
    }
    print(json.dumps(results))


if __name__ == "__main__":
    main()
