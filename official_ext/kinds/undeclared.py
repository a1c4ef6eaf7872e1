"""The kinds of a task that declares none, and of a format 1 export. Only here is a kind guessed from a key."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from official_ext.kinds.base import Kind, Values
from official_ext.kinds.boxes.kind import Boxes
from official_ext.kinds.classes.kind import Class, MultiLabel
from official_ext.kinds.fields import mismatch
from official_ext.kinds.masks.kind import Mask

_CLASS, _MASK, _BOXES = Class(), Mask(), Boxes()
# A declaration describes what these methods give.
_DESCRIBED = {"label_kinds": {"read_data", "open_dataset"}, "output_kinds": {"postprocess", "serve"}}


def forget_inherited(task_class: type) -> None:
    """A subclass with its own labels or outputs, and no declaration, does not inherit a shipped task's.

    It may give other arrays under the same keys. Those that it leaves as they were are recognised.
    """
    own = vars(task_class)
    for attribute, methods in _DESCRIBED.items():
        inherited = getattr(task_class, attribute)
        is_shipped = isinstance(inherited, tuple) and all(kind in (_CLASS, _MASK, _BOXES) for kind in inherited)
        if is_shipped and attribute not in own and methods & own.keys():
            setattr(task_class, attribute, None)


def to_count(example: Mapping[str, Any]) -> tuple[Kind, ...]:
    for key, kind in (("label", _CLASS), ("mask", _MASK), ("classes", _BOXES)):
        if key in example and np.asarray(example[key]).dtype.kind in "iu":
            return (kind,)
    return ()


def to_warp(example: Mapping[str, Any]) -> tuple[Kind, ...]:
    found: tuple[Kind, ...] = (_MASK,) if "mask" in example else ()
    if np.ndim(example.get("boxes", ())) == 2:
        # Boxes of any other form, such as in pixels, are not ours to move.
        classes = np.zeros(len(example["boxes"]), np.int64)
        found += () if _BOXES.check({"classes": classes, **example}) else (_BOXES,)
    return found


def with_classes(example: Mapping[str, Any]) -> tuple[Kind, ...]:
    keys = {"label": _CLASS, "labels": MultiLabel(), "mask": _MASK, "classes": _BOXES}
    return tuple(kind for key, kind in keys.items() if key in example)


def to_draw(values: Mapping[str, Any]) -> tuple[Kind, bool] | None:
    """The kind of one image's labels or outputs, and whether they have the form of its outputs."""
    ranks = {name: np.ndim(value) for name, value in values.items()}
    if "mask" in ranks:
        return (_MASK, True) if ranks["mask"] == 2 and np.asarray(values["mask"]).dtype.kind in "biu" else None
    if "detection_boxes" in ranks:
        return (_BOXES, True) if ranks.get("detection_scores") == ranks.get("detection_classes") == 1 else None
    if "boxes" in ranks:
        return (_BOXES, False) if ranks.get("classes") == 1 else None
    if "probs" in ranks:
        return (_CLASS, True) if ranks["probs"] == 1 else None
    return (_CLASS, False) if ranks.get("label") == 0 else None


def to_write(outputs: Mapping[str, Any]) -> tuple[Kind, ...]:
    kind, is_output = to_draw(outputs) or (None, False)
    return (kind,) if kind and is_output else (Values(tuple(outputs)),)


def to_compare(outputs: Mapping[str, Any]) -> tuple[Kind, ...]:
    return (_BOXES,) if _BOXES.output_fields.keys() <= outputs.keys() else ()


def to_judge(example: Mapping[str, Any], outputs: Mapping[str, Any]) -> tuple[Kind, ...]:
    if np.ndim(example.get("label", ())) == 0 and np.ndim(outputs.get("probs", 0)) == 1:
        return (_CLASS,)
    labelled = [kind for kind in (_MASK, _BOXES) if not kind.check(dict(example))]
    return tuple(kind for kind in labelled if not mismatch(kind.output_fields, outputs, example["image"].shape[:2]))


def to_expect(names: Collection[str]) -> tuple[Kind, ...]:
    """From the names of a model's outputs, before it has run."""
    for key, kind in (("mask", _MASK), ("detection_boxes", _BOXES), ("probs", _CLASS)):
        if key in names:
            return (kind,)
    return (Values(tuple(names)),)
