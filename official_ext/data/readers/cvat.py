"""CVAT's own XML, "CVAT for images 1.1" and "CVAT for video 1.1": shapes, and tags of whole images.

It also writes tracks.
"""

import collections
import dataclasses
import functools
import html
import json
import math
import os
import re
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from typing import IO

import cv2
import numpy as np
from lxml import etree
from lxml.builder import E

from official_ext import kinds
from official_ext.common.errors import UserError
from official_ext.common.logs import log
from official_ext.data import folders
from official_ext.data.readers.base import class_listing, file_per_split, register
from official_ext.data.readers.base.class_listing import LabelFile
from official_ext.data.readers.parsers import class_names, image_lookup, json_xml, missing_labels, shapes, skeletons
from official_ext.data.readers.parsers.shapes import Box, GroundTruth
from official_ext.data.source import BadFileError, Request
from official_ext.kinds import keypoints, oriented_boxes

MAX_BYTES = 256 << 20
_SKELETON = "skeleton"
_NO_REGION = ("tag", "points", "polyline", _SKELETON, "cuboid")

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


def _skeleton(values: Mapping[str, str], poses: Mapping[str, skeletons.Skeleton]) -> Box | None:
    name = class_names.clean(values["label"])
    names = poses[name].names
    points = np.zeros((len(names), 3))
    for point in json.loads(values[_SKELETON]):
        if point.get("outside") != "1":
            x, y = map(json_xml.number, point["points"].split(","))
            points[names.index(class_names.clean(point["label"]))] = x, y, 1 if point.get("occluded") == "1" else 2
    return shapes.skeleton(name, points, names)


def _truth(
    path: str, poses: Mapping[str, skeletons.Skeleton], image: Mapping[str, str], drawn: Sequence[Drawn]
) -> GroundTruth:
    layers = []
    for tag, values in drawn:
        if tag in _NO_REGION and not (poses and tag == _SKELETON):
            shapes.note_no_region(tag)
            continue
        with json_xml.reading(path, f"a <{tag}> of {image['name']}"):
            group = values.get("group_id", "").lstrip("0")
            if shape := _skeleton(values, poses) if tag == _SKELETON else _shape(tag, values):
                layers.append((json_xml.number(values.get("z_order") or 0), dataclasses.replace(shape, group=group)))
    layers.sort(key=lambda layer: layer[0])
    return GroundTruth(path, [shape for _, shape in layers], size=json_xml.stated_size(image, "width", "height"))


def _attributes(element: etree._Element) -> dict[str, str]:
    """A skeleton's also hold those of its points, as JSON."""
    found = {str(key).lower(): str(value) for key, value in element.attrib.items()}
    if element.tag == _SKELETON:
        found[_SKELETON] = json.dumps(list(map(_attributes, element.iterfind("points"))))
    return found


def _links(drawing: str) -> list[list[str]]:
    """The edges in a skeleton's SVG, by the names of their ends."""
    shapes_drawn = [dict(re.findall(r'data-([\w-]+)="([^"]*)"', each)) for each in drawing.split("<")]
    names = {each.get("node-id"): class_names.clean(each.get("label-name", "")) for each in shapes_drawn}
    edges = (each for each in shapes_drawn if each.get("type") == "edge")
    return [[names.get(each.get(end), "") for end in ("node-from", "node-to")] for each in edges]


def _poses(root: etree._Element, path: str) -> dict[str, skeletons.Skeleton]:
    """By label: its points as the project declares them, then any others that were drawn."""
    labels, names = root.findall("meta//labels/label"), collections.defaultdict(list)
    for item in labels:
        if item.findtext("parent"):
            names[item.findtext("parent")].append(item.findtext("name") or "")
    for point in root.iterfind(f"*/{_SKELETON}/points"):
        owners = (each.get("label") for each in point.iterancestors())
        if (name := point.get("label", "")) not in (own := names[next(filter(None, owners), "")]):
            own.append(name)
    links = {item.findtext("name"): _links(item.findtext("svg") or "") for item in labels}
    return {
        class_names.clean(label): skeletons.with_tables(
            skeletons.named(list(dict.fromkeys(own)), path), {"skeleton": links.get(label)}, path
        )
        for label, own in names.items()
    }


