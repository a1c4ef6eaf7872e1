"""A mask's regions as run lengths and as polygons. Both keep every pixel, and so every hole."""

from collections.abc import Iterator, Sequence

import cv2
import numpy as np
from scipy import spatial

from official_ext.data.readers.detection import painting, shapes

_BRUSH_LENGTH_BITS = (3, 4, 8, 16)


def by_class(mask: np.ndarray, classes: Sequence[str]) -> Iterator[tuple[int, np.ndarray]]:
    """Each class's pixels. A background is what no shape covers."""
    background = next((label for label, name in enumerate(classes) if painting.is_background(name)), None)
    for label in np.flatnonzero(np.bincount(mask[mask >= 0])).tolist():
        if label != background:
            yield label, mask == label


def run_lengths(pixels: np.ndarray) -> np.ndarray:
    """Row by row, in turns, starting with a run outside the region."""
    changes = np.flatnonzero(np.diff(pixels.ravel(), prepend=False))
    return np.diff(changes, prepend=0, append=pixels.size)


def _bits(values: np.ndarray | int, count: int) -> np.ndarray:
    return (np.reshape(values, (-1, 1)) >> np.arange(count)[::-1] & 1).astype(np.uint8)


def brush(pixels: np.ndarray) -> list[int]:
    """Label Studio's encoding of a canvas's RGBA bytes, here all in blocks that repeat one value."""
    lengths, longest = 4 * run_lengths(pixels), 1 << _BRUSH_LENGTH_BITS[-1]
    counts = -(-lengths // longest)
    blocks = np.full(counts.sum(), longest)
    blocks[(counts.cumsum() - 1)[counts > 0]] = (lengths[counts > 0] - 1) % longest + 1
    values = np.repeat(np.arange(len(lengths)) % 2 * 255, counts)
    header = [_bits(4 * pixels.size, 32), _bits(8 - 1, 5), _bits(np.subtract(_BRUSH_LENGTH_BITS, 1), 4)]
    # One bit says that the block repeats, and two pick the last of the widths for its length.
    body = np.hstack([np.ones((len(blocks), 3), np.uint8), _bits(blocks - 1, _BRUSH_LENGTH_BITS[-1]), _bits(values, 8)])
    return list(np.packbits(np.concatenate([part.ravel() for part in (*header, body)])).tobytes())


def _corners(contour: np.ndarray) -> np.ndarray:
    points = (contour[:, 0] + 1) // 2
    return points[(points != np.roll(points, 1, axis=0)).any(axis=1)]


def _with_holes(outer: np.ndarray, holes: Sequence[np.ndarray]) -> np.ndarray:
    """One outline, which goes from its nearest corner to each hole, round it and back the same way."""
    if not holes:
        return outer
    _, nearest = spatial.KDTree(outer).query([hole[0] for hole in holes])
    detours = [np.vstack([outer[place], hole, hole[0]]) for place, hole in zip(nearest, holes, strict=True)]
    return np.insert(outer, np.repeat(nearest, list(map(len, detours))), np.vstack(detours), axis=0)


def _is_readable(ring: np.ndarray) -> bool:
    length = np.abs(ring - np.roll(ring, 1, axis=0)).sum()
    return len(ring) <= shapes.MAX_POINTS and length < painting.MAX_OUTLINE_PIXELS


def polygons(pixels: np.ndarray) -> list[np.ndarray]:
    """Outlines along the pixels' edges, as int [points, 2] of x and y. A region too intricate for one is cut up."""
    left, top, width, height = cv2.boundingRect(pixels.astype(np.uint8))
    if not width:
        return []
    pixels = pixels[top : top + height, left : left + width]
    # OpenCV traces pixels' centres. At twice the size, each of those stands for a corner.
    doubled = pixels.astype(np.uint8).repeat(2, axis=0).repeat(2, axis=1)
    contours, tree = cv2.findContours(doubled, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    parents = tree[0, :, 3].tolist()
    holes: dict[int, list[np.ndarray]] = {place: [] for place, parent in enumerate(parents) if parent < 0}
    for contour, parent in zip(contours, parents, strict=True):
        if parent >= 0:
            holes[parent].append(_corners(contour))
    rings = [_with_holes(_corners(contours[place]), own) for place, own in holes.items()]
    if not all(map(_is_readable, rings)):
        axis = int(width > height)
        first, second = np.array_split(pixels, 2, axis)
        shift = np.array([first.shape[1], 0] if axis else [0, len(first)])
        rings = [*polygons(first), *(ring + shift for ring in polygons(second))]
    return [ring + np.array([left, top]) for ring in rings]
