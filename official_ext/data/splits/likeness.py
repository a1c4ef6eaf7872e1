"""Finds the images that are one picture, from a small signature of each."""

import cv2
import numpy as np

# Signatures of another version cannot be compared with today's.
VERSION = 1
_SIDE = 32
SIZE = _SIDE * _SIDE


def signature(image: np.ndarray) -> np.ndarray:
    """uint8 [SIZE], of an image [height, width] or [height, width, channels] of any type."""
    grey = np.nan_to_num(np.atleast_3d(image), posinf=0, neginf=0).mean(axis=2, dtype=np.float32)
    small = cv2.resize(grey, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA)
    return np.asarray(cv2.normalize(small, None, 0, 255, cv2.NORM_MINMAX, cv2.CV_8U)).ravel()


def _unit(signatures: np.ndarray) -> np.ndarray:
    rows = np.diff(np.asarray(signatures, np.float32).reshape(-1, SIZE), axis=1)
    return np.asarray(rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1))


def matches(signatures: np.ndarray, others: np.ndarray) -> np.ndarray:
    """int64 [n, 2], sorted: an index into `signatures` and one into `others`, where those are one picture.

    Every image that has a match is in a pair, but one with very many copies is not paired with them all.
    Blank images match nothing, so compare identities too.
    """
    return np.argwhere(_unit(signatures) @ _unit(others).T > 0.98)
