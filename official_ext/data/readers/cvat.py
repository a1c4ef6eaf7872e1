"""Boxes, polygons, ellipses, masks and tags in CVAT's XML."""

import os

from official_ext import kinds
from official_ext.data import folders
from official_ext.data.readers import class_files
from official_ext.data.readers.base import register
from official_ext.data.readers.box_files import AnnotationFiles
from official_ext.data.readers.class_files import ListedClasses
from official_ext.data.readers.detection import annotation_files, cvat
from official_ext.data.readers.parsers import json_xml, missing_labels
from official_ext.data.readers.parsers.label_file_search import LabelFile

_TAG = rb"(?i)<tag\s"


@register("cvat")
class Cvat(AnnotationFiles):
    label_kinds = (kinds.Boxes(), kinds.Mask())
    layouts = ("CVAT XML: annotations.xml and images/", "a data YAML")
    layout, suffixes = cvat.LAYOUT, (".xml",)
    priority = -6

    def accepts(self, path: str) -> bool:
        return cvat.may_be_cvat(path)

    def has_regions(self) -> bool:
        return any(map(cvat.has_regions, self.files))

    def parse(self, path: str) -> annotation_files.Document:
        return cvat.parse(self.request, path)

    def find_files(self) -> str | None:
        # An export of tags alone gives classes.
        evidence = super().find_files()
        return None if evidence and all(map(_has_only_tags, self.files)) else evidence


def _has_only_tags(path: str) -> bool:
    has_shapes = json_xml.holds(path, rb"(?i)<(?:box|polygon|mask|ellipse)\s", cvat.MAX_BYTES)
    return not has_shapes and json_xml.holds(path, _TAG, cvat.MAX_BYTES)


@register("cvat_tags")
class CvatTags(ListedClasses):
    """A tag is a class of the whole image."""

    layouts = ("CVAT XML with tags: annotations.xml and images/",)
    layout, suffixes = "CVAT tags", (".xml",)
    priority = -5.1

    def accepts(self, file: LabelFile) -> bool:
        return cvat.may_be_cvat(file.path) and json_xml.holds(file.path, _TAG, cvat.MAX_BYTES)

    def parse(self, file: LabelFile) -> class_files.Listing:
        root = cvat.read_root(file.path)
        labels = root.iterfind("meta//labels/label")
        declared = [item.findtext("name") or "" for item in labels if item.findtext("type") == "tag"]
        listing = class_files.Listing(
            file, classes=list(filter(None, declared)), usual_blank_share=missing_labels.USUAL_SHARE
        )
        for image, drawn in cvat.images_in(self.request, root, file.path):
            tags = [values.get("label", "") for tag, values in drawn if tag == "tag"]
            name, subset = annotation_files.clean_path(image["name"]), image.get("subset", "")
            # A project keeps each subset's images in a folder of its name.
            if subset and file.index.find(f"{subset}/{name}", os.path.dirname(file.path)):
                name = f"{subset}/{name}"
            listing.entries.append(
                class_files.Entry(f"image {image.get('id', name)}", name, tags, "", folders.split_of(subset))
            )
        return listing
