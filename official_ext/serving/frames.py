"""What videos, animations and files of several pages share: they are clips of frames."""

import dataclasses
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from PIL import Image


class Frame(NamedTuple):
    """A frame's place in its clip. `number` counts from 0; `time` and `duration` are in seconds."""

    number: int
    time: Fraction
    duration: Fraction


@dataclasses.dataclass(frozen=True)
class Clip:
    """An open file.

    Attributes:
        frames: Every frame that the stride picks, decoded in its turn. It ends in BadFileError if any was lost.
        rate: How many of those make a second.
        count: How many there are, if the file says.
    """

    frames: Iterator[tuple[Frame, np.ndarray | Image.Image]]
    rate: Fraction
    count: int | None


def frame_name(number: int) -> str:
    return f"{number:06d}"


def picked(count: int, stride: int) -> int:
    return -(-count // stride)


def broken_at(what: str, number: int, cause: object) -> str:
    """The message for a clip whose frame `number` cannot be had."""
    if not number:
        return f"a broken {what} ({cause}). Replace it or remove it."
    return f"a broken {what}: it stops at frame {number} ({cause}). The frames before were predicted. Replace it."
