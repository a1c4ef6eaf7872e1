"""Configs as flat mappings of dotted keys."""

import functools
from collections.abc import Mapping
from typing import Any

from official_ext.common import files


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """`{"a": {"b": 1}}` as `{"a.b": 1}`. Lists stay whole."""
    flat = {}
    for name, value in values.items():
        if isinstance(value, Mapping):
            flat.update(flatten(value, f"{prefix}{name}."))
        else:
            flat[f"{prefix}{name}"] = files.plain(value)
    return flat


def lookup(config: Any, key: str) -> Any:
    """The value at a dotted key, or None where the config has no such key."""
    return functools.reduce(lambda block, name: getattr(block, name, None), key.split("."), config)


def differences(old: Any, new: Any) -> dict[str, tuple[Any, Any]]:
    """The keys at which two configs differ, each with its old and new value."""
    before, after = flatten(old.as_dict()), flatten(new.as_dict())
    pairs = {key: (before.get(key), after.get(key)) for key in {**before, **after}}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}
