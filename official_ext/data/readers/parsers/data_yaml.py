"""The data YAML: where the splits are, and what the classes are called."""

import dataclasses
import difflib
import os
import re
from collections.abc import Collection
from typing import Any

from official_ext.common import safe_yaml
from official_ext.common.errors import UserError
from official_ext.data import folders
from official_ext.data.readers.parsers import class_names
from official_ext.data.readers.parsers.class_names import Color
from official_ext.data.source import Problem, note_read

SUFFIXES = (".yaml", ".yml")
_SPLIT_KEYS = ("train", "val", "valid", "validation", "test")
_KEYS = (*_SPLIT_KEYS, "path", "names", "nc", "colors", "ignore_color", "masks_dir", "columns", "label_separator")
# Other tools write these. `download` holds a script, which is never run.
_FOREIGN_KEYS = ("download", "roboflow", "channels", "license", "name")
_KEYPOINT_KEYS = ("kpt_shape", "kpt_names", "flip_idx", "skeleton", "sigmas", "kpt_oks_sigmas")
# As numbers, the name 1.20 would become 1.2, and so would the folder.
_TEXT_KEYS = (*_SPLIT_KEYS, "path", "names", "masks_dir")
_LABEL_KEYS = ("masks", "labels", "annotations")


@dataclasses.dataclass(frozen=True)
class Entry:
    """One place that holds a split's images, and the place of their labels if the file gives it."""

    images: str
    labels: str | None = None


@dataclasses.dataclass(frozen=True)
class DataYaml:
    """A data YAML's contents.

    Attributes:
        class_names: The names, in the order of their keys.
        codes: Those keys, where they are not 0, 1, 2, ...: the values that stand for the classes in a mask.
        keypoints: Its keys about keypoints, as written.
    """

    file: str
    root: str
    splits: dict[str, list[Entry]]
    class_names: tuple[str, ...] | None
    codes: tuple[int, ...]
    count: int | None
    colors: tuple[Color, ...]
    ignore_colors: tuple[Color, ...]
    masks_dir: str | None
    keypoints: dict[str, Any]
    columns: dict[str, tuple[str, ...]]
    label_separator: str | None
    warnings: list[str]

    @property
    def names(self) -> tuple[str, ...] | None:
        """The names, for labels that are indices into them."""
        if self.codes:
            raise UserError(f"{self.file}: the keys of 'names' must be 0 to {len(self.codes) - 1}, with no gaps.")
        return self.class_names


def find(location: str) -> str | None:
    """The data YAML that `location` is, or that the folder holds."""
    if not os.path.isdir(location):
        return location if folders.suffix(location) in SUFFIXES else None
    found = []
    for path in folders.files_in(location, SUFFIXES):
        is_usual = os.path.basename(path).lower().split(".")[0] in ("data", "dataset")
        try:
            if is_usual or any(str(key).lower() in _SPLIT_KEYS for key in safe_yaml.read_mapping(path)):
                found.append(path)
        except UserError:
            if is_usual or len(folders.files_in(location, SUFFIXES)) == 1:
                raise
    if len(found) > 1:
        names = ", ".join(map(os.path.basename, found))
        raise UserError(f"{location}: holds several data YAML files ({names}). Give one of them to --data.")
    return found[0] if found else None


def resolve(written: str, bases: Collection[str]) -> str | None:
    """The place that a path in a user's file means, or None.

    Such paths were often written on another machine, or with a `../` too many. So where the whole path
    is not there, its first parts are dropped one by one.
    """
    written = os.path.expanduser(written.strip().replace("\\", "/"))
    parts = written.split("/")
    for start in range(len(parts)):
        rest = "/".join(parts[start:])
        # A last part alone, such as `images`, could be any split's.
        if start and (not rest or rest.strip("/").lower() in ("images", "labels", "masks")):
            break
        if start and len(parts) > 1 and start == len(parts) - 1 and folders.split_of(parts[-2]):
            break
        for base in bases:
            for spelling in dict.fromkeys((rest, folders.normal(rest))):
                if "\0" not in spelling and os.path.exists(path := os.path.join(base, spelling)):
                    return os.path.normpath(path)
    return None


