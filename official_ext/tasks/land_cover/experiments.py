"""The land-cover experiment. Its defaults are the `cpu` recipe; the others are in official_ext/recipes/."""

from official.core import exp_factory

from official_ext import config
from official_ext.config import auto
from official_ext.tasks.land_cover import task  # noqa: F401  (registers the task)
from official_ext.tasks.land_cover.config import LandCoverTaskConfig


@exp_factory.register_config_factory("fcn_land_cover")
def fcn_land_cover() -> config.ExperimentConfig:
    """A small FCN on multispectral rasters: TFRecord patches or GeoTIFF pairs."""
    settings = {
        "model": {
            "log_bands": True,
            "kernel_size": 1,
            "filters": 48,
            "decoder_filters": 48,
            "residual_blocks": 2,
            "batch_norm": True,
        },
        "losses": {"class_weights": "balanced"},
        "augmentation": {"flip_vertical": True, "quarter_turns": True, "gain": 0.1},
        "auto": {"keys": [*auto.FLIPS_AND_TURNS]},
        "train_data": {"global_batch_size": 32},
        "validation_data": {"global_batch_size": 64},
    }
    optimizer = config.cosine_recipe("adamw", 4e-3, weight_decay_rate=0.05)
    trainer = config.TrainerConfig(train_steps=2000, optimizer_config=optimizer)
    return config.ExperimentConfig(task=LandCoverTaskConfig(settings), trainer=trainer)
