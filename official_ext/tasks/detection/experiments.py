"""The detection experiments. Their defaults are the `cpu` recipe; the others are in official_ext/recipes/."""

from collections.abc import Mapping
from typing import Any

from official.core import exp_factory
from official.modeling import optimization

from official_ext import config
from official_ext.config import auto
from official_ext.tasks.detection import task  # noqa: F401  (registers the task)
from official_ext.tasks.detection.config import DetectionTaskConfig


@exp_factory.register_config_factory("yolo_custom")
def yolo_custom() -> config.ExperimentConfig:
    """YOLO on your own boxes: COCO JSON, Pascal VOC, YOLO text or TFRecords."""
    settings = DetectionTaskConfig(
        {
            "model": {"input_size": [288, 288], "backbone": {"type": "resnet"}},
            "auto": {"keys": [auto.TILE_SIZE, *auto.FROM_BOXES, *auto.FLIPS]},
            "backbone_learning_rate_scale": 0.2,
            "train_data": {"global_batch_size": 4},
        }
    )
    optimizer = config.cosine_recipe("adamw", 3e-3, weight_decay_rate=0.05)
    optimizer.ema = optimization.EMAConfig(average_decay=0.99, trainable_weights_only=False)
    return config.ExperimentConfig(
        task=settings, trainer=config.TrainerConfig(train_steps=900, optimizer_config=optimizer)
    )


@exp_factory.register_config_factory("yolo_coco")
def yolo_coco() -> config.ExperimentConfig:
    """YOLO on COCO 2017."""
    experiment = yolo_custom()
    experiment.task.override(
        {
            "auto": {"keys": [*auto.FLIPS]},  # COCO's protocol: whole images, and 100 detections of any classes.
            "train_data": {"tfds_name": "coco/2017", "tfds_split": "train"},
            "validation_data": {"tfds_name": "coco/2017", "tfds_split": "validation"},
        }
    )
    return experiment


@exp_factory.register_config_factory("detect")
def detect() -> config.ExperimentConfig:
    """The best detector for your own boxes: a frozen DINOv2, a neck that keeps fine detail and an anchor-free head."""
    return like_detect(DetectionTaskConfig())


def like_detect(task_config: DetectionTaskConfig, changes: Mapping[str, Any] | None = None) -> config.ExperimentConfig:
    """The recipe of `detect` for a task that builds on it, with `changes` to the `task` block."""
    sizes = (auto.INPUT_SIZE, auto.TILE_SIZE, auto.STEPS, auto.VIEWS)
    settings = {
        "model": {
            "input_size": [448, 448],
            "backbone": {"type": "dinov2", "stride": 16},
            "decoder": {"type": "detail"},
            "head": {"type": "anchor_free"},
        },
        "freeze_backbone": True,
        "backbone_learning_rate_scale": 0.02,  # For those who unfreeze it.
        "auto": {
            "keys": [*sizes, *auto.FROM_BOXES, *auto.FOR_LARGE_OBJECTS, *auto.FLIPS],
            "min_side": 448,
            "max_side": 576,
            "object_side": 40.0,
            "large_object_side": 200.0,  # A cell of the neck sees about 140 pixels each way.
            "megapixels": 140.0,
            "epochs": 20.0,
            "min_steps": 1200,
            "max_steps": 6000,
        },
        "losses": {"type": "task_aligned"},
        "augmentation": {"mosaic": 0.85, "mosaic_until": 0.9},
        "nms": {"iou_threshold": 0.6, "vote_threshold": 0.6},
        "train_data": {"global_batch_size": 4},
        "validation_data": {"global_batch_size": 4},
    }
    task_config.override(settings)
    task_config.override(dict(changes or {}))
    optimizer = config.cosine_recipe("adamw", 4e-3, weight_decay_rate=0.05)
    trainer = config.TrainerConfig(train_steps=1200, optimizer_config=optimizer)
    runtime = config.RuntimeConfig(mixed_precision_dtype="auto")
    return config.ExperimentConfig(task=task_config, trainer=trainer, runtime=runtime)
