"""Reads what was drawn on images: boxes for detection, and shapes from which both boxes and masks come."""

from official_ext import kinds
from official_ext.data.source import Request, Source

__all__ = ["read"]


def read(request: Request, annotation_file: str = "") -> Source:
    """`readers.read` for boxes. `annotation_file` is a COCO JSON file that replaces the validation split's own."""
    from official_ext.data import readers  # They are built on this package.

    return readers.read(request, (kinds.Boxes(),), readers.BoxOptions(annotation_file))
