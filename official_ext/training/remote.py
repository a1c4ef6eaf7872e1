"""A run at a place such as gs://bucket/run: it is worked on here, and copied there."""

import atexit
import hashlib
import os
import tempfile
from pathlib import Path

import tensorflow as tf

from official_ext.common import files
from official_ext.common.errors import ReportedError, UserError
from official_ext.data.cache import cache_root
from official_ext.training.checkpoints import STATE_SUFFIX
from official_ext.training.run_directory import LATEST, RunDirectory, latest_run_path

_EXPORTS = "export"


def _remote_files(remote: str, folder: str = "") -> list[str]:
    """Relative paths of the run's own files."""
    names = []
    for entry in tf.io.gfile.listdir(os.path.join(remote, folder).rstrip("/")):
        name = os.path.join(folder, entry.strip("/"))
        if tf.io.gfile.isdir(os.path.join(remote, name)):
            names += [] if name.startswith(_EXPORTS) else _remote_files(remote, name)
        # ram:// lists by prefix, so it takes train.log for a file in train/.
        elif tf.io.gfile.exists(os.path.join(remote, name)):
            names.append(name)
    return names


def working_copy(remote: str) -> RunDirectory:
    """Where a remote run is trained. The place is fixed, so its lock keeps out a second trainer on this machine."""
    remote = remote.rstrip("/")
    return RunDirectory(cache_root() / "remote_runs" / hashlib.sha256(remote.encode()).hexdigest()[:16], remote)


def fetch(run: RunDirectory) -> None:
    """Makes the local copy equal to the remote run."""
    for entry in run.path.glob("[!.]*"):
        files.remove(entry)
    try:
        for name in _remote_files(run.remote) if tf.io.gfile.isdir(run.remote) else ():
            with files.atomic_path(run.path / name) as partial:
                tf.io.gfile.copy(os.path.join(run.remote, name), str(partial))
    except tf.errors.OpError as error:
        raise UserError(f"{run.remote} cannot be read: {error.message}. Check the path and your access.") from None


def _upload(path: Path, target: str) -> None:
    tf.io.gfile.makedirs(os.path.dirname(target))
    # Object stores replace a file in one step, but ram:// appends to it.
    if target.startswith("ram://") and tf.io.gfile.exists(target):
        tf.io.gfile.remove(target)
    tf.io.gfile.copy(str(path), target, overwrite=True)


class Uploader:
    """Copies what has changed in a run since the last call."""

    def __init__(self, run: RunDirectory) -> None:
        self._run = run
        self._sent = self._stamps()

    def _stamps(self) -> dict[str, tuple[int, int]]:
        paths = (path.relative_to(self._run.path) for path in self._run.path.rglob("*") if path.is_file())
        stats = {
            path: (self._run.path / path).stat() for path in paths if not any(p.startswith(".") for p in path.parts)
        }
        return {str(path): (stat.st_size, stat.st_mtime_ns) for path, stat in stats.items()}

    def __call__(self) -> None:
        stamps, remote = self._stamps(), self._run.remote
        changed = [name for name, stamp in stamps.items() if self._sent.get(name) != stamp]
        try:
            # A checkpoint counts only while its state file is there, so that comes last and goes first.
            for name in sorted(changed, key=lambda name: (name.endswith("checkpoint"), name.endswith(STATE_SUFFIX))):
                _upload(self._run.path / name, os.path.join(remote, name))
            for name in sorted(self._sent.keys() - stamps.keys(), key=lambda name: not name.endswith(STATE_SUFFIX)):
                if tf.io.gfile.exists(os.path.join(remote, name)):
                    tf.io.gfile.remove(os.path.join(remote, name))
        except tf.errors.OpError as error:
            raise ReportedError(
                f"{remote} cannot be written: {error.message}. The run so far is in {self._run.path};"
                " copy that elsewhere to keep it, or start again to resume from the last upload."
            ) from None
        self._sent = stamps


def open_run(location: files.PathLike) -> RunDirectory:
    """An existing run, for reading: a folder, `latest`, or a remote run, which is fetched to a temporary folder."""
    location = os.fspath(location)
    if files.is_remote(location):
        run = RunDirectory(Path(tempfile.mkdtemp(prefix="official-ext-")), location.rstrip("/"))
        atexit.register(files.remove, run.path)
        fetch(run)
    else:
        run = RunDirectory(latest_run_path() if location == LATEST else Path(location))
    run.require_run()
    return run
