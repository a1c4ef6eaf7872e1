"""GeoTIFF scenes with polygons or points from a GIS.

In order: finding the files, a survey of which layers lie on which scene, choosing the classes, and rasterising.
"""

import collections
import contextlib
import dataclasses
import functools
import itertools
import math
import os
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import shapely

from official_ext import kinds
from official_ext.common.errors import UserError, import_extra
from official_ext.common.registry import AUTO
from official_ext.common.settings import setting
from official_ext.data import folders
from official_ext.data.images.rasters import SUFFIXES, Window, open_raster, windows, without_place_warnings
from official_ext.data.readers import geotiff
from official_ext.data.readers.base import Reader, register
from official_ext.data.readers.parsers import (
    class_names,
    data_yaml,
    label_codes,
    mask_pairs,
    raster_patches,
    vector_layers,
)
from official_ext.data.readers.parsers.vector_layers import NONE, SETTING, Grid, is_number
from official_ext.data.source import SPLITS, UNLABELLED, BadFileError, Problem, Request, Source, Split, grouped, note

_IMAGE_WORDS = {"image", "img", "sat", "rgb", "s2hand", "s1hand"}
_LABEL_WORDS = {"label", "labels", "labelhand", "polygon", "polygons", "vector", "vectors", "annotation", "annotations"}
_LABEL_WORDS |= {"mask", "masks", "gt", "data", "sample", "samples", "layer", "features", "shapes"}
_AREA_NAME = re.compile(r"((labell?ed|annotated|study) )?(area|aoi|extent|boundary|bounds)|area of interest")

FOREGROUND = "foreground"
# A scene must reach this far into a polygon, in pixels, so that its neighbour's polygons do not count.
_INSET = 0.25
_PROBES_ACROSS, _FILLED = 48, 0.99

RULE = "polygon_classes"
_BACKGROUND = "background"
_BACKGROUND_NAMES = (_BACKGROUND, "bg", "0", "other")

_BLOCK = 1024
_BARE = -2
_OPEN_AT_ONCE = 32
_NO_AREA = "features are points that label no pixel, lines or empty, and are left out (buffer lines to use them)"
_NO_CRS = "features have no CRS that fits them, and are taken to have their scene's"
_OVERLAPPED = "pixels in polygons of two classes, given to the smaller"
_OUTSIDE = "pixels of polygons outside the area, left unlabelled"

_LAYOUT = "GeoTIFFs with polygons in GeoJSON, GeoPackage or shapefiles"


@dataclasses.dataclass(frozen=True)
class FileUse:
    """A vector file's part in one split. `is_own` says that it is named after these scenes."""

    split: str
    path: str
    scenes: Sequence[str]
    is_own: bool = False


@dataclasses.dataclass
class VectorFiles:
    scenes: dict[str, list[str]]
    uses: list[FileUse]
    problems: list[Problem] = dataclasses.field(default_factory=list)


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", folders.normal(name).casefold())


def _scene_words(path: str) -> tuple[str, ...]:
    return tuple(word for word in _words(folders.stem(path)) if word not in _IMAGE_WORDS)


def _layer_subject(name: str, scene: str = "") -> str:
    """What a layer's name says of its content: `water`, of `scene1_water_polygons`."""
    words = f" {' '.join(word for word in _words(name) if word not in _IMAGE_WORDS)} "
    rest = words.replace(f" {' '.join(_scene_words(scene))} ", " ", 1).split()
    return " ".join(word for word in rest if word not in _LABEL_WORDS and not folders.split_of(word))


def _is_area_name(name: str, scene: str = "") -> bool:
    return bool(_AREA_NAME.fullmatch(_layer_subject(name, scene)))


def _split_in(name: str) -> str | None:
    """The split of `train` or `val_labels`, but not of `train_station`."""
    splits = list(filter(None, map(folders.split_of, _words(name))))
    return splits[0] if len(splits) == 1 and (not _layer_subject(name) or _is_area_name(name)) else None


def _folders_of(path: str, root: str) -> list[str]:
    return os.path.relpath(path, root).lower().split(os.sep)[:-1]


def _split_of(path: str, root: str) -> str | None:
    named = (folders.split_of(name) or _split_in(name) for name in _folders_of(path, root))
    return next(filter(None, named), None) or _split_in(folders.stem(path))


