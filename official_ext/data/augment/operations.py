"""Flips, crops, zoom, rotation and colour changes of one image, with labels that follow it. It needs no TensorFlow."""

import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import cv2
import numpy as np

from official_ext.data.images.resizing import SizeLimit, resize_image
from official_ext.data.source import Example
from official_ext.kinds import Affine, Crop, Declared, Flip, Resize, placements, undeclared, warp_labels

if TYPE_CHECKING:
    # Any object with their attributes will do.
    from official_ext.config.schema import AugmentationConfig, FlipsConfig

_GREY_WEIGHTS = np.array([0.299, 0.587, 0.114])


@dataclasses.dataclass(frozen=True)
class LabelSwaps:
    """The pairs of classes, by index, that change places in each flip. Those in both do so in any mirror."""

    horizontal: tuple[tuple[int, int], ...] = ()
    vertical: tuple[tuple[int, int], ...] = ()

    def table(self, flip: Flip) -> np.ndarray | None:
        """What each class becomes in `flip`; None if none changes."""
        in_both = [pair for pair in self.horizontal if {pair, pair[::-1]} & set(self.vertical)]
        pairs = [*self.horizontal * flip.horizontal, *self.vertical * flip.vertical, *in_both * flip.transpose]
        if not pairs:
            return None
        table = np.arange(np.max(pairs) + 1)
        for first, second in pairs:
            table = np.where(table == first, second, np.where(table == second, first, table))
        return table

    def apply(self, example: Example, flip: Flip, kinds: Declared = None) -> Example:
        """The example with the classes that it has after `flip`. `kinds` are the task's `label_kinds`."""
        changed = dict(example)
        if (table := self.table(flip)) is not None:
            for kind in undeclared.with_classes(example) if kinds is None else kinds:
                changed.update(kind.swap_classes(example, table))
            changed.update(placements.swap_classes(example, table))
        return changed


NO_SWAPS = LabelSwaps()


def size_limit(size: Sequence[int], config: "AugmentationConfig") -> SizeLimit:
    """The detail that the strongest zoom can show."""
    return SizeLimit(math.ceil(max(size) * max(1, *config.scale)))


def _random_flip(config: "FlipsConfig", turns: bool, rng: np.random.Generator) -> Flip:
    mirror_x, mirror_y, transpose = (pick < 0.5 for pick in rng.random(3).tolist())
    if turns and not (config.flip_horizontal or config.flip_vertical):
        transpose = mirror_x != mirror_y  # The four arrangements that are turns, not mirror images.
    mirror_x &= config.flip_horizontal or turns
    mirror_y &= config.flip_vertical or turns
    return Flip(mirror_x, mirror_y, transpose and turns)


def flipped(example: Example, flip: Flip, kinds: Declared, swaps: LabelSwaps) -> Example:
    if not (flip.horizontal or flip.vertical or flip.transpose):
        return dict(example)
    return {**swaps.apply(warp_labels(example, flip, kinds), flip, kinds), "image": flip.pixels(example["image"])}


def flip_and_turn(
    example: Example,
    config: "FlipsConfig",
    rng: np.random.Generator,
    kinds: Declared = None,
    swaps: LabelSwaps = NO_SWAPS,
) -> Example:
    """The example, mirrored and turned at random. `kinds` are the task's `label_kinds`."""
    return flipped(example, _random_flip(config, config.quarter_turns, rng), kinds, swaps)


def random_crop(
    example: Example, size: Sequence[int], fill: float, rng: np.random.Generator, kinds: Declared = None
) -> Example:
    """A random window of `size`, at the image's own resolution. Where the image is smaller, `fill` pads it."""
    shape = example["image"].shape[:2]
    if shape == tuple(size):
        return example
    top, left = (int(rng.integers(max(length - side, 0) + 1)) for length, side in zip(shape, size, strict=True))
    crop = Crop(shape, top, left, size)
    return {**warp_labels(example, crop, kinds), "image": crop.pixels(example["image"], fill)}


def _random_view(size: Sequence[int], config: "AugmentationConfig", rng: np.random.Generator) -> np.ndarray:
    """A [2, 3] map from the pixels of an image of `size` to those of its view, as (x, y)."""
    pick_zoom, pick_angle, pick_x, pick_y = rng.random(4).tolist()
    zoom = config.scale[0] * (config.scale[1] / config.scale[0]) ** pick_zoom
    angle = math.radians(config.rotation) * (2 * pick_angle - 1)
    slack = abs(zoom - 1) / 2 + config.shift
    cos, sin = zoom * math.cos(angle), zoom * math.sin(angle)
    x, y = (size[1] - 1) / 2, (size[0] - 1) / 2
    # Whole pixels, so that a shift alone does not blur.
    shift_x, shift_y = round((2 * pick_x - 1) * slack * size[1]), round((2 * pick_y - 1) * slack * size[0])
    return np.array([[cos, -sin, x - cos * x + sin * y + shift_x], [sin, cos, y - sin * x - cos * y + shift_y]])


def _shifted(image: np.ndarray, x: int, y: int) -> np.ndarray:
    padded = cv2.copyMakeBorder(image, max(y, 0), max(-y, 0), max(x, 0), max(-x, 0), cv2.BORDER_REFLECT_101)
    return padded[max(-y, 0) :, max(-x, 0) :][: image.shape[0], : image.shape[1]]


def _warped(image: np.ndarray, view: Affine) -> np.ndarray:
    size, ((cos, _, x), (sin, _, y)) = view.size, view.view.tolist()
    if (cos, sin, *image.shape[:2]) == (1, 0, *size):
        return _shifted(image, round(x), round(y))  # The same pixels, several times sooner.
    # Warping samples four pixels only, so a steep reduction is made beforehand.
    needed = [math.ceil(side * math.hypot(cos, sin)) for side in size]
    if image.shape[0] >= 2 * needed[0] or image.shape[1] >= 2 * needed[1]:
        image = resize_image(image, needed)
    matrix = view.from_pixels(image.shape)
    return np.asarray(cv2.warpAffine(image, matrix, (size[1], size[0]), borderMode=cv2.BORDER_REFLECT_101))


def jitter_color(image: np.ndarray, strength: float, rng: np.random.Generator) -> np.ndarray:
    brightness, contrast, saturation = 1 + rng.uniform(-strength, strength, 3)
    mixing = (saturation * np.eye(3) + (1 - saturation) * _GREY_WEIGHTS) * brightness * contrast
    offset = brightness * (1 - contrast) * (_GREY_WEIGHTS @ cv2.mean(image)[:3])
    return np.asarray(cv2.transform(image, np.column_stack([mixing, np.full(3, offset)])))


def stretch(example: Example, size: Sequence[int], kinds: Declared = None) -> Example:
    """The whole image at `size`, with nothing random."""
    return {**warp_labels(example, Resize(size), kinds), "image": resize_image(example["image"], size)}


def augment(
    example: Example,
    size: Sequence[int],
    config: "AugmentationConfig",
    rng: np.random.Generator,
    kinds: Declared = None,
    swaps: LabelSwaps = NO_SWAPS,
) -> Example:
    """A random view of `size`. `kinds` are the task's `label_kinds`.

    Beyond the image's edge the picture is mirrored, and has no labels.
    """
    view = Affine(_random_view(size, config, rng), size)
    changed = {**warp_labels(example, view, kinds), "image": _warped(example["image"], view)}
    if config.color:
        changed["image"] = jitter_color(changed["image"], config.color, rng)
    return flipped(changed, _random_flip(config, config.quarter_turns and size[0] == size[1], rng), kinds, swaps)
