"""List the runs in a folder, with their state and best score."""

import dataclasses
from collections.abc import Sequence

import official_ext
from official_ext.cli import shared
from official_ext.common.logs import log

USAGE = "[DIR] [--json]"


def define(flags: shared.Flags) -> None:
    shared.define_json(flags)


def run(flags: shared.Flags, arguments: Sequence[str]) -> int:
    shared.expect(arguments[1:])
    if flags["import"].value:
        log.warning("--import has no effect on runs.")
    runs = official_ext.list_runs(*arguments)
    if flags.json:
        shared.print_json({"runs": [dataclasses.asdict(each) for each in runs]})
    else:
        print(runs or f"No runs in {arguments[0] if arguments else 'runs/'}.")
    for each in runs:
        if each.problem:
            log.warning("%s", each.problem)
    return 0
