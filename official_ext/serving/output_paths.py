"""Puts a finished export in place, locally or through `tf.io.gfile`: whole or not at all, and over no user's file.

An export's manifest is `files` in its metadata.json, so that it travels with the export.
"""

import contextlib
import dataclasses
import fcntl
import glob
import hashlib
import json
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf

from official_ext.common import display, files, manifest
from official_ext.common.errors import ReportedError, UserError
from official_ext.serving.formats import METADATA, PARAMS

# While files are swapped one by one, this lists the digests of the old ones and of the new.
JOURNAL = ".official-ext-unfinished.json"
_SYSTEM_FILES = {".DS_Store", "Thumbs.db", "desktop.ini"}
# Exports of format 1 list no files, but always have just these.
_FORMAT_1_MODELS = {
    "saved_model": [
        "saved_model/saved_model.pb",
        "saved_model/fingerprint.pb",
        "saved_model/variables/variables.index",
        "saved_model/variables/variables.data-00000-of-00001",
    ],
    "onnx": ["model.onnx"],
    "tflite": ["model.tflite"],
}

gfile = tf.io.gfile


def listing(location: str, folder: str = "") -> Iterator[str]:
    """Relative paths of the files. A link counts as a file."""
    here = os.path.join(location, folder).rstrip("/") or "/"
    for entry in sorted(gfile.listdir(here) if files.is_remote(here) else os.listdir(here)):
        name = os.path.join(folder, entry.strip("/"))
        path = os.path.join(location, name)
        if os.path.islink(path) or not _is_folder(path):
            # ram:// lists by prefix, so it takes export-onnx for something in export/.
            yield from [name] if _exists(path) else []
        elif not name.startswith(files.PARTIAL_PREFIX):  # At the top of a bucket, uploads wait inside the export.
            yield from listing(location, name)


def _exists(path: str) -> bool:
    return bool(gfile.exists(path)) if files.is_remote(path) else os.path.lexists(path)


def _is_folder(path: str) -> bool:
    return bool(gfile.isdir(path)) if files.is_remote(path) else os.path.isdir(path)


def digest(path: str) -> str | None:
    if not files.is_remote(path):
        return manifest.digest_of(Path(path))
    total = hashlib.sha256()
    with gfile.GFile(path, "rb") as file:
        while block := file.read(1 << 24):
            total.update(block)
    return total.hexdigest()


def _read_mapping(path: str) -> dict[str, Any]:
    if not _exists(path) or not (files.is_remote(path) or os.path.isfile(path)):
        return {}
    with gfile.GFile(path, "rb") as file:
        return files.json_object(file.read())


def _metadata_digest(metadata: dict[str, Any]) -> str:
    """A file cannot hold its own digest, so this one is of its other keys."""
    rest = {key: value for key, value in metadata.items() if key != "files"}
    return hashlib.sha256(json.dumps(rest, sort_keys=True).encode()).hexdigest()


def _seal(folder: Path) -> None:
    """Lists a finished export's files in its metadata."""
    metadata = files.read_json(folder / METADATA)
    digests = {name: digest(str(folder / name)) for name in listing(str(folder))}
    files.write_json(folder / METADATA, {**metadata, "files": {**digests, METADATA: _metadata_digest(metadata)}})


@contextlib.contextmanager
def without_others(location: str) -> Iterator[str]:
    """A folder of links to the files of the export that was just written, for sending it on without the user's."""
    with tempfile.TemporaryDirectory() as folder:
        for name in files.read_json(Path(location, METADATA))["files"]:
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).symlink_to(Path(location, name).absolute())
        yield folder


@dataclasses.dataclass(frozen=True)
class Contents:
    """What a folder holds.

    Attributes:
        ours: The digests of the files that `export` wrote and nobody changed.
        others: The first few of the other files.
    """

    ours: dict[str, str | None]
    others: list[str]


def _manifest_of(location: str, metadata: dict[str, Any]) -> manifest.Manifest:
    listed = metadata["files"] if isinstance(metadata.get("files"), dict) else {}
    found = manifest.Manifest()
    for name, digests in (*listed.items(), *_read_mapping(os.path.join(location, JOURNAL)).items()):
        for each in str(digests).split():
            found.add(name, each)
    return found


def _contents(location: str, metadata: dict[str, Any]) -> Contents:
    written, trusted = _manifest_of(location, metadata), {JOURNAL}
    if written.has(METADATA, _metadata_digest(metadata)):
        trusted.add(METADATA)
    elif "files" not in metadata and {"export_format", "holds_preprocessing"} <= metadata.keys():
        trusted.update([METADATA, PARAMS, *_FORMAT_1_MODELS.get(str(metadata["export_format"]), ())])
    found = Contents({}, [])
    # The names come from the folder, never from its metadata, which may be a stranger's.
    for name in listing(location):
        is_trusted = name in trusted or os.path.basename(name) in _SYSTEM_FILES
        actual = digest(os.path.join(location, name)) if is_trusted or written.has_name(name) else None
        if actual and (is_trusted or written.has(name, actual)):
            found.ours[name] = actual
        elif len(found.others) <= display.MOST_NAMED:
            found.others.append(name)
        elif not (metadata or _exists(os.path.join(location, JOURNAL))):
            break
    return found