def _uses(split: str, scenes: Sequence[str], paths: Iterable[str]) -> list[FileUse]:
    """A file whose name holds a scene's is for that scene alone. Any other is for all that it lies on."""
    by_words, uses = grouped((_scene_words(scene), scene) for scene in scenes), []
    for path in paths:
        words = _scene_words(path)
        runs = (words[at : at + size] for size in range(len(words), 0, -1) for at in range(len(words) - size + 1))
        own = next((by_words[run] for run in runs if run in by_words), None)
        uses.append(FileUse(split, path, own or scenes, own is not None))
    return uses


def _all_uses(scenes: dict[str, list[str]], paths: dict[str, list[str]]) -> list[FileUse]:
    uses = [use for split in scenes for use in _uses(split, scenes[split], paths[split])]
    owned = {use.path for use in uses if use.is_own}
    return [use for use in uses if use.is_own or use.path not in owned]


def _vector_files(place: str) -> list[str]:
    paths = folders.walk(place, vector_layers.SUFFIXES) if os.path.isdir(place) else [place]
    return [
        path for path in paths if folders.suffix(path) in vector_layers.SUFFIXES and vector_layers.is_vector_file(path)
    ]


def _for_split(paths: Collection[str], split: str, root: str) -> list[str]:
    return [path for path in paths if _split_of(path, root) in (None, split)]


def _find_in_folder(root: str, more: Sequence[str] = ()) -> VectorFiles | None:
    """`more` are vector files that may lie elsewhere."""
    if not (paths := _vector_files(root)):
        return None
    rasters = list(folders.walk(root, SUFFIXES))
    inside = [path for path in rasters if set(_folders_of(path, root)) & set(mask_pairs.IMAGE_FOLDERS)]
    rasters = inside or [path for path in rasters if not set(_folders_of(path, root)) & set(mask_pairs.MASK_FOLDERS)]
    divided = {path: _split_of(path, root) for path in rasters}
    if any(divided.values()):
        scenes = {split: [path for path in rasters if divided[path] == split] for split in SPLITS}
    else:  # The labels may still be divided, as in train.geojson and val.geojson.
        named = {_split_of(path, root) for path in paths}
        scenes = {split: rasters for split in SPLITS if split in {"train", *named}}
    scenes = {split: found for split, found in scenes.items() if found}
    by_split = {split: list(dict.fromkeys([*_for_split(paths, split, root), *more])) for split in scenes}
    return VectorFiles(scenes, _all_uses(scenes, by_split)) if scenes else None


def _find_in_yaml(data: data_yaml.DataYaml, more: Sequence[str] = ()) -> VectorFiles | None:
    """Where it places no labels, they are the vector files in its folder."""
    entries = [entry for group in data.splits.values() for entry in group]
    around = [] if all(entry.labels for entry in entries) else _vector_files(data.root)
    paths, found = {}, VectorFiles({}, [])
    for split, group in data.splits.items():
        given = (_vector_files(e.labels) if e.labels else _for_split(around, split, data.root) for e in group)
        paths[split] = list(dict.fromkeys(path for own in given for path in own))
    if not any(paths.values()):
        return None
    for split, group in data.splits.items():
        listed = [data_yaml.list_entry(entry.images, data.root) for entry in group]
        rasters = (path for own, _ in listed for path in own if folders.suffix(path) in SUFFIXES)
        found.scenes[split] = list(dict.fromkeys(rasters))
        found.problems += [problem for _, problems in listed for problem in problems]
    found.uses = _all_uses(found.scenes, {split: list(dict.fromkeys([*own, *more])) for split, own in paths.items()})
    return found if any(found.scenes.values()) else None


@dataclasses.dataclass
class Survey:
    """It is JSON.

    Attributes:
        attribute: The one that holds the classes, or NONE.
        values: Each class as it is written, with its number of polygons. An empty one stands for a null.
        placed: By split and scene, its layers: each a file, a layer's number, its class by name, and whether it is
            an area.
        problems: Each a split, a file and a message.
        fills_area: Whether there is an area, and the polygons leave next to none of it bare.
        has_only_points: Whether all of the labels are points.
    """

    attribute: str = NONE
    values: dict[str, int] = dataclasses.field(default_factory=dict)
    placed: dict[str, dict[str, list[Any]]] = dataclasses.field(default_factory=dict)
    problems: list[Any] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)
    fills_area: bool = False
    has_only_points: bool = False