def _images_in(
    request: Request, root: etree._Element, path: str, with_skeletons: bool = False
) -> Iterator[tuple[dict[str, str], list[Drawn]]]:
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
            if (
                with_skeletons
                and child.tag == _SKELETON
                and all(each.get("outside") == "1" for each in child.iterfind("points"))
            ):
                values["outside"] = "1"
            # This only ends the track. CVAT adds one after a single frame's shape, on a frame that nobody labelled.
            frames[frame] += [] if values.get("outside") == "1" else [(child.tag, values)]
    if not all(frames.values()) and not request.follows("cvat_marker_frames"):
        frames = {frame: drawn for frame, drawn in frames.items() if drawn}
    stated = root.findall("meta//original_size")
    size = {side: stated[0].findtext(side) or "" for side in ("width", "height")} if len(stated) == 1 else {}
    for (subset, _, number), drawn in sorted(frames.items()):
        yield {"name": f"frame_{number:06}", "id": str(number), "subset": subset, **size}, drawn


def _declared(root: etree._Element, left_out: Sequence[str]) -> list[str]:
    """The project's labels in their order, without those of the types that are left out."""
    labels = root.iterfind("meta//labels/label")
    kept = [item for item in labels if item.findtext("type") not in left_out and not item.findtext("parent")]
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

    def has_shapes(self) -> bool:
        return super().has_shapes() or (self.needs_keypoints and self._holds(rb"(?i)<skeleton\s"))

    def parse(self, path: str) -> file_per_split.AnnotationFile:
        root, entries, used = _read_root(self.request, path), [], set()
        poses = _poses(root, path) if self.needs_keypoints else {}
        left_out = [tag for tag in _NO_REGION if not (poses and tag == _SKELETON)]
        for number, (image, drawn) in enumerate(_images_in(self.request, root, path, bool(poses))):
            name, truth = image_lookup.clean_path(image["name"]), functools.partial(_truth, path, poses, image, drawn)
            key, subset = image.get("id", str(number)), image.get("subset", "")
            entries.append(file_per_split.Entry(name, key, truth, subset, is_blank=not drawn))
            used |= {class_names.clean(values.get("label", "")) for tag, values in drawn if tag not in left_out}
        names = filter(None, dict.fromkeys([*_declared(root, left_out), *sorted(used, key=folders.natural_key)]))
        ids = dict.fromkeys(class_names.checked(names, path))
        return file_per_split.AnnotationFile(path, entries, ids, skeletons=[*poses.values()])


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


# How far, in pixels, a polygon may leave its mask's outline. With a point for each pixel, nobody could edit it.
_OUTLINE_SLACK = 1.0


def _shape_field(fields: Sequence[kinds.FieldKind]) -> kinds.FieldKind | None:
    """A track has one shape."""
    held = (kinds.Keypoints, kinds.OrientedBoxes, kinds.InstanceMasks)
    return next((field for field in fields if isinstance(field, held)), None)


def _points(points: np.ndarray) -> str:
    return ";".join(f"{x:.2f},{y:.2f}" for x, y in points.tolist())


def _box_element(edges: Sequence[float], **rest: str) -> etree._Element:
    names = ("ytl", "xtl", "ybr", "xbr")
    return etree.Element("box", {name: f"{edge:.2f}" for name, edge in zip(names, edges, strict=True)} | rest)


