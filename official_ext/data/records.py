"""An example as bytes: a short JSON header, then each array as it lies in memory."""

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


def decode(record: bytearray) -> Example:
    """The arrays are writable views of `record`."""
    position = _LENGTH_BYTES + int.from_bytes(record[:_LENGTH_BYTES], "little")
    example = {}
    for key, dtype, shape in json.loads(record[_LENGTH_BYTES:position]):
        array = np.frombuffer(record, dtype, math.prod(shape), position).reshape(shape)
        position += array.nbytes + _padding(array.nbytes)
        example[key] = array
    return example
