"""A sweep file, read and checked for its form."""

import contextlib
import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from official_ext.common import files, safe_yaml
from official_ext.common.arguments import as_list
from official_ext.common.errors import UserError
from official_ext.config import Config, setting
from official_ext.config.assign import Layer, assign
from official_ext.tuning.space import Dimension, grid_size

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
