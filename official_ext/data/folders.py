"""Listing users' folders: what is junk, what is an image, and what the splits are called."""

import functools
import os
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import TypeVar

from official_ext.common import display, files
from official_ext.common.errors import UserError
from official_ext.data.images.decoding import IMAGE_SUFFIXES
from official_ext.data.source import SPLITS, Problem, note_read

MAX_DEPTH = 32
MAX_LIST_BYTES = 256 << 20
BLANKS = " \t\ufeff\xa0\u200b\x1a"

_JUNK = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "$recycle.bin", "@eadir", "lost+found"}
_JUNK |= {"system volume information", "icon\r"}
_SPLIT_WORDS = {
    "train": "train",
    "training": "train",
    "val": "validation",
    "valid": "validation",
    "validate": "validation",
    "validation": "validation",
    "dev": "validation",
    "eval": "validation",
    "test": "test",
    "testing": "test",
}
_SPLIT_NAME = re.compile(r"(?:[a-z0-9]+[-_ ])?([a-z]+?)[-_ ]?(?:\d+|set|data|dataset|split)?")

Found = TypeVar("Found")


def is_junk(name: str) -> bool:
    """Whether a file or folder of this name was left by a system or a tool, not put there as data."""
    return name.startswith((".", "~$")) or name.lower() in _JUNK


def names_junk(written: str) -> bool:
    """As `is_junk`, for a path in a user's list, which may be from Windows."""
    return is_junk(written.replace("\\", "/").rpartition("/")[2])


def normal(name: str) -> str:
    """A name with its accents composed: macOS stores them apart."""
    return unicodedata.normalize("NFC", name)