class _Scenes:
    """The scenes' outlines, in the CRS of each layer that asks."""

    def __init__(self, paths: Sequence[str]) -> None:
        self.grids: dict[str, Grid] = {}
        self._trees: dict[str, shapely.STRtree] = {}
        for path in dict.fromkeys(paths):
            with contextlib.suppress(BadFileError), open_raster(path) as image:  # It is named later.
                self.grids[path] = Grid.of(image, path)
        self._paths = np.array(list(self.grids), object)

    def under(self, layer: vector_layers.Layer) -> tuple[np.ndarray, np.ndarray]:
        """Each polygon's index with each scene that it lies on."""
        if (crs := str(layer.crs)) not in self._trees:
            self._trees[crs] = shapely.STRtree([grid.outline(layer.crs, -_INSET) for grid in self.grids.values()])
        polygons, scenes = self._trees[crs].query(layer.polygons, predicate="intersects")
        return polygons, self._paths[scenes]


def _is_area(layer: vector_layers.Layer, use: FileUse, area: str) -> bool:
    if area != AUTO:
        return area.casefold() in (layer.name.casefold(), use.path.casefold(), os.path.basename(use.path).casefold())
    return _is_area_name(layer.name, use.scenes[0] if use.is_own else "")


def _lies_elsewhere(layer: vector_layers.Layer, use: FileUse) -> str:
    left, bottom, right, top = shapely.total_bounds(layer.polygons)
    return (
        f"no polygon of '{layer.name}' lies on {use.scenes[0] if use.is_own else 'a scene'}: they span x {left:.7g} to"
        f" {right:.7g} and y {bottom:.7g} to {top:.7g}, in {str(layer.crs or 'no CRS')[:60]}. Check its CRS, and that"
        " longitude comes before latitude."
    )


def _bare_share(scenes: _Scenes, placed: dict[str, list[Any]]) -> float:
    """Of the areas on the first scene that has any, the share that no polygon covers."""
    scene, own = next((scene, own) for scene, own in placed.items() if any(each[3] for each in own))
    found: dict[bool, list[Any]] = {False: [], True: []}
    for path, number, _, is_area in own:
        found[is_area] += list(scenes.grids[scene].in_pixels(vector_layers.read_layers(path)[number])[0])
    if not found[True]:
        return 1.0
    left, top, right, bottom = shapely.total_bounds(found[True])
    shares = np.random.default_rng(0).random((_PROBES_ACROSS**2, 2))
    points = shapely.points([left, top] + shares * [right - left, bottom - top])
    drawn, inside = (set(shapely.STRtree(found[each]).query(points, "intersects")[0]) for each in (False, True))
    return len(inside - drawn) / max(len(inside), 1)


