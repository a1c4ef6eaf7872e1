"""Keeps the data of a stored run read as it was when the run began, and tells the user where that was wrong.

`upgrade` writes what earlier formats did into the run's `rules`. A reader sees only those, through
`Request.follows`, and never a version.
"""

import collections
import contextlib
from collections.abc import Collection, Mapping
from typing import Any

import yaml

from official_ext.common.errors import UserError
from official_ext.common.logs import log
from official_ext.data import fingerprint
from official_ext.data.dataset import Dataset
from official_ext.data.examples import StreamedExamples
from official_ext.data.images import decoding, pixel_rule
from official_ext.data.readers.parsers import json_xml, raster_bands
from official_ext.data.source import FIRST_RELEASE, READER_RULE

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
    },
}
# The notes on examples that format 1 misread.
MISREAD_NOTES = (
    *decoding.FORMAT_1_NOTES,
    raster_bands.UNTAGGED_GAPS,
    "boxes listed twice, read once",
    "rotated boxes read as the boxes around them",
)
# By format, the readers that came after it.
_LATER_READERS = {
    1: [
        *("box_table", "camvid", "cityscapes", "class_csv", "class_lists", "cvat", "label_studio"),
        *("label_studio_choices", "labelme", "vectors"),
    ],
    2: ["cvat_tags", "via", "via_attributes"],
}
_MISREADINGS = {READER_RULE: "{}", **{name: text for own in OLD_READINGS.values() for name, text in own.items()}}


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
    rules[json_xml.XML_RULE] = {"unless": r"""(?i)\s*<\?xml[^>]*["']gb[^\xe0-\xff]*"""}
    if began == 1:
        rules[pixel_rule.RULE] = pixel_rule.PixelRule(is_released=True).to_json()
        rules[READER_RULE]["advice"] = (
            f"This run began with {FIRST_RELEASE}. If it had these files as they are, it read them wrongly."
        )
    return {**metadata, "rules": {**rules, **(stored or {})}}


def _is_format_1(dataset: Dataset) -> bool:
    return "advice" in dataset.stored_rules.get(READER_RULE, {})


def _is_unchanged(dataset: Dataset, metadata: Mapping[str, Any], name: str) -> bool:
    return name in dataset.splits and fingerprint.is_unchanged(dataset[name].summary.fingerprint, metadata, name)


def _recounted(dataset: Dataset, metadata: Mapping[str, Any], names: Collection[str]) -> list[str]:
    """Where the same files give other counts than the run recorded. This catches a reader that does not say so."""
    found = []
    for origin, before in metadata["data"]["splits"].items():
        is_divided = origin == "train" and metadata["data"]["validation_origin"] == "holdout"
        parts = (
            ["train", "validation"] if is_divided else [name for name in names if dataset.source_name(name) == origin]
        )
        if not parts or not all(name in names and _is_unchanged(dataset, metadata, name) for name in parts):
            continue
        if any(isinstance(dataset[name], StreamedExamples) for name in parts):
            continue  # Only a sample was counted.
        counts = sum((dataset[name].summary.class_counts for name in parts), collections.Counter[int]())
        now = {"examples": sum(len(dataset[name]) for name in parts)}
        now |= {f"of '{name}'": counts[index] for index, name in enumerate(metadata["classes"])}
        then = {"examples": before["num_examples"], **{f"of '{k}'": n for k, n in before["class_counts"].items()}}
        if what := next((what for what in then if then[what] != now.get(what)), None):
            found.append(f"the same files gave its {origin} split {then[what]:,} {what}, and give {now.get(what, 0):,}")
    return found


def _retyped(dataset: Dataset, metadata: Mapping[str, Any]) -> list[str]:
    """The first release let YAML make numbers of names: `1.20` became `1.2`."""
    for now, then in zip(dataset.classes, metadata["classes"], strict=False) if _is_format_1(dataset) else ():
        with contextlib.suppress(yaml.YAMLError, ValueError):
            if now != then and len(now) < 40 and str(yaml.safe_load(now)) == then:
                return [f"it read the class name '{now}' as '{then}'"]
    return []


def _misread(dataset: Dataset, names: Collection[str], recounted: list[str]) -> str:
    followed = (
        (_MISREADINGS[name], rule.get("detail")) for name, rule in dataset.source.rules.items() if name in _MISREADINGS
    )
    reasons = [text.format(detail) for text, detail in followed if detail or "{}" not in text]
    if _is_format_1(dataset):
        notes = {what for name in names if name in dataset.splits for what in dataset[name].summary.notes}
        reasons += [f"the cause is noted as '{what}'" for what in MISREAD_NOTES if what in notes]
    elif not reasons:
        return f"The data is not read as it was when this run began: {'; '.join(recounted)}." if recounted else ""
    release = FIRST_RELEASE if _is_format_1(dataset) else "an earlier release"
    said = "; ".join(dict.fromkeys([*reasons, *recounted]))
    return f"This run began with {release}, which read this data wrongly: {said}." if said else ""


def changes(dataset: Dataset, metadata: Mapping[str, Any], names: Collection[str]) -> list[str]:
    """Which of the named splits, and whether the classes, are not those that the run began with.

    Raises UserError where the cause is that they were misread then. If the run can go on, that is a warning.
    """
    changed = [f"its {name} split" for name in names if not _is_unchanged(dataset, metadata, name)]
    if dataset.classes != metadata["classes"]:
        changed.append("its classes")
    recounted = [*_retyped(dataset, metadata), *_recounted(dataset, metadata, names)]
    if misread := _misread(dataset, names, recounted):
        if changed or recounted:
            raise UserError(
                f"{misread} It cannot go on with other examples than it began with. Train in a new --model_dir"
                " (--init starts that from this run's weights)."
            )
        log.warning("%s Train a new run to learn from the right reading.", misread)
    return changed


def warn_if_misread(dataset: Dataset, metadata: Mapping[str, Any]) -> None:
    """For the split that is about to be scored, which need not be the run's own."""
    if misread := _misread(dataset, ["validation"], _recounted(dataset, metadata, ["validation"])):
        log.warning("%s Do not rely on the scores that it recorded, and train a new run.", misread)
