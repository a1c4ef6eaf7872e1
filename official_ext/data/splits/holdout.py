"""Chooses the groups to validate on, for data that has no validation split.

Each group draws a number from its own content, and is held out if that is below the fraction. So no file bears on
another. Only where this leaves a class far from its share are the groups nearest to the fraction taken or given up.
"""

import collections
import dataclasses
import hashlib
import math
from collections.abc import Sequence

import numpy as np

from official_ext.data.source import grouped

# With fewer groups of a class, not even a perfect score shows that the model is right more often than not.
FEWEST_GROUPS = 6

_NO_CLASS, _ALL = -1, -2


@dataclasses.dataclass(frozen=True)
class Share:
    fraction: float
    seed: int
    stratify: bool = True


@dataclasses.dataclass
class _Group:
    draw: float
    members: list[int]
    counts: collections.Counter[int]


def _draw(seed: int, key: str) -> float:
    return int.from_bytes(hashlib.sha256(ascii((seed, key)).encode()).digest()[:7]) / 2**56


def _limits(groups: int, fraction: float, usual: float) -> tuple[float, float]:
    """The least and the most of a class's `groups` to hold out. `usual` is an average class's share."""
    share = fraction * groups
    # Wide enough for most draws, but a few groups are not left to chance.
    slack = max(0.0, min(share - 4, 0.45 * share, 2 * math.sqrt(share * (1 - fraction))))
    # A rare class gives more than its share, up to a third.
    least = max(1, share - slack, min(FEWEST_GROUPS, max(share, min(groups // 3, usual))))
    return least, max(least, share + slack)


class _Choice:
    """The groups that are held out so far, and the limits that they are to meet, in examples of each class."""

    def __init__(self, groups: Sequence[_Group], fraction: float) -> None:
        self.totals, self.taken, holders = (collections.Counter[int]() for _ in range(3))
        self.held: set[int] = set()
        for group in groups:
            self.totals.update(group.counts)
            holders.update(group.counts.keys())
        usual = fraction * float(np.mean([count for label, count in holders.items() if label >= 0] or [0]))
        self.least: dict[int, float] = {}
        self.most: dict[int, float] = {}
        for label, count in holders.items():
            limits = _limits(count, fraction, usual if label >= 0 else 0)
            least, most = (limit * self.totals[label] / count for limit in limits)
            self.least[label], self.most[label] = (round(least), round(most)) if label == _ALL else (least, most)
        self.least[_NO_CLASS] = 0
        self.room = max(self.most[_ALL], self.totals[_ALL] / 2)

    def add(self, group: _Group) -> None:
        self.held.update(group.members)
        self.taken.update(group.counts)

    def can_take(self, group: _Group) -> bool:
        """Training keeps some of every class, and half of the examples unless the fraction asks for more."""
        is_last = any(self.taken[at] + n == self.totals[at] for at, n in group.counts.items() if at != _NO_CLASS)
        return group.members[0] not in self.held and not is_last and len(self.held) + len(group.members) <= self.room

    def comes_closer(self, group: _Group, label: int, goal: float) -> bool:
        return self.taken[label] + group.counts[label] / 2 < goal


def choose(
    numbers: Sequence[int],
    keys: Sequence[str],
    classes: Sequence[Sequence[int]],
    share: Share,
    kept: np.ndarray | None = None,
    barred: np.ndarray | None = None,
) -> np.ndarray:
    """Whether each example is held out. It may be that none can be.

    Args:
        numbers: Each example's group.
        keys: Text that follows from each example's content. A group draws from the least of its keys.
        kept: The examples that are held out in any case.
        barred: Those that cannot be. In a group with any of these or of `kept`, each example is one or the other.
    """
    kept, barred = (np.zeros(len(keys), bool) if each is None else each for each in (kept, barred))
    members = grouped((pair, index) for index, pair in enumerate(zip(numbers, kept.tolist(), strict=True)))
    groups = []
    for own in members.values():
        labels = (label for at in own for label in (share.stratify and classes[at]) or [_NO_CLASS])
        counts = collections.Counter([*labels, *[_ALL] * len(own)])
        groups.append(_Group(_draw(share.seed, min(keys[at] for at in own)), own, counts))
    if not groups:
        return kept
    groups.sort(key=lambda group: group.draw)
    choice = _Choice(groups, share.fraction)
    for group in groups:
        if kept[group.members[0]]:
            choice.add(group)
    free = [group for group in groups if not (kept[group.members[0]] or barred[group.members[0]])]
    # New images are mostly there to be learned from, even where the old ones leave the share short.
    if (new := sum(len(group.members) for group in free)) < len(keys):
        choice.room = min(choice.room, len(choice.held) + math.ceil(max(0.5, share.fraction) * new))
    _take_share(choice, free, share.fraction)
    return np.isin(np.arange(len(keys)), list(choice.held))


def _take_share(choice: _Choice, free: Sequence[_Group], fraction: float) -> None:
    holders = grouped((label, group) for group in free for label in group.counts)
    # Rare classes go first, because their examples bring the common ones along.
    for label in sorted(holders, key=lambda label: (label < 0, label == _ALL, choice.totals[label], label)):
        for group in holders[label]:
            if choice.comes_closer(group, label, choice.least[label]) and choice.can_take(group):
                is_short = (choice.taken[at] < choice.most[at] for at in group.counts if at != _ALL)
                if label != _ALL or any(is_short):
                    choice.add(group)
        if label != _NO_CLASS and not choice.taken[label]:
            for group in sorted(filter(choice.can_take, holders[label]), key=lambda group: len(group.members))[:1]:
                choice.add(group)
    for group in (group for group in free if group.draw < fraction):
        fits = {label: choice.comes_closer(group, label, choice.most[label]) for label in group.counts}
        if fits.pop(_ALL) and any(fits.values()) and choice.can_take(group):
            choice.add(group)


def stretches(numbers: Sequence[int], fraction: float) -> np.ndarray:
    """Cuts each group into runs of neighbours, of which about two make the share."""
    sizes, places = collections.Counter(numbers), collections.Counter[int]()
    count, cut = math.ceil(2 / min(fraction, 0.5)), []
    for number in numbers:
        cut.append(number * count + places[number] * count // sizes[number])
        places[number] += 1
    return np.array(cut, np.int64)
