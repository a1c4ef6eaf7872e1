"""The choices in Label Studio's JSON and JSON-MIN exports. Its CSV export is read by `class_csv`."""

import re
from collections.abc import Mapping
from typing import Any

from official_ext.common.errors import UserError, suggest
from official_ext.data.readers.base import register
from official_ext.data.readers.class_files import Entry, ListedClasses, Listing
from official_ext.data.readers.detection import annotation_files, label_studio
from official_ext.data.readers.parsers import class_names, json_xml
from official_ext.data.readers.parsers.label_file_search import LabelFile, has_image_suffix
from official_ext.data.source import BadFileError

_NOT_ANSWERS = {"id", "annotator", "annotation_id", "created_at", "updated_at", "lead_time"}

# By the name of a <Choices> tag, what was chosen.
Answers = dict[str, list[str]]


def _chosen(value: Any) -> list[str] | None:
    """A taxonomy's choice is a path, which is named whole."""
    if isinstance(value, str):
        return [value]
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], dict):
        value = value[0]
    if isinstance(value, dict) and (key := next((key for key in ("choices", "taxonomy") if key in value), None)):
        chosen = [value[key]] if isinstance(value[key], str) else value[key]
        return ["/".join(name) if isinstance(name, list) else str(name) for name in chosen]
    return None


def _annotations(task: Mapping[str, Any], or_predictions: bool) -> list[tuple[tuple[bool, str], Answers]]:
    """Each of a task's annotations, with what ranks it."""
    if "data" not in task:
        fields = {key: _chosen(value) for key, value in task.items() if key not in _NOT_ANSWERS}
        answers = {key: names for key, names in fields.items() if names and not _is_image(key, task[key])}
        return [((False, str(task.get("updated_at") or "")), answers)] if answers or task.get("annotation_id") else []
    found = []
    for item in (
        task.get("annotations") or task.get("completions") or (or_predictions and task.get("predictions")) or ()
    ):
        if not (item.get("was_cancelled") or item.get("skipped")):
            # A choice with coordinates is about one region.
            whole = [result for result in item["result"] or () if "original_width" not in result]
            pairs = (
                (class_names.clean(result.get("from_name") or "choice"), _chosen(result.get("value")))
                for result in whole
            )
            rank = bool(item.get("ground_truth")), str(item.get("updated_at") or item.get("created_at") or "")
            found.append((rank, {key: names for key, names in pairs if names is not None}))
    return found


def _is_image(key: str, value: Any) -> bool:
    return isinstance(value, str) and (
        key == "image" or has_image_suffix(value.partition("?d=")[2] or value.partition("?")[0])
    )


def _fields(file: LabelFile, present: set[str]) -> list[str]:
    """The <Choices> tags that are read."""
    if wanted := file.columns.get("label"):
        if missing := next((name for name in wanted if name not in present), None):
            raise UserError(f"{file.path}: has no choices called '{missing}'. {suggest(missing, present)}")
        return list(wanted)
    if len(present) > 1:
        raise UserError(
            f"{file.path}: answers several questions ({', '.join(sorted(present)[:8])}). Name the one, or a list of"
            f" them, in a data YAML, as in `columns: {{label: {min(present)}}}`."
        )
    return list(present)


@register("label_studio_choices")
class LabelStudioChoices(ListedClasses):
    layouts = ("Label Studio JSON with choices, and its images",)
    priority = -5
    suffixes = (".json",)
    layout = "Label Studio choices"

    def accepts(self, file: LabelFile) -> bool:
        if not label_studio.may_be_label_studio(file.path):
            return False
        text = json_xml.head(file.path, label_studio.MAX_BYTES)
        has_choices = re.search(rb'"(?:choices|taxonomy)"\s*:', text)
        return bool(has_choices or (b'"annotation_id"' in text and b'"original_width"' not in text))

    def parse(self, file: LabelFile) -> Listing:
        listing, tasks = Listing(file), json_xml.read_json(file.path, label_studio.MAX_BYTES)
        versions: dict[str, list[tuple[tuple[bool, str], Answers]]] = {}
        places = {}
        present = {key for task in tasks if isinstance(task, dict) for key, value in task.items() if value}
        only_predicted = present & {"annotations", "completions", "predictions"} == {"predictions"}
        if only_predicted and file.split not in (None, "train") and not self.request.follows("predictions_as_truth"):
            raise UserError(annotation_files.scored_on_predictions(file.path, str(file.split)))
        if only_predicted:
            listing.warnings.append(f"{file.path}: no task has an annotation, so the predictions are read as labels.")
        for number, task in enumerate(tasks, 1):
            try:
                with json_xml.reading(file.path, f"task number {number}"):
                    name = label_studio.file_name(task.get("data", task))
                    versions.setdefault(name, []).extend(_annotations(task, only_predicted))
                    places[name] = f"the task {task.get('id', number)}"
            except BadFileError as error:
                listing.problems.append(error.problem)
        fields = _fields(file, {key for own in versions.values() for _, answers in own for key in answers})
        disputed = 0
        for name, where in places.items():
            chosen = [(rank, [each for key in fields for each in own.get(key, ())]) for rank, own in versions[name]]
            if chosen:
                disputed += len({frozenset(names) for _, names in chosen}) > 1
                listing.entries.append(Entry(where, name, max(reversed(chosen), key=lambda each: each[0])[1]))
            else:
                listing.unlabelled.append(name)
        if disputed:
            listing.warnings.append(
                f"{file.path}: annotations disagree on {disputed:,} images. The ground truth or the latest is read."
            )
        return listing
