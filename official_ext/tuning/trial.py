"""One trial's process: an ordinary `train`, watched through its run directory."""

import contextlib
import dataclasses
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock

from official_ext.common import files
from official_ext.common.errors import UserError
from official_ext.common.logs import progress_bar
from official_ext.config import ExperimentConfig, saving
from official_ext.reporting import mlflow_logging
from official_ext.training.run_directory import RunDirectory
from official_ext.tuning import watchdog

CONFIG, CONSOLE = "trial.yaml", "console.log"

_PROBE_BYTES = 1 << 16
_POLL_S = 0.25
_TAIL_BYTES = 8000
_LONGEST_MESSAGE = 600

Scores = list[float | None]


@dataclasses.dataclass(frozen=True)
class Ending:
    """How a trial ended. `state` is as in TrialSummary; `was_refused` says that its status was 2."""

    state: str
    scores: Scores = dataclasses.field(default_factory=list)
    seconds: float | None = None
    message: str = ""
    was_refused: bool = False


def command(run: RunDirectory, imports: Sequence[str]) -> list[str]:
    flags = [f"--config_file={run.path / CONFIG}", f"--model_dir={run.path}", *(f"--import={name}" for name in imports)]
    return [sys.executable, "-m", "official_ext.cli", "train", *flags]


def _wait_until_free(run: RunDirectory) -> None:
    """The trainer of a sweep that was just killed may still be saving."""
    deadline = time.monotonic() + watchdog.GRACE_S + 5
    while time.monotonic() < deadline:
        with contextlib.suppress(UserError), run.claimed():
            return
        time.sleep(_POLL_S)


@contextlib.contextmanager
def _started(run: RunDirectory, config: ExperimentConfig, imports: Sequence[str]) -> Iterator[subprocess.Popen[bytes]]:
    """Leaving the block stops the process, if it still runs, and waits for it."""
    _wait_until_free(run)
    files.write_text(run.path / CONFIG, saving.to_yaml(config))
    # Credentials travel in the environment: not in a file, nor on a command line.
    uri = mlflow_logging.tracking_uri(config)
    environment = {**os.environ, **({mlflow_logging.URI_VARIABLE: uri} if uri else {})}
    with (
        open(run.path / CONSOLE, "wb") as console,
        subprocess.Popen(
            [sys.executable, "-m", watchdog.__name__, *command(run, imports)],
            stdin=subprocess.PIPE,
            stdout=console,
            stderr=subprocess.STDOUT,
            env=environment,
            start_new_session=True,
        ) as process,
    ):
        try:
            yield process
        finally:
            assert process.stdin is not None
            process.stdin.close()
            process.wait()


def _last_error(console: Path, status: int) -> str:
    with open(console, "rb") as file:
        tail = "\n" + files.read_tail(file, _TAIL_BYTES).decode(errors="replace")
    _, found, message = tail.rpartition("\nerror: ")
    if not found or status > 128:
        return f"It was ended by signal {status - 128}." if status > 128 else f"It ended with status {status}."
    if "Traceback (most recent call last)" in message:
        message = message.strip().splitlines()[-1]
    return " ".join(message.split())[:_LONGEST_MESSAGE]


def require_free_space(folder: Path, message: str) -> None:
    """Raises OSError if a trial failed for lack of space, which is no fault of its settings."""
    if code := files.no_space_code(message):
        raise OSError(code, os.strerror(code))
    # On a disk that is still full, the trial could not even write its message.
    with tempfile.TemporaryFile(dir=folder) as probe:
        probe.write(os.urandom(_PROBE_BYTES))
        probe.flush()
        os.fsync(probe.fileno())


class _Watcher:
    """Follows metrics.jsonl, reading it only when it has changed."""

    def __init__(self, run: RunDirectory, metric: str) -> None:
        self._run, self._metric, self._size = run, metric, -1
        self.rows: list[dict[str, Any]] = []
        self.total_steps: int | None = None

    def poll(self) -> bool:
        """Returns whether the file has changed."""
        if not (self._run.metrics.exists() and self._run.metadata.exists()):
            return False
        size, self._size = self._size, self._run.metrics.stat().st_size
        if size == self._size:
            return False
        self.rows = self._run.read_metrics()
        self.total_steps = self.total_steps or self._run.read_metadata()["train_steps"]
        return True

    @property
    def step(self) -> int:
        return max((row["step"] for row in self.rows), default=0)

    @property
    def scores(self) -> Scores:
        return [row.get(self._metric) for row in self.rows if row["split"] == "validation"]


def run_trial(
    run: RunDirectory, config: ExperimentConfig, imports: Sequence[str], should_prune: Callable[[Scores], bool]
) -> Ending:
    """Trains or resumes a trial. `should_prune` gets the scores so far, whenever there is a new one."""
    watcher, reported, is_pruned = _Watcher(run, config.trainer.best_checkpoint_eval_metric), 0, False
    with _started(run, config, imports) as process, progress_bar(run.path.name, "step") as bar:
        while not is_pruned and process.poll() is None:
            time.sleep(_POLL_S)
            if not watcher.poll():
                continue
            bar.total = watcher.total_steps
            bar.update(watcher.step - bar.n)
            # Stopping a trial at its last step would save nothing.
            if len(watcher.scores) > reported and watcher.step < (watcher.total_steps or 0):
                reported, is_pruned = len(watcher.scores), should_prune(watcher.scores)
    watcher.poll()
    scores, seconds = watcher.scores, max((row["elapsed_s"] for row in watcher.rows), default=None)
    if process.returncode == 0:
        if any(score is not None for score in scores):
            return Ending("complete", scores, seconds)
        return Ending("failed", scores, seconds, "Its score was undefined at every validation.")
    if is_pruned:
        return Ending("pruned", scores, seconds)
    message = _last_error(run.path / CONSOLE, process.returncode)
    state = "diverged" if "training diverged" in message else "failed"
    return Ending(state, scores, seconds, message, was_refused=process.returncode == UserError.exit_status)


def lock_of(folder: Path) -> filelock.BaseFileLock:
    """Held by the sweep process that is running the trial in `folder`. It dies with that process."""
    return filelock.FileLock(folder.with_name(f".{folder.name}.lock"), timeout=0)
