"""Finds a data set's scenes and vector files, and which files are for which scenes."""

import collections
import dataclasses
import os
import re
from collections.abc import Collection, Iterable, Sequence

from official_ext.data.formats import data_yaml, folders, geotiff, pairs
from official_ext.data.formats.vectors import layers
from official_ext.data.source import SPLITS, Problem

_IMAGE_WORDS = {"image", "img", "sat", "rgb", "s2hand", "s1hand"}
_LABEL_WORDS = {"label", "labels", "labelhand", "polygon", "polygons", "vector", "vectors", "annotation", "annotations"}
_LABEL_WORDS |= {"mask", "masks", "gt", "data", "sample", "samples", "layer", "features", "shapes"}
_AREA_NAME = re.compile(r"((labell?ed|annotated|study) )?(area|aoi|extent|boundary|bounds)|area of interest")


@dataclasses.dataclass(frozen=True)
class Use:
    """A vector file's part in one split. `is_own` says that it is named after these scenes."""

    split: str
    path: str
    scenes: Sequence[str]
    is_own: bool = False


@dataclasses.dataclass
class Found:
    scenes: dict[str, list[str]]
    uses: list[Use]
    problems: list[Problem] = dataclasses.field(default_factory=list)


def _stem(path: str) -> str:
    return os.path.splitext(os.path.basename(path))[0]


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", folders.normal(name).casefold())


def _scene_words(path: str) -> tuple[str, ...]:
    return tuple(word for word in _words(_stem(path)) if word not in _IMAGE_WORDS)


def subject(name: str, scene: str = "") -> str:
    """What a layer's name says of its content: `water`, of `scene1_water_polygons`."""
    words = f" {' '.join(word for word in _words(name) if word not in _IMAGE_WORDS)} "
    rest = words.replace(f" {' '.join(_scene_words(scene))} ", " ", 1).split()
    return " ".join(word for word in rest if word not in _LABEL_WORDS and not folders.split_of(word))


def is_area_name(name: str, scene: str = "") -> bool:
    return bool(_AREA_NAME.fullmatch(subject(name, scene)))


def split_in(name: str) -> str | None:
    """The split of `train` or `val_labels`, but not of `train_station`."""
    splits = list(filter(None, map(folders.split_of, _words(name))))
    return splits[0] if len(splits) == 1 and (not subject(name) or is_area_name(name)) else None


def _folders_of(path: str, root: str) -> list[str]:
    return os.path.relpath(path, root).lower().split(os.sep)[:-1]


def _split_of(path: str, root: str) -> str | None:
    named = (folders.split_of(name) or split_in(name) for name in _folders_of(path, root))
    return next(filter(None, named), None)


def _uses(split: str, scenes: Sequence[str], paths: Iterable[str]) -> list[Use]:
    """A file whose name holds a scene's is for that scene alone. Any other is for all that it lies on."""
    by_words = collections.defaultdict(list)
    for scene in scenes:
        by_words[_scene_words(scene)].append(scene)
    uses = []
    for path in paths:
        words = _scene_words(path)
        runs = (words[at : at + size] for size in range(len(words), 0, -1) for at in range(len(words) - size + 1))
        own = next((by_words[run] for run in runs if run in by_words), None)
        uses.append(Use(split, path, own or scenes, own is not None))
    return uses


def _all_uses(scenes: dict[str, list[str]], paths: dict[str, list[str]]) -> list[Use]:
    uses = [use for split in scenes for use in _uses(split, scenes[split], paths[split])]
    owned = {use.path for use in uses if use.is_own}
    return [use for use in uses if use.is_own or use.path not in owned]


def vector_files(place: str) -> list[str]:
    paths = folders.walk(place, layers.SUFFIXES) if os.path.isdir(place) else [place]
    return [path for path in paths if folders.suffix(path) in layers.SUFFIXES and layers.is_vector_file(path)]


def _for_split(paths: Collection[str], split: str, root: str) -> list[str]:
    return [path for path in paths if (_split_of(path, root) or split_in(_stem(path))) in (None, split)]


def in_folder(root: str, more: Sequence[str] = ()) -> Found | None:
    """`more` are vector files that may lie elsewhere."""
    if not (paths := vector_files(root)):
        return None
    rasters = list(folders.walk(root, geotiff.SUFFIXES))
    inside = [path for path in rasters if set(_folders_of(path, root)) & set(pairs.IMAGE_FOLDERS)]
    rasters = inside or [path for path in rasters if not set(_folders_of(path, root)) & set(pairs.MASK_FOLDERS)]
    divided = {path: _split_of(path, root) or split_in(_stem(path)) for path in rasters}
    if any(divided.values()):
        scenes = {split: [path for path in rasters if divided[path] == split] for split in SPLITS}
    else:  # The labels may still be divided, as in train.geojson and val.geojson.
        named = {_split_of(path, root) or split_in(_stem(path)) for path in paths}
        scenes = {split: rasters for split in SPLITS if split in {"train", *named}}
    scenes = {split: found for split, found in scenes.items() if found}
    by_split = {split: list(dict.fromkeys([*_for_split(paths, split, root), *more])) for split in scenes}
    return Found(scenes, _all_uses(scenes, by_split)) if scenes else None


def in_yaml(data: data_yaml.DataYaml, more: Sequence[str] = ()) -> Found | None:
    """Where it places no labels, they are the vector files in its folder."""
    entries = [entry for group in data.splits.values() for entry in group]
    around = [] if all(entry.labels for entry in entries) else vector_files(data.root)
    paths, found = {}, Found({}, [])
    for split, group in data.splits.items():
        given = (vector_files(e.labels) if e.labels else _for_split(around, split, data.root) for e in group)
        paths[split] = list(dict.fromkeys(path for own in given for path in own))
    if not any(paths.values()):
        return None
    for split, group in data.splits.items():
        listed = [data_yaml.list_entry(entry.images, data.root) for entry in group]
        rasters = (path for own, _ in listed for path in own if folders.suffix(path) in geotiff.SUFFIXES)
        found.scenes[split] = list(dict.fromkeys(rasters))
        found.problems += [problem for _, problems in listed for problem in problems]
    found.uses = _all_uses(found.scenes, {split: list(dict.fromkeys([*own, *more])) for split, own in paths.items()})
    return found if any(found.scenes.values()) else None
