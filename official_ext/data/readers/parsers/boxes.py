"""Boxes from an image's objects: what their four numbers mean, the checks that all formats share, and the example."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from official_ext.common.errors import UserError
from official_ext.common.registry import AUTO
from official_ext.common.settings import setting
from official_ext.data.images import decoding
from official_ext.data.readers.parsers import class_names, shapes
from official_ext.data.readers.parsers.shapes import Box, GroundTruth
from official_ext.data.source import BadFileError, Example, grouped, note
from official_ext.kinds import FieldKind, Flip
from official_ext.kinds.oriented_boxes import FOUR_CORNERS

SIZES, CORNERS, CENTRES = "xywh", "xyxy", "cxcywh"
WORDS = {
    SIZES: "sizes (left, top, width, height)",
    CORNERS: "corners (left, top, right, bottom)",
    CENTRES: "centres (x, y, width, height)",
}
# A box that reaches further than this share of the image past its edge was not drawn there.
_OVERHANG = 0.02
_FEWEST_BOXES, _SHARE_OUTSIDE = 3, 0.25
# In pixels: an overhang smaller than this is a rounded decimal, not worth a mention.
_ROUNDING = 0.01
# A fraction further than this outside 0 to 1 is not a slip of the mouse.
_FRACTION_SLACK = 0.5
# Resizing rounds the sides, which alters the proportions by up to this much.
_PROPORTION_SLACK = 0.02
_ROTATED = "rotated boxes"
_AS_BOXES, _UNUSED_KEYPOINTS = " read as the boxes around them", "boxes whose keypoints were passed over"
_LACKING = "objects with no "
# A box around keypoints reaches beyond them by this share of their extent; and at least by this share of the image.
_MARGIN, _LEAST_MARGIN = 0.1, 0.02


@dataclasses.dataclass(frozen=True)
class Options:
    box_format: str = setting(
        AUTO, "What a box's four numbers are: sizes (xywh), corners (xyxy) or centres (cxcywh).", choices=(AUTO, *WORDS)
    )


def corners_of(values: Sequence[float], box_format: str) -> shapes.Corners:
    x, y, third, fourth = values
    if box_format == CORNERS:
        return x, y, third, fourth
    if box_format == CENTRES:
        return x - third / 2, y - fourth / 2, x + third / 2, y + fourth / 2
    return x, y, x + third, y + fourth


def refuse_if_misplaced(fractions: Sequence[Sequence[float]], expected: str, file: str, reader: str) -> None:
    """Raises UserError if many boxes leave their images as `expected`, and none does in another format."""

    def outside(box_format: str) -> int:
        found = np.array([corners_of(values, box_format) for values in fractions])
        is_wrong = (np.abs(found - 0.5) > 0.5 + _OVERHANG).any(axis=1) | (found[:, 2:] <= found[:, :2]).any(axis=1)
        return int(is_wrong.sum())

    fractions = [values for values in fractions if min(values[2:]) > 0]
    if len(fractions) < _FEWEST_BOXES or (count := outside(expected)) < _SHARE_OUTSIDE * len(fractions):
        return
    # Boxes that a crop has cut also leave their images, so one alone is evidence of nothing but corners.
    others = [name for name in WORDS if name != expected and (name == CORNERS or count >= _FEWEST_BOXES)]
    if fitting := next((name for name in others if not outside(name)), None):
        raise UserError(
            f"{file}: read as {WORDS[expected]}, {count} of {len(fractions)} boxes leave their images, but as"
            f" {WORDS[fitting]} all fit. Say which they are with --params_override=task.data.format={reader},"
            f"task.data.format.box_format={fitting} (or {expected})."
        )


def _outline_key(box: Box) -> tuple[int, ...]:
    return tuple(hash(each.tobytes()) for each in (*box.polygons, *(patch.pixels for patch in box.bitmaps)))


def _whole_objects(drawn: Sequence[Box], uses_outlines: bool = False) -> list[Box]:
    """Joins the parts of each object, and reads once what is listed twice."""
    groups = grouped(((box.name, box.group) if box.group else index, box) for index, box in enumerate(drawn))
    found: list[Box] = []
    for parts in groups.values():
        forms = [part.form for part in parts if part.form]
        # Two boxes are two objects, whatever their group stands for.
        if len(parts) == 1 or len(parts) - len(forms) > 1:
            found += parts
        else:
            note("groups of shapes read as one object")
            corners = shapes.bounds(np.reshape([part.corners for part in parts], (-1, 2)))
            # A rectangle in a group with an outline is its box, and no piece of it.
            pieces = [part for part in parts if part.form and part.has_region] or parts
            polygons = tuple(ring for part in pieces for ring in part.polygons)
            bitmaps = tuple(pixels for part in parts for pixels in part.bitmaps)
            posed = next((part for part in parts if part.keypoints is not None), parts[0])
            whole = Box(parts[0].name, corners, polygons=polygons, bitmaps=bitmaps, keypoints=posed.keypoints)
            forms = [form for form in forms if form != shapes.SKELETONS] or [""]
            form = next((form for form in forms if form != _ROTATED), forms[0])
            found.append(dataclasses.replace(whole, form=form, keypoint_names=posed.keypoint_names))
    # No model can find one object twice, so a second copy would count as a miss.
    distinct: dict[object, Box] = {}
    for box in found:
        distinct.setdefault((box.name, *box.corners, box.is_crowd, uses_outlines and _outline_key(box)), box)
    note("boxes listed twice, read once", len(found) - len(distinct))
    return list(distinct.values())


def _holds(box: Box) -> set[str]:
    """What was drawn besides an upright box, in the words of `FieldKind.uses`."""
    drawn = {"angle": box.form == _ROTATED, "outline": box.form not in ("", _ROTATED, shapes.SKELETONS)}
    return {what for what, is_drawn in {**drawn, "keypoints": box.keypoints is not None}.items() if is_drawn}


def _note_unused(drawn: Sequence[Box], fields: Sequence[FieldKind]) -> None:
    kept = {what for field in fields for what in field.uses[:1]}
    for box in drawn:
        unused = _holds(box) - kept
        note(_UNUSED_KEYPOINTS, "keypoints" in unused)
        if unused & {"angle", "outline"} and "outline" not in kept:
            is_four_cornered = box.form == "polygons" and [len(ring) for ring in box.polygons] == [4]
            form = FOUR_CORNERS if is_four_cornered else box.form
            note(form + _AS_BOXES, form != FOUR_CORNERS or "angle" not in kept)


def unused_labels(notes: Mapping[str, int]) -> dict[str, str]:
    """From a split's notes: what its labels hold and the task does not use, each with the experiment that does."""
    forms = {what.removesuffix(_AS_BOXES): count for what, count in notes.items() if what.endswith(_AS_BOXES)}
    rotated, four_cornered = forms.pop(_ROTATED, 0), forms.pop(FOUR_CORNERS, 0)
    # Four corners are how YOLO and DOTA write a rotated box, but also the simplest of a set of outlines.
    are_outlines = sum(forms.values()) > four_cornered
    found = {
        ("outlines", "segment_instances"): are_outlines,
        ("rotated boxes", "detect_oriented"): rotated or (four_cornered and not are_outlines),
        ("keypoints", "detect_keypoints"): notes.get(_UNUSED_KEYPOINTS)
        or notes.get(shapes.NO_REGION.format("skeleton")),
    }
    return dict(pair for pair, is_held in found.items() if is_held)


