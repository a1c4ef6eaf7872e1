"""Confidence intervals: a Bayesian bootstrap over groups of examples, with one more group that was not drawn.

A resample gives each group a random weight. That alone cannot show a failure that the split happens to lack, so for the
low end one more group gets the worst score, and for the high end the best. For a share of independent examples this is
Clopper and Pearson's exact interval; for a mean of bounded values it is Gaffke's bound.

Past MOST_POOLS groups, they are put in that many fixed pools, and the pools are weighted. That estimates the same
spread, at a cost that does not grow with the split.
"""

import base64
import dataclasses
import functools
import hashlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from scipy import optimize, sparse, special

RESAMPLES, MOST_POOLS, LEVEL = 500, 1000, 0.95

_TAIL = (1 - LEVEL) / 2
# Of a score that has no bounds, the group that was not drawn is this many of a group's standard deviations away.
_REACH = 4.0
_MOST_DENSE, _MOST_IN_A_GROUP = 1 << 12, 1 << 14
_MOST_SCORES, _MOST_PACKED, _MOST_LISTED_NUMBERS = 1024, 64, 20_000
_MOST_GAP = 2e-3


@dataclasses.dataclass(frozen=True)
class Share:
    """A score from 0 to 1.

    Attributes:
        values: For the split itself, and then for each resample.
        groups: How many groups of equal size it rests on, in effect.
        by_class: For a mean over classes, its resamples with each class's own missing group at 0, and at 1.
    """

    values: np.ndarray
    groups: float
    by_class: tuple[np.ndarray, np.ndarray] | None = None


# A plain array is the `values` of a score that has no known bounds.
Resampled = dict[str, Share | np.ndarray]
Summarize = Callable[[dict[str, Any]], dict[str, Any]]


def pool_of(group: Any) -> np.ndarray:
    """The pool of a group's number, or of an array of them. A hash keeps the files' order out of the pools."""
    mixed = group
    for _ in range(3):
        mixed = (mixed ^ mixed >> 16) * 0x45D9F3B % (1 << 32)
    return np.where(group < MOST_POOLS, group, (mixed >> 8) % MOST_POOLS)


@dataclasses.dataclass
class GroupSums:
    """One measure's sum in each pool. `rows` is None for a measure that is too large to keep so."""

    shape: tuple[int, ...]
    is_sparse: bool
    rows: dict[int, Any] | None = dataclasses.field(default_factory=dict)

    def add(self, pool: int, value: Any) -> None:
        if value.shape != self.shape:
            self.rows = None
        if self.rows is not None:
            row = value.reshape(1, -1)
            self._add_row(pool, sparse.csr_array(row) if self.is_sparse or row.shape[1] > _MOST_DENSE else row)

    def _add_row(self, pool: int, row: Any) -> None:
        if self.rows is not None:
            total = self.rows[pool] = self.rows[pool] + row if pool in self.rows else row
            # A sparse array's size counts only the values that it holds.
            self.rows = self.rows if total.size <= _MOST_IN_A_GROUP else None

    def merge(self, other: "GroupSums") -> None:
        if other.rows is None or other.shape != self.shape:
            self.rows = None
        for pool, row in (other.rows or {}).items():
            self._add_row(pool, row)


@functools.lru_cache(maxsize=4)
def _weights(count: int) -> np.ndarray:
    """[1 + RESAMPLES, count], each row summing to `count`. A column has each quantile once, which steadies the ends."""
    quantiles = -np.log((np.arange(RESAMPLES) + 0.5) / RESAMPLES)
    drawn = np.random.default_rng(0).permuted(np.tile(quantiles[:, None], count), axis=0)
    return np.vstack([np.ones(count), drawn / drawn.mean(axis=1, keepdims=True)])


def _members(owners: np.ndarray) -> sparse.csr_array:
    """[owners, items]: multiplying by it adds up each owner's items."""
    return sparse.csr_array((np.ones(len(owners)), (owners, np.arange(len(owners)))))


def _effective(sizes: Any) -> Any:
    """Kish's effective number of groups, for each column of `sizes`."""
    return sizes.sum(axis=0) ** 2 / np.maximum((sizes * sizes).sum(axis=0), 1e-300)


