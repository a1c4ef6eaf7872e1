"""The values that a sweep may give one config key."""

import dataclasses
import json
import math
from collections.abc import Sequence
from typing import Any

from official_ext.common.errors import UserError, suggest

KINDS = ("uniform", "log_uniform", "integer", "choice")
MOST_CHOICES = 1000

_EXAMPLE = "such as {log_uniform: [1e-4, 1e-1]} or {choice: [32, 64]}"
# Optuna keeps every number as a float.
_LARGEST = 2**53


def _is_number(value: Any, kinds: Any) -> bool:
    return isinstance(value, kinds) and not isinstance(value, bool) and abs(value) <= _LARGEST


def _encode(value: Any) -> str:
    """Optuna's storage takes only plain choices, so a list or a block travels as JSON."""
    return json.dumps(value, sort_keys=True)


@dataclasses.dataclass(frozen=True)
class Dimension:
    """`values` are the choices, or the lowest and highest value, both included."""

    key: str
    kind: str
    values: list[Any]

    @classmethod
    def parse(cls, key: str, entry: Any) -> "Dimension":
        where = f"space.{key}"
        if not isinstance(entry, dict) or len(entry) != 1:
            raise UserError(f"{where}: expected one kind and its values, {_EXAMPLE}; found {entry!r}.")
        ((kind, values),) = entry.items()
        if kind not in KINDS:
            raise UserError(f"{where}: '{kind}' is not a kind of range. {suggest(str(kind), KINDS)}")
        if kind == "choice":
            if not isinstance(values, list) or not 1 <= len(values) <= MOST_CHOICES:
                raise UserError(f"{where}: choice takes a list of 1 to {MOST_CHOICES:,} values, such as [32, 64].")
            try:
                distinct = set(map(_encode, values))
            except TypeError:
                raise UserError(f"{where}: a choice must be a number, text, a list or a block of keys.") from None
            if len(distinct) < len(values):
                raise UserError(f"{where}: a value is there twice; keep one.")
            return cls(key, kind, values)
        kinds, noun = (int, "whole numbers") if kind == "integer" else (int | float, "numbers")
        if not isinstance(values, list) or len(values) != 2 or not all(_is_number(each, kinds) for each in values):
            raise UserError(f"{where}: {kind} takes two {noun}, [lowest, highest]; found {values!r}.")
        if values[0] >= values[1]:
            raise UserError(f"{where}: {values[0]} is not below {values[1]}. Give [lowest, highest].")
        if kind == "log_uniform" and values[0] <= 0:
            raise UserError(f"{where}: log_uniform needs a lowest value above 0. Raise it, or use uniform.")
        return cls(key, kind, values)

    def probes(self) -> list[Any]:
        """Values that, if the config takes them, show that it takes the rest."""
        if self.kind in ("choice", "integer"):
            return self.values
        low, high = self.values
        return [low, low + (high - low) / math.pi, high]

    def grid(self) -> Sequence[Any]:
        """Every value, as Optuna stores it."""
        if self.kind == "choice":
            return [_encode(value) for value in self.values]
        if self.kind == "integer":
            return range(self.values[0], self.values[1] + 1)
        raise UserError(f"space.{self.key}: a grid cannot walk through {self.kind}. List its values with choice.")

    def suggest(self, trial: Any) -> Any:
        """The Optuna trial's value: drawn now, or as it was drawn before."""
        if self.kind == "choice":
            return self.decode(trial.suggest_categorical(self.key, self.grid()))
        if self.kind == "integer":
            return trial.suggest_int(self.key, *self.values)
        return trial.suggest_float(self.key, *self.values, log=self.kind == "log_uniform")

    def decode(self, stored: Any) -> Any:
        return json.loads(stored) if self.kind == "choice" else stored


def grid_size(space: Sequence[Dimension]) -> int:
    return math.prod(len(dimension.grid()) for dimension in space)


def size(space: Sequence[Dimension]) -> float:
    """The number of points: infinite if any key has a range of real numbers."""
    return grid_size(space) if all(dimension.kind in ("choice", "integer") for dimension in space) else math.inf


def grid_point(space: Sequence[Dimension], number: int) -> dict[str, Any]:
    """The grid's point of that number, as Optuna stores it. The last key changes fastest."""
    point = {}
    for dimension in reversed(space):
        values = dimension.grid()
        number, place = divmod(number, len(values))
        point[dimension.key] = values[place]
    return point
