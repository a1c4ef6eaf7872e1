"""Keeps the data of a stored run read as it was when the run began. Nothing here may change its results.

`upgrade` writes what earlier formats did into the run's `rules`. A reader sees only those, through
`Request.follows`, and never a version. `held_positions` finds the held-out share of those runs again.
"""

import collections
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from official_ext.data.source import READER_RULE, BadFileError, Item, Split, grouped
from official_ext.data.workers import threads
from official_ext.kinds import Declared, check_labels, count_labels

# By the last format that read so: a rule's name, and what it gets wrong. `{}` is the reader's detail; a rule that
# needs one and was given none has done no harm.
OLD_READINGS = {
    1: {
        "layouts_as_classes": "it took the folders {} for classes, though they look like those of a layout",
        "values_as_indices": "it took the mask values {} for class indices, as this run still does",
        "foreground_by_mask": "{}",
        "palettes_by_index": "it read palette masks by index, though their palettes differ",
        "one_legend": "it did not read {}",
        "first_pages": "it read only the first page of TIFF stacks",
        "nodata_unlabelled": "it left out the class {}, which the masks tag as nodata",
        "coco_boxes_as_sizes": "it took for sizes boxes that are {}",
        "one_label_format": "it passed over {}",
        "one_class_list": "it did not read {} by that folder's own list of classes",
        "keypoints_as_polygons": "it took boxes with keypoints for polygons",
        "bands_by_position": "in a new run, {}",
    },
    2: {
        "unlabelled_as_background": "it took {} for background",
        "coco_masks_as_crowds": "it took the objects that are masks for crowds",
        "cvat_marker_frames": "it took the frame after a track's end for background",
        "exact_label_names": "it missed the label files whose names an upload had altered",
        "usual_folders": "{}",
        "names_as_written": "it took the first line of {} for one class",
        "class_ids_from_0": "{}",
        "table_boxes_as_sizes": "{}",
        "unsure_lines_as_polygons": "{}",
        "predictions_as_truth": "it scored on Label Studio's predictions",
        "test_lists_unread": "{}",
        "split_flags_unread": "it did not divide the rows by the column '{}'",
        "missing_masks_refused": "{}",
        "no_black_background": "it missed the background, which {} leaves out",
        "cityscapes_names_by_index": "it did not read the masks as Cityscapes' 19 training classes",
        "points_unread": "{}",
        "void_as_class": "it learnt and scored {} as a class",
    },
}
# By format, the readers that came after it.
_LATER_READERS = {
    1: [
        *("box_table", "camvid", "cityscapes", "class_csv", "class_lists", "cvat", "label_studio"),
        *("label_studio_choices", "labelme", "vectors"),
    ],
    2: ["cvat_tags", "deeplabcut", "via", "via_attributes"],
}
# Finding the classes of more examples than this would take too long, where each must be decoded for it.
MAX_DECODED = 20_000
_NO_CLASS = -1


