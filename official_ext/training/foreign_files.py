"""Tells a run's files from a user's, so that training replaces only what it wrote.

They are known by their content. A manifest of digests cannot list a log that grows, and stored runs have none.
"""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from official_ext.common import display, files
from official_ext.common.errors import UserError
from official_ext.training import checkpoints
from official_ext.training.run_directory import HELD_OUT, OUTCOME, REPORT, SEEN, RunDirectory

_FOLDERS = ("best", "train", "validation")
_FILES = (
    "metadata.json",
    "params.yaml",
    "metrics.jsonl",
    "train.log",
    "mlflow.json",
    OUTCOME,
    HELD_OUT,
    SEEN,
    checkpoints.POINTER,
)
_LARGEST_BYTES = 1 << 26


def is_reserved(name: str) -> bool:
    """Whether a run may write to this name, at the top of its directory."""
    return name in _FILES or name in _FOLDERS or checkpoints.is_checkpoint_file(name)


def _content(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with open(path, "rb") as file:
        return file.read(_LARGEST_BYTES)


def is_run(run: RunDirectory) -> bool:
    """Whether `train` wrote the directory's metadata.json, which is the first file that it writes after its log."""
    metadata = files.json_object(_content(run.metadata))
    versions = metadata.get("versions")
    return isinstance(versions, dict) and "official-ext" in versions and "export_format" not in metadata


def _is_empty(path: Path) -> bool:
    if path.name in _FOLDERS:
        return path.is_dir() and not any(path.iterdir())
    return path.is_file() and not path.is_symlink() and not path.stat().st_size


def _is_from_a_first_attempt(path: Path) -> bool:
    """What an attempt that ended before it wrote metadata.json leaves. Format 1 listed the held-out share earlier."""
    was_claimed = any(path.with_name(f".{role}.lock").exists() for role in ("trainer", "evaluator"))
    is_early_list = path.name == HELD_OUT and _is_empty(path.with_name("metrics.jsonl"))
    return was_claimed and path.is_file() and (path.name == "train.log" or is_early_list)


def _is_from_the_run(path: Path) -> bool:
    match path.name:
        case "best" | "train" | "validation":
            return path.is_dir()
        case "params.yaml":
            return bool(re.search(rb"^format_version:", _content(path), re.MULTILINE))
        case "outcome.json":
            return {"outcome", "step"} <= files.json_object(_content(path)).keys()
        case "mlflow.json":
            return {"run_id", "sent"} <= files.json_object(_content(path)).keys()
        case checkpoints.POINTER:
            return checkpoints.is_our_pointer(_content(path))
        case name:
            # Whether a stray checkpoint is in the way depends on the steps that are left: see `require_free_steps`.
            return path.is_file() or checkpoints.is_checkpoint_file(name)


def refuse(run: RunDirectory, names: Sequence[str]) -> NoReturn:
    has_checkpoint = any(name.endswith(".index") for name in names)
    advice = " --init can start a new run from a TensorFlow checkpoint." * has_checkpoint
    raise UserError(
        f"{run} holds files that no official-ext run wrote, where training would write: {display.some_names(names)}."
        f" Nothing was changed. Choose another --model_dir, or move them away.{advice}"
    )


def require_ours(run: RunDirectory) -> None:
    """Refuses a directory in which training would replace or add to someone else's files. It writes nothing."""
    if run.path.exists() and not run.path.is_dir():
        raise UserError(f"--model_dir: {run} is a file. Give a folder.")
    # Listed before `is_run` is asked, because a trainer beside an evaluator may be starting the run.
    paths = [path for path in sorted(run.path.glob("*")) if is_reserved(path.name)]
    if os.path.lexists(pointer := run.best / checkpoints.POINTER):
        paths.append(pointer)
    is_ours = _is_from_the_run if is_run(run) else _is_from_a_first_attempt
    if foreign := [path for path in paths if not (_is_empty(path) or is_ours(path))]:
        if run.metadata in foreign and checkpoints.Checkpoints(run.path).steps():
            run.read_metadata()  # A run whose metadata.json is damaged gets that message.
        refuse(run, [str(path.relative_to(run.path)) for path in foreign])


def remove_leftovers(run: RunDirectory, in_best: bool) -> None:
    """Deletes what a killed trainer left, and not what an export or an evaluator may be writing beside this one."""
    for name in (*_FILES, REPORT):
        files.remove_partials(run.path, name)
    for folder in (run.path, run.best) if in_best else (run.path,):
        checkpoints.Checkpoints(folder).remove_leftovers()


def require_free_steps(run: RunDirectory, steps: range) -> None:
    """Refuses to train towards a step for which someone has put a checkpoint of their own into the run."""
    folders = (checkpoints.Checkpoints(run.path), checkpoints.Checkpoints(run.best))
    foreign = [path for folder in folders for step, path in folder.foreign_files() if step in steps]
    if foreign:
        refuse(run, [str(path.relative_to(run.path)) for path in foreign])
