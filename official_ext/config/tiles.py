"""Makes the model's input follow `task.tile_size`, so that tiles are not shrunk."""

from collections.abc import Collection

from official_ext.config import auto, schema

SIZE, OVERLAP = auto.TILE_SIZE, "task.tile_overlap"


def input_size(task: schema.TaskConfig) -> list[int]:
    """The square nearest to a tile that the model takes."""
    assert task.tile_size
    return [max(1, round(task.tile_size / task.auto.side_multiple)) * task.auto.side_multiple] * 2


def fit_input(config: schema.ExperimentConfig, given: Collection[str]) -> None:
    """`given` are the keys that the user set, or a stored run did. An input size among them is kept."""
    task = config.task
    if not (isinstance(task, schema.TaskConfig) and task.tile_size and task.model.input_size):
        return
    if SIZE in given and auto.INPUT_SIZE not in (*given, *task.auto.keys):
        task.auto.keys = [auto.INPUT_SIZE, *task.auto.keys]
    if auto.INPUT_SIZE in task.auto.keys:
        task.model.input_size = input_size(task)
