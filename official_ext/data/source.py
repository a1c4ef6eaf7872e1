"""What a reader is asked, and what it answers.

An example is a dict of NumPy arrays. Only `image` is required. These keys have a fixed meaning:

    image     [height, width, 3] uint8, upright; for rasters [height, width, bands] float32, NaN in gaps
    label     [] int64, an index into the classes
    mask      [height, width] int16 (int32 if need be), a class index or UNLABELLED for each pixel
    boxes     [n, 4] float32: top, left, bottom, right, as fractions of the image
    classes   [n] int64, each box's index into the classes
    is_crowd  [n] bool
    area      [n] float32, in pixels of the original image
"""

import collections
import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

import numpy as np

from official_ext.common import environment
from official_ext.common.errors import UserError
from official_ext.common.registry import AUTO
from official_ext.kinds import UNLABELLED as UNLABELLED

Example = dict[str, np.ndarray]

SPLITS = ("train", "validation", "test")
DEMO = "demo"
# A stored run's rule for the choice of reader: those that are `passed_over`, and `advice` for when it fails.
READER_RULE = "stored_reader"
Rules = Mapping[str, Mapping[str, Any]]
_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


def is_photograph(image: np.ndarray) -> bool:
    """Whether it is RGB bytes, and not a raster's bands or a mask."""
    return image.dtype == np.uint8 and image.shape[2:] == (3,)


def grouped(pairs: Iterable[tuple[_Key, _Value]]) -> dict[_Key, list[_Value]]:
    """The values of each key, in the order given."""
    found = collections.defaultdict(list)
    for key, value in pairs:
        found[key].append(value)
    return dict(found)


@dataclasses.dataclass(frozen=True)
class Problem:
    """Something wrong with a file; the message gives the cause and the fix."""

    file: str
    message: str

    def __str__(self) -> str:
        return f"{self.file}: {self.message}"


class BadFileError(UserError):
    """Raised by `Item.load` for a file that cannot be used."""

    def __init__(self, file: object, message: str) -> None:
        self.problem = Problem(str(file), message)
        super().__init__(str(self.problem))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.problem.file, self.problem.message)


class TooLargeError(BadFileError):
    """An image is over a limit on its pixels."""


def fail(error: BadFileError) -> NoReturn:
    """Stands in for the loader of a file found bad while listing, so that the listing can go on."""
    raise error


@dataclasses.dataclass(frozen=True, slots=True)
class Item:
    """One example, not yet decoded.

    Attributes:
        name: How messages and reports name it: a path, with `#number` for a record in a file.
        load: Decodes it, or raises BadFileError. It is called from several threads. For a streamed
            split to be read in other processes it must pickle, as a `functools.partial` of a module's function does.
        group: Items of one group, such as a scene's patches, are held out together.
        peek_classes: Gives the indices of its classes without decoding the image, which stratifies the share of
            a streamed split that is too large to decode. It is optional.
    """

    name: str
    load: Callable[[], Example]
    group: str = ""
    peek_classes: Callable[[], Iterable[int]] | None = None


@dataclasses.dataclass(frozen=True)
class Sidecars:
    """Files that tools leave beside a split's own, and that may alter how those are read.

    Attributes:
        files: A change to one renews the cache.
        effects: What they do alter, as JSON; empty if nothing. A run resumes only where this is unchanged.
    """

    files: Sequence[str]
    effects: Callable[[], Sequence[Any]]


def _generate(make: Callable[[np.random.Generator], Example], seed: int, index: int) -> Example:
    return make(np.random.default_rng([seed, index]))


@dataclasses.dataclass(frozen=True)
class Split:
    """The examples of one split.

    Attributes:
        items: Lists the items, in the same order on every call and machine. It is not called when
            the cache is warm, so slow work belongs in it. It may raise BadFileError.
        files: Every file that the items read, in a fixed order. A change to one renews the cache.
        settings: Whatever else alters the items, as JSON. It holds no absolute path, because a run
            resumes only where the files' contents and these settings are unchanged.
        seekable: False where an item holds its bytes, so that a list of them would fill the memory.
        sidecars: Files that count only where they alter the items, such as a raster's `.aux.xml`.
    """

    items: Callable[[], Iterable[Item]]
    files: Sequence[str] = ()
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    seekable: bool = True
    sidecars: Sidecars | None = None

    @classmethod
    def generated(cls, name: str, count: int, make: Callable[[np.random.Generator], Example], seed: int) -> "Split":
        """`count` examples, each made by `make` from its own generator. Change `name` when `make` changes."""

        def items() -> Iterator[Item]:
            return (Item(f"{name}#{index}", functools.partial(_generate, make, seed, index)) for index in range(count))

        return cls(items, settings={"generated": name, "count": count, "seed": seed})


