"""Puts a finished export in place, here or through `tf.io.gfile`, whole or not at all."""

import contextlib
import fcntl
import glob
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import tensorflow as tf

from official_ext.common import files
from official_ext.common.errors import ReportedError, UserError
from official_ext.serving import export_files
from official_ext.serving.export_files import JOURNAL, Contents
from official_ext.serving.formats import METADATA

gfile = tf.io.gfile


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
        for name in list(export_files.listing(location)):
            gfile.remove(os.path.join(location, name))
        gfile.rmtree(location)


def _require_room(target: str, names: Iterable[str], contents: Contents) -> None:
    """A file replaces only a file, and is never written through a link."""
    for name in names:
        blocked = [name] if export_files.is_folder(f"{target}/{name}") else []
        for parent in map(str, Path(name).parents[:-1]):
            path = f"{target}/{parent}"
            is_file = export_files.exists(path) and not export_files.is_folder(path)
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
    new = _metadata_last(export_files.listing(str(staged)))
    _require_room(target, new, contents)
    old = _metadata_last(
        {*contents.ours, *(name for name in new if export_files.exists(f"{target}/{name}"))} - {JOURNAL}
    )
    journal = {name: f"{contents.ours.get(name)} {export_files.digest(str(staged / name))}" for name in (*old, *new)}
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
            if not any(export_files.listing(target, gone)):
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
    export_files.require_replaceable(location, overwrite)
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
        export_files.seal(staged)
        contents = export_files.require_replaceable(location, overwrite)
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
