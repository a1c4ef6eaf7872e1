"""The reader's part of the cache's key.

A shipped reader's name is enough, as the key has the cache's version. A plug-in adds the times of the user's sources.
"""

import contextlib
import functools
import hashlib
import inspect
import itertools
import os
import sys
import sysconfig
import uuid
from collections.abc import Iterator
from typing import Any

import psutil

from official_ext.data import fingerprint, records
from official_ext.data.source import BadFileError, Split

_OURS = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")
_PROBED_ITEMS = 4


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
        if isinstance(path, str) and os.path.isfile(path):
            is_library = path.startswith(installed) or f"-packages{os.sep}" in path
            if not is_library or name.partition(".")[0] in packages:
                yield os.path.abspath(path)


def of(split: Split, reader: type | None = None) -> str:
    """Changes whenever the code that makes a split's examples may have."""
    code = [*_functions(split.items), *([reader] if reader else [])]
    names = [getattr(each, "__qualname__", "") for each in code]
    if all(_file(each).startswith(_OURS) for each in code):
        return " ".join(names)
    # A plug-in may depend on values that are in no file and not in its settings, so its first examples count too.
    examples = hashlib.sha256()
    with contextlib.suppress(BadFileError):  # It is reported when the split is checked.
        for item in itertools.islice(split.items(), _PROBED_ITEMS):
            code += _functions(item.load)
            examples.update(records.encode(item.load()))
    foreign = [each for each in code if not _file(each).startswith(_OURS) and not inspect.isbuiltin(each)]
    packages = {str(getattr(each, "__module__", "")).partition(".")[0] for each in foreign}
    paths = sorted({*map(_file, foreign), *_user_files(packages)})
    # With no file, or one that was saved after Python may have read it, nothing shows which code is running.
    started = psutil.Process().create_time()
    if not all(path and os.path.getmtime(path) < started for path in paths):
        return uuid.uuid4().hex
    return fingerprint.cache_key(Split(tuple, paths), [names, examples.hexdigest()])
