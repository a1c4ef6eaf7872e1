"""The cache of decoded splits: an entry is a folder, written once under a lock and renamed into place."""

import collections
import contextlib
import dataclasses
import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from pathlib import Path
from typing import Any, BinaryIO

import filelock
import numpy as np
import platformdirs

from official_ext.common import environment, files
from official_ext.common.errors import UserError
from official_ext.common.logs import log, progress_bar
from official_ext.data import fingerprint, records
from official_ext.data.examples import CachedExamples
from official_ext.data.resizing import SizeLimit
from official_ext.data.source import BadFileError, Item, Problem, Split
from official_ext.data.summary import Facts, Summary, inspect

# Raise it whenever a reader or the record format changes what an entry would hold.
_VERSION = 1
_RECORDS, _INDEX = "examples.bin", "index.json"
_EVICTION_STRIDE_BYTES = 1 << 28
_ITEMS_PER_JOB = 4


def cache_root(configured: str = "") -> Path:
    folder = configured or os.environ.get("OFFICIAL_EXT_CACHE_DIR") or platformdirs.user_cache_dir("official-ext")
    return Path(folder).expanduser()


def _in_threads(work: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    """`map` on every core, in order, reading only a little ahead so that memory stays flat."""

    def work_on_all(chunk: list[Any]) -> list[Any]:
        return [work(item) for item in chunk]

    workers, items = environment.usable_cores(), iter(items)
    pending: collections.deque[futures.Future[list[Any]]] = collections.deque()
    with futures.ThreadPoolExecutor(workers) as pool:
        while chunk := list(itertools.islice(items, _ITEMS_PER_JOB)):
            pending.append(pool.submit(work_on_all, chunk))
            if len(pending) > workers + 1:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()


def _listed(split: Split, problems: list[Problem]) -> Iterator[Item]:
    try:
        yield from split.items()
    except BadFileError as error:
        problems.append(error.problem)


class Cache:
    """Entries under one folder, within a limit on their total size. Processes may share it."""

    def __init__(self, root: Path, limit_gb: float) -> None:
        self._folder = root / "examples"
        self._limit_bytes = int(limit_gb * 1e9)

    def open(self, name: str, split: Split, limit: SizeLimit | None) -> CachedExamples:
        """The split's examples, decoded now unless an entry has them."""
        key = fingerprint.cache_key(split, [_VERSION, limit and dataclasses.asdict(limit)])
        entry = self._folder / key
        if (examples := self._read(entry)) is not None:
            return examples
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with self._lock(key):
                if (examples := self._read(entry)) is not None:
                    return examples
                if entry.exists():
                    log.warning("The cache entry %s is damaged; building it again.", entry)
                    files.remove(entry)
                log.info("Decoding and checking the %s split; later runs read it from the cache.", name)
                self._build(entry, name, split, limit)
                return self._load(entry)
        except OSError as error:
            raise UserError(
                f"The cache in {self._folder} cannot be written: {error}. Free some space, or point"
                " task.data.cache_dir or OFFICIAL_EXT_CACHE_DIR to another folder."
            ) from None

    def _lock(self, key: str, timeout: float = -1) -> filelock.BaseFileLock:
        return filelock.FileLock(self._folder / f"{key}.lock", timeout=timeout)

    def _load(self, entry: Path) -> CachedExamples:
        index = json.loads((entry / _INDEX).read_bytes())
        offsets = np.array(index["offsets"], np.int64)
        if (entry / _RECORDS).stat().st_size != offsets[-1]:
            raise ValueError("cut short")
        with contextlib.suppress(OSError):
            os.utime(entry)  # Marks it as recently used; a read-only cache still serves.
        spans = np.stack([offsets[:-1], offsets[1:]], axis=1)
        return CachedExamples(entry / _RECORDS, spans, Summary.from_json(index["summary"]))

    def _read(self, entry: Path) -> CachedExamples | None:
        try:
            return self._load(entry)
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def _build(self, entry: Path, name: str, split: Split, limit: SizeLimit | None) -> None:
        partial = entry.with_suffix(".partial")
        files.remove(partial)
        partial.mkdir()
        try:
            with open(partial / _RECORDS, "wb") as file:
                offsets, summary = self._write_records(file, name, split, limit)
            files.flush_to_disk(partial / _RECORDS)
            files.write_text(partial / _INDEX, json.dumps({"offsets": offsets, "summary": summary.to_json()}))
            self._evict(room_for=offsets[-1])
            partial.rename(entry)
        finally:
            files.remove(partial)

    def _write_records(
        self, file: BinaryIO, name: str, split: Split, limit: SizeLimit | None
    ) -> tuple[list[int], Summary]:
        def decode(item: Item) -> tuple[bytes, Facts] | Problem:
            result = inspect(item)
            if isinstance(result, Problem):
                return result
            return records.encode(limit.apply(result[0]) if limit else result[0]), result[1]

        summary, offsets = Summary(fingerprint.content_fingerprint(split)), [0]
        with progress_bar(f"Checking {name}", "example") as bar:
            for result in _in_threads(decode, _listed(split, summary.problems)):
                bar.update()
                if isinstance(result, Problem):
                    summary.problems.append(result)
                elif summary.add(result[1]):
                    offsets.append(offsets[-1] + file.write(result[0]))
                    self._keep_within_limit(name, *offsets[-2:])
        return offsets, summary

    def _keep_within_limit(self, name: str, size_before: int, size: int) -> None:
        if size > self._limit_bytes:
            raise UserError(
                f"task.data.cache_limit_gb: the {name} split alone needs more than {self._limit_bytes / 1e9:g} GB."
                " Raise the limit, or read the training split in place with task.train_data.stream=true."
            )
        if size // _EVICTION_STRIDE_BYTES > size_before // _EVICTION_STRIDE_BYTES:
            self._evict(room_for=size)

    def _evict(self, room_for: int) -> None:
        """Removes what killed writers left, then the least recently used entries."""
        for partial in self._folder.glob("*.partial"):
            with contextlib.suppress(filelock.Timeout), self._lock(partial.stem, timeout=0):
                files.remove(partial)
        entries = []
        for index in self._folder.glob(f"{'[0-9a-f]' * 32}/{_INDEX}"):
            with contextlib.suppress(OSError):  # Another process may be evicting too.
                size = sum(path.stat().st_size for path in index.parent.iterdir())
                entries.append((index.parent.stat().st_mtime_ns, size, index.parent))
        total = room_for + sum(size for _, size, _ in entries)
        for _, size, entry in sorted(entries):
            if total <= self._limit_bytes:
                break
            with contextlib.suppress(filelock.Timeout), self._lock(entry.name, timeout=0):
                files.remove(entry)
                total -= size
