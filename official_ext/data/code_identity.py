"""Tells one reader's code from another's, so that the cache never gives one the other's examples."""

import abc
import functools
import hashlib
import inspect
import itertools
import types
from collections.abc import Callable, Iterator
from typing import Any

from official_ext.data import records
from official_ext.data.source import BadFileError, Item, Split

_PACKAGE = "official_ext"
# Constants are followed this far into a list or a table. Those of a data set's size hold no code.
_MAX_MEMBERS = 1000
_PROBED_ITEMS = 4


def _package(function: Any) -> str:
    return (function.__module__ or "").partition(".")[0]


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _captured(function: types.FunctionType) -> list[Any]:
    values = []
    for cell in function.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # Not yet assigned.
            continue
    return values


class _Walk:
    """Collects the code that a callable can reach: ours by name, and anyone else's by its bytecode and constants."""

    def __init__(self) -> None:
        self.found: list[str] = []
        self.is_ours = True
        self._seen: dict[int, Any] = {}

    def visit(self, value: Any) -> None:
        if not (callable(value) or isinstance(value, Split)) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, Split):
            self.visit(value.items)
        elif isinstance(value, functools.partial):
            arguments = [*value.args, *value.keywords.values()]
            self.visit(value.func)
            if isinstance(value.func, types.FunctionType) and _package(value.func) != _PACKAGE:
                self._constant(arguments)
            for argument in arguments:
                self.visit(argument)
        elif isinstance(value, types.MethodType):
            self._function(value.__func__, [value.__self__])
        elif isinstance(value, types.FunctionType):
            self._function(value, [])
        elif hasattr(value, "__wrapped__"):
            self.visit(value.__wrapped__)
        elif isinstance(value, types.BuiltinMethodType):
            self.is_ours = False
            self._constant(value.__self__)
        elif not isinstance(value, type):
            self._function(type(value).__call__, [value])

    def visit_class(self, reader: type) -> None:
        for base in reader.__mro__[: reader.__mro__.index(abc.ABC)]:
            for method in vars(base).values():
                self._function(method, [])

    def _function(self, function: Any, owners: list[Any]) -> None:
        if not isinstance(function, types.FunctionType):
            return
        self.found.append(f"{function.__module__}.{function.__qualname__}")
        captured = _captured(function)
        if _package(function) == _PACKAGE:
            for value in captured:
                self.visit(value)
            return
        self.is_ours = False
        codes = list(_nested(function.__code__))
        names = list(dict.fromkeys(name for code in codes for name in code.co_names))
        self.found += [*(code.co_code.hex() for code in codes), *names]
        self._constant([[code.co_consts for code in codes], function.__defaults__, captured])
        for value in (function.__globals__[name] for name in names if name in function.__globals__):
            # A library's functions are not followed: they would lead to all of it.
            if not callable(value) or getattr(value, "__module__", None) == function.__module__:
                self._constant(value)
        for owner, name in itertools.product([*owners, *captured], names):
            method = inspect.getattr_static(type(owner), name, None)
            if isinstance(method, types.FunctionType) and id(method) not in self._seen:
                self._seen[id(method)] = method
                self._function(method, [owner])

    def _constant(self, value: Any, depth: int = 0) -> None:
        if value is None or isinstance(value, str | bytes | int | float):
            self.found.append(repr(value))
        elif isinstance(value, set | frozenset):
            self.found += sorted(repr(each) for each in value if isinstance(each, str | int | float))
        elif isinstance(value, list | tuple | dict) and depth < 6:
            for member in itertools.islice(value.items() if isinstance(value, dict) else value, _MAX_MEMBERS):
                self._constant(member, depth + 1)
        elif isinstance(value, Item):
            self.visit(value.load)
        else:
            self.visit(value)


def _probe(items: Callable[[], Any]) -> Iterator[bytes]:
    try:
        for item in itertools.islice(items(), _PROBED_ITEMS):
            yield records.encode(item.load())
    except BadFileError:  # It is reported when the split is checked.
        return


def of(split: Split, reader: type | None = None) -> str:
    """A digest of the code that makes a split's examples, with that of the reader that listed them.

    Code from outside this package may depend on things that neither this nor `Split.settings` shows,
    so its first few examples count too.
    """
    walk = _Walk()
    walk.visit(split)
    if reader and _package(reader) != _PACKAGE:
        walk.visit_class(reader)
    digest = hashlib.sha256("\0".join(walk.found).encode(errors="backslashreplace"))
    for record in () if walk.is_ours else _probe(split.items):
        digest.update(record)
    return digest.hexdigest()
