"""Large annotation files, parsed once. The cache keeps a record for each image, which is read when it is needed."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from official_ext.data import fingerprint
from official_ext.data.cache_folder import CacheFolder, Writer
from official_ext.data.examples import OpenFile
from official_ext.data.source import Parsed, Split

# A smaller file is parsed in a tenth of a second.
LEAST_BYTES = 2_000_000


class _Records(Mapping[str, Any]):
    """It pickles without the records, so a worker process holds none."""

    def __init__(self, path: Path, keys: list[str], offsets: list[int]) -> None:
        self._file, self._offsets = OpenFile(path), np.array(offsets, np.int64)
        self._places = {key: place for place, key in enumerate(keys)}

    def __getitem__(self, key: str) -> Any:
        place = self._places[key]
        return json.loads(bytes(self._file.read(*self._offsets[place : place + 2].tolist())))

    def __contains__(self, key: object) -> bool:
        return key in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


def once(folder: CacheFolder, path: str, settings: Any, parse: Callable[[], Parsed]) -> Parsed:
    """What `parse` makes of a file. `settings`, as JSON, must change whenever that would."""
    if not os.path.isfile(path) or os.path.getsize(path) < LEAST_BYTES:
        return parse()

    def build(writer: Writer) -> dict[str, Any]:
        header, records = parse()
        for record in records.values():
            writer.append(json.dumps(record, separators=(",", ":")).encode())
        return {"header": header, "keys": list(records)}

    def load(records: Path, index: dict[str, Any]) -> Parsed:
        return index["header"], _Records(records, index["keys"], index["offsets"])

    parsed: Parsed = folder.get(fingerprint.cache_key(Split(list, [path]), ["parsed", settings]), load, build)
    return parsed
