"""Boxes in COCO JSON."""

import os

from official_ext.data.formats import data_yaml, folders
from official_ext.data.formats.detection import boxes, coco
from official_ext.data.readers.base import register
from official_ext.data.readers.box_files import BoxFiles, Entries

# An annotation file, and its images' folder or None to have that found.
Place = tuple[str, str | None]


def _place(entry: data_yaml.Entry, split: str) -> Place | None:
    if entry.labels:
        return (entry.labels, entry.images) if folders.suffix(entry.labels) == ".json" else None
    if folders.suffix(entry.images) == ".json":
        return entry.images, None
    inside = coco.find(entry.images) if os.path.isdir(entry.images) else {}
    path = inside.get(split) or inside.get("train")
    return (path, None) if path else None


@register("coco")
class Coco(BoxFiles):
    layouts = ("COCO JSON: annotations/instances_<split>.json, or one JSON file with the images", "a data YAML")

    _places: dict[str, list[Place]]

    def rank(self) -> float:
        return -5 if self.is_placed else -3

    def find_in_folder(self, root: str) -> str | None:
        files = coco.find(root) if os.path.isdir(root) else {"train": root} if folders.suffix(root) == ".json" else {}
        self._places = {split: [(path, None)] for split, path in files.items()}
        return next(iter(files.values()), None)

    def find_in_entries(self, entries: Entries) -> str | None:
        places = {split: [_place(entry, split) for entry in group] for split, group in entries.items()}
        if not all(place for group in places.values() for place in group):
            return None
        self._places = {split: list(filter(None, group)) for split, group in places.items()}
        return next((group[0][0] for group in self._places.values()), self.task_options.annotation_file)

    def list_boxes(self) -> boxes.Dataset:
        found = coco.dataset(self._places)
        if self.yaml:
            found.warnings += self.yaml.warnings
            found.ids = {name: found.ids.get(name) for name in self.yaml.names} if self.yaml.names else found.ids
        return found
