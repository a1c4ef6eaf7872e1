"""Search for good settings, as a sweep file describes."""

from collections.abc import Sequence

from absl import flags as absl_flags

import official_ext
from official_ext.cli import shared

USAGE = "SWEEP.yaml --model_dir=DIR [--data=PATH]"


def define(flags: shared.Flags) -> None:
    absl_flags.DEFINE_string("model_dir", None, "The sweep's directory. A sweep that is there goes on.", flags)
    shared.define_data(flags)
    shared.define_overrides(flags)


def run(flags: shared.Flags, arguments: Sequence[str]) -> int:
    (sweep,) = shared.expect(arguments, "SWEEP.yaml")
    official_ext.tune(sweep, **shared.keywords(flags))
    return 0
