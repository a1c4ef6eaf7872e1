"""Records by key, many to an entry of the cache, so that only the new ones are ever made."""

import functools
import hashlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from official_ext.data import records
from official_ext.data.cache_folder import CacheFolder, Writer
from official_ext.data.examples import OpenFile
from official_ext.data.source import Example

# New records are stored in packs, so that a kill loses little and processes can share the work.
_LEAST_IN_A_PACK, _MOST_NEW_PACKS = 128, 32
# Each pack in use is an open file, and each round of labelling adds some. Past this many, the smaller half is joined.
_MOST_PACKS = 128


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
        return records.decode(self._files[file].read(start, end))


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