def table(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> sparse.csr_array:
    """How often each row and column come together, such as the true boxes of each image and class."""
    return sparse.csr_array((np.ones(len(rows)), (rows, columns)), shape)


class Resamples:
    """The same seeded draws for every model that is scored on these examples, so that two can be compared in pairs.

    Every result has 1 + RESAMPLES rows, of which the first is for the split as it is. Arguments have a row for each
    example, in order.

    Args:
        groups: Each example's group.
        sums, lists: What `measure` gave: its numbers and arrays by pool, and its lists by example.

    Attributes:
        scores: The split's own, from which a threshold is taken and held.
        count: The effective number of groups, by their numbers of examples.
        key: Equal where the draws are.
    """

    def __init__(
        self,
        groups: Sequence[int],
        sums: Mapping[str, GroupSums] | None = None,
        lists: Mapping[str, Sequence[list[Any]]] | None = None,
        scores: Mapping[str, Any] | None = None,
    ) -> None:
        self._sums, self._lists, self.scores = sums or {}, lists or {}, scores or {}
        numbers = np.array(groups, np.int64)
        self._pools, self._pool_of = np.unique(pool_of(numbers), return_inverse=True)
        self._in_pools, self._in_groups = _members(self._pool_of), _members(np.unique(numbers, return_inverse=True)[1])
        self._weights = _weights(len(self._pools))
        self.count = float(_effective(self._in_groups.sum(axis=1)))
        self.key = hashlib.sha256(numbers.astype("<i8").tobytes()).hexdigest()[:16]

    def totals(self, values: Any) -> np.ndarray:
        """Each resample's sum of `values`, which may be sparse."""
        flat = values if sparse.issparse(values) else values.reshape(len(values), -1)
        return np.asarray(self._weights @ (self._in_pools @ flat)).reshape(-1, *values.shape[1:])

    @functools.cached_property
    def _by_pool(self) -> np.ndarray:
        return np.ascontiguousarray(self._weights.T, np.float32)

    def running_counts(self, examples: np.ndarray, places: np.ndarray, length: int) -> np.ndarray:
        """[length, resamples]: the items at or before each place. Item i is at `places[i]`, in `examples[i]`."""
        inside = places < length
        cells = places[inside], self._pool_of[examples[inside]]
        items = sparse.csr_array((np.ones(len(cells[0]), np.float32), cells), (length, len(self._pools)))
        counts: np.ndarray = items @ self._by_pool
        return np.cumsum(counts, axis=0, out=counts)

    def share(self, values: np.ndarray, sizes: np.ndarray) -> Share:
        """A score from its resampled `values`, and from how much each example counts in it."""
        return Share(values, float(_effective(self._in_groups @ sizes)))

    def ratio(self, parts: np.ndarray, wholes: np.ndarray) -> Share:
        """The sum of `parts` over that of `wholes`."""
        return self.share(self.totals(parts) / self.totals(wholes), wholes)

    def precision_recall_f1(self, right: np.ndarray, kept: np.ndarray, true: np.ndarray, prefix: str = "") -> Resampled:
        """From each example's right predictions, all its predictions, and the things that it has to find."""
        pairs = {"precision": (right, kept), "recall": (right, true), "f1": (2 * right, kept + true)}
        return {prefix + name: self.ratio(*pair) for name, pair in pairs.items()}

    def of_classes(self, values: np.ndarray, sizes: Any) -> tuple[list[Share], Share]:
        """Each class's score, and their mean, which leaves out the classes that are NaN.

        Args:
            values: [1 + RESAMPLES, classes].
            sizes: [examples, classes], dense or sparse: how much each example counts in each class's score.
        """
        sizes, kept = self._in_groups @ sizes, np.isfinite(values[0])
        counts, own = _effective(sizes), values[:, kept]
        shares = [Share(column, float(count)) for column, count in zip(values.T, counts, strict=True)]
        if not kept.any():
            return shares, Share(np.full(len(values), np.nan), 0)
        # A rare class is unsure however many groups the others have. A whole missing group for each of many classes
        # would claim that all of them were unlucky at once.
        missing = np.random.default_rng(1).beta(kept.sum() ** -0.5, counts[kept], own.shape)
        lows = (own * (1 - missing)).mean(axis=1)
        influence = sizes @ np.where(kept, 1 / np.maximum(sizes.sum(axis=0), 1e-300), 0)
        return shares, Share(own.mean(axis=1), float(_effective(influence)), (lows, lows + missing.mean(axis=1)))

    def class_ratios(self, parts: Any, wholes: Any) -> tuple[list[Share], Share]:
        """`ratio` for each class, and their mean."""
        return self.of_classes(self.totals(parts) / self.totals(wholes), wholes)

    def keeps(self, name: str) -> bool:
        """Whether a measure's sums are kept for each pool. Very large ones are not."""
        return name in self._sums and bool(self._sums[name].rows)

    def pooled(self, name: str, reduce: Callable[[Any], Any] = np.asarray) -> tuple["Resamples", np.ndarray]:
        """For a measure that is kept only as sums: these draws with a row for each pool, and `reduce` of its sums."""
        sums = self._weighted(name, np.eye(len(self._pools)))
        return Resamples(self._pools.tolist()), np.array([reduce(each) for each in sums])

    def _weighted(self, name: str, weights: np.ndarray) -> Iterator[Any]:
        """The sum of one of the numbers or arrays that `measure` gave, for each row of `weights`."""
        own = self._sums[name]
        assert own.rows
        empty = next(iter(own.rows.values())) * 0
        rows = [own.rows.get(pool, empty) for pool in self._pools.tolist()]
        if not sparse.issparse(empty):
            yield from (weights @ np.vstack(rows)).reshape(-1, *own.shape)
            return
        stacked = sparse.coo_array(sparse.vstack(rows))
        cells, columns = np.unique(stacked.col, return_inverse=True)
        used = sparse.csr_array((stacked.data, (columns, stacked.row)), (len(cells), len(rows)), np.float64)
        for row in weights:
            if own.is_sparse:
                yield sparse.csr_array((used @ row, np.unravel_index(cells, own.shape)), own.shape)
            else:
                whole = np.zeros(own.shape)
                whole.flat[cells] = used @ row
                yield whole

    def summarized(self, summarize: Summarize, is_higher: Callable[[str], bool] = lambda name: True) -> Resampled:
        """The numbers that any `summarize` gives for each resample.

        It is also asked for each group alone. That shows which groups a score rests on, and whether it is a share.
        """
        lists = self._lists
        if not all(map(self.keeps, self._sums)) or not _are_few_numbers(lists):
            return {}
        # An item of a list can only be there a whole number of times.
        weights = np.vstack([self._weights.round() if lists else self._weights, np.eye(len(self._pools))])
        sizes, columns = self._in_pools.sum(axis=1), {name: self._weighted(name, weights) for name in self._sums}
        found: dict[str, np.ndarray] = {}
        for row, own in enumerate(weights):
            sums = {name: next(each) for name, each in columns.items()}
            for name, items in lists.items():
                drawn = np.arange(len(items)).repeat(own[self._pool_of].astype(int))
                sums[name] = [item for index in drawn.tolist() for item in items[index]]
            try:
                scores = summarize({**sums, "num_examples": own @ sizes if not lists else int(own @ sizes)})
            except Exception:  # A task of the user's may not be ready for examples that lack a class.
                if not row:
                    raise
                continue
            if not row:
                names = [name for name, value in scores.items() if isinstance(value, float | np.floating)]
                found = {name: np.full(len(weights), np.nan) for name in _to_keep(names)}
            for name, values in found.items():
                values[row] = np.nan if scores.get(name) is None else scores[name]
        return {name: _bounded(values, sizes, is_higher(name)) for name, values in found.items()}


def _are_few_numbers(lists: Mapping[str, Sequence[list[Any]]]) -> bool:
    """Whether scoring them for every resample is likely to be quick."""
    total = 0
    for item in (item for rows in lists.values() for row in rows for item in row):
        for part in item if isinstance(item, tuple | list) else (item,):
            total += np.size(part) if isinstance(part, float | int | np.generic | np.ndarray) else _MOST_LISTED_NUMBERS
        if total >= _MOST_LISTED_NUMBERS:
            return False
    return True


def _bounded(values: np.ndarray, sizes: np.ndarray, is_higher: bool) -> Share | np.ndarray:
    """A score's resamples, from those and then each group's own score. An error may be under 1 and have no bound."""
    resampled, alone = np.split(values, [1 + RESAMPLES])
    is_defined, known = np.isfinite(alone), values[np.isfinite(values)]
    if ((known < 0) | (known > 1 + 1e-9)).any() or not (is_higher or np.isin(alone[is_defined], (0, 1)).all()):
        return resampled
    return Share(resampled.clip(0, 1), float(_effective(sizes[is_defined] if is_defined.any() else sizes)))


def _to_keep(names: Sequence[str]) -> list[str]:
    """Of very many classes, no single one's scores."""
    return [name for name in names if len(names) <= _MOST_SCORES or "/" not in name]


def _low_end(drawn: np.ndarray, groups: float, worst: float) -> float:
    """The low quantile of the resamples, once a missing group that scores `worst` takes Beta(1, groups) of each."""
    gaps = np.maximum(drawn - worst, 1e-12)

    def excess(gap: float) -> float:
        return float((np.minimum(gap / gaps, 1) ** groups).mean() - _TAIL)

    return worst + float(optimize.brentq(excess, 0, gaps.max(), xtol=1e-13))


def _ends(values: np.ndarray, groups: float, worst: float, best: float) -> list[float]:
    """The interval, widened if need be to hold the score itself."""
    drawn = values[1:][np.isfinite(values[1:])]
    return [min(_low_end(drawn, groups, worst), values[0]), max(-_low_end(-drawn, groups, -best), values[0])]


def _deviation(values: np.ndarray, groups: float) -> float:
    """That of one group's score."""
    return float(np.nanstd(values[1:], dtype=np.float64) * math.sqrt(groups + 1))


def _reach(values: np.ndarray, groups: float) -> float:
    """How far off the missing group is put where a score has no bounds. Few groups tell little of their spread."""
    student = special.stdtrit(max(groups - 1, 1), _TAIL) / special.ndtri(_TAIL)
    return _REACH * _deviation(values, groups) * float(student)


def interval(score: Share | np.ndarray, groups: float) -> list[float] | None:
    """One score's low and high end. `groups` is their effective number, for a score that does not have its own."""
    values = score.values if isinstance(score, Share) else score
    if np.isfinite(values[1:]).sum() < RESAMPLES / 2 or not np.isfinite(values[0]):
        return None
    if not isinstance(score, Share):
        if (reach := _reach(values, groups)) <= 1e-9 * abs(values[0]):
            return None  # With no bounds and no spread, nothing can be said.
        floor = 0 if np.nanmin(values) >= 0 else -np.inf
        return _ends(values, groups, max(values[0] - reach, floor), values[0] + reach)
    low, high = _ends(values, score.groups, 0, 1)
    if score.by_class:
        lows, highs = score.by_class
        low, high = min(low, np.quantile(lows, _TAIL)), max(high, np.quantile(highs, 1 - _TAIL))
    # A score such as AP comes out high on few examples, and its resamples as much higher again.
    bias = 2 * float(np.nanmean(values[1:]) - values[0])
    return [max(round(float(low) - max(bias, 0), 9), 0.0), min(float(high) - min(bias, 0), 1.0)]


def as_details(draws: Resamples, resampled: Resampled) -> dict[str, Any]:
    """`intervals`; and the overall scores' `resamples`, packed, with their `resampling`, for comparing runs later."""
    intervals, packed, shares = {}, dict[str, str](), dict[str, float]()
    for name in _to_keep(list(resampled)):
        own, score = resampled[name], draws.scores.get(name)
        values = own.values if isinstance(own, Share) else own
        # A subclass may have given the name another meaning. A small gap is the resampling's own approximation.
        if not (isinstance(score, float | np.floating) and math.isclose(values[0], score, abs_tol=_MOST_GAP)):
            continue
        values = values + (score - values[0])
        own = dataclasses.replace(own, values=values) if isinstance(own, Share) else values
        if ends := interval(own, draws.count):
            intervals[name] = [float(f"{end:.6g}") for end in ends]
            if "/" not in name and len(packed) < _MOST_PACKED:
                packed[name] = base64.b64encode(values.astype("<f4").tobytes()).decode()
                shares |= {name: round(own.groups, 3)} if isinstance(own, Share) else {}
    resampling = {"key": draws.key, "groups": round(draws.count, 3), "groups_of_shares": shares}
    return {"intervals": intervals, "resamples": packed, "resampling": resampling}


def can_pair(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Whether two evaluations of the same examples had the same draws. Those of format 2 all had."""
    return bool(first.get("resampling", {}).get("key") == second.get("resampling", {}).get("key"))


def difference(first: Mapping[str, Any], second: Mapping[str, Any], name: str, is_paired: bool) -> list[float] | None:
    """The interval of the first evaluation's score less the second's, from their details. None if one has none.

    Args:
        is_paired: Whether both are of the same examples, and `can_pair`. What is hard for both models then cancels.
    """
    try:
        one, other = (np.frombuffer(base64.b64decode(each["resamples"][name]), "<f4") for each in (first, second))
        (low, high), (other_low, other_high) = first["intervals"][name], second["intervals"][name]
        values = one.astype(np.float64) - other
    except (KeyError, TypeError, ValueError):
        return None
    if not is_paired:  # Newcombe's method, which needs only the two intervals.
        below, above = math.hypot(one[0] - low, other_high - other[0]), math.hypot(high - one[0], other[0] - other_low)
        return [float(values[0] - below), float(values[0] + above)]
    if not (how := first.get("resampling")):
        return np.nanquantile(values[1:], [_TAIL, 1 - _TAIL]).tolist()
    groups = how["groups_of_shares"].get(name, how["groups"])
    reach = _reach(values, groups)
    if name not in how["groups_of_shares"]:
        return [float(end) for end in _ends(values, groups, values[0] - reach, values[0] + reach)]
    # Where a group is all right or all wrong, the missing one may be right for one model only. Where groups score
    # alike, as large masks do, it is not taken to part the two models by much more than they vary.
    spreads = [
        _deviation(each, groups) / math.sqrt(each[0] * (1 - each[0])) if 0 < each[0] < 1 else 1 for each in (one, other)
    ]
    reach = min(1, max(abs(values[0]) + reach, *spreads))
    return [float(end) for end in _ends(values, groups, -reach, reach)]
