"""Paints an image's shapes into a mask of classes."""

import dataclasses
import functools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np
from PIL import Image

from official_ext.common.errors import UserError
from official_ext.data.images import decoding
from official_ext.data.readers.parsers import boxes, class_names, shapes
from official_ext.data.readers.parsers.mask_decoder import MaskOptions, compact
from official_ext.data.readers.parsers.shapes import Box, GroundTruth
from official_ext.data.source import UNLABELLED, BadFileError, Example, note

BACKGROUND, FOREGROUND = "background", "foreground"
_IGNORED = ("ignore", "unlabeled", "unlabelled")
_FRACTIONS_SIDE = 256


def is_background(name: str) -> bool:
    return name.strip("_").lower() == BACKGROUND


def _is_ignored(name: str) -> bool:
    return name.strip("_").lower() in _IGNORED


def without_ignored(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(name for name in names if not _is_ignored(name))


@dataclasses.dataclass(frozen=True)
class Legend:
    """The classes of a data set's masks.

    Attributes:
        classes: Their names, in order.
        values: The mask value for each name that a shape may have.
        ground: The value of pixels that no shape covers.
    """

    classes: Sequence[str]
    values: Mapping[str, int]
    ground: int
    warnings: Sequence[str] = ()

    def knowing(self, names: Collection[str]) -> "Legend":
        """With values for those of the names that mark the background or a region with no label."""
        special = dict.fromkeys(filter(is_background, names), self.ground)
        special |= dict.fromkeys(filter(_is_ignored, names), UNLABELLED)
        return dataclasses.replace(self, values={**special, **self.values}) if special else self


def _binary_legend(objects: Sequence[str], given: Sequence[str] | None) -> Legend:
    classes = given or (BACKGROUND, objects[0] if len(objects) == 1 else FOREGROUND)
    values = class_names.indices(classes)
    if class_names.clean(classes[-1]) in objects and classes[-1] != FOREGROUND:
        return Legend(classes, values, 0)
    merged = [name for name in objects if name not in values]
    warning = (
        f"The shapes have {len(merged)} classes ({', '.join(merged[:5])}), which are all read as the foreground."
        " To tell them apart, use an experiment with several classes."
    )
    return Legend(classes, dict.fromkeys(merged, 1) | values, 0, [warning] * (len(merged) > 1))


def legend(
    names: Collection[str], given: Sequence[str] | None, options: MaskOptions, is_covered: bool = False
) -> Legend:
    """`names` are the files' classes, and `given` those of the config or the run.

    `is_covered` says that the shapes fill their images, so that a gap between them is no background.
    """
    if options.colors or options.ignore_color:
        raise UserError("task.class_colors and task.ignore_color are for mask images, and this data has shapes.")
    if options.ignore_label not in (None, 255) and (options.ignore_label != 0 or options.binary):
        raise UserError(
            f"task.ignore_label: shapes have no value {options.ignore_label}. Leave it at 255, and give a region"
            " with no label the class 'ignore'."
        )
    is_sparse = options.ignore_label == 0 or is_covered
    objects = [name for name in names if not is_background(name) and not _is_ignored(name)]
    if options.binary:
        return _binary_legend(objects, given)
    own = [name for name in names if is_background(name)][:1] or [BACKGROUND] * (not is_sparse)
    classes = given or (*own, *objects)
    values = class_names.indices(classes)
    ground = UNLABELLED if is_sparse else next((i for name, i in values.items() if is_background(name)), None)
    if ground is None:
        raise UserError(
            f"task.data.classes: none is for the pixels outside every shape. Add '{BACKGROUND}' as the first,"
            " or set task.ignore_label=0 to leave those pixels with no label."
        )
    return Legend(classes, values, ground)


def _pixels(box: Box, truth: GroundTruth, height: int, width: int) -> shapes.Bitmap:
    shape = box if box.has_region else shapes.rectangle(box.name, box.corners)
    if shape.bitmaps:
        return shape.bitmaps[0]
    # Filled within their box, as stored runs' masks were. That may round a pixel on the edge the other way.
    rings = [ring for ring in shapes.pixel_rings(shape, truth, height, width) if len(ring) > 2]
    corners = np.reshape(shapes.bounds(np.concatenate([np.empty((0, 2)), *rings])), (2, 2))
    start = np.floor(corners[0]).clip(0, (width, height)).astype(int)
    across, down = (np.ceil(corners[1]).clip(0, (width, height)).astype(int) - start).tolist()
    patch = shapes.fill([ring - start for ring in rings if across and down], down, across)
    return shapes.Bitmap(patch.pixels, patch.left + int(start[0]), patch.top + int(start[1]))


def _paint(truth: GroundTruth, key: Legend, height: int, width: int) -> np.ndarray:
    # A box says that an object is somewhere in it, so its pixels are neither that class nor background.
    bare = [box for box in truth.boxes if not box.has_region]
    drawn = [box for box in truth.boxes if box.has_region]
    note("boxes with no outline, whose pixels have no label", len(bare))
    note("rectangles, filled", sum(not shape.form for shape in drawn))
    values = [key.ground, *[UNLABELLED] * len(bare), *(key.values[shape.name] for shape in drawn)]
    mask = np.full((height, width), key.ground, compact(np.array(values)).dtype)
    painted = []
    for box, value in zip([*bare, *drawn], values[1:], strict=True):
        patch = _pixels(box, truth, height, width)
        top, left = max(patch.top, 0), max(patch.left, 0)
        pixels = patch.pixels[top - patch.top :, left - patch.left :][: max(height - top, 0), : max(width - left, 0)]
        window = mask[top : top + pixels.shape[0], left : left + pixels.shape[1]]
        window[pixels] = value
        note("shapes that cover no pixel, dropped", not pixels.any())
        if value != UNLABELLED and pixels.any():
            painted.append((window, pixels, value))
    note("shapes hidden by later ones", sum(not (window[pixels] == value).any() for window, pixels, value in painted))
    return mask


def covered_share(truth: GroundTruth) -> float:
    """How much of an image its shapes cover, without opening it; 0 if that cannot be told."""
    width, height = map(round, truth.size or (_FRACTIONS_SIDE * truth.in_fractions,) * 2)
    if not (min(width, height) > 0 and width * height <= decoding.MAX_PIXELS):
        return 0
    drawn = dataclasses.replace(truth, boxes=[box for box in truth.boxes if box.has_region])
    return float(_paint(drawn, Legend((), {box.name: 1 for box in drawn.boxes}, 0), height, width).mean())


def classes_in(truth: GroundTruth, key: Legend) -> list[int]:
    """The classes that the mask is likely to have, without painting it."""
    values = (key.values.get(box.name, UNLABELLED) for box in truth.boxes if box.has_region)
    return sorted({key.ground, *values} - {UNLABELLED})


def example(data: bytes, name: str, truth: GroundTruth, key: Legend) -> Example:
    """An encoded image and its shapes as an example. Later shapes cover earlier ones."""
    key = key.knowing({box.name for box in truth.boxes})
    boxes.require_known(truth, key.values)
    image, orientation = decoding.decode_oriented(data, name)
    size = image.shape[1], image.shape[0]
    boxes.checked_corners(truth, name)
    paint = functools.partial(_paint, truth, key)
    if truth.boxes and boxes.is_on_stored_pixels(truth, size, orientation, name):
        return {"image": image, "mask": decoding.turn_upright(paint(*size), orientation)}
    if not truth.boxes or truth.in_fractions or truth.size in (None, size):
        return {"image": image, "mask": paint(*size[::-1])}
    assert truth.size
    if truth.size[0] * truth.size[1] > decoding.MAX_PIXELS:
        raise BadFileError(
            truth.file, f"gives {name} more than the limit of {decoding.MAX_PIXELS:,} pixels. Correct it."
        )
    drawn = paint(round(truth.size[1]), round(truth.size[0]))
    resized = Image.fromarray(drawn.astype(np.int32)).resize(size, Image.Resampling.NEAREST)
    return {"image": image, "mask": np.asarray(resized).astype(drawn.dtype)}


def regions_by_class(mask: np.ndarray | None, classes: Sequence[str]) -> Iterator[tuple[int, np.ndarray]]:
    """Each class's pixels. A background is what no shape covers."""
    background = next((label for label, name in enumerate(classes) if is_background(name)), None)
    if mask is not None:
        labels = np.flatnonzero(np.bincount(mask[mask >= 0])).tolist()
        yield from ((label, mask == label) for label in labels if label != background)
