"""An object's named keypoints, each with a score: a pose."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from official_ext.kinds.canvas import Canvas, palette
from official_ext.kinds.fields import Field
from official_ext.kinds.instances import Instances, register_field
from official_ext.kinds.points import Points
from official_ext.kinds.transforms import Transform

# A point that scores more is taken to be visible. In labels, this is the score of a hidden one.
HIDDEN = 0.5
_LEAST_DRAWN = 0.3
_EXPORT_SCORE = 0.02


def numbered(count: int) -> tuple[str, ...]:
    """The names of points that were given none."""
    return tuple(map(str, range(count)))


def _are_numbered(names: Sequence[str]) -> bool:
    return all(re.search(r"\d", name) for name in names) and len({re.sub(r"\d+", "", name) for name in names}) == 1


def places_among(own: Sequence[str], names: Sequence[str]) -> list[int]:
    """Where each of `own` is among `names`, or -1. Points go by name, or by position if they only have numbers.

    Raises ValueError if they are different sets of points.
    """
    if set(own) <= set(names) or set(names) <= set(own):
        index = {name: place for place, name in enumerate(names)}
        return [index.get(name, -1) for name in own]
    if len(own) == len(names) and (_are_numbered(own) or _are_numbered(names)):
        return list(range(len(own)))
    strange = next(name for name in own if name not in names)
    raise ValueError(
        f"its {len(own)} keypoints, such as '{strange}', are not the {len(names)} of task.keypoints.names"
        f" ({', '.join(names[:20])}). Give them the same names"
    )


@register_field("keypoints")
@dataclasses.dataclass(frozen=True)
class Keypoints(Points):
    """[n, points, 3]: y and x as in `Points`, and a score. In labels that is 1 if visible, 0.5 if hidden, or 0.

    Attributes:
        names: One for each point. They set `count`.
        skeleton: The pairs of indices that a picture joins with lines.
        can_mirror: False where points may have sides, and `mirror_pairs` are not known.
    """

    most_scored = 20

    name: str = "keypoints"
    names: Sequence[str] = ()
    skeleton: Sequence[Sequence[int]] = ()
    can_mirror: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "names", tuple(self.names))
        object.__setattr__(self, "skeleton", tuple(map(tuple, self.skeleton)))
        object.__setattr__(self, "count", len(self.names) or 1)
        super().__post_init__()

    @property
    def array(self) -> Field:
        return Field("float", ("n", len(self.names) or 1, 3))

    @property
    def score_name(self) -> str:
        return "keypoint"

    @property
    def why_not_mirrored(self) -> str | None:
        reason = "the keypoints may have sides, and neither the data nor task.keypoints.mirror_pairs pairs them all"
        return None if self.can_mirror else reason

    def read(self, shapes: Sequence[Any], size: Sequence[float]) -> np.ndarray:
        values = np.full((len(shapes), len(self.names) or 1, 3), [np.nan, np.nan, 0], np.float32)
        for own, shape in zip(values, shapes, strict=True):
            if (written := shape.keypoints) is None:
                continue
            names = shape.keypoint_names or self.names
            if not self.names or len(written) != len(names):
                raise ValueError(f"an object has {len(written)} keypoints, but {len(names)} are named. Make them agree")
            places = np.array(places_among(names, self.names))
            marked = (places >= 0) & (written[:, 2] > 0)
            scores = np.where(written[marked, 2] == 1, HIDDEN, 1)
            own[places[marked]] = np.column_stack([written[marked, 1::-1] / size, scores])
        return values

    def as_label(self, values: np.ndarray) -> np.ndarray:
        """A point that is not seen is left unlabelled."""
        seen = np.concatenate([values[..., :2], np.ones_like(values[..., 2:])], axis=-1)
        return np.where(values[..., 2:] > HIDDEN, seen, np.array([np.nan, np.nan, 0], values.dtype))

    def check(self, values: np.ndarray) -> str | None:
        return super().check(values[..., :2])

    def warp(self, values: np.ndarray, transform: Transform) -> np.ndarray:
        return self._swapped(np.concatenate([transform.points(values[..., :2]), values[..., 2:]], axis=2), transform)

    def clip(self, values: np.ndarray) -> np.ndarray:
        points = super().clip(values[..., :2])
        return np.concatenate([points, values[..., 2:] * np.isfinite(points[..., :1])], axis=2)

    def _similarity_to_unlabelled(self, found: Instances, truth: Instances, size: Sequence[int]) -> np.ndarray:
        """As in COCO: by how far the points lie outside the true box, grown to three times its sides."""
        first, last = truth["boxes"][:, None, :2].astype(float), truth["boxes"][:, None, 2:].astype(float)
        points = self._each(found[self.name])[:, None]
        outside = np.maximum(2 * first - last - points, points - (2 * last - first)).clip(0)
        return np.asarray(self._nearness(outside, truth, size).mean(axis=2))

    def agrees(self, expected: np.ndarray, found: np.ndarray, size: Sequence[int]) -> np.ndarray:
        same_scores = (np.abs(expected[..., 2] - found[..., 2]) <= _EXPORT_SCORE).all(axis=1)
        return np.asarray(super().agrees(expected, found, size) & same_scores)

    def merge(self, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Point by point, since a tile may show only one end of the object."""
        merits = values[..., 2] * (weights + (weights.max() or 1))[:, None]
        return np.asarray(values[merits.argmax(axis=0), np.arange(values.shape[1])])

    def draw(self, canvas: Canvas, objects: Instances) -> None:
        """Each point has its own colour. A hidden or unsure one is a ring."""
        pen, radius, colors = canvas.pen, max(2.5, max(canvas.image.size) / 160), palette(len(self.names) or 1).tolist()
        for values, label in zip(objects[self.name], objects["classes"], strict=True):
            places = (values[:, 1::-1] * canvas.image.size).tolist()
            is_shown = np.isfinite(values).all(axis=1) & (values[:, 2] >= _LEAST_DRAWN)
            for one, other in self.skeleton:
                if is_shown[one] and is_shown[other]:
                    pen.line([*places[one], *places[other]], canvas.color(int(label)), round(radius / 1.5))
            for index in np.flatnonzero(is_shown).tolist():
                (x, y), color = places[index], tuple(colors[index])
                fill, outline = (color, "white") if values[index, 2] > HIDDEN else (None, color)
                pen.ellipse((x - radius, y - radius, x + radius, y + radius), fill, outline)

    def to_json(self, value: np.ndarray, size: Sequence[int]) -> dict[str, Any]:
        """As in COCO's results: one list of each point's x and y in pixels, and its score."""
        rows = np.nan_to_num(value.astype(np.float64))
        return {
            self.name: np.column_stack([(rows[:, :2] * size[:2])[:, ::-1].round(2), rows[:, 2].round(4)])
            .ravel()
            .tolist()
        }
