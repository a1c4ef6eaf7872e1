"""Kinds by name, and as a run or an export records them."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from official_ext.common.errors import UserError
from official_ext.common.registry import Registry
from official_ext.kinds.base import Declared, Kind

KindClass = TypeVar("KindClass", bound=type[Kind])

KINDS: Registry[type[Kind]] = Registry("kind")


def register(name: str) -> Callable[[KindClass], KindClass]:
    """Decorates a subclass of `Kind`. Runs and exports record the name."""
    return KINDS.register(name)


def _name(kind: Kind) -> str:
    if not isinstance(kind, Kind):
        raise UserError(f"A task's kinds are instances, such as (kinds.Mask(),), but one is {kind!r}.")
    own = type(kind)
    for name, entry in KINDS.items():
        # By definition, since a notebook's cell may have defined the class again.
        if (entry.part.__module__, entry.part.__qualname__) == (own.__module__, own.__qualname__):
            return name
    raise UserError(f'The kind {own.__name__} is not registered. Decorate it with @kinds.register("its_name").')


def to_json(declared: Declared) -> list[dict[str, Any]] | None:
    if declared is None:
        return None
    if not isinstance(declared, list | tuple):
        raise UserError(f"A task's kinds are a tuple, such as (kinds.Mask(),), not {declared!r}.")
    return [{"kind": _name(kind), "settings": dataclasses.asdict(kind)} for kind in declared]


def from_json(stored: Sequence[dict[str, Any]], where: str) -> tuple[Kind, ...]:
    """Raises UserError, beginning with `where`, for a kind that is not registered or has other settings."""
    try:
        return tuple(KINDS.require(each["kind"], where).part(**each["settings"]) for each in stored)
    except (KeyError, TypeError) as error:
        raise UserError(f"{where}: its kinds cannot be read ({error}). Export it again.") from None
