"""Rank a split's labels by how likely they are wrong, and find near-duplicates."""

from collections.abc import Sequence

from absl import flags as absl_flags

import official_ext
from official_ext.cli import shared
from official_ext.common.errors import UserError

USAGE = "RUN --output=DIR [--data=PATH] [--split=NAME]"


def define(flags: shared.Flags) -> None:
    absl_flags.DEFINE_string("output", None, "The folder for suspects.csv, duplicates.csv and the page.", flags)
    shared.define_data(flags)
    absl_flags.DEFINE_string("split", None, "train, validation (the default) or test.", flags)
    absl_flags.DEFINE_integer("top", 60, "How many suspects the page shows; 60 by default.", flag_values=flags)
    text = "Look for the split's images in the other splits. --noduplicates saves reading those."
    absl_flags.DEFINE_bool("duplicates", True, text, flags)
    text = "Replace files in --output that `audit` did not write, or that changed since."
    absl_flags.DEFINE_bool("overwrite", False, text, flags)
    shared.define_checkpoint(flags)
    shared.define_overrides(flags)
    shared.define_json(flags)


def run(flags: shared.Flags, arguments: Sequence[str]) -> int:
    (location,) = shared.expect(arguments, "RUN")
    if not flags.output:
        raise UserError("--output is missing. Name a folder for the results.")
    with shared.only_results_on_stdout():
        result = official_ext.audit(location, **shared.keywords(flags))
    if flags.json:
        shared.print_json(result.as_dict())
    else:
        print(result)
    return 0
