"""Names that a module offers without importing them, so that importing it does not import TensorFlow."""

import contextlib
import importlib
import sys
from collections.abc import Callable, Mapping
from typing import Any


def attributes(module: str, homes: Mapping[str, str]) -> Callable[[str], Any]:
    """A `__getattr__` for `module`. `homes` gives the module of each name, below `official_ext`."""

    def load(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        from official_ext.common.logs import quietly

        home = f"official_ext.{homes[name]}"
        with contextlib.nullcontext() if home in sys.modules else quietly():
            return getattr(importlib.import_module(home), name)

    return load
