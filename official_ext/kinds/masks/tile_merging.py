"""One mask from overlapping tiles. Their logits are blended, so that no tile's edge shows."""

import math

import numpy as np

from official_ext.kinds.fields import Arrays
from official_ext.kinds.windows import TileMerger, Windows

# A larger image gets no `logits`.
MOST_LOGITS_KEPT = 1 << 25

_PROBABILITY = "foreground_probability"


class MaskRows:
    """Finishes a mask from the top down, holding only one row of windows.

    Without `logits` of the tile's size, each pixel is taken from the window whose centre is nearest.
    `threshold` is as in `Mask`.
    """

    def __init__(self, windows: Windows, threshold: float | None = None) -> None:
        self._windows, self._threshold = windows, threshold
        # By name, [window's height, image's width, ...], from the top of the present row of windows.
        self._bands: Arrays = {}

    def _band(self, name: str, like: np.ndarray) -> np.ndarray:
        if name not in self._bands:
            self._bands[name] = np.zeros((len(like), self._windows.image_size[1], *like.shape[2:]), like.dtype)
        return self._bands[name]

    def add(self, number: int, outputs: Arrays) -> Arrays | None:
        """Takes the next window's outputs. After the last of a row, returns those of the pixel rows that are done."""
        windows, tile, mask = self._windows, self._windows[number], outputs["mask"]
        row, column = divmod(number, len(windows.lefts))
        (height, width), columns = tile.size, slice(tile.left, tile.left + tile.size[1])
        is_own_row = windows.nearest(tile.top + np.arange(height) + 0.5, 0) == row
        is_own_column = windows.nearest(tile.left + np.arange(width) + 0.5, 1) == column
        np.copyto(self._band("mask", mask)[:, columns], mask, where=is_own_row[:, None] & is_own_column)
        logits = outputs.get("logits")
        if logits is not None and logits.shape[:-1] == mask.shape and logits.shape[-1] > 1:
            weights = windows.weights(number)
            self._band("logits", logits)[:, columns] += weights[..., None] * logits
            self._follow_the_mask(mask, logits, weights, tile.left)
        if column < len(windows.lefts) - 1:
            return None
        done = windows.tops[row + 1] - tile.top if row + 1 < len(windows.tops) else height
        return self._finish(done, _PROBABILITY in outputs)

    def _follow_the_mask(self, mask: np.ndarray, logits: np.ndarray, weights: np.ndarray, left: int) -> None:
        """A task may pick another class than the best, as by a threshold. Its pick then votes with the best logit."""
        best = logits.argmax(axis=-1)
        y, x = np.nonzero((mask != best) & (mask >= 0) & (mask < logits.shape[-1]))
        if len(y):
            change = weights[y, x] * (logits[y, x, best[y, x]] - logits[y, x, mask[y, x]])
            swaps = self._band("swaps", logits)
            swaps[y, x + left, mask[y, x]] += change
            swaps[y, x + left, best[y, x]] -= change

    def _finish(self, count: int, has_probability: bool) -> Arrays:
        rows = {name: band[:count].copy() for name, band in self._bands.items()}
        for band in self._bands.values():
            band[:-count] = band[count:]
            band[-count:] = 0
        if "logits" not in rows:
            return rows
        mask, logits = rows["mask"], rows["logits"]
        votes = logits + rows.pop("swaps") if "swaps" in rows else logits
        np.copyto(mask, votes.argmax(axis=-1), casting="unsafe", where=(mask >= 0) & (mask < logits.shape[-1]))
        if has_probability and logits.shape[-1] == 2:
            rows[_PROBABILITY] = (1 + np.tanh((logits[..., 1] - logits[..., 0]) / 2)) / 2
            if self._threshold is not None:
                np.copyto(mask, rows[_PROBABILITY] > self._threshold, where=mask >= 0)
        return rows


class MaskMerger(TileMerger):
    def __init__(self, windows: Windows, threshold: float | None = None) -> None:
        super().__init__(windows)
        self._rows, self._top = MaskRows(windows, threshold), 0
        self._whole: Arrays = {}

    def add(self, number: int, outputs: Arrays) -> None:
        if not (rows := self._rows.add(number, outputs)):
            return
        for name, values in rows.items():
            shape = (*self.windows.image_size, *values.shape[2:])
            if name != "logits" or math.prod(shape) <= MOST_LOGITS_KEPT:
                if name not in self._whole:
                    self._whole[name] = np.empty(shape, values.dtype)
                self._whole[name][self._top : self._top + len(values)] = values
        self._top += len(rows["mask"])

    def result(self) -> Arrays:
        return self._whole
