"""What `check` reports, and what `train` and `eval` refuse."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from official_ext import kinds
from official_ext.common import display
from official_ext.common.errors import UserError
from official_ext.common.logs import log
from official_ext.data import file_report
from official_ext.data.dataset import Dataset
from official_ext.data.examples import STREAM_SAMPLE, StreamedExamples
from official_ext.data.readers.parsers import boxes
from official_ext.data.source import DEMO, READER_RULE, Problem, grouped
from official_ext.data.splits import holdout

# With fewer validation examples, chance picks the best checkpoint. A mask or boxes say more than one label.
_ENOUGH_LABELS, _ENOUGH_EXAMPLES = 30, 10


@dataclasses.dataclass
class SplitFindings:
    """One of the data's own splits. `notes` counts the automatic fixes of its images and labels."""

    num_examples: int
    class_counts: dict[str, int]
    heights: tuple[int, int]
    widths: tuple[int, int]
    notes: dict[str, int]


@dataclasses.dataclass
class Findings(display.Shown):
    """What `check` found: the layout, the classes, each split's counts, the problems and the warnings."""

    layout: str
    classes: list[str]
    splits: dict[str, SplitFindings]
    problems: list[Problem]
    warnings: list[str]
    validation: str
    format: str = ""
    rules: dict[str, Any] = dataclasses.field(default_factory=dict)
    files: file_report.FileReport | None = None
    groups: list[str] = dataclasses.field(default_factory=list)

    def as_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def __repr__(self) -> str:
        problems = problem_list(self.problems) if self.problems else "No problems found."
        return "\n".join([*self.describe(), *(f"warning: {each}" for each in self.warnings), problems])

    def picture(self) -> display.Picture:
        """How often each class is labelled in the first split."""
        name = next(iter(self.splits), "")
        return display.bars(f"labels in {name}", self.splits[name].class_counts) if name else None

    def describe(self) -> list[str]:
        """The layout, the classes, the rules, a line for each split and the count of files."""
        lines = [f"Data: {self.layout}" + (f" (task.data.format={self.format})" if self.format else "")]
        if self.classes:
            lines.append(
                f"  {len(self.classes)} class{'es' * (len(self.classes) > 1)}: {display.some_names(self.classes)}"
            )
        lines += [f"  {rule['description']}" for rule in self.rules.values() if rule.get("description")]
        for name, split in self.splits.items():
            size = " x ".join("-".join(map(str, dict.fromkeys(span))) for span in (split.heights, split.widths))
            notes = "".join(f"; {what}: {count}" for what, count in split.notes.items())
            examples = f"{split.num_examples} example{'s' * (split.num_examples != 1)}"
            lines.append(f"  {name}: {examples} of {size} pixels{notes}")
        lines += [f"  {note}" for note in self.groups]
        if self.validation:
            lines.append(f"  {self.validation}")
        return [*lines, f"  files: {self.files}"] if self.files else lines


def _split_findings(dataset: Dataset, names: Sequence[str], classes: list[str]) -> SplitFindings:
    summaries = [dataset[name].summary for name in names]
    counts = sum((summary.class_counts for summary in summaries), collections.Counter[int]())
    heights = [height for summary in summaries for height in summary.heights] or [0]
    widths = [width for summary in summaries for width in summary.widths] or [0]
    return SplitFindings(
        num_examples=sum(len(dataset[name]) for name in names),
        class_counts={name: counts[index] for index, name in enumerate(classes)},
        heights=(min(heights), max(heights)),
        widths=(min(widths), max(widths)),
        notes=dict(_notes(dataset, names)),
    )


