"""The keys that say where data is."""

import os
import re

from official_ext.common import files
from official_ext.common.errors import UserError
from official_ext.config import keys, schema
from official_ext.config.loading import MODEL_GARDEN

DEMO = "demo"

# Keys of a task, at any depth, that hold one path.
_PATH_KEYS = ("annotation_file", "cache_dir", "init_checkpoint", "pretrained", "teacher", "tfds_data_dir", "unlabelled")


def _absolute(path: str) -> str:
    return path if not path or files.is_remote(path) else os.path.abspath(os.path.expanduser(path))


def _absolute_patterns(patterns: str) -> str:
    """Model Garden's `input_path`: globs, divided by commas. It cannot name a folder with such characters."""
    if re.search(r"[,*?\[]", os.getcwd()):
        return patterns
    return ",".join(_absolute(pattern.strip()) for pattern in patterns.split(","))


def _is_path_key(key: str) -> bool:
    return key.startswith("task.") and key.rpartition(".")[2] in _PATH_KEYS


def _is_local_weights(name: str) -> bool:
    """`pretrained` may also name a repository, as in `timm/resnet18.a1_in1k`."""
    return name.startswith((".", "~")) or name.endswith(".safetensors") or os.path.exists(name)


def is_same_place(key: str, stored: object, given: object) -> bool:
    """Whether a path in a stored config and the one given now mean the same file or folder.

    Runs of format 1 stored paths as they were typed. And a project's folder may have moved as a whole.
    """
    if key.endswith(".input_path") and isinstance(stored, str):
        return _absolute_patterns(stored) == given
    if not (_is_path_key(key) and stored and given and isinstance(stored, str) and isinstance(given, str)):
        return False
    has_moved = os.path.isabs(stored) and not (os.path.exists(stored) or os.path.exists(f"{stored}.index"))
    before, now = _absolute(stored), _absolute(given)
    return before == now or (has_moved and os.path.basename(before) == os.path.basename(now))


def input_paths(data: schema.DataConfig) -> list[str]:
    """`input_path` as a list. As in Model Garden, commas divide it, unless the whole of it exists."""
    paths = data.input_path
    if isinstance(paths, str):
        paths = [paths] if os.path.exists(paths) else paths.split(",")
    return [path.strip() for path in paths if path.strip()]


def of_data(task: schema.TaskConfig) -> str:
    """The data, as messages name it."""
    return next(filter(None, [task.data.path, *input_paths(task.train_data), task.train_data.tfds_name]), "The data")


def with_data(config: schema.ExperimentConfig, data: files.PathLike | None) -> schema.ExperimentConfig:
    """Applies `--data`, and makes local paths absolute so that the run can be used from any folder."""
    task = config.task
    for key, value in keys.flatten(task.as_dict(), "task.").items():
        parent, _, name = key.rpartition(".")
        if _is_path_key(key) and isinstance(value, str) and (name != "pretrained" or _is_local_weights(value)):
            setattr(keys.lookup(config, parent), name, _absolute(value))
    if not isinstance(task, schema.TaskConfig):
        if data:
            raise UserError("--data: this task reads its own data. Set task.train_data.input_path instead.")
        if type(task).__module__.startswith(MODEL_GARDEN):
            for own in (task.train_data, task.validation_data):
                if isinstance(own.input_path, str):
                    own.input_path = _absolute_patterns(own.input_path)
        return config
    path = os.fspath(data or task.data.path)
    task.data.path = path if path == DEMO else _absolute(path)
    for split in (task.train_data, task.validation_data):
        paths = input_paths(split)
        if (absolute := [_absolute(each) for each in paths]) != paths:
            split.input_path = absolute
    return config
