"""Turns a scene's polygons into the class indices of its patches."""

import collections
import functools
import math
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import shapely

from official_ext.common.errors import import_extra
from official_ext.data.formats import geotiff
from official_ext.data.formats.vectors import attributes, layers
from official_ext.data.formats.vectors.grids import Grid
from official_ext.data.formats.vectors.legend import Legend
from official_ext.data.source import UNLABELLED, note

_BLOCK = 1024
_BARE = -2
_OPEN_AT_ONCE = 32
_OVERLAPPED = "pixels in polygons of two classes, given to the smaller"
_OUTSIDE = "pixels of polygons outside the area, left unlabelled"


def _patch(packed: bytes, shape: tuple[int, ...], notes: Mapping[str, int]) -> np.ndarray:
    for what, count in notes.items():
        note(what, count)
    return np.frombuffer(zlib.decompress(packed), np.int16).reshape(shape)


class _Shapes:
    """Polygons in a scene's pixels, with their values, in the order to paint them."""

    def __init__(self, polygons: Sequence[Any], values: Sequence[int]) -> None:
        self._tree, self._values = shapely.STRtree(polygons), np.array(values, int)
        self.has_several_values = len(set(values)) > 1

    def paint(self, block: geotiff.Window, backwards: bool = False) -> np.ndarray:
        """A pixel is in a polygon if its centre is. A point labels the pixel that it lies in."""
        top, left, height, width = block
        found = np.sort(self._tree.query(shapely.box(left, top, left + width, top + height)))[:: -1 if backwards else 1]
        painted = np.full((height, width), _BARE, np.int16)
        if len(found):
            features, shift = import_extra("rasterio.features", "raster"), np.array([left, top])
            shapes = shapely.transform(self._tree.geometries[found], lambda points: points - shift)
            with geotiff.without_place_warnings():
                features.rasterize(zip(shapes, self._values[found].tolist(), strict=True), out=painted)
        return painted


class Painter:
    """Paints each scene once, a block at a time, and keeps its patches compressed."""

    def __init__(self, legend: Legend, with_points: bool) -> None:
        self._legend, self._with_points = legend, with_points
        self._indices = {
            value: legend.index(name) for value, name in legend.names.items() if name in ("", *legend.classes)
        }
        self._read = functools.lru_cache(_OPEN_AT_ONCE)(self._read_file)
        self._done: dict[str, Mapping[int, Callable[[], np.ndarray]]] = {}

    def _read_file(self, path: str) -> list[tuple[layers.Layer, Sequence[Any] | None]]:
        name = self._legend.attribute
        return [
            (each, None if name == attributes.NONE else attributes.column(each.attributes, name))
            for each in layers.read(path, self._with_points)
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
                index = self._indices.get(name if column is None else attributes.text_of(column[owner]))
                if index is not None:  # The survey did not count one that only touches the scene.
                    labels.append(((index == UNLABELLED, -size, index), polygon))
        labels.sort(key=lambda each: each[0])
        return _Shapes([each[1] for each in labels], [each[0][2] for each in labels]), _Shapes(areas, [1] * len(areas))

    def _blocks(
        self, grid: Grid, placed: Sequence[Any], size: int, notes: collections.Counter[str]
    ) -> Iterator[tuple[geotiff.Window, np.ndarray]]:
        """Those that have a label."""
        (labels, areas), legend = self._shapes(grid, placed), self._legend
        # Where some scenes have an area and this one has none, it may only have samples.
        has_area = any(is_area for *_, is_area in placed)
        bare = legend.index(legend.background) if has_area or legend.is_everywhere else UNLABELLED
        for block in geotiff.windows(grid.height, grid.width, size):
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
            for top, left, height, width in geotiff.windows(block.height, block.width, size):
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
