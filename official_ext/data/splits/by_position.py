"""The held-out share as formats 1 and 2 drew it: by the items' positions, with no regard to copies.

Their runs and studies find their share again through these functions, so what they choose must never change.
"""

import collections
import functools
from collections.abc import Sequence

import numpy as np

from official_ext.data.source import BadFileError, Item, Split
from official_ext.data.workers import threads
from official_ext.kinds import Declared, check_labels, count_labels

# Finding the classes of more examples than this would take too long, where each must be decoded for it.
MAX_DECODED = 20_000
_NO_CLASS = -1


def _units(groups: Sequence[str]) -> list[list[int]]:
    """The positions that are held out together: whole groups where there are several."""
    members = collections.defaultdict(list)
    for position, group in enumerate(groups):
        members[group or position].append(position)
    return list(members.values()) if len(members) > 1 else [[position] for position in range(len(groups))]


def choose(groups: Sequence[str], fraction: float, seed: int) -> set[int]:
    """Positions to hold out: whole groups where there are several, and never everything."""
    units = _units(groups)
    wanted = max(1, round(fraction * len(groups)))
    held: set[int] = set()
    for unit in np.random.default_rng(seed).permutation(len(units))[:-1]:
        # A further unit is taken only if that comes closer to the share.
        if not held or len(held) + len(units[unit]) / 2 < wanted:
            held.update(units[unit])
    return held


def choose_stratified(groups: Sequence[str], classes: Sequence[Sequence[int]], fraction: float, seed: int) -> set[int]:
    """As `choose`, with each class's share of the examples that have it, and at least one of them.

    `classes` has those of each example. Training keeps every class, and half of the examples unless
    `fraction` asks for more.
    """
    if not any(classes):
        return choose(groups, fraction, seed)
    units = _units(groups)
    units = [units[index] for index in np.random.default_rng(seed).permutation(len(units))]
    counts = [collections.Counter(label for at in unit for label in classes[at] or [_NO_CLASS]) for unit in units]
    totals: collections.Counter[int] = collections.Counter()
    holders = collections.defaultdict(list)
    for index, count in enumerate(counts):
        totals.update(count)
        for label in count:
            holders[label].append(index)
    wanted = max(1, round(fraction * len(groups)))
    held: set[int] = set()
    taken: collections.Counter[int] = collections.Counter()

    def take(index: int) -> None:
        empties = any(taken[label] + n == totals[label] for label, n in counts[index].items() if label != _NO_CLASS)
        fits = len(held) + len(units[index]) <= max(wanted, len(groups) / 2)
        if units[index][0] not in held and fits and not empties:
            held.update(units[index])
            taken.update(counts[index])

    # Rare classes go first, because their examples bring the common ones along.
    for label in sorted(totals, key=lambda label: (label == _NO_CLASS, totals[label], label)):
        for index in holders[label]:
            is_missing = not taken[label] and label != _NO_CLASS
            is_closer = taken[label] + counts[index][label] / 2 < fraction * totals[label]
            if is_missing or is_closer:
                take(index)
    # Rounding each class may leave the whole short.
    for index, count in enumerate(counts):
        is_short = any(taken[label] < fraction * totals[label] for label in count)
        if is_short and len(held) + len(units[index]) / 2 < wanted:
            take(index)
    return held or choose(groups, fraction, seed)


def _classes_of(kinds: Declared, item: Item) -> list[int]:
    try:
        if item.peek_classes:
            labels = item.peek_classes()
        else:
            example = item.load()
            labels = () if check_labels(example, kinds) else count_labels(example, kinds)
    except BadFileError:  # It is reported with the others, when its split is checked.
        return []
    return sorted({int(label) for label in labels if label >= 0})


def held_positions(split: Split, fraction: float, seed: int, stratify: bool, kinds: Declared = None) -> list[int]:
    """The positions of the split's items that are held out."""
    groups, to_decode = [], 0
    for item in split.items():
        groups.append(item.group)
        to_decode += item.peek_classes is None
    if not stratify or to_decode > MAX_DECODED:
        return sorted(choose(groups, fraction, seed))
    classes = list(threads.in_order(functools.partial(_classes_of, kinds), split.items()))
    return sorted(choose_stratified(groups, classes, fraction, seed))
