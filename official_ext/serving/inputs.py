"""The files that `predict` is to read, and the names of their results."""

import collections
import dataclasses
import glob
import os
from collections.abc import Collection, Sequence
from pathlib import Path

from official_ext.common import files
from official_ext.common.errors import UserError
from official_ext.common.logs import log
from official_ext.data import account
from official_ext.data.formats import folders
from official_ext.data.source import Problem

OVERLAY = ".overlay"


@dataclasses.dataclass(frozen=True)
class InputFile:
    """One file to predict.

    Attributes:
        name: Its path below the folder that holds all the inputs: what tables call it.
        stem: What its result files are called. No other input has the same.
        is_clip: Whether it is a video, or an image of several frames or pages.
    """

    path: str
    name: str
    stem: str
    is_clip: bool = False


def _expand(argument: str, suffixes: Collection[str]) -> tuple[str, list[str]]:
    """The folder that the argument's names count from, and its files."""
    if os.path.isdir(argument):
        for left_out in account.unread(argument, suffixes):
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
        if any(map(folders.is_litter, _matched(match, argument))):
            continue
        if os.path.isdir(match):
            paths += folders.walk(match, suffixes)
        elif folders.suffix(match) in suffixes:
            paths.append(match)
    return root, paths


def _matched(path: str, pattern: str) -> set[str]:
    """The parts of a path that the user did not spell out."""
    return set(Path(path).parts) - set(Path(pattern).parts)


def _stems(names: Sequence[str]) -> list[str]:
    """Each file's own stem; its folders and then its extension join in only where that is needed."""

    def key(stem: str) -> str:
        return folders.normal(stem).casefold()  # Some disks ignore case.

    stems = [Path(name).stem for name in names]
    for longer in (lambda name: os.path.splitext(name)[0], lambda name: name):
        users = collections.Counter(map(key, stems))
        stems = [
            longer(name).replace("/", "_") if users[key(stem)] > 1 else stem
            for name, stem in zip(names, stems, strict=True)
        ]
    taken: set[str] = set()
    for place, wanted in enumerate(stems):
        # File names end at 255 bytes.
        wanted, number = os.fsencode(wanted)[-230:].decode(errors="ignore").lstrip(".") or "image", 1
        stem = wanted
        while taken & {key(stem), key(stem + OVERLAY)}:
            stem = f"{wanted}-{(number := number + 1)}"
        taken |= {key(stem), key(stem + OVERLAY)}
        stems[place] = stem
    return stems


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
    return [InputFile(*each) for each in zip(found.values(), names, _stems(names), strict=True)], problems
