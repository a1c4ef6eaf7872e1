"""`runs`: finds the runs in a folder, and reads a line's worth of each. This module does not load TensorFlow."""

import dataclasses
import fcntl
import os
import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from official_ext.common import display, files, safe_yaml
from official_ext.common.errors import UserError

MOST_DEPTH = 4
_LOCK = ".trainer.lock"
_STATE = re.compile(r"ckpt-(\d+)\.state\.json")
_UNITS = (("d", 86400), ("h", 3600), ("min", 60), ("s", 1))


@dataclasses.dataclass(frozen=True)
class RunSummary:
    """One run. What its files do not say is empty or None.

    Attributes:
        state: `running`, `finished`, `stopped early`, `stopped`, `interrupted`, `diverged` or `failed`; `killed` if it
            ended with no word; `not started` if it never came to its first step; or `damaged`, as `problem` tells.
        step: Of its newest checkpoint.
        age_s: Seconds since it last wrote anything.
    """

    model_dir: str
    state: str
    age_s: float
    experiment: str = ""
    data: str = ""
    step: int | None = None
    train_steps: int | None = None
    metric: str = ""
    best_score: float | None = None
    problem: str = ""

    def cells(self) -> list[str]:
        is_partway = self.train_steps is not None and self.step != self.train_steps
        state = self.state + f" at {self.step or 0}/{self.train_steps}" * is_partway
        score = "" if self.best_score is None else f"{self.metric} {self.best_score:.4f}"
        unit, seconds = next((each for each in _UNITS if self.age_s >= 2 * each[1]), _UNITS[-1])
        data = self.data.removeprefix(os.path.join(os.getcwd(), ""))
        cells = [self.model_dir, self.experiment, data, state, score, f"{self.age_s // seconds:.0f} {unit}"]
        return [cell or "-" for cell in cells]


class RunList(list[RunSummary]):
    """Runs, the newest last. It prints as a table."""

    def __repr__(self) -> str:
        header = ["run", "experiment", "data", "state", "best score", "age"]
        return display.table([header, *(run.cells() for run in self)]) if self else "No runs."

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """IPython would otherwise print it as any other list."""
        printer.text(repr(self))


def _is_run(names: Sequence[str]) -> bool:
    """An export has params.yaml and metadata.json too, and many a stranger's folder has a metrics.jsonl."""
    has_trained = "metrics.jsonl" in names or any(map(_STATE.fullmatch, names))
    return _LOCK in names or (has_trained and ("params.yaml" in names or "metadata.json" in names))


def _find(folder: Path, depth: int) -> Iterator[Path]:
    try:
        entries = list(os.scandir(folder))
    except OSError:
        return
    if _is_run([entry.name for entry in entries]):
        yield folder
    elif depth:
        for entry in entries:
            if not entry.name.startswith(".") and os.path.isdir(entry):
                # A link may be to a run, but is followed no further: it may lead back here.
                yield from _find(Path(entry), 0 if entry.is_symlink() else depth - 1)


def _is_running(run: Path) -> bool:
    if not (run / _LOCK).is_file():
        return False
    with open(run / _LOCK, "rb") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _file(path: Path) -> Path:
    if not path.is_file():
        raise UserError(f"{path} is missing.")
    return path


def _newest_step(folder: Path) -> int | None:
    return max(
        (int(match[1]) for path in folder.glob("ckpt-*") if (match := _STATE.fullmatch(path.name))), default=None
    )


def _data_of(task: dict[str, Any]) -> str:
    split = task.get("train_data") or {}
    found = (task.get("data") or {}).get("path") or split.get("input_path") or split.get("tfds_name") or ""
    return ",".join(map(str, found)) if isinstance(found, list) else str(found)


def _read(run: Path, facts: dict[str, Any]) -> None:
    """Fills in `facts`, as far as the files allow."""
    is_running, step = _is_running(run), _newest_step(run)
    if step is None and not (run / "params.yaml").exists():
        facts["state"] = "running" if is_running else "not started"
        return
    params = safe_yaml.read_mapping(_file(run / "params.yaml"))
    facts.update(experiment=str(params["experiment"]), data=_data_of(params["task"]))
    facts.update(step=step, train_steps=int(files.read_json(_file(run / "metadata.json"))["train_steps"]))
    if is_running:
        facts["state"] = "running"
    elif (run / "outcome.json").is_file():
        facts["state"] = files.read_json(run / "outcome.json")["outcome"].replace("_", " ")
    else:
        facts["state"] = "finished" if step == facts["train_steps"] else "killed"
    if (best := _newest_step(run / "best")) is not None:
        board = files.read_json(_file(run / "best" / f"ckpt-{best}.state.json"))["state"]["scoreboard"]
        facts.update(metric=str(board["metric"]), best_score=float(board["best_score"]))


def _summary(run: Path) -> RunSummary:
    facts: dict[str, Any] = {}
    try:
        _read(run, facts)
    except (UserError, OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        # A run that is going replaces its best checkpoint at any moment.
        if facts.get("state") != "running":
            problem = str(error) if isinstance(error, UserError | OSError) else f"{run} has a broken file: {error!r}"
            facts.update(state="damaged", problem=display.printable(problem))
    own = [run / name for name in ("params.yaml", "metrics.jsonl", "train.log") if os.path.exists(run / name)]
    written = max(path.stat().st_mtime for path in own or [run])
    return RunSummary(str(run), age_s=max(0.0, time.time() - written), **facts)


def list_runs(folder: files.PathLike | None = None) -> RunList:
    """The runs in a folder or up to four levels below it, the newest last. A damaged run is listed as such.

    Args:
        folder: By default runs/, which need not exist yet.
    """
    if folder is not None and not os.path.isdir(os.path.expanduser(folder)):
        raise UserError(f"{folder} is not a folder on this machine. Give the one that holds the runs.")
    runs = _find(Path("runs" if folder is None else folder).expanduser(), MOST_DEPTH)
    return RunList(sorted(map(_summary, runs), key=lambda run: -run.age_s))
