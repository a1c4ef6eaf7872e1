"""Pascal VOC XML. Coordinates are taken as written, with no shift by 1."""

import contextlib
import math
import re
from collections.abc import Iterator, Mapping, Sequence

from lxml import etree

from official_ext.common.errors import UserError
from official_ext.data import folders
from official_ext.data.readers.detection import box_formats, boxes, label_files, shapes
from official_ext.data.readers.parsers import class_names, json_xml
from official_ext.data.readers.parsers.json_xml import parse_number
from official_ext.data.source import BadFileError

SUFFIX = ".xml"
MAX_BYTES = 16 << 20


def _root(path: str) -> etree._Element:
    root = json_xml.read_xml(path, MAX_BYTES)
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


def _boxes(element: etree._Element, path: str) -> Iterator[boxes.Box]:
    name, frames, rotated = _name(element, path), element.findall("bndbox"), element.findall("robndbox")
    if not frames and not rotated:
        raise BadFileError(path, f"the object '{name}' has no <bndbox>. Give it one, or remove it.")
    for frame in frames:
        left, top, right, bottom = (_number(frame, tag, path) for tag in ("xmin", "ymin", "xmax", "ymax"))
        yield shapes.rectangle(name, (left, top, right, bottom), _degrees(element, path))
    # roLabelImg's boxes, whose angle is in radians.
    for frame in () if frames else rotated:
        *values, angle = (_number(frame, tag, path) for tag in ("cx", "cy", "w", "h", "angle"))
        yield shapes.rectangle(name, box_formats.corners(values, box_formats.CENTRES), math.degrees(angle))


def parse(path: str) -> boxes.Truth:
    root = _root(path)
    found = [box for element in root.iter("object") for box in _boxes(element, path)]
    size = None
    # LabelImg writes a size of 0 x 0 when it has not opened the image.
    if (stated := root.find("size")) is not None:
        with contextlib.suppress(BadFileError):
            size = _number(stated, "width", path), _number(stated, "height", path)
    return boxes.Truth(path, found, size=size if size and all(size) else None)


def _names_in(splits: Mapping[str, label_files.Listing]) -> list[str]:
    names: set[str] = set()
    for path in dict.fromkeys(path for listing in splits.values() for path in listing.labels):
        # A bad file is reported when its image is loaded, together with all the others.
        with contextlib.suppress(UserError):
            names.update(_name(element, path) for element in _root(path).iter("object"))
    return sorted(names, key=folders.natural_key)


def may_be_voc(path: str) -> bool:
    return bool(re.search(rb"(?i)<(?:annotation|object)[\s>]", json_xml.head(path)))


def label_format(splits: Mapping[str, label_files.Listing], names: Sequence[str] | None) -> label_files.Format:
    """Without `names`, the classes are those that the files use, sorted."""
    return label_files.Format("Pascal VOC", parse, dict.fromkeys(names or _names_in(splits)))
