"""The cache on disk. An entry is a folder, written once under a lock and renamed into place.

The folder may be one that a user keeps files in too, so only files that we can prove ours are deleted.
"""

import contextlib
import errno
import functools
import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import filelock
import numpy as np

from official_ext.common import files
from official_ext.common.errors import UserError
from official_ext.common.logs import log
from official_ext.data import serialization
from official_ext.data.examples import OpenFile
from official_ext.data.source import Example

RECORDS, INDEX = "examples.bin", "index.json"

_NAME = re.compile(r"([0-9a-f]{32})(\.partial)?")
_INDEX_START = b'{"offsets": [0'
_EVICTION_STRIDE_BYTES = 1 << 28
# What reading an entry raises, if it is damaged or gone.
_UNSOUND = (OSError, ValueError, KeyError, TypeError)


# New records are stored in packs, so that a kill loses little and processes can share the work.
_LEAST_IN_A_PACK, _MOST_NEW_PACKS = 128, 32
# Each pack in use is an open file, and each round of labelling adds some. Past this many, the smaller half is joined.
_MOST_PACKS = 128


def _remove_own_files(folder: Path) -> None:
    """Removes the folder too, unless someone else has put a file in it."""
    if folder.is_symlink():
        return
    for name in (INDEX, RECORDS):
        (folder / name).unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        folder.rmdir()


def _size_if_ours(entry: Path) -> int | None:
    """An entry has a key for a name, both of our files, and an index that begins as ours do."""
    with contextlib.suppress(OSError), open(entry / INDEX, "rb") as index:
        if index.read(len(_INDEX_START)) == _INDEX_START and not entry.is_symlink():
            return sum((entry / name).stat().st_size for name in (INDEX, RECORDS))
    return None


class Writer:
    """Appends the records of a new entry."""

    def __init__(self, folder: "CacheFolder", file: BinaryIO, advice: str) -> None:
        self._folder, self._file, self._advice = folder, file, advice
        self.offsets = [0]

    def append(self, record: bytes) -> None:
        before = self.offsets[-1]
        with self._folder.reporting(self._advice):
            self.offsets.append(before + self._file.write(record))
            if self.offsets[-1] // _EVICTION_STRIDE_BYTES > before // _EVICTION_STRIDE_BYTES:
                self._folder.evict(room_for=self.offsets[-1])


