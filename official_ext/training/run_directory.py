"""The files of a run."""

import contextlib
import dataclasses
import datetime
import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from official_ext.common import files, safe_yaml
from official_ext.common.errors import ReportedError, UserError
from official_ext.config import saving

RUNS = Path("runs")
LATEST = "latest"
HELD_OUT, SEEN, OUTCOME, REPORT = "held_out.txt", "seen.npz", "outcome.json", "report.html"
# In each row of metrics.jsonl, beside the metrics.
ROW_KEYS = ("step", "split", "elapsed_s")


@dataclasses.dataclass(frozen=True)
class RunDirectory:
    """A run on this machine's disk. `remote` is where it is copied to, if anywhere."""

    path: Path
    remote: str = ""

    def __str__(self) -> str:
        return self.remote or str(self.path)

    @property
    def params(self) -> Path:
        return self.path / "params.yaml"

    @property
    def metadata(self) -> Path:
        return self.path / "metadata.json"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def log(self) -> Path:
        return self.path / "train.log"

    @property
    def best(self) -> Path:
        return self.path / "best"

    def require_run(self) -> None:
        if not self.params.is_file():
            raise UserError(f"{self}: no run here (no params.yaml, no checkpoint). Give a --model_dir of `train`.")

    def read_metadata(self) -> dict[str, Any]:
        metadata: dict[str, Any] = files.read_json(self.metadata)
        saving.check_format_version(metadata.get("format_version"), self.metadata)
        return metadata

    @contextlib.contextmanager
    def claimed(self, role: str = "trainer") -> Iterator[None]:
        """Makes the directory, and keeps others of that role out. The lock dies with the process."""
        lock = filelock.FileLock(self.path / f".{role}.lock", timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout:
            raise UserError(f"{self} is in use by another {role}. Stop it, or choose another --model_dir.") from None
        except OSError as error:
            raise UserError(
                f"{self} cannot be written: {error.strerror}. Make it writable, or copy it and use the copy"
                " as --model_dir."
            ) from None
        try:
            yield
        finally:
            lock.release()

    def read_metrics(self, split: str | None = None) -> list[dict[str, Any]]:
        """The rows of metrics.jsonl, or one split's, less one that a kill cut short."""
        rows = []
        for line in self.metrics.read_bytes().splitlines() if self.metrics.exists() else ():
            with contextlib.suppress(ValueError):
                rows.append(json.loads(line))
        return [row for row in rows if row["split"] == split] if split else rows

    def append_metrics(self, step: int, split: str, elapsed_s: float, metrics: dict[str, Any]) -> None:
        row = {"step": step, "split": split, "elapsed_s": round(elapsed_s, 3), **metrics}
        with self.writing(self.metrics.name), open(self.metrics, "a+b") as file:
            # A row that a kill or a full disk cut short must not swallow this one.
            is_cut = file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n"
            file.write(b"\n" * bool(is_cut) + _line(row).encode())
            file.flush()
            os.fsync(file.fileno())

    @contextlib.contextmanager
    def writing(self, what: str) -> Iterator[None]:
        """Reports a full or read-only disk in the block as a failure to write `what`."""
        try:
            yield
        except OSError as error:
            raise ReportedError(
                f"{self.path}: {what} cannot be written: {error.strerror or error}. Earlier checkpoints are whole:"
                " free some space or fix the permissions, then run the same command."
            ) from None

    def replace_metrics(self, rows: list[dict[str, Any]]) -> None:
        files.write_text(self.metrics, "".join(map(_line, rows)))


def _line(row: dict[str, Any]) -> str:
    return json.dumps(files.plain(row)) + "\n"


def new_run_path(experiment: str) -> Path:
    """Makes a folder under runs/ that no other run has."""
    stem = f"{experiment.replace('/', '_')}-{datetime.datetime.now():%Y%m%d-%H%M%S}"
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    while True:
        with contextlib.suppress(FileExistsError):
            (path := RUNS / next(names)).mkdir(parents=True)
            return path


def latest_run_path(experiment: str | None = None) -> Path:
    """The run under runs/ that was started or resumed last, of one experiment if that is given."""
    for params in sorted(RUNS.glob("*/params.yaml"), key=lambda path: path.stat().st_mtime_ns, reverse=True):
        with contextlib.suppress(UserError):
            if experiment in (None, safe_yaml.read_mapping(params).get("experiment")):
                return params.parent
    which = f" of {experiment}" if experiment else ""
    raise UserError(f"'{LATEST}': there is no run{which} under {RUNS}/. Give a run's directory, or start a new run.")
