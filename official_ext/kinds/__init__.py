"""Kinds of labels and outputs. Each owns how its arrays are checked, warped, counted, drawn, written and compared.

This package needs NumPy, OpenCV, Pillow and pycocotools only.
"""

from official_ext.kinds import box_geometry
from official_ext.kinds.base import Annotation, Declared, Kind, Values, Writer, register
from official_ext.kinds.boxes.kind import Boxes
from official_ext.kinds.canvas import Canvas
from official_ext.kinds.classes.kind import Class, MultiLabel
from official_ext.kinds.comparison import Comparison
from official_ext.kinds.dispatch import check_labels, count_labels, warp_labels
from official_ext.kinds.fields import UNLABELLED, Arrays, Field
from official_ext.kinds.instance_masks import InstanceMasks
from official_ext.kinds.instances import Attribute, FieldKind, Instances, register_field
from official_ext.kinds.keypoints import Keypoints
from official_ext.kinds.masks.kind import Mask
from official_ext.kinds.oriented_boxes import OrientedBoxes
from official_ext.kinds.points import Points
from official_ext.kinds.review import AuditedSplit, Review, Suspicion
from official_ext.kinds.transforms import Affine, Crop, Flip, Projective, Resize, Tile, Transform
from official_ext.kinds.windows import TileMerger, Windows

__all__ = [
    "UNLABELLED",
    "Affine",
    "Annotation",
    "Arrays",
    "Attribute",
    "AuditedSplit",
    "Boxes",
    "Canvas",
    "Class",
    "Comparison",
    "Crop",
    "Declared",
    "Field",
    "FieldKind",
    "Flip",
    "InstanceMasks",
    "Instances",
    "Keypoints",
    "Kind",
    "Mask",
    "MultiLabel",
    "OrientedBoxes",
    "Points",
    "Projective",
    "Resize",
    "Review",
    "Suspicion",
    "Tile",
    "TileMerger",
    "Transform",
    "Values",
    "Windows",
    "Writer",
    "box_geometry",
    "check_labels",
    "count_labels",
    "register",
    "register_field",
    "warp_labels",
]
