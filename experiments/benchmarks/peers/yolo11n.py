"""Trains Ultralytics' YOLO11n from scratch on a Pascal VOC folder, and scores it with pycocotools."""

import argparse
import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

from measure import CORES, report
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

SIZE = 320
EPOCHS = 30
BATCH = 16


class Example(NamedTuple):
    image: Path
    size: tuple[int, int]
    # A class name, and x, y, width and height in pixels.
    boxes: list[tuple[str, list[float]]]


def read_split(data: Path, split: str) -> list[Example]:
    """Coordinates are taken as written and clipped to the image; boxes with no area are dropped."""
    examples = []
    for name in (data / "ImageSets" / "Main" / f"{split}.txt").read_text().split():
        path = data / "JPEGImages" / f"{name}.jpg"
        with Image.open(path) as image:
            size = image.size
        boxes = []
        for item in ElementTree.parse(data / "Annotations" / f"{name}.xml").findall("object"):
            left, top, right, bottom = (
                min(max(float(item.findtext(f"bndbox/{tag}", "")), 0), limit)
                for tag, limit in zip(("xmin", "ymin", "xmax", "ymax"), size * 2, strict=True)
            )
            if right > left and bottom > top:
                boxes.append((item.findtext("name", ""), [left, top, right - left, bottom - top]))
        examples.append(Example(path, size, boxes))
    return examples


def write_dataset(splits: dict[str, list[Example]], classes: list[str], folder: Path) -> Path:
    """Writes the splits in the YOLO text layout, and returns the data YAML."""
    for split, examples in splits.items():
        images, labels = folder / "images" / split, folder / "labels" / split
        images.mkdir(parents=True)
        labels.mkdir(parents=True)
        for image, (width, height), boxes in examples:
            shutil.copyfile(image, images / image.name)
            rows = (
                f"{classes.index(name)} {(x + w / 2) / width} {(y + h / 2) / height} {w / width} {h / height}\n"
                for name, (x, y, w, h) in boxes
            )
            (labels / f"{image.stem}.txt").write_text("".join(rows))
    description = {"path": str(folder), "names": classes, **{split: f"images/{split}" for split in splits}}
    (folder / "data.yaml").write_text(json.dumps(description))
    return folder / "data.yaml"


def build_model(scratch: Path) -> Any:
    """A new YOLO11n that stays offline, keeps its settings in `scratch`, and uses every core."""
    # These are read when PyTorch and Ultralytics load.
    os.environ.update(
        YOLO_OFFLINE="true",
        YOLO_AUTOINSTALL="false",
        YOLO_CONFIG_DIR=str(scratch),
        OMP_NUM_THREADS=str(CORES),
    )
    import matplotlib
    import torch
    from ultralytics import YOLO, settings

    settings.update({"sync": False})
    # Ultralytics downloads a font of this name unless one lies beside its settings.
    font = Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")
    for settings_file in scratch.rglob("settings.json"):
        shutil.copyfile(font, settings_file.with_name("Arial.ttf"))
    model = YOLO("yolo11n.yaml")
    # Left alone, it keeps a core free.
    for event in ("on_train_start", "on_val_start", "on_predict_start"):
        model.add_callback(event, lambda _: torch.set_num_threads(CORES))
    return model


def score(model: Any, examples: list[Example], classes: list[str]) -> dict[str, float]:
    annotations: list[dict[str, Any]] = []
    detections = []
    for image_id, example in enumerate(examples):
        for name, box in example.boxes:
            label = {"image_id": image_id, "category_id": classes.index(name), "bbox": box}
            annotations.append({**label, "id": len(annotations) + 1, "area": box[2] * box[3], "iscrowd": 0})
        (result,) = model.predict(str(example.image), imgsz=SIZE, conf=0.001, device="cpu", verbose=False)
        for left, top, right, bottom, confidence, category in result.boxes.data.tolist():
            box = [left, top, right - left, bottom - top]
            detections.append({"image_id": image_id, "category_id": int(category), "bbox": box, "score": confidence})
    if not detections:
        return {"AP": 0.0, "AP50": 0.0}
    truth = COCO()
    truth.dataset = {
        "images": [{"id": index} for index in range(len(examples))],
        "categories": [{"id": index, "name": name} for index, name in enumerate(classes)],
        "annotations": annotations,
    }
    truth.createIndex()
    evaluation = COCOeval(truth, truth.loadRes(detections), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return {"AP": float(evaluation.stats[0]), "AP50": float(evaluation.stats[1])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a VOC folder with train and val lists")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    splits = {split: read_split(arguments.data, split) for split in ("train", "val")}
    classes = sorted({name for split in splits.values() for example in split for name, _ in example.boxes})
    with tempfile.TemporaryDirectory(prefix="yolo11n-") as name:
        scratch = Path(name)
        model = build_model(scratch)
        model.train(
            data=str(write_dataset(splits, classes, scratch / "data")),
            imgsz=SIZE,
            epochs=EPOCHS,
            batch=BATCH,
            nbs=BATCH,
            cache="ram",
            val=False,
            pretrained=False,
            plots=False,
            device="cpu",
            seed=arguments.seed,
            project=str(scratch / "runs"),
        )
        scores = score(model, splits["val"], classes)
    report(peer="yolo11n", seed=arguments.seed, **scores)


if __name__ == "__main__":
    main()
