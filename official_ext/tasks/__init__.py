"""Tasks: `base.Task`, then a folder for each kind of job. This is the API for a task of your own."""

from official_ext.data.order import Draw
from official_ext.data.source import BadFileError, Example, Item, Request, Source, Split
from official_ext.tasks.base import Task
from official_ext.tasks.losses import Loss
from official_ext.tasks.transfer import InitCheckpoint

__all__ = ["BadFileError", "Draw", "Example", "InitCheckpoint", "Item", "Loss", "Request", "Source", "Split", "Task"]
