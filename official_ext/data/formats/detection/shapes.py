"""Moved to data/readers. This file goes once nothing imports it."""

# ruff: noqa
from official_ext.data.readers.detection.shapes import Bitmap as Bitmap
from official_ext.data.readers.detection.shapes import Corners as Corners
from official_ext.data.readers.detection.shapes import MAX_POINTS as MAX_POINTS
from official_ext.data.readers.detection.shapes import Point as Point
from official_ext.data.readers.detection.shapes import ROTATED as ROTATED
from official_ext.data.readers.detection.shapes import Shape as Shape
from official_ext.data.readers.detection.shapes import as_boxes as as_boxes
from official_ext.data.readers.detection.shapes import bitmap as bitmap
from official_ext.data.readers.detection.shapes import bounds as bounds
from official_ext.data.readers.detection.shapes import ellipse as ellipse
from official_ext.data.readers.detection.shapes import note_no_region as note_no_region
from official_ext.data.readers.detection.shapes import points_of as points_of
from official_ext.data.readers.detection.shapes import polygons as polygons
from official_ext.data.readers.detection.shapes import rectangle as rectangle
