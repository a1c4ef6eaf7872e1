"""A run at a place such as gs://bucket/run: it is worked on here, and copied there."""

import atexit
import contextlib
import filecmp
import hashlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import tensorflow as tf

from official_ext.common import files
from official_ext.common.errors import ReportedError, UserError
from official_ext.common.logs import log
from official_ext.data.cache.decoded import cache_root
from official_ext.training import foreign_files
from official_ext.training.checkpoints import POINTER, STATE_SUFFIX, Checkpoints, is_checkpoint_file
from official_ext.training.run_directory import LATEST, OUTCOME, REPORT, RunDirectory, latest_run_path

_EXPORTS = "export"


@contextlib.contextmanager
def _reading(remote: str) -> Iterator[None]:
    try:
        yield
    except tf.errors.OpError as error:
        raise UserError(
            f"{remote} cannot be read: {error.message}. Nothing was changed. Check the path and your access."
        ) from None


def _entries(folder: str) -> dict[str, bool]:
    """The names in a remote folder, and whether each is a folder. Only "not found" reads as absence."""
    names, entries = [], {}
    with contextlib.suppress(tf.errors.NotFoundError):
        names = [name.strip("/") for name in tf.io.gfile.listdir(folder)]
    for name in filter(None, names):
        # Not `isdir`, which answers False to any error. ram:// lists by prefix, so some names are not there.
        with contextlib.suppress(tf.errors.NotFoundError):
            entries[name] = bool(tf.io.gfile.stat(f"{folder}/{name}").is_directory)
    return entries


def _download(remote: str, folder: Path, leave_out: str | None = _EXPORTS) -> None:
    for name, is_folder in _entries(remote).items():
        if {"..", "."} & set(name.split("/")):
            continue
        if not is_folder:
            with files.atomic_path(folder / name) as partial:
                tf.io.gfile.copy(f"{remote}/{name}", str(partial))
        elif not (leave_out and name.startswith(leave_out)):
            _download(f"{remote}/{name}", folder / name, None)


def holds_a_run(remote: str) -> bool:
    with _reading(remote):
        return _entries(remote.rstrip("/")).get("params.yaml") is False


def working_copy(remote: str) -> RunDirectory:
    """Where a remote run is trained. The place is fixed, so its lock keeps out a second trainer on this machine."""
    remote = remote.rstrip("/")
    return RunDirectory(cache_root() / "remote_runs" / hashlib.sha256(remote.encode()).hexdigest()[:16], remote)


def _download_run(copy: RunDirectory) -> None:
    """Fills an empty folder from the remote, if that is a run. Refuses a remote with a user's files in the way."""
    entries = _entries(copy.remote)
    if entries.get(copy.metadata.name) is False:
        tf.io.gfile.copy(f"{copy.remote}/{copy.metadata.name}", str(copy.metadata))
    if foreign_files.is_run(copy):
        _download(copy.remote, copy.path)
        # An upload that was cut short leaves a checkpoint with no state file. It stays until its step is saved again.
        for folder in (copy.path, copy.best):
            for _, path in Checkpoints(folder).foreign_files():
                path.unlink()
    elif in_the_way := sorted(name for name in entries if foreign_files.is_reserved(name) or name == REPORT):
        foreign_files.refuse(copy, in_the_way)


def _newest_step(run: RunDirectory) -> int:
    return max([0, *Checkpoints(run.path).steps(), *Checkpoints(run.best).steps()])


def _has_same(first: RunDirectory, second: RunDirectory, name: str) -> bool:
    paths = first.path / name, second.path / name
    return all(path.is_file() for path in paths) and filecmp.cmp(*paths, shallow=False)


def _move_contents(source: Path, target: Path) -> None:
    # Without metadata.json a folder is no run, so a move that is cut short leaves none that passes for whole.
    for entry in sorted(source.glob("[!.]*"), key=lambda entry: entry.name == "metadata.json"):
        os.replace(entry, target / entry.name)


