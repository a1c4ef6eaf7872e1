"""The registry of export formats, and what a format implements. Importing it imports no TensorFlow."""

import abc
import dataclasses
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import numpy as np

from official_ext.common import files
from official_ext.common.arguments import Overrides
from official_ext.common.errors import UserError
from official_ext.common.registry import Registry

if TYPE_CHECKING:
    from official_ext.serving.graph import Graph

INPUT = "inputs"
METADATA, PARAMS = "metadata.json", "params.yaml"

Runtime = Callable[[np.ndarray], dict[str, np.ndarray]]


class ExportFormat(abc.ABC):
    """Writes a model, and runs what it wrote. It is built with no arguments.

    Attributes:
        file: The name of the model's file or folder in an export.
        runtime: What runs it, for messages.
        any_batch: False where the written model takes one image a call.
    """

    file: ClassVar[str]
    runtime: ClassVar[str] = "its own runtime"
    any_batch: ClassVar[bool] = True

    def check_options(self, options: Any) -> None:  # noqa: B027
        """Runs before any work. Raises UserError for options that conflict, or a converter that is not installed."""

    @abc.abstractmethod
    def write(self, graph: "Graph", path: Path, options: Any) -> None:
        """Writes the model to `path`, in a folder that is otherwise empty and may take further files."""

    @abc.abstractmethod
    def load(self, path: Path) -> Runtime:
        """A function from a batch of inputs, of any length, to the outputs by name."""


@dataclasses.dataclass
class NoOptions:
    pass


FORMATS: Registry[type[ExportFormat]] = Registry("export format")
FormatClass = TypeVar("FormatClass", bound=type[ExportFormat])


def register_export_format(name: str, config: type | None = None) -> Callable[[FormatClass], FormatClass]:
    """Makes an ExportFormat subclass available as `--format=name`. `config` is the dataclass of its options."""
    register = FORMATS.register(name, config)

    def decorate(form: FormatClass) -> FormatClass:
        what = f"The export format '{name}'"
        if not (isinstance(form, type) and issubclass(form, ExportFormat)) or form.__abstractmethods__:
            raise UserError(f"{what} must subclass official_ext.serving.ExportFormat, with `write` and `load`.")
        file = getattr(form, "file", "")
        if not file or file in (METADATA, PARAMS) or file.startswith(".") or os.path.basename(file) != file:
            raise UserError(f"{what} must set `file` to a plain name for its model, such as 'model.bin'.")
        if config is not None and not dataclasses.is_dataclass(config):
            raise UserError(f"{what}: its config must be a dataclass. Decorate it with @dataclasses.dataclass.")
        return register(form)

    return decorate


def load_runtime(form: ExportFormat, folder: Path) -> Runtime:
    """Loads an export's model, by a path that TensorFlow will not take for a glob."""
    return form.load(Path(files.glob_safe(folder)) / form.file)


def _option_names(name: str) -> list[str]:
    config: Any = FORMATS[name].config or NoOptions
    return [field.name for field in dataclasses.fields(config) if not field.name.startswith("_")]


def options_for(name: str, layers: Sequence[Overrides], quantize: str | None) -> Any:
    """A format's options, checked as any config block is. `quantize` is short for the option of that name."""
    from official_ext import config
    from official_ext.config import assign, overrides

    declared = FORMATS[name].config or NoOptions
    options = dataclasses.make_dataclass(declared.__name__, [], bases=(declared, config.Config))()
    given = [("--options", overrides.parse_overrides(layer)) for layer in layers]
    if quantize and "quantize" not in _option_names(name):
        others = " or ".join(f"--format={other}" for other in FORMATS if "quantize" in _option_names(other))
        raise UserError(f"--quantize: the {name} format has no such option. Add {others}.")
    for flag, values in [*given, ("--quantize", {"quantize": quantize} if quantize else {})]:
        if values and not _option_names(name):
            raise UserError(f"{flag}: the {name} format has no options. Leave the flag out.")
        try:
            assign.assign(options, values)
        except UserError as error:
            raise UserError(f"{flag}, for the {name} format: {error}") from None
    return options
