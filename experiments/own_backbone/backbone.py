"""A backbone of your own. Add these flags to a classification, segmentation or detection experiment:

--import=experiments/own_backbone/backbone.py --params_override=task.model.backbone.type=own_backbone
"""

import dataclasses

import tensorflow as tf

from official_ext import backbones, config


@dataclasses.dataclass
class OwnConfig(backbones.BackboneConfig):
    filters: int = config.setting(8, "Filters of level 1. Each further level has twice as many.", minimum=1)

    def normalisation(self) -> backbones.Normalisation:
        return backbones.Normalisation(mean=(127.5, 127.5, 127.5), deviation=(127.5, 127.5, 127.5))


@backbones.register("own_backbone", OwnConfig)
class OwnBackbone(backbones.Backbone):
    """One strided convolution for each level."""

    def __init__(self, settings: OwnConfig, options: backbones.BackboneOptions) -> None:
        super().__init__()
        filters = {level: settings.filters << (level - 1) for level in range(1, options.last_level + 1)}
        self.stages = [backbones.ConvNorm(count, stride=2, name=f"level{level}") for level, count in filters.items()]
        self.output_shapes = {str(level): backbones.FeatureShape(count, 2**level) for level, count in filters.items()}

    def features(self, images: tf.Tensor, training: bool | None = None) -> dict[str, tf.Tensor]:
        maps, found = images, {}
        for level, stage in enumerate(self.stages, start=1):
            maps = found[str(level)] = stage(maps, training=training)
        return found
