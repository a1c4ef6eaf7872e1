"""The typed arrays that a kind is made of."""

import dataclasses
from collections.abc import Mapping
from types import EllipsisType
from typing import Literal

import numpy as np

Arrays = dict[str, np.ndarray]

UNLABELLED = -1

_DTYPE_KINDS = {"int": "iu", "float": "f", "bool": "b", "number": "biuf", "any": "biufSUO"}


@dataclasses.dataclass(frozen=True)
class Field:
    """One array of one image's labels or outputs.

    Attributes:
        shape: A number is a fixed length, and a name is one that all of the kind's fields must agree on.
            In labels, `height` and `width` are the image's. A last `...` allows any further axes.
    """

    dtype: Literal["int", "float", "bool", "number", "any"]
    shape: tuple[int | str | EllipsisType, ...] = ()
    required: bool = True

    def __str__(self) -> str:
        return f"{self.dtype} [{', '.join('...' if axis is ... else str(axis) for axis in self.shape)}]"


def mismatch(fields: Mapping[str, Field], values: Mapping[str, np.ndarray], size: tuple[int, ...] = ()) -> str | None:
    """The first way in which `values` do not fit `fields`. `size` is the image's, if they must have it."""
    lengths = {axis: (length, "the image") for axis, length in zip(("height", "width"), size, strict=False)}
    for name, field in fields.items():
        if name not in values:
            if field.required:
                return f"'{name}' is missing. Give it as {field}."
            continue
        value = np.asarray(values[name])
        shape = field.shape
        if shape[-1:] == (...,):
            shape = (*shape[:-1], *value.shape[len(shape) - 1 :])
        axes = list(zip(shape, value.shape, strict=False))
        fits = len(shape) == value.ndim and all(isinstance(axis, str) or axis == length for axis, length in axes)
        if not fits or value.dtype.kind not in _DTYPE_KINDS[field.dtype]:
            return f"'{name}' is {value.dtype} {list(value.shape)}. Give it as {field}."
        for axis, length in axes:
            if isinstance(axis, str):
                expected, origin = lengths.setdefault(axis, (length, f"'{name}'"))
                if length != expected:
                    return f"'{name}' has {axis} = {length}, but {origin} has {axis} = {expected}. Make them agree."
    return None
