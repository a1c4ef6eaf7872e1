"""Resizing and letterboxing in NumPy, for the cache and for augmentation."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

import cv2
import numpy as np

from official_ext.data.source import Example
from official_ext.kinds import Declared, Resize, warp_labels
from official_ext.kinds.transforms import resize_mask as resize_mask

# ImageNet's mean.
MARGIN_COLOUR = np.array([124, 116, 104], np.uint8)


def resize_image(image: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Resizes to (height, width): by area where that at least halves a side, else bilinearly."""
    height, width = int(size[0]), int(size[1])
    if image.shape[:2] == (height, width):
        return image
    steep = image.shape[0] >= 2 * height or image.shape[1] >= 2 * width
    resized = cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA if steep else cv2.INTER_LINEAR)
    return resized.reshape(height, width, *image.shape[2:])


def enlarge_bicubic(image: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Enlarges each side that is shorter than in (height, width), and leaves a longer one as it is."""
    height, width = max(image.shape[0], size[0]), max(image.shape[1], size[1])
    if image.shape[:2] == (height, width):
        return image
    return cv2.resize(image, (width, height), interpolation=cv2.INTER_CUBIC).reshape(height, width, *image.shape[2:])


@dataclasses.dataclass(frozen=True)
class SizeLimit:
    """The most detail that a task's training can use. Larger training images are cached at this size."""

    pixels: int
    side: Literal["shortest", "longest"] = "shortest"

    def _scale(self, size: Sequence[int]) -> float:
        return self.pixels / (min(size) if self.side == "shortest" else max(size))

    def shrinks(self, size: Sequence[int]) -> bool:
        return self._scale(size) < 1

    def apply(self, example: Example, kinds: Declared = None) -> Example:
        if not self.shrinks(shape := example["image"].shape[:2]):
            return example
        size = [max(1, round(length * self._scale(shape))) for length in shape]
        return {**warp_labels(example, Resize(size), kinds), "image": resize_image(example["image"], size)}


def place(image_size: Any, size: Sequence[int], ops: Any = np) -> tuple[Any, Any, Any, Any]:
    """The top, left, height and width of a letterboxed image within an input of `size`.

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
