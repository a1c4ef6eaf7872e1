"""Carries a value's arrays from one process to another, outside Python's lock.

The memory is an anonymous file. It is not in /dev/shm, whose size therefore does not matter, and it has no name
that a killed process could leave behind.
"""

import collections
import dataclasses
import mmap
import os
import pickle
import tempfile
import weakref
from typing import Any

import numpy as np

# TensorFlow uses an array in place if it is aligned to this. Any other it copies, and holds the lock meanwhile.
_ALIGNMENT = 64


@dataclasses.dataclass(frozen=True)
class Stored:
    """A pickle whose arrays lie in a shared file, each from a start to an end."""

    pickled: bytes
    spans: list[tuple[int, int]]


def write(descriptor: int, value: Any) -> Stored:
    buffers: list[pickle.PickleBuffer] = []
    pickled, spans, position = pickle.dumps(value, 5, buffer_callback=buffers.append), [], 0
    for buffer in buffers:
        start = position = position + -position % _ALIGNMENT
        rest = buffer.raw()
        while rest:
            written = os.pwrite(descriptor, rest, position)
            rest, position = rest[written:], position + written
        spans.append((start, position))
    return Stored(pickled, spans)


class SharedFile:
    """It is freed with the last reference to it, or to an array in it."""

    def __init__(self) -> None:
        if hasattr(os, "memfd_create"):
            self.descriptor = os.memfd_create("official-ext-batch")
        else:
            with tempfile.TemporaryFile() as file:
                self.descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self.descriptor)
        self._mapped: mmap.mmap | bytearray = bytearray()

    def view(self, size: int) -> np.ndarray:
        if size > len(self._mapped):
            self._mapped = mmap.mmap(self.descriptor, 0)
        return np.frombuffer(self._mapped, np.uint8, size)


class SharedFiles:
    """Files that are used again once nothing refers to their arrays. Any thread may use them.

    Attributes:
        most_lent: While callers hold that many values, further ones are copied out, so that open files stay few.
    """

    def __init__(self) -> None:
        self.most_lent = 0
        self._free: collections.deque[SharedFile] = collections.deque()
        self._lent: set[SharedFile] = set()

    def take(self) -> SharedFile:
        try:
            return self._free.pop()
        except IndexError:
            return SharedFile()

    def read(self, file: SharedFile, stored: Stored) -> Any:
        """The value that was written to a file. This takes the file back."""
        memory = file.view(max((end for start, end in stored.spans if end > start), default=0))
        if len(self._lent) < self.most_lent:
            self._lent.add(file)
            weakref.finalize(memory, self._take_back, file)
        else:
            memory = memory.copy()
            self._free.append(file)
        return pickle.loads(stored.pickled, buffers=[memory[start:end] for start, end in stored.spans])

    def _take_back(self, file: SharedFile) -> None:
        self._lent.remove(file)
        self._free.append(file)

    def close(self) -> None:
        self._free = collections.deque(maxlen=0)
