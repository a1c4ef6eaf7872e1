"""The interface of a kind of label or output, what it writes to, and the registry of kinds."""

import abc
import dataclasses
import io
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Literal, Self, TypeVar

import numpy as np

from official_ext.common.errors import UserError
from official_ext.common.registry import Registry
from official_ext.kinds.canvas import Canvas
from official_ext.kinds.comparison import Comparison
from official_ext.kinds.fields import Arrays, Field, mismatch
from official_ext.kinds.instances import FIELD_KINDS, FieldKind, Instances
from official_ext.kinds.review import AuditedSplit, Review, Suspicion
from official_ext.kinds.transforms import Transform
from official_ext.kinds.windows import TileMerger, Windows


@dataclasses.dataclass(frozen=True)
class Annotation:
    """One image's prediction, in the terms that labelling tools share. A kind fills in the field of its form.

    Attributes:
        uncertainty: From 0 to 1. The images with the most are the ones to label next.
        boxes: Each one's edges (top, left, bottom and right, in fractions of the image), class and score.
        mask: Class indices of the image's size.
        classes: Those of the whole image.
        instances: The objects of `boxes`, with all their fields.
    """

    uncertainty: float
    boxes: Sequence[tuple[Sequence[float], int, float]] = ()
    mask: np.ndarray | None = None
    classes: Sequence[int] = ()
    instances: Instances | None = None


def doubt(probability: np.ndarray) -> np.ndarray:
    """Of a yes or no: 1 at even odds, and 0 where it is sure."""
    return 1 - np.abs(2 * probability - 1)


def doubt_among(probs: np.ndarray) -> np.ndarray:
    """Of a choice along the last axis: 1 less the lead of the likeliest over the next."""
    if probs.shape[-1] < 2:
        return np.zeros(probs.shape[:-1])
    second, best = np.moveaxis(np.sort(probs, axis=-1)[..., -2:], -1, 0)
    return np.asarray(1 - (best - second))


class Writer(abc.ABC):
    """One image's place in the output folder of `predict`.

    Attributes:
        size: The image's height and width.
        class_ids: The user's own id for each class, where the data had ids.
        min_score: Predictions that score less are to be left out.
    """

    size: tuple[int, ...]
    classes: Sequence[str]
    class_ids: Sequence[int | str] | None
    min_score: float

    def class_name(self, label: int) -> str:
        return self.classes[label] if label < len(self.classes) else str(label)

    @abc.abstractmethod
    def json_rows(self, rows: Iterable[Mapping[str, Any]]) -> None:
        """Adds rows to predictions.json, each after the image's `file_name`. They may hold arrays."""

    @abc.abstractmethod
    def csv_row(self, cells: Mapping[str, str]) -> None:
        """Adds a row to predictions.csv, after the image's `file_name`. Every row has the same columns."""

    @abc.abstractmethod
    def file(self, suffix: str, content: bytes) -> str:
        """Writes the image's own file that ends in `suffix`, and returns its name."""


MOST_VALUES_IN_JSON = 10_000


