"""What `check` reports, and what `train` and `eval` refuse."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

from official_ext.common.errors import UserError
from official_ext.common.logs import log
from official_ext.data.dataset import Dataset
from official_ext.data.examples import STREAM_SAMPLE, StreamedExamples
from official_ext.data.source import Problem

_MOST_NAMED = 10


@dataclasses.dataclass
class SplitFindings:
    """One of the data's own splits. `notes` counts what was put right while reading it."""

    num_examples: int
    class_counts: dict[str, int]
    heights: tuple[int, int]
    widths: tuple[int, int]
    notes: dict[str, int]


@dataclasses.dataclass
class Findings:
    layout: str
    classes: list[str]
    splits: dict[str, SplitFindings]
    problems: list[Problem]
    warnings: list[str]
    validation: str

    def as_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def describe(self) -> list[str]:
        """The layout, the classes and a line for each split."""
        lines = [f"Data: {self.layout}"]
        if self.classes:
            lines.append(f"  {len(self.classes)} classes: {_some(self.classes)}")
        for name, split in self.splits.items():
            size = " x ".join("-".join(map(str, dict.fromkeys(span))) for span in (split.heights, split.widths))
            notes = "".join(f"; {what}: {count}" for what, count in split.notes.items())
            lines.append(f"  {name}: {split.num_examples} examples of {size} pixels{notes}")
        return [*lines, f"  {self.validation}"] if self.validation else lines


def _some(names: Sequence[str]) -> str:
    rest = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {rest} more" if rest > 0 else "")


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
        notes=dict(sum((summary.notes for summary in summaries), collections.Counter[str]())),
    )


def _repeated_images(dataset: Dataset, names: Sequence[str]) -> list[str]:
    first_seen: dict[int, tuple[str, str]] = {}
    pairs = []
    for split in names:
        summary = dataset[split].summary
        for digest, name in zip(summary.digests, summary.names, strict=True):
            other_split, other = first_seen.setdefault(digest, (split, name))
            if other_split != split:
                pairs.append(f"{name} ({split}) = {other} ({other_split})")
    return [f"The same image is in two splits, which flatters the score: {_some(pairs)}"] if pairs else []


def _training_warnings(dataset: Dataset, classes: list[str]) -> list[str]:
    examples = dataset["train"]
    if isinstance(examples, StreamedExamples):
        return [f"The training split is read in place: only {STREAM_SAMPLE} examples were checked and counted."]
    absent = [name for index, name in enumerate(classes) if not examples.summary.class_counts[index]]
    return [f"No training example has the classes: {_some(absent)}"] if absent else []


def _validation_remark(dataset: Dataset) -> str:
    if dataset.validation_origin == "test":
        return "There is no validation split, so the test split serves as one."
    if dataset.validation_origin == "holdout":
        return f"There is no validation or test split, so {len(dataset['validation'])} examples are held out."
    return ""


def examine(dataset: Dataset, names: Sequence[str] | None = None) -> Findings:
    """Decodes and checks the named splits, or all of them."""
    names = list(dataset.splits) if names is None else names
    problems, classes = dataset.problems(names), dataset.classes
    parts = collections.defaultdict(list)
    for name in names:
        parts[dataset.source_name(name)].append(name)
    first = dataset[names[0]].summary
    for summary in (dataset[name].summary for name in names):
        if first.names and summary.names and summary.channels != first.channels:
            message = f"has {summary.channels} bands, but {first.names[0]} has {first.channels}. Make them agree."
            problems.append(Problem(summary.names[0], message))
    warnings = [*dataset.source.warnings, *_repeated_images(dataset, names)]
    trains = "train" in names
    return Findings(
        layout=dataset.source.layout,
        classes=classes,
        splits={name: _split_findings(dataset, own, classes) for name, own in parts.items()},
        problems=problems,
        warnings=warnings + (_training_warnings(dataset, classes) if trains else []),
        validation=_validation_remark(dataset) if trains else "",
    )


def problem_list(problems: Sequence[Problem]) -> str:
    return "\n".join([f"Problems in the data ({len(problems)}):", *(f"  {problem}" for problem in problems)])


def require_usable(dataset: Dataset, names: Sequence[str], skip_bad_files: bool) -> Findings:
    """Logs the findings for the named splits. Raises UserError with every problem, unless told to skip them."""
    findings = examine(dataset, names)
    log.info("\n".join(findings.describe()))
    for warning in findings.warnings:
        log.warning(warning)
    if findings.problems and not skip_bad_files:
        advice = "Mend these files, or leave them out with --params_override=task.data.skip_bad_files=true."
        raise UserError(f"{problem_list(findings.problems)}\n{advice}")
    if findings.problems:
        log.warning("Skipping %d bad files. %s", len(findings.problems), problem_list(findings.problems))
    for name in names:
        if name != "test" and not len(dataset[name]):
            raise UserError(f"The {name} split has no usable example. Add some, or check --data.")
    return findings
