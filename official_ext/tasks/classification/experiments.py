"""The classification experiments. Their defaults are the `cpu` recipe; the others are in official_ext/recipes/."""

from official.core import exp_factory

from official_ext import config
from official_ext.config import auto
from official_ext.tasks.classification import task  # noqa: F401  (registers the task)
from official_ext.tasks.classification.config import ClassificationTaskConfig


@exp_factory.register_config_factory("vgg16_cifar10")
def vgg16_cifar10() -> config.ExperimentConfig:
    """VGG16 on CIFAR-10."""
    settings = {
        "model": {"input_size": [32, 32], "width": 0.25, "dropout": 0.0},
        "losses": {"label_smoothing": 0.1},
        "augmentation": {"shift": 0.1},
        "auto": {"keys": [*auto.FLIPS]},
        "weight_decay": 2e-3,
        "train_data": {"global_batch_size": 64, "tfds_name": "cifar10", "tfds_split": "train"},
        "validation_data": {"global_batch_size": 250, "tfds_name": "cifar10", "tfds_split": "test"},
    }
    optimizer = config.cosine_recipe("sgd", 0.05, momentum=0.9, nesterov=True)
    trainer = config.TrainerConfig(train_steps=2800, warmup_fraction=0.15, optimizer_config=optimizer)
    return config.ExperimentConfig(task=ClassificationTaskConfig(settings), trainer=trainer)


@exp_factory.register_config_factory("vgg16_custom")
def vgg16_custom() -> config.ExperimentConfig:
    """VGG16, or a pretrained ResNet, on your own class folders."""
    settings = {
        "model": {"input_size": [64, 64], "width": 0.25, "dropout": 0.0},
        "losses": {"label_smoothing": 0.1},
        "augmentation": {"scale": [1.0, 1.5], "shift": 0.05, "rotation": 10.0, "color": 0.2},
        "auto": {"keys": [*auto.FLIPS]},
        "train_data": {"global_batch_size": 32},
        "validation_data": {"global_batch_size": 64},
    }
    optimizer = config.cosine_recipe("adamw", 1e-3, weight_decay_rate=0.05)
    trainer = config.TrainerConfig(train_steps=1000, warmup_fraction=0.1, optimizer_config=optimizer)
    return config.ExperimentConfig(task=ClassificationTaskConfig(settings), trainer=trainer)


@exp_factory.register_config_factory("vgg16_flowers")
def vgg16_flowers() -> config.ExperimentConfig:
    """VGG16 on Oxford Flowers-102."""
    experiment = vgg16_custom()
    experiment.task.train_data.override({"tfds_name": "oxford_flowers102", "tfds_split": "train"})
    experiment.task.validation_data.override({"tfds_name": "oxford_flowers102", "tfds_split": "validation"})
    return experiment


@exp_factory.register_config_factory("classify")
def classify() -> config.ExperimentConfig:
    """The best classifier for your own class folders: a frozen DINOv2 and a linear head."""
    settings = {
        "model": {
            "input_size": [224, 224],
            "backbone": {"type": "dinov2"},
            "decoder": {"type": "standardised"},
            "dropout": 0.75,  # A linear head on few images needs little else against overfitting.
            "upsampling": "bicubic",
        },
        "freeze_backbone": True,
        "backbone_learning_rate_scale": 0.02,  # For those who unfreeze it.
        "auto": {"keys": [auto.INPUT_SIZE, auto.STEPS, auto.VIEWS, *auto.FLIPS], "max_side": 224, "megapixels": 50.0},
        "losses": {"class_weights": "balanced"},
        "augmentation": {"scale": [1.0, 1.5], "shift": 0.05, "rotation": 10.0, "color": 0.2},
        "train_data": {"global_batch_size": 64},
        "validation_data": {"global_batch_size": 32},
    }
    optimizer = config.cosine_recipe("adamw", 2e-3, weight_decay_rate=0.05)
    trainer = config.TrainerConfig(train_steps=500, optimizer_config=optimizer)
    return config.ExperimentConfig(task=ClassificationTaskConfig(settings), trainer=trainer)
