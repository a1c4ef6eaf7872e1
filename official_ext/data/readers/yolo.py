"""Boxes and polygons in YOLO text files."""

import dataclasses
import functools
import os
from collections.abc import Iterator, Sequence

from official_ext import kinds
from official_ext.data.readers.base import register
from official_ext.data.readers.box_files import LabelFiles
from official_ext.data.readers.detection import label_files, landmarks, painting, yolo
from official_ext.data.readers.parsers import class_names


@register("yolo", yolo.Options)
class Yolo(LabelFiles):
    label_kinds = (kinds.Boxes(), kinds.Mask())
    layouts = ("YOLO text: images/ and labels/, or a text file beside each image", "a data YAML")
    suffix = yolo.SUFFIX

    def rank_among_formats(self) -> float:
        """First among the formats of boxes where a data YAML suggests YOLO's tools, and otherwise last."""
        return -3 if self.is_placed else -5

    def accepts(self, path: str) -> bool:
        return yolo.may_be_yolo(path)

    @property
    def _options(self) -> yolo.Options:
        options: yolo.Options = self.options
        is_declared = self.yaml and self.yaml.has_keypoints and options.long_lines != landmarks.POLYGON
        return dataclasses.replace(options, long_lines=landmarks.KEYPOINTS) if is_declared else options

    def has_regions(self) -> bool:
        return yolo.has_regions(self.labels, self._options.long_lines)

    def _upwards(self, folder: str) -> Iterator[str]:
        """A folder of label files, and those above it as far as the data set's own."""
        yield folder
        if folder != self.root:
            parent = os.path.dirname(folder)
            yield from self._upwards(parent) if parent.startswith(self.root) else (parent, self.root)

    def _config_names(self) -> Sequence[str] | None:
        """The config's or the run's classes, as far as label files can stand for them."""
        if not self.for_masks:
            return self.request.classes
        given = () if self.task_options.binary else self.request.classes or ()
        return [name for name in given if not painting.is_background(name)]

    def label_format(self) -> label_files.Format:
        data, homes = self.yaml, dict.fromkeys(map(os.path.dirname, self.labels))
        declared = data.names if data else None
        request = dataclasses.replace(self.request, classes=declared or self.request.classes)
        last_used = functools.cache(functools.partial(yolo.last_class, self.labels))
        find_names = functools.partial(class_names.find_names, request, is_used=lambda index: last_used() >= index)
        # A labelling tool writes the list for each folder in the order in which its classes were first used.
        nearest = {home: own for home in homes if (own := find_names(*self._upwards(home)))}
        numbered = tuple(map(str, range(data.count or 0))) if data else None
        listed = declared or find_names(self.root) or next(iter(nearest.values()), None)
        names = listed or tuple(self._config_names() or ()) or numbered
        # The start of the list numbers its classes as the whole does.
        differing = {home: own for home, own in nearest.items() if listed and own != listed[: len(own)]}
        beside = class_names.names_file(self.root, *(place for home in homes for place in self._upwards(home)))
        origin = data.file if data and (declared or not listed) else beside or "task.data.classes"
        own_names = {} if declared else differing
        found = yolo.label_format(self.request, self.labels, names, origin, own_names, self._options, self.for_masks)
        if not differing:
            return found
        home, own = next(iter(differing.items()))
        used = (
            "The data YAML's names are used: remove them to use each folder's."
            if declared
            else "Each folder is read by its own."
        )
        warning = (
            f"{home} has another list of classes ({', '.join(own[:5])}) than {', '.join((names or ())[:5])}. {used}"
        )
        corrections = [] if declared else [f"it did not read {home} by that folder's own list of classes"]
        return dataclasses.replace(found, warnings=[*found.warnings, warning], corrections=corrections)
