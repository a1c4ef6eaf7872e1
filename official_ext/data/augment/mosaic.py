"""Random views of an image, or of a mosaic of four, with objects that follow the pixels.

Each image is sampled once, straight into its part of the view. Matrices map (x, y, 1), and a pixel's
centre is at a half.
"""

import math
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np

from official_ext.data.augment.operations import NO_SWAPS, LabelSwaps
from official_ext.data.images import resizing
from official_ext.data.images.resizing import resize_image
from official_ext.data.sampling import Draw
from official_ext.data.source import Example
from official_ext.kinds import Declared, Flip, Instances, Projective, box_geometry, placements
from official_ext.kinds.dispatch import boxes_kind, placeless_labels

# Anything with the attributes of a BoxAugmentationConfig.
Settings = Any

_WHOLE = np.array([[0.0, 0.0, 1.0, 1.0]])
# Where each image of a mosaic has its top left corner, in its own sizes from the point where all four meet.
_QUADRANTS = ((-1, -1), (0, -1), (-1, 0), (0, 0))
_MEETING_RANGE = 0.25
# Beta(32, 32) keeps both images of a mixup about equally plain, as all their boxes count in full.
_MIXUP_BETA = 32
_GREY = np.full((3, 3), 1 / 3)
_ABOUT_GREY = np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / math.sqrt(3)


def _stretch(scale_x: float, scale_y: float, x: float, y: float) -> np.ndarray:
    return np.array([[scale_x, 0, x], [0, scale_y, y], [0, 0, 1]])


def _camera(size: Sequence[int], config: Settings, rng: np.random.Generator) -> np.ndarray:
    """From pixels about the middle of the scene to those of the view: a turn, a tilt and a shift."""
    turn, tilt_x, tilt_y, shift_x, shift_y = rng.uniform(-1, 1, 5).tolist()
    angle, tilt = math.radians(config.rotation) * turn, 2 * config.perspective
    cos, sin = math.cos(angle), math.sin(angle)
    turned = np.array([[cos, -sin, 0], [sin, cos, 0], [tilt * tilt_x / size[1], tilt * tilt_y / size[0], 1]])
    return _stretch(1, 1, size[1] * (0.5 + config.shift * shift_x), size[0] * (0.5 + config.shift * shift_y)) @ turned


def _paint(canvas: np.ndarray, image: np.ndarray, matrix: np.ndarray, bounds: np.ndarray) -> None:
    """Draws `image` within `bounds`. `matrix` maps its fractions to the canvas' pixels."""
    top, left, bottom, right = (max(0, round(edge)) for edge in bounds.tolist())
    part = canvas[top:bottom, left:right]
    if not part.size:
        return
    height, width = image.shape[:2]
    from_pixels = _stretch(1 / width, 1 / height, 0.5 / width, 0.5 / height)
    matrix = _stretch(1, 1, -left - 0.5, -top - 0.5) @ matrix @ from_pixels
    if matrix[0, 1] or matrix[2, 0] or matrix[2, 1]:
        cv2.warpPerspective(image, matrix, part.shape[1::-1], part, borderMode=cv2.BORDER_TRANSPARENT)
    else:
        # An upright image fills its bounds, and this border is four times as fast.
        cv2.warpAffine(image, matrix[:2], part.shape[1::-1], part, borderMode=cv2.BORDER_REPLICATE)


