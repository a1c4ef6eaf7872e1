"""The files of a sweep, told from a user's, so that a sweep replaces only what it wrote."""

import os
import uuid
from pathlib import Path

from official_ext.common import display, files, manifest
from official_ext.common.errors import UserError
from official_ext.reporting import sweep_summary
from official_ext.reporting.mlflow_logging import LINK
from official_ext.training.run_directory import REPORT
from official_ext.tuning import trial

JOURNAL, DATABASE = "study.journal", "study.db"
IDENTITY, LOCK = ".sweep.id", ".sweep.lock"

_FILES = (sweep_summary.NAME, sweep_summary.BEST, REPORT, JOURNAL, DATABASE, LINK)
_BEST_HEADER = "# The best of the sweep: "


def may_replace_best(folder: Path) -> bool:
    """Whether best.yaml is absent, or as a sweep wrote it. Format 1 has no checksum."""
    path = folder / sweep_summary.BEST
    if not path.is_file():
        return not os.path.lexists(path)
    text = path.read_text(encoding="utf-8", errors="replace")
    return manifest.is_signed(text) or (text.startswith(_BEST_HEADER) and "\nformat_version: 1\n" in text)


def write_best(folder: Path, description: str, config: str) -> None:
    text = _BEST_HEADER + "\n# ".join(description.splitlines()) + "\n" + config
    files.write_text(folder / sweep_summary.BEST, manifest.signed(text))


def _is_sweep(folder: Path) -> bool:
    """By the file that a sweep writes first, or by its summary where a copy left out hidden files."""
    if (folder / IDENTITY).is_file():
        return True
    try:
        sweep_summary.SweepSummary.read(folder)
    except UserError:
        return False
    return True


def _is_from_the_sweep(path: Path) -> bool:
    if path.name == sweep_summary.BEST:
        return may_replace_best(path.parent)
    if path.name == REPORT:
        return manifest.may_replace_report(path)
    if path.name in _FILES:
        return path.is_file()
    # A trial writes its config before any other file that is not hidden.
    return path.is_dir() and (not any(path.glob("[!.]*")) or (path / trial.CONFIG).is_file())


def require_ours(folder: Path) -> None:
    """Refuses a directory in which a sweep would replace or add to someone else's files. It writes nothing."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"--model_dir: {folder} is a file. Give a folder.")
    if (folder / "params.yaml").exists() and (folder / "metadata.json").exists():
        raise UserError(f"--model_dir: {folder} holds a run, not a sweep. Choose another directory.")
    # Listed first, because another process may be starting the sweep.
    paths = [path for path in sorted(folder.glob("*")) if path.name in _FILES or sweep_summary.is_trial(path.name)]
    is_sweep = _is_sweep(folder)
    if names := [path.name for path in paths if not (is_sweep and _is_from_the_sweep(path))]:
        raise UserError(
            f"--model_dir: {folder} holds files that are not as a sweep wrote them, where it would write:"
            f" {display.some_names(names)}. Nothing was changed. Choose another directory, or rename them."
        )


def create(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / LOCK).touch()
    except OSError as error:
        raise UserError(f"--model_dir: {folder} cannot be written: {error.strerror}. Choose another.") from None


def identity(folder: Path) -> str:
    """Tells this directory's trials from those of others that share a database, even after a move. Hold the lock."""
    if not (path := folder / IDENTITY).exists():
        files.write_text(path, uuid.uuid4().hex)
    return path.read_text()


def first_trial_config(folder: Path) -> Path | None:
    return min(folder.glob(f"trial-*/{trial.CONFIG}"), default=None)