class _Surveyor:
    def __init__(self, found: VectorFiles, area: str) -> None:
        self.result, self._area = Survey(placed={split: {} for split in found.scenes}), area
        self.scenes = _Scenes([path for paths in found.scenes.values() for path in paths])
        self.tables: list[tuple[vector_layers.AttributeTable, str, int]] = []
        self.remarks: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)

    def visit(self, number: int, layer: vector_layers.Layer, uses: Sequence[FileUse]) -> None:
        uses = [use for use in uses if _split_in(layer.name) in (None, use.split) or len(uses) == 1]
        if not uses:
            return
        path, is_area = uses[0].path, _is_area(layer, uses[0], self._area)
        name = _layer_subject(layer.name, uses[0].scenes[0] if uses[0].is_own else "") or FOREGROUND
        layer = layer.only(~layer.is_point) if is_area else layer
        polygons, scenes = self.scenes.under(layer)
        is_used = np.zeros(len(layer.polygons), bool)
        for use in uses:
            allowed = set(use.scenes)
            counts = np.array([scene in allowed for scene in scenes], bool)
            is_used[polygons[counts]] = True
            # A scene's own file may be empty: then nothing is there.
            is_blank = use.is_own and not len(layer.polygons) and not layer.others
            for scene in use.scenes if is_blank else dict.fromkeys(scenes[counts]):
                self.result.placed[use.split].setdefault(scene, []).append([path, number, name, is_area])
        features = np.unique(layer.owners[is_used]).tolist()
        self.remarks[_NO_AREA][path] += layer.others
        if not features and len(layer.polygons) and any(scene in self.scenes.grids for scene in uses[0].scenes):
            self.result.problems.append([uses[0].split, path, _lies_elsewhere(layer, uses[0])])
        elif features:
            self.remarks["features lie on no scene"][path] += len(np.unique(layer.owners)) - len(features)
            if not layer.crs and any(self.scenes.grids[scene].crs for scene in set(scenes)):
                self.remarks[_NO_CRS][path] += len(features)
        if features and not is_area:
            own = {key: [values[at] for at in features] for key, values in layer.attributes.items()}
            self.tables.append((vector_layers.AttributeTable(path, own), name, len(features)))

    def count_classes(self, attribute: str) -> None:
        self.result.attribute = attribute = vector_layers.choose_class_attribute(
            [table for table, _, _ in self.tables], attribute
        )
        counts: collections.Counter[str] = collections.Counter()
        for table, name, count in self.tables:
            values = [name] * count if attribute == NONE else vector_layers.column(table.attributes, attribute)
            if values is None:
                raise UserError(
                    f"{table.path}: has no attribute '{attribute}', which holds the other layers' classes. Add it or,"
                    f" if this is the area that was labelled, set {SETTING}area={os.path.basename(table.path)}."
                )
            counts.update(texts := [vector_layers.text_of(value) for value in values])
            remark = f"features have no '{attribute}', so their pixels have no label"
            self.remarks[remark][table.path] += texts.count("")
            if len(counts) > vector_layers.MAX_CLASSES:
                raise UserError(
                    f"{table.path}: '{attribute}' has more than the limit of {vector_layers.MAX_CLASSES:,} classes."
                    f" Name another attribute: {SETTING}class_attribute=NAME."
                )
        self.result.values = dict(counts)

    def warnings(self) -> Iterator[str]:
        for remark, counts in self.remarks.items():
            if paths := list(+counts):
                more = f" and {len(paths) - 1:,} more files" if paths[1:] else ""
                yield f"{paths[0]}{more}: {counts.total():,} {remark}."


def _has_classes(layer: vector_layers.Layer, attribute: str) -> bool:
    return attribute != NONE and vector_layers.column(layer.attributes, attribute) is not None


def _survey_layers(found: VectorFiles, attribute: str, area: str, with_points: bool) -> dict[str, Any]:
    """The fields of a `Survey`. `attribute` and `area` are the reader's options."""
    walk, by_path = _Surveyor(found, area), grouped((use.path, use) for use in found.uses)
    samples = []
    for path, uses in by_path.items():
        try:
            for number, layer in enumerate(vector_layers.read_layers(path, with_points)):
                if len(layer.polygons) and layer.is_point.all():
                    samples.append((number, layer, uses))
                else:
                    walk.visit(number, layer, uses)
        except BadFileError as error:
            walk.result.problems.append([uses[0].split, path, error.problem.message])
    # Beside polygons, a layer of points is labels only if it has their attribute. Others are towns, say, or wells.
    drawn = [table for table, _, _ in walk.tables]
    attribute = (
        vector_layers.choose_class_attribute(drawn, attribute) if drawn and samples and attribute == AUTO else attribute
    )
    for number, layer, uses in samples:
        walk.visit(number, layer if not drawn or _has_classes(layer, attribute) else layer.only(~layer.is_point), uses)
    walk.result.has_only_points = bool(walk.tables) and not drawn
    walk.count_classes(attribute)
    result = walk.result
    for split, placed in result.placed.items():
        # Those that do not open are named when their patches are listed.
        placed |= {scene: [] for scene in found.scenes[split] if scene not in walk.scenes.grids}
    with_area = next((own for own in result.placed.values() if any(e[3] for each in own.values() for e in each)), None)
    if with_area is None and area not in (AUTO, NONE):
        raise UserError(f"task.data.format.area: no file or layer called '{area}' lies on a scene. Check the name.")
    result.fills_area = with_area is not None and _bare_share(walk.scenes, with_area) < 1 - _FILLED
    result.warnings = list(walk.warnings())
    return dataclasses.asdict(result)


