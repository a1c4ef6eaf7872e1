"""Settings of the shared augmentation in `data/augment.py`."""

import dataclasses

from official_ext.config.fields import Config, setting

SWAP_HORIZONTAL_HELP = "Pairs of class names that change places in a horizontal flip, as `[[left_eye, right_eye]]`."
SWAP_VERTICAL_HELP = "Pairs of class names that change places in a vertical flip."


@dataclasses.dataclass
class FlipsConfig(Config):
    """Changes that only rearrange the pixels."""

    flip_horizontal: bool = setting(True, "Mirror half of the images left to right.")
    flip_vertical: bool = setting(False, "Mirror half of the images top to bottom.")
    quarter_turns: bool = setting(False, "Turn by a random multiple of 90 degrees, as suits views from above.")
    swap_horizontal: list[list[str | int]] = setting([], SWAP_HORIZONTAL_HELP)
    swap_vertical: list[list[str | int]] = setting([], SWAP_VERTICAL_HELP)


@dataclasses.dataclass
class AugmentationConfig(FlipsConfig):
    """Random changes to training images."""

    scale: list[float] = setting([1.0, 1.0], "Least and most zoom; above 1 is a random crop.", minimum=0.05, length=2)
    shift: float = setting(0.0, "Further shift, as a share of the size: pad and crop.", minimum=0, maximum=0.5)
    rotation: float = setting(0.0, "Most degrees to turn by.", minimum=0, maximum=180)
    color: float = setting(0.0, "Most change of brightness, contrast and saturation.", minimum=0, maximum=1)