def _view(
    example: Example,
    size: Sequence[int],
    config: Settings,
    draw: Draw,
    mosaic: bool,
    swaps: LabelSwaps,
    kinds: Declared,
) -> tuple[np.ndarray, Instances, Example]:
    """The image, its objects and its placements."""
    rng, camera = draw.rng, _camera(size, config, draw.rng)
    zoom = config.scale[0] * (config.scale[1] / config.scale[0]) ** rng.random()
    tiles: list[tuple[Example, tuple[float, float]]] = [(example, (-0.5, -0.5))]
    if mosaic:
        camera = camera @ _stretch(1, 1, *rng.uniform(-_MEETING_RANGE, _MEETING_RANGE, 2) * (size[1], size[0]))
        four, first = [example, draw.partner(), draw.partner(), draw.partner()], rng.integers(4)
        tiles = [(each, _QUADRANTS[(first + place) % 4]) for place, each in enumerate(four)]
    canvas = np.empty((size[0], size[1], 3), np.uint8)
    canvas[:] = np.tile(resizing.MARGIN_COLOUR, (size[1], 1))
    kind, moved, placed = boxes_kind(kinds), [], []
    for tile, (x, y) in tiles:
        image = tile["image"]
        height, width = (zoom * side for side in resizing.place(image.shape, size)[2:])
        if image.shape[0] >= 2 * height and image.shape[1] >= 2 * width:
            # Warping samples four pixels only, so a steep reduction is made beforehand.
            image = resize_image(image, (math.ceil(height), math.ceil(width)))
        flip_x, flip_y = ((rng.random(2) < 0.5) & (config.flip_horizontal, config.flip_vertical)).tolist()
        matrix = camera @ _stretch(
            -width if flip_x else width, -height if flip_y else height, (x + flip_x) * width, (y + flip_y) * height
        )
        _paint(canvas, image, matrix, box_geometry.moved(_WHOLE, matrix)[0])
        objects, table = kind.instances(tile).warp(Projective(matrix, size)), swaps.table(Flip(flip_x, flip_y))
        moved.append(objects if table is None else objects.swap_classes(table))
        placed.append(placements.moved(tile, Projective(matrix, size)))
    objects = Instances.concatenate(moved)
    _, kept = box_geometry.visible(objects["boxes"], config.min_visibility, objects.is_crowd)
    return canvas, objects[kept].clip(), placements.joined(placed)


def recoloured(image: np.ndarray, config: Settings, rng: np.random.Generator) -> np.ndarray:
    """Turns and stretches the colours about the grey axis: one matrix, at a tenth of the cost of going through HSV."""
    hue, saturation, brightness = rng.uniform(-1, 1, 3).tolist()
    angle = 2 * math.pi * config.hue * hue
    colour = math.cos(angle) * (np.eye(3) - _GREY) + math.sin(angle) * _ABOUT_GREY
    matrix = (1 + config.brightness * brightness) * (_GREY + (1 + config.saturation * saturation) * colour)
    return cv2.transform(image, matrix)


def plain(example: Example, size: Sequence[int], kinds: Declared = None) -> Example:
    """The example letterboxed to `size`, as it is for scoring."""
    image = example["image"]
    top, left, height, width = resizing.place(image.shape, size)
    canvas = np.tile(resizing.MARGIN_COLOUR, (size[0], size[1], 1))
    canvas[top : top + height, left : left + width] = resize_image(image, (height, width))
    letterbox = Projective.into(size, top, left, height, width)
    objects = boxes_kind(kinds).instances(example).warp(letterbox)
    labels = {**placeless_labels(example, kinds, objects.arrays), **objects.arrays}
    labels |= placements.moved(example, letterbox)
    return {"image": canvas, **labels, "boxes": objects["boxes"].astype(np.float32)}


def augment(
    example: Example,
    size: Sequence[int],
    config: Settings,
    draw: Draw,
    swaps: LabelSwaps = NO_SWAPS,
    kinds: Declared = None,
) -> Example:
    """A random view of `size`. `kinds` are the task's `label_kinds`. Labels with no place stay the example's own."""
    rng, mixes = draw.rng, draw.progress < config.mosaic_until
    mosaic, mixup = (rng.random(2) < (config.mosaic, config.mixup)) & mixes
    image, objects, placed = _view(example, size, config, draw, mosaic, swaps, kinds)
    if mixup:
        other_image, others, also_placed = _view(draw.partner(), size, config, draw, mosaic, swaps, kinds)
        share = rng.beta(_MIXUP_BETA, _MIXUP_BETA)
        image = cv2.addWeighted(image, share, other_image, 1 - share, 0)
        objects = Instances.concatenate([objects, others])
        placed = placements.joined([placed, also_placed], [share, 1 - share])
    labels = {**placeless_labels(example, kinds, objects.arrays), **objects.arrays, **placed}
    return {"image": recoloured(image, config, rng), **labels}