@dataclasses.dataclass(frozen=True)
class Legend:
    """The classes.

    Attributes:
        names: For each value that polygons have, its class; empty for one that has no label.
        background: The class of the pixels in no polygon, within an area; empty if they have no label.
        is_everywhere: Whether a scene with no area counts as labelled all over.
    """

    classes: Sequence[str]
    class_ids: list[int | str] | None
    attribute: str
    names: Mapping[str, str]
    background: str
    is_everywhere: bool
    has_areas: bool

    def index(self, name: str) -> int:
        return class_names.indices(self.classes)[name] if name else UNLABELLED

    @property
    def rule(self) -> dict[str, Any]:
        text = "each layer is a class" if self.attribute == NONE else f"a polygon's class is its '{self.attribute}'"
        if self.background and (self.has_areas or self.is_everywhere):
            text += f"; pixels in no polygon are '{self.background}'"
            text += ", and those outside the area have no label" * self.has_areas
        else:
            text += f"; pixels in no polygon have no label ({SETTING}background=NAME makes them a class)"
        stored = ("attribute", "names", "background", "is_everywhere")
        return {"description": text, **{key: getattr(self, key) for key in stored}}


def _by_number(
    request: Request, numbers: list[int], names: Sequence[str] | None, codes: Sequence[int], ignore_label: int | None
) -> tuple[dict[str, str], label_codes.LabelCodes]:
    """Numbers mean what they would in a mask. With no names, each is a class of its own."""
    known = names or request.classes or ()
    if not codes and (not known or all(map(is_number, known))) and max(numbers) <= label_codes.MAX_CODE:
        names = known or [str(number) for number in numbers]
        codes = [int(name) for name in names]
    # A background that is not drawn is the 0 that the numbers count from.
    values = {*numbers, *([0] if len(known) > len(numbers) else [])}
    found = label_codes.find(dataclasses.replace(request, rules=None), lambda: values, names, codes, ignore_label)
    own = found.names or request.classes or ()
    return {str(code): name for code, name in zip(found.codes or range(len(own)), own, strict=True)}, found


def _background(wanted: str, classes: Sequence[str], drawn: set[str], is_given: bool, is_needed: bool) -> str:
    if wanted != AUTO:
        return "" if wanted == NONE else class_names.clean(wanted)
    spare = [name for name in classes if name not in drawn]
    named = [name for name in classes if name.strip("_").lower() in _BACKGROUND_NAMES]
    if not is_needed:
        return next((name for name in named if name in spare and name != "other"), "")
    if is_given and not named and len(spare) == 1:
        return spare[0]
    return named[0] if named else "0" if all(map(is_number, classes)) else _BACKGROUND