@dataclasses.dataclass(frozen=True)
class Kind:
    """What the framework must know of one sort of label, and of the outputs that predict it.

    Every method takes one image's arrays, with no batch axis, and leaves them unchanged. A kind's settings are
    its dataclass fields. They are stored as JSON with a run, and sent to worker processes.

    Attributes:
        style: How it shows in a picture: as `regions` that cover it, as `marks` on it, in the legend as a
            `caption`, or not at all.
        has_scores: Whether it leaves out predictions under `min_score`.
        annotates: The form of what `annotate` gives. Without one, it cannot become pre-labels.
        wants_embeddings: Whether `suspicions` uses the backbone's vector for each image.
        unit: What `count` counts, such as `box`. Where it is named, data that has none is refused.
        has_objects: Whether its outputs are objects, which `detections` gives and `predict` counts.
        is_per_pixel: Whether its output is a class for each pixel. It then has the methods from `enlarge` to
            `as_outputs`, which scenes use.
    """

    style: ClassVar[Literal["regions", "marks", "caption"] | None] = None
    has_scores: ClassVar[bool] = False
    annotates: ClassVar[str | None] = None
    wants_embeddings: ClassVar[bool] = False
    unit: ClassVar[str] = ""
    has_objects: ClassVar[bool] = False
    is_per_pixel: ClassVar[bool] = False

    @property
    def label_fields(self) -> Mapping[str, Field]:
        """Its arrays in an example."""
        return {}

    @property
    def output_fields(self) -> Mapping[str, Field]:
        """Its arrays in a prediction: by default, the same."""
        return self.label_fields

    @property
    def further_fields(self) -> Sequence[FieldKind]:
        """What each of its objects has beside a box and a class."""
        return ()

    def stored_settings(self) -> dict[str, Any]:
        """What a run stores of it."""
        return dataclasses.asdict(self)

    # Labels.

    def check(self, example: Arrays) -> str | None:
        """What is wrong with an example's labels, and the fix."""
        return mismatch(self.label_fields, example, example["image"].shape[:2])

    def defaults(self, example: Arrays) -> Arrays:
        """Values for the fields that are not required, for a checked example that lacks them."""
        return {}

    def count(self, example: Arrays) -> Mapping[int, int]:
        """How much there is of each class."""
        return {}

    def warp(self, example: Arrays, transform: Transform) -> Arrays:
        """The arrays that change when the image undergoes `transform`."""
        if transform.moves:
            raise UserError(
                f"Augmentation cannot move the labels {list(self.label_fields)}: {type(self).__name__} has no"
                " `warp`. Write one, or turn off the flips, scale, shift and rotation."
            )
        return {}

    def swap_classes(self, example: Arrays, table: np.ndarray) -> Arrays:
        """The arrays that change in a flip that turns each class c into `table[c]`."""
        return {}

    def draw_labels(self, canvas: Canvas, example: Arrays) -> None:
        """Draws the labels, and adds their classes to the legend."""

    # Outputs.

    def draw_outputs(self, canvas: Canvas, outputs: Arrays) -> None:
        """Draws a prediction: by default, as labels."""
        self.draw_labels(canvas, outputs)

    def takes_threshold(self, output_names: Collection[str]) -> bool:
        """Whether a confidence threshold decides what a model with these outputs predicts."""
        return self.has_scores

    def at_threshold(self, outputs: Arrays, threshold: float) -> Arrays:
        """The outputs that change when the model's own threshold is replaced. These have a batch axis."""
        return {}

    def with_threshold(self, threshold: float) -> Self:
        """This kind, for a model whose own threshold is replaced."""
        return self

    def confident(self, outputs: Arrays, min_score: float, pads: bool) -> Arrays:
        """The outputs that change when predictions under `min_score` are left out. `pads` keeps their shapes."""
        return {}

    def detections(self, outputs: Arrays, min_score: float | None = None) -> Instances:
        """The objects that are not padding, and score enough."""
        raise NotImplementedError

    def is_at_limit(self, outputs: Arrays, min_score: float) -> bool:
        """Whether the model had no row left for a further object that scores enough."""
        return False

    def enlarge(self, outputs: Arrays, size: Sequence[int]) -> Arrays:
        """The prediction for an image of `size`, from that for a smaller copy."""
        raise NotImplementedError

    def row_merger(self, windows: Windows) -> Callable[[int, Arrays], Arrays | None]:
        """As `TileMerger.add`, but the function returns the rows of pixels that a tile finishes, and forgets them."""
        raise NotImplementedError

    def from_tile(self, outputs: Arrays, gaps: np.ndarray, inner: tuple[slice, slice]) -> np.ndarray:
        """A tile's part in its scene's map: the `inner` part, which no other tile covers, less the gaps."""
        raise NotImplementedError

    def as_outputs(self, mask: np.ndarray) -> Arrays:
        """A scene's map as outputs, to draw."""
        raise NotImplementedError

    def file_names(self, stem: str) -> Sequence[str]:
        """The files that `write` may make for an image. `predict` sees that they are free before it starts."""
        return ["predictions.json", f"{stem}.npz"]

    def write(self, writer: Writer, outputs: Arrays) -> None:
        """Writes a prediction. By default small arrays go in a JSON row, and large ones in a file that it names."""
        own: dict[str, Any] = {name: outputs[name] for name in self.output_fields if name in outputs}
        large = {name: value for name, value in own.items() if np.size(value) > MOST_VALUES_IN_JSON}
        if large:
            np.savez_compressed(content := io.BytesIO(), allow_pickle=False, **large)
            own.update(dict.fromkeys(large, writer.file(".npz", content.getvalue())))
        writer.json_rows([own])

    def annotate(self, outputs: Arrays, min_score: float) -> Annotation:
        """A prediction as labels for a person to correct, with how unsure it is."""
        raise NotImplementedError

    def as_labels(self, outputs: Arrays, min_score: float) -> Arrays:
        """A teacher's prediction as labels to train on: by default, the outputs that have the labels' names."""
        if missing := [name for name, field in self.label_fields.items() if field.required and name not in outputs]:
            raise UserError(
                f"--unlabelled: the teacher has no output '{missing[0]}' to label with. Give {type(self).__name__} an"
                " `as_labels`."
            )
        return {name: outputs[name] for name in self.label_fields if name in outputs}

    def compare(
        self, comparison: Comparison, expected: Arrays, found: Arrays, size: tuple[int, ...]
    ) -> Collection[str]:
        """Compares an export's outputs with the model's, for an image of `size` (height, width).

        Returns the names of the outputs that it has dealt with. The rest are compared value by value.
        """
        return ()

    def tile_merger(self, windows: Windows) -> TileMerger:
        """What makes one image's outputs of this kind from those of its overlapping tiles."""
        raise NotImplementedError(
            f"this model gives outputs of the kind {type(self).__name__}, which cannot be merged across tiles. Tiles"
            " are for boxes, masks, and kinds with a `tile_merger`. Leave it out."
        )

    def is_wrong(self, example: Arrays, outputs: Arrays) -> bool:
        """Whether the report is to mark a prediction as plainly wrong."""
        return False

    def review(self, example: Arrays, outputs: Arrays) -> Review | None:
        """What `eval --output` and `audit` keep of an example. Without it they go by the task's measures and loss."""
        return None

    def suspicions(self, reviews: Sequence[Any], split: AuditedSplit) -> Iterable[Suspicion]:
        """How likely each example's labels are wrong, from what `review` gave for the whole split."""
        return ()


