"""The data cache: decoded splits, the checks of streamed ones, parsed annotation files, and derived values."""

import contextlib
import dataclasses
import functools
import itertools
import json
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs

from official_ext.common import environment
from official_ext.common.errors import UserError
from official_ext.common.logs import log, progress_bar
from official_ext.data import fingerprint, serialization
from official_ext.data.cache.store import CacheFolder, Writer
from official_ext.data.examples import (
    CachedExamples,
    CheckedExamples,
    Facts,
    OpenFile,
    Scan,
    Summary,
    inspect,
    require_seekable,
)
from official_ext.data.images import decoding, likeness
from official_ext.data.images.resizing import SizeLimit
from official_ext.data.source import BadFileError, Example, Item, Parsed, Problem, Split
from official_ext.data.workers import threads
from official_ext.data.workers.pool import Workers
from official_ext.kinds import Declared
from official_ext.kinds import dispatch as stored_kinds

# A smaller file is parsed in a tenth of a second.
LEAST_BYTES = 2_000_000
# For fewer items, a worker takes longer to start than it saves.
ITEMS_FOR_A_WORKER = 2000
_ITEMS_A_CALL = 16

# Raise it whenever a reader or the record format changes what an entry would hold.
_VERSION = 7

# An example's record, its facts and its signature.
Decoded = tuple[bytes, Facts, bytes]


class _ParsedRecords(Mapping[str, Any]):
    """An annotation file's records, by key. It pickles without them, so a worker process holds none."""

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


def _work_on(work: Callable[[Item], Any], items: Sequence[Item], start: int) -> list[Any]:
    return [work(item) for item in items[start : start + _ITEMS_A_CALL]]


def _probe(work: Callable[[Item], Any], item: Item) -> bytes:
    return repr(work(item)).encode()


