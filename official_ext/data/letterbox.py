"""Where an image lies in a model's input when it keeps its shape."""

from collections.abc import Sequence
from typing import Any

import numpy as np

# ImageNet's mean.
MARGIN_COLOUR = np.array([124, 116, 104], np.uint8)


def place(image_size: Any, size: Sequence[int], ops: Any = np) -> tuple[Any, Any, Any, Any]:
    """The top, left, height and width of an image within an input of `size`.

    `ops` is `np` or `tf`. Only whole numbers are used, so that every runtime rounds alike.
    """
    height, width = image_size[0], image_size[1]
    inner_height = ops.maximum(ops.minimum((height * size[1] + width // 2) // width, size[0]), 1)
    inner_width = ops.maximum(ops.minimum((width * size[0] + height // 2) // height, size[1]), 1)
    return (size[0] - inner_height) // 2, (size[1] - inner_width) // 2, inner_height, inner_width


def boxes_in(boxes: np.ndarray, image_size: Sequence[int], size: Sequence[int]) -> np.ndarray:
    """Boxes in fractions of an image, as boxes in the input's pixels."""
    top, left, height, width = place(image_size, size)
    return boxes * np.array([height, width, height, width]) + np.array([top, left, top, left])
