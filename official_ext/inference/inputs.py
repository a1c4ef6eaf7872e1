"""The files that `predict` is to read, and the names of their results."""

import collections
import dataclasses
import glob
import hashlib
import itertools
import os
import re
from collections.abc import Collection, Iterator, Sequence
from fractions import Fraction
from pathlib import Path

from official_ext.common import files
from official_ext.common.errors import UserError
from official_ext.common.logs import log
from official_ext.common.manifest import InputRecord
from official_ext.data import file_report, folders
from official_ext.data.source import Problem

OVERLAY = ".overlay"
# What a frame of a clip is called among pre-labels, after the clip's stem.
FRAME_ENDING = re.compile(r"_\d{6,}$")
_SAMPLE_BYTES = 1 << 20


def short_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:24]


def stem_key(stem: str) -> str:
    return folders.normal(stem).casefold()  # Some disks ignore case.


@dataclasses.dataclass(frozen=True)
class InputFile:
    """One file to predict.

    Attributes:
        name: Its path below the folder that holds all the inputs: what tables call it.
        stem: What its result files are called. No other input has the same.
        is_clip: Whether it is a video, or an image of several frames or pages.
        rate: A clip's frames a second, where the user has said.
    """

    path: str
    name: str
    stem: str
    is_clip: bool = False
    rate: Fraction | None = None

    def place(self) -> str:
        return short_digest(os.fsencode(os.path.realpath(self.path)))

    def content(self) -> str:
        """A digest of the size, start, middle and end: a video or a scene may have gigabytes."""
        if not (os.path.isfile(self.path) and os.access(self.path, os.R_OK)):
            return ""
        with open(self.path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            starts = (0, size // 2, size - _SAMPLE_BYTES) if size > _SAMPLE_BYTES else (0,)
            return short_digest(b"%d" % size + b"".join(os.pread(file.fileno(), _SAMPLE_BYTES, at) for at in starts))

    def record(self, model: str) -> InputRecord:
        return InputRecord(self.name, self.stem, self.is_clip, self.place(), self.content(), model)


def _expand(argument: str, suffixes: Collection[str]) -> tuple[str, list[str]]:
    """The folder that the argument's names count from, and its files."""
    if os.path.isdir(argument):
        for left_out in file_report.unread(argument, suffixes):
            log.warning("%s", left_out)
        return argument, list(folders.walk(argument, suffixes))
    if os.path.lexists(argument):
        return os.path.dirname(argument), [argument]
    # A folder that exists is meant as it is spelled, brackets and all.
    root = os.path.dirname(argument)
    while root and not os.path.isdir(root):
        root = os.path.dirname(root)
    paths: list[str] = []
    for match in sorted(glob.glob(glob.escape(root) + argument[len(root) :], recursive=True)):
        if any(map(folders.is_junk, _matched(match, argument))):
            continue
        if os.path.isdir(match):
            paths += folders.walk(match, suffixes)
        elif folders.suffix(match) in suffixes:
            paths.append(match)
    return root, paths


def _matched(path: str, pattern: str) -> set[str]:
    """The parts of a path that the user did not spell out."""
    return set(Path(path).parts) - set(Path(pattern).parts)


def unique_stems(names: Sequence[str]) -> list[str]:
    """Each file's own stem; its folders and then its extension join in only where that is needed."""
    stems = [Path(name).stem for name in names]
    for longer in (lambda name: os.path.splitext(name)[0], lambda name: name):
        users = collections.Counter(map(stem_key, stems))
        stems = [
            longer(name).replace("/", "_") if users[stem_key(stem)] > 1 else stem
            for name, stem in zip(names, stems, strict=True)
        ]
    taken: set[str] = set()
    for place, wanted in enumerate(stems):
        stems[place] = stem = next(each for each in _numbered(wanted) if not taken & _names_of(each))
        taken |= _names_of(stem)
    return stems


def _numbered(stem: str) -> Iterator[str]:
    stem = os.fsencode(stem)[-230:].decode(errors="ignore").lstrip(".") or "image"  # File names end at 255 bytes.
    return itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))