def _leakage_warnings(dataset: Dataset, names: Sequence[str]) -> list[str]:
    """What the scored splits have in common with what the model learns from, and with each other."""
    found, warnings = dataset.division.record, []
    scored = [name for name in names if name != "train" and dataset.scored != "train"]

    def pairs(rows: np.ndarray, others: np.ndarray) -> str:
        partner = {int(found.groups[row]): row for row in reversed(others.tolist())}
        partner_rows = ((row, partner.get(int(found.groups[row]), row)) for row in rows.tolist())
        return display.some_names(
            [" and ".join(dict.fromkeys(found.names[at] for at in pair)) for pair in partner_rows]
        )

    for name in scored:
        rows, origin = dataset.rows(name), dataset.source_name(name)
        if len(seen := rows[found.seen[rows]]):
            warnings.append(
                f"{len(seen):,} of the {len(rows):,} {'scored' if origin == 'train' else origin} examples are training"
                " images, or of one group with some. A picture in two splits flatters the score:"
                f" {pairs(seen, np.flatnonzero(found.learned))}"
            )
    if len(scored) > 1:
        first, second = map(dataset.rows, scored)
        if len(shared := second[np.isin(found.groups[second], found.groups[first]) & ~found.seen[second]]):
            warnings.append(
                f"{len(shared):,} of the {len(second):,} test examples are of one group with validation images, which"
                f" pick the checkpoint. A picture in two splits flatters the score: {pairs(shared, first)}"
            )
    return warnings


def _rare_classes(dataset: Dataset, classes: list[str]) -> list[str]:
    """Each class that the validation split has in too few independent examples, with their number."""
    holders = collections.defaultdict(set)
    labels = [each for own in dataset.division.inventories.values() for each in own.classes]
    for row in dataset.rows("validation").tolist():
        for label in labels[row]:
            holders[label].add(dataset.division.record.groups[row])
    counts = sorted((len(groups), label) for label, groups in holders.items() if label < len(classes))
    return [f"{classes[label]} ({count})" for count, label in counts if count < holdout.FEWEST_GROUPS]


def _training_warnings(dataset: Dataset, classes: list[str]) -> list[str]:
    examples = dataset["train"]
    if isinstance(examples, StreamedExamples):
        return [f"The training split is read in place: only {STREAM_SAMPLE} examples were checked and counted."]
    absent = [name for index, name in enumerate(classes) if not examples.summary.class_counts[index]]
    return [f"No training example has the classes: {display.some_names(absent)}"] if absent else []


def _validation_warnings(dataset: Dataset, classes: list[str]) -> list[str]:
    train, validation = dataset["train"].summary, dataset["validation"].summary
    if not validation.names or validation.lacks_labels or "generated" in dataset.splits["validation"].settings:
        return []
    is_held_out = dataset.validation_origin == "holdout"
    fix = "Add data, or raise task.data.holdout_fraction." if is_held_out else "Add examples to it."
    warnings = []
    if (count := len(validation.names)) < (
        _ENOUGH_LABELS if validation.label_unit in (kinds.Class.unit, kinds.MultiLabel.unit) else _ENOUGH_EXAMPLES
    ):
        warnings.append(
            f"The validation split has only {count} example{'s' * (count > 1)}, too few to pick the best checkpoint"
            f" or to trust its score. {fix}"
        )
    elif rare := _rare_classes(dataset, classes):
        warnings.append(
            f"These classes have too few independent validation examples to be scored: {display.some_names(rare)}."
            f" Each needs {holdout.FEWEST_GROUPS}. {fix}"
        )
    absent = [
        classes[index] for index in sorted(train.class_counts.keys() - validation.class_counts) if index < len(classes)
    ]
    if absent:
        warnings.append(
            f"No validation example has these classes, so they are not scored: {display.some_names(absent)}"
        )
    if is_held_out and dataset.division.record.is_cut:
        warnings.append(
            "No whole group can be held out, so the validation examples are stretches cut from the one training scene,"
            " clip or group. The score will be higher than on a new one. Add another to validate on."
        )
    return warnings


