"""The text and the numbers in users' label files."""

import math
import re
from pathlib import Path

from official_ext.common import files
from official_ext.common.errors import UserError
from official_ext.data.source import BadFileError


def _as_declared(path: str) -> str | None:
    """The text of an XML file that declares an encoding such as GBK or ISO-8859-1."""
    data = Path(path).read_bytes()
    declared = re.match(rb"""\s*<\?xml[^>]*encoding\s*=\s*["']([\w.-]+)""", data)
    try:
        return data.decode(declared[1].decode()) if declared else None
    except (LookupError, ValueError):
        return None


def read_label_text(path: str, max_bytes: int) -> str:
    """As `files.read_text`, but a fault is a BadFileError, so that it is listed with the data's others."""
    try:
        return files.read_text(path, max_bytes)
    except UserError as error:
        if "is not UTF-8" in str(error) and (text := _as_declared(path)) is not None:
            return text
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