@dataclasses.dataclass(frozen=True)
class Source:
    """A data set as a reader found it.

    Attributes:
        layout: Its format, in words for the user.
        splits: Those of SPLITS that exist. Data with no splits is all `train`.
        classes: Names in index order. None leaves them to be found from the labels' values.
        class_ids: The user's own id for each class, where the format has ids.
        problems: What is wrong before any decoding, such as an image with no mask, by split. The
            key "" holds those of no one split. The items concerned are left out of the split.
        warnings: What the user should know, though nothing needs fixing.
        format: The name of the registered reader that found it. `readers.read` sets it.
        other_files: Files that were read and are in no split's `files`, such as a list of names.
        left_out: Why a file, or all that a folder holds, is not used. Other unused files get a general reason.
        rules: What was chosen from all of the files, by name, as JSON. `check` prints each one's `description`.
            A run stores them, and its later requests carry them.
    """

    layout: str
    splits: Mapping[str, Split]
    classes: Sequence[str] | None = None
    class_ids: Sequence[int | str] | None = None
    problems: Mapping[str, Sequence[Problem]] = dataclasses.field(default_factory=dict)
    warnings: Sequence[str] = ()
    format: str = ""
    other_files: Sequence[str] = ()
    left_out: Mapping[str, str] = dataclasses.field(default_factory=dict)
    rules: Rules = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class SplitLocation:
    """Where the config says that one split is: files, folders and globs, or a TFDS data set."""

    input_path: tuple[str, ...] = ()
    tfds_name: str = ""
    tfds_split: str = ""
    tfds_data_dir: str = ""


# What holds for a whole annotation file, and a record for each of its keys. All of it is JSON.
Parsed = tuple[Any, Mapping[str, Any]]
ParseOnce = Callable[[str, Any, Callable[[], Parsed]], Parsed]


def _compute_now(files: object, settings: Any, compute: Callable[[], Any]) -> Any:
    return compute()


@dataclasses.dataclass(frozen=True)
class Request:
    """What a reader is to read.

    Attributes:
        location: `--data`: a folder, a data YAML, or DEMO. If it is empty, `splits` is read.
        splits: The config's locations, for `train` and perhaps `validation`.
        classes: The names that the config gives, or that a run was trained on. Labels are mapped onto
            them by name; a label with another name is a problem. Formats without names take them as they are.
        demo_examples: The size of DEMO's training split; its validation split is a quarter of that.
        format: The reader that `task.data.format` names, or AUTO.
        format_options: The values of that reader's options.
        class_count: The number of classes, where the config fixes it.
        rules: The `Source.rules` of the run that the data is read for. They hold in place of a new choice.
        followed: What `follows` has noted.
        survey_limit: How many files to choose a rule from, where the data is too large to read beforehand.
        missing_labels: `background` or `skip`, where the config says what an image with no label is.
        remember: Called with files, JSON settings and a function, it gives the function's JSON result, from
            the cache while the files and settings are unchanged.
        parse_once: The same for one large file and a `Parsed` result, whose records are then read only as needed.
    """

    location: str = ""
    splits: Mapping[str, SplitLocation] = dataclasses.field(default_factory=dict)
    classes: tuple[str, ...] | None = None
    demo_examples: int = 256
    format: str = AUTO
    format_options: Mapping[str, Any] = dataclasses.field(default_factory=dict, hash=False)
    class_count: int | None = None
    rules: Rules | None = dataclasses.field(default=None, hash=False)
    followed: dict[str, dict[str, str]] = dataclasses.field(default_factory=dict, compare=False, repr=False)
    survey_limit: int | None = None
    remember: Callable[[Sequence[str], Any, Callable[[], Any]], Any] = dataclasses.field(
        default=_compute_now, compare=False, repr=False
    )
    parse_once: ParseOnce = dataclasses.field(default=_compute_now, compare=False, repr=False)
    missing_labels: str | None = None

    def has_rule(self, name: str) -> bool:
        return name in (self.rules or {})

    def follows(self, rule: str, detail: str = "") -> bool:
        """Whether the run has this rule of `migrations.OLD_READINGS`. Ask only where it changes the reading."""
        if self.has_rule(rule):
            self.followed[rule] = {"detail": detail}
        return self.has_rule(rule)


_notes: contextvars.ContextVar[collections.Counter[str] | None] = contextvars.ContextVar("notes", default=None)


def note(what: str, count: int = 1) -> None:
    """Counts an automatic fix that `Item.load` made, such as "boxes clipped to the image"."""
    counter = _notes.get()
    if counter is not None and count:
        counter[what] += int(count)


_read: contextvars.ContextVar[list[str] | None] = contextvars.ContextVar("read", default=None)


def note_read(path: str) -> None:
    """Counts a file as used, while a reader finds or lists its data."""
    if (paths := _read.get()) is not None:
        paths.append(path)


def collecting_files(paths: list[str]) -> contextlib.AbstractContextManager[list[str]]:
    return environment.holding(_read, paths)


def collecting_notes() -> contextlib.AbstractContextManager[collections.Counter[str]]:
    return environment.holding(_notes, collections.Counter[str]())
