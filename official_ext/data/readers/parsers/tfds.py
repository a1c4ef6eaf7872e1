"""TensorFlow Datasets: prepares a data set, whose shards are then read as any TFRecords are."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from official_ext.common import files
from official_ext.common.errors import UserError
from official_ext.common.logs import log
from official_ext.data.cache.decoded import cache_root
from official_ext.data.readers.parsers.tfrecord_files import RecordSet, Shard
from official_ext.data.source import SPLITS, SplitLocation

_FIX = "If you have the data on disk, give its folder to --data; or try --data=demo."


def library() -> Any:
    """The `tensorflow_datasets` module, which is slow to import."""
    import tensorflow_datasets

    return tensorflow_datasets


def _brief(error: Exception) -> str:
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return " ".join([lines[0][:300], *(line.strip() for line in lines[1:] if "Did you mean" in line)])


def _records(builder: Any, split: str) -> RecordSet:
    info = builder.info
    if info.file_format and info.file_format.value != "tfrecord":
        raise UserError(f"{builder.data_dir}: stored as {info.file_format.value}. Prepare it as tfrecord.")
    try:
        parts = info.splits[split].file_instructions
    except (KeyError, ValueError, AssertionError):
        raise UserError(
            f"tfds_split: {info.name} has no split '{split}', or it is empty. Choose from: {', '.join(info.splits)}."
        ) from None
    shards = [Shard(os.fspath(p.filename), p.skip, None if p.take < 0 else p.skip + p.take) for p in parts]
    return RecordSet(shards, info)


def _builder(location: SplitLocation) -> Any:
    try:
        data_dir = os.path.expanduser(location.tfds_data_dir) or None
        return library().builder(location.tfds_name, data_dir=data_dir, try_gcs=False)
    except Exception as error:
        raise UserError(f"tfds_name: '{location.tfds_name}' cannot be loaded ({_brief(error)}). {_FIX}") from None


@contextlib.contextmanager
def _preparing(builder: Any) -> Iterator[None]:
    """Keeps other processes from preparing the data set, which TFDS does not. The lock dies with the process."""
    root = os.fspath(builder.data_dir_root)
    # A bucket has no locks, so there only this machine's processes take turns.
    folder = cache_root() if files.is_remote(root) else Path(root)
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / f".{builder.name}.lock")
    try:
        held = lock.acquire(timeout=0)
    except filelock.Timeout:
        log.info("Waiting for another process to prepare %s in %s", builder.name, root)
        held = lock.acquire()
    with held:
        yield


def prepare(location: SplitLocation, split: str) -> RecordSet:
    """The records of a split; the data set is downloaded first if it has to be."""
    name = location.tfds_name
    if ":" in name and not name.partition(":")[2][:1].isdigit():
        raise UserError(f"tfds_name: '{name}' is a community data set, which is not looked up. {_FIX}")
    if not (builder := _builder(location)).is_prepared():
        try:
            with _preparing(builder):
                if not (builder := _builder(location)).is_prepared():
                    config = library().download.DownloadConfig(try_download_gcs=False)
                    builder.download_and_prepare(download_config=config)
        except Exception as error:  # A builder runs its data set's own code, which may raise anything.
            raise UserError(f"TFDS could not download and prepare '{name}' ({_brief(error)}). {_FIX}") from None
    # A builder reads the splits as it is made, which may have been before another process wrote them.
    return _records(_builder(location), location.tfds_split or split)


def find(folder: str) -> dict[str, RecordSet] | None:
    """The splits of a folder that TFDS prepared."""
    if not all(os.path.isfile(os.path.join(folder, name)) for name in ("dataset_info.json", "features.json")):
        return None
    try:
        builder = library().builder_from_directory(folder)
    except Exception as error:
        raise UserError(f"{folder}: TFDS cannot read it ({_brief(error)}). Prepare it again.") from None
    return {split: _records(builder, split) for split in SPLITS if split in builder.info.splits} or None


def feature(info: Any, kind: str, preferred: tuple[str, ...], besides: str = "") -> str:
    """The name of the feature of a kind, such as `Image`: the first preferred one, or else the only one."""
    wanted = getattr(library().features, kind)
    names = [name for name, value in info.features.items() if isinstance(value, wanted) and name != besides]
    chosen = [name for name in preferred if name in names] or (names if len(names) == 1 else [])
    if not chosen:
        raise UserError(
            f"tfds_name: this job needs a feature such as '{preferred[0]}', but {info.name} has "
            f"{', '.join(info.features.keys())}. Choose another data set."
        )
    return chosen[0]


def class_names(label: Any) -> tuple[str, ...]:
    """A `ClassLabel`'s names. One that stands twice, as ImageNet's `crane` does, gains its index."""
    names: dict[str, None] = {}
    for index, name in enumerate(name.strip() for name in label.names):
        names[f"{name} ({index})" if name in names else name] = None
    return tuple(names)
