"""Pascal VOC XML, whose coordinates are taken as written, with no shift by 1.

It is written as CVAT's "PASCAL VOC 1.1" and "Segmentation mask 1.1". `masks.py` reads those masks.
"""

import contextlib
import functools
import io
import math
import re
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from lxml import etree
from lxml.builder import E
from PIL import Image

from official_ext.data.readers import writers
from official_ext.data.readers.base import file_per_image, register
from official_ext.data.readers.parsers import boxes, class_names, json_xml, rasterize, shapes
from official_ext.data.readers.parsers.json_xml import parse_number
from official_ext.data.readers.parsers.shapes import Box, GroundTruth
from official_ext.data.readers.writers import LabelWriter, Picture
from official_ext.data.source import BadFileError, Rules
from official_ext.kinds import Annotation, OrientedBoxes

MAX_BYTES = 16 << 20
_IMAGES, _LABEL_MAP = "JPEGImages", "labelmap.txt"
_VOID = 255


def _root(path: str, rules: Rules | None) -> etree._Element:
    root = json_xml.read_xml(path, MAX_BYTES, rules)
    if root.tag != "annotation" and root.find("object") is None:
        raise BadFileError(path, f"not Pascal VOC: its root is <{root.tag}>, not <annotation>. Export it as VOC.")
    return root


def _number(parent: etree._Element, tag: str, path: str) -> float:
    texts = [(element.text or "").strip() for element in parent.findall(tag)]
    if len(texts) == 1:
        with contextlib.suppress(ValueError):
            return parse_number(texts[0])
    raise BadFileError(path, f"<{parent.tag}> needs one number in <{tag}>, but has {texts}. Correct it.")


def _name(element: etree._Element, path: str) -> str:
    names = [class_names.clean("".join(name.itertext())) for name in element.findall("name")]
    if len(names) != 1 or not names[0]:
        raise BadFileError(path, "an <object> needs one <name>. Give it its class.")
    return names[0]


def _degrees(element: etree._Element, path: str) -> float:
    """The rotation that CVAT puts among an object's attributes."""
    for attribute in element.iterfind("attributes/attribute"):
        if (attribute.findtext("name") or "").strip() == "rotation":
            with contextlib.suppress(BadFileError):  # A user's own attribute of that name may hold words.
                return _number(attribute, "value", path)
    return 0


def _boxes(element: etree._Element, path: str) -> Iterator[Box]:
    name, frames, rotated = _name(element, path), element.findall("bndbox"), element.findall("robndbox")
    if not frames and not rotated:
        raise BadFileError(path, f"the object '{name}' has no <bndbox>. Give it one, or remove it.")
    for frame in frames:
        left, top, right, bottom = (_number(frame, tag, path) for tag in ("xmin", "ymin", "xmax", "ymax"))
        yield shapes.rectangle(name, (left, top, right, bottom), _degrees(element, path))
    # roLabelImg's boxes, whose angle is in radians.
    for frame in () if frames else rotated:
        *values, angle = (_number(frame, tag, path) for tag in ("cx", "cy", "w", "h", "angle"))
        yield shapes.rectangle(name, boxes.corners_of(values, boxes.CENTRES), math.degrees(angle))


def parse(path: str, rules: Rules | None = None) -> GroundTruth:
    root = _root(path, rules)
    found = [box for element in root.iter("object") for box in _boxes(element, path)]
    size = None
    # LabelImg writes a size of 0 x 0 when it has not opened the image.
    if (stated := root.find("size")) is not None:
        with contextlib.suppress(BadFileError):
            size = _number(stated, "width", path), _number(stated, "height", path)
    return GroundTruth(path, found, size=size if size and all(size) else None)


@register("voc")
class Voc(file_per_image.LabelFileReader):
    layouts = ("Pascal VOC: JPEGImages/ and Annotations/, or an XML file beside each image", "a data YAML")
    suffix = ".xml"
    priority = -4

    def accepts(self, path: str) -> bool:
        return bool(re.search(rb"(?i)<(?:annotation|object)[\s>]", json_xml.head(path)))

    def label_format(self) -> file_per_image.LabelFormat:
        rules = self.request.rules
        ids = self.classes_named_by(lambda path: (_name(each, path) for each in _root(path, rules).iter("object")))
        return file_per_image.LabelFormat("Pascal VOC", functools.partial(parse, rules=rules), ids)


