"""The segmentation experiments. Their defaults are the `cpu` recipe; the others are in official_ext/recipes/."""

from official.core import exp_factory

from official_ext import config
from official_ext.config import auto
from official_ext.tasks.segmentation import (
    auto_mask_mode,  # noqa: F401  (registers the tasks)
    task,  # noqa: F401  (registers the tasks)
)
from official_ext.tasks.segmentation.config import (
    BINARY_MASKS,
    AnyMasksTaskConfig,
    BinaryTaskConfig,
    SegmentationTaskConfig,
)


def _icnet(settings: SegmentationTaskConfig, steps: int) -> config.ExperimentConfig:
    settings.override(
        {
            "model": {
                "input_size": [320, 320],
                "dilated": False,
                "last_level": 4,
                "pyramid_filters": 32,
                "fusion_filters": 64,
                "detail_filters": [16, 32, 64],
            },
            "losses": {"dice_weight": 1.0},
            "augmentation": {"scale": [0.7, 1.5], "shift": 0.1, "rotation": 20.0, "color": 0.35},
            "auto": {"keys": [*auto.FLIPS], "side_multiple": 8},
            "backbone_learning_rate_scale": 0.5,
            "train_data": {"global_batch_size": 8},
        }
    )
    optimizer = config.cosine_recipe("adamw", 2e-3, weight_decay_rate=0.01)
    return config.ExperimentConfig(
        task=settings, trainer=config.TrainerConfig(train_steps=steps, optimizer_config=optimizer)
    )


@exp_factory.register_config_factory("icnet_pets")
def icnet_pets() -> config.ExperimentConfig:
    """ICNet on Oxford-IIIT Pet trimaps: pet, background, border."""
    experiment = _icnet(SegmentationTaskConfig(), steps=500)
    experiment.task.override(
        {
            "data": {"classes": ["pet", "background", "border"]},
            "train_data": {"tfds_name": "oxford_iiit_pet", "tfds_split": "train"},
            "validation_data": {"tfds_name": "oxford_iiit_pet", "tfds_split": "test"},
        }
    )
    return experiment


@exp_factory.register_config_factory("pspnet_pets")
def pspnet_pets() -> config.ExperimentConfig:
    """PSPNet on Oxford-IIIT Pet trimaps: pet, background, border."""
    experiment = icnet_pets()
    experiment.task.model.override({"type": "pspnet", "dilated": True, "input_size": [192, 192], "pyramid_filters": 64})
    experiment.trainer.train_steps = 300
    return experiment


@exp_factory.register_config_factory("icnet_cityscapes")
def icnet_cityscapes() -> config.ExperimentConfig:
    """ICNet on Cityscapes' 19 training classes, from the folder that `--data` names."""
    experiment = _icnet(SegmentationTaskConfig(), steps=3000)
    experiment.task.override({"model": {"input_size": [256, 512]}, "augmentation": {"rotation": 0.0}})
    return experiment


@exp_factory.register_config_factory("icnet_custom")
def icnet_custom() -> config.ExperimentConfig:
    """ICNet on your own images and masks."""
    experiment = _icnet(SegmentationTaskConfig(), steps=800)
    experiment.task.auto.keys = [auto.TILE_SIZE, *auto.FLIPS]
    return experiment


@exp_factory.register_config_factory("icnet_binary")
def icnet_binary() -> config.ExperimentConfig:
    """ICNet on your own images and masks of one foreground class."""
    experiment = _icnet(BinaryTaskConfig(), steps=800)
    experiment.task.auto.keys = [auto.TILE_SIZE, *auto.FLIPS_AND_TURNS]
    experiment.task.augmentation.override({"flip_vertical": True, "quarter_turns": True})
    return experiment


@exp_factory.register_config_factory("segment")
def segment() -> config.ExperimentConfig:
    """The best segmenter for your own images and masks: a frozen DINOv2 and a decoder that keeps fine detail."""
    settings = {
        "model": {"input_size": [308, 308], "backbone": {"type": "dinov2"}, "decoder": {"type": "detail"}},
        "freeze_backbone": True,
        "backbone_learning_rate_scale": 0.02,  # For those who unfreeze it.
        "auto": {
            "keys": [
                BINARY_MASKS,
                auto.INPUT_SIZE,
                auto.TILE_SIZE,
                auto.STEPS,
                auto.VIEWS,
                *auto.FLIPS,
                auto.UPRIGHT_VIEWS,
            ],
            "min_side": 308,
            "megapixels": 105.0,
            "max_views": 12,
            "min_steps": 2000,
        },
        "losses": {"dice_weight": 1.0},
        "augmentation": {"scale": [0.9, 1.4], "shift": 0.03, "rotation": 10.0, "color": 0.2},
        "train_data": {"global_batch_size": 4},
        "validation_data": {"global_batch_size": 4},
    }
    task_config = AnyMasksTaskConfig()
    task_config.override(settings)
    # A strong decay: the decoder sees the same few views many times.
    optimizer = config.cosine_recipe("adamw", 4e-3, weight_decay_rate=0.5)
    trainer = config.TrainerConfig(train_steps=2000, optimizer_config=optimizer)
    runtime = config.RuntimeConfig(mixed_precision_dtype="auto")
    return config.ExperimentConfig(task=task_config, trainer=trainer, runtime=runtime)
