"""`Instances`, the objects of one image as named fields of equal length, and the kinds of those fields."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar, overload

import numpy as np

from official_ext.common.errors import UserError
from official_ext.common.registry import Registry
from official_ext.kinds import box_geometry
from official_ext.kinds.canvas import Canvas
from official_ext.kinds.comparison import TOLERANCE
from official_ext.kinds.fields import Arrays, Field
from official_ext.kinds.transforms import Transform, swap_classes

# In a model's outputs, a field's name follows this.
OUTPUT_PREFIX = "detection_"


@dataclasses.dataclass(frozen=True)
class FieldKind:
    """What the framework must know of one field of the objects, such as a point or a mask for each.

    `values` have a row for each object, and places are (y, x) in fractions of the image. Methods leave their
    arguments unchanged. A kind's settings are its dataclass fields, which runs and exports store as JSON.

    Attributes:
        name: Its key in an example. In a model's outputs it is `detection_<name>`.
        has_similarity: Whether `similarity` is written. A detector then also reports `<name>_AP`.
        reads_shapes: Whether `read` is written, so that the shipped readers of boxes can give this field.
        reads_pixels: Whether `read` wants each shape's polygons filled, among its `bitmaps`.
        uses: What `read` needs of a shape besides its box: any one of `outline`, `angle` and `keypoints`. The first
            is what it keeps. Data that has none of them is refused.
        tells_apart: Whether its similarity, and not the boxes' IoU, says that two objects are the same one.
        most_scored: The detections of a class that count in its AP, in an image with no more objects than that.
    """

    has_similarity: ClassVar[bool] = False
    reads_shapes: ClassVar[bool] = False
    reads_pixels: ClassVar[bool] = False
    uses: ClassVar[tuple[str, ...]] = ()
    tells_apart: ClassVar[bool] = False
    most_scored: ClassVar[int] = 100

    name: str

    @property
    def output_name(self) -> str:
        return OUTPUT_PREFIX + self.name

    @property
    def score_name(self) -> str:
        """What the names of its scores start with."""
        return self.name

    @property
    def array(self) -> Field:
        """Its type and shape. The first axis is `n`, the number of objects."""
        return Field("any", ("n", ...))

    @property
    def why_not_mirrored(self) -> str | None:
        """Why a flip would make its labels wrong, if it would. A new run then leaves flips out."""
        return None

    def read(self, shapes: Sequence[Any], size: Sequence[float]) -> np.ndarray:
        """The values from a label file's `readers.Box` for each object. `size` is the image's, in their units.

        Raises ValueError, with the fix, if the file's shapes do not suit this field.
        """
        raise NotImplementedError

    def from_output(self, values: np.ndarray, boxes: np.ndarray) -> np.ndarray:
        """The values from a model's output for these boxes, where that has another form."""
        return values

    def as_label(self, values: np.ndarray) -> np.ndarray:
        """A teacher's predicted values as labels to train on."""
        return values

    def check(self, values: np.ndarray) -> str | None:
        """What is wrong with labels that have the right type and shape, and the fix."""
        return None

    def is_labelled(self, values: np.ndarray) -> np.ndarray:
        """[n]: whether each object has a value. One that has none does not count in this field's AP."""
        return np.ones(len(values), bool)

    def warp(self, values: np.ndarray, transform: Transform) -> np.ndarray:
        """The values once the image has undergone `transform`. They may leave it."""
        if transform.moves:
            raise UserError(
                f"Cannot move the field '{self.name}': {type(self).__name__} has no `warp`. Write one, or make it a"
                " kinds.Attribute if it does not depend on where things are."
            )
        return values

    def clip(self, values: np.ndarray) -> np.ndarray:
        """The values without what lies outside the image."""
        return values

    def swap_classes(self, values: np.ndarray, table: np.ndarray) -> np.ndarray:
        """The values after a flip that turns each class c into `table[c]`."""
        return values

    def similarity(self, found: "Instances", truth: "Instances", size: Sequence[int]) -> np.ndarray:
        """[found, truth], from 0 to 1, as IoU is for boxes. `size` is the image's height and width."""
        raise NotImplementedError

    def agrees(self, expected: np.ndarray, found: np.ndarray, size: Sequence[int]) -> np.ndarray:
        """[n]: whether an export's value for each object is the model's, within rounding."""
        is_float = expected.dtype.kind == "f"
        same = np.isclose(expected, found, TOLERANCE, TOLERANCE, equal_nan=True) if is_float else expected == found
        return np.asarray(same.all(axis=tuple(range(1, same.ndim))))

    def merge(self, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """One object's value from those that several tiles gave. The tile that saw it best has the most weight."""
        return np.asarray(values[np.argmax(weights)])

    def join(self, values: np.ndarray, weights: np.ndarray, size: Sequence[int]) -> np.ndarray:
        """As `merge`, for an object that no tile saw whole. `size` is the image's height and width."""
        return self.merge(values, weights)

    def overlaps(self, one: np.ndarray, other: np.ndarray, within: np.ndarray | None = None) -> np.ndarray | None:
        """For a field that `tells_apart`, [3, n]: the area that each pair shares, and the areas of the two.

        Only what lies in the upright boxes `within` counts. With None, tiles are merged by their boxes.
        """
        return None

    def frames(self, values: np.ndarray) -> np.ndarray | None:
        """[n, corners, 2]: polygons to draw in place of the upright boxes."""
        return None

    def draw(self, canvas: Canvas, objects: "Instances") -> None:
        """Draws this field of the objects, over their boxes."""

    def to_json(self, value: np.ndarray, size: Sequence[int]) -> Mapping[str, Any]:
        """One object's entries in its row of predictions.json."""
        return {self.name: value.tolist()}


FieldKindClass = TypeVar("FieldKindClass", bound=type[FieldKind])

FIELD_KINDS: Registry[type[FieldKind]] = Registry("field kind")


def register_field(name: str) -> Callable[[FieldKindClass], FieldKindClass]:
    """Decorates a subclass of `FieldKind`. Runs and exports record the name."""
    return FIELD_KINDS.register(name)


class Instances:
    """The objects of one image. `objects["boxes"]` is a field, and `objects[rows]` selects from every field.

    Attributes:
        arrays: The fields by name, as an example holds them.
        kinds: The kind of each.
    """

    def __init__(self, arrays: Mapping[str, np.ndarray], kinds: Iterable[FieldKind]) -> None:
        known = {kind.name: kind for kind in kinds}
        if unknown := sorted(arrays.keys() - known.keys()):
            raise UserError(f"The kind of the field '{unknown[0]}' is unknown. Give it a kinds.FieldKind.")
        self.arrays: Arrays = {name: np.asarray(values) for name, values in arrays.items()}
        self.kinds = {name: known[name] for name in arrays}
        lengths = {name: len(values) if values.ndim else None for name, values in self.arrays.items()}
        if len(distinct := set(lengths.values())) != 1 or None in distinct:
            raise UserError(f"Each field must have a row for each object, but their lengths are {lengths}.")

    def _with_arrays(self, arrays: Arrays) -> "Instances":
        """For the same fields, already known to have one length. Augmentation makes dozens for each example."""
        changed = object.__new__(Instances)
        changed.arrays, changed.kinds = arrays, self.kinds
        return changed

    def __len__(self) -> int:
        return len(next(iter(self.arrays.values())))

    def __contains__(self, name: str) -> bool:
        return name in self.arrays

    def __repr__(self) -> str:
        return f"Instances({len(self)} objects with {', '.join(self.arrays)})"

    @overload
    def __getitem__(self, key: str) -> np.ndarray: ...

    @overload
    def __getitem__(self, key: int | slice | list[int] | np.ndarray) -> "Instances": ...

    def __getitem__(self, key: Any) -> "np.ndarray | Instances":
        if isinstance(key, str):
            return self.arrays[key]
        rows: Any = [key] if isinstance(key, int | np.integer) else key
        return self._with_arrays({name: values[rows] for name, values in self.arrays.items()})

    @staticmethod
    def concatenate(parts: Sequence["Instances"]) -> "Instances":
        """The objects of all the parts, which must have the same fields."""
        first = parts[0]
        for other in parts:
            if odd := sorted(first.arrays.keys() ^ other.arrays.keys()):
                raise UserError(f"Cannot join objects of which only some have '{odd[0]}'. Give it in every example.")
        return first._with_arrays({name: np.concatenate([each[name] for each in parts]) for name in first.arrays})

    def with_field(self, kind: FieldKind, values: np.ndarray) -> "Instances":
        """These objects with one more field, or with new values for one."""
        return Instances({**self.arrays, kind.name: values}, [*self.kinds.values(), kind])

    @property
    def is_crowd(self) -> np.ndarray:
        """[n]: whether each marks a region to ignore, and not one object."""
        return self.arrays["is_crowd"].astype(bool, copy=False) if "is_crowd" in self else np.zeros(len(self), bool)

    def warp(self, transform: Transform) -> "Instances":
        """Every field moved by its kind. No object is dropped, and some may have left the image."""
        return self._with_arrays({name: self.kinds[name].warp(own, transform) for name, own in self.arrays.items()})

    def clip(self) -> "Instances":
        """Every field cut to the image."""
        return self._with_arrays({name: self.kinds[name].clip(own) for name, own in self.arrays.items()})

    def swap_classes(self, table: np.ndarray) -> "Instances":
        """After a flip that turns each class c into `table[c]`."""
        return self._with_arrays({name: self.kinds[name].swap_classes(own, table) for name, own in self.arrays.items()})


@register_field("attribute")
@dataclasses.dataclass(frozen=True)
class Attribute(FieldKind):
    """A value that does not depend on where the object is, such as its score, its weight or its track's id."""

    def warp(self, values: np.ndarray, transform: Transform) -> np.ndarray:
        return values


@dataclasses.dataclass(frozen=True)
class ClassField(Attribute):
    """An index into the classes."""

    def swap_classes(self, values: np.ndarray, table: np.ndarray) -> np.ndarray:
        return swap_classes(values, table)


@dataclasses.dataclass(frozen=True)
class TrackId(Attribute):
    """Which object of its video a detection is. The tracker gives it, and no model."""


@dataclasses.dataclass(frozen=True)
class BoxField(FieldKind):
    """An upright box: top, left, bottom and right."""

    has_similarity = True

    def warp(self, values: np.ndarray, transform: Transform) -> np.ndarray:
        return transform.boxes(values)

    def clip(self, values: np.ndarray) -> np.ndarray:
        return values.clip(0, 1).astype(np.float32)

    def similarity(self, found: Instances, truth: Instances, size: Sequence[int]) -> np.ndarray:
        to_pixels = np.array([*size[:2], *size[:2]], np.float64)
        return box_geometry.iou(found[self.name] * to_pixels, truth[self.name] * to_pixels, truth.is_crowd)


BOXES, CLASSES, SCORES = BoxField("boxes"), ClassField("classes"), Attribute("scores")
IS_CROWD, AREA, TRACK_ID = Attribute("is_crowd"), Attribute("area"), TrackId("track_id")
