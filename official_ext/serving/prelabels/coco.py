"""COCO JSON, laid out as CVAT's "COCO 1.0"."""

import collections
import dataclasses
import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any

import cv2
import numpy as np

from official_ext.kinds import Annotation
from official_ext.serving.prelabels import regions
from official_ext.serving.prelabels.layout import DATA_YAML, Entry, Layout, Picture, pixel_boxes
from official_ext.serving.tables import write_json_list

_IMAGES, _ANNOTATIONS = "images/train", "annotations/instances_train.json"


class Coco(Layout):
    subfolders, lists = (_IMAGES,), (_ANNOTATIONS, DATA_YAML)

    def _ids(self) -> list[Any]:
        """The user's own, if they keep the order. To CVAT, 0 is no class."""
        own: list[Any] = [0, *(self.class_ids or ())]
        are_numbers = len(own) > len(self.classes) and all(type(each) is int for each in own)
        is_rising = are_numbers and all(one < other for one, other in itertools.pairwise(own))
        return own[1 : len(self.classes) + 1] if is_rising else list(range(1, len(self.classes) + 1))

    def add(self, picture: Picture, annotation: Annotation) -> list[tuple[int, dict[str, Any]]]:
        found: list[tuple[int, dict[str, Any]]] = []
        for box in pixel_boxes(annotation, picture):
            width, height = round(box.right - box.left, 2), round(box.bottom - box.top, 2)
            place = {"bbox": [box.left, box.top, width, height], "area": round(width * height, 4)}
            found.append((box.label, {**place, "segmentation": [], "iscrowd": 0, "score": box.score}))
        for label, pixels in () if annotation.mask is None else regions.by_class(annotation.mask, self.classes):
            runs = {"counts": regions.run_lengths(pixels.T).tolist(), "size": list(pixels.shape)}
            place = {"bbox": list(cv2.boundingRect(pixels.astype(np.uint8))), "area": int(pixels.sum())}
            # COCO's run lengths go with `iscrowd`.
            found.append((label, {**place, "segmentation": runs, "iscrowd": 1}))
        return found

    def earlier(self) -> Callable[[Picture], Entry | None]:
        with self.folder.reading_own(_ANNOTATIONS) as file:
            document = collections.defaultdict(list, json.loads(file.read() or "{}"))
        labels = {category["id"]: label for label, category in enumerate(document["categories"])}
        images, kept = {image["file_name"]: image for image in document["images"]}, collections.defaultdict(list)
        for annotation in document["annotations"]:
            del annotation["id"]
            kept[annotation.pop("image_id")].append((labels[annotation.pop("category_id")], annotation))

        def entry(picture: Picture) -> Entry | None:
            if not (image := images.get(picture.name)):
                return None
            sized = dataclasses.replace(picture, height=image["height"], width=image["width"])
            return Entry(sized, 0, kept[image["id"]])

        return entry

    def finish(self, entries: Callable[[], Iterator[Entry]]) -> None:
        ids, numbers = self._ids(), itertools.count(1)
        lists: dict[str, Iterator[dict[str, Any]]] = {
            "images": (
                {"id": image_id, "file_name": picture.name, "width": picture.width, "height": picture.height}
                for image_id, (picture, _, _) in enumerate(entries(), 1)
            ),
            "categories": (
                {"id": number, "name": name, "supercategory": ""}
                for number, name in zip(ids, self.classes, strict=True)
            ),
            "annotations": (
                {"id": next(numbers), "image_id": image_id, "category_id": ids[label], **rest}
                for image_id, entry in enumerate(entries(), 1)
                for label, rest in entry.kept
            ),
        }
        with self.folder.writing_text(_ANNOTATIONS) as file:
            file.write('{"info": {"description": "Model-labelled by official-ext predict"}, "licenses": []')
            for key, items in lists.items():
                file.write(f',\n"{key}": ')
                write_json_list(file, map(json.dumps, items))
            file.write("}\n")
        self.write_data_yaml(train={"images": _IMAGES, "annotations": _ANNOTATIONS})
