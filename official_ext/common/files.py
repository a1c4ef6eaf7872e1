"""Atomic writes, and text and JSON files."""

import atexit
import codecs
import contextlib
import errno
import functools
import itertools
import json
import math
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from official_ext.common.errors import UserError

PathLike = str | os.PathLike[str]
PARTIAL_PREFIX = ".partial-"
NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def is_remote(path: PathLike) -> bool:
    """Whether only `tf.io.gfile` can open the path, as with gs://bucket/name."""
    return "://" in os.fspath(path)


def glob_safe(folder: PathLike) -> str:
    """A name for `folder` under which TensorFlow can read a checkpoint or a SavedModel.

    TensorFlow takes such a path both as a glob and literally, so no escaping helps `run [lr=0.1]`. That gets a
    symbolic link, which lasts as long as the process because a restore may be deferred. Other names stay as they are.
    """
    name = os.fspath(folder)
    if is_remote(name) or not re.search(r"[*?\[\\]", name):
        return name
    return _link_to(os.path.abspath(name))


@functools.cache
def _link_to(folder: str) -> str:
    link = Path(tempfile.mkdtemp(prefix="official-ext-")) / "link"
    atexit.register(remove, link.parent)
    link.symlink_to(folder)
    return str(link)


def partial_name(path: Path) -> Path:
    """A new hidden name beside `path`, under which it is written before it is put in place."""
    return path.with_name(f"{PARTIAL_PREFIX}{uuid.uuid4().hex[:12]}-{path.name[-100:]}")


def remove(path: Path) -> None:
    """Deletes a file or a folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def partials(folder: Path, name: str = "*") -> list[Path]:
    """What `partial_name` has named in a folder, for targets that match the glob `name`."""
    return sorted(folder.glob(f"{PARTIAL_PREFIX}{'[0-9a-f]' * 12}-{name}"))


def remove_partials(folder: Path, name: str = "*") -> None:
    """Deletes what killed writers left of the targets that match `name`. The caller must be their only writer."""
    for leftover in partials(folder, name):
        remove(leftover)


def no_space_code(message: str) -> int | None:
    """The errno of a full disk that a message quotes, as TensorFlow's and a child process's do."""
    return next((code for code in NO_SPACE if os.strerror(code) in message), None)


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def atomic_path(path: PathLike) -> Iterator[Path]:
    """Yields a name to write a file under; it becomes `path` only if the block ends well."""
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = partial_name(target)
    try:
        yield partial
        flush_to_disk(partial)
        os.replace(partial, target)
    finally:
        remove(partial)


def write_text(path: PathLike, text: str) -> None:
    with atomic_path(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


def read_bytes(path: PathLike, max_bytes: int) -> bytes:
    """Reads a user's file, for a parser that does its own decoding."""
    try:
        with open(path, "rb") as file:
            if os.fstat(file.fileno()).st_size > max_bytes:
                raise UserError(f"{path}: larger than the limit of {max_bytes:,} bytes for such a file.")
            return file.read(max_bytes)
    except OSError as error:
        raise UserError(f"{path}: cannot be read ({error.strerror}). Check the path.") from None


def _decode(data: bytes, errors: str = "strict") -> str:
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if wide else "utf-8-sig", errors).replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: PathLike, max_bytes: int) -> str:
    """Reads a user's text file: UTF-8, or UTF-16 with a byte-order mark. Lines end in a bare newline."""
    try:
        return _decode(read_bytes(path, max_bytes))
    except UnicodeDecodeError as error:
        raise UserError(f"{path}: byte {error.start} is not UTF-8 text. Save the file as UTF-8.") from None


def read_text_start(path: PathLike, size: int) -> str:
    """The text in a file's first `size` bytes, to tell what the file is. Empty if it cannot be read."""
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return ""
    with open(path, "rb") as file:
        return _decode(file.read(size), "replace")


def read_tail(file: IO[bytes], size: int) -> bytes:
    file.seek(max(0, os.fstat(file.fileno()).st_size - size))
    return file.read()


def json_object(content: bytes) -> dict[str, Any]:
    """For a file that may be a stranger's: empty unless it is a JSON object."""
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(content), dict):
            return value
    return {}


def plain(value: Any) -> Any:
    """`value` in JSON's types: arrays become lists, and a number that is not finite becomes None."""
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if hasattr(value, "numpy"):
        return plain(value.numpy())
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def write_json(path: PathLike, value: Any) -> None:
    write_text(path, json.dumps(plain(value), indent=2, ensure_ascii=False) + "\n")


def write_json_list(file: IO[str], items: Iterable[str]) -> None:
    """An item on each line."""
    file.write("[")
    for place, item in enumerate(items):
        file.write(f"{',' if place else ''}\n{item}")
    file.write("\n]")


def read_json_list(lines: Iterator[str]) -> Iterator[Any]:
    """The items that `write_json_list` wrote, from the line after its bracket."""
    for line in itertools.takewhile(lambda line: not line.startswith("]"), lines):
        yield json.loads(line.rstrip(",\n"))


def read_json(path: PathLike) -> Any:
    """Reads a JSON file that this package wrote."""
    try:
        return json.loads(Path(path).read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise UserError(f"{path}: cannot be read ({error}). Restore it from a copy.") from None
