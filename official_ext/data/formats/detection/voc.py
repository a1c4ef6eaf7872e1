"""Pascal VOC XML. Coordinates are taken as written, with no shift by 1."""

import contextlib
import re
from collections.abc import Mapping, Sequence

from lxml import etree

from official_ext.common import files
from official_ext.common.errors import UserError
from official_ext.data.formats import class_names, folders
from official_ext.data.formats.detection import boxes, label_files
from official_ext.data.formats.text import as_bad_file, parse_number
from official_ext.data.source import BadFileError

SUFFIX = ".xml"
MAX_BYTES = 16 << 20


def _for_parser(data: bytes) -> bytes:
    """The file, without the faults that labelling tools and editors leave in its XML declaration."""
    # A short name in GBK can be valid UTF-8 by chance. Chinese in real UTF-8 has bytes from E0 up.
    is_gbk = re.fullmatch(rb"""(?i)\s*<\?xml[^>]*["']gb[^\xe0-\xff]*""", data)
    if not is_gbk and data.decode(errors="ignore").encode() == data:
        # UTF-8 is often declared as something else, and needs no declaration.
        return re.sub(rb"^(?:\xef\xbb\xbf)?\s*<\?xml[^>]*>", b"", data)
    return re.sub(rb"(?i)^(<\?xml[^>]*latin)[-_]", rb"\1", data.lstrip())  # Python writes latin-1 for latin1.


def _root(path: str) -> etree._Element:
    with as_bad_file(path):
        data = files.read_bytes(path, MAX_BYTES)
    if b"<!ENTITY" in data.replace(b"\0", b""):
        raise BadFileError(path, "declares XML entities, which are not expanded. Remove its DOCTYPE.")
    parser = etree.XMLParser(resolve_entities=False, remove_comments=True, remove_pis=True, recover=True)
    with contextlib.suppress(etree.XMLSyntaxError):
        root = etree.fromstring(_for_parser(data), parser)
    # The one fault to recover from is a blank line above the declaration.
    for error in parser.error_log.filter_from_fatals():
        if error.type != etree.ErrorTypes.ERR_RESERVED_XML_NAME:
            cause = f"line {error.line}: {error.message.strip()}"
            raise BadFileError(path, f"not valid XML ({cause}). Correct it, or export it again as UTF-8.")
    for element in root.iter(etree.Element):
        element.tag = element.tag.rpartition("}")[2].lower()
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
    return label_files.dataset("Pascal VOC", splits, parse, dict.fromkeys(names), warnings)