def _map_items(work: Callable[[Item], Any], items: Iterable[Item], can_list: bool) -> Generator[Any, None, None]:
    """`map`, in worker processes if that pays. Without `can_list`, items hold their bytes and are taken as needed."""
    listed = list(items) if can_list else []
    count = min(environment.usable_cores(), len(listed) // ITEMS_FOR_A_WORKER)
    if count < 2:
        yield from threads.in_order(work, listed if can_list else items)
        return
    with contextlib.closing(Workers("A file may be crashing its decoder, or memory may be short.")) as workers:
        fall_back = functools.partial(log.debug, "The split is checked on threads: %s")
        probe = functools.partial(_probe, work, listed[0])
        call = workers.function(functools.partial(_work_on, work, listed), count, fall_back, probe)
        calls = threads.in_order(call, range(0, len(listed), _ITEMS_A_CALL), items_per_job=1)
        yield from itertools.chain.from_iterable(calls)


def cache_root(configured: str = "") -> Path:
    folder = configured or os.environ.get("OFFICIAL_EXT_CACHE_DIR") or platformdirs.user_cache_dir("official-ext")
    return Path(folder).expanduser()


def _stream_key(name: str) -> str:
    return f"task.{'train' if name == 'train' else 'validation'}_data.stream"


def _listed(split: Split, problems: list[Problem]) -> Iterator[Item]:
    try:
        yield from split.items()
    except BadFileError as error:
        problems.append(error.problem)


def _signature(example: Example, compares: bool) -> bytes:
    return likeness.signature(example["image"]).tobytes() if compares else bytes(likeness.SIZE)


def _decode_for_training(limit: SizeLimit | None, kinds: Declared, compares: bool, item: Item) -> Decoded | Problem:
    if isinstance(result := inspect(item, kinds), Problem):
        return result
    example, facts = result
    return serialization.encode(limit.apply(example, kinds) if limit else example), facts, _signature(example, compares)


def _decode_for_scoring(kinds: Declared, compares: bool, item: Item) -> Decoded | Problem:
    """These keep their size and are seldom read, so large ones are stored compressed."""
    with decoding.remembering_files(serialization.LARGE_BYTES) as files:
        if isinstance(result := inspect(item, kinds), Problem):
            return result
    return serialization.encode(result[0], files), result[1], _signature(result[0], compares)


def _only_check(kinds: Declared, compares: bool, item: Item) -> Decoded | Problem:
    result = inspect(item, kinds)
    return result if isinstance(result, Problem) else (b"", result[1], _signature(result[0], compares))


def _scan(
    name: str, split: Split, decode: Callable[[bool, Item], Decoded | Problem], keep: Callable[[bytes], None]
) -> dict[str, Any]:
    """Decodes every item, and returns the index. `keep` gets each good one's record, then its part of the `Scan`."""
    summary = Summary(fingerprint.content_fingerprint(split))
    # Generated examples are independent, however alike they look.
    work = functools.partial(decode, "generated" not in split.settings)
    results = _map_items(work, _listed(split, summary.problems), split.seekable)
    with progress_bar(f"Checking {name}", "example") as bar, contextlib.closing(results):
        for position, result in enumerate(results):
            bar.update()
            if isinstance(result, Problem):
                summary.problems.append(result)
            elif summary.add(result[1]):
                keep(result[0])
                keep(Scan.encode(position, *result[1:]))
    return {"summary": summary.to_json()}


def _load_examples(path: Path, index: dict[str, Any]) -> CachedExamples:
    offsets = np.array(index["offsets"], np.int64)
    spans = np.stack([offsets[:-1], offsets[1:]], axis=1)
    examples = CachedExamples(path, spans[::2], Summary.from_json(index["summary"]))
    examples.scan = Scan(OpenFile(path), spans[1::2])
    return examples


class Cache:
    """Work on splits that is done once. In each method, `code` is the `fingerprint.of_code` of the split's reader."""

    def __init__(self, root: Path, limit_gb: float, kinds: Declared = None) -> None:
        self._kinds = kinds
        self._folder = CacheFolder(root / "examples", int(limit_gb * 1e9))

    def _key(self, split: Split, *settings: Any) -> str:
        return fingerprint.cache_key(split, [_VERSION, likeness.VERSION, stored_kinds.to_json(self._kinds), *settings])

    def open(
        self, name: str, split: Split, limit: SizeLimit | None, code: str = "", advice: str = ""
    ) -> CachedExamples:
        """The split's examples, decoded now unless an entry has them. `advice` is a way round a full cache."""
        is_training = name == "train" or limit is not None
        advice = advice or f"Or stream it: {_stream_key(name)}=true reads the {name} split in place."

        def build(writer: Writer) -> dict[str, Any]:
            def keep(record: bytes) -> None:
                if writer.offsets[-1] + len(record) > self._folder.limit_bytes:
                    raise UserError(
                        f"task.data.cache_limit_gb: the {name} split alone needs more than"
                        f" {self._folder.limit_bytes / 1e9:g} GB. Raise the limit. {advice}"
                    )
                writer.append(record)

            log.info("Decoding and checking the %s split; later runs read it from the cache.", name)
            decode = functools.partial(_decode_for_training, limit) if is_training else _decode_for_scoring
            return _scan(name, split, functools.partial(decode, self._kinds), keep)

        key = self._key(split, code, is_training, limit and dataclasses.asdict(limit))
        return self._folder.get(key, _load_examples, build, advice)

    def scan(self, name: str, split: Split, code: str = "") -> tuple[Summary, Scan]:
        """What checking a split finds. Its examples are not cached."""
        require_seekable(split, _stream_key(name))

        def build(writer: Writer) -> dict[str, Any]:
            log.info("Checking the %s split, which is read in place.", name)
            return _scan(name, split, functools.partial(_only_check, self._kinds), writer.append)

        empty = self._folder.get(self._key(split, code, "in place"), _load_examples, build)
        return empty.summary, empty.scan

    def check_in_place(self, name: str, split: Split, code: str = "") -> CheckedExamples:
        """The split's examples, read from the user's files."""
        summary, scan = self.scan(name, split, code)
        items = list(_listed(split, []))
        examples = CheckedExamples([items[position] for position, _ in scan.facts()], summary, self._kinds)
        examples.scan = scan
        return examples

    def parse_once(self, path: str, settings: Any, parse: Callable[[], Parsed]) -> Parsed:
        """What `parse` makes of a file. `settings`, as JSON, must change whenever that would."""
        if not os.path.isfile(path) or os.path.getsize(path) < LEAST_BYTES:
            return parse()

        def build(writer: Writer) -> dict[str, Any]:
            header, records = parse()
            for record in records.values():
                writer.append(json.dumps(record, separators=(",", ":")).encode())
            return {"header": header, "keys": list(records)}

        def load(records: Path, index: dict[str, Any]) -> Parsed:
            return index["header"], _ParsedRecords(records, index["keys"], index["offsets"])

        key = fingerprint.cache_key(Split(list, [path]), ["parsed", [_VERSION, settings]])
        parsed: Parsed = self._folder.get(key, load, build)
        return parsed

    def remember(self, split: Split, settings: Any, compute: Callable[[], Any]) -> Any:
        """A JSON value that follows from a split and `settings`, computed unless an entry has it."""
        key = self._key(split, "value", settings)
        return self._folder.get(key, lambda _, index: index["value"], lambda _: {"value": compute()})
