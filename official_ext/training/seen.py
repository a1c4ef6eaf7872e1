"""Finds the record of what a stored run learned from. Runs of formats 1 and 2 have none, so theirs is worked out."""

import collections
import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from official_ext.common import files
from official_ext.common.errors import UserError
from official_ext.common.logs import log
from official_ext.config import ExperimentConfig, TaskConfig, loading, locations
from official_ext.data import fingerprint
from official_ext.data.dataset import Dataset
from official_ext.data.splits.record import History, Record, tail
from official_ext.tasks.base import init_checkpoint
from official_ext.training import foreign_files, models, remote, stored_settings
from official_ext.training.run_directory import HELD_OUT, SEEN, RunDirectory

# Data in another place is taken for an old run's if it has this share of the run's held-out files, by their names.
_MOST_NAMES = 0.8


def own_history(run: RunDirectory, config: ExperimentConfig) -> History:
    """For scoring or resuming `run` on the data of `config`."""
    return History(functools.cache(functools.partial(_of_run, run, config, ())), is_own=True)


def inherited(config: ExperimentConfig, later: Sequence[str] = (), data: ExperimentConfig | None = None) -> Record:
    """What the teacher and the starting weights of `config` had learned from. Weights with no run tell nothing."""
    if not isinstance(task := config.task, TaskConfig):
        return Record()
    start = task.init_checkpoint and init_checkpoint.run_folder(task.init_checkpoint)
    taught, started = (_of_folder(folder, later, data or config) for folder in (task.distillation.teacher, start))
    return taught.joined(started)


def _of_folder(folder: str | None, later: Sequence[str], config: ExperimentConfig) -> Record:
    if not folder or folder in later:
        return Record()
    if files.is_remote(folder) and tf.io.gfile.exists(path := os.path.join(folder, SEEN)):
        with tf.io.gfile.GFile(path, "rb") as file:
            return Record.from_bytes(file.read(), path)
    run = remote.open_run(folder) if files.is_remote(folder) else RunDirectory(Path(folder))
    return _of_run(run, config, [*later, folder]) if foreign_files.is_run(run) else Record()


def _of_run(run: RunDirectory, config: ExperimentConfig, later: Sequence[str]) -> Record:
    """`later` are the runs that led here, each starting from the next."""
    if (path := run.path / SEEN).exists():
        return Record.from_bytes(path.read_bytes(), path)
    metadata = run.read_metadata()
    if "data_fingerprint" not in metadata:  # Its task read its own data.
        return Record()
    cause = "its data is no longer where it was"
    for is_moved in (False, True):
        try:
            if dataset := _old_data(run, metadata, config, is_moved, later):
                return dataset.division.record_to_store()
        except UserError as error:
            cause = cause if is_moved else str(error)
    log.warning(
        "%s has no record of the images that it learned from, and they cannot be found: %s. Scores are too high"
        " if this data has any of them.",
        run,
        cause.rstrip("."),
    )
    return Record()


def _old_data(
    run: RunDirectory, metadata: dict[str, Any], now: ExperimentConfig, is_moved: bool, later: Sequence[str]
) -> Dataset | None:
    """The run's data as the run divided it: where it was, or else where the data of `now` is."""
    stored = stored_settings.without(run, stored_settings.absent_parts(run, [stored_settings.LOSS]))
    cache = {f"task.data.{key}": getattr(now.task.data, key) for key in ("cache_dir", "cache_limit_gb")}
    config = loading.build_config(None, [stored], [{**cache, "gin": []}])
    before, given = locations.of_data(config.task), locations.of_data(now.task)
    if is_moved and (before == given or not now.task.data.path):
        return None
    # A run may be a stranger's, so it does not decide what is fetched.
    if not is_moved and before != given and not (before == locations.DEMO or os.path.exists(before.split("*")[0])):
        return None
    config = locations.with_data(config, now.task.data.path if is_moved else None)
    dataset = models.make_task(config).for_stored_run(metadata).dataset
    if dataset is None or "train" not in dataset.splits:
        return None
    dataset.divide(history=History(functools.cache(functools.partial(_earlier, config, later, now))))
    share = metadata["data"]["holdout"]
    name = "validation" if share else "train"
    if name in dataset.splits and fingerprint.is_unchanged(dataset[name].summary.fingerprint, metadata, name):
        return dataset
    if not (share and (run.path / HELD_OUT).exists()):
        return None if is_moved else dataset
    listed = list(filter(None, (run.path / HELD_OUT).read_text(encoding="utf-8").split("\n")))
    names = dataset.division.inventories["train"].names
    found = _find_again(listed, names)
    count = metadata["data"]["splits"]["train"]["num_examples"]
    if not found or (is_moved and min(len(found) / len(listed), len(names) / count) < _MOST_NAMES):
        return None
    # Which of the other files were there at the time is not known, so all count as learned from.
    dataset.divide(named_share=found)
    return dataset


def _earlier(config: ExperimentConfig, later: Sequence[str], now: ExperimentConfig) -> Record:
    try:
        return inherited(config, later, now)
    except UserError as error:
        log.warning("What an earlier run's starting weights had learned from is not known. %s", error)
        return Record()


def _find_again(listed: Sequence[str], names: Sequence[str]) -> set[str]:
    """The `names` that the listed files have now: after a move of the whole folder, or into another class's."""
    found = set(listed) & set(names)
    lost = [name for name in listed if name not in found]
    for depth in (3, 2, 1):
        by_tail = collections.defaultdict(list)
        for name in names:
            by_tail[tail(name, depth)].append(name)
        # Where folders repeat each other's file names, a name says nothing of the picture.
        if len(by_tail) == len(names):
            found.update(name for old in lost for name in by_tail.get(tail(old, depth), ()))
    return found