def _empty_labels_or_bands(dataset: Dataset, name: str) -> list[Problem]:
    """Why a whole split can teach or score nothing. Skipping files does not fix these."""
    summary = dataset[name].summary
    is_held_out = name == "validation" and dataset.validation_origin == "holdout"
    split = "the held-out validation share" if is_held_out else f"the {dataset.source_name(name)} split"
    if summary.empty_bands:
        numbers = [str(band + 1) for band in summary.empty_bands]
        which = f"band {numbers[0]} is" if len(numbers) == 1 else f"bands {display.some_names(numbers)} are"
        message = (
            f"of the {summary.channels} bands that are read, {which} NaN or nodata in all of {split}."
            " Correct the files' nodata value, or list only the other bands in task.bands."
        )
    elif summary.lacks_labels:
        fix = "Check that the label files are found and not empty."
        if summary.label_unit == kinds.Mask.unit:
            fix = "Check the masks' values against task.ignore_label and their nodata value."
        if is_held_out and not dataset["train"].summary.lacks_labels:
            fix = "Label more examples, or give the data a validation split."
        message = f"{split} has no {summary.label_unit}. {fix}"
    else:
        return []
    return [Problem(dataset.location, message)]


def _notes(dataset: Dataset, names: Sequence[str]) -> collections.Counter[str]:
    return sum((dataset[name].summary.notes for name in names), collections.Counter[str]())


def _unused_labels(dataset: Dataset, names: Sequence[str]) -> list[str]:
    return [
        f"The labels hold {what}, which this experiment does not use. To learn them, use --experiment={experiment}."
        for what, experiment in boxes.unused_labels(_notes(dataset, names)).items()
    ]


def _lacking_fields(dataset: Dataset, names: Sequence[str]) -> list[Problem]:
    """For the first of the data's own splits whose objects all lack a field that the task needs."""
    for origin, own in grouped((dataset.source_name(name), name) for name in names).items():
        notes, objects = _notes(dataset, own), sum(dataset[name].summary.class_counts.total() for name in own)
        if lacking := boxes.lacking_labels(notes, objects):
            fitting = " or ".join(f"--experiment={each}" for each in ("detect", *boxes.unused_labels(notes).values()))
            message = (
                f"the {origin} split has boxes with no {lacking[0]}, which this experiment needs. Export the labels"
                f" in a format that keeps more than upright boxes, or use {fitting}."
            )
            return [Problem(dataset.location, message)]
    return []


def _blocking_problems(dataset: Dataset, names: Sequence[str]) -> list[Problem]:
    """What keeps these splits from giving a model, or its scores. An unused test split does not."""
    used = [name for name in names if name != "test"]
    empty = [problem for name in used if "train" in names for problem in _empty_labels_or_bands(dataset, name)]
    return empty + _lacking_fields(dataset, used)


def _why_empty(dataset: Dataset, name: str) -> str:
    if name == "validation" and dataset.validation_origin == "holdout":
        if dataset.division.history.load().learned.any() and len(dataset["train"]) > 1:
            return (
                "the teacher or the starting weights learned from all of these images, or from others of their groups,"
                " so none can be held out. Add new images, give the data a validation split, or use another run."
            )
        return "too few examples to hold any out for validation. Add some, or give the data a validation split."
    return f"the {dataset.source_name(name)} split has no usable example. Add some, or check --data."


def _file_report(dataset: Dataset, names: Sequence[str], problems: Sequence[Problem]) -> file_report.FileReport | None:
    if dataset.folder in ("", DEMO):
        return None
    items = (item for name in names for item in dataset[name].summary.names)
    return file_report.of(dataset.folder, dataset.source, problems, items)


def _validation_note(dataset: Dataset) -> str:
    if dataset.validation_origin == "test":
        return "There is no validation split, so the test split serves as one."
    if dataset.validation_origin == "holdout":
        count = len(dataset["validation"])
        held = "1 example is" if count == 1 else f"{count} examples are"
        return f"There is no validation or test split, so {held} held out."
    return ""


def _scoring_note(dataset: Dataset) -> str:
    if dataset.validation_origin != "holdout" or dataset.scored != "validation":
        return ""
    found = dataset.division.record
    total, count = len(dataset.division.inventories["train"]), len(dataset["validation"])
    if (new := int((~found.seen & ~found.held)[:total].sum())) and found.held[dataset.rows("validation")].all():
        return f"Of the {total:,} examples, the run's held-out {count:,} are scored, and not the {new:,} added since."
    return f"Of the {total:,} examples, {count:,} are scored: those that the model has not learned from."


