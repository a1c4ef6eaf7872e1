"""A dataclass field with its documentation and its valid values. Declaring one imports no TensorFlow."""

import copy
import dataclasses
from collections.abc import Sequence
from typing import Any

from official_ext.common.errors import UserError, suggest


@dataclasses.dataclass(frozen=True)
class Rule:
    """What a key means and which values it takes. Bounds apply to each item of a list."""

    doc: str
    minimum: float | None = None
    maximum: float | None = None
    choices: Sequence[Any] | None = None
    length: int | None = None

    def check(self, value: Any, key: str) -> None:
        if value is None:
            return
        items = value if isinstance(value, list | tuple) else [value]
        if self.length is not None and len(items) != self.length:
            raise UserError(f"{key}: expected {self.length} values, but found {len(items)}.")
        for item in items:
            if self.choices is not None and item not in self.choices:
                raise UserError(f"{key}: {item!r} is not valid. {suggest(str(item), map(str, self.choices))}")
            if self.minimum is not None and item < self.minimum:
                raise UserError(f"{key}: {item} is too small; use {self.minimum} or more.")
            if self.maximum is not None and item > self.maximum:
                raise UserError(f"{key}: {item} is too large; use {self.maximum} or less.")


def setting(default: Any, doc: str, **limits: Any) -> Any:
    """A dataclass field with a Rule: `limits` are `minimum`, `maximum`, `choices` and `length`."""
    metadata = {"rule": Rule(doc, **limits)}
    if isinstance(default, list):
        return dataclasses.field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)
