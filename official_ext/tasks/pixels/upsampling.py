"""Logits at the size of a large photograph, a few rows at a time. Whole, 21 classes at 24 megapixels take 2 GB."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf

MOST_LOGITS_AT_ONCE = 1 << 25

_MOST_LOGITS_IN_A_STRIP = 1 << 21


def strips(logits: np.ndarray, size: Sequence[int]) -> Iterator[np.ndarray]:
    """[rows, width, classes] from the top down, with the arithmetic of `tf.image.resize`, so with its values."""
    (height, width), (source_height, _, classes) = size, logits.shape
    places = (np.arange(height, dtype=np.float32) + 0.5) * (np.float32(source_height) / np.float32(height)) - 0.5
    above, below = (rounded(places).clip(0, source_height - 1).astype(int) for rounded in (np.floor, np.ceil))
    shares = (places - np.floor(places))[:, None, None]
    step = max(1, _MOST_LOGITS_IN_A_STRIP // (width * classes))
    for top in range(0, height, step):
        rows = slice(top, top + step)
        first, last = above[rows][0], below[rows][-1]
        wide = tf.image.resize(logits[first : last + 1], [last + 1 - first, width]).numpy()
        upper, strip = wide[above[rows] - first], wide[below[rows] - first]
        strip -= upper
        strip *= shares[rows]
        strip += upper
        yield strip


class LargePrediction(Mapping[str, np.ndarray]):
    """One image's served outputs. They are made when they are read, and `logits` only if they are."""

    def __init__(
        self, logits: np.ndarray, size: Sequence[int], classify: Callable[[tf.Tensor], dict[str, tf.Tensor]]
    ) -> None:
        self._logits, self._size, self._classify = logits, size, classify

    def longest_side_that_fits(self) -> int:
        """The image's longer side, once it is shrunk so far that its logits may be held whole."""
        excess = math.prod(self._size) * self._logits.shape[-1] / MOST_LOGITS_AT_ONCE
        return int(max(self._size) / math.sqrt(max(excess, 1)))

    @functools.cached_property
    def _others(self) -> dict[str, np.ndarray]:
        parts = [self._classify(tf.constant(strip[None])) for strip in strips(self._logits, self._size)]
        return {name: np.concatenate([part[name][0] for part in parts]) for name in parts[0]}

    def __getitem__(self, name: str) -> np.ndarray:
        return np.asarray(tf.image.resize(self._logits, self._size)) if name == "logits" else self._others[name]

    def __contains__(self, name: object) -> bool:
        return name == "logits" or name in self._others

    def __iter__(self) -> Iterator[str]:
        return iter(["logits", *self._others])

    def __len__(self) -> int:
        return 1 + len(self._others)
