"""Configs: Model Garden's dataclasses, loaded, overridden, checked and saved strictly."""

from official_ext.config.fields import Choice, Config, section, setting
from official_ext.config.recipes import cosine_recipe, register_recipe
from official_ext.config.schema import (
    DataConfig,
    DatasetConfig,
    ExperimentConfig,
    ModelConfig,
    RuntimeConfig,
    TaskConfig,
    TrainerConfig,
)

__all__ = [
    "Choice",
    "Config",
    "DataConfig",
    "DatasetConfig",
    "ExperimentConfig",
    "ModelConfig",
    "RuntimeConfig",
    "TaskConfig",
    "TrainerConfig",
    "cosine_recipe",
    "register_recipe",
    "section",
    "setting",
]
