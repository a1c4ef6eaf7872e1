"""Applies a task's kinds to whole examples and predictions, and stores the kinds as JSON."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from official_ext.common.errors import UserError
from official_ext.common.logs import log
from official_ext.kinds import placements, undeclared
from official_ext.kinds.base import KINDS, Declared, Kind, Values, name_of
from official_ext.kinds.boxes.kind import Boxes
from official_ext.kinds.canvas import Canvas
from official_ext.kinds.fields import Arrays, mismatch
from official_ext.kinds.instances import FIELD_KINDS, FieldKind
from official_ext.kinds.transforms import Transform


def check_labels(example: Arrays, declared: Declared) -> str | None:
    """The first thing that is wrong with the labels, and its fix."""
    return next(filter(None, (kind.check(example) for kind in declared or ())), None)


def complete_labels(example: Arrays, declared: Declared) -> Arrays:
    """A checked example, with the optional labels that its reader left out."""
    for kind in declared or ():
        if not kind.label_fields.keys() <= example.keys():
            example = {**kind.defaults(example), **example}
    return example


def count_labels(example: Arrays, declared: Declared) -> dict[int, int]:
    """Images, pixels or boxes of each class, by the first kind that has any."""
    kinds = undeclared.to_count(example) if declared is None else declared
    return dict(next(filter(None, (kind.count(example) for kind in kinds)), {}))


def counted_unit(example: Arrays, declared: Declared) -> str:
    """What `count_labels` counts; empty for labels that have no classes."""
    kinds = undeclared.to_count(example) if declared is None else declared
    return next((kind.unit for kind in kinds if kind.unit), "")


def _unknown_kind(name: str) -> UserError:
    return UserError(
        f"Augmentation cannot move '{name}', whose kind is unknown. Name its kind in the task's `label_kinds`, and pass"
        " those to the augmentation. If it has a row for each box, that is kinds.Boxes(fields=[...]). If it does not"
        f" depend on where things are, it is kinds.Values({name!r})."
    )


def _may_have_a_place(value: np.ndarray, example: Arrays) -> bool:
    """One number has none. Nor have text and booleans, unless there is one for each pixel or for each box."""
    is_per_pixel = value.ndim >= 2 and value.shape[:2] == example["image"].shape[:2]
    is_per_box = "boxes" in example and value.shape[:1] == np.shape(example["boxes"])[:1]
    return value.size > 1 and (value.dtype.kind in "iuf" or is_per_pixel or is_per_box)


def warp_labels(example: Arrays, transform: Transform, declared: Declared) -> Arrays:
    """The example with its labels moved. Its `image` is still the old one, which is the caller's to replace."""
    changed, unclaimed = example | placements.moved(example, transform), example.keys() - {"image", *placements.NAMES}

    def warp(kinds: Sequence[Kind], labels: Arrays) -> None:
        for kind in kinds:
            if not unclaimed.isdisjoint(fields := kind.label_fields):
                changed.update(kind.warp(labels, transform))
                unclaimed.difference_update(fields)

    warp(declared or (), example)
    if unclaimed:  # Also for a subclass of a shipped task, which may add a mask or boxes to the labels it inherits.
        rest = {name: example[name] for name in ("image", *unclaimed)}
        warp(undeclared.to_warp(rest), rest)
    for name in sorted(unclaimed):
        if _may_have_a_place(np.asarray(example[name]), example) and transform.moves:
            raise _unknown_kind(name)
    return changed


def boxes_kind(declared: Declared) -> Boxes:
    """The kind of a detector's objects."""
    return next((kind for kind in declared or () if isinstance(kind, Boxes)), Boxes())


def placeless_labels(example: Arrays, declared: Declared, moved: Collection[str]) -> Arrays:
    """The labels beside the image and those that the caller has `moved`. Raises UserError if one may have a place."""
    placed = {"image", *placements.NAMES, *moved}
    rest = {name: value for name, value in example.items() if name not in placed}
    for name, value in rest.items():
        kind = next((kind for kind in declared or () if name in kind.label_fields), None)
        if kind is None and np.ndim(value):
            raise _unknown_kind(name)
        if kind is not None and not isinstance(kind, Values):
            raise UserError(
                f"A detector's augmentation moves only its objects, and '{name}' is a {type(kind).__name__}. Make it"
                " one of kinds.Boxes(fields=[...]), or give the task its own `augment`."
            )
    return rest


def checked(outputs: Arrays, declared: Sequence[Kind]) -> Sequence[Kind]:
    """`declared`, once the outputs are seen to fit."""
    for kind in declared:
        if fault := mismatch(kind.output_fields, outputs):
            raise UserError(
                f"The task's `output_kinds` has {type(kind).__name__}, but in what `postprocess` gives for an image,"
                f" {fault}"
            )
    return declared


def to_write(outputs: Arrays, declared: Declared) -> Sequence[Kind]:
    return undeclared.to_write(outputs) if declared is None else checked(outputs, declared)


def to_compare(outputs: Arrays, declared: Declared) -> Sequence[Kind]:
    return undeclared.to_compare(outputs) if declared is None else checked(outputs, declared)


def to_expect(described: Mapping[str, Any], declared: Declared) -> Sequence[Kind]:
    """Before the model has run. `described` has its outputs by name."""
    return undeclared.to_expect(described) if declared is None else declared


def to_judge(example: Arrays, outputs: Arrays, label_kinds: Declared, output_kinds: Declared) -> Sequence[Kind]:
    """The kinds that are both labelled and predicted."""
    if label_kinds is None or output_kinds is None:
        return undeclared.to_judge(example, outputs)
    # A label's settings, such as `min_visibility`, say nothing of its output.
    return [kind for kind in output_kinds if type(kind) in map(type, label_kinds)]


