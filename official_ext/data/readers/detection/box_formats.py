"""What a box's four numbers mean, and how to tell that a file's are not what its format says."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from official_ext.common.errors import UserError
from official_ext.common.settings import setting
from official_ext.data.readers.detection.shapes import Corners

AUTO, SIZES, CORNERS, CENTRES = "auto", "xywh", "xyxy", "cxcywh"
WORDS = {
    SIZES: "sizes (left, top, width, height)",
    CORNERS: "corners (left, top, right, bottom)",
    CENTRES: "centres (x, y, width, height)",
}
# A box that reaches further than this share of the image past its edge was not drawn there.
_OVERHANG = 0.02
_FEWEST_BOXES, _SHARE_OUTSIDE = 3, 0.25


@dataclasses.dataclass(frozen=True)
class Options:
    box_format: str = setting(
        AUTO, "What a box's four numbers are: sizes (xywh), corners (xyxy) or centres (cxcywh).", choices=(AUTO, *WORDS)
    )


def corners(values: Sequence[float], box_format: str) -> Corners:
    x, y, third, fourth = values
    if box_format == CORNERS:
        return x, y, third, fourth
    if box_format == CENTRES:
        return x - third / 2, y - fourth / 2, x + third / 2, y + fourth / 2
    return x, y, x + third, y + fourth


def refuse_if_misplaced(fractions: Sequence[Sequence[float]], expected: str, file: str, reader: str) -> None:
    """Raises UserError if many boxes leave their images as `expected`, and none does in another format."""

    def outside(box_format: str) -> int:
        found = np.array([corners(values, box_format) for values in fractions])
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