def _choose_classes(
    request: Request,
    seen: Survey,
    names: Sequence[str] | None,
    codes: Sequence[int],
    ignore_label: int | None,
    background: str,
) -> Legend:
    """`names` and `codes` are those that the user gave. `background` is the reader's option."""
    stored, where = (request.rules or {}).get(RULE, {}), request.location
    given = list(class_names.indices(request.classes or names or ()))
    meaning = {} if codes else dict(stored.get("names", {}))
    for value in seen.values.keys() - meaning.keys() - set(given):
        is_ignored = is_number(value) and int(value) not in codes and (int(value) < 0 or int(value) == ignore_label)
        if is_ignored or value.lower() in ("", *label_codes.VOID_NAMES):
            meaning[value] = ""
    rest = sorted(seen.values.keys() - meaning.keys(), key=folders.natural_key)
    if rest and all(map(is_number, rest)):
        by_number, found = _by_number(request, sorted(map(int, rest)), names, codes, ignore_label)
        meaning |= {value: by_number.get(value, "" if int(value) == ignore_label else value) for value in rest}
        ids = {name: int(code) for code, name in by_number.items()}
        given = list(class_names.indices(found.classes or ())) if given else []
    else:
        meaning |= {value: value for value in rest}
        found = label_codes.find(request, tuple, names, codes, ignore_label) if codes else label_codes.LabelCodes()
        ids = dict(zip(found.names or (), found.codes or range(len(found.names or ())), strict=True))
    drawn = {meaning[value] for value in seen.values} - {""}
    if given and (unknown := sorted(drawn - set(given))):
        raise UserError(f"{where}: in the polygons' '{seen.attribute}', {class_names.unknown(unknown[0], given)}")
    classes = given or sorted(drawn, key=folders.natural_key)

    has_areas = any(each[3] for placed in seen.placed.values() for own in placed.values() for each in own)
    # One class needs another to be told from. Several with no area are samples, between which nothing is known.
    is_needed = len(drawn) == 1 or (has_areas and not seen.fills_area)
    bare = _background(background, classes, drawn, bool(given), is_needed) if drawn or background != AUTO else ""
    is_everywhere = len(drawn) == 1 or background != AUTO or not has_areas
    if seen.has_only_points and background == AUTO and not stored:
        if len(drawn) == 1:
            raise UserError(
                f"{where}: all of the points are '{min(drawn)}', and a model needs two classes. Add points of another,"
                f" or set {SETTING}background=NAME if every other pixel is of that class."
            )
        bare = ""
    if stored and background == AUTO:
        bare, is_everywhere = stored["background"], stored["is_everywhere"]
    if bare and bare not in classes:
        if request.classes:
            raise UserError(
                f"{where}: the pixels in no polygon need a class. Add '{bare}' to task.data.classes, or set"
                f" {SETTING}background to one of them, or to '{NONE}' if those pixels have no label."
            )
        classes = [bare, *classes]
    if bare and ids and bare not in ids and 0 not in ids.values():
        ids[bare] = 0
    written = label_codes.LabelCodes(tuple(ids), tuple(ids.values()), ignore_label, tuple(classes)).class_ids
    class_ids = None if written == list(range(len(classes))) else written
    return Legend(classes, class_ids, seen.attribute, dict(sorted(meaning.items())), bare, is_everywhere, has_areas)


def _patch(packed: bytes, shape: tuple[int, ...], notes: Mapping[str, int]) -> np.ndarray:
    for what, count in notes.items():
        note(what, count)
    return np.frombuffer(zlib.decompress(packed), np.int16).reshape(shape)


class _Shapes:
    """Polygons in a scene's pixels, with their values, in the order to paint them."""

    def __init__(self, polygons: Sequence[Any], values: Sequence[int]) -> None:
        self._tree, self._values = shapely.STRtree(polygons), np.array(values, int)
        self.has_several_values = len(set(values)) > 1

    def paint(self, block: Window, backwards: bool = False) -> np.ndarray:
        """A pixel is in a polygon if its centre is. A point labels the pixel that it lies in."""
        top, left, height, width = block
        found = np.sort(self._tree.query(shapely.box(left, top, left + width, top + height)))[:: -1 if backwards else 1]
        painted = np.full((height, width), _BARE, np.int16)
        if len(found):
            features, shift = import_extra("rasterio.features", "raster"), np.array([left, top])
            shapes = shapely.transform(self._tree.geometries[found], lambda points: points - shift)
            with without_place_warnings():
                features.rasterize(zip(shapes, self._values[found].tolist(), strict=True), out=painted)
        return painted


