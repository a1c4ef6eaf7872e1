"""Search for good settings, as a sweep file describes."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from absl import flags as absl_flags

import official_ext
from official_ext.cli import shared
from official_ext.reporting import sweep_summary

USAGE = "SWEEP.yaml --model_dir=DIR [--data=PATH]"


def define(flags: shared.Flags) -> None:
    text = "The sweep's directory. A sweep that is there goes on. The default is a new one under runs/."
    absl_flags.DEFINE_string("model_dir", None, text, flags)
    shared.define_data(flags)
    shared.define_overrides(flags)
    absl_flags.DEFINE_integer("trials", None, "The number of trials, in place of the file's.", 1, flag_values=flags)
    absl_flags.DEFINE_string("strategy", None, "Each trial's strategy, in place of the file's.", flags)
    absl_flags.DEFINE_integer("workers", None, "Each trial's replicas, in place of the file's.", 1, flag_values=flags)


def _print_trials(summary: sweep_summary.SweepSummary) -> None:
    names = sweep_summary.short_names(list(summary.space))
    rows = [
        [
            trial.number,
            trial.state,
            "-" if trial.score is None else f"{trial.score:.4f}",
            *(sweep_summary.format_setting(trial.settings[key]) if key in trial.settings else "-" for key in names),
        ]
        for trial in summary.ranked()
    ]
    shared.print_table(["trial", "state", summary.metric, *names.values()], rows)


def run(flags: shared.Flags, arguments: Sequence[str]) -> int:
    (sweep,) = shared.expect(arguments, "SWEEP.yaml")
    with shared.only_results_on_stdout():
        result = official_ext.tune(sweep, **shared.keywords(flags))
    _print_trials(result.summary)
    print(f"To train the best settings: {shlex.join(result.summary.train_command(Path(result.model_dir)))}")
    return 0
