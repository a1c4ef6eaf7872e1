"""The file report: every file under `--data` is used, ignored as no data, or left out for a reason."""

import collections
import contextlib
import dataclasses
import itertools
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping

from official_ext.common.errors import UserError
from official_ext.data import folders
from official_ext.data.source import Problem, Source

MAX_UNUSED_FILES = 1_000_000
HAS_A_PROBLEM = "listed under the problems"

_MOST_EXAMPLES, _MOST_TYPES = 5, 8
_LABEL_SUFFIXES = {".xml", ".json", ".jsonl", ".txt", ".csv", ".tsv", ".xlsx", ".geojson", ".gpkg", ".shp"}
# What comes with a data set and holds no examples: its papers, and other tools' caches.
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|copying|citation|changelog)(\.\w+)?(\.txt)?|.*\.(md|rst|cache|log|py|sh|ipynb|ovr|aux\.xml)"
    r"|.*:zone\.identifier",
    re.IGNORECASE,
)
# What places a raster, describes a data set, or was written by an earlier command.
_COMPANION_SUFFIXES = {".yaml", ".yml", ".names", ".html"}
_COMPANION_SUFFIXES |= {".msk", ".prj", ".tfw", ".jgw", ".pgw", ".wld", ".dbf", ".shx"}
_MOST_SEARCHED = 20_000
_RUN_FILES = {"params.yaml", "metadata.json"}
# What `predict --labels` writes for labelling tools and people, in a folder that has the first.
_PRELABEL_FILES = ("uncertainty.csv", "labeling_config.xml", "labelmap.txt", "ImageSets/Main/train.txt")


@dataclasses.dataclass
class LeftOut:
    """The files that are left out for one reason. `examples` are the first few, from as many folders as there are."""

    reason: str
    count: int
    examples: list[str]

    def __str__(self) -> str:
        more = ", ..." * (self.count > len(self.examples))
        files = "1 file is" if self.count == 1 else f"{self.count:,} files are"
        return f"{files} left out ({self.reason}): {', '.join(self.examples)}{more}"


@dataclasses.dataclass
class FileReport:
    """The files under `folder`. `ignored` counts system files, READMEs and the like; `.git` is one."""

    folder: str
    used: int = 0
    ignored: int = 0
    left_out: list[LeftOut] = dataclasses.field(default_factory=list)

    def __str__(self) -> str:
        left_out = sum(each.count for each in self.left_out)
        return f"{self.used:,} used, {self.ignored:,} ignored, {left_out:,} left out"

    @property
    def warnings(self) -> list[str]:
        return [str(each) for each in self.left_out if each.reason != HAS_A_PROBLEM]


class _Walk:
    """Counts the used files and the ignored ones under a folder, and keeps the paths of the rest."""

    def __init__(self, used: Collection[str]) -> None:
        self.report, self._used = FileReport(""), used
        self.reasons: dict[str, str] = {}
        self._unused: list[tuple[str, str]] = []
        self._linked_to: set[str] = set()
        self._for_tools: set[str] = set()

    def visit(self, folder: str, real: str, above: tuple[str, ...] = ()) -> None:
        try:
            with os.scandir(folder) as listing:
                entries = sorted(listing, key=lambda entry: entry.name)
        except OSError as error:
            self._not_listed(folder, real, f"a folder that cannot be listed: {error.strerror}")
            return
        if above and {entry.name for entry in entries} >= _RUN_FILES:
            self.report.ignored += 1
            return
        if any(entry.name == _PRELABEL_FILES[0] for entry in entries):
            self._for_tools.update(os.path.join(folder, name) for name in _PRELABEL_FILES)
        for entry in entries:
            target = os.path.realpath(entry.path) if entry.is_symlink() else f"{real}{os.sep}{entry.name}"
            if entry.path in self._used:
                self.report.used += 1
                if target != entry.path:
                    self._linked_to.add(target)
            elif folders.is_junk(entry.name):
                self.report.ignored += 1
            elif not folders.is_folder(entry):
                if _NOT_DATA.fullmatch(entry.name) or entry.path in self._for_tools:
                    self.report.ignored += 1
                else:
                    self._unused.append((entry.path, target))
            elif len(above) > folders.MAX_DEPTH or len(self._unused) > MAX_UNUSED_FILES:
                self._not_listed(entry.path, target, "a folder that was not listed: too deep, or too many unused files")
            elif target not in (*above, real):
                self.visit(entry.path, target, (*above, real))

    def _not_listed(self, folder: str, real: str, reason: str) -> None:
        self._unused.append((folder, real))
        self.reasons[folder] = reason

    def unused(self) -> Iterator[str]:
        """A file that is read through a link is used, wherever else it shows."""
        for path, target in self._unused:
            if target in self._linked_to or target in self._used:
                self.report.used += 1
            else:
                yield path


