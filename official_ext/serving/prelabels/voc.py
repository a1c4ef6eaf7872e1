"""Pascal VOC, laid out as CVAT's "PASCAL VOC 1.1" and "Segmentation mask 1.1"."""

import functools
import io
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from lxml import etree
from lxml.builder import E
from PIL import Image

from official_ext.data.readers.detection import painting
from official_ext.kinds import Annotation
from official_ext.serving.prelabels.layout import DATA_YAML, Entry, Layout, Picture, pixel_boxes

_IMAGES, _LABEL_MAP = "JPEGImages", "labelmap.txt"
_VOID = 255


def _color(index: int) -> list[int]:
    """VOC's colours: the index's bits are dealt out to red, green and blue, from their highest bit down."""
    return [sum((index >> (3 * bit + channel) & 1) << (7 - bit) for bit in range(8)) for channel in range(3)]


class _Voc(Layout):
    @staticmethod
    def bad_name(classes: Sequence[str]) -> str | None:
        return next((name for name in classes if ":" in name or name.startswith("#")), None)

    @functools.cached_property
    def colors(self) -> np.ndarray:
        """A background, and nothing else, is black."""
        background = next((label for label, name in enumerate(self.classes) if painting.is_background(name)), None)
        others = (index for index in range(1, len(self.classes) + 2) if index != _VOID)
        return np.array([_color(0 if label == background else next(others)) for label in range(len(self.classes))])

    def earlier_classes(self) -> list[str]:
        with self.folder.reading_own(_LABEL_MAP) as lines:
            return [line.partition(":")[0] for line in lines]

    def finish(self, entries: Callable[[], Iterator[Entry]]) -> None:
        self.write_lines(self.lists[0], (entry.picture.stem for entry in entries()))
        pairs = zip(self.classes, self.colors.tolist(), strict=True)
        self.write_lines(_LABEL_MAP, (f"{name}:{red},{green},{blue}::" for name, (red, green, blue) in pairs))


class VocBoxes(_Voc):
    subfolders, lists = (_IMAGES, "Annotations"), ("ImageSets/Main/train.txt", _LABEL_MAP, DATA_YAML)

    def add(self, picture: Picture, annotation: Annotation) -> None:
        size = E.size(E.width(str(picture.width)), E.height(str(picture.height)), E.depth("3"))
        root = E.annotation(E.folder(_IMAGES), E.filename(picture.name), size, E.segmented("0"))
        for label, _, *edges in pixel_boxes(annotation, picture):
            frame = (E(tag, str(edge)) for tag, edge in zip(("xmin", "ymin", "xmax", "ymax"), edges, strict=True))
            root.append(E.object(E.name(self.classes[label]), E.truncated("0"), E.difficult("0"), E.bndbox(*frame)))
        content = etree.tostring(root, encoding="utf-8", pretty_print=True)
        self.folder.write(f"{self.subfolders[1]}/{picture.stem}.xml", content)

    def finish(self, entries: Callable[[], Iterator[Entry]]) -> None:
        super().finish(entries)
        self.write_data_yaml(train={"images": _IMAGES, "annotations": self.subfolders[1]})


class VocMasks(_Voc):
    subfolders, lists = (_IMAGES, "SegmentationClass"), ("ImageSets/Segmentation/train.txt", _LABEL_MAP)

    def add(self, picture: Picture, annotation: Annotation) -> None:
        assert annotation.mask is not None
        # UNLABELLED picks the last row.
        colors = np.array([*self.colors, _color(_VOID)], np.uint8)
        if len(self.classes) <= _VOID:
            mask = Image.fromarray(annotation.mask.astype(np.uint8))
            mask.putpalette(colors[np.minimum(np.arange(_VOID + 1), len(self.classes))].tobytes())
        else:
            mask = Image.fromarray(colors[annotation.mask])
        mask.save(content := io.BytesIO(), "PNG")
        self.folder.write(f"{self.subfolders[1]}/{picture.stem}.png", content.getvalue())
