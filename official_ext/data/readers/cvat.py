"""CVAT's own XML, "CVAT for images 1.1" and "CVAT for video 1.1": shapes, and tags of whole images."""

import collections
import dataclasses
import functools
import os
import re
from collections.abc import Iterator, Mapping, Sequence

from lxml import etree

from official_ext import kinds
from official_ext.data import folders
from official_ext.data.readers.base import class_listing, file_per_split, register
from official_ext.data.readers.base.class_listing import LabelFile
from official_ext.data.readers.parsers import class_names, image_lookup, json_xml, missing_labels, shapes
from official_ext.data.readers.parsers.shapes import Box, GroundTruth
from official_ext.data.source import BadFileError, Request

MAX_BYTES = 256 << 20
_NO_REGION = ("tag", "points", "polyline", "skeleton", "cuboid")

# An element's tag and attributes. Unlike the element, they can be sent to another process.
Drawn = tuple[str, Mapping[str, str]]
_TAG = rb"(?i)<tag\s"


def _may_be_cvat(path: str) -> bool:
    head = json_xml.head(path)
    # An empty file is a failed export, and is to be named.
    is_failed = not head and os.path.basename(path) == "annotations.xml"
    return is_failed or bool(
        re.search(rb"(?i)<annotations[\s>]", head) and re.search(rb"<(?:meta|image|track)[\s>]", head)
    )


def _shape(tag: str, values: Mapping[str, str]) -> Box:
    def numbers(*keys: str) -> list[float]:
        return [json_xml.number(values[key]) for key in keys]

    name, degrees = class_names.clean(values["label"]), json_xml.number(values.get("rotation") or 0)
    if tag == "box":
        left, top, right, bottom = numbers("xtl", "ytl", "xbr", "ybr")
        return shapes.rectangle(name, (left, top, right, bottom), degrees)
    if tag == "ellipse":
        x, y, across, down = numbers("cx", "cy", "rx", "ry")
        return shapes.ellipse(name, (x, y), (across, down), degrees)
    if tag == "polygon":
        return shapes.polygons(name, [[point.split(",") for point in values["points"].split(";") if point.strip()]])
    if tag == "mask":
        x, y, width, height = map(int, numbers("left", "top", "width", "height"))
        counts = list(map(int, values["rle"].split(",")))
        # The first releases with masks gave each side one pixel short.
        extra = sum(counts) == (width + 1) * (height + 1)
        return shapes.bitmap(name, shapes.decode_runs(counts, height + extra, width + extra), x, y)
    raise ValueError("it is no shape that CVAT draws")


def _truth(path: str, image: Mapping[str, str], drawn: Sequence[Drawn]) -> GroundTruth:
    layers = []
    for tag, values in drawn:
        if tag in _NO_REGION:
            shapes.note_no_region(tag)
            continue
        with json_xml.reading(path, f"a <{tag}> of {image['name']}"):
            group = values.get("group_id", "").lstrip("0")
            shape = dataclasses.replace(_shape(tag, values), group=group)
            layers.append((json_xml.number(values.get("z_order") or 0), shape))
    layers.sort(key=lambda layer: layer[0])
    return GroundTruth(path, [shape for _, shape in layers], size=json_xml.stated_size(image, "width", "height"))


def _attributes(element: etree._Element) -> dict[str, str]:
    return {str(key).lower(): str(value) for key, value in element.attrib.items()}


def _images_in(request: Request, root: etree._Element, path: str) -> Iterator[tuple[dict[str, str], list[Drawn]]]:
    """Each image's attributes and shapes. The tracks of a video give those of its frames."""
    for image in root.iterfind("image"):
        if not _attributes(image).get("name"):
            raise BadFileError(path, f"the <image> on line {image.sourceline} has no name. Add it.")
        yield _attributes(image), [(child.tag, _attributes(child)) for child in image]
    frames: dict[tuple[str, str, int], list[Drawn]] = collections.defaultdict(list)
    for track in root.iterfind("track"):
        for child in track:
            values = _attributes(track) | _attributes(child)
            with json_xml.reading(path, f"the <{child.tag}> on line {child.sourceline}"):
                frame = values.get("subset", ""), values.get("task_id", ""), int(values["frame"])
            # This only ends the track. CVAT adds one after a single frame's shape, on a frame that nobody labelled.
            frames[frame] += [] if values.get("outside") == "1" else [(child.tag, values)]
    if not all(frames.values()) and not request.follows("cvat_marker_frames"):
        frames = {frame: drawn for frame, drawn in frames.items() if drawn}
    stated = root.findall("meta//original_size")
    size = {side: stated[0].findtext(side) or "" for side in ("width", "height")} if len(stated) == 1 else {}
    for (subset, _, number), drawn in sorted(frames.items()):
        yield {"name": f"frame_{number:06}", "id": str(number), "subset": subset, **size}, drawn


