"""The keypoint experiment. Its defaults are the `cpu` recipe; the others are in official_ext/recipes/."""

from official.core import exp_factory

from official_ext import config
from official_ext.tasks.detection.experiments import like_detect
from official_ext.tasks.keypoints.task import FROM_DATA, KeypointTaskConfig


@exp_factory.register_config_factory("detect_keypoints")
def detect_keypoints() -> config.ExperimentConfig:
    """Pose estimation on your own keypoints: `detect`, with a heatmap for each named point."""
    changes = {
        # Such data sets are small, so the budget goes to more views. The points of a large body need its pixels.
        "auto": {"max_views": 8, "min_steps": 1800, "large_object_side": None},
        "augmentation": {"mosaic": 0.5},  # A mosaic cuts a body from its context.
    }
    experiment = like_detect(KeypointTaskConfig(), changes)
    experiment.task.auto.keys = [*experiment.task.auto.keys, *FROM_DATA]
    return experiment
