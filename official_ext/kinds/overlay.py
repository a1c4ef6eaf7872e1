"""One image's labels or outputs, ready to be drawn by their kinds."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from official_ext.kinds import outputs as output_kinds
from official_ext.kinds import undeclared
from official_ext.kinds.base import Declared, Kind
from official_ext.kinds.canvas import Canvas
from official_ext.kinds.fields import Arrays, mismatch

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
        return cls(outputs, output_kinds.checked(outputs, declared), True)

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