def examine(dataset: Dataset, names: Sequence[str] | None = None) -> Findings:
    """Decodes and checks the named splits, or all of them."""
    is_whole, names = names is None, list(dataset.splits) if names is None else names
    problems, classes = dataset.problems(names), dataset.classes
    parts = grouped((dataset.source_name(name), name) for name in names)
    first = dataset[names[0]].summary
    for summary in (dataset[name].summary for name in names):
        if first.names and summary.names and (message := first.band_mismatch(summary.channels)):
            problems.append(Problem(summary.names[0], message))
    warnings = [*dataset.source.warnings, *_leakage_warnings(dataset, names)]
    trains = "train" in names
    unusable = _blocking_problems(dataset, names)
    warnings += [
        str(problem) for name in names for problem in _empty_labels_or_bands(dataset, name) if problem not in unusable
    ]
    # One split, as `eval` reads it, says nothing of the other files.
    files = _file_report(dataset, names, problems) if trains or is_whole else None
    warnings += files.warnings if files else []
    # Where there are other problems, those are why a split is empty.
    if not problems and (empty := [name for name in names if name != "test" and not len(dataset[name])]):
        unusable.append(Problem(dataset.location, _why_empty(dataset, empty[0])))
    if "test" in names and not len(dataset["test"]):
        warnings.append("The test split has no usable example.")
    if trains:
        warnings += _training_warnings(dataset, classes) + _unused_labels(dataset, names)
    if trains and "validation" in names:
        warnings += _validation_warnings(dataset, classes)
    return Findings(
        layout=dataset.source.layout,
        classes=classes,
        splits={name: _split_findings(dataset, own, classes) for name, own in parts.items()},
        problems=problems + unusable,
        warnings=warnings,
        validation=_validation_note(dataset) if trains else _scoring_note(dataset),
        format=dataset.source.format,
        rules=dict(dataset.source.rules),
        files=files,
        groups=list(dataset.division.record.notes) if trains or is_whole else [],
    )


def problem_list(problems: Sequence[Problem]) -> str:
    return "\n".join([f"Problems in the data ({len(problems)}):", *(f"  {problem}" for problem in problems)])


def require_usable(dataset: Dataset, names: Sequence[str], skip_bad_files: bool, resumes: bool = False) -> Findings:
    """Logs the findings for the named splits. Raises UserError with every problem, unless told to skip bad files.

    A run that `resumes` goes on with the data that it began with, even if that would not start a new one.
    """
    findings = examine(dataset, names)
    log.info("\n".join(findings.describe()))
    for warning in findings.warnings:
        log.warning(warning)
    empty = [name for name in names if name != "test" and not len(dataset[name])]
    if empty and (skip_bad_files or not dataset.problems(names)):
        listed = f"\n{problem_list(findings.problems)}" if dataset.problems(names) else ""
        if empty == ["validation"] and dataset.validation_origin == "holdout" and "train" in names and not listed:
            raise UserError(f"{dataset.location}: {_why_empty(dataset, 'validation')}")
        raise UserError(f"The {empty[0]} split has no usable example. Add some, or check --data.{listed}")
    if unusable := _blocking_problems(dataset, names):
        if not resumes:
            raise UserError(problem_list(findings.problems))
        log.warning(problem_list(unusable))
        findings.problems = [problem for problem in findings.problems if problem not in unusable]
    if findings.problems and not skip_bad_files:
        advice = "Fix these files, or leave them out with --params_override=task.data.skip_bad_files=true."
        if more := dataset.stored_rules.get(READER_RULE, {}).get("advice"):
            advice += f"\n{more}"
        raise UserError(f"{problem_list(findings.problems)}\n{advice}")
    if findings.problems:
        log.warning("Skipping %d bad files. %s", len(findings.problems), problem_list(findings.problems))
    return findings
