"""The interface of a reader. This folder has the base classes of the shipped ones.

- `object_reader`: boxes and shapes, with a label `file_per_image` or an annotation `file_per_split`.
- `class_listing`: a file that lists images with their classes.
"""

import abc
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, TypeVar

from official_ext.common.errors import UserError
from official_ext.common.registry import AUTO, READERS
from official_ext.data.readers.parsers import class_names
from official_ext.data.readers.parsers.class_names import ClassIndex
from official_ext.data.readers.parsers.mask_decoder import MaskOptions
from official_ext.data.readers.parsers.raster_patches import RasterOptions
from official_ext.data.source import Request, Source
from official_ext.kinds import Kind


@dataclasses.dataclass(frozen=True)
class BoxOptions:
    """How boxes are to be read. `annotation_file` is a COCO JSON file that replaces the validation split's own."""

    annotation_file: str = ""


TaskOptions = MaskOptions | RasterOptions | BoxOptions | None


class Reader(abc.ABC):
    """Reads one layout. An instance is made for each place that is tried, so `find` may keep what it learns.

    Attributes:
        label_kinds: The kinds of labels that it can give. It serves the tasks that need no others.
        image_types: `photograph` for RGB bytes, `raster` for float bands, or both.
        layouts: What it looks for, in words, for the message when no reader finds anything.
        priority: Of several readers that find data, the highest reads it; a tie is refused. The shipped ones'
            is below 0.
        supersedes: The lower readers that find its layout too, and that no warning need offer.
        is_fallback: Whether it is asked only when no other reader finds anything.
        reads_input_paths: Whether it is asked when there is no `--data`, and `request.splits` places the splits.
        applies_annotation_file: Whether it honours `BoxOptions.annotation_file`, which is otherwise refused.
        reads_shapes: Whether it gives any field of the objects whose kind has `read`.
        has_own_settings: Whether its splits' `settings` are complete. If not, its name, its options, the task's
            options and the classes are added to them.
        request: What to read. Its `location` is an absolute path that exists.
        options: An instance of the dataclass that it was registered with, or None.
        wanted: The task's kinds of labels.
        task_options: How the task wants masks, rasters or boxes read.
    """

    label_kinds: ClassVar[Sequence[Kind]] = ()
    image_types: ClassVar[Sequence[str]] = ("photograph",)
    layouts: ClassVar[Sequence[str]] = ()
    supersedes: ClassVar[Sequence[str]] = ()
    is_fallback: ClassVar[bool] = False
    reads_input_paths: ClassVar[bool] = False
    applies_annotation_file: ClassVar[bool] = False
    reads_shapes: ClassVar[bool] = False
    has_own_settings: ClassVar[bool] = False
    priority: ClassVar[float] = 0

    def __init__(self, request: Request, options: Any, wanted: Sequence[Kind], task_options: Any) -> None:
        self.request, self.options, self.wanted, self.task_options = request, options, wanted, task_options

    def rank(self) -> float:
        """The priority for this request."""
        return self.priority

    @abc.abstractmethod
    def find(self) -> str | None:
        """What shows that the data is in this layout, such as a file's name; None if it is not. Keep it quick."""

    @abc.abstractmethod
    def read(self) -> Source:
        """Lists the splits, without decoding them. It is called after `find` has found something."""

    def class_index(self, names: Iterable[str]) -> ClassIndex:
        """The classes to number labels by: those of the config or the run, or else `names` in their order."""
        distinct = filter(None, dict.fromkeys(map(class_names.clean, names)))
        return ClassIndex(self.request.classes or class_names.checked(distinct, self.request.location))


ReaderClass = TypeVar("ReaderClass", bound=type[Reader])


def register(name: str, options: type | None = None) -> Callable[[ReaderClass], ReaderClass]:
    """Decorates a subclass of `Reader`. The fields of the dataclass `options` become keys of `task.data.format`."""
    add = READERS.register(name, options)

    def checked(reader: ReaderClass) -> ReaderClass:
        if name == AUTO:
            raise UserError(f"A reader cannot be called '{AUTO}'. Choose another name.")
        if not (isinstance(reader, type) and issubclass(reader, Reader)):
            raise UserError(f"The reader '{name}' must be a subclass of readers.Reader.")
        kinds = reader.label_kinds
        if not (isinstance(kinds, tuple | list) and kinds and all(isinstance(kind, Kind) for kind in kinds)):
            raise UserError(f"The reader '{name}' must declare its labels, as in: label_kinds = (kinds.Class(),)")
        if options is not None and not _has_only_defaults(options):
            raise UserError(
                f"The options of the reader '{name}' must be a dataclass with a default for each field,"
                " and no field called `type`."
            )
        return add(reader)

    return checked


def _has_only_defaults(options: type) -> bool:
    return dataclasses.is_dataclass(options) and all(
        field.name != "type" and (field.default, field.default_factory) != (dataclasses.MISSING,) * 2
        for field in dataclasses.fields(options)
    )
