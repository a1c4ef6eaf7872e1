"""A reader of your own: boxes in a JSON Lines file for each split, such as train.jsonl and val.jsonl.

    {"image": "photos/1.jpg", "objects": [{"label": "cat", "box": [left, top, right, bottom]}]}

official-ext train --import=experiments/own_reader/reader.py --experiment=yolo_custom --data=FOLDER --model_dir=RUN
"""

import dataclasses
import functools
import json
from pathlib import Path

from official_ext import kinds
from official_ext.data import readers

FILES = {"train": "train.jsonl", "validation": "val.jsonl", "test": "test.jsonl"}


@dataclasses.dataclass
class JsonLinesOptions:
    label_key: str = readers.setting("label", "The key of an object that names its class.")


@readers.register("json_lines", JsonLinesOptions)
class JsonLines(readers.Reader):
    label_kinds = (kinds.Boxes(),)
    layouts = ("train.jsonl or val.jsonl, with a line for each image",)

    def find(self) -> str | None:
        paths = {split: Path(self.request.location, name) for split, name in FILES.items()}
        self.files = {split: path for split, path in paths.items() if path.is_file()}
        return ", ".join(path.name for path in self.files.values()) or None

    def parse(self, file: Path, problems: list[readers.Problem]) -> dict[str, list[readers.Box]]:
        """Each image's boxes. A bad line becomes a problem, so that all are reported together."""
        images: dict[str, list[readers.Box]] = {}
        for number, line in enumerate(file.read_bytes().splitlines(), 1):
            if not line.strip():
                continue
            try:
                row, boxes = json.loads(line), []
                for each in row["objects"]:
                    left, top, right, bottom = map(float, each["box"])
                    boxes.append(readers.Box(str.strip(each[self.options.label_key]), (left, top, right, bottom)))
                images.setdefault(str(file.parent / row["image"]), []).extend(boxes)
            except (ValueError, KeyError, TypeError) as error:
                problems.append(readers.Problem(str(file), f"line {number} cannot be read ({error!r}). Correct it."))
        return images

    def read(self) -> readers.Source:
        problems: dict[str, list[readers.Problem]] = {split: [] for split in self.files}
        parsed = {split: self.parse(file, problems[split]) for split, file in self.files.items()}
        names = {box.name for images in parsed.values() for boxes in images.values() for box in boxes}
        classes = self.class_index(sorted(names))
        splits = {}
        for split, images in parsed.items():
            load = functools.partial(readers.box_example, classes=classes, file=self.files[split])
            items = [readers.Item(image, functools.partial(load, image, boxes)) for image, boxes in images.items()]
            splits[split] = readers.Split(items.copy, files=[*images, str(self.files[split])])
        return readers.Source("JSON Lines", splits, classes.names, problems=problems)
