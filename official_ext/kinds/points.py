"""A field of one or several points for each object, such as its keypoints."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from official_ext.common.errors import UserError
from official_ext.kinds import box_geometry
from official_ext.kinds.canvas import Canvas
from official_ext.kinds.fields import Field
from official_ext.kinds.instances import BOXES, FieldKind, Instances, register_field
from official_ext.kinds.transforms import Transform

# A point further than this outside 0 to 1 is in other units. Tools do let one lie a little past the edge.
_MOST_OUTSIDE = 0.5
_EXPORT_PIXELS = 1.0


@register_field("points")
@dataclasses.dataclass(frozen=True)
class Points(FieldKind):
    """(y, x) in fractions of the image, and NaN where a point is not labelled or has left the view.

    Attributes:
        count: With a number, the values are [n, count, 2]. With None, each object has one point: [n, 2].
        mirror_pairs: The indices of points that change places in a mirror image, such as the left and right eye.
        sigma: How strict its similarity is, which is COCO's object keypoint similarity (OKS). It may be a
            value for each point.
    """

    has_similarity = reads_shapes = True
    uses = ("keypoints",)

    count: int | None = None
    mirror_pairs: Sequence[Sequence[int]] = ()
    sigma: float | Sequence[float] = 0.05

    def __post_init__(self) -> None:
        object.__setattr__(self, "mirror_pairs", tuple(map(tuple, self.mirror_pairs)))
        if isinstance(self.sigma, Sequence):
            object.__setattr__(self, "sigma", tuple(self.sigma))
        listed = [index for pair in self.mirror_pairs for index in pair]
        are_pairs = all(len(pair) == 2 for pair in self.mirror_pairs) and len(set(listed)) == len(listed)
        if not (are_pairs and set(listed) <= set(range(self.count or 1))):
            raise UserError(f"The mirror_pairs of '{self.name}' must be pairs of indices below its count, each once.")

    @property
    def array(self) -> Field:
        return Field("float", ("n", 2) if self.count is None else ("n", self.count, 2))

    def _each(self, values: np.ndarray) -> np.ndarray:
        """[n, points, 2], however many there are."""
        return values.reshape(len(values), self.count or 1, values.shape[-1])[..., :2]

    def read(self, shapes: Sequence[Any], size: Sequence[float]) -> np.ndarray:
        points = np.full((len(shapes), self.count or 1, 2), np.nan, np.float32)
        for own, shape in zip(points, shapes, strict=True):
            if shape.keypoints is not None:
                if len(shape.keypoints) != len(own):
                    raise ValueError(f"an object has {len(shape.keypoints)} keypoints. Give '{self.name}' {len(own)}")
                own[:] = np.where(shape.keypoints[:, 2:] > 0, shape.keypoints[:, 1::-1] / size, np.nan)
        return points[:, 0] if self.count is None else points

    def check(self, values: np.ndarray) -> str | None:
        if (bad := values[np.abs(values - 0.5) > 0.5 + _MOST_OUTSIDE]).size:
            return f"'{self.name}' has {bad[0]:.4g}. Give y and x, in fractions of the image from 0 to 1."
        return None

    def is_labelled(self, values: np.ndarray) -> np.ndarray:
        return np.asarray(np.isfinite(self._each(values)).any(axis=(1, 2)))

    def warp(self, values: np.ndarray, transform: Transform) -> np.ndarray:
        return self._swapped(transform.points(values), transform)

    def _swapped(self, moved: np.ndarray, transform: Transform) -> np.ndarray:
        if self.mirror_pairs and transform.mirrors:
            first, second = map(list, zip(*self.mirror_pairs, strict=True))
            moved[:, first + second] = moved[:, second + first]
        return moved

    def clip(self, values: np.ndarray) -> np.ndarray:
        return np.where(((values >= 0) & (values <= 1)).all(axis=-1, keepdims=True), values, np.nan)

    def _nearness(self, offsets: np.ndarray, truth: Instances, size: Sequence[int]) -> np.ndarray:
        """From 0 to 1, for offsets [found, truth, points, 2] in fractions of the image."""
        areas = truth["area"] if "area" in truth else box_geometry.areas(truth["boxes"]) * size[0] * size[1]
        squares = np.square(offsets * np.array(size[:2], float)).sum(axis=3)
        return np.asarray(np.exp(-squares / (8 * np.square(self.sigma) * (areas[:, None] + np.spacing(1)))))

    def _similarity_to_unlabelled(self, found: Instances, truth: Instances, size: Sequence[int]) -> np.ndarray:
        return BOXES.similarity(found, truth, size)

    def similarity(self, found: Instances, truth: Instances, size: Sequence[int]) -> np.ndarray:
        """An object with no labelled point is matched by its box, so that finding it is not counted as false."""
        nearness = self._nearness(self._each(found[self.name])[:, None] - self._each(truth[self.name]), truth, size)
        labelled = np.isfinite(self._each(truth[self.name])).all(axis=2).sum(axis=1)
        oks = np.nansum(nearness, axis=2) / np.maximum(labelled, 1)
        oks[:, labelled == 0] = self._similarity_to_unlabelled(found, truth[labelled == 0], size)
        return np.asarray(oks)

    def agrees(self, expected: np.ndarray, found: np.ndarray, size: Sequence[int]) -> np.ndarray:
        one, other = (self._each(each) * size[:2] for each in (expected, found))
        return np.asarray(np.isclose(one, other, 0, _EXPORT_PIXELS, equal_nan=True).all(axis=(1, 2)))

    def draw(self, canvas: Canvas, objects: Instances) -> None:
        pen, radius = canvas.pen, max(3, max(canvas.image.size) / 120)
        for points, label in zip(self._each(objects[self.name]), objects["classes"], strict=True):
            for x, y in points[np.isfinite(points).all(axis=1), ::-1] * canvas.image.size:
                pen.ellipse((x - radius, y - radius, x + radius, y + radius), canvas.color(int(label)), "white")

    def to_json(self, value: np.ndarray, size: Sequence[int]) -> dict[str, Any]:
        """x and y in pixels, or a list of those. A point that is not known is null."""
        pixels = (value.reshape(-1, 2).astype(np.float64) * size[:2])[:, ::-1].round(2)
        points = [point.tolist() if np.isfinite(point).all() else None for point in pixels]
        return {self.name: points[0] if self.count is None else points}
