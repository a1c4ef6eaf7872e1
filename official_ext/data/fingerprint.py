"""Whether a split or its reader has changed: a quick key for the cache, and a sure fingerprint for a run."""

import contextlib
import functools
import hashlib
import inspect
import itertools
import json
import os
import sys
import sysconfig
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

import psutil

from official_ext.common import files
from official_ext.data import serialization
from official_ext.data.source import BadFileError, Split
from official_ext.data.workers import threads

_CHUNK_BYTES = 1 << 22
_OURS = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")
_PROBED_ITEMS = 4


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
    digests = list(threads.in_order(hash_file, map(str, split.files)))
    return _hash_json([digests, dict(split.settings)]) + _of_sidecars(split)


def _functions(value: Any) -> Iterator[Any]:
    """What a callable is made of. Ours may wrap a user's, as `Split.generated` does."""
    if isinstance(value, functools.partial):
        for part in filter(callable, (value.func, *value.args, *value.keywords.values())):
            yield from _functions(part)
        return
    yield value
    if inspect.isfunction(value) and _file(value).startswith(_OURS):
        for part in filter(callable, inspect.getclosurevars(value).nonlocals.values()):
            yield from _functions(part)


def _file(function: Any) -> str:
    """Empty for code with no file, as in a notebook."""
    with contextlib.suppress(TypeError, OSError):
        path = inspect.getfile(function if inspect.isroutine(function) or inspect.isclass(function) else type(function))
        return os.path.abspath(path) if os.path.isfile(path) else ""
    return ""


def _user_files(packages: set[str]) -> Iterator[str]:
    """Those of the loaded modules that are not installed libraries, and those of `packages` even if they are."""
    installed = (_OURS, *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "platstdlib", "scripts")))
    for name, module in list(sys.modules.items()):
        path = inspect.getattr_static(module, "__file__", None)
        # TensorFlow writes a module for each function that it traces.
        if isinstance(path, str) and os.path.isfile(path) and not name.startswith("__autograph_generated"):
            is_library = path.startswith(installed) or f"-packages{os.sep}" in path
            if not is_library or name.partition(".")[0] in packages:
                yield os.path.abspath(path)


def of_code(split: Split, reader: type | None = None) -> str:
    """Changes whenever the code that makes a split's examples may have.

    A shipped reader's name is enough, as the cache's key has a version. A plug-in adds the times of its sources.
    """
    code = [*_functions(split.items), *([reader] if reader else [])]
    names = [getattr(each, "__qualname__", "") for each in code]
    if all(_file(each).startswith(_OURS) for each in code):
        return " ".join(names)
    # A plug-in may depend on values that are in no file and not in its settings, so its first examples count too.
    examples = hashlib.sha256()
    with contextlib.suppress(BadFileError):  # It is reported when the split is checked.
        for item in itertools.islice(split.items(), _PROBED_ITEMS):
            code += _functions(item.load)
            examples.update(serialization.encode(item.load()))
    foreign = [each for each in code if not _file(each).startswith(_OURS) and not inspect.isbuiltin(each)]
    packages = {str(getattr(each, "__module__", "")).partition(".")[0] for each in foreign}
    paths = sorted({*map(_file, foreign), *_user_files(packages)})
    # With no file, or one that was saved after Python may have read it, nothing shows which code is running.
    started = psutil.Process().create_time()
    if not all(path and os.path.getmtime(path) < started for path in paths):
        return uuid.uuid4().hex
    return cache_key(Split(tuple, paths), [names, examples.hexdigest()])
