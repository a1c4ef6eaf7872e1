"""Finds the examples that are not independent: copies of one picture, frames of one video, patches of one scene."""

import dataclasses
from collections.abc import Hashable, Sequence

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from official_ext.data.splits import likeness


@dataclasses.dataclass(frozen=True)
class Groups:
    """`numbers` has each example's group, from 0 in the order of their first examples. `notes` says what was grouped
    and why, a sentence for each cause; it is empty if every example stands alone."""

    numbers: np.ndarray
    notes: tuple[str, ...] = ()


def find_groups(
    names: Sequence[str], identities: Sequence[Hashable], signatures: np.ndarray, given: Sequence[str]
) -> Groups:
    """`names` are paths, `signatures` is [examples, likeness.SIZE], and `given` the user's group of each, or ""."""
    first: dict[Hashable, int] = {}
    pairs = [(first.setdefault(("identity", each), index), index) for index, each in enumerate(identities)]
    pairs += [(first.setdefault(("given", each), index), index) for index, each in enumerate(given) if each]
    edges = np.vstack([np.array(pairs, np.int64).reshape(-1, 2), likeness.matches(signatures, signatures)])
    graph = sparse.coo_array((np.ones(len(edges)), edges.T), shape=(len(names), len(names)))
    count, numbers = csgraph.connected_components(graph, directed=False)
    notes = (f"{len(names):,} images are {count:,} groups.",) if count < len(names) else ()
    return Groups(numbers.astype(np.int64), notes)
