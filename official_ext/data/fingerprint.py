"""Two ways to tell whether a split has changed: a quick one for the cache, a sure one for a run."""

import contextlib
import hashlib
import json
import os
from collections.abc import Mapping
from typing import Any

from official_ext.common import files
from official_ext.data import threads
from official_ext.data.source import Split

_CHUNK_BYTES = 1 << 22


def _stamp(path: str) -> tuple[int, ...]:
    """The size, then the times of change; empty for a file that is not there."""
    if files.is_remote(path):
        import tensorflow as tf

        with contextlib.suppress(tf.errors.NotFoundError):
            remote = tf.io.gfile.stat(path)
            return remote.length, remote.mtime_nsec
        return ()
    try:
        local = os.stat(path)
    except OSError:
        return ()
    # ctime moves even where a copying tool has put mtime back.
    return local.st_size, local.st_mtime_ns, local.st_ctime_ns


def size_of(path: str) -> int:
    """In bytes; 0 for a file that is not there, or is not on this machine."""
    return 0 if files.is_remote(path) else sum(_stamp(path)[:1])


def _hash_json(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def cache_key(split: Split, settings: Any) -> str:
    """From the files' paths, sizes and times, without reading them."""
    paths = map(str, [*split.files, *(split.sidecars.files if split.sidecars else ())])
    stamps = [(path if files.is_remote(path) else os.path.abspath(path), _stamp(path)) for path in paths]
    return _hash_json([stamps, dict(split.settings), settings])[:32]


def _of_sidecars(split: Split) -> str:
    """A fingerprint's second part, which only a split that sidecars alter has."""
    effects = split.sidecars.effects() if split.sidecars else ()
    return f"+{_hash_json(effects)}" if effects else ""


def is_unchanged(fingerprint: str, metadata: Mapping[str, Any], split: str) -> bool:
    """Whether a split is the one that a run's metadata records. Runs of format 1 did not record sidecars."""
    compared = fingerprint.partition("+")[0] if metadata["format_version"] == 1 else fingerprint
    return bool(compared == metadata["data_fingerprint"].get(split))


def of_part(whole: str, part: Split) -> str:
    """For some of the examples of a split whose fingerprint is `whole`. The part's settings say which."""
    return _hash_json([whole, dict(part.settings)])


def size_fingerprint(split: Split) -> str:
    """From the files' sizes alone, for a split that is too large to read beforehand."""
    return _hash_json([[_stamp(str(path))[:1] for path in split.files], dict(split.settings)]) + _of_sidecars(split)


def hash_file(path: str) -> str:
    digest = hashlib.sha256()
    opener: Any = open
    if files.is_remote(path):
        import tensorflow as tf

        opener = tf.io.gfile.GFile
    # The reader names a file that cannot be read.
    with contextlib.suppress(OSError), opener(path, "rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            digest.update(chunk)
    return digest.hexdigest()


def content_fingerprint(split: Split) -> str:
    """From the files' contents, so that it survives a move or a copy."""
    return _hash_json([list(threads.in_order(hash_file, map(str, split.files))), dict(split.settings)]) + _of_sidecars(
        split
    )
