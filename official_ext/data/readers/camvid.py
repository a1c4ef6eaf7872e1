"""CamVid as published, in colour, and its common copy with the indices of 11 classes."""

import dataclasses
import os
import re

from official_ext import kinds
from official_ext.common.errors import UserError
from official_ext.common.settings import setting
from official_ext.data import folders
from official_ext.data.readers import masks
from official_ext.data.readers.base import Reader, register
from official_ext.data.readers.parsers import class_names, legends, mask_pairs, mask_rules
from official_ext.data.readers.parsers.mask_decoder import MaskDecoder, MaskOptions
from official_ext.data.source import SPLITS, Source

# The 11 classes that results are reported on, each with the published classes that it stands for.
GROUPS = {
    "Sky": {"Sky": (128, 128, 128)},
    "Building": {
        "Building": (128, 0, 0),
        "Archway": (192, 0, 128),
        "Bridge": (0, 128, 64),
        "Tunnel": (64, 0, 64),
        "Wall": (64, 192, 0),
    },
    "Pole": {"Column_Pole": (192, 192, 128), "TrafficCone": (0, 0, 64)},
    "Road": {"Road": (128, 64, 128), "LaneMkgsDriv": (128, 0, 192), "LaneMkgsNonDriv": (192, 0, 64)},
    "Pavement": {"Sidewalk": (0, 0, 192), "ParkingBlock": (64, 192, 128), "RoadShoulder": (128, 128, 192)},
    "Tree": {"Tree": (128, 128, 0), "VegetationMisc": (192, 192, 0)},
    "SignSymbol": {"SignSymbol": (192, 128, 128), "Misc_Text": (128, 128, 64), "TrafficLight": (0, 64, 64)},
    "Fence": {"Fence": (64, 64, 128)},
    "Car": {
        "Car": (64, 0, 128),
        "OtherMoving": (128, 64, 64),
        "SUVPickupTruck": (64, 128, 192),
        "Train": (192, 64, 128),
        "Truck_Bus": (192, 128, 192),
    },
    "Pedestrian": {
        "Pedestrian": (64, 64, 0),
        "Animal": (64, 128, 64),
        "CartLuggagePram": (64, 0, 192),
        "Child": (192, 128, 64),
    },
    "Bicyclist": {"Bicyclist": (0, 128, 192), "MotorcycleScooter": (192, 0, 192)},
}
# One published mask has a few pixels of other colours.
MOST_STRAY_SHARE = 0.01

_VOID_COLOR, _VOID_INDEX = (0, 0, 0), 11
_FRAME = re.compile(r"(0001TP|0006R0|0016E5|Seq05VD)_f?(\d+)", re.IGNORECASE)


def _usual_split(path: str) -> str:
    """The division into 367, 101 and 233 frames."""
    match = _FRAME.match(os.path.basename(path))
    video, frame = (match[1].upper(), int(match[2])) if match else ("", 0)
    if video == "SEQ05VD" or (video == "0001TP" and frame >= 8550):
        return "test"
    return "validation" if video == "0016E5" and 7959 <= frame <= 8159 else "train"


def _divided(everything: mask_pairs.Pairs) -> dict[str, mask_pairs.Pairs]:
    splits = {split: mask_pairs.Pairs() for split in SPLITS}
    for pair in everything.pairs:
        splits[_usual_split(pair[0])].pairs.append(pair)
    for problem in everything.problems:
        splits[_usual_split(problem.file)].problems.append(problem)
    if not splits["train"].pairs:
        return {"train": everything}
    return {split: found for split, found in splits.items() if found.pairs or found.problems}


def _require_published_colors(path: str, published: dict[tuple[int, int, int], str]) -> None:
    legend = legends.read_colors(path)
    for name, color in zip(legend.names or (), legend.colors, strict=False):
        if color != _VOID_COLOR and published.get(color, "").lower() != name.lower():
            raise UserError(
                f"{path}: '{name}' with the colour {color} is not one of CamVid's classes. Correct the line, or put"
                " the images in images/ and the masks in masks/, which are read by this file."
            )


