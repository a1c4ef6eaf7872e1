"""Whether a stored run's data is still what it began with, and whether its release read that data wrongly."""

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
from official_ext.data.images import decoding
from official_ext.data.migrations import OLD_READINGS
from official_ext.data.readers.parsers import raster_bands
from official_ext.data.source import READER_RULE

# The notes on examples that format 1 misread.
_MISREAD_NOTES = (
    *decoding.FORMAT_1_NOTES,
    raster_bands.UNTAGGED_GAPS,
    "boxes listed twice, read once",
    "rotated boxes read as the boxes around them",
)
_MISREADINGS = {READER_RULE: "{}", **{name: text for own in OLD_READINGS.values() for name, text in own.items()}}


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
    """Format 1 let YAML make numbers of names: `1.20` became `1.2`."""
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
        reasons += [f"the cause is noted as '{what}'" for what in _MISREAD_NOTES if what in notes]
    elif not reasons:
        return f"The data is not read as it was when this run began: {'; '.join(recounted)}." if recounted else ""
    said = "; ".join(dict.fromkeys([*reasons, *recounted]))
    return f"This run began with an earlier release, which read this data wrongly: {said}." if said else ""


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
