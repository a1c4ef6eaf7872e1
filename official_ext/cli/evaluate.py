"""Score a run on its validation split, or on other data."""

from collections.abc import Sequence

from absl import flags as absl_flags

import official_ext
from official_ext.cli import shared

USAGE = "RUN [--data=PATH] [--split=NAME] [--json]"

_MOST_CLASSES_IN_A_MATRIX = 12


def define(flags: shared.Flags) -> None:
    shared.define_data(flags)
    absl_flags.DEFINE_string("split", None, "train, validation (the default) or test.", flags)
    shared.define_checkpoint(flags)
    shared.define_overrides(flags)
    shared.define_json(flags)


def run(flags: shared.Flags, arguments: Sequence[str]) -> int:
    (location,) = shared.expect(arguments, "RUN")
    with shared.only_results_on_stdout():
        evaluation = official_ext.evaluate(location, **shared.keywords(flags))
    if flags.json:
        shared.print_json(evaluation.metrics)
        return 0
    shared.print_scores(shown := evaluation.metrics_to_show())
    if len(shown) < len(evaluation.metrics):
        print(f"  --json gives the {len(evaluation.metrics) - len(shown):,} scores of single classes too.")
    matrix, classes = evaluation.details.get("confusion_matrix"), evaluation.details.get("classes")
    if matrix and classes and len(classes) <= _MOST_CLASSES_IN_A_MATRIX:
        print()
        shared.print_table(
            ["truth \\ predicted", *classes],
            [[name, *row] for name, row in zip(classes, matrix, strict=True)],
        )
    return 0
