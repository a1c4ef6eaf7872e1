"""How sure a score is: its spread over resamples of the examples, drawn with replacement.

Past GROUPS examples, they are put in that many fixed groups, and the groups are drawn. That estimates the same spread,
at a cost that does not grow with the split.
"""

import base64
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from scipy import sparse

RESAMPLES, GROUPS, LEVEL = 500, 1000, 0.95

_MOST_DENSE, _MOST_IN_A_GROUP = 1 << 12, 1 << 14
_MOST_SCORES = 64
_MOST_GAP = 2e-3

# Each score's value for the split itself, and then for each resample.
Resampled = dict[str, np.ndarray]


def group_of(index: Any) -> np.ndarray:
    """The group of an example's index, or of an array of them. A hash keeps the files' order out of the groups."""
    mixed = index
    for _ in range(3):
        mixed = (mixed ^ mixed >> 16) * 0x45D9F3B % (1 << 32)
    return np.where(index < GROUPS, index, (mixed >> 8) % GROUPS)


@dataclasses.dataclass
class GroupSums:
    """One measure's sum in each group. `rows` is None for a measure that is too large to keep so."""

    shape: tuple[int, ...]
    is_sparse: bool
    rows: dict[int, Any] | None = dataclasses.field(default_factory=dict)

    def add(self, group: int, value: Any) -> None:
        if value.shape != self.shape:
            self.rows = None
        if self.rows is not None:
            row = value.reshape(1, -1)
            self._add_row(group, sparse.csr_array(row) if self.is_sparse or row.shape[1] > _MOST_DENSE else row)

    def _add_row(self, group: int, row: Any) -> None:
        if self.rows is not None:
            total = self.rows[group] = self.rows[group] + row if group in self.rows else row
            # A sparse array's size counts only the values that it holds.
            self.rows = self.rows if total.size <= _MOST_IN_A_GROUP else None

    def merge(self, other: "GroupSums") -> None:
        if other.rows is None or other.shape != self.shape:
            self.rows = None
        for group, row in (other.rows or {}).items():
            self._add_row(group, row)


class Resamples:
    """The same seeded draws for every model that is scored on these examples, so that two can be compared in pairs.

    Every result has 1 + RESAMPLES rows, of which the first is for the split as it is.
    """

    def __init__(self, indices: Sequence[int], sums: Mapping[str, GroupSums]) -> None:
        self._sums = sums
        self._groups, self._group_of = np.unique(group_of(np.array(indices, np.int64)), return_inverse=True)
        count = len(self._groups)
        drawn = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), RESAMPLES)
        self._weights = np.vstack([np.ones(count), drawn])
        self._by_group = np.ascontiguousarray(self._weights.T, np.float32)

    def totals(self, values: np.ndarray) -> np.ndarray:
        """Each resample's sum of `values`, which have a row for each example, in order."""
        by_group = np.zeros((len(self._groups), *values.shape[1:]))
        np.add.at(by_group, self._group_of, values)
        return np.tensordot(self._weights, by_group, 1)

    def running_counts(self, examples: np.ndarray, places: np.ndarray, length: int) -> np.ndarray:
        """[length, resamples]: the items at or before each place. Item i is at `places[i]`, in `examples[i]`."""
        inside = places < length
        cells = places[inside], self._group_of[examples[inside]]
        items = sparse.csr_array((np.ones(len(cells[0]), np.float32), cells), (length, len(self._groups)))
        counts: np.ndarray = items @ self._by_group
        return np.cumsum(counts, axis=0, out=counts)

    def sums(self, name: str) -> Iterator[Any]:
        """Each resample's sum of one of the numbers or arrays that `measure` gave."""
        own = self._sums[name]
        assert own.rows
        empty = next(iter(own.rows.values())) * 0
        rows = [own.rows.get(group, empty) for group in self._groups.tolist()]
        if not sparse.issparse(empty):
            yield from (self._weights @ np.vstack(rows)).astype(empty.dtype).reshape(-1, *own.shape)
            return
        table = sparse.coo_array(sparse.vstack(rows))
        cells, columns = np.unique(table.col, return_inverse=True)
        used = sparse.csr_array((table.data, (columns, table.row)), (len(cells), len(rows)), np.float64)
        for weights in self._weights:
            values = (used @ weights).astype(empty.dtype)
            if own.is_sparse:
                yield sparse.csr_array((values, np.unravel_index(cells, own.shape)), own.shape)
            else:
                whole = np.zeros(own.shape, empty.dtype)
                whole.flat[cells] = values
                yield whole

    def summarized(self, summarize: Callable[[dict[str, Any]], dict[str, Any]]) -> Resampled:
        """The numbers that `summarize` gives for each resample's sums."""
        if not all(each.rows for each in self._sums.values()):
            return {}
        columns = {name: self.sums(name) for name in self._sums}
        found: Resampled = {}
        for row, size in enumerate(self.totals(np.ones(len(self._group_of)))):
            scores = summarize({**{name: next(each) for name, each in columns.items()}, "num_examples": int(size)})
            if not row:
                names = [name for name, value in scores.items() if isinstance(value, float | np.floating)]
                found = {name: np.full(1 + RESAMPLES, np.nan) for name in _to_keep(names)}
            for name, values in found.items():
                values[row] = np.nan if scores.get(name) is None else scores[name]
        return found


def _to_keep(names: Sequence[str]) -> list[str]:
    """Of many classes, no single one's scores."""
    return [name for name in names if len(names) <= _MOST_SCORES or "/" not in name]


def interval(values: np.ndarray) -> list[float] | None:
    """The percentile interval of one score's values, widened if need be to hold the score itself."""
    drawn = values[1:][np.isfinite(values[1:])]
    if len(drawn) < RESAMPLES / 2 or not np.isfinite(values[0]):
        return None
    low, high = np.quantile(drawn, [(1 - LEVEL) / 2, (1 + LEVEL) / 2])
    return [float(min(low, values[0])), float(max(high, values[0]))]


def as_details(scores: Mapping[str, Any], resampled: Resampled) -> dict[str, Any]:
    """`intervals`, and the `resamples` of the overall scores, packed, for comparing runs later."""
    intervals, packed = {}, dict[str, str]()
    for name in _to_keep(list(resampled)):
        values, score = resampled[name], scores.get(name)
        # A subclass may have given the name another meaning. A small gap is the resampling's own approximation.
        if not (isinstance(score, float | np.floating) and math.isclose(values[0], score, abs_tol=_MOST_GAP)):
            continue
        if ends := interval(values := values + (score - values[0])):
            intervals[name] = [float(f"{end:.6g}") for end in ends]
            if "/" not in name and len(packed) < _MOST_SCORES:
                packed[name] = base64.b64encode(values.astype("<f4").tobytes()).decode()
    return {"intervals": intervals, "resamples": packed}


def difference(first: Mapping[str, Any], second: Mapping[str, Any], name: str, is_paired: bool) -> list[float] | None:
    """The interval of the first evaluation's score less the second's, from their details. None if one has none.

    Args:
        is_paired: Whether both are of the same examples. What is hard for both models then cancels.
    """
    try:
        one, other = (np.frombuffer(base64.b64decode(each["resamples"][name]), "<f4") for each in (first, second))
        return interval(one - (other if is_paired else np.append(other[0], np.roll(other[1:], 1))))
    except (KeyError, TypeError, ValueError, IndexError):
        return None
