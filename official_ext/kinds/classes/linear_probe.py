"""For each image, what a linear head says that was fitted to all the other images' labels.

A trained head has seen each label, and repeats wrong ones. For ridge regression, the fit that leaves one example out
has a closed form, so one fit serves for all.
"""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

# From some examples' indices to their labels, [examples, classes] of 0 and 1.
Targets = Callable[[np.ndarray], np.ndarray]

_BLOCK = 2048
# The penalties that are tried, as shares of the features' mean variance times their number of examples.
_PENALTIES = (0.003, 0.03, 0.1, 0.3, 1, 3)
_SLOPES = np.geomspace(1, 64, 13)
_MIDPOINTS = np.linspace(0.1, 0.7, 7)
# The share of labels that is taken to be noise, so that a few wrong ones cannot flatten the probabilities.
_NOISE = 0.05
_MOST_VALUES_FOR_CHOOSING = 200_000


def blocks(count: int) -> list[np.ndarray]:
    return np.array_split(np.arange(count), -(-count // _BLOCK))


def likelihood(probs: np.ndarray, targets: np.ndarray, is_exclusive: bool) -> float:
    """The mean log likelihood of labels of which a few are noise."""
    if is_exclusive:
        return float(np.log((1 - _NOISE) * (probs * targets).sum(axis=1) + _NOISE / probs.shape[1]).mean())
    noise = _NOISE * targets.mean()
    return float(np.log((1 - 2 * noise) * np.where(targets, probs, 1 - probs) + noise + 1e-12).mean())


def _probabilities(values: np.ndarray, slope: float, midpoint: float | None) -> np.ndarray:
    if midpoint is not None:
        return np.asarray((1 + np.tanh(slope * (values - midpoint) / 2)) / 2)
    powers = np.exp(slope * (values - values.max(axis=1, keepdims=True)))
    return np.asarray(powers / powers.sum(axis=1, keepdims=True))


class _Ridge:
    def __init__(self, embeddings: np.ndarray, targets: Targets, weights: np.ndarray) -> None:
        self._embeddings, self._targets, self._weights = embeddings, targets, weights
        self._mean = (weights @ embeddings) / weights.sum()
        self._deviation = embeddings[:: -(-len(embeddings) // (8 * _BLOCK))].std(axis=0) + 1e-6
        gram, moments, totals = np.zeros(()), np.zeros(()), np.zeros(())
        for rows in blocks(len(embeddings)):
            features, own = self._features(rows), targets(rows)
            weighted = (features * weights[rows, None]).T
            gram, moments, totals = gram + weighted @ features, moments + weighted @ own, totals + weights[rows] @ own
        variances, self._axes = np.linalg.eigh(gram)
        self._variances, self._moments = variances.clip(0), self._axes.T @ moments
        self._shares = totals / weights.sum()

    def _features(self, rows: np.ndarray) -> np.ndarray:
        return np.asarray((self._embeddings[rows] - self._mean) / self._deviation, np.float64)

    def left_out(self, rows: np.ndarray, penalty: float) -> np.ndarray:
        features = self._features(rows) @ self._axes
        shrunk = features / (self._variances + penalty * self._variances.mean() + 1e-9)
        leverage = (self._weights[rows] * ((shrunk * features).sum(axis=1) + 1 / self._weights.sum()))[:, None]
        fitted = self._shares + shrunk @ self._moments
        return np.asarray((fitted - leverage * self._targets(rows)) / np.maximum(1 - leverage, 1e-9))


def probabilities(
    embeddings: np.ndarray, targets: Targets, weights: np.ndarray, is_exclusive: bool
) -> Callable[[np.ndarray], np.ndarray]:
    """A function from some examples' indices to their probabilities, [examples, classes].

    Args:
        weights: Of each example.
        is_exclusive: Whether an image has just one class.
    """
    ridge = _Ridge(np.nan_to_num(embeddings), targets, weights)
    rows = sample(len(embeddings), targets)
    wanted = targets(rows)

    def options() -> Iterator[tuple[float, float, float, float | None]]:
        for penalty in _PENALTIES:
            values = ridge.left_out(rows, penalty)
            for slope, midpoint in itertools.product(_SLOPES, [None] if is_exclusive else _MIDPOINTS.tolist()):
                yield (
                    likelihood(_probabilities(values, slope, midpoint), wanted, is_exclusive),
                    penalty,
                    slope,
                    midpoint,
                )

    _, penalty, slope, midpoint = max(options(), key=lambda option: option[0])
    return lambda rows: _probabilities(ridge.left_out(rows, penalty), slope, midpoint)


def sample(count: int, targets: Targets) -> np.ndarray:
    """Examples enough to choose a few settings by."""
    most = max(200, min(_BLOCK, _MOST_VALUES_FOR_CHOOSING // targets(np.zeros(1, int)).shape[1]))
    return np.random.default_rng(0).permutation(count)[:most]
