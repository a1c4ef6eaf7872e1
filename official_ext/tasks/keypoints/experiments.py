"""The keypoint experiment. Its defaults are the `cpu` recipe; the others are in official_ext/recipes/."""

from official.core import exp_factory

from official_ext import config
from official_ext.tasks.detection.experiments import detect
from official_ext.tasks.keypoints.task import FROM_DATA, KeypointTaskConfig


@exp_factory.register_config_factory("detect_keypoints")
def detect_keypoints() -> config.ExperimentConfig:
    """Pose estimation on your own keypoints: `detect`, with a heatmap for each named point."""
    experiment = detect()
    task = KeypointTaskConfig()
    task.__dict__.update(vars(experiment.task))
    task.auto.keys = [*task.auto.keys, *FROM_DATA]
    # Such data sets are small, so the budget goes to more views. A mosaic cuts a body from its context.
    task.override({"auto": {"min_side": 448, "max_views": 8, "min_steps": 1800}, "augmentation": {"mosaic": 0.5}})
    task.auto.large_object_side = None  # The points of a large body need its pixels.
    return config.ExperimentConfig(task=task, trainer=experiment.trainer, runtime=experiment.runtime)