@dataclasses.dataclass
class CamVidOptions:
    all_classes: bool = setting(False, "Keep the 31 published classes, and do not merge them into the usual 11.")


@register("camvid", CamVidOptions)
class CamVid(Reader):
    label_kinds = (kinds.Mask(),)
    layouts = ("CamVid: 701_StillsRaw_full/ and LabeledApproved_full/, or train/ and trainannot/",)
    priority = -8
    supersedes = ("masks",)

    def find(self) -> str | None:
        root = self.request.location
        if not os.path.isdir(root):
            return None
        self._images = folders.inside(root, "701_stillsraw_full")
        if self._images:
            # The archive of labels has no folder of its own.
            self._masks = folders.inside(root, "labeledapproved_full") or root
            return f"{os.path.basename(self._images)}/"
        train = folders.inside(root, "trainannot") and folders.inside(root, "train")
        first = next(folders.walk(train, folders.IMAGE_SUFFIXES), "") if train else ""
        return "trainannot/" if _FRAME.match(os.path.basename(first)) else None

    def _in_color(self, images: str) -> tuple[dict[str, mask_pairs.Pairs], mask_rules.Reading]:
        masks = [item for item in mask_pairs.keyed(self._masks) if item[0].lower().endswith("_l")]
        frames = [item for item in mask_pairs.keyed(images) if not item[0].lower().endswith("_l")]
        everything = mask_pairs.match(frames, masks, self._masks)
        lists = folders.split_lists(self.request.location)
        splits = mask_pairs.select(everything, lists, images) if lists else _divided(everything)
        members = [(name, group, color) for group, own in GROUPS.items() for name, color in own.items()]
        if path := folders.child(self.request.location, "label_colors.txt"):
            _require_published_colors(path, {color: name for name, _, color in members})
        if self.options.all_classes:
            members = [(name, name, color) for name, _, color in sorted(members, key=lambda each: each[0].lower())]
        index = self.class_index(group for _, group, _ in members)
        table = tuple(index.by_name.get(group, class_names.unknown(group, index.names)) for _, group, _ in members)
        options = MaskOptions(colors=tuple(color for *_, color in members), ignore_color=_VOID_COLOR)
        first_colors = {group: f"#{bytes(color).hex()}" for _, group, color in reversed(members)}
        ids = [first_colors.get(name, name) for name in index.names]
        rule = {"description": f"CamVid's 31 colours are read as {len(first_colors)} classes; Void has no label"}
        decoder = MaskDecoder(options, table, stray_share=MOST_STRAY_SHARE)
        return splits, mask_rules.Reading(decoder, index.names, ids, {"camvid": rule})

    def _by_index(self) -> tuple[dict[str, mask_pairs.Pairs], mask_rules.Reading]:
        if self.options.all_classes:
            raise UserError("task.data.format.all_classes: this copy of CamVid has only 11 classes. Set it to false.")
        root, classes = self.request.location, self.class_index(GROUPS).names
        splits = {
            split: mask_pairs.pair_folders(path, folders.inside(root, f"{os.path.basename(path).lower()}annot"))
            for split, path in folders.split_folders(root).items()
        }
        decoder = MaskDecoder.by_name(MaskOptions(ignore_label=_VOID_INDEX), tuple(GROUPS), classes)
        rule = {"description": f"mask values are the indices of CamVid's 11 classes; {_VOID_INDEX} has no label"}
        return splits, mask_rules.Reading(decoder, classes, None, {"camvid": rule})

    def read(self) -> Source:
        mask_rules.require_published_values(self.task_options, "CamVid", None if self._images else _VOID_INDEX)
        splits, reading = self._in_color(self._images) if self._images else self._by_index()
        found = mask_pairs.Paired("CamVid", self.request.location, splits)
        return masks.source_from_pairs(self.request, found, reading)
