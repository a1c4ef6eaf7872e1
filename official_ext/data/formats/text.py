"""The text and the numbers in users' label files."""

import math
import re

from official_ext.common import files
from official_ext.common.errors import UserError
from official_ext.data.source import BadFileError


def read_label_text(path: str, max_bytes: int) -> str:
    """As `files.read_text`, but a fault is a BadFileError, so that it is listed with the data's others."""
    try:
        return files.read_text(path, max_bytes)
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
