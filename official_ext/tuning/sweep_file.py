"""A sweep file and its search space, read and checked for their form."""

import contextlib
import dataclasses
import json
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from official_ext.common import files, safe_yaml
from official_ext.common.arguments import as_list
from official_ext.common.errors import UserError, suggest
from official_ext.config import Config, setting
from official_ext.config.assign import Layer, assign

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


MOST_TRIALS = 100_000
MOST_KEYS = 100

_FREE_FORM: list[tuple[str, Any, str]] = [
    ("space", dict, "a block of config keys and their ranges"),
    ("params_override", str | dict, "a block of config keys"),
    ("storage", str, "a database URL"),
]
# The sweep sets these, or they would put credentials into its table.
_NOT_SEARCHABLE = ("tracking", "experiment", "trainer.best_checkpoint_")


@dataclasses.dataclass(repr=False)
class SweepFile(Config):
    """The keys of a sweep file. Null or empty text leaves the choice to the experiment."""

    space: list[Dimension] = dataclasses.field(default_factory=list)
    trials: int = setting(0, "The number of trials.", minimum=1, maximum=MOST_TRIALS)
    experiment: str | None = None
    recipe: str | None = None
    config_files: str | list[str] = dataclasses.field(default_factory=list)
    params_override: Any = ""
    data: str | None = None
    imports: str | list[str] = dataclasses.field(default_factory=list)
    strategy: str | None = None
    workers: int | None = setting(None, "Each trial's replicas.", minimum=1, maximum=1024)
    metric: str = ""
    direction: str = setting("", "Which way the metric is better.", choices=("maximize", "minimize"))
    sampler: str = setting("tpe", "What draws the settings.", choices=("tpe", "random", "grid"))
    pruner: str = setting("median", "What stops poor trials.", choices=("median", "halving", "none"))
    seed: int = setting(0, "Seeds the sampler.", minimum=0, maximum=2**31 - 1)
    storage: str = ""
    study: str = ""

    @property
    def path(self) -> Path:
        return Path(vars(self)["_path"])

    def __repr__(self) -> str:
        return f"SweepFile({self.path})"  # The keys may hold credentials.

    def naming_errors(self, key: str = "") -> contextlib.AbstractContextManager[None]:
        """Begins the block's UserErrors with the file's name, and the key if given."""
        return Layer(f"{self.path}: {key}" if key else str(self.path)).naming_errors()


def _locate(name: str, folder: Path) -> str:
    """A relative path is looked for beside the sweep file, and then in the working directory."""
    beside = folder / os.path.expanduser(name)
    return name if files.is_remote(name) or (os.path.exists(name) and not beside.exists()) else str(beside)


def _parse_space(entries: Mapping[Any, Any]) -> list[Dimension]:
    if not 1 <= len(entries) <= MOST_KEYS:
        raise UserError(f"space: name 1 to {MOST_KEYS} config keys to search, each with its range.")
    for key in entries:
        if str(key).startswith(_NOT_SEARCHABLE):
            raise UserError(f"space.{key}: must be the same for every trial. Take it out of the space.")
    return [Dimension.parse(str(key), entry) for key, entry in entries.items()]


def _fill(file: SweepFile, values: dict[Any, Any]) -> None:
    # Past the config checker: two are free-form blocks, and its messages would quote credentials.
    own: dict[str, Any] = file.__dict__
    for key, kinds, wanted in _FREE_FORM:
        if key in values and not isinstance(values[key], kinds):
            raise UserError(f"{key}: expected {wanted}, but found {type(values[key]).__name__}.")
        own[key] = values.pop(key, own[key])
    assign(file, values)
    own["space"] = _parse_space(own["space"])
    if file.sampler == "grid":
        file.trials = min(file.trials or MOST_TRIALS + 1, grid_size(file.space))
        if file.trials > MOST_TRIALS:
            raise UserError(f"space: the grid has over {MOST_TRIALS:,} points. Make it smaller, or set trials.")
    if not file.trials:
        raise UserError("trials: not set. Give the number of trials to run.")
    folder = file.path.parent
    file.config_files = [_locate(name, folder) for name in as_list(file.config_files)]
    file.imports = [_locate(name, folder) if name.endswith(".py") else name for name in as_list(file.imports)]
    if file.data not in (None, "demo"):
        file.data = _locate(str(file.data), folder)


def read(path: files.PathLike, replacements: Mapping[str, Any] | None = None) -> SweepFile:
    """`replacements` that are not None stand in for the file's keys. Raises UserError, naming the key."""
    layers = (safe_yaml.read_mapping(path), replacements or {})
    file = SweepFile()
    file.__dict__["_path"] = path
    with file.naming_errors():
        _fill(file, {key: value for layer in layers for key, value in layer.items() if value is not None})
    return file
