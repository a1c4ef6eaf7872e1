"""Test this machine: its libraries and devices, and a tiny training on them."""

import textwrap
from collections.abc import Sequence

import official_ext
from official_ext.cli import shared
from official_ext.common.logs import log
from official_ext.diagnosis.checks import Check

USAGE = "[--json]"

_STATUS_WIDTH, _NAME_WIDTH = 9, 28


def define(flags: shared.Flags) -> None:
    shared.define_json(flags)


def _show(check: Check) -> None:
    text = check.detail + (f"\nFix: {check.fix}" if check.fix else "")
    indented = textwrap.indent(text, " " * (_STATUS_WIDTH + _NAME_WIDTH)).lstrip()
    print(f"{check.status:<{_STATUS_WIDTH}}{check.name:<{_NAME_WIDTH}}{indented}", flush=True)


def run(flags: shared.Flags, arguments: Sequence[str]) -> int:
    shared.expect(arguments)
    if flags["import"].value:
        log.warning("--import has no effect on doctor. To try a task of your own, use `train --dry_run`.")
    log.info("Testing this machine, which takes about a minute.")
    diagnosis = official_ext.doctor() if flags.json else official_ext.doctor(on_check=_show)
    if flags.json:
        shared.print_json(diagnosis.as_dict())
    if failed := [check.name for check in diagnosis.checks if check.status == "failed"]:
        log.error("Failed: %s.", ", ".join(failed))
        return 1
    log.info("This machine can train, resume and export.")
    return 0
