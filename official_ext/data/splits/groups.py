"""Finds the examples that are not independent: copies of one picture, frames of one video, patches of one scene.

The user's groups come first. The other examples are joined by their names where a tool wrote those, and by likeness.
Neither may make one group of a large part of the set, because then nothing could be held out: a long video is cut into
stretches, a large scene into blocks, and a chain of look-alikes keeps only its closest links.
"""

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from official_ext.data.images import likeness
from official_ext.data.source import grouped
from official_ext.data.splits import naming

# A group is too large if it has more than this share of the set, unless it has only a few examples.
_LARGEST_SHARE, _FEW = 0.2, 8
_MOST_COPIES = 100
# A long video is cut into between half as many stretches and this many, and a large scene into about as many blocks.
_PIECES = 16
_SHORTEST_CLIP = 16
# Frames whose names give no order are compared each with each, which takes the square of this in memory.
_MOST_UNORDERED = 3000

_GIVEN = "by the groups that the data gives"
_IDENTICAL = "as identical images"
_NAMED = "as copies of one picture, by their names"
_ALIKE = "as copies or near-duplicates, by likeness"
_FRAMES = "as frames of one video"
_STRETCHES = "as stretches of time in a long video"
_PATCHES = "as patches of one scene"
_BLOCKS = "as blocks of patches in a large scene"


@dataclasses.dataclass(frozen=True)
class Groups:
    """`numbers` has each example's group, from 0 in the order of their first examples. `notes` says what was grouped
    and why, a sentence for each cause; it is empty if every example stands alone."""

    numbers: np.ndarray
    notes: tuple[str, ...] = ()


class _Whole(NamedTuple):
    """The examples of a video or a scene, and their `places` [examples, 1 or 2] in it."""

    members: np.ndarray
    places: np.ndarray


