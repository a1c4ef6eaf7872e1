"""Declaring a config key together with its documentation and its valid values."""

import dataclasses
from collections.abc import Callable
from typing import Any

from official.modeling import hyperparams

from official_ext.common.settings import Rule as Rule
from official_ext.common.settings import setting as setting

Config = hyperparams.Config


def section(factory: Callable[[], Any]) -> Any:
    """A dataclass field that holds a block of further keys."""
    return dataclasses.field(default_factory=factory)


def rule_of(config: Any, name: str) -> Rule | None:
    """A key's Rule. A subclass that only changes the default keeps its parent's."""
    for cls in type(config).__mro__:
        field = getattr(cls, "__dataclass_fields__", {}).get(name)
        if field is not None and "rule" in field.metadata:
            return field.metadata["rule"]
    return None


def keys_of(config: Any) -> list[str]:
    return [name for name in vars(config) if not name.startswith("_")]
