"""Moves polygons between a layer's CRS and a scene's pixels."""

import dataclasses
from typing import Any

import numpy as np
import shapely

from official_ext.data.formats import geotiff
from official_ext.data.formats.vectors.layers import Layer
from official_ext.data.source import BadFileError

# A line that is straight in one CRS bends in another, so it is cut into pieces: this many across a scene.
_PIECES = 64


@dataclasses.dataclass(frozen=True)
class Grid:
    """Where a scene's pixels are. With no CRS on either side, coordinates are taken as they are."""

    crs: Any
    transform: Any
    height: int
    width: int

    @classmethod
    def of(cls, image: Any, path: str) -> "Grid":
        if image.transform.is_degenerate or (image.transform.is_identity and (image.gcps[0] or image.rpcs)):
            raise BadFileError(path, "is not on a map's grid, so polygons cannot be laid on it. Warp it: gdalwarp")
        return cls(image.crs, image.transform, image.height, image.width)

    def outline(self, crs: Any, margin: float) -> Any:
        """The scene in `crs`, grown by `margin` pixels. It is empty if the scene has no place there."""
        box = shapely.box(-margin, -margin, self.width + margin, self.height + margin)
        points = shapely.get_coordinates(shapely.segmentize(box, max(self.height, self.width) / _PIECES))
        points = geotiff.reproject(geotiff.apply_transform(self.transform, points), self.crs, crs)
        if not np.isfinite(points).all():
            return shapely.Polygon()
        if crs and self.crs and crs != self.crs and crs.is_geographic and np.ptp(points[:, 0]) > 180:
            points[:, 0] %= 360  # It crosses the antimeridian.
            return shapely.make_valid(shapely.MultiPolygon([shapely.Polygon(points - [x, 0]) for x in (0, 360)]))
        return shapely.make_valid(shapely.Polygon(points))

    def in_pixels(self, layer: Layer) -> tuple[np.ndarray, np.ndarray]:
        """The layer's polygons that lie on the scene, cut to it, and their indices."""
        outline = self.outline(layer.crs, margin=2)
        indices = np.sort(layer.tree.query(outline, predicate="intersects"))
        polygons = layer.polygons[indices]
        shapely.prepare(outline)
        juts_out = ~shapely.contains(outline, polygons)
        polygons[juts_out] = shapely.intersection(polygons[juts_out], outline)
        polygons, parts = shapely.get_parts(polygons, return_index=True)
        kept = (shapely.area(polygons) > 0) | layer.is_point[indices[parts]]
        polygons, indices = polygons[kept], indices[parts][kept]
        if len(polygons) and layer.crs and self.crs and layer.crs != self.crs:
            polygons = shapely.segmentize(polygons, outline.length / 4 / _PIECES)

        def move(points: np.ndarray) -> np.ndarray:
            return geotiff.apply_transform(~self.transform, geotiff.reproject(points, layer.crs, self.crs))

        return shapely.transform(polygons, move), indices
