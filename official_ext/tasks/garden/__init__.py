"""All that is particular to tasks written the Model Garden way."""

import sys

from official.core import base_task

from official_ext.config.loading import MODEL_GARDEN
from official_ext.tasks.base.interface import AnyTask
from official_ext.tasks.garden.adapter import GardenTask


def adapt(task: base_task.Task) -> AnyTask:
    """Any task behind the one interface. Only here is it asked whose a task is."""
    if isinstance(task, AnyTask):
        return task
    if MODEL_GARDEN in sys.modules:  # Otherwise it is none of these, and their slow import is spared.
        from official_ext.tasks.garden.image_tasks import Classifier, Detector, RegionDetector, Segmenter

        for family in (Classifier, Segmenter, Detector, RegionDetector):
            if family.knows(task):
                wrapped = family(task)
                return wrapped if wrapped.is_servable else GardenTask(task, wrapped.best_metric)
    return GardenTask(task)