def lacking_labels(notes: Mapping[str, int], objects: int) -> list[str]:
    """From a split's notes: what the task needs, and none of its `objects` has."""
    lacks = {what.removeprefix(_LACKING): count for what, count in notes.items() if what.startswith(_LACKING)}
    return [what for what, count in lacks.items() if count >= objects]


def require_known(truth: GroundTruth, index: Mapping[str, int]) -> None:
    for box in truth.boxes:
        if box.name not in index:
            raise BadFileError(truth.file, class_names.unknown(box.name, index))


def checked_corners(truth: GroundTruth, image_name: str) -> np.ndarray:
    """The corners as written, [boxes, 4]."""
    corners = np.array([box.corners for box in truth.boxes], np.float64).reshape(-1, 4)
    wrong = ~np.isfinite(corners).all(axis=1) | (corners[:, 2:] < corners[:, :2]).any(axis=1)
    if wrong.any():
        raise BadFileError(
            truth.file,
            f"the box {corners[wrong][0].tolist()} (left, top, right, bottom) of {image_name} has a "
            "negative size or is not finite. Correct it.",
        )
    if not len(corners):
        return corners
    if truth.in_fractions and np.abs(corners - 0.5).max() > 0.5 + _FRACTION_SLACK:
        raise BadFileError(truth.file, "has boxes far outside 0 to 1. Divide pixel values by the image's size.")
    if not truth.in_fractions and corners.max() <= 1 and (corners % 1).any():
        message = f"the boxes of {image_name} are all within one pixel. Give them in pixels, not as fractions."
        raise BadFileError(truth.file, message)
    return corners


def is_on_stored_pixels(truth: GroundTruth, size: tuple[int, int], orientation: int, image_name: str) -> bool:
    """Whether the labels were drawn before the image was turned upright to `size`. Refuses any other size."""
    if truth.size is None or truth.size == size:
        return False
    if truth.size == size[::-1] and decoding.TURNS[orientation][0]:
        note("images whose boxes were turned upright with them")
        return True
    stretch = truth.size[0] * size[1] / (truth.size[1] * size[0]) if truth.may_be_resized else 0
    if not truth.in_fractions and abs(stretch - 1) > _PROPORTION_SLACK:
        raise BadFileError(
            truth.file,
            f"says that {image_name} is {truth.size[0]:g} x {truth.size[1]:g}, but it is {size[0]} x "
            f"{size[1]}. If the image was resized or turned, do the same to its boxes; "
            "then correct the size.",
        )
    return False


