"""The text and the numbers in users' label files."""

import contextlib
import math
import re
from collections.abc import Iterator

from official_ext.common.errors import UserError
from official_ext.data.source import BadFileError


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