def require_replaceable(location: str, overwrite: bool) -> Contents:
    """Raises UserError unless an export may go there."""
    try:
        if not _is_folder(location):
            # Unlike `isdir`, this raises where the storage cannot be reached.
            if _exists(location):
                raise UserError(f"--export_dir: {location} is a file. Name a new folder.")
            return Contents({}, [])
        metadata = _read_mapping(os.path.join(location, METADATA))
        if "format_version" in metadata and "export_format" not in metadata:
            raise UserError(f"--export_dir: {location} is a run, not an earlier export. Name a new folder.")
        contents = _contents(location, metadata if "export_format" in metadata else {})
    except (tf.errors.OpError, OSError) as error:
        reason = error.strerror if isinstance(error, OSError) else error.message
        raise UserError(f"--export_dir: {location} cannot be read: {reason}. Check the path.") from None
    if contents.others and not overwrite:
        listed = display.some_names(contents.others, is_partial=True)
        raise UserError(
            f"--export_dir: {location} holds {listed}, which `export` did not write, or"
            " which changed since. Name a new folder, or pass --overwrite: that replaces the files that have the new"
            " export's names, and keeps the rest."
        )
    return contents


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


def _metadata_last(names: Iterable[str]) -> list[str]:
    """The metadata marks a whole export."""
    return sorted(names, key=lambda name: (name == METADATA, name))


def _rename(source: str, target: str) -> None:
    gfile.makedirs(os.path.dirname(target))
    gfile.rename(source, target, overwrite=True)


def _remove_folder(location: str) -> None:
    with contextlib.suppress(tf.errors.OpError, OSError):
        for name in list(listing(location)):
            gfile.remove(os.path.join(location, name))
        gfile.rmtree(location)


def _require_room(target: str, names: Iterable[str], contents: Contents) -> None:
    """A file replaces only a file, and is never written through a link."""
    for name in names:
        blocked = [name] if _is_folder(f"{target}/{name}") else []
        for parent in map(str, Path(name).parents[:-1]):
            path = f"{target}/{parent}"
            is_file = _exists(path) and not _is_folder(path)
            blocked += [parent] if os.path.islink(path) or (is_file and parent not in contents.ours) else []
        if blocked:
            raise UserError(f"--export_dir: {target}/{blocked[0]} is in the way. Move it, or name a new folder.")


def _swap_files(staged: Path, target: str, contents: Contents) -> None:
    """For an object store, which cannot rename a folder, and for a folder that also holds files of the user's.

    All is copied first, and the renames are undone on a failure. After a kill, the journal says which files are ours.
    """
    parent, _, name = target.rpartition("/")
    # The top of a bucket has nothing beside it.
    spare = f"{target if parent.endswith(':/') else parent}/{files.partial_name(Path(name)).name}"
    new = _metadata_last(listing(str(staged)))
    _require_room(target, new, contents)
    old = _metadata_last({*contents.ours, *(name for name in new if _exists(f"{target}/{name}"))} - {JOURNAL})
    journal = {name: f"{contents.ours.get(name)} {digest(str(staged / name))}" for name in (*old, *new)}
    files.write_json(staged / JOURNAL, journal)
    moves = [(f"{target}/{name}", f"{spare}/old/{name}") for name in reversed(old)]
    moves += [(f"{spare}/new/{name}", f"{target}/{name}") for name in new]
    done = []
    try:
        for name in (JOURNAL, *new):
            gfile.makedirs(os.path.dirname(f"{spare}/new/{name}"))
            gfile.copy(str(staged / name), f"{spare}/new/{name}")
        for source, destination in [(f"{spare}/new/{JOURNAL}", f"{target}/{JOURNAL}"), *moves]:
            _rename(source, destination)
            done.append((source, destination))
    except BaseException:
        # A journal that a killed export left is still needed.
        for source, destination in reversed(done[JOURNAL in contents.ours :]):
            _rename(destination, source)
        _remove_folder(spare)
        raise
    gfile.remove(f"{target}/{JOURNAL}")
    _remove_folder(spare)
    for gone in {name.partition("/")[0] for name in old if "/" in name}:
        with contextlib.suppress(tf.errors.OpError):
            if not any(listing(target, gone)):
                gfile.rmtree(f"{target}/{gone}")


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
    for folder in files.partials(target.parent, glob.escape(target.name)):
        with contextlib.suppress(OSError):
            os.close(_hold(folder))
            files.remove(folder)


@contextlib.contextmanager
def staging(location: str, overwrite: bool = False) -> Iterator[Path]:
    """Yields an empty local folder, which becomes `location` only if the block ends well."""
    require_replaceable(location, overwrite)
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
        _seal(staged)
        contents = require_replaceable(location, overwrite)
        try:
            if is_remote or contents.others:
                _swap_files(staged, location.rstrip("/") if is_remote else str(target), contents)
            else:
                target.parent.mkdir(parents=True, exist_ok=True)
                _swap(staged, target)
        except tf.errors.OpError as error:
            raise ReportedError(f"{location} cannot be written: {error.message}. Check your access.") from None
        if not is_remote:
            _remove_abandoned(target)
    finally:
        held.close()
        files.remove(staged)
