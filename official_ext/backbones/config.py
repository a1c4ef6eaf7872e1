"""The config block of a backbone, which also declares what is needed before the network exists."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

from official_ext.backbones.pretrained import Weights
from official_ext.common.errors import UserError
from official_ext.common.registry import Registry
from official_ext.config import Choice, setting

KEY = "task.model.backbone"
BACKBONES: Registry[Any] = Registry("backbone")


@dataclasses.dataclass(frozen=True)
class Normalisation:
    """A backbone takes `(rgb - mean) / deviation`, of RGB values from 0 to 255."""

    mean: tuple[float, float, float]
    deviation: tuple[float, float, float]

    def __post_init__(self) -> None:
        if len(self.mean) != 3 or len(self.deviation) != 3 or min(self.deviation) <= 0:
            raise UserError(f"{self}: give three means and three positive deviations, for RGB values from 0 to 255.")
        for name in ("mean", "deviation"):
            object.__setattr__(self, name, tuple(map(float, getattr(self, name))))


IMAGENET = Normalisation((123.675, 116.28, 103.53), (58.395, 57.12, 57.375))


@dataclasses.dataclass(frozen=True)
class InputSizes:
    """The heights and widths that a backbone takes: the multiples of `multiple`, from `minimum` up."""

    multiple: int = 1
    minimum: int = 1

    def nearest(self, size: Sequence[int]) -> list[int]:
        least = -(-self.minimum // self.multiple)
        return [max(round(side / self.multiple), least) * self.multiple for side in size]


def frozen_level_setting() -> Any:
    return setting(
        0, "Pretrained layers up to this level stay as they are, which saves time: 1 is the stem.", minimum=0, maximum=4
    )


@dataclasses.dataclass
class BackboneConfig(Choice):
    """The base of every backbone's block. Add keys, and override the methods whose defaults do not fit.

    Attributes:
        model_keys: The keys of `task.model` that this backbone follows, through `BackboneOptions`.
    """

    registry = BACKBONES
    model_keys: ClassVar[tuple[str, ...]] = ()

    type: str = setting("", "The name of a registered backbone.")
    pretrained: str | None = setting(None, "The weights to start from, if the backbone loads any. Null is none.")

    def normalisation(self) -> Normalisation:
        return IMAGENET

    def input_sizes(self) -> InputSizes:
        return InputSizes()

    def weights(self) -> Weights | None:
        """What `pretrained` stands for. By default a backbone loads no weights, and refuses the key."""
        if Weights.named(self.pretrained):
            raise UserError(
                f"{KEY}.pretrained: there are no pretrained weights for {self.type}."
                f" Set it to null to train from scratch, or set {KEY}.type to resnet."
            )
        return None
