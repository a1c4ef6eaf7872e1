"""What `predict` and `export` share to tell their own files from the user's."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

MOST_NAMED = 5


def local_digest(path: Path) -> str | None:
    """A file's SHA-256. None for anything that we never write, such as a link or a folder."""
    if path.is_symlink() or not path.is_file():
        return None
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def some_of(names: Sequence[str]) -> str:
    """The first few names, for a message."""
    return ", ".join(names[:MOST_NAMED]) + (" and more" if len(names) > MOST_NAMED else "")
