"""The keys that say where data is."""

import os

from official_ext.common import files
from official_ext.common.errors import UserError
from official_ext.config import schema

DEMO = "demo"


def _absolute(path: str) -> str:
    return path if not path or files.is_remote(path) else os.path.abspath(os.path.expanduser(path))


def input_paths(data: schema.DataConfig) -> list[str]:
    """`input_path` as a list. As in Model Garden, commas divide it, unless the whole of it exists."""
    paths = data.input_path
    if isinstance(paths, str):
        paths = [paths] if os.path.exists(paths) else paths.split(",")
    return [path.strip() for path in paths if path.strip()]


def with_data(config: schema.ExperimentConfig, data: files.PathLike | None) -> schema.ExperimentConfig:
    """Applies `--data`, and makes local paths absolute so that the run can be used from any folder."""
    task = config.task
    if not isinstance(task, schema.TaskConfig):
        if data:
            raise UserError("--data: this task reads its own data. Set task.train_data.input_path instead.")
        return config
    path = os.fspath(data or task.data.path)
    task.data.path = path if path == DEMO else _absolute(path)
    for split in (task.train_data, task.validation_data):
        paths = input_paths(split)
        if (absolute := [_absolute(each) for each in paths]) != paths:
            split.input_path = absolute
    return config
