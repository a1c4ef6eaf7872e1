"""The writers of pre-labels by name, for `predict --labels`. Each shipped one is in its format's file."""

import abc
import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any, ClassVar, NamedTuple, Protocol, TypeVar

import numpy as np

from official_ext.common import safe_yaml
from official_ext.common.errors import UserError
from official_ext.common.registry import Registry
from official_ext.kinds import Annotation, FieldKind, InstanceMasks, oriented_boxes

DATA_YAML = "data.yaml"


class Folder(Protocol):
    """Where a writer's files go. Each is written atomically, and replaces no file of the user's."""

    def write(self, name: str, content: bytes) -> None: ...

    def writing_text(self, name: str) -> contextlib.AbstractContextManager[IO[str]]: ...

    def reading_own(self, name: str) -> contextlib.AbstractContextManager[IO[str]]: ...


@dataclasses.dataclass(frozen=True)
class Picture:
    """An image of the data set. `path` is below the output folder, and the size is the upright one."""

    path: str
    stem: str
    height: int
    width: int

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]


class Entry(NamedTuple):
    """An image, with what `LabelWriter.add` returned for it."""

    picture: Picture
    uncertainty: float
    kept: Any


class PixelBox(NamedTuple):
    label: int
    score: float
    left: float
    top: float
    right: float
    bottom: float


def pixel_objects(annotation: Annotation, picture: Picture) -> Iterator[tuple[PixelBox, int]]:
    """Each box with its row in `annotation.instances`. Those with no area are left out.

    They are rounded to hundredths, so that every format holds the same boxes.
    """
    for row, ((top, left, bottom, right), label, score) in enumerate(annotation.boxes):
        edges = ((left, picture.width), (top, picture.height), (right, picture.width), (bottom, picture.height))
        box = PixelBox(label, round(score, 4), *(round(min(max(edge, 0), 1) * side, 2) for edge, side in edges))
        if box.left < box.right and box.top < box.bottom:
            yield box, row


def pixel_boxes(annotation: Annotation, picture: Picture) -> Iterator[PixelBox]:
    return (box for box, _ in pixel_objects(annotation, picture))


def pixel_corners(annotation: Annotation, picture: Picture, field: FieldKind) -> Iterator[tuple[PixelBox, np.ndarray]]:
    """Each box with its corners [4, 2] in a field of oriented boxes, as (y, x) in pixels."""
    assert annotation.instances is not None
    corners = annotation.instances[field.name].astype(np.float64) * (picture.height, picture.width)
    return ((box, corners[row]) for box, row in pixel_objects(annotation, picture))


def rotated_boxes(annotation: Annotation, picture: Picture, field: FieldKind) -> Iterator[tuple[PixelBox, float]]:
    """Oriented boxes as CVAT has them: each upright, with the degrees that turn it clockwise about its centre."""
    for box, corners in pixel_corners(annotation, picture, field):
        y, x, width, height, angle = oriented_boxes.rectangles(corners[None])[0].tolist()
        edges = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
        yield PixelBox(box.label, box.score, *(round(edge, 2) for edge in edges)), round(math.degrees(angle), 3) % 360


def pixel_masks(
    annotation: Annotation, picture: Picture, field: FieldKind
) -> Iterator[tuple[PixelBox, InstanceMasks, bytes]]:
    """Each box with the kind and the value of its mask. Those whose mask has no pixel are left out."""
    assert isinstance(field, InstanceMasks) and annotation.instances is not None
    for box, row in pixel_objects(annotation, picture):
        if field.patch(value := annotation.instances[field.name][row], (picture.height, picture.width)).pixels.any():
            yield box, field, value


class LabelWriter(abc.ABC):
    """One format, for one form of annotation.

    Attributes:
        subfolders: Where each image's own files go, named by its stem. The first holds the images.
        lists: The files that `finish` writes.
        field_kinds: The further fields of `Annotation.instances` that it writes. `predict` names those left out.
            Registered for a form such as `boxes with points`, it writes for the models that have all of these.
        fields: The model's own fields of those kinds.
    """

    subfolders: ClassVar[Sequence[str]]
    lists: ClassVar[Sequence[str]]
    field_kinds: ClassVar[tuple[type[FieldKind], ...]] = ()
    fields: Sequence[FieldKind] = ()

    def __init__(self, folder: Folder, classes: Sequence[str], class_ids: Sequence[int | str] | None) -> None:
        self.folder, self.classes, self.class_ids = folder, classes, class_ids

    @staticmethod
    def bad_name(classes: Sequence[str]) -> str | None:
        """A class whose name the format cannot hold."""
        return None

    def image_folder(self, annotation: Annotation) -> str:
        return self.subfolders[0]

    @abc.abstractmethod
    def add(self, picture: Picture, annotation: Annotation) -> Any:
        """Writes the image's own label file, or returns what `finish` needs, as JSON can hold it.

        Raises ValueError, before it writes, if the format cannot hold this annotation.
        """

    @abc.abstractmethod
    def finish(self, entries: Callable[[], Iterator[Entry]]) -> None:
        """Writes the lists. `entries` gives the images, the least certain first."""

    def earlier(self) -> Callable[[Picture], Entry | None]:
        """Reads the lists that are in the folder. The function gives an image's entry, less its uncertainty."""
        return lambda picture: Entry(picture, 0, None)

    def earlier_classes(self) -> list[str]:
        """The classes of the pre-labels that are in the folder."""
        with self.folder.reading_own(DATA_YAML) as file:
            text = file.read()
        return list(safe_yaml.parse(text, DATA_YAML)["names"].values()) if text else []

    def write_lines(self, name: str, lines: Iterable[str]) -> None:
        with self.folder.writing_text(name) as file:
            file.writelines(f"{line}\n" for line in lines)

    def write_data_yaml(self, **places: Any) -> None:
        """It keeps the model's classes in their order, even those that were predicted nowhere."""
        self.folder.write(DATA_YAML, safe_yaml.dump({**places, "names": dict(enumerate(self.classes))}).encode())


# By `--labels`, and then by `Kind.annotates`, so that a plug-in can also add its kind to a shipped format.
WRITERS: dict[str, Registry[type[LabelWriter]]] = {}
WriterClass = TypeVar("WriterClass", bound=type[LabelWriter])


def register_writer(name: str, form: str, *other_forms: str) -> Callable[[WriterClass], WriterClass]:
    """Decorates a subclass of `LabelWriter`, which writes the kinds whose `annotates` is one of the forms."""

    def add(writer: WriterClass) -> WriterClass:
        if not (isinstance(writer, type) and issubclass(writer, LabelWriter)):
            raise UserError(f"The writer '{name}' must be a subclass of readers.LabelWriter.")
        for each in (form, *other_forms):
            WRITERS.setdefault(name, Registry(f"{name} writer of")).add(each, writer)
        return writer

    return add
