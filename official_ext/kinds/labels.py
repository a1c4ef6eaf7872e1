"""Checks, counts and moves all of an example's labels, each by its kind."""

import functools

import numpy as np

from official_ext.common.errors import UserError
from official_ext.common.logs import log
from official_ext.kinds import undeclared
from official_ext.kinds.base import Declared
from official_ext.kinds.fields import Arrays
from official_ext.kinds.transforms import Transform

_FIX = (
    "Name its kind in the task's `label_kinds`, and pass those to the augmentation."
    " If it does not depend on where things are, its kind is kinds.Values({name!r})."
)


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


@functools.cache
def _warn_once(name: str) -> None:
    log.warning("Augmentation moves the image but not '%s', whose kind is unknown. %s", name, _FIX.format(name=name))


def _leave_unmoved(name: str, value: np.ndarray, image: np.ndarray) -> None:
    """A single number or text has no place. A map of the image's size has. Other arrays may or may not."""
    if value.ndim >= 2 and value.shape[:2] == image.shape[:2]:
        raise UserError(
            f"Augmentation cannot move '{name}', which has a value for each pixel. {_FIX.format(name=name)}"
        )
    if value.size > 1 and value.dtype.kind in "iuf":
        _warn_once(name)


def warp_labels(example: Arrays, transform: Transform, declared: Declared) -> Arrays:
    """The example with its labels moved. Its `image` is still the old one, which is the caller's to replace."""
    changed, unclaimed = dict(example), example.keys() - {"image"}
    for kind in undeclared.to_warp(example) if declared is None else declared:
        if not unclaimed.isdisjoint(fields := kind.label_fields):
            changed.update(kind.warp(example, transform))
            unclaimed -= fields.keys()
    if unclaimed and declared is not None:
        # A subclass of a shipped task may add a mask or boxes to the labels that it inherits.
        rest = {name: example[name] for name in ("image", *unclaimed)}
        return {**changed, **warp_labels(rest, transform, None)}
    for name in sorted(unclaimed):
        if np.ndim(example[name]) and transform.moves:
            _leave_unmoved(name, np.asarray(example[name]), example["image"])
    return changed
