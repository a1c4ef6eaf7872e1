"""Tasks: `base.Task`, then a folder for each kind of job. This is the API for a task of your own.

What needs TensorFlow loads on first use, so that a process which only runs a task's `Pipeline` does without it.
"""

from typing import TYPE_CHECKING

from official_ext.common import lazy
from official_ext.data.augment.pipeline import Pipeline, plain_settings
from official_ext.data.sampling import Draw
from official_ext.data.source import BadFileError, Example, Item, Request, Source, Split

if TYPE_CHECKING:
    from official_ext.losses import Loss
    from official_ext.tasks.base.auto_settings import Chosen
    from official_ext.tasks.base.init_checkpoint import InitCheckpoint
    from official_ext.tasks.base.task import Task
    from official_ext.tasks.pixels.task import PixelTask, PixelTaskConfig

__getattr__ = lazy.attributes(
    __name__,
    {
        "Task": "tasks.base.task",
        "Chosen": "tasks.base.auto_settings",
        "Loss": "losses",
        "PixelTask": "tasks.pixels.task",
        "PixelTaskConfig": "tasks.pixels.task",
        "InitCheckpoint": "tasks.base.init_checkpoint",
    },
)
__all__ = [
    "BadFileError",
    "Chosen",
    "Draw",
    "Example",
    "InitCheckpoint",
    "Item",
    "Loss",
    "Pipeline",
    "PixelTask",
    "PixelTaskConfig",
    "Request",
    "Source",
    "Split",
    "Task",
    "plain_settings",
]