def is_wrong(example: Arrays, outputs: Arrays, label_kinds: Declared, output_kinds: Declared) -> bool:
    """Whether any kind that is both labelled and predicted finds the prediction plainly wrong."""
    return any(kind.is_wrong(example, outputs) for kind in to_judge(example, outputs, label_kinds, output_kinds))


_BACK_TO_FRONT = ("regions", "marks", "caption")


@dataclasses.dataclass(frozen=True)
class Overlay:
    """Make one with `of_labels` or `of_outputs`."""

    values: Arrays
    kinds: Sequence[Kind]
    are_outputs: bool

    @classmethod
    def recognised(cls, values: Mapping[str, Any]) -> "Overlay":
        """Labels or outputs of a task that declares no kinds."""
        kind, are_outputs = undeclared.to_draw(values) or (None, False)
        return cls({name: np.asarray(value) for name, value in values.items()}, [kind] if kind else [], are_outputs)

    @classmethod
    def of_labels(cls, example: Arrays, declared: Declared) -> "Overlay":
        if declared is None:
            return cls.recognised(example)
        # A task's `augment` may have turned some labels into others, which are not drawn.
        return cls(example, [kind for kind in declared if not mismatch(kind.label_fields, example)], False)

    @classmethod
    def of_outputs(cls, outputs: Arrays, declared: Declared) -> "Overlay":
        if declared is None:
            return cls.recognised(outputs)
        return cls(outputs, checked(outputs, declared), True)

    @property
    def _drawn(self) -> list[Kind]:
        return [kind for style in _BACK_TO_FRONT for kind in self.kinds if kind.style == style]

    @property
    def style(self) -> str | None:
        """That of the kind which covers most of the picture. None if there is nothing to draw."""
        return self._drawn[0].style if self._drawn else None

    @property
    def undrawn(self) -> Arrays:
        """The values that can only be shown as text."""
        if self.style is None:
            return {name: value for name, value in self.values.items() if name != "image"}
        plain = [kind for kind in self.kinds if not kind.style]
        fields = [kind.output_fields if self.are_outputs else kind.label_fields for kind in plain]
        return {name: self.values[name] for names in fields for name in names if name in self.values}

    def draw(self, canvas: Canvas) -> None:
        for kind in self._drawn:
            (kind.draw_outputs if self.are_outputs else kind.draw_labels)(canvas, self.values)


def to_json(declared: Declared) -> list[dict[str, Any]] | None:
    if declared is None:
        return None
    if not isinstance(declared, list | tuple) or not all(isinstance(kind, Kind) for kind in declared):
        raise UserError(f"A task's kinds are a tuple of instances, such as (kinds.Mask(),), not {declared!r}.")
    return [{"kind": name_of(kind), "settings": kind.stored_settings()} for kind in declared]


def describe(label_kinds: Declared, output_kinds: Declared) -> dict[str, Any]:
    """The entries that metadata holds."""
    return {"label_kinds": to_json(label_kinds), "output_kinds": to_json(output_kinds)}


# A kind's registered name and its settings.
_Stored = tuple[str, dict[str, Any]]


def _stored(entries: Any) -> list[_Stored]:
    try:
        return [(str(each["kind"]), dict(each["settings"])) for each in entries or ()]
    except (KeyError, TypeError, ValueError):
        raise UserError("metadata.json: `output_kinds` is damaged. Export the run again.") from None


def _stored_fields(name: str, settings: Mapping[str, Any]) -> list[_Stored]:
    return _stored(settings.get("fields")) if name in KINDS and issubclass(KINDS[name].part, Boxes) else []


def unregistered(metadata: Mapping[str, Any]) -> list[str]:
    """The kinds of a model's outputs, and of their fields, that a plug-in has yet to register."""
    kinds = _stored(metadata.get("output_kinds"))
    fields = [name for each in kinds for name, _ in _stored_fields(*each)]
    return [name for name, _ in kinds if name not in KINDS] + [name for name in fields if name not in FIELD_KINDS]


@dataclasses.dataclass(frozen=True)
class _UnregisteredField(FieldKind):
    def warp(self, values: np.ndarray, transform: Transform) -> np.ndarray:
        raise UserError(f"Tiles cannot move '{self.name}'. Pass --import with the file that registers its kind.")


def _restored(name: str, settings: dict[str, Any]) -> Kind:
    fields = [
        FIELD_KINDS[kind].part(**own) if kind in FIELD_KINDS else _UnregisteredField(str(own.get("name")))
        for kind, own in _stored_fields(name, settings)
    ]
    return KINDS[name].part(**({**settings, "fields": fields} if fields else settings))


def output_kinds(metadata: Mapping[str, Any]) -> Declared:
    """An export runs without its task's code, so the outputs of a kind that is not registered are plain values."""
    if metadata.get("output_kinds") is None:
        return None
    try:
        kinds = [_restored(name, settings) for name, settings in _stored(metadata["output_kinds"]) if name in KINDS]
    except TypeError as error:
        raise UserError(f"metadata.json: `output_kinds` has other settings ({error}). Export the run again.") from None
    if missing := unregistered(metadata):
        log.warning(
            "The kind '%s' is not registered, so its outputs are written as plain values, and not drawn."
            " Pass --import with the file that registers it.",
            "', '".join(missing),
        )
        claimed = {name for kind in kinds for name in kind.output_fields}
        if rest := [name for name in metadata["outputs"] if name not in claimed]:
            kinds.append(Values(rest))
    return kinds
