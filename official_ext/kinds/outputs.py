"""Which kinds one image's outputs are written and compared by."""

from collections.abc import Mapping, Sequence
from typing import Any

from official_ext.common.errors import UserError
from official_ext.kinds import undeclared
from official_ext.kinds.base import Declared, Kind
from official_ext.kinds.fields import Arrays, mismatch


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