def _given_reason(path: str, reasons: Mapping[str, str]) -> str | None:
    """The reason for the file, or for the nearest folder above it that has one."""
    while reasons and path not in reasons and (above := os.path.dirname(path)) != path:
        path = above
    return reasons.get(path)


def _plain_reason(path: str, reader: str) -> str:
    suffix = folders.suffix(path)
    if folders.has_image_suffix(path):
        return "images that are in no split, or that no label goes with"
    if suffix in (".xlsx", ".xls", ".ods"):
        return "spreadsheets, which are read once they are saved as CSV"
    if suffix in _LABEL_SUFFIXES:
        return f"{suffix} files that {f'the reader {reader}' if reader else 'the task'} does not use"
    return f"{suffix} is not a type that is read" if suffix else "no extension, which an image needs"


def _grouped(paths: Iterable[str], reasons: Mapping[str, str], reader: str) -> list[LeftOut]:
    groups: dict[str, list[str]] = collections.defaultdict(list)
    plain: set[str] = set()
    for path in paths:
        if not (reason := _given_reason(path, reasons)):
            reason = _plain_reason(path, reader)
            if reason not in plain and len(plain) >= _MOST_TYPES and not folders.has_image_suffix(path):
                reason = "other types that are not read"
            plain.add(reason)
        groups[reason].append(path)
    return [LeftOut(reason, len(members), _examples(members)) for reason, members in groups.items()]


def _examples(paths: list[str]) -> list[str]:
    firsts = {os.path.dirname(path): path for path in reversed(paths)}
    return sorted(list(dict.fromkeys([*reversed(firsts.values()), *paths[:_MOST_EXAMPLES]]))[:_MOST_EXAMPLES])


def unread(folder: str, suffixes: Collection[str], with_labels: bool = False) -> list[LeftOut]:
    """Where no reader lists files: those of a folder's first that have none of the suffixes, and may be data."""
    paths: list[str] = []
    with contextlib.suppress(UserError):
        paths += itertools.islice(folders.walk(folder, None), _MOST_SEARCHED)
    passed_over = {*suffixes, *_COMPANION_SUFFIXES, *(() if with_labels else _LABEL_SUFFIXES)}
    paths = [path for path in paths if folders.suffix(path) not in passed_over]
    return _grouped((path for path in paths if not _NOT_DATA.fullmatch(os.path.basename(path))), {}, "")


def has_label_files(folder: str) -> bool:
    """Whether, among a folder's first files, there is one of a type that holds labels."""
    paths = itertools.islice(folders.walk(folder, None), _MOST_SEARCHED)
    return any(
        folders.suffix(path) in _LABEL_SUFFIXES and not _NOT_DATA.fullmatch(os.path.basename(path)) for path in paths
    )


def _folder(location: str, examples: Collection[str]) -> str | None:
    """`--data` itself. For a data YAML or another file, it is the folder beside it that holds all that is read."""
    if os.path.isdir(location):
        return location
    if not os.path.isfile(location) or not (others := {os.path.dirname(path) for path in examples if path != location}):
        return None
    common, beside = os.path.commonpath(others), os.path.dirname(location)
    return common if os.path.commonpath([common, beside]) == beside else None


def of(location: str, source: Source, problems: Iterable[Problem], item_names: Iterable[str] = ()) -> FileReport | None:
    """The report on `--data`, from what the reader listed. It opens no file. None where there is no folder."""
    listed = {os.fspath(path) for split in source.splits.values() for path in split.files}
    examples = set(map(os.path.abspath, listed))
    if not (folder := _folder(os.path.abspath(os.path.expanduser(location)), examples)):
        return None
    sidecars = (path for split in source.splits.values() if split.sidecars for path in split.sidecars.files)
    named = (name for name in item_names if name not in listed)
    used = examples.union(map(os.path.abspath, (*source.other_files, *sidecars, *named)))
    reasons = {os.path.abspath(path): reason for path, reason in source.left_out.items()}
    used -= reasons.keys()
    for path in (os.path.abspath(problem.file) for problem in problems):
        # A list or an annotation file with one bad line is still in use.
        if path != folder and (path not in used or folders.has_image_suffix(path)):
            reasons[path] = HAS_A_PROBLEM
            used.discard(path)
    walk = _Walk(used)
    walk.visit(folder, os.path.realpath(folder))
    left_out = _grouped(list(walk.unused()), {**reasons, **walk.reasons}, source.format)
    return dataclasses.replace(walk.report, folder=folder, left_out=left_out)