class CacheFolder:
    """Entries by key, within a limit on their total size. Processes may share it."""

    def __init__(self, path: Path, limit_bytes: int) -> None:
        self.path, self.limit_bytes = path, limit_bytes

    @contextlib.contextmanager
    def reporting(self, advice: str) -> Iterator[None]:
        """Wraps the cache's own writes, so that an error in reading the user's files is not blamed on it."""
        try:
            yield
        except OSError as error:
            fix = "Point task.data.cache_dir or OFFICIAL_EXT_CACHE_DIR to another folder"
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                held = sum(size for _, size, _ in self._entries()) / 1e9
                fix += f", or free some space: its other entries take {held:.1f} GB, and are safe to delete"
            message = f"The cache in {self.path} cannot be written: {error.strerror or error}. {fix}. {advice}"
            raise UserError(message.strip()) from None

    def get(
        self,
        key: str,
        load: Callable[[Path, dict[str, Any]], Any],
        build: Callable[[Writer], dict[str, Any]],
        advice: str = "",
    ) -> Any:
        """What `load` makes of an entry's records file and index.

        Args:
            build: Called where there is no sound entry: it writes the records, and returns the rest of the index.
            advice: A way round the cache, for when it cannot be written.
        """
        entry = self.path / key
        with contextlib.suppress(*_UNSOUND):
            return self._load(entry, load)
        with contextlib.ExitStack() as stack:
            with self.reporting(advice):
                self.path.mkdir(parents=True, exist_ok=True)
                stack.enter_context(self._lock(key))
            with contextlib.suppress(*_UNSOUND):
                return self._load(entry, load)
            if (entry / INDEX).exists() or (entry / RECORDS).exists():
                log.warning("The cache entry %s is damaged; building it again.", entry)
            self._build(entry, build, advice)
            return self._load(entry, load)

    def find(self, key: str, load: Callable[[Path, dict[str, Any]], Any]) -> Any:
        """As `get`, but None where there is no sound entry."""
        with contextlib.suppress(*_UNSOUND):
            return self._load(self.path / key, load)
        return None

    def indexes(self, prefix: str) -> Iterator[tuple[str, dict[str, Any]]]:
        """The key and the index of each entry whose key begins so. This does not count as using them."""
        for entry in self.path.glob(prefix + "?" * (32 - len(prefix))):
            with contextlib.suppress(*_UNSOUND):
                yield entry.name, dict(json.loads((entry / INDEX).read_bytes()))

    def _lock(self, key: str, timeout: float = -1) -> filelock.BaseFileLock:
        return filelock.FileLock(self.path / f"{key}.lock", timeout=timeout)

    def _load(self, entry: Path, load: Callable[[Path, dict[str, Any]], Any]) -> Any:
        index = json.loads((entry / INDEX).read_bytes())
        if (entry / RECORDS).stat().st_size != index["offsets"][-1]:
            raise ValueError("cut short")
        with contextlib.suppress(OSError):
            os.utime(entry)  # Marks it as recently used; a read-only cache still serves.
        return load(entry / RECORDS, index)

    def _build(self, entry: Path, build: Callable[[Writer], dict[str, Any]], advice: str) -> None:
        partial = entry.with_suffix(".partial")
        with self.reporting(advice):
            _remove_own_files(entry)
            partial.mkdir(exist_ok=True)
            file = open(partial / RECORDS, "wb")  # noqa: SIM115  (closing it on a full disk raises again)
        try:
            writer = Writer(self, file, advice)
            rest = build(writer)
            with self.reporting(advice):
                file.close()
                (partial / INDEX).write_text(json.dumps({"offsets": writer.offsets, **rest}))
                for name in (RECORDS, INDEX):
                    files.flush_to_disk(partial / name)
                self.evict(room_for=writer.offsets[-1])
                if not entry.exists():
                    partial.rename(entry)
                    return
                for name in (RECORDS, INDEX):
                    os.replace(partial / name, entry / name)
        finally:
            with contextlib.suppress(OSError):
                file.close()
            _remove_own_files(partial)

    def _named_as_ours(self, is_partial: bool) -> list[Path]:
        named = ((path, _NAME.fullmatch(path.name)) for path in self.path.glob("*"))
        return [path for path, match in named if match and bool(match[2]) == is_partial and path.is_dir()]

    def _entries(self) -> list[tuple[int, int, Path]]:
        """Each entry's time of last use, size and path."""
        entries = []
        for entry in self._named_as_ours(is_partial=False):
            with contextlib.suppress(OSError):  # Another process may be evicting too.
                if (size := _size_if_ours(entry)) is not None:
                    entries.append((entry.stat().st_mtime_ns, size, entry))
        return entries

    def evict(self, room_for: int) -> None:
        """Removes what killed writers left, then the least recently used entries."""
        for partial in self._named_as_ours(is_partial=True):
            # A writer makes the records file first.
            if (partial / RECORDS).exists():
                with contextlib.suppress(OSError), self._lock(partial.stem, timeout=0):
                    _remove_own_files(partial)
        entries = self._entries()
        total = room_for + sum(size for _, size, _ in entries)
        for _, size, entry in sorted(entries):
            if total <= self.limit_bytes:
                break
            # A lock that is held times out with an OSError, as does another user's entry.
            with contextlib.suppress(OSError), self._lock(entry.name, timeout=0):
                _remove_own_files(entry)
                total -= size


def key_of(*parts: Any) -> str:
    """A hash of some buffers."""
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:32]


class _Place(NamedTuple):
    file: OpenFile
    start: int
    end: int


def _places(path: Path, index: dict[str, Any]) -> dict[str, _Place]:
    file, offsets = OpenFile(path), index["offsets"]
    return {key: _Place(file, *span) for key, *span in zip(index["keys"], offsets[:-1], offsets[1:], strict=True)}


