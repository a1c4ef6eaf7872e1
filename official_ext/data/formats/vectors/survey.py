"""One pass over a data set's scenes and vector files: which layers lie on which scene, and what classes they have."""

import collections
import contextlib
import dataclasses
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import shapely

from official_ext.common.errors import UserError
from official_ext.data.formats import geotiff
from official_ext.data.formats.vectors import attributes, finding, layers
from official_ext.data.formats.vectors.attributes import AUTO, NONE, SETTING
from official_ext.data.formats.vectors.grids import Grid
from official_ext.data.source import BadFileError

FOREGROUND = "foreground"
# A scene must reach this far into a polygon, in pixels, so that its neighbour's polygons do not count.
_INSET = 0.25
_PROBES_ACROSS, _FILLED = 48, 0.99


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
            with contextlib.suppress(BadFileError), geotiff.open_raster(path) as image:  # It is named later.
                self.grids[path] = Grid.of(image, path)
        self._paths = np.array(list(self.grids), object)

    def under(self, layer: layers.Layer) -> tuple[np.ndarray, np.ndarray]:
        """Each polygon's index with each scene that it lies on."""
        if (crs := str(layer.crs)) not in self._trees:
            self._trees[crs] = shapely.STRtree([grid.outline(layer.crs, -_INSET) for grid in self.grids.values()])
        polygons, scenes = self._trees[crs].query(layer.polygons, predicate="intersects")
        return polygons, self._paths[scenes]


def _is_area(layer: layers.Layer, use: finding.Use, area: str) -> bool:
    if area != AUTO:
        return area.casefold() in (layer.name.casefold(), use.path.casefold(), os.path.basename(use.path).casefold())
    return finding.is_area_name(layer.name, use.scenes[0] if use.is_own else "")


def _lies_elsewhere(layer: layers.Layer, use: finding.Use) -> str:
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
        found[is_area] += list(scenes.grids[scene].in_pixels(layers.read(path)[number])[0])
    if not found[True]:
        return 1.0
    left, top, right, bottom = shapely.total_bounds(found[True])
    shares = np.random.default_rng(0).random((_PROBES_ACROSS**2, 2))
    points = shapely.points([left, top] + shares * [right - left, bottom - top])
    drawn, inside = (set(shapely.STRtree(found[each]).query(points, "intersects")[0]) for each in (False, True))
    return len(inside - drawn) / max(len(inside), 1)


class _Pass:
    def __init__(self, found: finding.Found, area: str) -> None:
        self.result, self._area = Survey(placed={split: {} for split in found.scenes}), area
        self.scenes = _Scenes([path for paths in found.scenes.values() for path in paths])
        self.tables: list[tuple[attributes.Table, str, int]] = []
        self.remarks: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)

    def visit(self, number: int, layer: layers.Layer, uses: Sequence[finding.Use]) -> None:
        uses = [use for use in uses if finding.split_in(layer.name) in (None, use.split) or len(uses) == 1]
        if not uses:
            return
        path, is_area = uses[0].path, _is_area(layer, uses[0], self._area)
        name = finding.subject(layer.name, uses[0].scenes[0] if uses[0].is_own else "") or FOREGROUND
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
        self.remarks[
            "features are points that label no pixel, lines or empty, and are left out (buffer lines to use them)"
        ][path] += layer.others
        if not features and len(layer.polygons) and any(scene in self.scenes.grids for scene in uses[0].scenes):
            self.result.problems.append([uses[0].split, path, _lies_elsewhere(layer, uses[0])])
        elif features:
            self.remarks["features lie on no scene"][path] += len(np.unique(layer.owners)) - len(features)
            if not layer.crs and any(self.scenes.grids[scene].crs for scene in set(scenes)):
                self.remarks["features have no CRS that fits them, and are taken to have their scene's"][path] += len(
                    features
                )
        if features and not is_area:
            own = {key: [values[at] for at in features] for key, values in layer.attributes.items()}
            self.tables.append((attributes.Table(path, own), name, len(features)))

    def count_classes(self, attribute: str) -> None:
        self.result.attribute = attribute = attributes.choose([table for table, _, _ in self.tables], attribute)
        counts: collections.Counter[str] = collections.Counter()
        for table, name, count in self.tables:
            values = [name] * count if attribute == NONE else attributes.column(table.attributes, attribute)
            if values is None:
                raise UserError(
                    f"{table.path}: has no attribute '{attribute}', which holds the other layers' classes. Add it or,"
                    f" if this is the area that was labelled, set {SETTING}area={os.path.basename(table.path)}."
                )
            counts.update(texts := [attributes.text_of(value) for value in values])
            self.remarks[f"features have no '{attribute}', so their pixels have no label"][table.path] += texts.count(
                ""
            )
            if len(counts) > attributes.MAX_CLASSES:
                raise UserError(
                    f"{table.path}: '{attribute}' has more than the limit of {attributes.MAX_CLASSES:,} classes."
                    f" Name another attribute: {SETTING}class_attribute=NAME."
                )
        self.result.values = dict(counts)

    def warnings(self) -> Iterator[str]:
        for remark, counts in self.remarks.items():
            if paths := list(+counts):
                more = f" and {len(paths) - 1:,} more files" if paths[1:] else ""
                yield f"{paths[0]}{more}: {counts.total():,} {remark}."


def _has_classes(layer: layers.Layer, attribute: str) -> bool:
    return attribute != NONE and attributes.column(layer.attributes, attribute) is not None


def of(found: finding.Found, attribute: str, area: str, with_points: bool) -> dict[str, Any]:
    """The fields of a `Survey`. `attribute` and `area` are the reader's options."""
    walk, by_path = _Pass(found, area), collections.defaultdict(list)
    for use in found.uses:
        by_path[use.path].append(use)
    samples = []
    for path, uses in by_path.items():
        try:
            for number, layer in enumerate(layers.read(path, with_points)):
                if len(layer.polygons) and layer.is_point.all():
                    samples.append((number, layer, uses))
                else:
                    walk.visit(number, layer, uses)
        except BadFileError as error:
            walk.result.problems.append([uses[0].split, path, error.problem.message])
    # Beside polygons, a layer of points is labels only if it has their attribute. Others are towns, say, or wells.
    drawn = [table for table, _, _ in walk.tables]
    attribute = attributes.choose(drawn, attribute) if drawn and samples and attribute == AUTO else attribute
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
