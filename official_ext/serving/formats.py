"""The registry of export formats, what a format is given, and what it implements. It imports no TensorFlow."""

import abc
import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import numpy as np

from official_ext.common import files
from official_ext.common.arguments import Overrides
from official_ext.common.errors import UserError
from official_ext.common.registry import Registry
from official_ext.data.images.pixel_rule import PixelRule

if TYPE_CHECKING:
    import tensorflow as tf

INPUT = "inputs"
METADATA, PARAMS = "metadata.json", "params.yaml"

Runtime = Callable[[np.ndarray], dict[str, np.ndarray]]


@dataclasses.dataclass(frozen=True)
class Graph:
    """A trained model, from one input to named outputs.

    Attributes:
        shape: One input's shape, with None for a side of any length.
        takes_raw_images: False for a task whose preprocessing is only in its own input pipeline.
        calibration: Given a count, yields up to that many inputs from the training data, with no batch axis.
        pixel_rule: How an encoded image becomes the input.
        metadata: What metadata.json will say of the model, such as its `classes`.
    """

    serve: Callable[["tf.Tensor"], dict[str, "tf.Tensor"]]
    model: Any
    shape: tuple[int | None, ...]
    dtype: str
    takes_raw_images: bool
    quantize: str | None = None
    calibration: Callable[[int], Iterable[np.ndarray]] = lambda count: ()
    pixel_rule: PixelRule = PixelRule()
    metadata: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    _functions: dict[int | None, Any] = dataclasses.field(default_factory=dict, init=False)

    def spec(self, batch: int | None = None) -> "tf.TensorSpec":
        import tensorflow as tf

        return tf.TensorSpec([batch, *self.shape], self.dtype, INPUT)

    def function(self, batch: int | None = None) -> Any:
        """`serve` as a `tf.function`, for batches of one size or of any."""
        import tensorflow as tf

        if batch not in self._functions:
            self._functions[batch] = tf.function(lambda inputs: self.serve(inputs), [self.spec(batch)])
        return self._functions[batch]

    def run(self, images: np.ndarray) -> dict[str, np.ndarray]:
        return {name: value.numpy() for name, value in self.function()(images).items()}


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
    def write(self, graph: Graph, path: Path, options: Any) -> Runtime | None:
        """Writes the model to `path`, in a folder that is otherwise empty and may take further files.

        After quantising it may return the float model, loaded. The check then times the two.
        """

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
