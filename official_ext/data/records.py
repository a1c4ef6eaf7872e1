"""An example as bytes: a short JSON header, then each array as it lies in memory."""

import functools
import json
import math

import numpy as np

from official_ext.data.source import Example

_LENGTH_BYTES = 4
_ALIGNMENT = 8


def _padding(size: int) -> int:
    return -size % _ALIGNMENT


def encode(example: Example) -> bytes:
    arrays = {key: np.asarray(value) for key, value in example.items()}
    for key, array in arrays.items():
        if array.dtype.hasobject:
            raise TypeError(f"An example's '{key}' must be an array of numbers or text, not of objects.")
    header = json.dumps([[key, array.dtype.str, array.shape] for key, array in arrays.items()]).encode()
    header += b" " * _padding(_LENGTH_BYTES + len(header))
    parts = [len(header).to_bytes(_LENGTH_BYTES, "little"), header]
    for array in arrays.values():
        parts += [array.tobytes(), bytes(_padding(array.nbytes))]
    return b"".join(parts)


@functools.lru_cache(maxsize=256)
def _layout(header: bytes) -> list[tuple[str, tuple[int, ...], np.dtype, int]]:
    """Each array's key, shape, type and place. Small examples share a header, so it is parsed once."""
    position, arrays = _LENGTH_BYTES + len(header), []
    for key, dtype, shape in json.loads(header):
        arrays.append((key, tuple(shape), np.dtype(dtype), position))
        size = math.prod(shape) * np.dtype(dtype).itemsize
        position += size + _padding(size)
    return arrays


def decode(record: bytearray) -> Example:
    """The arrays are writable views of `record`."""
    header = bytes(record[_LENGTH_BYTES : _LENGTH_BYTES + int.from_bytes(record[:_LENGTH_BYTES], "little")])
    return {key: np.ndarray(shape, dtype, record, position) for key, shape, dtype, position in _layout(header)}
