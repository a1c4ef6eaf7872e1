"""Puts a finished export in place, here or through `tf.io.gfile`, whole or not at all."""

import contextlib
import fcntl
import glob
import json
import os
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

import tensorflow as tf

from official_ext.common import files
from official_ext.common.errors import ReportedError, UserError
from official_ext.serving.formats import FORMATS

_METADATA = "metadata.json"
_OWN = {_METADATA, "params.yaml", *(each.file for each in FORMATS.values())}
_LITTER = {".DS_Store", "Thumbs.db", "desktop.ini"}

gfile = tf.io.gfile


def _is_export(location: str) -> bool:
    try:
        with gfile.GFile(os.path.join(location, _METADATA), "rb") as file:
            metadata = json.loads(file.read())
    except (tf.errors.OpError, ValueError):
        return False
    return isinstance(metadata, dict) and "export_format" in metadata


def _require_replaceable(location: str) -> None:
    try:
        is_folder = gfile.isdir(location)
        if not is_folder and gfile.exists(location):
            raise UserError(f"--export_dir: {location} is a file. Name a new folder.")
        names = {name.strip("/") for name in gfile.listdir(location)} - _LITTER if is_folder else set()
    except tf.errors.OpError as error:
        raise UserError(f"--export_dir: {location} cannot be read: {error.message}. Check the path.") from None
    if names and not _is_export(location):
        raise UserError(f"--export_dir: {location} holds files and is not an earlier export. Name a new folder.")
    if others := sorted(names - _OWN):
        raise UserError(
            f"--export_dir: replacing the export in {location} would delete {', '.join(others[:5])}."
            " Move that, or name a new folder."
        )


def _swap(staged: Path, target: Path) -> None:
    for path in (*staged.rglob("*"), staged):
        files.flush_to_disk(path)
    earlier = files.partial_name(target)
    try:
        if target.exists():
            target.rename(earlier)
        staged.rename(target)
    finally:
        if earlier.exists() and not target.exists():
            earlier.rename(target)
    files.remove(earlier)


def _listing(location: str, folder: str = "") -> list[str]:
    """Relative paths of the files, with the metadata, which marks a whole export, last."""
    names = []
    for entry in gfile.listdir(os.path.join(location, folder).rstrip("/")):
        name = os.path.join(folder, entry.strip("/"))
        names += _listing(location, name) if gfile.isdir(os.path.join(location, name)) else [name]
    return sorted(names, key=lambda name: name == _METADATA)


def _rename(source: str, target: str) -> None:
    gfile.makedirs(os.path.dirname(target))
    gfile.rename(source, target, overwrite=True)


def _remove_remote(location: str) -> None:
    with contextlib.suppress(tf.errors.OpError):
        for name in _listing(location):
            gfile.remove(os.path.join(location, name))
        gfile.rmtree(location)


def _upload(staged: Path, target: str) -> None:
    """An object store cannot rename a folder. So all is uploaded first, and the renames are undone on a failure."""
    parent, _, name = target.rpartition("/")
    spare = f"{parent}/{files.PARTIAL_PREFIX}{uuid.uuid4().hex[:12]}-{name}"
    if parent.endswith(":/"):  # The top of a bucket has nothing beside it.
        spare = f"{target}/{files.PARTIAL_PREFIX}{uuid.uuid4().hex[:12]}"
    new, old = _listing(str(staged)), _listing(target) if gfile.isdir(target) else []
    moves = [(f"{target}/{name}", f"{spare}/old/{name}") for name in reversed(old)]
    moves += [(f"{spare}/new/{name}", f"{target}/{name}") for name in new]
    done = []
    try:
        for name in new:
            gfile.makedirs(os.path.dirname(f"{spare}/new/{name}"))
            gfile.copy(str(staged / name), f"{spare}/new/{name}")
        for source, destination in moves:
            _rename(source, destination)
            done.append((source, destination))
    except BaseException:
        for source, destination in reversed(done):
            _rename(destination, source)
        _remove_remote(spare)
        raise
    _remove_remote(spare)
    for gone in {name.partition("/")[0] for name in old} - {name.partition("/")[0] for name in new}:
        _remove_remote(f"{target}/{gone}")


def _hold(folder: Path) -> int:
    """Locks a folder until the returned descriptor is closed. Raises OSError if another export holds it."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _remove_abandoned(target: Path) -> None:
    """Deletes what killed exports to the same place left beside it."""
    for folder in target.parent.glob(f"{files.PARTIAL_PREFIX}{'?' * 12}-{glob.escape(target.name)}"):
        with contextlib.suppress(OSError):
            os.close(_hold(folder))
            files.remove(folder)


@contextlib.contextmanager
def staging(location: str) -> Iterator[Path]:
    """Yields an empty local folder, which becomes `location` only if the block ends well."""
    _require_replaceable(location)
    is_remote, target = files.is_remote(location), Path(location).resolve()
    # The nearest folder that exists is on the target's disk, and a failure then leaves no new parents.
    beside = next(parent for parent in target.parents if parent.exists()) / target.name
    staged = files.partial_name(Path(tempfile.gettempdir(), "export") if is_remote else beside)
    try:
        staged.mkdir()
    except OSError as error:
        raise UserError(f"{location} cannot be written: {error.strerror}. Choose another --export_dir.") from None
    held = contextlib.ExitStack()
    with contextlib.suppress(OSError):  # Not every file system can lock a folder.
        held.callback(os.close, _hold(staged))
    try:
        yield staged
        _require_replaceable(location)
        if not is_remote:
            target.parent.mkdir(parents=True, exist_ok=True)
            _swap(staged, target)
            _remove_abandoned(target)
            return
        try:
            _upload(staged, location.rstrip("/"))
        except tf.errors.OpError as error:
            raise ReportedError(f"{location} cannot be written: {error.message}. Check your access.") from None
    finally:
        held.close()
        files.remove(staged)
