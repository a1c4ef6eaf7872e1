"""Score a run on its validation split, or on other data."""

from collections.abc import Mapping, Sequence
from typing import Any

from absl import flags as absl_flags

import official_ext
from official_ext.cli import shared

USAGE = "RUN [--data=PATH] [--split=NAME] [--min_score=X] [--output=DIR] [--json]"

_MOST_CLASSES_IN_A_MATRIX = 12


def define(flags: shared.Flags) -> None:
    shared.define_data(flags)
    absl_flags.DEFINE_string("split", None, "train, validation (the default) or test.", flags)
    text = "A folder for examples.csv, with each example's result, and scores.json, with the intervals and curves."
    absl_flags.DEFINE_string("output", None, text, flags)
    text = "Replace files in --output that `eval` did not write, or that changed since."
    absl_flags.DEFINE_bool("overwrite", False, text, flags)
    shared.define_min_score(flags)
    shared.define_checkpoint(flags)
    shared.define_overrides(flags)
    shared.define_json(flags)


def _print_matrix(details: Mapping[str, Any]) -> None:
    from official_ext.evaluation import confusion

    matrix, classes = details.get("confusion_matrix"), details.get("classes")
    if matrix and classes and len(classes) <= _MOST_CLASSES_IN_A_MATRIX:
        rows, columns = confusion.labels_of(details, classes)
        print("\n  Boxes at min_score, matched at IoU 0.5:" if rows != columns else "")
        cells = [[name, *row] for name, row in zip(rows, matrix, strict=True)]
        shared.print_table(["truth \\ predicted", *columns], cells)


def run(flags: shared.Flags, arguments: Sequence[str]) -> int:
    (location,) = shared.expect(arguments, "RUN")
    with shared.only_results_on_stdout():
        evaluation = official_ext.evaluate(location, **shared.keywords(flags))
    if flags.json:
        shared.print_json(evaluation.summary())
        return 0
    shared.print_scores(evaluation)
    _print_matrix(evaluation.details)
    return 0
