"""Read a data set, say what is in it, and list every problem."""

from collections.abc import Sequence

import official_ext
from official_ext.cli import shared
from official_ext.common.errors import UserError
from official_ext.common.logs import log

USAGE = "--experiment=NAME --data=PATH [--json]"

_MOST_CLASS_ROWS = 100


def define(flags: shared.Flags) -> None:
    shared.define_experiment(flags)
    shared.define_short_flags(flags)
    shared.define_json(flags)


def run(flags: shared.Flags, arguments: Sequence[str]) -> int:
    shared.expect(arguments)
    with shared.only_results_on_stdout():
        from official_ext.data.checks import problem_list

        findings = official_ext.check(**shared.keywords(flags))
    if flags.json:
        shared.print_json(findings.as_dict())
    else:
        print("\n".join(findings.describe()))
        if shown := findings.classes[:_MOST_CLASS_ROWS]:
            columns = {name: split.class_counts for name, split in findings.splits.items()}
            shared.print_table(
                ["class", *columns],
                [[name, *(counts[name] for counts in columns.values())] for name in shown],
            )
    for warning in findings.warnings:
        log.warning(warning)
    if findings.problems:
        raise UserError(problem_list(findings.problems))
    log.info("No problems found.")
    return 0