def list_entry(place: str, root: str) -> tuple[list[str], list[Problem]]:
    """The images in a folder, or in a text file of paths."""
    if os.path.isdir(place):
        return folders.list_images(place), []
    if folders.has_image_suffix(place):
        return [place], []
    found, problems = [], []
    for line in folders.read_lines(place):
        if folders.names_junk(line):
            continue
        if path := resolve(line.strip('"'), dict.fromkeys((os.path.dirname(place), root))):
            found.append(path)
        else:
            problems.append(Problem(place, f"lists '{line[:200]}', which is not there. Correct the line."))
    return list(dict.fromkeys(found)), problems


def _names(value: Any, file: str, bases: list[str]) -> tuple[tuple[str, ...] | None, tuple[int, ...]]:
    """The names, and their codes unless those are their indices."""
    codes: list[int] = []
    if value is None:
        return None, ()
    if isinstance(value, str) and (path := resolve(value, bases)) and os.path.isfile(path):
        value = class_names.read_names(path)
    if isinstance(value, dict):
        numbered = {int(key): name for key, name in value.items() if re.fullmatch(r" *[0-9]{1,9} *", str(key))}
        if len(numbered) != len(value):
            raise UserError(f"{file}: the keys of 'names' must be different whole numbers, as in {{0: cat, 1: dog}}.")
        codes = sorted(numbered)
        value = [numbered[code] for code in codes]
    if not isinstance(value, list) or any(name is None or isinstance(name, list | dict) for name in value):
        raise UserError(f"{file}: 'names' must list the class names, as in names: [cat, dog].")
    return class_names.checked(value, file) or None, () if codes == list(range(len(codes))) else tuple(codes)


def _color(value: Any, file: str) -> Color:
    if isinstance(value, str) and re.fullmatch("#[0-9a-fA-F]{6}", value):
        value = list(bytes.fromhex(value[1:]))
    if not (isinstance(value, list) and len(value) == 3 and all(type(v) is int and 0 <= v < 256 for v in value)):
        raise UserError(
            f"{file}: the colour {value!r} must be [red, green, blue], each 0 to 255, or '#rrggbb' in quotes."
        )
    return value[0], value[1], value[2]


def _columns(value: Any, file: str) -> dict[str, tuple[str, ...]]:
    """By role, the names of a table's columns."""
    roles = value.items() if isinstance(value, dict) else [("", None)]
    listed = {str(role).strip().lower(): names if isinstance(names, list) else [names] for role, names in roles}
    if not all(names and all(isinstance(name, str | int | float) for name in names) for names in listed.values()):
        raise UserError(f"{file}: 'columns' must name a table's columns, as in columns: {{image: id, label: breed}}.")
    return {role: tuple(map(str, names)) for role, names in listed.items()}


def _typed(path: object, key: str, file: str) -> str:
    """In "D:\\new\\train", YAML reads a line break and a tab with no complaint."""
    if re.search(r"[\x00-\x1f\x85\u2028\u2029]", str(path).strip()):
        raise UserError(f"{file}: '{key}' is read as {path!r}. {safe_yaml.BACKSLASH_ADVICE}")
    return str(path)


def _separator(value: Any, file: str) -> str | None:
    if value is not None and not (isinstance(value, str) and 0 < len(value) <= 4):
        raise UserError(f'{file}: \'label_separator\' must be `none`, or text in quotes, such as "|" or " ".')
    return "none" if value and value.lower() == "none" else value


def _entries(key: str, value: Any, file: str, bases: list[str], warnings: list[str]) -> list[Entry]:
    def place(written: Any) -> str:
        if isinstance(written, bool) or not isinstance(written, str | int):
            raise UserError(f"{file}: '{key}' must be a path, a list of paths, or images: with labels:.")
        path = resolve(_typed(written, key, file), bases)
        if path is None:
            raise FileNotFoundError(f"{file}: '{key}' names {written}, which is not in {' or '.join(bases)}.")
        tail = os.path.normpath(os.path.expanduser(str(written).strip().replace("\\", "/"))).lstrip("./")
        if not folders.normal(path).endswith(folders.normal(tail)):
            warnings.append(f"{file}: {written} is not there, so {path} is read in its place.")
        return path

    entries = []
    for item in value if isinstance(value, list) else [value]:
        if not isinstance(item, dict):
            entries.append(Entry(place(item)))
            continue
        others = [name for name in item if name != "images"]
        if "images" not in item or len(others) != 1 or others[0] not in _LABEL_KEYS:
            raise UserError(f"{file}: '{key}' must hold 'images' and one of {', '.join(_LABEL_KEYS)}.")
        entries.append(Entry(place(item["images"]), place(item[others[0]])))
    return list(dict.fromkeys(entries))