def upgrade(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """A run's metadata, with the rules that its format followed without storing them."""
    stored = metadata.get("rules")
    # Format 1 stored no rules, and format 2 gave it none on resuming it.
    began = 1 if stored is None else metadata.get("format_version", max(OLD_READINGS) + 1)
    formats = [each for each in OLD_READINGS if each >= began]
    if not formats or "classes" not in metadata:
        return dict(metadata)
    rules: dict[str, Any] = {name: {} for each in formats for name in OLD_READINGS[each]}
    rules[READER_RULE] = {"passed_over": [name for each in formats for name in _LATER_READERS[each]]}
    # A short name in GBK can be valid UTF-8 by chance. Chinese in real UTF-8 has bytes from E0 up.
    rules["xml_as_utf8"] = {"unless": r"""(?i)\s*<\?xml[^>]*["']gb[^\xe0-\xff]*"""}
    if began == 1:
        rules["pixels"] = {"is_released": True}
        rules[READER_RULE]["advice"] = (
            "This run began with an earlier release. If it had these files as they are, it read them wrongly."
        )
    return {**metadata, "rules": {**rules, **(stored or {})}}


def _units(groups: Sequence[str]) -> list[list[int]]:
    """The positions that are held out together: whole groups where there are several."""
    members = grouped((group or position, position) for position, group in enumerate(groups))
    return list(members.values()) if len(members) > 1 else [[position] for position in range(len(groups))]


def holdout(groups: Sequence[str], fraction: float, seed: int) -> set[int]:
    """Positions to hold out: whole groups where there are several, and never everything."""
    units = _units(groups)
    wanted = max(1, round(fraction * len(groups)))
    held: set[int] = set()
    for unit in np.random.default_rng(seed).permutation(len(units))[:-1]:
        # A further unit is taken only if that comes closer to the share.
        if not held or len(held) + len(units[unit]) / 2 < wanted:
            held.update(units[unit])
    return held


def holdout_stratified(groups: Sequence[str], classes: Sequence[Sequence[int]], fraction: float, seed: int) -> set[int]:
    """As `holdout`, with each class's share of the examples that have it, and at least one of them.

    `classes` has those of each example. Training keeps every class, and half of the examples unless
    `fraction` asks for more.
    """
    if not any(classes):
        return holdout(groups, fraction, seed)
    units = _units(groups)
    units = [units[index] for index in np.random.default_rng(seed).permutation(len(units))]
    counts = [collections.Counter(label for at in unit for label in classes[at] or [_NO_CLASS]) for unit in units]
    totals: collections.Counter[int] = collections.Counter()
    holders = collections.defaultdict(list)
    for index, count in enumerate(counts):
        totals.update(count)
        for label in count:
            holders[label].append(index)
    wanted = max(1, round(fraction * len(groups)))
    held: set[int] = set()
    taken: collections.Counter[int] = collections.Counter()

    def take(index: int) -> None:
        empties = any(taken[label] + n == totals[label] for label, n in counts[index].items() if label != _NO_CLASS)
        fits = len(held) + len(units[index]) <= max(wanted, len(groups) / 2)
        if units[index][0] not in held and fits and not empties:
            held.update(units[index])
            taken.update(counts[index])

    # Rare classes go first, because their examples bring the common ones along.
    for label in sorted(totals, key=lambda label: (label == _NO_CLASS, totals[label], label)):
        for index in holders[label]:
            is_missing = not taken[label] and label != _NO_CLASS
            is_closer = taken[label] + counts[index][label] / 2 < fraction * totals[label]
            if is_missing or is_closer:
                take(index)
    # Rounding each class may leave the whole short.
    for index, count in enumerate(counts):
        is_short = any(taken[label] < fraction * totals[label] for label in count)
        if is_short and len(held) + len(units[index]) / 2 < wanted:
            take(index)
    return held or holdout(groups, fraction, seed)


def _classes_of(kinds: Declared, item: Item) -> list[int]:
    try:
        if item.peek_classes:
            labels = item.peek_classes()
        else:
            example = item.load()
            labels = () if check_labels(example, kinds) else count_labels(example, kinds)
    except BadFileError:  # It is reported with the others, when its split is checked.
        return []
    return sorted({int(label) for label in labels if label >= 0})


def held_positions(split: Split, fraction: float, seed: int, stratify: bool, kinds: Declared = None) -> list[int]:
    """The held-out share as formats 1 and 2 drew it: by the items' positions, with no regard to copies."""
    groups, to_decode = [], 0
    for item in split.items():
        groups.append(item.group)
        to_decode += item.peek_classes is None
    if not stratify or to_decode > MAX_DECODED:
        return sorted(holdout(groups, fraction, seed))
    classes = list(threads.in_order(functools.partial(_classes_of, kinds), split.items()))
    return sorted(holdout_stratified(groups, classes, fraction, seed))
