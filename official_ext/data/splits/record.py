"""What is known of a split's examples, and which of them a run, and those that it started from, learned from."""

import dataclasses
import functools
import hashlib
import io
import itertools
import json
import os
import zipfile
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from official_ext.common.errors import UserError
from official_ext.data import fingerprint
from official_ext.data.examples import Scan, spread
from official_ext.data.images import likeness
from official_ext.data.source import BadFileError, Item, Split
from official_ext.data.splits import holdout, user_groups
from official_ext.data.splits.groups import Groups, find_groups
from official_ext.data.workers import threads

# A streamed training split with more examples than this is not decoded beforehand. They are known by their names.
MAX_SCANNED = 50_000
_BY_NAME = "~"
# Signatures take room. The examples past this many are recognised by their identities, names and groups alone.
MAX_SIGNATURES = 10_000

# Called with JSON settings and a function, it gives the function's JSON result, from the cache if that has it.
Remember = Callable[[Any, Callable[[], Any]], Any]

_TEXT = ("names", "identities", "given", "notes", "location", "group_setting", "fraction", "is_cut")
_ARRAYS = ("groups", "learned", "held", "seen", "signed", "signatures")


@dataclasses.dataclass(frozen=True)
class Inventory:
    """The usable examples of one of a source's splits, in order.

    Attributes:
        given: Each one's group, by `task.data.group` or by its reader; empty where neither gives one.
        positions: Each one's place among the split's items, of which some may be unusable.
        signatures: Reads [examples, likeness.SIZE].
    """

    names: list[str]
    identities: list[str]
    given: list[str]
    classes: list[list[int]]
    positions: list[int]
    signatures: Callable[[], np.ndarray]

    def __len__(self) -> int:
        return len(self.names)

    @classmethod
    def of_scan(cls, scan: Scan) -> "Inventory":
        inventory = cls([], [], [], [], [], scan.signatures)
        for position, facts in scan.facts():
            inventory._add(position, facts.name, facts.identity, facts.group, list(facts.class_counts))
        return inventory

    @classmethod
    def of_names(cls, split: Split) -> "Inventory":
        """Decodes no image."""
        inventory = cls([], [], [], [], [], lambda: np.zeros((len(inventory), likeness.SIZE), np.uint8))
        found = threads.in_order(lambda item: (item, _peek(item)), split.items(), items_per_job=256)
        for position, (item, classes) in enumerate(found):
            inventory._add(position, item.name, name_identity(item.name), item.group, classes)
        return inventory

    def _add(self, position: int, name: str, identity: str, group: str, classes: Sequence[int]) -> None:
        self.positions.append(position)
        self.names.append(name)
        self.identities.append(identity)
        self.given.append(group)
        self.classes.append(sorted({int(label) for label in classes if label >= 0}))


def is_too_large(split: Split) -> bool:
    return any(True for _ in itertools.islice(split.items(), MAX_SCANNED, None))


def _peek(item: Item) -> list[int]:
    try:
        return list(item.peek_classes()) if item.peek_classes else []
    except BadFileError:  # It is named when its turn comes.
        return []


def name_identity(name: str) -> str:
    """Stands in for the identity of an image that is not decoded: its file's name and size, without the folder."""
    size = fingerprint.size_of(name) or fingerprint.size_of(name.rpartition("#")[0])
    return _BY_NAME + hashlib.sha256(ascii((os.path.basename(name), size)).encode()).hexdigest()[:16]


def _none(dtype: Any, *shape: int) -> Any:
    return dataclasses.field(default_factory=lambda: np.zeros((0, *shape), dtype))