class Records:
    """Stored records by their number. They pickle, to be read in another process of this machine."""

    def __init__(self, places: Sequence[_Place]) -> None:
        numbers = {file: number for number, file in enumerate(dict.fromkeys(place.file for place in places))}
        self._files = list(numbers)
        self._spans = np.array([(numbers[file], start, end) for file, start, end in places], np.int64)

    def __len__(self) -> int:
        return len(self._spans)

    def __getitem__(self, number: int) -> Example:
        file, start, end = self._spans[number].tolist()
        return serialization.decode(self._files[file].read(start, end))


class RecordStore:
    """The records of one `name` in a cache folder. A key must stand for all that its record depends on.

    Args:
        advice: A way round the cache, for when it cannot be written.
        rank: Processes on one machine start at different packs, and each finds the others' done.
    """

    def __init__(self, folder: CacheFolder, name: str, advice: str, rank: int = 0) -> None:
        self._folder, self._prefix, self._advice, self._rank = folder, key_of(name.encode())[:12], advice, rank

    def _holdings(self, keys: Iterable[str]) -> dict[str, set[str]]:
        """Which of the keys each pack has."""
        wanted, indexes = set(keys), self._folder.indexes(self._prefix)
        return {pack: own for pack, index in indexes if (own := wanted.intersection(index.get("keys", ())))}

    def missing(self, keys: Iterable[str]) -> set[str]:
        wanted = set(keys)
        return wanted.difference(*self._holdings(wanted).values())

    def _pack(self, keys: list[str], make: Callable[[], Iterable[Any]]) -> dict[str, _Place]:
        def build(writer: Writer) -> dict[str, Any]:
            for record in make():
                writer.append(record)
            return {"keys": keys}

        name = (self._prefix + key_of("".join(keys).encode()))[:32]
        places: dict[str, _Place] = self._folder.get(name, _places, build, self._advice)
        return places

    def _stored(self, keys: Sequence[str]) -> dict[str, _Place]:
        """Those that are there already, from few packs. The other packs grow old, and are evicted."""
        found: dict[str, _Place] = {}
        used = []
        for pack, own in sorted(self._holdings(keys).items(), key=lambda each: (-len(each[1]), each[0])):
            if (new := sorted(key for key in own if key not in found)) and (places := self._folder.find(pack, _places)):
                found.update((key, places[key]) for key in new)
                used.append(new)
        if len(used) > _MOST_PACKS:
            joined = [key for new in used[_MOST_PACKS // 2 :] for key in new]
            places = [found[key] for key in joined]
            found.update(self._pack(joined, lambda: (file.read(start, end) for file, start, end in places)))
        return found

    def get(
        self,
        keys: Sequence[str],
        make: Callable[[Sequence[int]], Iterable[bytes]],
        packs: Sequence[Sequence[int]] | None = None,
        on_progress: Callable[[int], None] = lambda _: None,
    ) -> Records:
        """A record for each key.

        Args:
            make: The records at some positions in `keys`. It is called for those that are not stored yet.
            packs: Positions that may only be made together.
            on_progress: Hears how many of the keys need no more work.
        """
        found = self._stored(keys)
        if packs is None:
            new = list({key: position for position, key in enumerate(keys) if key not in found}.values())
            # The size does not depend on what is there, so a process that comes later cuts the rest alike.
            size = max(_LEAST_IN_A_PACK, -(-len(keys) // _MOST_NEW_PACKS))
            packs = [new[start : start + size] for start in range(0, len(new), size)]
        packs = [pack for pack in packs if any(keys[position] not in found for position in pack)]
        done, first = len(keys) - sum(map(len, packs)), self._rank % max(len(packs), 1)
        on_progress(done)
        for pack in packs[first:] + packs[:first]:
            found.update(self._pack([keys[position] for position in pack], functools.partial(make, pack)))
            on_progress(done := done + len(pack))
        return Records([found[key] for key in keys])