def _read(file: str) -> DataYaml:
    note_read(file)
    written = safe_yaml.read_mapping(file, text_keys=_TEXT_KEYS)
    document = {str(key).strip().lower(): value for key, value in written.items()}
    if len(document) != len(written):
        raise UserError(f"{file}: two keys differ only in case. Keep one of them.")
    warnings = []
    for key in document:
        if key not in (*_KEYS, *_FOREIGN_KEYS, *_KEYPOINT_KEYS):
            near = difflib.get_close_matches(key, _KEYS, n=1, cutoff=0.7)
            if key in ("classes", "class_names", "labels") and "names" not in document:
                near = ["names"]
            if near and near[0] not in document:
                raise UserError(f"{file}: unknown key '{key}'. Did you mean '{near[0]}'?")
            warnings.append(f"{file}: the key '{key}' is not used.")

    here = os.path.dirname(file)
    bases = [here]
    if document.get("path") is not None:
        given = os.path.join(here, os.path.expanduser(_typed(document["path"], "path", file).replace("\\", "/")))
        root = given if os.path.isdir(given) else resolve(str(document["path"]), [here, os.path.dirname(here)])
        bases = list(dict.fromkeys([os.path.normpath(root), here] if root else [here]))

    if "roboflow" in document:
        # Its paths begin with a `../` that it does not mean.
        document |= {k: v.removeprefix("../") for k, v in document.items() if k in _SPLIT_KEYS and isinstance(v, str)}

    splits = {}
    given_splits = [(key, key) for key in _SPLIT_KEYS if document.get(key) not in (None, "", [])]
    for split, key in folders.by_split(given_splits, file).items():
        try:
            splits[split] = _entries(key, document[key], file, bases, warnings)
        except FileNotFoundError as error:
            # Roboflow names a test split whether or not it exported one.
            if split != "test":
                raise UserError(f"{error} Correct the path.") from None
            warnings.append(f"{error} The test split is left out.")
    if not splits:
        raise UserError(f"{file}: names no split. Add a line such as train: images/train.")

    (names, codes), count = _names(document.get("names"), file, bases), document.get("nc")
    if count is not None:
        if not (str(count).isdecimal() and 0 < int(count) <= class_names.MAX_CLASSES):
            raise UserError(f"{file}: 'nc' must be the number of classes, not {count!r}.")
        count = int(count)
        if names and len(names) != count:
            raise UserError(f"{file}: 'nc' is {count}, but 'names' has {len(names)} names. Correct one.")
    colors = document.get("colors") or []
    if not isinstance(colors, list) or (colors and names and len(colors) != len(names)):
        raise UserError(f"{file}: 'colors' must list one [red, green, blue] for each class.")
    ignore, masks_dir = document.get("ignore_color") or [], document.get("masks_dir")
    is_one = not isinstance(ignore, list) or any(isinstance(part, int | float) for part in ignore)
    return DataYaml(
        file=file,
        root=bases[0],
        splits=splits,
        class_names=names,
        codes=codes,
        count=count,
        colors=tuple(_color(color, file) for color in colors),
        ignore_colors=tuple(_color(color, file) for color in ([ignore] if is_one else ignore)),
        masks_dir=None if masks_dir is None else str(masks_dir),
        keypoints={key: document[key] for key in _KEYPOINT_KEYS if key in document},
        warnings=warnings,
        label_separator=_separator(document.get("label_separator"), file),
        columns=_columns(document.get("columns") or {}, file),
    )


def load(location: str) -> DataYaml | None:
    """The contents of the data YAML that `location` is or holds, if there is one."""
    return _read(file) if location and (file := find(location)) else None
