"""Runs a sweep's trials, one at a time, until the study has them all."""

import functools
import shlex
import time
from pathlib import Path

from official_ext.common import files
from official_ext.common.errors import UserError
from official_ext.common.logs import log
from official_ext.config import saving
from official_ext.reporting import sweep_summary
from official_ext.reporting.console import format_score
from official_ext.reporting.listeners import only_warning
from official_ext.reporting.mlflow.tracking import tracking_sweep
from official_ext.reporting.report import sweep_page
from official_ext.reporting.sweep_summary import SweepSummary
from official_ext.training.run_directory import RunDirectory
from official_ext.tuning import trial
from official_ext.tuning.plan import Plan
from official_ext.tuning.study import Claim, Study

_POLL_S = 1


def _prepare(folder: Path) -> None:
    if (folder / "params.yaml").exists():
        raise UserError(f"--model_dir: {folder} holds a run, not a sweep. Choose another directory.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / ".sweep.lock").touch()
    except OSError as error:
        raise UserError(f"--model_dir: {folder} cannot be written: {error.strerror}. Choose another.") from None


def _save(plan: Plan, study: Study, folder: Path) -> SweepSummary:
    """Brings sweep.json and best.yaml up to date, so that a sweep that is cut short has them too."""
    with study.lock:
        summary = study.summary()
        summary.write(folder)
        if best := summary.best:
            header = (
                f"# The best of the sweep: trial {best.number}, which scored {format_score(best.score)}.\n"
                f"# {' '.join(shlex.join(summary.train_command(folder)).splitlines())}\n"
            )
            files.write_text(folder / sweep_summary.BEST, header + saving.to_yaml(plan.config(best.settings)))
    return summary


def _train(plan: Plan, study: Study, claim: Claim) -> trial.Ending:
    try:
        config = plan.config(claim.settings)
    except UserError as error:
        return trial.Ending("failed", message=str(error), was_refused=True)
    ending = trial.run_trial(RunDirectory(claim.folder), config, plan.imports, functools.partial(study.report, claim))
    if ending.was_refused:
        plan.check_shared_parts()  # If this raises, the trial stays open, for when the cause is mended.
    return ending


def _run_one(plan: Plan, study: Study, claim: Claim) -> None:
    number, names = claim.trial.number, sweep_summary.short_names(list(claim.settings))
    settings = ", ".join(f"{names[key]} {sweep_summary.format_setting(value)}" for key, value in claim.settings.items())
    verb = "resumes" if (claim.folder / trial.CONFIG).exists() else "starts"
    log.info("Trial %d (%d of %d) %s: %s", number, number + 1, plan.file.trials, verb, settings)
    ending = _train(plan, study, claim)
    study.finish(claim, ending)
    summary = _save(plan, study, claim.folder.parent)
    if ending.message:
        log.warning("Trial %d %s: %s", number, ending.state, ending.message)
    else:
        own = next(each for each in summary.trials if each.number == number)
        mark = " (best so far)" if own == summary.best else ""
        log.info("Trial %d is %s: %s %s%s", number, ending.state, plan.metric, format_score(own.score), mark)


def _run_all(plan: Plan, study: Study) -> None:
    is_waiting = False
    while (claim := study.claim()) or study.open_trials():
        if claim:
            try:
                _run_one(plan, study, claim)
            finally:
                claim.lock.release()
            continue
        # Staying lets this process take over a trial whose own dies, and end with the whole table.
        if not is_waiting:
            log.info("Waiting for the trials that other processes are running.")
        is_waiting = True
        time.sleep(_POLL_S)


def run(plan: Plan, folder: Path) -> SweepSummary:
    """Starts the sweep in `folder`, or goes on with it. However it ends, no trial is left running."""
    _prepare(folder)
    study = Study(plan, folder)
    summary = _save(plan, study, folder)
    described = {"experiment": summary.experiment, "metric": summary.metric, "sampler": summary.sampler}
    with tracking_sweep(plan.base, folder, {**described, **{f"space.{k}": v for k, v in summary.space.items()}}):
        try:
            _run_all(plan, study)
        finally:
            summary = _save(plan, study, folder)
            if plan.base.tracking.report:
                with only_warning("The sweep's report"):
                    files.write_text(folder / "report.html", sweep_page.render(folder))
                    log.info("The report is %s", folder / "report.html")
    return summary
