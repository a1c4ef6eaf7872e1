"""An example as bytes: a short JSON header, then each array as it lies in memory, or a large one compressed."""

import functools
import itertools
import json
import zlib
from collections.abc import Mapping

import numpy as np

from official_ext.data.images import decoding
from official_ext.data.source import Example

# From this size on, the room that an array takes matters more than the time to decode it again.
LARGE_BYTES = 8_000_000

_RAW, _IMAGE_FILE, _DEFLATED, _BYTES = "raw", "image file", "deflated", "bytes"
_LENGTH_BYTES = 4
_ALIGNMENT = 8


def _padding(size: int) -> int:
    return -size % _ALIGNMENT


def _stored(array: np.ndarray, files: Mapping[int, bytes] | None) -> tuple[str, bytes]:
    """The form in which an array is kept, and its bytes."""
    if array.dtype.hasobject:
        ends = np.cumsum([len(each) for each in array], dtype="<i8")
        return _BYTES, b"".join([ends.tobytes(), *array])
    if files is None or array.nbytes < LARGE_BYTES:
        return _RAW, array.tobytes()
    # The checksum shows that the reader has not changed the pixels since they were decoded.
    file = files.get(decoding.checksum(array)) if files else None
    if file is not None and len(file) < array.nbytes / 2:
        return _IMAGE_FILE, file
    return _DEFLATED, zlib.compress(np.ascontiguousarray(array).data, 1)


def encode(example: Example, files: Mapping[int, bytes] | None = None) -> bytes:
    """With `files`, from `decoding.remembering_files`, large arrays are kept compactly and with no loss."""
    layout, parts = [], []
    for key, value in example.items():
        array = np.asarray(value)
        if array.dtype.hasobject and not (array.ndim == 1 and all(isinstance(each, bytes) for each in array)):
            raise TypeError(f"An example's '{key}' must be an array of numbers, text or bytes, not of objects.")
        form, data = _stored(array, files)
        layout.append([key, array.dtype.str, array.shape, form, len(data)])
        parts += [data, bytes(_padding(len(data)))]
    header = json.dumps(layout).encode()
    header += b" " * _padding(_LENGTH_BYTES + len(header))
    return b"".join([len(header).to_bytes(_LENGTH_BYTES, "little"), header, *parts])


@functools.lru_cache(maxsize=256)
def _layout(header: bytes) -> list[tuple[str, tuple[int, ...], np.dtype, str, int, int]]:
    """Each array's key, shape, type, form, start and end. Small examples share a header, so it is parsed once."""
    position, arrays = _LENGTH_BYTES + len(header), []
    for key, dtype, shape, form, size in json.loads(header):
        arrays.append((key, tuple(shape), np.dtype(dtype), form, position, position + size))
        position += size + _padding(size)
    return arrays


def decode(record: bytearray | memoryview) -> Example:
    """The arrays are writable. The raw ones are views of `record`."""
    header = bytes(record[_LENGTH_BYTES : _LENGTH_BYTES + int.from_bytes(record[:_LENGTH_BYTES], "little")])
    example: Example = {}
    for key, shape, dtype, form, start, end in _layout(header):
        if form == _RAW:
            example[key] = np.ndarray(shape, dtype, record, start)
        elif form == _BYTES:
            ends, data = np.ndarray(shape, "<i8", record, start).tolist(), bytes(record[start + 8 * shape[0] : end])
            example[key] = np.fromiter((data[first:last] for first, last in itertools.pairwise([0, *ends])), object)
        elif form == _IMAGE_FILE:
            example[key] = decoding.decode_image(bytes(record[start:end]), "an image in the cache")
        else:
            example[key] = np.ndarray(shape, dtype, bytearray(zlib.decompress(record[start:end])))
    return example