class Rasterizer:
    """Paints each scene once, a block at a time, and keeps its patches compressed."""

    def __init__(self, legend: Legend, with_points: bool) -> None:
        self._legend, self._with_points = legend, with_points
        self._indices = {
            value: legend.index(name) for value, name in legend.names.items() if name in ("", *legend.classes)
        }
        self._read = functools.lru_cache(_OPEN_AT_ONCE)(self._read_file)
        self._done: dict[str, Mapping[int, Callable[[], np.ndarray]]] = {}

    def _read_file(self, path: str) -> list[tuple[vector_layers.Layer, Sequence[Any] | None]]:
        name = self._legend.attribute
        return [
            (each, None if name == vector_layers.NONE else vector_layers.column(each.attributes, name))
            for each in vector_layers.read_layers(path, self._with_points)
        ]

    def _shapes(self, grid: Grid, placed: Sequence[Any]) -> tuple[_Shapes, _Shapes]:
        """The labels, from the largest to the smallest and then those to ignore; and the areas."""
        labels, areas = [], []
        for path, number, name, is_area in placed:
            layer, column = self._read(path)[number]
            polygons, indices = grid.in_pixels(layer)
            if is_area:
                areas += list(polygons)
                continue
            # Cutting a polygon to the scene must not change its rank.
            sizes = shapely.area(layer.polygons[indices]) / grid.outline(layer.crs, 0).area
            for polygon, size, owner in zip(polygons, sizes, layer.owners[indices], strict=True):
                index = self._indices.get(name if column is None else vector_layers.text_of(column[owner]))
                if index is not None:  # The survey did not count one that only touches the scene.
                    labels.append(((index == UNLABELLED, -size, index), polygon))
        labels.sort(key=lambda each: each[0])
        return _Shapes([each[1] for each in labels], [each[0][2] for each in labels]), _Shapes(areas, [1] * len(areas))

    def _blocks(
        self, grid: Grid, placed: Sequence[Any], size: int, notes: collections.Counter[str]
    ) -> Iterator[tuple[Window, np.ndarray]]:
        """Those that have a label."""
        (labels, areas), legend = self._shapes(grid, placed), self._legend
        # Where some scenes have an area and this one has none, it may only have samples.
        has_area = any(is_area for *_, is_area in placed)
        bare = legend.index(legend.background) if has_area or legend.is_everywhere else UNLABELLED
        for block in windows(grid.height, grid.width, size):
            painted = labels.paint(block)
            if (is_drawn := painted >= 0).any() and labels.has_several_values:
                notes[_OVERLAPPED] += int((is_drawn & (painted != labels.paint(block, backwards=True))).sum())
            painted[painted == _BARE] = bare
            if has_area:
                is_outside = areas.paint(block) == _BARE
                notes[_OUTSIDE] += int((is_drawn & is_outside).sum())
                painted[is_outside] = UNLABELLED
            if painted.max() >= 0:
                yield block, painted

    def _patches(self, grid: Grid, placed: Sequence[Any], size: int) -> dict[int, Callable[[], np.ndarray]]:
        found: dict[int, Callable[[], np.ndarray]] = {}
        notes: collections.Counter[str] = collections.Counter()
        for block, painted in self._blocks(grid, placed, size * math.ceil(_BLOCK / size), notes):
            for top, left, height, width in windows(block.height, block.width, size):
                if (part := painted[top : top + height, left : left + width]).max() >= 0:
                    number = (block.top + top) // size * math.ceil(grid.width / size) + (block.left + left) // size
                    # The first patch reports for the whole scene.
                    packed, own = zlib.compress(part.tobytes(), 1), {} if found else notes
                    found[number] = functools.partial(_patch, packed, part.shape, own)
        return found

    def patches(
        self, image: Any, path: str, placed: Sequence[Any], size: int
    ) -> Mapping[int, Callable[[], np.ndarray]]:
        """Only those that have a label. `placed` is the scene's entry in the survey."""
        if (key := repr([path, placed])) not in self._done:
            self._done[key] = self._patches(Grid.of(image, path), placed, size)
        return self._done[key]


@dataclasses.dataclass(frozen=True)
class Options:
    class_attribute: str = setting(AUTO, "The attribute that holds a polygon's class; `none` if each layer is a class.")
    area: str = setting(AUTO, "The file or layer of the area that was labelled, or `none`; `auto` goes by its name.")
    background: str = setting(AUTO, "The class of the pixels in no polygon; `none` leaves them unlabelled.")