def synchronise(run: RunDirectory) -> "Uploader":
    """Brings the claimed working copy up to date, and returns its uploader.

    The copy is not touched until the whole remote run has been read. If it is ahead, after a failed upload, it stays.
    """
    files.remove_partials(run.path, "download")
    fetched = RunDirectory(files.partial_name(run.path / "download"), run.remote)
    try:
        with _reading(run.remote), run.writing(f"the copy of {run.remote}"):
            fetched.path.mkdir()
            _download_run(fetched)
        here, there = _newest_step(run), _newest_step(fetched)
        is_same_run = all(_has_same(run, fetched, path.name) for path in (run.metadata, run.params))
        if is_same_run and here > there:
            log.info("%s lacks step %d, which %s has. Going on from that copy.", run.remote, here, run.path)
            own = _stamps(run.path)
            sent = {name: own.get(name) if _has_same(run, fetched, name) else None for name in _stamps(fetched.path)}
            return Uploader(run, sent)
        if here and not is_same_run:
            kept = Path(tempfile.mkdtemp(prefix=f"{run.path.name}-earlier-", dir=run.path.parent))
            _move_contents(run.path, kept)
            log.warning("%s is not the run that this machine last trained there. That one is in %s.", run.remote, kept)
        files.remove(run.metadata)
        for entry in run.path.glob("[!.]*"):
            files.remove(entry)
        _move_contents(fetched.path, run.path)
        return Uploader(run, dict(_stamps(run.path)))
    finally:
        files.remove(fetched.path)


def _upload(path: Path, target: str) -> None:
    tf.io.gfile.makedirs(os.path.dirname(target))
    # Object stores replace a file in one step, but ram:// appends to it.
    if target.startswith("ram://") and tf.io.gfile.exists(target):
        tf.io.gfile.remove(target)
    tf.io.gfile.copy(str(path), target, overwrite=True)


def _stamps(folder: Path) -> dict[str, tuple[int, int]]:
    """The size and time of each file that is not hidden, by its relative path."""
    paths = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    stats = {path: (folder / path).stat() for path in paths if not any(part.startswith(".") for part in path.parts)}
    return {str(path): (stat.st_size, stat.st_mtime_ns) for path, stat in stats.items()}


def _upload_order(name: str) -> tuple[bool, ...]:
    """metadata.json marks the place as a run. A state file makes a checkpoint count, so it follows all it relies on."""
    is_state = name.endswith(STATE_SUFFIX)
    return name != "metadata.json", os.path.basename(name) == POINTER, is_state, is_state and "/" not in name


class Uploader:
    """Copies what has changed in a run since the last call.

    Args:
        sent: The remote's files, each with the stamp of the local file that it equals, or None.
    """

    def __init__(self, run: RunDirectory, sent: dict[str, tuple[int, int] | None]) -> None:
        self._run, self._sent = run, sent

    def __call__(self) -> None:
        stamps, remote = _stamps(self._run.path), self._run.remote
        changed = [name for name, stamp in stamps.items() if self._sent.get(name) != stamp]
        gone = [
            name for name in self._sent.keys() - stamps.keys() if name == OUTCOME or is_checkpoint_file(Path(name).name)
        ]
        try:
            for name in sorted(changed, key=_upload_order):
                _upload(self._run.path / name, os.path.join(remote, name))
            for name in sorted(gone, key=lambda name: not name.endswith(STATE_SUFFIX)):
                if tf.io.gfile.exists(os.path.join(remote, name)):
                    tf.io.gfile.remove(os.path.join(remote, name))
        except tf.errors.OpError as error:
            raise ReportedError(
                f"{remote} cannot be written: {error.message}. The run so far is in {self._run.path}."
                " Run the same command on this machine to go on from there."
            ) from None
        self._sent = dict(stamps)


def open_run(location: files.PathLike) -> RunDirectory:
    """An existing run, for reading: a folder, `latest`, or a remote run, which is fetched to a temporary folder."""
    location = os.fspath(location)
    if files.is_remote(location):
        run = RunDirectory(Path(tempfile.mkdtemp(prefix="official-ext-")), location.rstrip("/"))
        atexit.register(files.remove, run.path)
        with _reading(run.remote), run.writing(f"the copy of {run.remote}"):
            _download(run.remote, run.path)
    else:
        run = RunDirectory(latest_run_path() if location == LATEST else Path(location))
    run.require_run()
    return run
