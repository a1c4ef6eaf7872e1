"""A source with its splits given their roles, decoded on demand, and checked."""

import dataclasses
import functools
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from official_ext import config
from official_ext.common.errors import UserError
from official_ext.common.logs import log
from official_ext.common.reader_registry import AUTO, READERS
from official_ext.config import locations
from official_ext.data import code_identity, holdout, pixel_survey, readers  # noqa: F401  (it registers the shipped readers)
from official_ext.data.cache import Cache, cache_root
from official_ext.data.examples import (
    STREAM_SAMPLE,
    CachedExamples,
    CheckedExamples,
    Examples,
    StreamedExamples,
    unknown_label,
)
from official_ext.data.pixel_rule import PixelRule
from official_ext.data.resizing import SizeLimit
from official_ext.data.source import Problem, Request, Source, Split, SplitLocation
from official_ext.kinds import Declared


@dataclasses.dataclass(frozen=True)
class DataInfo:
    """What a model needs to know of its data. A run stores it, so that the model outlives the files.

    Attributes:
        rules: The `Source.rules` that its data was read by. None for a run of the first release.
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


class Dataset:
    """The splits of a source. `validation` is there even if the test split or a held-out share must serve.

    Attributes:
        splits: The splits that can be opened, by name.
        validation_origin: `validation`, `test` or `holdout`; empty if there is nothing to validate on.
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
        source = pixel_survey.with_rule(source, task, stored, self._cache.remember)
        self.source, self.splits = source, dict(source.splits)
        self._task, self._limit, self._kinds = task, limit, kinds
        self._classes = classes or source.classes or task.data.classes
        self._opened: dict[str, Examples] = {}
        if task.data.format.type not in (AUTO, source.format):
            log.warning("task.data.format may have no effect: this task's read_data makes a Source of its own.")
        self._codes: dict[str, str] = {}
        self.validation_origin = next((name for name in ("validation", "test") if name in self.splits), "")
        if self.validation_origin == "test":
            self.splits["validation"] = self.splits.pop("test")
        elif not self.validation_origin and "train" in self.splits:
            self.validation_origin = "holdout"
            self.splits["train"], self.splits["validation"] = self._hold_out(self.splits["train"])

    def _hold_out(self, whole: Split) -> tuple[Split, Split]:
        settings = self._task.data
        share = settings.holdout_fraction, settings.holdout_seed, settings.holdout_stratify is not False

        def remember(compute: Any) -> list[int]:
            return self._cache.remember(whole, [self._code("train"), *share], compute)

        return holdout.hold_out(whole, *share, self._kinds, remember)

    def hold_out_listed(self, names: Collection[str]) -> None:
        """Holds out the named examples in place of the seeded share, if the data still has any of them."""
        if parts := holdout.hold_out_listed(self.source.splits["train"], names):
            (self.splits["train"], self.splits["validation"]), self._opened = parts, {}

    def validate_on_share(self, name: str) -> None:
        """Makes `validation` one side of the held-out split: `train` or `validation`."""
        self.splits["validation"], self._opened = self.splits[name], {}

    def _code(self, source_name: str) -> str:
        if source_name not in self._codes:
            reader = READERS.get(self.source.format)
            code = code_identity.of(self.source.splits[source_name], reader.part if reader else None)
            # The rules are not in the splits' settings, so that the fingerprints of stored runs still hold.
            self._codes[source_name] = json.dumps([code, self.source.rules], sort_keys=True)
        return self._codes[source_name]

    def source_name(self, name: str) -> str:
        """The source's split that one of ours comes from."""
        origin = self.validation_origin if name == "validation" else name
        return "train" if origin == "holdout" else origin

    def validate_on(self, name: str) -> None:
        """Makes the whole of one of the source's splits the only split, `validation`."""
        if name not in self.source.splits:
            raise UserError(f"--split: the data has no {name} split; it has {', '.join(self.source.splits)}.")
        self.splits, self.validation_origin, self._opened = {"validation": self.source.splits[name]}, name, {}

    def __getitem__(self, name: str) -> Examples:
        if name not in self._opened:
            if name not in self.splits:
                found = ", ".join(self.source.splits) or "none"
                raise UserError(f"{self.location}: no {name} split was found (found: {found}).")
            examples = self._opened[name] = self._open(name)
            if isinstance(examples, StreamedExamples):
                examples.class_count = len(self.classes)
        return self._opened[name]

    def groups(self, name: str) -> np.ndarray:
        """A group number for each example of a split. Those of one group are not independent."""
        return np.unique(self[name].summary.identities, return_inverse=True)[1]

    def seen(self, name: str) -> np.ndarray:
        """For each example of a split, whether the model learned from it or from another of its group."""
        learned = self["train"].summary.identities if "train" in self.splits else []
        return np.isin(self[name].summary.identities, learned)

    def _open(self, name: str) -> Examples:
        # Only training images are shrunk: a score is taken on the image as an export would get it.
        limit = self._limit if name == "train" else None
        split, origin = self.splits[name], self.source_name(name)
        shown = "test" if origin == "test" else name
        examples: Examples
        if name == "train" and self._task.train_data.stream:
            examples = StreamedExamples(split, limit, self._task.data.skip_bad_files, self._kinds)
        elif name != "train" and self._task.validation_data.stream:
            examples = self._cache.check_in_place(shown, split, self._code(origin))
        else:
            examples = self._cache.open(shown, split, limit, self._code(origin))
        self._set_aside_unknown_labels(examples)
        return examples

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
        given = [self._task.data.path, *locations.input_paths(self._task.train_data), self._task.train_data.tfds_name]
        return next(filter(None, given), "The data")

    def problems(self, names: Sequence[str]) -> list[Problem]:
        """Everything that is wrong with the named splits, which this decodes."""
        found = list(self.source.problems.get("", ()))
        for name in names:
            found += self.source.problems.get(self.source_name(name), ())
            found += self[name].summary.problems
        return list(dict.fromkeys(found))
