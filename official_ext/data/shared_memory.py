"""Carries a value's arrays from one process to another, outside Python's lock.

The memory is an anonymous file. It is not in /dev/shm, whose size therefore does not matter, and it has no name
that a killed process could leave behind.
"""

import dataclasses
import os
import pickle
import tempfile
from typing import IO, Any

import numpy as np

# TensorFlow copies an array that is not aligned to this, and holds the lock meanwhile.
_ALIGNMENT = 64
_MOST_BYTES_A_CALL = 1 << 30


@dataclasses.dataclass(frozen=True)
class Stored:
    """A pickle whose arrays lie in a shared file, each at a start and end."""

    pickled: bytes
    spans: list[tuple[int, int]]


def new_file() -> IO[bytes]:
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("official-ext-batch"), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)


def write(descriptor: int, value: Any) -> Stored:
    buffers: list[pickle.PickleBuffer] = []
    pickled, spans, position = pickle.dumps(value, 5, buffer_callback=buffers.append), [], 0
    for buffer in buffers:
        rest, start = buffer.raw(), position + -position % _ALIGNMENT
        position = start
        while rest:
            written = os.pwrite(descriptor, rest, position)
            rest, position = rest[written:], position + written
        spans.append((start, position))
    return Stored(pickled, spans)


def read(descriptor: int, stored: Stored) -> Any:
    """A copy, so the file is free for the next value."""
    size = stored.spans[-1][1] if stored.spans else 0
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    memory = memory[-memory.ctypes.data % _ALIGNMENT :][:size]
    for start in range(0, size, _MOST_BYTES_A_CALL):
        os.preadv(descriptor, [memory[start : start + _MOST_BYTES_A_CALL].data], start)
    return pickle.loads(stored.pickled, buffers=[memory[start:end] for start, end in stored.spans])
