"""The detection experiments. Their defaults are the `cpu` recipe; the others are in official_ext/recipes/."""

from official.core import exp_factory
from official.modeling import optimization

from official_ext import config
from official_ext.tasks.detection import task  # noqa: F401  (registers the task)
from official_ext.tasks.detection.config import DetectionTaskConfig


@exp_factory.register_config_factory("yolo_custom")
def yolo_custom() -> config.ExperimentConfig:
    """YOLO on your own boxes: COCO JSON, Pascal VOC, YOLO text or TFRecords."""
    settings = DetectionTaskConfig(
        {
            "model": {"input_size": [288, 288], "backbone": {"type": "resnet"}},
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
            "train_data": {"tfds_name": "coco/2017", "tfds_split": "train"},
            "validation_data": {"tfds_name": "coco/2017", "tfds_split": "validation"},
        }
    )
    return experiment
