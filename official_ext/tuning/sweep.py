"""Runs a sweep's trials, one at a time, until the study has them all."""

import functools
import shlex
import time
from pathlib import Path

from official_ext.common import files, manifest
from official_ext.common.errors import ReportedError, UserError
from official_ext.common.logs import log
from official_ext.config import saving
from official_ext.reporting import sweep_summary
from official_ext.reporting.console import format_score
from official_ext.reporting.listeners import only_warning
from official_ext.reporting.mlflow_logging import tracking_sweep
from official_ext.reporting.report import pages
from official_ext.reporting.sweep_summary import SweepSummary
from official_ext.training.run_directory import REPORT, RunDirectory
from official_ext.tuning import directory, trial
from official_ext.tuning.plan import Plan
from official_ext.tuning.study import Claim, Study

_POLL_S = 1


def _save(plan: Plan, study: Study, folder: Path) -> SweepSummary:
    """Brings sweep.json and best.yaml up to date, so that a sweep that is cut short has them too."""
    with study.locked():
        summary = study.summary()
        summary.write(folder)
        if not directory.may_replace_best(folder):
            log.warning("%s was edited, so it is not updated. Rename it.", folder / sweep_summary.BEST)
        elif best := summary.best:
            command = " ".join(shlex.join(summary.train_command(folder)).splitlines())
            description = f"trial {best.number}, which scored {format_score(best.score)}.\n{command}"
            directory.write_best(folder, description, saving.to_yaml(plan.config(best.settings)))
    return summary


def _write_report(folder: Path) -> None:
    path = folder / REPORT
    with only_warning("The sweep's report"):
        if not manifest.may_replace_report(path):
            raise FileExistsError(f"{path} is not a report of ours")
        files.write_text(path, pages.of_sweep(folder))
        log.info("The report is %s", path)


def _train(plan: Plan, study: Study, claim: Claim) -> trial.Ending:
    try:
        config = plan.config(claim.settings)
    except UserError as error:
        return trial.Ending("failed", message=str(error), was_refused=True)
    ending = trial.run_trial(RunDirectory(claim.folder), config, plan.imports, functools.partial(study.report, claim))
    # If either raises, the trial stays open, for when the cause is fixed.
    if ending.state == "failed":
        trial.require_free_space(claim.folder, ending.message)
    if ending.was_refused:
        plan.check_shared_parts()
    return ending


def _run_one(plan: Plan, study: Study, claim: Claim) -> None:
    number, names = claim.trial.number, sweep_summary.short_names(list(claim.settings))
    settings = ", ".join(f"{names[key]} {sweep_summary.format_setting(value)}" for key, value in claim.settings.items())
    verb = "resumes" if (claim.folder / trial.CONFIG).exists() else "starts"
    log.info("Trial %d (%d of %d) %s: %s", number, number + 1, max(number + 1, plan.most_trials), verb, settings)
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


def _run(plan: Plan, folder: Path) -> SweepSummary:
    study = Study(plan, folder)
    summary = _save(plan, study, folder)
    described = {"experiment": summary.experiment, "metric": summary.metric, "sampler": summary.sampler}
    with tracking_sweep(plan.base, folder, {**described, **{f"space.{k}": v for k, v in summary.space.items()}}):
        try:
            _run_all(plan, study)
        finally:
            summary = _save(plan, study, folder)
            if plan.base.tracking.report:
                _write_report(folder)
    return summary


def run(plan: Plan, folder: Path) -> SweepSummary:
    """Starts the sweep in `folder`, or goes on with it. However it ends, no trial is left running."""
    directory.create(folder)
    try:
        return _run(plan, folder)
    except OSError as error:
        if error.errno not in files.NO_SPACE:
            raise
        raise ReportedError(
            f"{folder} cannot be written: {error.strerror}. No trial is lost: free some space, then run the same"
            " command."
        ) from None