def _element(objects: kinds.Instances, row: int, size: Sequence[int]) -> etree._Element:
    """One object's shape."""
    edges = (objects["boxes"][row].clip(0, 1) * (*size, *size)).tolist()
    if not (field := _shape_field(list(objects.kinds.values()))):
        return _box_element(edges)
    value = objects[field.name][row]
    if isinstance(field, kinds.OrientedBoxes):
        y, x, width, height, angle = oriented_boxes.rectangles(value[None] * size)[0].tolist()
        upright = (y - height / 2, x - width / 2, y + height / 2, x + width / 2)
        return _box_element(upright, rotation=f"{round(math.degrees(angle), 2) % 360:.2f}")
    if isinstance(field, kinds.InstanceMasks):
        # CVAT's masks cannot form tracks, and a polygon has one piece and no holes.
        pixels, left, top = field.patch(value, size)
        rings, _ = cv2.findContours(np.pad(pixels, 1).view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
        ring = cv2.approxPolyDP(max(rings, key=cv2.contourArea), _OUTLINE_SLACK, True)[:, 0] if rings else ()
        corners = np.array(edges)[[[1, 0], [3, 0], [3, 2], [1, 2]]]
        return etree.Element(
            "polygon", points=_points(np.add(ring, (left - 0.5, top - 0.5)) if len(ring) > 2 else corners)
        )
    assert isinstance(field, kinds.Keypoints)
    element = etree.Element(_SKELETON)
    for name, point in zip(field.names, value, strict=True):
        is_absent, is_hidden = not np.isfinite(point).all(), point[2] <= keypoints.HIDDEN
        place = _points(np.nan_to_num(point[None, 1::-1] * size[::-1]))
        etree.SubElement(
            element, "points", label=name, points=place, outside=f"{is_absent:d}", occluded=f"{is_hidden:d}"
        )
    return element


def _as_keyframe(element: etree._Element, frame: int, is_outside: bool = False) -> str:
    element.set("frame", str(frame))
    for each in element.iter():
        outside = "1" if is_outside else each.get("outside", "0")
        each.attrib.update({"keyframe": "1", "outside": outside, "occluded": each.get("occluded", "0")})
    return etree.tostring(element, encoding="unicode")


class TrackWriter:
    """One video's "CVAT for video 1.1". It lists shapes track by track, so they wait in a temporary database."""

    @staticmethod
    def check(classes: Sequence[str], fields: Sequence[kinds.FieldKind]) -> None:
        """Before any work, says what of a model's objects it cannot hold."""
        if odd := next((name for name in classes if not name.isprintable()), None):
            raise UserError(f"--labels: XML cannot hold the class name {odd!r}. Rename it in metadata.json.")
        if rest := [field.name for field in fields if field is not _shape_field(fields)]:
            log.warning("--labels: a track of CVAT has one shape, so the model's %s are left out.", ", ".join(rest))

    def __init__(self, classes: Sequence[str]) -> None:
        self._classes = classes
        self._rows = sqlite3.connect("", check_same_thread=False)
        self._rows.execute("CREATE TABLE shapes (track, frame, label, xml, PRIMARY KEY (track, frame)) WITHOUT ROWID")
        self._last: dict[int, tuple[int, etree._Element]] = {}
        self._frame, self._size = -1, (0, 0)
        self._field: kinds.FieldKind | None = None

    def close(self) -> None:
        self._rows.close()

    def add(self, frame: int, objects: kinds.Instances, size: Sequence[int]) -> None:
        """The objects of the next frame that was predicted, with their `track_id`."""
        pairs = enumerate(zip(objects["track_id"].tolist(), map(int, objects["classes"]), strict=True))
        shown = {track: (label, _element(objects, row, size)) for row, (track, label) in pairs}
        rows = [(track, frame, label, _as_keyframe(element, frame)) for track, (label, element) in shown.items()]
        # CVAT shows a shape until one marks it as outside.
        for track, (label, element) in self._last.items():
            if track not in shown:
                rows.append((track, self._frame + 1, label, _as_keyframe(element, self._frame + 1, is_outside=True)))
        self._rows.executemany("INSERT INTO shapes VALUES (?, ?, ?, ?)", rows)
        self._last, self._frame, self._size = shown, frame, (size[0], size[1])
        self._field = _shape_field(list(objects.kinds.values()))

    def _meta(self) -> str:
        points = self._field.names if isinstance(self._field, kinds.Keypoints) else ()
        form = _SKELETON if points else "polygon" if isinstance(self._field, kinds.InstanceMasks) else "rectangle"
        labels = E.labels()
        for name in self._classes:
            labels.append(E.label(E.name(name), E.type(form), E.attributes()))
            labels.extend(E.label(E.name(point), E.type("points"), E.attributes(), E.parent(name)) for point in points)
        size = E.original_size(E.width(str(self._size[1])), E.height(str(self._size[0])))
        task = E.task(
            E.name("Model-labelled by official-ext predict"),
            E.size(str(self._frame + 1)),
            E.mode("interpolation"),
            labels,
            size,
        )
        return etree.tostring(E.meta(task), encoding="unicode", pretty_print=True)

    def write(self, file: IO[str]) -> None:
        file.write(f'<?xml version="1.0" encoding="utf-8"?>\n<annotations>\n<version>1.1</version>\n{self._meta()}')
        # With max(), SQLite gives the last row's label, which the whole track has voted on.
        for track, label, _ in self._rows.execute(
            "SELECT track, label, max(frame) FROM shapes GROUP BY track ORDER BY track"
        ):
            file.write(f'<track id="{track}" label="{html.escape(self._classes[label])}" source="auto">\n')
            shapes_of = self._rows.execute("SELECT xml FROM shapes WHERE track = ? ORDER BY frame", (track,))
            file.writelines(f"  {xml}\n" for (xml,) in shapes_of)
            file.write("</track>\n")
        file.write("</annotations>\n")
