"""A source with its splits given their roles, decoded on demand, and checked."""

import dataclasses
import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from official_ext import config
from official_ext.common.errors import UserError
from official_ext.common.logs import log
from official_ext.common.registry import AUTO, READERS
from official_ext.config import locations
from official_ext.data import (
    fingerprint,
    readers,  # noqa: F401  (it registers the shipped readers)
    survey,
)
from official_ext.data.cache.decoded import Cache, cache_root
from official_ext.data.examples import (
    STREAM_SAMPLE,
    CachedExamples,
    CheckedExamples,
    Examples,
    StreamedExamples,
    unknown_label,
)
from official_ext.data.images.pixel_rule import PixelRule
from official_ext.data.images.resizing import SizeLimit
from official_ext.data.source import SPLITS, Problem, Request, Source, Split, SplitLocation
from official_ext.data.splits.division import Division
from official_ext.data.survey import Survey
from official_ext.kinds import Declared

_ALIASES = {"val": "validation", "valid": "validation", "training": "train"}


@dataclasses.dataclass(frozen=True)
class DataInfo:
    """What a model needs to know of its data. A run stores it, so that the model outlives the files.

    Attributes:
        rules: The `Source.rules` that its data was read by. None for a run of format 1.
    """

    classes: list[str]
    class_ids: list[int | str] | None = None
    channels: int = 3
    dtype: str = "uint8"
    statistics: dict[str, Any] = dataclasses.field(default_factory=dict)
    rules: dict[str, Any] | None = dataclasses.field(default_factory=dict)

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, Any]) -> "DataInfo":
        stored: dict[str, Any] = {"rules": None, **metadata}
        return cls(**{field.name: stored[field.name] for field in dataclasses.fields(cls)})


def _remember(folder: str, limit_gb: float, files: Sequence[str], settings: Any, compute: Callable[[], Any]) -> Any:
    return Cache(cache_root(folder), limit_gb).remember(Split(tuple, files), settings, compute)


def request_for(task: config.TaskConfig, classes: Sequence[str] | None = None, run: DataInfo | None = None) -> Request:
    """What the config asks a reader for. `classes` are those of a trained run, and `run` is what it stored."""
    splits = {}
    for name, data in (("train", task.train_data), ("validation", task.validation_data)):
        if paths := tuple(locations.input_paths(data)):
            splits[name] = SplitLocation(input_path=paths)
        elif data.tfds_name:
            splits[name] = SplitLocation((), data.tfds_name, data.tfds_split, data.tfds_data_dir)
    if any(location.input_path for location in splits.values()):
        # The user's own files are never paired with an experiment's default TFDS split.
        splits = {name: location for name, location in splits.items() if location.input_path}
    names = classes or task.data.classes
    reader = task.data.format
    return Request(
        task.data.path,
        splits,
        tuple(names) if names else None,
        task.data.demo_examples,
        reader.type,
        reader.options(),
        class_count=task.model.num_classes,
        rules=run.rules if run else None,
        survey_limit=STREAM_SAMPLE if task.train_data.stream else None,
        remember=functools.partial(_remember, task.data.cache_dir, task.data.cache_limit_gb),
        parse_once=Cache(cache_root(task.data.cache_dir), task.data.cache_limit_gb).parse_once,
        missing_labels=task.data.missing_labels,
    )


def split_name(split: str | None) -> str:
    """`--split` as one of SPLITS."""
    name = _ALIASES.get(split or "validation", split or "validation")
    if name not in SPLITS:
        raise UserError(f"--split: '{split}' is not one of {', '.join(SPLITS)}.")
    return name


