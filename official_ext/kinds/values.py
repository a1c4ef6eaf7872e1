"""Arrays that say nothing of where things are in the image."""

import dataclasses
from collections.abc import Sequence

from official_ext.kinds.base import Kind
from official_ext.kinds.fields import Arrays, Field
from official_ext.kinds.registry import register
from official_ext.kinds.transforms import Transform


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
