"""Geometric and colour augmentation of an image, with its mask if it has one."""

import dataclasses
import math
from collections.abc import Sequence

import cv2
import numpy as np

from official_ext.config import Config, setting
from official_ext.data.resizing import SizeLimit, resize_image
from official_ext.data.source import UNLABELLED, Example, is_photograph

_GREY_WEIGHTS = np.array([0.299, 0.587, 0.114])


@dataclasses.dataclass
class FlipsConfig(Config):
    """Changes that only rearrange the pixels."""

    flip_horizontal: bool = setting(True, "Mirror half of the images left to right.")
    flip_vertical: bool = setting(False, "Mirror half of the images top to bottom.")
    quarter_turns: bool = setting(False, "Turn by a random multiple of 90 degrees, as suits views from above.")


@dataclasses.dataclass
class AugmentationConfig(FlipsConfig):
    """Random changes to training images."""

    scale: list[float] = setting([1.0, 1.0], "Least and most zoom; above 1 is a random crop.", minimum=0.05, length=2)
    shift: float = setting(0.0, "Further shift, as a share of the size: pad and crop.", minimum=0, maximum=0.5)
    rotation: float = setting(0.0, "Most degrees to turn by.", minimum=0, maximum=180)
    color: float = setting(0.0, "Most change of brightness, contrast and saturation.", minimum=0, maximum=1)


def size_limit(size: Sequence[int], config: AugmentationConfig) -> SizeLimit:
    """The detail that the strongest zoom can show."""
    return SizeLimit(math.ceil(max(size) * max(1, *config.scale)))


def _mirrored(pixels: np.ndarray) -> np.ndarray:
    # NumPy copies a mirrored photograph three bytes at a time, which is 40 times slower.
    return np.asarray(cv2.flip(pixels, 1)) if is_photograph(pixels) else pixels[:, ::-1]


def flip_and_turn(example: Example, config: FlipsConfig, rng: np.random.Generator) -> Example:
    mirror_x, mirror_y, transpose = (pick < 0.5 for pick in rng.random(3).tolist())
    if config.quarter_turns and not (config.flip_horizontal or config.flip_vertical):
        transpose = mirror_x != mirror_y  # The four arrangements that are turns, not mirror images.
    mirror_x &= config.flip_horizontal or config.quarter_turns
    mirror_y &= config.flip_vertical or config.quarter_turns
    changed = dict(example)
    for key in example.keys() & {"image", "mask"}:
        flipped = _mirrored(example[key]) if mirror_x else example[key]
        flipped = flipped[::-1] if mirror_y else flipped
        changed[key] = flipped.swapaxes(0, 1) if transpose and config.quarter_turns else flipped
    return changed


def _random_view(size: Sequence[int], config: AugmentationConfig, rng: np.random.Generator) -> np.ndarray:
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


def _from_source(view: np.ndarray, source: Sequence[int], size: Sequence[int]) -> np.ndarray:
    """`view`, preceded by the stretch from `source` to `size`."""
    x, y = size[1] / source[1], size[0] / source[0]
    return view @ np.array([[x, 0, (x - 1) / 2], [0, y, (y - 1) / 2], [0, 0, 1]])


def _shifted(image: np.ndarray, x: int, y: int) -> np.ndarray:
    padded = cv2.copyMakeBorder(image, max(y, 0), max(-y, 0), max(x, 0), max(-x, 0), cv2.BORDER_REFLECT_101)
    return padded[max(-y, 0) :, max(-x, 0) :][: image.shape[0], : image.shape[1]]


def _warped(image: np.ndarray, view: np.ndarray, size: Sequence[int]) -> np.ndarray:
    (cos, _, x), (sin, _, y) = view.tolist()
    if (cos, sin, *image.shape[:2]) == (1, 0, *size):
        return _shifted(image, round(x), round(y))  # The same pixels, several times sooner.
    # Warping samples four pixels only, so a steep reduction is made beforehand.
    needed = [math.ceil(side * math.hypot(cos, sin)) for side in size]
    if image.shape[0] >= 2 * needed[0] or image.shape[1] >= 2 * needed[1]:
        image = resize_image(image, needed)
    matrix = _from_source(view, image.shape, size)
    return np.asarray(cv2.warpAffine(image, matrix, (size[1], size[0]), borderMode=cv2.BORDER_REFLECT_101))


def jitter_color(image: np.ndarray, strength: float, rng: np.random.Generator) -> np.ndarray:
    brightness, contrast, saturation = 1 + rng.uniform(-strength, strength, 3)
    mixing = (saturation * np.eye(3) + (1 - saturation) * _GREY_WEIGHTS) * brightness * contrast
    offset = brightness * (1 - contrast) * (_GREY_WEIGHTS @ cv2.mean(image)[:3])
    return np.asarray(cv2.transform(image, np.column_stack([mixing, np.full(3, offset)])))


def augment(example: Example, size: Sequence[int], config: AugmentationConfig, rng: np.random.Generator) -> Example:
    """A random view of `size`. Beyond the image's edge the picture is mirrored, and the mask is UNLABELLED."""
    view, target = _random_view(size, config, rng), (size[1], size[0])
    changed = {**example, "image": _warped(example["image"], view, size)}
    if "mask" in example:
        mask = example["mask"]
        # OpenCV does not warp int32; float32 holds every 16-bit label exactly.
        source = mask if mask.dtype == np.int16 else mask.astype(np.float32)
        matrix = _from_source(view, mask.shape, size)
        warped = cv2.warpAffine(source, matrix, target, flags=cv2.INTER_NEAREST, borderValue=UNLABELLED)
        changed["mask"] = warped.astype(mask.dtype, copy=False)
    if config.color:
        changed["image"] = jitter_color(changed["image"], config.color, rng)
    return flip_and_turn(changed, config if size[0] == size[1] else config.replace(quarter_turns=False), rng)
