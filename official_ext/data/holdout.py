"""A seeded validation share for data that has none."""

import collections
import dataclasses
import functools
from collections.abc import Iterator, Sequence

import numpy as np

from official_ext.data.source import Item, Split


def choose(groups: Sequence[str], fraction: float, seed: int) -> set[int]:
    """Positions to hold out: whole groups where there are several, and never everything."""
    members = collections.defaultdict(list)
    for position, group in enumerate(groups):
        members[group or position].append(position)
    units = list(members.values()) if len(members) > 1 else [[position] for position in range(len(groups))]
    wanted = max(1, round(fraction * len(groups)))
    held: set[int] = set()
    for unit in np.random.default_rng(seed).permutation(len(units))[:-1]:
        # A further unit is taken only if that comes closer to the share.
        if not held or len(held) + len(units[unit]) / 2 < wanted:
            held.update(units[unit])
    return held


def hold_out(split: Split, fraction: float, seed: int) -> tuple[Split, Split]:
    """Divides a split into a training and a validation split."""

    @functools.cache
    def held() -> set[int]:
        return choose([item.group for item in split.items()], fraction, seed)

    def part(is_held: bool) -> Split:
        def items() -> Iterator[Item]:
            return (item for position, item in enumerate(split.items()) if (position in held()) == is_held)

        settings = {**split.settings, "holdout": [fraction, seed, is_held]}
        return dataclasses.replace(split, items=items, settings=settings)

    return part(False), part(True)
