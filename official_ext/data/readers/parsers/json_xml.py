"""Parses the JSON, XML and numbers of label files, within limits."""

import collections
import contextlib
import json
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

from lxml import etree

from official_ext.common import files
from official_ext.common.errors import UserError
from official_ext.data.source import BadFileError, Rules

_HEAD_BYTES = 1 << 16
# A stored run's rule: valid UTF-8 overrules a file's declaration, `unless` the file matches that pattern.
XML_RULE = "xml_as_utf8"


@contextlib.contextmanager
def as_bad_file(path: str) -> Iterator[None]:
    """Turns an error in reading `path` into a BadFileError, so that it is listed with the data's others."""
    try:
        yield
    except UserError as error:
        raise BadFileError(path, str(error).removeprefix(f"{path}: ")) from None


def parse_number(text: str) -> float:
    """A finite number, or a ValueError. A decimal comma is read, unless it could mark thousands."""
    text = text.strip()
    if not re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", text):
        text = text.replace(",", ".")
    value = float(text)
    if "_" in text or not math.isfinite(value):
        raise ValueError(text)
    return value


def head(path: str, size: int = _HEAD_BYTES) -> bytes:
    """A file's start, in which ASCII text can be searched for even if it is UTF-16. Empty if it cannot be read."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return file.read(size).replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")
    return b""


def holds(path: str, pattern: bytes, max_bytes: int) -> bool:
    """Whether a regular expression matches in a file. The whole is read only if its start does not."""
    return any(re.search(pattern, head(path, size)) for size in (_HEAD_BYTES, max_bytes))


def number(value: Any) -> float:
    """A finite number, which may be written as text."""
    result = parse_number(value) if isinstance(value, str) else float(value)
    if isinstance(value, bool) or not math.isfinite(result):
        raise ValueError(f"{value!r} is not a number")
    return result


def stated_size(item: Any, width: str, height: str) -> tuple[float, float] | None:
    """An image's size under two keys. Tools write 0, or nothing, where they do not know it."""
    with contextlib.suppress(KeyError, TypeError, ValueError, OverflowError):
        size = number(item[width]), number(item[height])
        return size if min(size) > 0 else None
    return None


@contextlib.contextmanager
def reading(path: str, what: str) -> Iterator[None]:
    """Turns a missing or mistyped value in one part of a file into a BadFileError."""
    try:
        yield
    except KeyError as error:
        raise BadFileError(path, f"{what} has no {error}. Add it, or export the file again.") from None
    except (TypeError, ValueError, OverflowError, AttributeError, IndexError, BadFileError) as error:
        raise BadFileError(path, f"{what} cannot be read: {str(error)[:200].rstrip('.')}. Correct it.") from None


def read_json(path: str, max_bytes: int, finish: Callable[[dict[str, Any]], Any] = lambda item: item) -> Any:
    """`finish` may alter each object as soon as it is parsed."""

    def build(members: list[tuple[str, Any]]) -> Any:
        item = dict(members)
        if len(item) != len(members):
            counts = collections.Counter(key for key, _ in members)
            raise ValueError(f"the key '{counts.most_common(1)[0][0]}' stands twice in one object")
        return finish(item)

    with as_bad_file(path):
        data = files.read_bytes(path, max_bytes)
    try:
        return json.loads(data, object_pairs_hook=build)
    except UnicodeDecodeError as error:
        raise BadFileError(path, f"byte {error.start} is not UTF-8 text. Save the file as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise BadFileError(path, f"not valid JSON ({error}). Correct it, or export it again.") from None


def _xml_text(path: str, data: bytes, utf8_unless: str) -> str:
    # A declaration that can be read as ASCII is not in UTF-16, whatever it says.
    declared = re.match(rb"""(?i)\s*<\?xml[^>]*encoding\s*=\s*["'](?!utf-?(?:16|32))([-\w.]+)""", data)
    encoding = declared[1].decode() if declared else json.detect_encoding(data)
    if utf8_unless and declared and not re.fullmatch(utf8_unless.encode(), data):
        with contextlib.suppress(UnicodeError):
            return data.decode()
    try:
        return data.decode(encoding)
    except (UnicodeError, LookupError) as error:
        fix = "Save it as UTF-8, and name no other encoding in its first line."
        raise BadFileError(path, f"not valid XML in {encoding} ({error}). {fix}") from None


def read_xml(path: str, max_bytes: int, rules: Rules | None = None) -> etree._Element:
    """The root element. Tags are in lower case, with no namespace. `rules` are those of a stored run."""
    with as_bad_file(path):
        data = files.read_bytes(path, max_bytes)
    text = _xml_text(path, data, (rules or {}).get(XML_RULE, {}).get("unless", ""))
    if "<!ENTITY" in text:
        raise BadFileError(path, "declares XML entities, which are not expanded. Remove its DOCTYPE.")
    parser = etree.XMLParser(resolve_entities=False, remove_comments=True, remove_pis=True)
    try:
        root = etree.fromstring(re.sub(r"^(\s*)<\?xml[^>]*>", r"\1", text), parser)
    except (etree.XMLSyntaxError, ValueError) as error:
        cause = str(error).partition(" (<")[0]
        raise BadFileError(path, f"not valid XML ({cause}). Correct it, or export it again.") from None
    for element in root.iter(etree.Element):
        element.tag = element.tag.rpartition("}")[2].lower()
    return root