@dataclasses.dataclass(frozen=True, eq=False)
class Record:
    """A row for each example of the data, then one for each that the model knows and the data lacks.

    Attributes:
        learned: Whether the model learned from that very image.
        held: Whether it is in the held-out share.
        seen: Whether the model learned from it, or from another of its group.
        signed: The rows that have a signature in `signatures`.
        notes: What was grouped, and why.
        location: Where the run's data was.
        group_setting: The run's `task.data.group`.
        fraction: Its `task.data.holdout_fraction`.
        is_cut: Whether the share is stretches of groups, because no whole one could be spared.
    """

    names: list[str] = dataclasses.field(default_factory=list)
    identities: list[str] = dataclasses.field(default_factory=list)
    given: list[str] = dataclasses.field(default_factory=list)
    groups: np.ndarray = _none(np.int64)
    learned: np.ndarray = _none(bool)
    held: np.ndarray = _none(bool)
    seen: np.ndarray = _none(bool)
    signed: np.ndarray = _none(np.int64)
    signatures: np.ndarray = _none(np.uint8, likeness.SIZE)
    notes: Sequence[str] = ()
    location: str = ""
    group_setting: str = ""
    fraction: float = 0
    is_cut: bool = False

    @functools.cached_property
    def rows(self) -> dict[str, int]:
        """By identity."""
        return {identity: row for row, identity in enumerate(self.identities)}

    @functools.cached_property
    def knows_names(self) -> bool:
        """Whether some rows are of a split that was too large to decode."""
        return any(identity.startswith(_BY_NAME) for identity in self.identities)

    def among(self, identities: Sequence[str], rows: np.ndarray) -> np.ndarray:
        """Whether each identity is that of one of the rows, which are given as a mask."""
        own = {self.identities[row] for row in np.flatnonzero(rows).tolist()}
        return np.array([identity in own for identity in identities], bool)

    def joined(self, other: "Record") -> "Record":
        """What two models have learned from together. What either has seen is seen, even if the other held it out."""
        if not (self.identities and other.identities):
            return self if self.identities else other
        columns: dict[str, Any] = {name: getattr(self, name) + getattr(other, name) for name in _TEXT[:3]}
        columns |= {name: np.concatenate([getattr(self, name), getattr(other, name)]) for name in _ARRAYS}
        columns["groups"][len(self.groups) :] += self.groups.max() + 1
        columns["signed"][len(self.signed) :] += len(self.identities)
        both = dataclasses.replace(self, **columns, is_cut=self.is_cut or other.is_cut)
        return dataclasses.replace(both, seen=both.among(both.identities, both.seen))

    def to_bytes(self) -> bytes:
        text = {"likeness": likeness.VERSION, **{name: getattr(self, name) for name in _TEXT}}
        arrays = {name: getattr(self, name) for name in _ARRAYS}
        np.savez_compressed(file := io.BytesIO(), text=np.frombuffer(json.dumps(text).encode(), np.uint8), **arrays)
        return file.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes, path: object) -> "Record":
        try:
            with np.load(io.BytesIO(data)) as file:
                text = json.loads(file["text"].tobytes())
                names = _ARRAYS if text["likeness"] == likeness.VERSION else _ARRAYS[:-2]
                return cls(**{name: text[name] for name in _TEXT}, **{name: file[name] for name in names})
        except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise UserError(
                f"{path} is damaged ({error!r}), and it says which images the run learned from. Restore it, or delete"
                " it to have that worked out again from the run's data."
            ) from None


@dataclasses.dataclass(frozen=True)
class History:
    """What the model knew before this data was opened.

    Attributes:
        load: Reads the record, which may take decoding an old run's data.
        is_own: Whether it is of this very run. If not, it is of the weights that a new run starts from.
    """

    load: Callable[[], Record] = Record
    is_own: bool = False


class _Rows:
    """The data's examples, followed by those of an earlier record that the data lacks."""

    def __init__(self, parts: Sequence[Inventory], earlier: Record) -> None:
        self._parts, self._earlier = parts, earlier
        self.count = sum(map(len, parts))
        is_present = np.isin(earlier.identities, [each for part in parts for each in part.identities])
        self._absent = np.flatnonzero((earlier.learned | earlier.held) & ~is_present)
        self.names, self.identities, self.given = map(self._column, ("names", "identities", "given"))

    def _column(self, name: str) -> list[str]:
        before = getattr(self._earlier, name)
        return [*(each for part in self._parts for each in getattr(part, name)), *(before[at] for at in self._absent)]

    def signatures(self) -> np.ndarray:
        earlier, absent = self._earlier, np.zeros((len(self._absent), likeness.SIZE), np.uint8)
        _, rows, places = np.intersect1d(self._absent, earlier.signed, return_indices=True)
        absent[rows] = earlier.signatures[places]
        return np.concatenate([*(part.signatures() for part in self._parts), absent])

    def groups(self, remember: Remember) -> Groups:
        own = [each for part in self._parts for each in part.classes]
        has_one_each = all(len(each) == 1 for each in own)
        classes = [*(each[0] for each in own), *[-1] * len(self._absent)] if has_one_each else None

        def compute() -> Any:
            found = find_groups(self.names, self.identities, self.signatures(), self.given, classes)
            return found.numbers.tolist(), found.notes

        inputs = json.dumps([self.names, self.identities, self.given, classes, self._earlier.signed.tolist()])
        numbers, notes = remember(["groups", likeness.VERSION, hashlib.sha256(inputs.encode()).hexdigest()], compute)
        return Groups(np.array(numbers, np.int64), tuple(notes))


