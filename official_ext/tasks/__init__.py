"""Tasks: `base.Task`, then a folder for each kind of job. This is the API for a task of your own.

What needs TensorFlow loads on first use, so that a process which only runs a task's `Pipeline` does without it.
"""

from typing import TYPE_CHECKING

from official_ext.common import lazy
from official_ext.data.order import Draw
from official_ext.data.pipeline import Pipeline, plain_settings
from official_ext.data.source import BadFileError, Example, Item, Request, Source, Split

if TYPE_CHECKING:
    from official_ext.losses import Loss
    from official_ext.tasks.base import Task
    from official_ext.tasks.choosing import Chosen
    from official_ext.tasks.pixels.config import PixelTaskConfig
    from official_ext.tasks.pixels.task import PixelTask
    from official_ext.tasks.transfer import InitCheckpoint

__getattr__ = lazy.attributes(
    __name__,
    {
        "Task": "tasks.base",
        "Chosen": "tasks.choosing",
        "Loss": "losses",
        "PixelTask": "tasks.pixels.task",
        "PixelTaskConfig": "tasks.pixels.config",
        "InitCheckpoint": "tasks.transfer",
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