def natural_key(name: str) -> tuple[list[str | int], str]:
    """Sorts 2 before 10."""
    parts = re.split(r"([0-9]{1,30})", name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def suffix(path: str) -> str:
    return os.path.splitext(path)[1].lower()


def stem(path: str) -> str:
    return os.path.splitext(os.path.basename(path))[0]


def has_image_suffix(path: str) -> bool:
    return suffix(path) in IMAGE_SUFFIXES


def without_image_suffix(name: str) -> str:
    return os.path.splitext(name)[0] if has_image_suffix(name) else name


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            kept = [entry for entry in entries if not is_junk(entry.name)]
    except OSError as error:
        raise UserError(f"{folder}: cannot be listed ({error.strerror}). Check the path.") from None
    return sorted(kept, key=lambda entry: normal(entry.name))


def is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:
        return False


def subfolders(folder: str) -> dict[str, str]:
    """The paths of the folders directly in one, by name."""
    return {normal(entry.name): entry.path for entry in _entries(folder) if is_folder(entry)}


def files_in(folder: str, suffixes: Collection[str]) -> list[str]:
    """The files directly in a folder that have one of the lower-case suffixes."""
    return [e.path for e in _entries(folder) if suffix(e.name) in suffixes and not is_folder(e)]


def child(folder: str, *names: str) -> str | None:
    """The first of the lower-case names that a folder holds, in whatever case."""
    present = {entry.name.lower(): entry.path for entry in _entries(folder)}
    return next((present[name] for name in names if name in present), None)


def inside(root: str, *names: str) -> str | None:
    """The folder `root/name/name`, in whatever case, if it is there."""
    path: str | None = root
    for name in names:
        path = child(path, name) if path and os.path.isdir(path) else None
    return path if path and os.path.isdir(path) else None


def walk(folder: str, suffixes: Collection[str] | None, _above: tuple[str, ...] = ()) -> Iterator[str]:
    """The files under a folder, without junk files, in a fixed order. Links are followed, but not in a loop."""
    real = os.path.realpath(folder)
    if real in _above:
        return
    if len(_above) > MAX_DEPTH:
        raise UserError(f"{folder}: folders are nested more than {MAX_DEPTH} deep. Flatten them.")
    for entry in _entries(folder):
        if is_folder(entry):
            yield from walk(entry.path, suffixes, (*_above, real))
        elif suffixes is None or suffix(entry.name) in suffixes:
            yield entry.path


def list_images(folder: files.PathLike) -> list[str]:
    """The image files under a folder, at any depth, without junk files, in a fixed order."""
    return list(walk(os.fspath(folder), IMAGE_SUFFIXES))


def has_images(folder: str) -> bool:
    return any(walk(folder, IMAGE_SUFFIXES))


def key_of(path: str, folder: str) -> str:
    """What pairs a file with its label: its path below `folder`, with no extension."""
    return normal(os.path.splitext(path[len(folder) :].lstrip(os.sep))[0]).replace(os.sep, "/")


def split_of(name: str) -> str | None:
    """Which of SPLITS a name such as `valid`, `train2017` or `seg_test` stands for."""
    name = name.lower()
    match = _SPLIT_NAME.fullmatch(name)
    first = re.fullmatch(r"([a-z]+)[-_ ]?(?:\d+|set|data|dataset|split)", name)
    return next((_SPLIT_WORDS[m[1]] for m in (first, match) if m and m[1] in _SPLIT_WORDS), None)


def first_split(names: Iterable[str]) -> str | None:
    return next(filter(None, map(split_of, names)), None)


def above(path: str, root: str) -> list[str]:
    """The names of the folders between `root` and a file."""
    return os.path.relpath(path, root).split(os.sep)[:-1]


def words(name: str) -> list[str]:
    """The lower-case words of a name such as `trainLabels` or `train_images2`."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


@functools.lru_cache(4096)
def split_in(name: str) -> str | None:
    """The one split that a file's or folder's name speaks of, as `train_labels` and `TestImages` do."""
    named = {"train" if word == "trainval" else split_of(word) for word in words(name)} - {None}
    return named.pop() if len(named) == 1 else None


def is_trainval(name: str) -> bool:
    """Whether it names the training and validation images together, which train where nothing else does."""
    return bool(
        re.fullmatch(r"train(?:ing)?[-_ +&]?(?:and[-_ ])?val(?:id(?:ation)?)?[-_ ]?(?:\d+|set|data)?", name.lower())
    )


def by_split(named: Iterable[tuple[str, Found]], where: str) -> dict[str, Found]:
    """Those of the named things whose names are splits', in the order of SPLITS."""
    found: dict[str, tuple[str, Found]] = {}
    named = list(named)
    # Beside only a test split, `train_val` is no validation split with a prefix.
    has_test = {split_of(name) for name, _ in named if not is_trainval(name)} - {None} == {"test"}
    for name, value in named:
        split = None if has_test and is_trainval(name) else split_of(name)
        if split in found:
            raise UserError(
                f"{where}: both '{found[split][0]}' and '{name}' could be the {split} split. "
                "Rename one, or name the splits in a data YAML."
            )
        if split:
            found[split] = name, value
    whole = [pair for pair in named if is_trainval(pair[0])]
    if whole and "train" not in found and (found or len(named) == 1):
        found["train"] = whole[0]
    return {split: found[split][1] for split in SPLITS if split in found}


def split_folders(folder: str) -> dict[str, str]:
    return by_split(subfolders(folder).items(), folder)


def existing(location: str) -> str:
    """The absolute path of `--data`."""
    if files.is_remote(location):
        raise UserError(f"{location}: --data takes a local path. Give remote TFRecords as task.train_data.input_path.")
    path = os.path.abspath(os.path.expanduser(location))
    if not os.path.exists(path):
        raise UserError(f"{location}: no such file or folder. --data takes a folder, a data YAML or 'demo'.")
    if os.path.isfile(path) and path.lower().endswith((".zip", ".tar", ".tar.gz", ".tgz", ".7z", ".rar")):
        raise UserError(f"{location}: an archive. Unpack it, and give the folder to --data.")
    return path


def unwrapped(root: str) -> Iterator[str]:
    """A path, and then each lone folder within it, as unpacking an archive leaves them."""
    for _ in range(4):
        yield root
        below = list(subfolders(root).values()) if os.path.isdir(root) else []
        if len(below) != 1:
            break
        root = below[0]


def no_layout(location: str, job: str, looked_for: Sequence[str]) -> UserError:
    holds = ""
    if os.path.isdir(location):
        names = [entry.name + "/" * is_folder(entry) for entry in _entries(location)]
        holds = f" It holds {display.some_names(names, 8) or 'nothing'}."
    wanted = "".join(f"\n  - {layout}" for layout in looked_for)
    return UserError(f"{location}: no {job} data was found.{holds} Looked for:{wanted}")


def read_lines(path: str, comment: str = "#") -> list[str]:
    """The lines of a user's list, stripped, without blank lines and comments."""
    note_read(path)
    lines = (line.strip(BLANKS) for line in files.read_text(path, MAX_LIST_BYTES).split("\n"))
    return [normal(line) for line in lines if line and not line.startswith(comment)]


def outside_splits(folder: str) -> list[str]:
    """Warnings of the images that lie beside a folder's split folders, and so are in no split."""
    splits = split_folders(folder).values()
    stray = [path for path in subfolders(folder).values() if path not in splits and has_images(path)]
    warnings = [f"{path} is not named as a split (train, val, test), so it is not read." for path in stray]
    if loose := files_in(folder, IMAGE_SUFFIXES):
        warnings.append(f"{len(loose)} images are in no split's folder and are not read, such as {loose[0]}.")
    return warnings


def split_lists(folder: str) -> dict[str, str]:
    """The files such as `train.txt` in a folder. `trainval.txt` serves where there is no `train.txt`."""
    lists = {os.path.basename(path)[:-4].lower(): path for path in files_in(folder, (".txt",))}
    # A text file that has an image's name is that image's labels.
    for image in files_in(folder, IMAGE_SUFFIXES):
        lists.pop(key_of(image, folder).lower(), None)
    # VOC keeps a list for each class too, such as `cat_train.txt`.
    found = by_split(((name, path) for name, path in lists.items() if name.isalnum()), folder)
    whole = lists.get("trainval") or lists.get("default")
    return {"train": whole, **found} if whole and not found.keys() & {"train", "validation"} else found


def listed_keys(path: str, known: Collection[str]) -> tuple[list[str], list[Problem]]:
    """The known keys that a split list names, once each, and a problem for each line that names none.

    A line is a key, or a path to the image, and may have further columns.
    """
    keys: dict[str, None] = {}
    problems = []
    lines = read_lines(path)
    if not lines and split_of(os.path.basename(path)[:-4]) not in ("validation", "test"):
        raise UserError(f"{path}: lists no images. Name one on each line, or remove the file.")
    for line in lines:
        key = next((key for key in _readings(line) if key in known), None)
        if key is not None:
            keys[key] = None
        elif not names_junk(line):
            problems.append(Problem(path, f"lists '{line[:200]}', but there is no such image. Correct the line."))
    return list(keys), problems


def _readings(line: str) -> Iterator[str]:
    yield line
    words = line.split() or [""]
    # What follows a name is numbers, or the path of its mask. Anything else could be a second name.
    has_columns = all(re.fullmatch(r"-?\d+", word) or has_image_suffix(word) for word in words[1:2])
    for text in (line, words[0]) if has_columns else (line,):
        parts = text.strip("\"'").replace("\\", "/").split("/")
        for start in range(len(parts)):
            rest = "/".join(parts[start:])
            yield rest
            if has_image_suffix(rest) or suffix(rest) == ".xml":
                yield os.path.splitext(rest)[0]
