"""Finds the images that are one picture: resized, saved again, brighter, noisy, mirrored, rotated or cropped.

A signature is a small grey thumbnail. The search has three steps, each on fewer pairs than the last:

1. Each thumbnail gets keypoints, with descriptors that do not change with scale, rotation or mirroring. Approximate
   nearest neighbours among those propose pairs of images, each with a transform.
2. A few samples under that transform rank the proposals, and each image keeps its best.
3. The two thumbnails are aligned, and their fine detail is compared. Look-alikes share their layout, but not that.

An image with many look-alikes, as from a fixed camera, must agree more closely before it counts as a copy.
"""

import enum
import functools
from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np

# Signatures of another version cannot be compared with today's.
VERSION = 2
_SIDE = 48
_PIXELS = _SIDE * _SIDE
# The thumbnail, in which 0 is no data, and the picture's colour.
SIZE = _PIXELS + 3

_MIDDLE = (_SIDE - 1) / 2
_BATCH = 64

# The blurs of the scale space, how many blobs an image keeps, and how far round each its descriptor reaches.
_SIGMAS = 0.8 * 1.3 ** np.arange(8)
_KEYPOINTS, _RADIUS_IN_SIGMAS = 20, 5.0
# Every picture also has keypoints of these radii at its centre, so that a smooth one has some.
_CENTRAL_RADII = (23.0, 18.0)
# A descriptor samples rings at these shares of the radius, and keeps so many harmonics of each.
_RINGS, _ANGLES, _HARMONICS = np.array([0.25, 0.5, 0.75, 1.0], np.float32), 16, (2, 4, 5, 6)

# The search for each keypoint's neighbours, then how many proposals an image keeps, and how many make a crowd.
_TREES, _LEAF, _NEIGHBOURS = 4, 512, 2
_CANDIDATES, _CROWD = 6, 5
_MOST_ZOOM, _MOST_STRETCH, _LEAST_OVERLAP = 1.7, 1.5, 0.45


