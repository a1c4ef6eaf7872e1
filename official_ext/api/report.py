"""`report`."""

import os
from pathlib import Path

from official_ext.common import files, manifest
from official_ext.common.arguments import Paths, as_list
from official_ext.common.errors import UserError
from official_ext.common.logs import log, quietly
from official_ext.config import locations
from official_ext.reporting import sweep_summary
from official_ext.reporting.report import pages
from official_ext.reporting.report.history import History
from official_ext.tasks import catalog
from official_ext.training import remote, stored_settings, trained
from official_ext.training.run_directory import REPORT, RunDirectory


def _of_run(run: RunDirectory, data: files.PathLike | None) -> str:
    history = History.read(run)
    try:
        config = trained.stored_config(run, unused=[stored_settings.LOSS])
        built = trained.Trained.build(run, locations.with_data(config, data and os.fspath(data)))
    except UserError as error:
        note = f"Left out: the pictures and the model's diagram. {error}"
        log.warning("The report is not whole. %s", note)
        return pages.of_run(history, note=note)
    return pages.of_run(history, built.task, built.model)


def _check_output(path: Path, overwrite: bool) -> Path:
    if path.is_dir() or path.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--output: {path} is not the name of an .html file. Give one, such as {REPORT}.")
    if not (overwrite or manifest.may_replace_report(path)):
        raise UserError(
            f"{path} is not a report that official-ext wrote. Choose another file with --output, or pass --overwrite."
        )
    return path


@quietly()
def report(
    runs: Paths,
    *,
    output: files.PathLike | None = None,
    data: files.PathLike | None = None,
    imports: Paths = (),
    overwrite: bool = False,
) -> Path:
    """Writes the report of one run or sweep, or a comparison of several runs. Returns its path.

    Args:
        output: By default report.html in the run or sweep, or comparison.html in the working directory.
        data: Where a single run's data is now. Without its data, a report has no pictures.
        overwrite: Replace the file even if it is not one of our reports.
    """
    places = list(dict.fromkeys(map(os.fspath, as_list(runs))))
    if not 1 <= len(places) <= pages.MOST_RUNS:
        raise UserError(f"RUN: give 1 to {pages.MOST_RUNS} runs, not {len(places)}.")
    if output and files.is_remote(output):
        raise UserError(f"--output: {output} is not a local file. Write the report here, and copy it there.")
    path = _check_output(Path(output), overwrite) if output else None
    sweeps = [Path(place) for place in places if sweep_summary.is_sweep(Path(place))]
    if sweeps and len(places) > 1:
        raise UserError(f"{sweeps[0]} is a sweep. Give it alone, or name the trials in it that you want to compare.")
    if data and (sweeps or len(places) > 1):
        raise UserError("--data: only the report of a single run reads data. Leave it out.")
    catalog.register(as_list(imports))
    if sweeps:
        path = path or _check_output(sweeps[0] / REPORT, overwrite)
        page = pages.of_sweep(sweeps[0], path)
    elif len(places) > 1:
        path = path or _check_output(Path("comparison.html"), overwrite)
        page = pages.of_comparison([History.read(remote.open_run(place)) for place in places])
    else:
        run = remote.open_run(places[0])
        path = path or _check_output((Path() if run.remote else run.path) / REPORT, overwrite)
        page = _of_run(run, data)
    try:
        files.write_text(path, page)
    except OSError as error:
        raise UserError(f"{path} cannot be written: {error.strerror}. Choose another file with --output.") from None
    return path