def _in_group_with(groups: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return np.isin(groups, groups[rows])


def tail(name: str, depth: int = 2) -> str:
    """The end of a path, which a copy of the data has too."""
    return "/".join(name.split("/")[-depth:])


def _held_rows(record: Record, names: Sequence[str], identities: Sequence[str]) -> np.ndarray:
    """Runs of formats 1 and 2 may have held out one file and learned from its copy. Their names tell them apart."""
    held = record.among(identities, record.held)
    tails = {tail(record.names[row]) for row in np.flatnonzero(record.held).tolist()}
    for row in np.flatnonzero(held & record.among(identities, record.learned)).tolist():
        held[row] = tail(names[row]) in tails
    return held


def applied(record: Record, parts: Sequence[Inventory], group_setting: str, remember: Remember) -> Record:
    """A run's own record, for the data as it is now: moved, relabelled, grown, or another altogether."""
    rows = _Rows(parts, record)
    known = np.array([record.rows.get(identity, -1) for identity in rows.identities], np.int64)
    is_settled = (known >= 0) & (group_setting == record.group_setting)
    found = Groups(record.groups[known], tuple(record.notes)) if is_settled.all() else rows.groups(remember)
    learned = record.among(rows.identities, record.learned)
    seen = _in_group_with(found.numbers, learned)
    # Added frames move the cuts in a clip, but do not make the model know a frame that it did not.
    seen[is_settled] = record.seen[known[is_settled]]
    held = _held_rows(record, rows.names, rows.identities)
    # A held-out file that was saved again in its place, or that another decoder reads a little differently.
    held_names = {record.names[row] for row in np.flatnonzero(record.held).tolist()}
    held |= (known < 0) & np.array([name in held_names for name in rows.names], bool)
    columns = rows.names, rows.identities, rows.given, found.numbers
    return Record(*columns, learned, held, seen, notes=found.notes, is_cut=record.is_cut)


def _choose(
    train: Inventory, groups: np.ndarray, learned: np.ndarray, kept: np.ndarray, share: holdout.Share
) -> tuple[np.ndarray, bool]:
    """The held-out examples of `train`, which has the first rows; and whether groups had to be cut."""
    size = int(groups.max(initial=-1)) + 1
    votes = np.bincount(groups[kept], minlength=size) - np.bincount(groups[learned], minlength=size)
    # A new example follows its group. If it joins images from both sides, it follows the greater part.
    kept = (kept | (~learned & (votes[groups] > 0)))[: len(train)]
    barred = _in_group_with(groups, learned)[: len(train)] & ~kept
    own = zip(train.given, train.identities, strict=True)
    keys = [given if given.startswith(user_groups.PREFIX) else identity for given, identity in own]
    is_one_scene = len(set(train.given)) == 1 and train.given[0] and not (kept | barred).any()
    numbers = [0] * len(train) if is_one_scene else groups[: len(train)].tolist()
    held = holdout.choose(numbers, keys, train.classes, share, kept, barred)
    if held.any() or barred.any() or len(train) < 2:
        return held, False
    # As with two scenes that each have a class of their own.
    held = holdout.choose(numbers, keys, train.classes, dataclasses.replace(share, stratify=False))
    sides = [{label for at in np.flatnonzero(held == side) for label in train.classes[at]} for side in (False, True)]
    if sides[0] & sides[1]:
        return held, False
    cut = holdout.stretches(numbers, share.fraction)
    _, firsts, copies = np.unique(train.identities, return_index=True, return_inverse=True)
    # Identical files stay together, unless there is nothing else.
    cut = cut[firsts][copies] if len(firsts) > 1 else cut
    return holdout.choose(cut.tolist(), train.identities, train.classes, share), True


def of_new_run(
    inherited: Record,
    parts: Mapping[str, Inventory],
    share: holdout.Share | np.ndarray | None,
    group_setting: str,
    remember: Remember,
) -> Record:
    """The record of a run that trains on `parts["train"]`, which must come first. It has no signatures yet.

    Args:
        inherited: That of its starting weights.
        share: What to hold out of that split: how to choose it, or a mask of its examples.
    """
    rows, train = _Rows(list(parts.values()), inherited), parts.get("train")
    found, count = rows.groups(remember), len(train or ())
    learned = inherited.among(rows.identities, inherited.learned)
    kept = inherited.among(rows.identities, inherited.held & ~inherited.seen)
    if group_setting != inherited.group_setting:
        kept &= ~_in_group_with(found.numbers, learned)
    held, is_cut = kept.copy(), inherited.is_cut and bool(kept[:count].any())
    held[: rows.count] = False
    if train and isinstance(share, holdout.Share):
        if share.fraction < inherited.fraction:
            kept &= _in_group_with(found.numbers, learned)  # The others draw again, for the smaller share.
        held[:count], was_cut = _choose(train, found.numbers, learned, kept, share)
        is_cut |= was_cut
        is_apart = held & (kept | was_cut)
        is_apart[count:] = False
    else:
        held[:count], is_apart = False if share is None else share, np.zeros(len(held), bool)
    learned[:count] |= ~held[:count]
    learned = np.isin(rows.identities, np.array(rows.identities)[learned]) if rows.identities else learned
    seen = learned | (_in_group_with(found.numbers, learned) & ~is_apart)
    groups = found.numbers.copy()
    if is_cut:  # Its stretches are too few to resample.
        groups[held] = len(groups) + np.unique(np.array(rows.identities)[held], return_inverse=True)[1]
    return Record(
        rows.names, rows.identities, rows.given, groups, learned, held, seen, notes=found.notes, is_cut=is_cut
    )


def with_signatures(record: Record, parts: Sequence[Inventory], inherited: Record) -> Record:
    """For `of_new_run`'s record, given the same examples. One of each group comes before a second of any."""
    rows = np.flatnonzero(record.learned)
    is_first = np.isin(np.arange(len(rows)), np.unique(record.groups[rows], return_index=True)[1])
    rows = np.sort(rows[np.argsort(~is_first, kind="stable")[:MAX_SIGNATURES]])
    return dataclasses.replace(record, signed=rows, signatures=_Rows(parts, inherited).signatures()[rows])


def unscored(record: Record, parts: Sequence[Inventory], further: Inventory, remember: Remember) -> list[int]:
    """Those of some further images that may be learned from: not in the data, and in no group that is scored.

    `record` is that of the data, whose training split is the first of the `parts`. Each image counts once.
    """
    rows = _Rows([*parts, further], Record())
    groups, count = rows.groups(remember).numbers, sum(map(len, parts))
    is_scored = np.arange(rows.count) < count
    is_scored[: len(parts[0])] = record.held[: len(parts[0])]
    firsts = {identity: row for row, identity in reversed(list(enumerate(rows.identities)))}
    is_free = ~_in_group_with(groups, is_scored)
    return [row - count for row in range(count, rows.count) if is_free[row] and firsts[rows.identities[row]] == row]


def of_learned(images: Inventory, rows: Sequence[int]) -> Record:
    """The record of a model that learned from those of the images."""
    names, identities, given = ([getattr(images, name)[row] for row in rows] for name in _TEXT[:3])
    count, signed = len(rows), np.array(spread(len(rows), MAX_SIGNATURES), np.int64)
    yes, signatures = np.ones(count, bool), images.signatures()[np.array(rows, np.int64)[signed]]
    return Record(names, identities, given, np.arange(count), yes, ~yes, yes, signed, signatures)
