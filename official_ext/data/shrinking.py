"""Warns of an image that a trained model shrinks much more than it did any image in training."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from official_ext.kinds import Kind
from official_ext.kinds.tiler import LEAST_SIZE, MOST_SIZE, why_not

_MOST_FACTOR = 2


def warning(image_size: Sequence[int], kinds: Sequence[Kind], metadata: Mapping[str, Any]) -> str | None:
    """For a model that takes images whole, and has outputs of those `kinds`. `metadata` is as in its export."""
    if not (input_size := metadata["network_input_size"]) or why_not(kinds):
        return None
    try:
        train = metadata["data"]["splits"]["train"]
        largest = int(max(train["heights"])), int(max(train["widths"]))
    except (KeyError, TypeError, ValueError):  # Its task read its own data.
        largest = input_size[0], input_size[1]
    pixels = math.prod(image_size[:2])
    if pixels < _MOST_FACTOR**2 * max(math.prod(largest), math.prod(input_size[:2])):
        return None
    return (
        f"is {image_size[0]} x {image_size[1]}, and is shrunk {math.sqrt(pixels / math.prod(input_size[:2])):.1f} times"
        f" to the model's input. The training images were at most {largest[0]} x {largest[1]}. If its objects span as"
        f" many pixels as theirs, they are lost: pass --tile_size={min(max(*largest, LEAST_SIZE), MOST_SIZE)}."
    )