def _components(count: int, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    graph = sparse.coo_array((np.ones(len(first), bool), (first, second)), shape=(count, count))
    return np.asarray(csgraph.connected_components(graph, directed=False)[1], np.int64)


class _Grouping:
    """The groups so far, and the causes of their links."""

    def __init__(self, count: int, classes: Sequence[Hashable] | None) -> None:
        self.numbers = np.arange(count)
        self._links: dict[str, np.ndarray] = {}
        self._classes, self._class_sizes = classes, collections.Counter(() if classes is None else classes)

    def is_too_large(self, members: Sequence[int] | np.ndarray) -> bool:
        if len(members) > max(_FEW, _LARGEST_SHARE * len(self.numbers)):
            return True
        if self._classes is None or len(members) <= 3 * _FEW:
            return False
        own = collections.Counter(self._classes[index] for index in members)
        return any(count > max(3 * _FEW, self._class_sizes[label] / 2) for label, count in own.items())

    def joined(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """The groups that these further links would make."""
        return _components(len(self.numbers), self.numbers[first], self.numbers[second])[self.numbers]

    def link(self, cause: str, first: np.ndarray, second: np.ndarray) -> None:
        if (self.numbers[first] != self.numbers[second]).any():
            links = np.stack([first, second])
            self._links[cause] = np.hstack([self._links.get(cause, links[:, :0]), links])
            self.numbers = self.joined(first, second)

    def join(self, cause: str, families: Iterable[Sequence[int] | np.ndarray]) -> None:
        links = [(family[0], other) for family in families for other in family[1:]]
        self.link(cause, *np.array(links, np.int64).reshape(-1, 2).T)

    def too_large(self, numbers: np.ndarray) -> Iterator[np.ndarray]:
        """The members of those of the proposed groups that are too large, or that join too many of today's."""
        large = np.flatnonzero(np.bincount(numbers)[numbers] > _FEW)
        for members in grouped(zip(numbers[large].tolist(), large.tolist(), strict=True)).values():
            joined = len(set(self.numbers[members].tolist()))
            if joined > _MOST_COPIES or (joined > 1 and self.is_too_large(members)):
                yield np.array(members)

    def notes(self, names: Sequence[str]) -> Iterator[str]:
        for cause, links in self._links.items():
            members = np.unique(links)
            count = len(np.unique(_components(len(names), *links)[members]))
            one, other = min(sorted((names[first], names[second])) for first, second in links.T.tolist())
            groups = f"{count:,} group{'s' * (count > 1)}"
            yield f"{len(members):,} images are in {groups} {cause}, such as {one} and {other}."


def _is_confirmed(family: list[int], pictures: np.ndarray) -> bool:
    """`pictures` numbers the examples that likeness alone would join."""
    return bool(np.unique_counts(pictures[family]).counts.max() > len(family) / 2)


def _plausible(families: dict[tuple[str, str], list[int]], grouping: _Grouping) -> Iterator[list[int]]:
    """Of files by folder and stem. Tools make about as many copies of each picture, so many more share it by chance."""
    sizes = grouped((folder, len(family)) for (folder, _), family in families.items())
    usual = {folder: np.percentile(own, 75, method="lower") for folder, own in sizes.items()}
    for (folder, stem), family in families.items():
        is_usual = 1 < len(family) <= min(1.5 * usual[folder], _MOST_COPIES)
        if is_usual and not naming.is_generic(stem) and not grouping.is_too_large(family):
            yield family


def _named_copies(names: dict[int, naming.Name], pictures: np.ndarray, grouping: _Grouping) -> Iterator[list[int]]:
    exported = grouped(((name.folder, name.exported), index) for index, name in names.items() if name.exported)
    families = list(_plausible(exported, grouping))
    # Two sets that were merged before the export also have each name twice.
    twins = [_is_confirmed(family, pictures) for family in families if len(family) == 2]
    yield from (family for family in families if len(family) > 2 or 3 * sum(twins) >= len(twins))

    def has_an_original(stem: str, family: list[int]) -> bool:
        # `black_rot_12` is no rotated copy of `black`.
        return any(map(str.isdigit, stem)) or not all(names[index].is_changed for index in family)

    by_stem = grouped(((name.folder, name.stem), index) for index, name in names.items())
    changed = {key: family for key, family in by_stem.items() if any(names[index].is_changed for index in family)}
    yield from _plausible({key: own for key, own in changed.items() if has_an_original(key[1], own)}, grouping)


def _counted_copies(names: dict[int, naming.Name], pictures: np.ndarray, grouping: _Grouping) -> list[list[int]]:
    """Files such as `a_1` and `a_2`, if likeness has confirmed most of that kind. It misses some strong changes."""
    by_stem = grouped(((name.folder, name.without_counter()), index) for index, name in names.items())
    families = [
        family
        for family in by_stem.values()
        if len({names[index].stem for index in family}) > 1 and not grouping.is_too_large(family)
    ]
    confirmed = [len(family) for family in families if _is_confirmed(family, pictures)]
    if len(confirmed) < max(5, 0.6 * len(families)):
        return []
    most = np.median(confirmed)
    return [family for family in families if len(family) <= most]


def _wholes(names: dict[int, naming.Name], read: Callable[[naming.Name], naming.Part | None]) -> Iterator[_Whole]:
    """The videos or scenes that the names speak of. One may lie in several folders, if few places are in two."""
    parts = {index: part for index, name in names.items() if (part := read(name))}
    for members in grouped(((part.whole, len(part.place)), index) for index, part in parts.items()).values():
        in_folders = {(names[index].folder, parts[index].place) for index in members}
        is_one = len(in_folders) < 1.1 * len({place for _, place in in_folders})
        for own in [members] if is_one else grouped((names[index].folder, index) for index in members).values():
            own.sort(key=lambda index: (parts[index].place, names[index].is_changed))
            if parts[own[0]].place != parts[own[-1]].place:
                yield _Whole(np.array(own), np.array([parts[index].place for index in own]))


def _is_tiling(whole: _Whole, signatures: np.ndarray) -> bool:
    """Whether two trailing numbers are a patch's place: they are offsets in pixels, or the neighbours' edges meet."""
    axes = [np.unique(axis) for axis in whole.places.T]
    if min(map(len, axes)) < 2:
        return False
    if all(axis[0] == 0 and axis[1] >= 32 for axis in axes) and len(whole.members) > math.prod(map(len, axes)) / 2:
        return True
    cells = dict(zip(map(tuple, whole.places.tolist()), whole.members.tolist(), strict=True))
    beside = [(index, cells[a, b + 1]) for (a, b), index in cells.items() if (a, b + 1) in cells][:64]
    return len(beside) >= 2 and likeness.adjoin(*(signatures[list(side)] for side in zip(*beside, strict=True)))


def _distances(signatures: np.ndarray, members: np.ndarray, lag: int) -> np.ndarray:
    """Between the layout of each member and that of the one `lag` later: 0 if they are the same, 1 if unrelated."""
    blocks = (likeness.layouts(signatures[members[at : at + 1024 + lag]]) for at in range(0, len(members) - lag, 1024))
    return np.concatenate([1 - np.einsum("ij,ij->i", rows[:-lag], rows[lag:]) for rows in blocks])


def _drifts(signatures: np.ndarray, members: np.ndarray) -> bool:
    """Whether the pictures grow apart with time. Look-alikes are as far from the next as from any other."""
    lags = (1, 8, min(64, len(members) // 2))
    near, far, farther = (np.percentile(_distances(signatures, members[:1024], lag), 75) + 1e-4 for lag in lags)
    return bool(near < 0.75 * far or (near < 0.95 * far and far < 0.75 * farther))


def _numbered_clips(series: list[_Whole], signatures: np.ndarray, pairs: np.ndarray) -> Iterator[_Whole]:
    """The runs of plainly numbered files, such as ffmpeg writes, that their pictures show to be a video."""
    # Each number of each series gets a rank, with a gap between series.
    ranks, starts, end = np.full(len(signatures), -_SHORTEST_CLIP), [], 0
    for each in series:
        ranks[each.members] = end + np.unique(each.places, return_inverse=True)[1].ravel()
        starts.append(end)
        end = ranks[each.members[-1]] + _SHORTEST_CLIP
    low, high = np.sort([ranks[pairs["first"]], ranks[pairs["second"]]], axis=0)
    low, high = (each[(low >= 0) & (low < high)] for each in (low, high))
    is_near = high - low <= 3
    is_bridged = np.cumsum(np.bincount(low[is_near], minlength=end) - np.bincount(high[is_near], minlength=end)) > 0
    near, every = (np.bincount(np.r_[low[kept], high[kept]], minlength=end) for kept in (is_near, slice(None)))

    for each, start in zip(series, starts, strict=True):
        firsts = np.r_[np.unique(each.places, return_index=True)[1], len(each.members)]
        if len(frames := each.members[firsts[:-1]]) < _SHORTEST_CLIP:
            continue
        goes_on = is_bridged[start : start + len(frames) - 1] | (_distances(signatures, frames, 1) < 0.4)
        for begin, stop in itertools.pairwise([0, *(np.flatnonzero(~goes_on) + 1), len(frames)]):
            if stop - begin < _SHORTEST_CLIP:
                continue
            span, own = slice(start + begin, start + stop), slice(firsts[begin], firsts[stop])
            if near[span].sum() > 0.5 * every[span].sum() > 0 or _drifts(signatures, frames[begin:stop]):
                yield _Whole(each.members[own], each.places[own])


def _unordered_clip(members: np.ndarray, signatures: np.ndarray) -> _Whole | None:
    """Puts look-alikes in order if they are frames: the shortest tree through those is a long path, and else a bush."""
    if len(members) < 2 * _SHORTEST_CLIP:
        return None
    members = np.array(sorted(members, key=lambda index: signatures[index].tobytes()))
    sample = likeness.layouts(signatures[members[:: math.ceil(len(members) / _MOST_UNORDERED)]])
    tree = csgraph.minimum_spanning_tree(np.triu(1.001 - sample @ sample.T, 1))
    steps = csgraph.dijkstra(tree, directed=False, unweighted=True, indices=0)
    steps = csgraph.dijkstra(tree, directed=False, unweighted=True, indices=steps.argmax())
    if steps.max() < max(20, 0.5 * len(sample)):
        return None
    order = csgraph.depth_first_order(tree, steps.argmin(), directed=False, return_predecessors=False)
    blocks = np.array_split(members, math.ceil(len(members) / 1024))
    nearest = np.concatenate([(likeness.layouts(signatures[block]) @ sample.T).argmax(axis=1) for block in blocks])
    return _Whole(members, np.argsort(order)[nearest, None])


def _pieces(whole: _Whole) -> Iterable[list[int]]:
    """Stretches or blocks. Their length is a power of two, so the cuts stay put until the whole has doubled."""
    cells = []
    for axis in whole.places.T:
        values = np.unique(axis)
        step = np.median(np.diff(values)) if len(values) > 1 else 1
        length = step * max(2, len(values) / _PIECES ** (1 / whole.places.shape[1]))
        cells.append((axis // 2 ** math.ceil(math.log2(length))).tolist())
    return grouped(zip(zip(*cells, strict=True), whole.members.tolist(), strict=True)).values()


def _join_wholes(grouping: _Grouping, wholes: list[_Whole], causes: tuple[str, str], pairs: np.ndarray) -> np.ndarray:
    """Joins each whole, or its pieces. Returns the pairs that lie in no one whole, since those would undo the cuts."""
    owners, small, pieces = -1 - np.arange(len(grouping.numbers)), [], list[list[int]]()
    for number, whole in enumerate(wholes):
        owners[whole.members] = number
        if grouping.is_too_large(whole.members):
            pieces += _pieces(whole)
        else:
            small.append(whole.members)
    grouping.join(causes[0], small)
    grouping.join(causes[1], pieces)
    return np.asarray(pairs[owners[pairs["first"]] != owners[pairs["second"]]])


def _join_copies(grouping: _Grouping, pairs: np.ndarray) -> None:
    # A few look-alikes that resemble nothing else are one scene, such as the frames of a short clip.
    is_crowded = np.zeros(len(grouping.numbers), bool)
    for members in grouping.too_large(grouping.joined(pairs["first"], pairs["second"])):
        is_crowded[members] = True
    pairs = pairs[np.where(is_crowded[pairs["first"]], pairs["is_copy"], pairs["is_near"])]
    for least in (0, 0.9, 0.95, 0.98, 0.99, 0.997, np.inf):
        if not (chains := list(grouping.too_large(grouping.joined(pairs["first"], pairs["second"])))):
            break
        is_close = pairs["stands_out"] & (pairs["similarity"] > least)
        pairs = pairs[is_close | ~np.isin(pairs["first"], np.concatenate(chains))]
    grouping.link(_ALIKE, pairs["first"], pairs["second"])


def _join_found(grouping: _Grouping, names: dict[int, naming.Name], signatures: np.ndarray, pairs: np.ndarray) -> None:
    def without(wholes: list[_Whole]) -> dict[int, naming.Name]:
        taken = {index for whole in wholes for index in whole.members.tolist()}
        return {index: name for index, name in names.items() if index not in taken}

    copies = pairs[pairs["is_copy"]]
    pictures = _components(len(signatures), copies["first"], copies["second"])
    grouping.join(_NAMED, _named_copies(names, pictures, grouping))
    clips = list(_wholes(names, naming.Name.frame))
    scenes = list(_wholes(without(clips), naming.Name.patch))
    scenes += [each for each in _wholes(without(clips + scenes), naming.Name.grid_cell) if _is_tiling(each, signatures)]
    clips += _numbered_clips(list(_wholes(without(clips + scenes), naming.Name.numbered)), signatures, pairs)
    rest = without(clips + scenes)
    grouping.join(_NAMED, _counted_copies(rest, pictures, grouping))

    loose = pairs[np.isin(pairs["first"], list(rest)) & np.isin(pairs["second"], list(rest))]
    chains = grouping.too_large(grouping.joined(loose["first"], loose["second"]))
    clips += filter(None, [_unordered_clip(members, signatures) for members in chains])
    pairs = _join_wholes(grouping, clips, (_FRAMES, _STRETCHES), pairs)
    _join_copies(grouping, _join_wholes(grouping, scenes, (_PATCHES, _BLOCKS), pairs))


def find_groups(
    names: Sequence[str],
    identities: Sequence[Hashable],
    signatures: np.ndarray,
    given: Sequence[str],
    classes: Sequence[Hashable] | None = None,
) -> Groups:
    """Groups the examples of one split.

    Args:
        names: Their paths.
        identities: Equal for identical content, which always joins.
        signatures: [examples, likeness.SIZE].
        given: The user's or the reader's group of each, or "". Nothing but identical content joins two such groups.
            One group for the whole split counts as none.
        classes: The class of each, if it has just one. A video that is most of a class is then cut as a long one is.
    """
    if not len(names):
        return Groups(np.zeros(0, np.int64))
    grouping = _Grouping(len(names), classes)
    is_free = np.array([not each for each in given]) | (len(set(given)) == 1)
    grouping.join(_GIVEN, grouped((given[index], index) for index in np.flatnonzero(~is_free).tolist()).values())
    identical = grouped(zip(identities, itertools.count())).values()
    grouping.join(_IDENTICAL, identical)
    if is_free.any():
        signatures = np.asarray(signatures)
        distinct = np.array([min(members, key=names.__getitem__) for members in identical])
        pairs = likeness.look_alikes(signatures if len(distinct) == len(names) else signatures[distinct])
        pairs["first"], pairs["second"] = distinct[pairs["first"]], distinct[pairs["second"]]
        parsed = {index: naming.parse(names[index]) for index in np.flatnonzero(is_free).tolist()}
        _join_found(grouping, parsed, signatures, pairs[is_free[pairs["first"]] | is_free[pairs["second"]]])
    _, firsts, inverse = np.unique(grouping.numbers, return_index=True, return_inverse=True)
    return Groups(np.argsort(np.argsort(firsts))[inverse], tuple(grouping.notes(names)))