def signature(image: np.ndarray) -> np.ndarray:
    """uint8 [SIZE], of an image [height, width] or [height, width, channels] of any type. Zeros if it is blank."""
    image, result = np.atleast_3d(image), np.zeros(SIZE, np.uint8)
    rows, columns = (max(1, side // (8 * _SIDE)) for side in image.shape[:2])
    with np.errstate(over="ignore", invalid="ignore"):
        pixels = image[::rows, ::columns].astype(np.float32)
        channels = pixels.shape[2]
        weights = [0.299, 0.587, 0.114] if channels == 3 else [1 / channels] * channels
        grey = (pixels.reshape(-1, channels) @ np.array(weights, np.float32)).reshape(pixels.shape[:2])
    # Rasters mark missing pixels with NaN, or with the largest number there is.
    if not (is_known := np.abs(grey) < 1e30).any():
        return result
    grey[~is_known] = grey[is_known].min()
    is_known &= _inside_padding(grey)
    left, top, width, height = cv2.boundingRect(is_known.view(np.uint8))
    window = np.s_[top : top + height, left : left + width]
    grey, is_known = grey[window], is_known[window]
    if not is_known.any() or not (is_kept := _resized(is_known.astype(np.float32)) > 0.98).any():
        return result
    small = _resized(grey)
    low, high = small[is_kept].min(), small[is_kept].max()
    if high - low <= (1 if image.dtype == np.uint8 else 1e-5 * abs(high)):
        return result
    result[:_PIXELS] = np.where(is_kept, np.rint(1 + 254 * (small - low) / (high - low)), 0).ravel()
    if channels == 3 and image.dtype == np.uint8:
        colour = np.array(cv2.mean(pixels)[:3]) + 1
        result[_PIXELS:] = 255 * colour / colour.sum()
    return result


def _resized(grey: np.ndarray) -> np.ndarray:
    method = cv2.INTER_AREA if max(grey.shape) >= _SIDE else cv2.INTER_CUBIC
    return np.asarray(cv2.resize(grey, (_SIDE, _SIDE), interpolation=method))


def _inside_padding(grey: np.ndarray) -> np.ndarray:
    """False on the plain bars of a letterbox, and on the corners that a rotation leaves."""
    everything = np.ones(grey.shape, bool)
    smooth = cv2.medianBlur(grey, 3) if min(grey.shape) > 2 * _SIDE else grey
    corners, tolerance = np.sort(smooth[[0, 0, -1, -1], [0, -1, 0, -1]]), 0.07 * np.ptp(smooth)
    if min(corners[2] - corners[0], corners[3] - corners[1]) > tolerance:
        return everything
    is_picture = (np.abs(smooth - corners[1:3].mean()) > tolerance).view(np.uint8)
    if not (outlines := cv2.findContours(is_picture, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]):
        return everything
    hull = cv2.convexHull(max(outlines, key=cv2.contourArea))
    inside = cv2.fillConvexPoly(np.zeros(grey.shape, np.uint8), hull, 1).view(bool)
    # An object on a plain background is not padded: its outline is part of the picture.
    spans = inside.any(axis=0).all() or inside.any(axis=1).all()
    is_padded = spans and inside.mean() > 0.4 and is_picture[~inside].sum() < 0.02 * inside.size
    # The padding bleeds into the pixels beside it.
    return np.asarray(cv2.erode(inside.view(np.uint8), None)).view(bool) if is_padded else everything


@functools.cache
def _gaussian(sigma: float) -> np.ndarray:
    places = np.arange(_SIDE)
    weights = np.exp(-0.5 * ((places[:, None] - places) / sigma) ** 2)
    weights[weights < 1e-8] = 0  # Subnormal numbers are slow.
    return np.asarray(weights / weights.sum(axis=1, keepdims=True), np.float32)


def _blur(pictures: np.ndarray, sigma: float) -> np.ndarray:
    """Of [..., side, side]. At this size two matrix products are faster than a filter."""
    return np.asarray(_gaussian(sigma) @ pictures @ _gaussian(sigma).T)


def _pictures(signatures: np.ndarray) -> np.ndarray:
    """float32 [n, side, side]. Where there is no data, it is filled in from near by."""
    pictures = signatures[:, :_PIXELS].reshape(-1, _SIDE, _SIDE).astype(np.float32)
    if len(holed := np.flatnonzero(pictures.min(axis=(1, 2)) == 0)):
        own = pictures[holed]
        near = (_blur(own, 2) + 128e-6) / (_blur((own > 0).astype(np.float32), 2) + 1e-6)
        pictures[holed] = np.where(own > 0, own, near)
    return pictures


def _coarse(pictures: np.ndarray) -> np.ndarray:
    """The middle frequencies, at half the size."""
    band = _blur(pictures, 1.6) - _blur(pictures, 6)
    return np.asarray(band[:, ::2, ::2] + band[:, 1::2, 1::2]) / 2


def layouts(signatures: np.ndarray) -> np.ndarray:
    """float32 [n, values], of length 1, or 0 if blank. Successive frames of a video are near each other."""
    parts = [_coarse(_pictures(signatures[at : at + _BATCH])) for at in range(0, len(signatures), _BATCH)]
    rows = np.concatenate(parts).reshape(len(signatures), -1)
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    return np.asarray(rows / np.where(lengths > 1, lengths, np.inf))


def adjoin(signatures: np.ndarray, following: np.ndarray) -> bool:
    """Whether, on the whole, each following picture goes on where the other ends: to its right, or below it."""

    def fit(own: np.ndarray, other: np.ndarray) -> float:
        a, b = (each - each.mean(axis=1, keepdims=True) for each in (own, other))
        return float(np.mean((a * b).sum(axis=1) / np.sqrt((a * a).sum(axis=1) * (b * b).sum(axis=1) + 1)))

    # Look-alikes fit as well the wrong way round.
    margin = max(0.25, 0.8 / len(signatures) ** 0.5)
    upright = np.stack([_pictures(signatures), _pictures(following)])
    return any(fit(a[:, -1], b[:, 0]) > max(0, fit(a[:, 0], b[:, -1])) + margin for a, b in (upright, upright.mT))


class _Keypoints(NamedTuple):
    """`centres` are x + iy from the picture's middle. `axes` have the radius as length, and the direction as angle."""

    images: np.ndarray
    centres: np.ndarray
    axes: np.ndarray
    is_mirrored: np.ndarray
    descriptors: np.ndarray


def _blobs(levels: np.ndarray) -> tuple[np.ndarray, ...]:
    """The image, level, y and x of each image's strongest extrema in the difference of Gaussians."""
    response = np.abs(np.diff(levels, axis=1))
    near = cv2.dilate(response.reshape(-1, _SIDE), np.ones((3, 3), np.uint8)).reshape(response.shape)
    inner = response[:, 1:-1]
    is_peak = (inner >= near[:, 1:-1]) & (inner > response[:, :-2]) & (inner > response[:, 2:]) & (inner > 0.3)
    is_peak[:, :, [0, -1]] = is_peak[:, :, :, [0, -1]] = False
    image, *place = np.unravel_index(np.flatnonzero(is_peak), is_peak.shape)
    place[0] = place[0] + 1
    peak, exact = response[image, *place], []
    for axis, step in enumerate(np.eye(3, dtype=int)[:, :, None]):
        before, after = response[image, *(place - step)], response[image, *(place + step)]
        exact.append(place[axis] + (after - before) / np.maximum(2 * (2 * peak - before - after), 1e-6))
    level, y, x = exact
    # A crop changes what lies near the border.
    room = (_MIDDLE - np.maximum(np.abs(y - _MIDDLE), np.abs(x - _MIDDLE))) / _radius(level)
    kept = np.flatnonzero(room > 0.6)
    kept = kept[_best_of_each(image[kept], (peak * np.minimum(room, 1.2) ** 2)[kept], _KEYPOINTS)]
    return image[kept], level[kept], y[kept], x[kept]


def _radius(level: np.ndarray) -> np.ndarray:
    return np.asarray(_RADIUS_IN_SIGMAS * _SIGMAS[0] * (_SIGMAS[1] / _SIGMAS[0]) ** (level + 0.5))


def _best_of_each(owners: np.ndarray, scores: np.ndarray, count: int) -> np.ndarray:
    """The positions of each owner's `count` highest scores, by owner."""
    order = np.lexsort((-scores, owners))
    return order[np.arange(len(order)) - np.searchsorted(owners[order], owners[order]) < count]


def _keypoints(pictures: np.ndarray, first: int) -> _Keypoints:
    levels = np.stack([_blur(pictures, sigma) for sigma in _SIGMAS], axis=1)
    image, level, y, x = _blobs(levels)
    central = np.repeat(np.arange(len(pictures)), len(_CENTRAL_RADII))
    radius = np.r_[_radius(level), np.tile(_CENTRAL_RADII, len(pictures))]
    centres = np.r_[x - _MIDDLE + 1j * (y - _MIDDLE), np.zeros(len(central))].astype(np.complex64)
    image, level = np.r_[image, central], np.abs(radius[:, None] / 7 - _SIGMAS).argmin(axis=1)

    circle = (_RINGS[:, None] * np.exp(2j * np.pi * np.arange(_ANGLES) / _ANGLES)).ravel()
    points = (centres[:, None] + radius[:, None] * circle).astype(np.complex64)
    across, down = (np.clip(each + _MIDDLE, 0, _SIDE - 1) for each in (points.real, points.imag))
    down += ((image * len(_SIGMAS) + level) * _SIDE)[:, None].astype(np.float32)
    rings = cv2.remap(levels.reshape(-1, _SIDE), across, down, cv2.INTER_LINEAR).reshape(-1, len(_RINGS), _ANGLES)

    # Along a ring, a rotation shifts the phases, and a mirror negates them.
    spectra = np.fft.rfft(rings - rings.mean(axis=(1, 2), keepdims=True))
    direction = np.exp(-1j * np.angle(spectra[:, :, 1] @ _RINGS))
    spectra *= direction[:, None, None] ** np.arange(spectra.shape[2])
    is_mirrored = spectra[:, :, 2].imag @ _RINGS < 0
    spectra[is_mirrored] = spectra[is_mirrored].conj()
    # The low harmonics are the strongest, and the least telling.
    waves = np.hstack([spectra[:, ring, 1:end] * np.arange(1, end) for ring, end in enumerate(_HARMONICS)])
    values = np.hstack([0.7 * spectra[:, :, 0].real, waves.real, waves.imag])
    lengths = np.linalg.norm(values, axis=1, keepdims=True)
    descriptors = np.rint(127 * values / np.maximum(lengths, 1)).astype(np.int8)
    found = (image + first).astype(np.int32), centres, (radius * direction).astype(np.complex64), is_mirrored
    return _Keypoints(*(each[lengths[:, 0] > 1] for each in (*found, descriptors)))


def _leaves(descriptors: np.ndarray, is_query: np.ndarray, is_target: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
    """The queries and the targets in each leaf of some random projection trees."""
    for tree in range(_TREES):
        planes = np.random.default_rng(tree).normal(size=(64, descriptors.shape[1])).astype(np.float32)
        pending = [(np.arange(len(descriptors)), 0)]
        while pending:
            members, depth = pending.pop()
            queries, targets = members[is_query[members]], members[is_target[members]]
            if len(queries) * len(targets) > _LEAF * (len(queries) + len(targets)):
                heights = np.einsum("ij,j->i", descriptors[members], planes[depth])
                halves = np.array_split(members[np.argpartition(heights, len(members) // 2)], 2)
                pending += [(half, depth + 1) for half in halves]
            elif len(queries) and len(targets):
                yield queries, targets
                if not depth:
                    return


def _neighbours(points: _Keypoints, is_query: np.ndarray, is_target: np.ndarray) -> np.ndarray:
    """Pairs of a keypoint and a similar one of another image, each as first * keypoints + second, in order."""
    found, count = [np.zeros(0, np.int64)], len(points.images)
    for all_queries, targets in _leaves(points.descriptors, is_query[points.images], is_target[points.images]):
        others = points.descriptors[targets].astype(np.float32).T
        for queries in np.array_split(all_queries, 1 + len(all_queries) * len(targets) // 2**22):
            similarity = points.descriptors[queries].astype(np.float32) @ others
            np.putmask(similarity, points.images[queries, None] == points.images[targets], 0)
            for _ in range(_NEIGHBOURS):
                best = np.arange(len(queries)), similarity.argmax(axis=1)
                found.append((queries * count + targets[best[1]])[similarity[best] > 0.8 * 127**2])
                similarity[best] = 0
    codes = np.concatenate(found)
    found.clear()
    codes.sort()
    return codes[np.diff(codes, prepend=-1) > 0]


_PROPOSAL = np.dtype(
    [("first", "i4"), ("second", "i4"), ("turn", "c8"), ("shift", "c8"), ("is_mirrored", "?"), ("score", "f4")]
)


def _proposals(points: _Keypoints, own: np.ndarray, other: np.ndarray, coarse: np.ndarray) -> np.ndarray:
    """The best transforms for each first image. A point z of it lies at `turn` * z + `shift` in the second image,
    after z is conjugated if `is_mirrored`."""
    found = np.zeros(len(own), _PROPOSAL)
    found["first"], found["second"] = points.images[own], points.images[other]
    found["is_mirrored"] = flip = points.is_mirrored[own] != points.is_mirrored[other]
    axis, centre = (np.where(flip, each[own].conj(), each[own]) for each in (points.axes, points.centres))
    found["turn"] = points.axes[other] / axis
    found["shift"] = points.centres[other] - found["turn"] * centre
    is_near = np.abs(found["shift"]) < 0.4 * _SIDE
    found = found[is_near & (np.abs(np.log(np.abs(found["turn"]))) < np.log(_MOST_ZOOM))]

    half, steps = _SIDE // 2, np.arange(3, _SIDE // 2 - 2, 2)
    y, x = (each.ravel() for each in np.meshgrid(steps, steps, indexing="ij"))
    grid = ((x + 1j * y) - (half - 1) / 2 * (1 + 1j)).astype(np.complex64)
    moved = np.where(found["is_mirrored"][:, None], grid.conj(), grid) * found["turn"][:, None]
    moved += (found["shift"] / 2 + half / 2 * (1 + 1j))[:, None]
    across, down = moved.real.astype(np.int32), moved.imag.astype(np.int32)
    inside = (across > 0) & (across < half - 1) & (down > 0) & (down < half - 1)
    a = np.multiply(coarse[found["first"]][:, y * half + x], inside, dtype=np.float32)
    places = found["second"][:, None].astype(np.int64) * half**2 + (down * half + across) * inside
    b = np.multiply(coarse.ravel().take(places), inside, dtype=np.float32)
    ab, aa, bb = (np.einsum("ij,ij->i", *each) for each in ((a, b), (a, a), (b, b)))
    found["score"] = ab / np.sqrt(aa * bb + 1)
    found = found[(found["score"] > 0.5) & (inside.mean(axis=1) > _LEAST_OVERLAP)]

    pair = np.unique(found["first"].astype(np.int64) * len(coarse) + found["second"], return_inverse=True)[1]
    best = found[_best_of_each(pair, found["score"], 1)]
    # Each further keypoint that leads to the same image speaks for it.
    best["score"] += 0.1 * np.log2(np.bincount(pair))
    best = best[best["score"] > 0.7]
    return best[_best_of_each(best["first"], best["score"], _CANDIDATES)]


def _aligned(pictures: np.ndarray, proposal: np.void) -> np.ndarray | None:
    """The affine map [2, 3] from the first picture's pixels to the second's, refined from coarse to fine."""
    turn, shift, sign = complex(proposal["turn"]), complex(proposal["shift"]), -1 if proposal["is_mirrored"] else 1
    warp = np.array([[turn.real, -sign * turn.imag, shift.real], [turn.imag, sign * turn.real, shift.imag]], np.float32)
    warp[:, 2] += _MIDDLE * (1 - warp[:, :2].sum(axis=1))
    band = _blur(pictures, 1) - _blur(pictures, 3)
    for shrink, steps in ((2, 5), (1, 4)):
        own, other = band if shrink == 1 else (cv2.resize(each, None, fx=0.5, fy=0.5) for each in band)
        offset = (shrink - 1) / 2 * (warp[:, :2].sum(axis=1) - 1)
        warp[:, 2] = (warp[:, 2] + offset) / shrink
        try:
            fit, warp = cv2.findTransformECC(own, other, warp, cv2.MOTION_AFFINE, (3, steps, 0.005), None, 1)
        except cv2.error:  # It did not converge.
            return None
        if not fit > 0.7:
            return None
        warp[:, 2] = warp[:, 2] * shrink - (shrink - 1) / 2 * (warp[:, :2].sum(axis=1) - 1)
    return warp


class _Comparison(NamedTuple):
    """Of two aligned pictures' fine detail.

    Attributes:
        similarity: Its correlation, in which faint regions count as much as strong edges.
        worst: The agreement in the region where it is least, up to 1.
        area: The share of the picture that has detail, and agrees in it.
        roughness: Small for a smooth picture, which chance can imitate.
        is_moved: Whether the map is more than a mirror and quarter turns.
        is_turned: Whether it mirrors, or turns by more than an eighth.
    """

    similarity: float
    worst: float
    area: float
    roughness: float
    is_moved: bool
    is_turned: bool


def _compare(pair: np.ndarray, proposal: np.void) -> _Comparison | None:
    """None if the two signatures cannot be aligned."""
    pictures = _pictures(pair)
    if (warp := _aligned(pictures, proposal)) is None:
        return None
    known = (pair[:, :_PIXELS].reshape(2, _SIDE, _SIDE) > 0).astype(np.float32)
    back = functools.partial(cv2.warpAffine, M=warp, dsize=(_SIDE, _SIDE))
    shared = known[0] * (back(known[1], flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP) > 0.9)
    linear = warp[:, :2]
    most, least = np.linalg.svd(linear, compute_uv=False)
    if shared.mean() * min(1, most * least) < _LEAST_OVERLAP * known.mean() or most > _MOST_STRETCH * least:
        return None
    # A sliver of padding is too thin to be found, so the rim is left out.
    shared = cv2.erode(shared, None, borderValue=0)
    pictures[1] = back(pictures[1], flags=cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP, borderMode=cv2.BORDER_REPLICATE)
    fine, wide = (_blur(pictures * shared, sigma) / (_blur(shared, sigma) + 1e-6) for sigma in (0.7, 1.6))
    detail, count = (fine - wide) * shared, shared.sum() + 1
    a, b = detail / np.sqrt((detail**2).sum(axis=(1, 2), keepdims=True) / count + 1e-6)
    products = np.stack([a * b, a * a, b * b])
    ab, aa, bb = _blur(products, 2.5)
    agreed, own, other = (products / ((aa + bb) / 2 + 0.05)).sum(axis=(1, 2))
    shift = np.abs(warp @ (_MIDDLE, _MIDDLE, 1) - _MIDDLE).max()
    return _Comparison(
        similarity=min(1, agreed / np.sqrt(own * other + 1e-6)),
        worst=((2 * ab + 0.5) / (aa + bb + 0.5)).min(),
        area=agreed / _PIXELS,
        roughness=sum((np.diff(a, axis=axis) ** 2).sum() for axis in (0, 1)) / count,
        is_moved=shift + _MIDDLE * np.abs(linear - np.rint(linear)).max() > 1,
        is_turned=proposal["is_mirrored"] or np.trace(linear) < abs(linear[1, 0] - linear[0, 1]),
    )


def _is_drawing(signature: np.ndarray) -> bool:
    """Whether it is nearly all of a few flat tones. One such shape is another, moved and scaled."""
    return bool(np.sort(np.bincount(signature[:_PIXELS] // 16))[-3:].sum() > 0.85 * _PIXELS)


class _Evidence(enum.IntEnum):
    """That two images are one picture. An image is in a crowd if it has many look-alikes."""

    NONE = 0
    ENOUGH_ALONE = 1
    ENOUGH_IN_CROWD = 2
    CERTAIN = 3


def _evidence(pair: np.ndarray, seen: _Comparison) -> _Evidence:
    if np.array_equal(pair[0], pair[1]):
        return _Evidence.CERTAIN
    # Chance does better on a smooth picture, and on one with little detail.
    least = max(
        np.interp(seen.roughness, (0.15, 0.7, 0.85), (0.975, 0.77, 0.7)),
        np.interp(seen.area, (0.3, 0.45, 0.55), (0.88, 0.76, 0.7)),
    )
    if not seen.similarity > least:
        return _Evidence.NONE
    agrees_everywhere = seen.similarity > 0.88 and seen.worst > 0.8
    if seen.area < 0.4 and (_is_drawing(pair[0]) or _is_drawing(pair[1])):
        is_same = agrees_everywhere and not seen.is_moved and np.ptp(pair[:, _PIXELS:], axis=0).max() <= 3
        return _Evidence.ENOUGH_ALONE if is_same else _Evidence.NONE
    if seen.area < 0.28:
        return _Evidence.ENOUGH_ALONE if agrees_everywhere and seen.area > 0.1 else _Evidence.NONE
    # A fixed camera gives look-alikes that differ in one region, but not ones that are cropped or turned too.
    if agrees_everywhere:
        is_certain = seen.is_moved or seen.is_turned or seen.similarity > 0.999
        return _Evidence.CERTAIN if is_certain else _Evidence.ENOUGH_IN_CROWD
    return _Evidence.ENOUGH_IN_CROWD if seen.is_moved and seen.similarity > 0.85 else _Evidence.ENOUGH_ALONE


def _candidates(signatures: np.ndarray, is_query: np.ndarray, is_target: np.ndarray) -> np.ndarray:
    """The best proposal for each pair of images that has one."""
    parts, coarse = [], np.zeros((len(signatures), _PIXELS // 4), np.int8)
    for at in range(0, len(signatures), _BATCH):
        pictures = _pictures(signatures[at : at + _BATCH])
        parts.append(_keypoints(pictures, at))
        coarse[at : at + _BATCH] = np.rint(_coarse(pictures)).clip(-127, 127).reshape(len(pictures), -1)
    ends = np.cumsum([len(part.images) for part in parts])
    points = _Keypoints(*map(np.concatenate, zip(*parts, strict=True)))
    parts.clear()
    codes = _neighbours(points, is_query, is_target)
    blocks = np.split(codes, np.searchsorted(codes, ends[:-1] * ends[-1]))
    found = np.concatenate([_proposals(points, *np.divmod(block, max(1, ends[-1])), coarse) for block in blocks])
    low, high = np.sort([found["first"], found["second"]], axis=0).astype(np.int64)
    return np.asarray(found[_best_of_each(low * len(signatures) + high, found["score"], 1)])


# Two images that look alike once aligned. Each flag implies the one before:
#   is_near: they are near-duplicates, unless they are two of very many such look-alikes.
#   is_copy: they agree closely enough for the number of look-alikes that they have.
#   stands_out: that is certain, or they are much closer than their other look-alikes, as a fixed camera's are not.
PAIR = np.dtype(
    [("first", "i8"), ("second", "i8"), ("similarity", "f4")]
    + [(name, "?") for name in ("is_turned", "is_near", "is_copy", "stands_out")]
)


def _look_alikes(signatures: np.ndarray, is_query: np.ndarray, is_target: np.ndarray) -> np.ndarray:
    if not is_query.any() or not is_target.any():
        return np.zeros(0, PAIR)
    candidates = _candidates(signatures, is_query, is_target)
    pairs, evidence = np.zeros(len(candidates), PAIR), np.zeros(len(candidates), np.int8)
    for index, proposal in enumerate(candidates):
        ends = [proposal["first"], proposal["second"]]
        if seen := _compare(both := signatures[ends], proposal):
            # A symmetric picture may have been aligned with its own mirror image.
            is_turned = seen.is_turned and not np.array_equal(both[0], both[1])
            pairs[index], evidence[index] = (*ends, seen.similarity, is_turned, 0, 0, 0), _evidence(both, seen)
    is_alike = pairs["similarity"] > 0.5
    pairs, evidence = pairs[is_alike], evidence[is_alike]

    images, distances = np.r_[pairs["first"], pairs["second"]], np.tile(1 - pairs["similarity"], 2)
    nearest = _best_of_each(images, -distances, _CROWD)
    # The distance of the look-alike that completes an image's crowd; infinite if it has none.
    crowd = np.zeros(len(signatures))
    np.maximum.at(crowd, images[nearest], distances[nearest])
    crowd[np.bincount(images, minlength=len(crowd)) < _CROWD] = np.inf
    crowd = np.minimum(crowd[pairs["first"]], crowd[pairs["second"]])
    is_closer = np.maximum(1 - pairs["similarity"], 0.002) < 0.4 * crowd
    pairs["is_near"] = evidence >= _Evidence.ENOUGH_ALONE
    pairs["stands_out"] = (evidence == _Evidence.CERTAIN) | (is_closer & pairs["is_near"])
    pairs["is_copy"] = pairs["stands_out"] | (evidence >= _Evidence.ENOUGH_IN_CROWD)
    return np.asarray(pairs)


def look_alikes(signatures: np.ndarray) -> np.ndarray:
    """`PAIR`s within one set. Each image is paired with its few nearest, so many copies are linked through others."""
    everything = np.ones(len(signatures), bool)
    return _look_alikes(signatures, everything, everything)


def copies(signatures: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The `PAIR`s that are one picture, of a first image in `signatures` and a second in `others`, in order."""
    both = np.concatenate([np.reshape(each, (-1, SIZE)) for each in (signatures, others)]).astype(np.uint8, copy=False)
    is_own = np.arange(len(both)) < len(signatures)
    pairs = _look_alikes(both, is_own, ~is_own)
    pairs["second"] -= len(signatures)
    return np.asarray(pairs[pairs["stands_out"]])


def matches(signatures: np.ndarray, others: np.ndarray) -> np.ndarray:
    """int64 [n, 2], sorted: an index into `signatures` and one into `others`, where those are one picture.

    An image with very many copies is not paired with them all. Blank images and plain drawings may match nothing, so
    compare identities too.
    """
    pairs = copies(signatures, others)
    return np.stack([pairs["first"], pairs["second"]], axis=1)
