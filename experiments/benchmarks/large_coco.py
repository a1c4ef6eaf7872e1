"""The CPU time to check 100,000 tiny images with 7 outlined boxes each in COCO JSON, first and at each later start."""

import argparse
import io
import json
import os
import tempfile
import time
from pathlib import Path

import harness
import numpy as np
from PIL import Image

import official_ext
from official_ext.training import models

BOXES, CLASSES, OUTLINE_POINTS = 7, 80, 24


def write(folder: Path, count: int) -> None:
    rng, annotations = np.random.default_rng(0), []
    Image.new("RGB", (32, 32)).save(picture := io.BytesIO(), "JPEG")
    outline = [rng.uniform(0, 32, 2 * OUTLINE_POINTS).round(2).tolist()]
    for part in ("annotations", "train", "val"):
        (folder / part).mkdir(parents=True)
    for split, size in (("train", count), ("val", 50)):
        images = [{"id": number, "file_name": f"{number}.jpg", "width": 32, "height": 32} for number in range(size)]
        for number in range(size):
            (folder / split / f"{number}.jpg").write_bytes(picture.getvalue())
        annotations = [
            {"id": n, "image_id": n // BOXES, "category_id": n % CLASSES, "bbox": box, "segmentation": outline}
            for n, box in enumerate(rng.uniform(2, 15, (size * BOXES, 4)).round(2).tolist())
        ]
        categories = [{"id": number, "name": f"class {number}"} for number in range(CLASSES)]
        document = {"images": images, "annotations": annotations, "categories": categories}
        (folder / "annotations" / f"instances_{split}.json").write_text(json.dumps(document))


def check(data: Path, cache: Path, stream: bool) -> dict[str, float]:
    settings = {"task.data.cache_dir": str(cache), "task.train_data.stream": stream}
    task = models.make_task(official_ext.load_config("yolo_custom", data=data, params_override=settings))
    before, started = os.times(), time.monotonic()
    task.check_data()
    own, system, workers, workers_system, _ = np.subtract(os.times(), before).tolist()
    return {"wall_s": time.monotonic() - started, "own_cpu_s": own + system, "workers_cpu_s": workers + workers_system}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=100_000)
    parser.add_argument("--stream", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        write(Path(scratch, "data"), arguments.count)
        for start in ("first", "later"):
            harness.report(start=start, **check(Path(scratch, "data"), Path(scratch, "cache"), arguments.stream))
