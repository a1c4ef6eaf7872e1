"""Arguments that several verbs take, many as one value or as several."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from official_ext.common.files import PathLike

MODES = ("train_and_eval", "train", "eval", "continuous_eval", "train_and_post_eval")

Paths = PathLike | Sequence[PathLike]
# A square's side, or a height and a width.
ImageSize = int | str | Sequence[int]
Overrides = str | Mapping[str, Any]
OverrideLayers = Overrides | Sequence[Overrides]


def as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return [value] if isinstance(value, str | os.PathLike | Mapping) else list(value)
