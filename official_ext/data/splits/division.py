"""A source's splits, decoded once: their groups, what the model has seen of them, and the share that is held out."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np

from official_ext import config
from official_ext.common.errors import UserError
from official_ext.common.logs import log
from official_ext.config import locations
from official_ext.data import fingerprint, migrations
from official_ext.data.cache.decoded import Cache
from official_ext.data.examples import CachedExamples, Examples, Summary, identity_of
from official_ext.data.images.resizing import SizeLimit
from official_ext.data.source import BadFileError, Item, Source, Split
from official_ext.data.splits import holdout, record, user_groups
from official_ext.data.splits.record import History, Inventory, Record
from official_ext.kinds import Declared

_PROBED_ITEMS = 8


def _items_at(split: Split, positions: Callable[[], Collection[int]], is_in: bool) -> Iterator[Item]:
    chosen = positions()
    return (item for position, item in enumerate(split.items()) if (position in chosen) == is_in)


@dataclasses.dataclass(frozen=True, eq=False)
class Division:
    """Everything is worked out on first use. Splits go by the source's names.

    Attributes:
        code: Gives the `fingerprint.of_code` of a split.
        origins: The splits that are in use, in the order of SPLITS.
        divides: Whether `train` is all there is, so that a share of it is held out.
        is_scoring: Whether a stored run is scored on it. If not, a run trains on it.
        named_share: The names of the examples to hold out, in place of a choice.
        unlabelled: Further images, which a teacher labels.
    """

    source: Source
    task: config.TaskConfig
    cache: Cache
    code: Callable[[str], str]
    limit: SizeLimit | None
    kinds: Declared
    origins: tuple[str, ...]
    divides: bool
    history: History = dataclasses.field(default_factory=History)
    is_scoring: bool = False
    named_share: Collection[str] | None = None
    unlabelled: Inventory | None = None

    # Decoding.

    def _read(self, origin: str, split: Split, for_training: bool) -> Examples:
        name = "train" if for_training else "test" if origin == "test" else "validation"
        if not for_training and self.task.validation_data.stream:
            return self.cache.check_in_place(name, split, self.code(origin))
        # Only training images are shrunk: a score is taken on the image as an export would get it.
        return self.cache.open(name, split, self.limit if for_training else None, self.code(origin))

    @functools.cached_property
    def whole(self) -> Callable[[str, bool], Examples]:
        """Called with a split's name, and whether it is for training."""
        return functools.cache(lambda origin, trains: self._read(origin, self.source.splits[origin], trains))

    @functools.cached_property
    def _is_read_as_in_training(self) -> bool:
        """Data that is new to a stored run is all scored, so it is decoded at full size from the start."""
        if not (self.is_scoring and self.divides):
            return not self.is_scoring
        before = self.history.load()
        if before.location == locations.of_data(self.task):
            return True
        with contextlib.suppress(BadFileError):
            for item in itertools.islice(self.source.splits["train"].items(), _PROBED_ITEMS * bool(before.rows)):
                if before.rows.keys() & {record.name_identity(item.name), identity_of(item.load()["image"])}:
                    return True
        return False

    # Groups, and what is seen.

    def _inventory(self, origin: str) -> Inventory:
        split, before = self.source.splits[origin], self.history.load()
        is_training = origin == "train" and self._is_read_as_in_training
        if not (is_training and self.task.train_data.stream):
            found = Inventory.of_scan(self.whole(origin, is_training).scan)
        # Images that are known by their content can only be recognised by it.
        elif (before.knows_names or not before.learned.any()) and record.is_too_large(split):
            return Inventory.of_names(split)
        else:
            found = Inventory.of_scan(self.cache.scan("train", split, self.code(origin))[1])
        if before.knows_names:
            by_name = zip(map(record.name_identity, found.names), found.identities, strict=True)
            found = dataclasses.replace(found, identities=[it if it in before.rows else own for it, own in by_name])
        return found

    @functools.cached_property
    def inventories(self) -> dict[str, Inventory]:
        found, data = {origin: self._inventory(origin) for origin in self.origins}, self.task.data
        if not data.group:
            return found
        try:
            values = user_groups.of(data.group, self.source, data.path, {key: own.names for key, own in found.items()})
        except UserError as error:
            if not self.is_scoring:
                raise
            log.warning("This data is grouped by its names and pictures alone. %s", error)
            return found
        return {
            key: dataclasses.replace(own, given=[a or b for a, b in zip(values[key], own.given, strict=True)])
            for key, own in found.items()
        }

    @property
    def _has_own_record(self) -> bool:
        return self.is_scoring or (self.history.is_own and bool(self.history.load().identities))

    @functools.cached_property
    def record(self) -> Record:
        """Its first rows are the examples of `inventories`, in order."""
        data, parts, before = self.task.data, self.inventories, self.history.load()
        remember = functools.partial(self.cache.remember, Split(tuple))
        if self._has_own_record:
            return record.applied(before, list(parts.values()), data.group, remember)
        share: holdout.Share | np.ndarray | None
        if not self.divides:
            share = None
        elif self.named_share is not None:
            share = np.array([name in self.named_share for name in parts["train"].names], bool)
        elif self.is_by_position:
            share = np.isin(parts["train"].positions, list(self.held_positions))
        else:
            share = holdout.Share(data.holdout_fraction, data.holdout_seed, data.holdout_stratify is not False)
        return record.of_new_run(before, parts, share, data.group, remember)

    @functools.cached_property
    def usable_unlabelled(self) -> list[int]:
        """Those of the `unlabelled` that leave the scores true."""
        images, data = self.unlabelled, self.task.data
        assert images
        if data.group:
            try:
                given = user_groups.of(data.group, self.source, data.path, {"train": images.names})["train"]
            except UserError as error:
                raise UserError(f"The unlabelled images need their groups too. {error}") from None
            if not all(given):
                raise UserError(
                    f"{images.names[given.index('')]}: {user_groups.KEY} gives this unlabelled image no group, so it"
                    " may be of one that is scored. Give it one, or remove it."
                )
            images = dataclasses.replace(images, given=given)
        remember = functools.partial(self.cache.remember, Split(tuple))
        return record.unscored(self.record, list(self.inventories.values()), images, remember)

    def record_to_store(self) -> Record:
        data, before = self.task.data, self.history.load()
        if self._has_own_record:
            return before
        signed = record.with_signatures(self.record, list(self.inventories.values()), before)
        if self.unlabelled:
            signed = signed.joined(record.of_learned(self.unlabelled, self.usable_unlabelled))
        location = locations.of_data(self.task)
        return dataclasses.replace(signed, location=location, group_setting=data.group, fraction=data.holdout_fraction)

    def rows(self, origin: str, summary: Summary) -> np.ndarray:
        """The row in `record` of each example in the summary, which is of that split or of a part of it."""
        start = sum(len(self.inventories[key]) for key in self.origins[: self.origins.index(origin)])
        own = self.inventories[origin]
        by_name = {each: row for row, each in enumerate(own.names, start)}
        # A reader of the user's may give several examples one name.
        by_both = {each: row for row, each in enumerate(zip(own.names, own.identities, strict=True), start)}
        pairs = zip(summary.names, summary.identities, strict=True)
        return np.array([by_both.get(pair, by_name[pair[0]]) for pair in pairs], np.int64)

    # The held-out share.

    @property
    def is_by_position(self) -> bool:
        return self.task.data.holdout_groups is False and not self.is_scoring and self.named_share is None

    @functools.cached_property
    def held_positions(self) -> set[int]:
        """Among the items of `train`. For scoring, those that the model has not seen."""
        whole, data = self.source.splits["train"], self.task.data
        if self.is_by_position:
            share = data.holdout_fraction, data.holdout_seed, data.holdout_stratify is not False
            compute = functools.partial(migrations.held_positions, whole, *share, self.kinds)
            return set(self.cache.remember(whole, [self.code("train"), *share], compute))
        own, before = self.inventories["train"], self.history.load()
        held, seen = self.record.held[: len(own)], self.record.seen[: len(own)]
        if not self.is_scoring:
            return set(itertools.compress(own.positions, held))
        # On its own data a run keeps its share, so that its score stays comparable as files are added.
        keeps_share = bool(held.any()) and before.location == locations.of_data(self.task)
        positions = set(itertools.compress(own.positions, held if keeps_share else held | ~seen))
        return positions | self._unusable_to_score(before, keeps_share)

    def _unusable_to_score(self, before: Record, only_held: bool) -> set[int]:
        """A bad file has no identity. By its name it may be one to score, and must then be named, not left out."""
        usable, unusable = set(self.inventories["train"].positions), set()
        is_held = dict(zip(map(record.tail, before.names), before.held.tolist(), strict=True))
        with contextlib.suppress(BadFileError):  # Listing the scored side raises it again.
            for position, item in enumerate(self.source.splits["train"].items()):
                if position not in usable and is_held.get(record.tail(item.name), not only_held):
                    unusable.add(position)
        return unusable

    def side(self, is_held: bool, exact: bool = False) -> Split:
        """One side of `train`. With `exact` the share is chosen now, so that the side's settings name it."""
        whole, data = self.source.splits["train"], self.task.data
        share: list[Any] = [data.holdout_fraction, data.holdout_seed, is_held]
        share += ["stratified"] * (data.holdout_stratify is not False)
        if exact and not self.is_by_position:
            share = [sorted(self.held_positions), is_held]
        items = functools.partial(_items_at, whole, lambda: self.held_positions, is_held)
        return dataclasses.replace(whole, items=items, settings={**whole.settings, "holdout": share})

    def open_side(self, is_held: bool, for_training: bool) -> Examples:
        """The whole split is decoded to choose the share. Only held-out images that this shrank are decoded again."""
        split, is_limited = self.side(is_held, exact=True), for_training or self._is_read_as_in_training
        if is_limited and self.task.train_data.stream:
            return self._read("train", split, for_training)
        whole = self.whole("train", is_limited)
        summary, indices = Summary(problems=[] if is_held else list(whole.summary.problems)), []
        for index, (position, facts) in enumerate(whole.scan.facts()):
            if (position in self.held_positions) == is_held:
                summary.add(facts)
                indices.append(index)
        sizes = zip(summary.heights, summary.widths, strict=True)
        is_shrunk = is_limited and self.limit and any(map(self.limit.shrinks, sizes))
        has_bad_files = is_held and len(indices) < len(self.held_positions)
        is_as_needed = for_training or not (is_shrunk or has_bad_files or self.task.validation_data.stream)
        examples: Examples
        if is_as_needed and isinstance(whole, CachedExamples):
            examples = whole.part(indices, summary)
        else:
            examples = self._read("train", split, for_training)
        if self.is_by_position:
            own = self.cache.remember(split, "fingerprint", functools.partial(fingerprint.content_fingerprint, split))
        else:
            own = fingerprint.of_part(whole.summary.fingerprint, split)
        examples.summary.fingerprint = own
        return examples