def _declared(root: etree._Element) -> list[str]:
    """The project's labels in their order, without those that can have no region."""
    labels = root.iterfind("meta//labels/label")
    kept = [item for item in labels if item.findtext("type") not in _NO_REGION and not item.findtext("parent")]
    return [class_names.clean(item.findtext("name") or "") for item in kept]


def _read_root(request: Request, path: str) -> etree._Element:
    root = json_xml.read_xml(path, MAX_BYTES, request.rules)
    if root.tag != "annotations":
        raise BadFileError(path, f"not CVAT XML: its root is <{root.tag}>. Export it as 'CVAT for images 1.1'.")
    return root


@register("cvat")
class Cvat(file_per_split.AnnotationFileReader):
    label_kinds = (kinds.Boxes(), kinds.Mask())
    layouts = ("CVAT XML: annotations.xml and images/", "a data YAML")
    layout, suffixes = "CVAT XML", (".xml",)
    max_bytes = MAX_BYTES
    region_pattern = rb"(?i)<(?:polygon|mask|ellipse)\s"
    shape_pattern = rb"(?i)<(?:box|polygon|mask|ellipse)\s"
    tag_pattern = _TAG
    priority = -6

    def accepts(self, path: str) -> bool:
        return _may_be_cvat(path)

    def parse(self, path: str) -> file_per_split.AnnotationFile:
        root, entries, used = _read_root(self.request, path), [], set()
        for number, (image, drawn) in enumerate(_images_in(self.request, root, path)):
            name, truth = image_lookup.clean_path(image["name"]), functools.partial(_truth, path, image, drawn)
            key, subset = image.get("id", str(number)), image.get("subset", "")
            entries.append(file_per_split.Entry(name, key, truth, subset, is_blank=not drawn))
            used |= {class_names.clean(values.get("label", "")) for tag, values in drawn if tag not in _NO_REGION}
        names = filter(None, dict.fromkeys([*_declared(root), *sorted(used, key=folders.natural_key)]))
        return file_per_split.AnnotationFile(path, entries, dict.fromkeys(class_names.checked(names, path)))


@register("cvat_tags")
class CvatTags(class_listing.ListedClasses):
    """A tag is a class of the whole image."""

    layouts = ("CVAT XML with tags: annotations.xml and images/",)
    layout, suffixes = "CVAT tags", (".xml",)
    priority = -5.1

    def accepts(self, file: LabelFile) -> bool:
        return _may_be_cvat(file.path) and json_xml.holds(file.path, _TAG, MAX_BYTES)

    def parse(self, file: LabelFile) -> class_listing.Listing:
        root = _read_root(self.request, file.path)
        labels = root.iterfind("meta//labels/label")
        declared = [item.findtext("name") or "" for item in labels if item.findtext("type") == "tag"]
        listing = class_listing.Listing(
            file, classes=list(filter(None, declared)), usual_blank_share=missing_labels.USUAL_SHARE
        )
        for image, drawn in _images_in(self.request, root, file.path):
            tags = [values.get("label", "") for tag, values in drawn if tag == "tag"]
            name, subset = image_lookup.clean_path(image["name"]), image.get("subset", "")
            # A project keeps each subset's images in a folder of its name.
            if subset and file.index.find(f"{subset}/{name}", os.path.dirname(file.path)):
                name = f"{subset}/{name}"
            listing.entries.append(
                class_listing.Entry(f"image {image.get('id', name)}", name, tags, "", folders.split_of(subset))
            )
        return listing
