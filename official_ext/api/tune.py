"""`tune`."""

import dataclasses
import os
from pathlib import Path

from official_ext.common import display, files
from official_ext.common.arguments import OverrideLayers, Paths, as_list
from official_ext.common.errors import ReportedError, UserError, import_extra
from official_ext.common.logs import quietly
from official_ext.reporting import sweep_summary
from official_ext.reporting.sweep_summary import BEST, SweepSummary
from official_ext.tasks import catalog
from official_ext.training import run_directory
from official_ext.tuning import directory, sweep_file
from official_ext.tuning.plan import Layers, Plan


@dataclasses.dataclass(frozen=True)
class TuneResult(display.Shown):
    """A finished sweep. `summary.best` is its best trial, and `best_config` the file that trains it again."""

    model_dir: str
    best_config: str
    summary: SweepSummary

    def __repr__(self) -> str:
        summary, best = self.summary, self.summary.best
        names = sweep_summary.short_names(list(summary.space))
        settings = [
            f"{names[key]}={sweep_summary.format_setting(best.settings[key])}"
            for key in names
            if best and key in best.settings
        ]
        score = display.scores({summary.metric.replace("/", " "): best and best.score})
        return f"TuneResult({self.model_dir!r}, {len(summary.trials)} trials, best: {', '.join([*score, *settings])})"

    def picture(self) -> display.Picture:
        """The best trials' scores."""
        best = self.summary.ranked()[: display.MOST_BARS]
        return display.bars(self.summary.metric, {sweep_summary.trial_name(each.number): each.score for each in best})


@quietly()
def tune(
    sweep: files.PathLike,
    *,
    model_dir: files.PathLike | None = None,
    data: files.PathLike | None = None,
    params_override: OverrideLayers = (),
    trials: int | None = None,
    strategy: str | None = None,
    workers: int | None = None,
    imports: Paths = (),
) -> TuneResult:
    """Runs the sweep that a file describes, or goes on with the one in `model_dir`. Each trial is a process.

    Args:
        params_override: Applied after the file's own, and before each trial's settings.
        data, trials, strategy, workers: Stand in for the file's keys of those names.

    Raises:
        UserError: The sweep file, its config or its data is wrong.
        ReportedError: No trial was completed.
    """
    import_extra("optuna", "tune")
    from official_ext.tuning import sweep as runner

    file = sweep_file.read(sweep, {"trials": trials, "strategy": strategy, "workers": workers})
    if model_dir and files.is_remote(model_dir):
        raise UserError("--model_dir: a sweep needs a local directory, or one on a shared file system.")
    if model_dir:
        directory.require_ours(Path(model_dir))
    imported = catalog.register([*file.imports, *as_list(imports)])
    with file.naming_errors():
        layers = Layers.read(file, as_list(params_override), data)
        if model_dir:
            layers = layers.continuing(directory.first_trial_config(Path(model_dir)))
    plan = Plan.checked(file, layers, imported)
    folder = Path(model_dir) if model_dir else run_directory.new_run_path(f"sweep-{plan.base.experiment}")
    summary = runner.run(plan, folder)
    if summary.best is None:
        cause = next((f" Trial {each.number}: {each.message}" for each in summary.trials if each.message), "")
        raise ReportedError(f"No trial was completed, so there is no best.yaml.{cause}")
    return TuneResult(os.fspath(folder), os.fspath(folder / BEST), summary)
