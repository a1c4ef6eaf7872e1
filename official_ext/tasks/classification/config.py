"""The keys of the classification experiments."""

import dataclasses

from official_ext import config
from official_ext.backbones import ResNetConfig
from official_ext.config import section, setting
from official_ext.config.augmentation import AugmentationConfig


@dataclasses.dataclass
class ClassifierBackboneConfig(ResNetConfig):
    """VGG16, or a ResNet, to which alone the other keys apply."""

    type: str = setting(
        "vgg16", "The network. With few images, choose a pretrained ResNet.", choices=("vgg16", "resnet")
    )


@dataclasses.dataclass
class ClassifierConfig(config.ModelConfig):
    """A backbone and a classifier."""

    input_size: list[int] = setting([32, 32], "Height and width that images are resized to.", minimum=1)
    backbone: ClassifierBackboneConfig = section(ClassifierBackboneConfig)
    width: float = setting(1.0, "A factor on VGG16's filters and dense units.", minimum=0.01)
    dropout: float = setting(
        0.5,
        "The rate before each dense layer. VGG16's convolutions get 0.6 of it in the first block and 0.8 after.",
        minimum=0,
        maximum=0.95,
    )


@dataclasses.dataclass
class ClassificationLossConfig(config.Config):
    """Cross-entropy."""

    label_smoothing: float = setting(0.0, "The share of the target spread over all classes.", minimum=0, maximum=1)


@dataclasses.dataclass
class ClassificationAugmentationConfig(AugmentationConfig):
    """Random changes to training images."""

    mixup_alpha: float = setting(0.0, "Blends each image with another by Beta(alpha, alpha); 0 is off.", minimum=0)


@dataclasses.dataclass
class ClassificationTaskConfig(config.TaskConfig):
    """One class for each image."""

    model: ClassifierConfig = section(ClassifierConfig)
    losses: ClassificationLossConfig = section(ClassificationLossConfig)
    augmentation: ClassificationAugmentationConfig = section(ClassificationAugmentationConfig)
