"""The bicubic kernel, for NumPy arrays and tensors alike."""

from typing import Any

OFFSETS = (-1, 0, 1, 2)

# OpenCV's and PyTorch's; TensorFlow's own bicubic resize has -0.5.
_CUBIC = -0.75


def weights(offset: int, gap: Any) -> Any:
    """The weights of the pixels at `offset` from the floor of each sampled place, which lie `gap` from that place."""
    if offset in (0, 1):
        return ((_CUBIC + 2) * gap - (_CUBIC + 3)) * gap * gap + 1
    return _CUBIC * (((gap - 5) * gap + 8) * gap - 4)