@register("vectors", Options)
class Vectors(Reader):
    label_kinds = (kinds.Mask(),)
    image_types = ("raster",)
    layouts = (_LAYOUT,)
    priority = -8
    supersedes = ("geotiff",)
    has_own_settings = True

    def _has_masks(self) -> bool:
        with contextlib.suppress(UserError):
            return bool((found := geotiff.find_pairs(self.request, self.request.location)) and found[0].has_masks)
        return False

    def find(self) -> str | None:
        self._yaml = data_yaml.load(self.request.location)
        self._root = self._yaml.root if self._yaml else self.request.location
        places = (
            os.path.abspath(os.path.join(base, os.path.expanduser(self.options.area))) for base in (self._root, "")
        )
        self._area_files = list(filter(os.path.isfile, places))[:1]
        if self._yaml:
            found = _find_in_yaml(self._yaml, self._area_files)
        else:
            found = _find_in_folder(self._root, self._area_files) if os.path.isdir(self._root) else None
        # Masks that a user has made come before their polygons.
        if not (found and found.uses) or (self.request.format == AUTO and self._has_masks()):
            return None
        self._found = found
        return found.uses[0].path

    def _survey(self) -> Survey:
        columns, stored = self._yaml.columns if self._yaml else {}, (self.request.rules or {}).get(RULE, {})
        named = [self.options.class_attribute, *columns.get("class", ()), *columns.get("label", ())]
        attribute = next((name for name in named if name != AUTO), stored.get("attribute", AUTO))
        area, found = next(iter(self._area_files), self.options.area), self._found
        scenes = [path for paths in found.scenes.values() for path in paths]
        parts = [
            part for path in dict.fromkeys(use.path for use in found.uses) for part in vector_layers.parts_of(path)
        ]
        uses = [(use.split, use.path) for use in found.uses]
        settings = [RULE, self._with_points, attribute, area, found.scenes, uses]
        files = [*scenes, *raster_patches.find_sidecars(scenes).files, *parts]
        survey = functools.partial(_survey_layers, found, attribute, area, self._with_points)
        return Survey(**self.request.remember(files, settings, survey))

    def _require_apart(self, seen: Survey) -> None:
        """One split's objects would be the other's background."""
        for first, second in itertools.combinations(seen.placed.values(), 2):
            for scene in (scene for scene in first if second.get(scene, first[scene]) != first[scene]):
                if all(any(is_area for *_, is_area in placed[scene]) for placed in (first, second)):
                    continue
                raise UserError(
                    f"{scene}: has polygons in two splits, so each split's would be background in the other. Give"
                    f" each split its area, as in train_area.geojson, or set {SETTING}background=none."
                )

    def read(self) -> Source:
        import_extra("rasterio", "raster")
        self._with_points = not self.request.follows("points_unread")
        found, seen, options = self._found, self._survey(), self.task_options
        names: Sequence[str] | None
        names = self._yaml.class_names if self._yaml else class_names.find_names(self.request, self._root)
        codes = options.class_values or (self._yaml.codes if self._yaml else ())
        names = names if codes else class_names.without_ignore(names, self.request.classes)
        chosen = _choose_classes(self.request, seen, names, codes, options.ignore_label, self.options.background)
        if chosen.background and chosen.is_everywhere:
            self._require_apart(seen)
        warnings = [*(self._yaml.warnings if self._yaml else ()), *seen.warnings]
        labelled = {
            split: [(scene, seen.placed[split][scene]) for scene in scenes if scene in seen.placed[split]]
            for split, scenes in found.scenes.items()
        }
        if not labelled.get("test", True) and len(labelled) > 1:
            del labelled["test"]
            warnings.append("The test split has no polygons, so it is left out.")
        problems = {"": [*found.problems, *(Problem(path, message) for _, path, message in seen.problems)]}
        splits = {}
        for split, scenes in labelled.items():
            paths = dict.fromkeys(each[0] for _, placed in scenes for each in placed)
            parts = (part for path in paths for part in vector_layers.parts_of(path))
            files = [*(scene for scene, _ in scenes), *parts]
            # The files' names count too, as they may give the classes and the areas.
            roles = [[each[1:] for each in placed] for _, placed in scenes]
            rule = {key: value for key, value in chosen.rule.items() if key != "description"}
            splits[split] = Split(tuple, files, {"polygons": rule, "classes": list(chosen.classes), "layers": roles})
        bare = {scene for scenes in found.scenes.values() for scene in scenes}
        bare -= {scene for scenes in labelled.values() for scene, _ in scenes}
        described = Source(
            _LAYOUT,
            splits,
            chosen.classes,
            chosen.class_ids,
            problems,
            warnings,
            other_files=[path for use in found.uses for path in vector_layers.indexes_of(use.path)],
            left_out=dict.fromkeys(
                bare, "scenes that no polygon lies on; an area or an empty file of its name adds one"
            ),
            rules={RULE: chosen.rule},
        )
        return raster_patches.from_scenes(
            self.request, options, Rasterizer(chosen, self._with_points), labelled, described
        )
