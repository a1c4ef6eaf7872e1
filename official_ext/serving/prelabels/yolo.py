"""YOLO text and class folders, laid out as CVAT's "Ultralytics YOLO" formats."""

import collections
import os
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from official_ext.data import folders
from official_ext.data.readers.detection import yolo
from official_ext.kinds import Annotation
from official_ext.serving.prelabels import regions
from official_ext.serving.prelabels.layout import DATA_YAML, Entry, Layout, Picture, pixel_boxes

_LABELS, _LIST, _SPLIT = "labels/train", "train.txt", "train"
_LONGEST_NAME_BYTES = 255


class Yolo(Layout):
    subfolders, lists = ("images/train", _LABELS), (_LIST, DATA_YAML)

    def _shapes(self, picture: Picture, annotation: Annotation) -> Iterator[tuple[int, np.ndarray]]:
        """Each line's class and its pairs of numbers, in pixels."""
        for label, _, left, top, right, bottom in pixel_boxes(annotation, picture):
            yield label, np.array([[(left + right) / 2, (top + bottom) / 2], [right - left, bottom - top]])
        for label, pixels in () if annotation.mask is None else regions.by_class(annotation.mask, self.classes):
            yield from ((label, ring) for ring in regions.polygons(pixels))

    def add(self, picture: Picture, annotation: Annotation) -> None:
        lines = []
        for label, pairs in self._shapes(picture, annotation):
            fractions = (pairs / [picture.width, picture.height]).ravel().tolist()
            lines.append(f"{label} {' '.join(f'{value:.6f}' for value in fractions)}\n")
        if len(content := "".join(lines).encode()) > yolo.MAX_BYTES:
            raise ValueError(f"its polygons take more than the limit of {yolo.MAX_BYTES:,} bytes. Use --labels=coco")
        self.folder.write(f"{_LABELS}/{picture.stem}.txt", content)

    def finish(self, entries: Callable[[], Iterator[Entry]]) -> None:
        self.write_lines(_LIST, (entry.picture.path for entry in entries()))
        self.write_data_yaml(path=".", train=_LIST)


class ClassFolders(Layout):
    subfolders, lists = (_SPLIT,), (DATA_YAML,)

    @staticmethod
    def bad_name(classes: Sequence[str]) -> str | None:
        spellings = collections.Counter(name.casefold() for name in classes)  # Some disks ignore case.
        for name in classes:
            is_plain = not (folders.is_litter(name) or {"/", "\\"} & set(name)) and spellings[name.casefold()] == 1
            if not is_plain or len(os.fsencode(name)) > _LONGEST_NAME_BYTES:
                return name
        return None

    def image_folder(self, annotation: Annotation) -> str:
        return f"{_SPLIT}/{self.classes[annotation.classes[0]]}"

    def add(self, picture: Picture, annotation: Annotation) -> None:
        """Its folder is its label."""

    def finish(self, entries: Callable[[], Iterator[Entry]]) -> None:
        self.write_data_yaml(train=_SPLIT)
