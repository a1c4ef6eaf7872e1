"""The instance segmentation experiment. Its defaults are the `cpu` recipe; the others are in official_ext/recipes/."""

from official.core import exp_factory

from official_ext import config
from official_ext.tasks.detection.experiments import like_detect
from official_ext.tasks.instance_segmentation.task import InstanceSegmentationConfig


@exp_factory.register_config_factory("segment_instances")
def segment_instances() -> config.ExperimentConfig:
    """A mask for each object, from your own polygons, brushes or numbered masks: `detect`, with a branch for masks."""
    return like_detect(InstanceSegmentationConfig())
