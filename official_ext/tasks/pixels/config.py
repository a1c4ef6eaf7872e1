"""The keys of every task that labels pixels."""

import dataclasses

from official_ext import config
from official_ext.config import section, setting
from official_ext.losses import PixelLossConfig


@dataclasses.dataclass
class PixelTaskConfig(config.TaskConfig):
    """What every task with masks has."""

    losses: PixelLossConfig = section(PixelLossConfig)
    ignore_label: int | None = setting(255, "The mask value that counts in neither loss nor score.")
    class_values: list[int] | None = setting(
        None, "Each class's value in the masks, in index order; null finds them.", minimum=0, maximum=65_534
    )
