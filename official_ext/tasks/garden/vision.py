"""Tells whether a task is one of Model Garden's own on images."""

import sys
from typing import Any

from official_ext.config.loading import MODEL_GARDEN
from official_ext.tasks.garden.image_model import ImageModel

# A subclass that replaces one of these may preprocess in ways that the serving modules do not know.
_PIPELINE = ("build_model", "build_inputs", "validation_step")


def image_model_of(task: Any) -> ImageModel | None:
    if MODEL_GARDEN not in sys.modules:  # Then it is none of them, and the slow import is spared.
        return None
    from official_ext.tasks.garden import classification, detection, segmentation

    for family in (classification.Classifier, segmentation.Segmenter, detection.Detector, detection.RegionDetector):
        if all(getattr(type(task), name) is getattr(family.garden_task, name) for name in _PIPELINE):
            return family(task)
    return None
