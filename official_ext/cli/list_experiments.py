"""List the experiments."""

from collections.abc import Sequence

import official_ext
from official_ext.cli import shared

USAGE = ""


def define(flags: shared.Flags) -> None:
    """It has only the flags of every verb."""


def run(flags: shared.Flags, arguments: Sequence[str]) -> int:
    shared.expect(arguments)
    experiments = official_ext.list_experiments(**shared.keywords(flags))
    width = max(map(len, experiments))
    for name, summary in experiments.items():
        print(f"{name:<{width}}  {summary}".rstrip())
    return 0
