"""The task and the experiment `detect_oriented`. Its defaults are the `cpu` recipe."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf
from official.core import exp_factory, task_factory

from official_ext import config, kinds
from official_ext.config import section, setting
from official_ext.kinds import oriented_boxes
from official_ext.tasks import Example
from official_ext.tasks.detection import experiments
from official_ext.tasks.detection.anchor_free_head import AnchorFreeHead
from official_ext.tasks.detection.config import BoxAugmentationConfig, DetectionTaskConfig
from official_ext.tasks.detection.task import DetectionTask
from official_ext.tasks.oriented import branch, suppression
from official_ext.tasks.oriented.pipeline import FIELD, OrientedPipeline

# A mirror image and a turn show each object at other angles, and an oriented box stays tight.
_TURNS = {"flip_vertical": True, "rotation": 30.0}


@dataclasses.dataclass
class OrientedTaskConfig(DetectionTaskConfig):
    """Detection of boxes at any angle."""

    augmentation: BoxAugmentationConfig = section(lambda: BoxAugmentationConfig(_TURNS))
    oriented_weight: float = setting(3.0, "The factor of the oriented boxes' loss.", minimum=0)


@task_factory.register_task_cls(OrientedTaskConfig)
class OrientedTask(DetectionTask):
    best_metric = "oriented_AP"
    label_kinds = output_kinds = (kinds.Boxes(fields=[FIELD]),)

    def __init__(self, params: OrientedTaskConfig, *args: Any, **kwargs: Any) -> None:
        own = branch.OrientedBranch(FIELD, size=tuple(params.model.input_size[:2]), weight=params.oriented_weight)
        self.branches = (own, *type(self).branches)
        super().__init__(params, *args, **kwargs)

    def object_sizes(self, example: Example) -> Iterable[float]:
        shares = oriented_boxes.areas(example[FIELD.name][~example["is_crowd"]])
        return np.sqrt(shares * math.prod(example["image"].shape[:2])).tolist()

    def build_pipeline(self) -> OrientedPipeline:
        usual = super().build_pipeline()
        parts = {field.name: getattr(usual, field.name) for field in dataclasses.fields(usual) if field.init}
        return OrientedPipeline(**parts, assigns_by_rectangles=type(self._head).assigner is AnchorFreeHead.assigner)

    def suppress(self, corners: tf.Tensor, scores: tf.Tensor, outputs: Any) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
        codes = branch.codes(outputs[FIELD.name], self.grid)
        return suppression.suppress(corners, scores, codes, self.task_config.nms, FIELD.output_name)


@exp_factory.register_config_factory("detect_oriented")
def detect_oriented() -> config.ExperimentConfig:
    """Oriented (rotated) boxes, such as ships from the air: `detect` with a branch for the angle."""
    changes = {
        # Refinement for large objects moves only the sides of an upright box.
        "auto": {"min_steps": 2000, "large_object_side": None},
        # Two oriented boxes on one object overlap less than two upright ones.
        "nms": {"iou_threshold": 0.4, "vote_threshold": 0.55, "candidates": 1500},
    }
    return experiments.like_detect(OrientedTaskConfig(), changes)
