"""A sweep file, read and checked for its form."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from official_ext.common import files, safe_yaml
from official_ext.common.arguments import as_list
from official_ext.common.errors import UserError, suggest
from official_ext.tuning.space import Dimension, grid_size

MOST_TRIALS = 100_000
MOST_KEYS = 100

_TYPES: dict[str, tuple[Any, str]] = {
    "experiment": (str, "a name"),
    "recipe": (str, "a name"),
    "config_files": (str | list, "a list of paths"),
    "params_override": (str | dict, "a block of config keys"),
    "data": (str, "a path"),
    "imports": (str | list, "a list of modules or .py files"),
    "strategy": (str, "a name"),
    "workers": (int, "a whole number"),
    "metric": (str, "the name of a validation score"),
    "direction": (str, "maximize or minimize"),
    "trials": (int, "a whole number"),
    "sampler": (str, "a name"),
    "pruner": (str, "a name"),
    "seed": (int, "a whole number"),
    "storage": (str, "a database URL"),
    "study": (str, "a name"),
    "space": (dict, "a block of config keys and their ranges"),
}
_CHOICES = {
    "direction": ("maximize", "minimize"),
    "sampler": ("tpe", "random", "grid"),
    "pruner": ("median", "halving", "none"),
}
_LIMITS = {"trials": (1, MOST_TRIALS), "seed": (0, 2**31 - 1), "workers": (1, 1024)}
# The sweep sets these, or they would put credentials into its table.
_NOT_SEARCHABLE = ("tracking", "experiment", "trainer.best_checkpoint_")


@dataclasses.dataclass(frozen=True)
class SweepFile:
    """The keys of a sweep file. Empty text leaves the choice to the experiment."""

    path: Path
    space: list[Dimension]
    trials: int
    experiment: str | None = None
    recipe: str | None = None
    config_files: list[str] = dataclasses.field(default_factory=list)
    params_override: str | dict[str, Any] = dataclasses.field(default="", repr=False)
    data: str | None = None
    imports: list[str] = dataclasses.field(default_factory=list)
    strategy: str | None = None
    workers: int | None = None
    metric: str = ""
    direction: str = ""
    sampler: str = "tpe"
    pruner: str = "median"
    seed: int = 0
    storage: str = dataclasses.field(default="", repr=False)
    study: str = ""


def _check_value(key: Any, value: Any) -> None:
    if key not in _TYPES:
        raise UserError(f"{key}: unknown key. {suggest(str(key), _TYPES)}")
    kinds, wanted = _TYPES[key]
    if value is None:
        return
    has_odd_items = isinstance(value, list) and not all(isinstance(item, str) for item in value)
    if not isinstance(value, kinds) or isinstance(value, bool) or has_odd_items:
        found = type(value).__name__ if key in ("storage", "params_override") else repr(value)
        raise UserError(f"{key}: expected {wanted}, but found {found}.")
    if key in _CHOICES and value not in _CHOICES[key]:
        raise UserError(f"{key}: '{value}' is not valid. {suggest(value, _CHOICES[key])}")
    if key in _LIMITS and not _LIMITS[key][0] <= value <= _LIMITS[key][1]:
        raise UserError(f"{key}: use a number from {_LIMITS[key][0]} to {_LIMITS[key][1]:,}, not {value}.")


def _locate(name: str, folder: Path) -> str:
    """A relative path is looked for beside the sweep file, and then in the working directory."""
    beside = folder / os.path.expanduser(name)
    return name if files.is_remote(name) or (os.path.exists(name) and not beside.exists()) else str(beside)


def _parse(document: dict[Any, Any], path: Path) -> SweepFile:
    for key, value in document.items():
        _check_value(key, value)
    values = {key: value for key, value in document.items() if value is not None}
    if not 1 <= len(values.get("space", ())) <= MOST_KEYS:
        raise UserError(f"space: name 1 to {MOST_KEYS} config keys to search, each with its range.")
    space = values["space"] = [Dimension.parse(str(key), entry) for key, entry in values["space"].items()]
    for dimension in space:
        if dimension.key.startswith(_NOT_SEARCHABLE):
            raise UserError(f"space.{dimension.key}: must be the same for every trial. Take it out of the space.")
    if values.get("sampler") == "grid":
        values["trials"] = min(values.get("trials", MOST_TRIALS + 1), grid_size(space))
        if values["trials"] > MOST_TRIALS:
            raise UserError(f"space: the grid has over {MOST_TRIALS:,} points. Make it smaller, or set trials.")
    if "trials" not in values:
        raise UserError("trials: not set. Give the number of trials to run.")
    folder = path.parent
    values["config_files"] = [_locate(name, folder) for name in as_list(values.get("config_files", []))]
    imports = as_list(values.get("imports", []))
    values["imports"] = [_locate(name, folder) if name.endswith(".py") else name for name in imports]
    if values.get("data", "demo") != "demo":
        values["data"] = _locate(values["data"], folder)
    return SweepFile(path, **values)


def read(path: files.PathLike, replacements: Mapping[str, Any] | None = None) -> SweepFile:
    """`replacements` that are not None stand in for the file's keys. Raises UserError, naming the key."""
    given = {key: value for key, value in (replacements or {}).items() if value is not None}
    document = {**safe_yaml.read_mapping(path), **given}
    try:
        return _parse(document, Path(path))
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
