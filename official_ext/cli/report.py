"""Write the HTML report of a run, of a sweep, or of several runs side by side."""

from collections.abc import Sequence

from absl import flags as absl_flags

import official_ext
from official_ext.cli import shared

USAGE = "RUN... [--output=FILE] [--overwrite]"


def define(flags: shared.Flags) -> None:
    text = "The default is report.html in the run or sweep, or comparison.html here for several runs."
    absl_flags.DEFINE_string("output", None, text, flags)
    absl_flags.DEFINE_string("data", None, "Where the run's data is now, if it has moved.", flags)
    absl_flags.DEFINE_bool("overwrite", False, "Replace the output even if it is not one of our reports.", flags)


def run(flags: shared.Flags, arguments: Sequence[str]) -> int:
    shared.expect(arguments[:1], "RUN")
    with shared.only_results_on_stdout():
        path = official_ext.report(list(arguments), **shared.keywords(flags))
    print(path)
    return 0