class Dataset:
    """The splits of a source. `validation` is there even if the test split or a held-out share must serve.

    Attributes:
        splits: The splits that can be opened, by name.
        validation_origin: `validation`, `test` or `holdout`; empty if there is nothing to validate on.
        division: The examples' groups, what the model has seen of them, and the held-out share.
        scored: The split that `score_on` chose, as one of SPLITS; empty for training.
        stored_rules: Those of the run that it is read for; empty for a new run.
    """

    def __init__(
        self,
        source: Source,
        task: config.TaskConfig,
        limit: SizeLimit | None = None,
        classes: Sequence[str] | None = None,
        kinds: Declared = None,
        run: DataInfo | None = None,
    ) -> None:
        self.stored_rules = (run.rules if run else None) or {}
        self._cache = Cache(cache_root(task.data.cache_dir), task.data.cache_limit_gb, kinds)
        stored = PixelRule.stored_in(run.rules) if run else None
        source = survey.with_rule(source, task, stored, self._cache.remember)
        self.source, self.splits = source, dict(source.splits)
        self._task, self._limit, self._kinds = task, limit, kinds
        self._classes = classes or source.classes or task.data.classes
        self._opened: dict[str, Examples] = {}
        if task.data.format.type not in (AUTO, source.format):
            log.warning("task.data.format may have no effect: this task's read_data makes a Source of its own.")
        self._codes: dict[str, str] = {}
        self.scored = ""
        self.validation_origin = next((name for name in ("validation", "test") if name in self.splits), "")
        if self.validation_origin == "test":
            self.splits["validation"] = self.splits.pop("test")
        elif not self.validation_origin and "train" in self.splits:
            self.validation_origin = "holdout"
        origins, divides = tuple(name for name in SPLITS if name in source.splits), self.validation_origin == "holdout"
        self.division = Division(source, task, self._cache, self._code, limit, kinds, origins, divides)
        self.divide()

    def divide(self, **changes: Any) -> None:
        """Goes on with those attributes of the `division` changed, such as its `history`."""
        self.division, self._opened = dataclasses.replace(self.division, **changes), {}
        if self.validation_origin == "holdout":
            self.splits["train"], self.splits["validation"] = self.division.side(False), self.division.side(True)

    def _code(self, source_name: str) -> str:
        if source_name not in self._codes:
            reader = READERS.get(self.source.format)
            code = fingerprint.of_code(self.source.splits[source_name], reader.part if reader else None)
            # The rules are not in the splits' settings, so that the fingerprints of stored runs still hold.
            self._codes[source_name] = json.dumps([code, self.source.rules], sort_keys=True)
        return self._codes[source_name]

    def source_name(self, name: str) -> str:
        """The source's split that one of ours comes from."""
        origin = self.validation_origin if name == "validation" else name
        return "train" if origin == "holdout" else origin

    def __getitem__(self, name: str) -> Examples:
        if name not in self._opened:
            if name not in self.splits:
                found = ", ".join(self.source.splits) or "none"
                raise UserError(f"{self.location}: no {name} split was found (found: {found}).")
            examples = self._opened[name] = self._open(name)
            if isinstance(examples, StreamedExamples):
                examples.class_count = len(self.classes)
        return self._opened[name]

    def _open(self, name: str) -> Examples:
        is_divided = self.validation_origin == "holdout"
        examples: Examples
        if name == "train" and self._task.train_data.stream:
            split = self.division.side(False, exact=True) if is_divided else self.splits[name]
            examples = StreamedExamples(split, self._limit, self._task.data.skip_bad_files, self._kinds)
        elif is_divided:
            examples = self.division.open_side(name == "validation" and self.scored != "train", name == "train")
        else:
            examples = self.division.whole(self.source_name(name), name == "train")
        self._set_aside_unknown_labels(examples)
        return examples

    def survey(self) -> Survey:
        """A look at the training split that does not wait for the share, which takes decoding all of it."""
        if self.validation_origin != "holdout" or self.division.is_by_position:
            return Survey.of(self.splits.get("train"), self._kinds)
        whole = Survey.of(self.source.splits["train"], self._kinds)
        held = max(1, round(self._task.data.holdout_fraction * whole.count))
        return dataclasses.replace(whole, count=max(min(1, whole.count), whole.count - held))

    def rows(self, name: str) -> np.ndarray:
        """The row in `division.record` of each example in a split's summary."""
        return self.division.rows(self.source_name(name), self[name].summary)

    def groups(self, name: str) -> np.ndarray:
        """A group number for each example of a split, from 0. Those of one group are not independent."""
        return np.unique(self.division.record.groups[self.rows(name)], return_inverse=True)[1]

    def seen(self, name: str) -> np.ndarray:
        """For each example of a split, whether the model learned from it or from another of its group."""
        return np.asarray(self.division.record.seen[self.rows(name)])

    def score_on(self, split: str | None) -> None:
        """Makes `--split` the `validation`. Of data with no splits, that is what the model has not seen."""
        self.scored = name = split_name(split)
        origin = self.source_name(name)
        if origin not in self.source.splits:
            if name == "validation":
                return  # Opening it says what the data has.
            raise UserError(f"--split: the data has no {name} split; it has {', '.join(self.source.splits)}.")
        self.divide(is_scoring=True, origins=(origin,))
        if self.validation_origin == "holdout":
            found, count = self.division.record, len(self.division.inventories["train"])
            is_known, unseen = (found.seen | found.held)[:count].any(), len(self.division.held_positions)
            if is_known and (unseen if name == "validation" else unseen < count):
                self.splits["validation"] = self.division.side(name == "validation")
                return
            if not is_known and name == "validation":
                log.info("The data has no validation or test split, so all of it is scored.")
        elif name == "validation":
            if origin == "test":
                log.info("The data has no validation split, so its test split is scored.")
            return
        self.splits, self.validation_origin = {"validation": self.source.splits[origin]}, origin

    def _set_aside_unknown_labels(self, examples: Examples) -> None:
        count = len(self._classes) if self._classes else self._task.model.num_classes
        summary = examples.summary
        if count is None or max(summary.top_labels, default=-1) < count:
            return
        for name, label in zip(summary.names, summary.top_labels, strict=True):
            if label >= count:
                summary.problems.append(Problem(name, unknown_label(label, count)))
        if isinstance(examples, CachedExamples | CheckedExamples):
            examples.keep_only([index for index, label in enumerate(summary.top_labels) if label < count])

    @property
    def classes(self) -> list[str]:
        """The given names, or else the label values from 0 to the largest in any split."""
        count = self._task.model.num_classes
        if self._classes:
            if count not in (None, len(self._classes)):
                raise UserError(
                    f"task.model.num_classes: is {count}, but the data has {len(self._classes)} classes."
                    " Set it to null."
                )
            return list(self._classes)
        if count is None:
            count = 1 + max(max(self[name].summary.top_labels, default=-1) for name in self.splits)
        return [str(index) for index in range(count)]

    @property
    def folder(self) -> str:
        """`--data`; empty where the config places the splits."""
        return str(self._task.data.path)

    @property
    def location(self) -> str:
        """The data, as messages name it."""
        return locations.of_data(self._task)

    def problems(self, names: Sequence[str]) -> list[Problem]:
        """Everything that is wrong with the named splits, which this decodes."""
        found = list(self.source.problems.get("", ()))
        for name in names:
            found += self.source.problems.get(self.source_name(name), ())
            found += self[name].summary.problems
        return list(dict.fromkeys(found))