def _color(index: int) -> list[int]:
    """VOC's colours: the index's bits are dealt out to red, green and blue, from their highest bit down."""
    return [sum((index >> (3 * bit + channel) & 1) << (7 - bit) for bit in range(8)) for channel in range(3)]


class _Writer(LabelWriter):
    @staticmethod
    def bad_name(classes: Sequence[str]) -> str | None:
        return next((name for name in classes if ":" in name or name.startswith("#")), None)

    @functools.cached_property
    def colors(self) -> np.ndarray:
        """A background, and nothing else, is black."""
        background = next((label for label, name in enumerate(self.classes) if rasterize.is_background(name)), None)
        others = (index for index in range(1, len(self.classes) + 2) if index != _VOID)
        return np.array([_color(0 if label == background else next(others)) for label in range(len(self.classes))])

    def earlier_classes(self) -> list[str]:
        with self.folder.reading_own(_LABEL_MAP) as lines:
            return [line.partition(":")[0] for line in lines]

    def finish(self, entries: Callable[[], Iterator[writers.Entry]]) -> None:
        self.write_lines(self.lists[0], (entry.picture.stem for entry in entries()))
        pairs = zip(self.classes, self.colors.tolist(), strict=True)
        self.write_lines(_LABEL_MAP, (f"{name}:{red},{green},{blue}::" for name, (red, green, blue) in pairs))


@writers.register_writer("voc", "boxes")
class BoxWriter(_Writer):
    subfolders, lists = (_IMAGES, "Annotations"), ("ImageSets/Main/train.txt", _LABEL_MAP, writers.DATA_YAML)

    def _object(self, box: writers.PixelBox) -> etree._Element:
        frame = (E(tag, str(edge)) for tag, edge in zip(("xmin", "ymin", "xmax", "ymax"), box[2:], strict=True))
        return E.object(E.name(self.classes[box.label]), E.truncated("0"), E.difficult("0"), E.bndbox(*frame))

    def _objects(self, picture: Picture, annotation: Annotation) -> Iterator[etree._Element]:
        return map(self._object, writers.pixel_boxes(annotation, picture))

    def add(self, picture: Picture, annotation: Annotation) -> None:
        size = E.size(E.width(str(picture.width)), E.height(str(picture.height)), E.depth("3"))
        root = E.annotation(E.folder(_IMAGES), E.filename(picture.name), size, E.segmented("0"))
        root.extend(self._objects(picture, annotation))
        content = etree.tostring(root, encoding="utf-8", pretty_print=True)
        self.folder.write(f"{self.subfolders[1]}/{picture.stem}.xml", content)

    def finish(self, entries: Callable[[], Iterator[writers.Entry]]) -> None:
        super().finish(entries)
        self.write_data_yaml(train={"images": _IMAGES, "annotations": self.subfolders[1]})


@writers.register_writer("voc", "boxes with angles")
class RotatedWriter(BoxWriter):
    """Each object has its angle both as CVAT reads it and as roLabelImg does."""

    field_kinds = (OrientedBoxes,)

    def _objects(self, picture: Picture, annotation: Annotation) -> Iterator[etree._Element]:
        for box, degrees in writers.rotated_boxes(annotation, picture, self.fields[0]):
            values = {"cx": (box.left + box.right) / 2, "cy": (box.top + box.bottom) / 2, "w": box.right - box.left}
            values |= {"h": box.bottom - box.top, "angle": math.radians(degrees % 180)}
            frame = E.robndbox(*(E(tag, str(round(value, 6))) for tag, value in values.items()))
            rotation = E.attributes(E.attribute(E.name("rotation"), E.value(str(degrees))))
            (element := self._object(box)).extend([E.type("robndbox"), frame, rotation])
            yield element


@writers.register_writer("voc", "masks")
class MaskWriter(_Writer):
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