def _upright_fractions(points: np.ndarray, truth: GroundTruth, size: tuple[int, int], orientation: int) -> np.ndarray:
    """[..., 2] x and y as the file has them, as fractions of the image. `orientation` is 1 unless they need turning."""
    swap, flip_rows, flip_columns = decoding.TURNS[orientation]
    fractions = points if truth.in_fractions else points / np.array(truth.size or size)
    fractions = fractions[..., ::-1] if swap else fractions
    return np.where([flip_columns, flip_rows], 1 - fractions, fractions)


def classes_in(truth: GroundTruth, index: Mapping[str, int]) -> list[int]:
    return [index[box.name] for box in truth.boxes if box.name in index and not box.is_crowd]


def _with_margins(fractions: np.ndarray, drawn: Sequence[Box], size: tuple[int, int]) -> np.ndarray:
    """The boxes [n, 4], where those around bare keypoints are grown. Points in a line have no area of their own."""
    is_bare = np.array([box.form == shapes.SKELETONS for box in drawn], bool)
    note("objects with keypoints alone, given a box around them", is_bare.sum())
    extents = ((fractions[is_bare, 2:] - fractions[is_bare, :2]) * size).max(axis=1, keepdims=True)
    margins = np.maximum(_MARGIN * extents, _LEAST_MARGIN * max(size)) / size
    grown = fractions.copy()
    grown[is_bare] = (fractions[is_bare] + np.hstack([-margins, margins])).clip(0, 1)
    return grown


def _scaled(box: Box, width: float, height: float) -> Box:
    left, top, right, bottom = box.corners
    corners = left * width, top * height, right * width, bottom * height
    return dataclasses.replace(box, corners=corners, polygons=tuple(ring * (width, height) for ring in box.polygons))


def _read_field(
    field: FieldKind, truth: GroundTruth, size: tuple[int, int], orientation: int, kept: np.ndarray
) -> np.ndarray:
    """A further field's value for each of the `kept` objects, in the upright image."""
    width, height = (1, 1) if truth.in_fractions else truth.size or size
    try:
        drawn = truth.boxes
        if field.reads_pixels and drawn:
            width, height = (max(1, round(side)) for side in truth.size or size)
            shapes.check_mask_size(height, width)
            drawn = [shapes.filled(box, truth, height, width) for box in drawn]
        elif "angle" in field.uses and truth.in_fractions:  # A right angle is one only in pixels.
            width, height = size[::-1] if decoding.TURNS[orientation][0] else size
            drawn = [_scaled(box, width, height) for box in drawn]
        values = field.read(drawn, (height, width))
    except ValueError as error:
        raise BadFileError(truth.file, f"{error}.") from None
    is_drawn = np.array([not field.uses or bool(_holds(box).intersection(field.uses)) for box in truth.boxes], bool)
    note(_LACKING + next(iter(field.uses), field.name), (kept & ~(is_drawn & field.is_labelled(values))).sum())
    swap, flip_rows, flip_columns = decoding.TURNS[orientation]
    return field.warp(values[kept], Flip(flip_rows, flip_columns, True) if swap else Flip(flip_columns, flip_rows))


def example(
    data: bytes, name: str, truth: GroundTruth, index: Mapping[str, int], fields: Sequence[FieldKind] = ()
) -> Example:
    """An encoded image and its objects as an example, with further `fields`. `index` numbers the class names."""
    require_known(truth, index)
    _note_unused(truth.boxes, fields)
    uses_outlines = any("outline" in field.uses for field in fields)
    truth = dataclasses.replace(truth, boxes=_whole_objects(truth.boxes, uses_outlines))
    image, orientation = decoding.decode_oriented(data, name)
    height, width = image.shape[:2]
    corners = checked_corners(truth, name).reshape(-1, 2, 2)
    if not (len(corners) and is_on_stored_pixels(truth, (width, height), orientation, name)):
        orientation = 1
    written = np.sort(_upright_fractions(corners, truth, (width, height), orientation), axis=1).reshape(-1, 4)
    written = _with_margins(written, truth.boxes, (width, height))
    clipped = written.clip(0, 1)
    boxes = clipped[:, [1, 0, 3, 2]].astype(np.float32)
    kept = np.asarray((boxes[:, 2:] > boxes[:, :2]).all(axis=1))
    had_area = (written[:, 2:] > written[:, :2]).all(axis=1)
    overhang = np.abs(written - clipped) * [width, height, width, height]
    note("boxes with no area, dropped", (~had_area).sum())
    note("boxes outside the image, dropped", (had_area & ~kept).sum())
    note("boxes clipped to the image", (kept & (overhang > _ROUNDING).any(axis=1)).sum())
    measured = (clipped[:, 2:] - clipped[:, :2]).prod(axis=1) * width * height
    areas = [box.area if box.area and box.area > 0 else area for box, area in zip(truth.boxes, measured, strict=True)]
    return {
        "image": image,
        "boxes": boxes[kept],
        "classes": np.array([index[box.name] for box in truth.boxes], np.int64)[kept],
        "is_crowd": np.array([box.is_crowd for box in truth.boxes], bool)[kept],
        "area": np.array(areas, np.float32)[kept],
        **{field.name: _read_field(field, truth, (width, height), orientation, kept) for field in fields},
    }