def _names_of(stem: str) -> set[str]:
    return {stem_key(stem), stem_key(stem + OVERLAY)}


def _seen_before(sources: Sequence[InputFile], earlier: Collection[InputRecord]) -> dict[InputFile, InputRecord]:
    """Those that lie where an earlier input did, or else have its file name and its bytes."""
    by_place = {record.place: record for record in earlier}
    # A link and its target may both be inputs, and only one of them can keep the name.
    found = {source: record for source in sources if (record := by_place.pop(source.place(), None))}
    by_content: dict[str, dict[str, InputRecord]] = collections.defaultdict(dict)
    for record in by_place.values():
        by_content[os.path.basename(record.input)][record.content] = record
    for source in (source for source in sources if source not in found):
        if (alike := by_content.get(os.path.basename(source.name))) and (record := alike.pop(source.content(), None)):
            found[source] = record
    return found


def beside_earlier(sources: Sequence[InputFile], earlier: Collection[InputRecord]) -> list[InputFile]:
    """Names for a folder that has results. The same input keeps its names, and another one never takes them."""
    if not earlier:
        return list(sources)
    same = _seen_before(sources, earlier)
    names, stems = {each.input for each in earlier}, {name for each in earlier for name in _names_of(each.stem)}
    clips = {stem_key(each.stem) for each in earlier if each.is_clip}
    like_frames = {stem_key(FRAME_ENDING.sub("", each.stem)) for each in earlier if FRAME_ENDING.search(each.stem)}

    def is_free(stem: str, is_clip: bool) -> bool:
        is_like_a_frame = FRAME_ENDING.search(stem) and stem_key(FRAME_ENDING.sub("", stem)) in clips
        return not (stems & _names_of(stem) or is_like_a_frame or (is_clip and stem_key(stem) in like_frames))

    def renamed(source: InputFile) -> InputFile:
        # A stranger's manifest must not lead outside the folder.
        if (record := same.get(source)) and "/" not in record.stem:
            return dataclasses.replace(source, name=record.input, stem=record.stem)
        parts, depth = Path(os.path.abspath(source.path)).parts[1:], len(Path(source.name).parts)
        longer = ("/".join(parts[-count:]) for count in range(depth, len(parts) + 1))
        numbered = (f"{number}/{source.name}" for number in itertools.count(2))
        name = next(each for each in itertools.chain(longer, numbered) if each not in names)
        wanted = source.stem if name == source.name else os.path.splitext(name)[0].replace("/", "_")
        stem = next(each for each in _numbered(wanted) if is_free(each, source.is_clip))
        names.add(name)
        stems.update(_names_of(stem))
        return dataclasses.replace(source, name=name, stem=stem)

    return [renamed(source) for source in sources]


def find(
    arguments: Sequence[files.PathLike], suffixes: Collection[str], output: Path
) -> tuple[list[InputFile], list[Problem]]:
    """The files that paths, folders and globs stand for, each once; and the arguments that stand for none."""
    found: dict[str, str] = {}
    roots, problems = set(), []
    for argument in map(os.path.expanduser, arguments):
        root, paths = _expand(argument, suffixes)
        if Path(root).resolve() in (results := output.resolve()).parents:  # Earlier results are not inputs.
            paths = [path for path in paths if results not in Path(path).resolve().parents]
        if not paths:
            what = "holds no image" if os.path.isdir(argument) else "no such file or folder, and no image matches it"
            problems.append(Problem(argument, f"{what}. Check the path."))
        for path in paths:
            found.setdefault(os.path.abspath(path), path)
            roots |= {os.path.abspath(root), os.path.dirname(os.path.abspath(path))}
    if not found:
        raise UserError("\n".join(map(str, problems)) or "There is no input. Name images, folders or globs.")
    top = os.path.commonpath(roots)
    names = [Path(path).relative_to(top).as_posix() for path in found]
    return [InputFile(*each) for each in zip(found.values(), names, unique_stems(names), strict=True)], problems
