"""Kinds by name."""

from collections.abc import Callable
from typing import TypeVar

from official_ext.common.errors import UserError
from official_ext.common.registry import Registry
from official_ext.kinds.base import Kind

KindClass = TypeVar("KindClass", bound=type[Kind])

KINDS: Registry[type[Kind]] = Registry("kind")


def register(name: str) -> Callable[[KindClass], KindClass]:
    """Decorates a subclass of `Kind`. Runs and exports record the name."""
    return KINDS.register(name)


def name_of(kind: Kind) -> str:
    own = type(kind)
    for name, entry in KINDS.items():
        # By definition, since a notebook's cell may have defined the class again.
        if (entry.part.__module__, entry.part.__qualname__) == (own.__module__, own.__qualname__):
            return name
    raise UserError(f'The kind {own.__name__} is not registered. Decorate it with @kinds.register("its_name").')
