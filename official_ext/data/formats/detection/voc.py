"""Pascal VOC XML. Coordinates are taken as written, with no shift by 1."""

import contextlib
import re
from collections.abc import Mapping, Sequence
from xml.etree import ElementTree

import defusedxml.ElementTree

from official_ext.common.errors import UserError
from official_ext.data.formats import class_names, folders
from official_ext.data.formats.detection import boxes, label_files
from official_ext.data.formats.text import parse_number, read_label_text
from official_ext.data.source import BadFileError

SUFFIX = ".xml"
MAX_BYTES = 16 << 20


def _root(path: str) -> ElementTree.Element:
    # Once decoded, the text no longer has the encoding that its declaration names.
    text = re.sub(r"^\s*<\?xml[^>]*>", "", read_label_text(path, MAX_BYTES))
    # Entities need a DOCTYPE. Without one, the C parser is as safe and several times faster.
    parse = defusedxml.ElementTree.fromstring if "<!DOCTYPE" in text else ElementTree.fromstring
    try:
        root = parse(text)
    except defusedxml.DefusedXmlException:
        raise BadFileError(path, "declares XML entities, which are not expanded. Remove its DOCTYPE.") from None
    except ElementTree.ParseError as error:
        raise BadFileError(path, f"not valid XML ({error}). Correct it, or export it again.") from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    if root.tag != "annotation" and root.find("object") is None:
        raise BadFileError(path, f"not Pascal VOC: its root is <{root.tag}>, not <annotation>. Export it as VOC.")
    return root


def _number(parent: ElementTree.Element, tag: str, path: str) -> float:
    texts = [(element.text or "").strip() for element in parent.findall(tag)]
    if len(texts) == 1:
        with contextlib.suppress(ValueError):
            return parse_number(texts[0])
    raise BadFileError(path, f"<{parent.tag}> needs one number in <{tag}>, but has {texts}. Correct it.")


def _name(element: ElementTree.Element, path: str) -> str:
    names = [class_names.clean("".join(name.itertext())) for name in element.findall("name")]
    if len(names) != 1 or not names[0]:
        raise BadFileError(path, "an <object> needs one <name>. Give it its class.")
    return names[0]


def parse(path: str) -> boxes.Truth:
    root = _root(path)
    found = []
    for element in root.iter("object"):
        name, frames = _name(element, path), element.findall("bndbox")
        if not frames:
            raise BadFileError(path, f"the object '{name}' has no <bndbox>. Give it one, or remove it.")
        for frame in frames:
            left, top, right, bottom = (_number(frame, tag, path) for tag in ("xmin", "ymin", "xmax", "ymax"))
            found.append(boxes.Box(name, (left, top, right, bottom)))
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


def dataset(
    splits: Mapping[str, label_files.Listing], names: Sequence[str] | None, warnings: Sequence[str]
) -> boxes.Dataset:
    """Without `names`, the classes are those that the files use, sorted."""
    names = names or _names_in(splits)
    spellings: dict[str, str] = {}
    for name in names:
        if (first := spellings.setdefault(name.casefold(), name)) != name:
            warnings = [
                *warnings,
                f"'{first}' and '{name}' are read as two classes. If they are one, use one spelling.",
            ]
    return label_files.dataset("Pascal VOC", splits, parse, dict.fromkeys(names), warnings)