# None stands for a task that declares nothing.
Declared = Sequence[Kind] | None


KindClass = TypeVar("KindClass", bound=type[Kind])

KINDS: Registry[type[Kind]] = Registry("kind")


def register(name: str) -> Callable[[KindClass], KindClass]:
    """Decorates a subclass of `Kind`. Runs and exports record the name."""
    return KINDS.register(name)


def name_of(kind: Kind | FieldKind) -> str:
    """The name that it is registered under."""
    own, is_field = type(kind), isinstance(kind, FieldKind)
    for name, entry in (FIELD_KINDS if is_field else KINDS).items():
        # By definition, since a notebook's cell may have defined the class again.
        if (entry.part.__module__, entry.part.__qualname__) == (own.__module__, own.__qualname__):
            return name
    decorator = "register_field" if is_field else "register"
    raise UserError(f'The kind {own.__name__} is not registered. Decorate it with @kinds.{decorator}("its_name").')


@register("values")
@dataclasses.dataclass(frozen=True)
class Values(Kind):
    """Such as an age, a weight or an embedding. Augmentation leaves them alone, and `predict` writes them as is."""

    keys: Sequence[str]

    def __post_init__(self) -> None:
        object.__setattr__(self, "keys", (self.keys,) if isinstance(self.keys, str) else tuple(self.keys))

    @property
    def label_fields(self) -> dict[str, Field]:
        return dict.fromkeys(self.keys, Field("any", (...,)))

    def warp(self, example: Arrays, transform: Transform) -> Arrays:
        return {}
