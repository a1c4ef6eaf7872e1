"""The differences between an export's outputs and the evaluated model's, summed over images."""

import collections
from collections.abc import Mapping

import numpy as np

# Runtimes add in different orders. This is a share of an output's largest value, or of 1 if that is less.
TOLERANCE = 1e-3
LEAST_EQUAL_SHARE = 0.999


def _near_ties(logits: np.ndarray | None, shape: tuple[int, ...]) -> np.ndarray:
    """Where the two best classes are so close that rounding may pick either."""
    if logits is None or logits.shape[:-1] != shape or logits.shape[-1] < 2:
        return np.zeros(shape, bool)
    second, best = np.moveaxis(np.sort(logits, axis=-1)[..., -2:], -1, 0)
    return np.asarray(best - second <= TOLERANCE / 10 * max(1, np.abs(logits).max()))


class Comparison:
    """What a kind reports its differences to.

    Attributes:
        quantized: The export is then judged by its score, and the differences are only reported.
    """

    def __init__(self, quantized: bool = False) -> None:
        self.quantized = quantized
        self._largest: dict[str, float] = collections.defaultdict(float)
        self._limits: dict[str, float] = collections.defaultdict(float)
        # By name: how many were compared, how many differ, and how many of those are no near tie.
        self._counts: dict[str, np.ndarray] = collections.defaultdict(lambda: np.zeros(3, np.int64))
        self._least_shares: dict[str, float] = {}

    def add_difference(self, name: str, difference: float, limit: float = np.inf) -> None:
        """The export fails if the largest `difference` of this name is over the largest `limit`."""
        self._largest[name] = max(self._largest[name], float(difference))
        self._limits[name] = max(self._limits[name], limit)

    def add_matches(
        self, name: str, same: np.ndarray, excused: np.ndarray | bool = False, least_share: float = LEAST_EQUAL_SHARE
    ) -> None:
        """The export fails unless `least_share` of all items of this name are the `same`, or `excused` as ties."""
        self._counts[name] += [np.size(same), np.sum(~same), np.sum(~(same | excused))]
        self._least_shares[name] = least_share

    def add_output(self, name: str, expected: Mapping[str, np.ndarray], found: Mapping[str, np.ndarray]) -> None:
        """Compares one output value by value: floats within rounding, and others but for ties in `logits`."""
        value, other = np.asarray(expected[name]), np.asarray(found[name])
        if value.dtype.kind == "f":
            finite = np.isfinite(value)
            scale = max(1.0, float(np.abs(value).max(initial=0, where=finite)))
            self.add_difference(name, np.abs(value - other).max(initial=0, where=finite), TOLERANCE * scale)
        else:
            same = np.asarray(value == other)
            self.add_matches(name, same, False if same.all() else _near_ties(expected.get("logits"), same.shape))

    @property
    def max_difference(self) -> dict[str, float]:
        """By float output, and by whatever else a kind measured."""
        return dict(self._largest)

    @property
    def equal_share(self) -> dict[str, float]:
        """By integer output, and by whatever else a kind matched."""
        return {name: float(1 - differing / total) for name, (total, differing, _) in self._counts.items() if total}

    def excesses(self) -> list[str]:
        """The differences that are more than rounding."""
        found = [f"{name} differs by {most:.3g}" for name, most in self._largest.items() if most > self._limits[name]]
        for name, (total, _, clear) in self._counts.items():
            if clear > total * (1 - self._least_shares[name]):
                found.append(f"{name} differs in {clear / total:.2%} of its values")
        return found
