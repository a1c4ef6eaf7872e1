"""The keys of the classification experiments."""

import dataclasses

from official_ext import config
from official_ext.backbones import BackboneConfig, BackboneOptions
from official_ext.config import section, setting
from official_ext.config.schema import AugmentationConfig
from official_ext.decoders.factory import ClassificationDecoderConfig, NetworkConfig
from official_ext.losses import ClassificationLossConfig


@dataclasses.dataclass
class ClassifierConfig(NetworkConfig):
    """A backbone, a decoder and a classifier."""

    part_keys = ("width",)

    input_size: list[int] = setting([32, 32], "Height and width that images are resized to.", minimum=1)
    backbone: BackboneConfig = section(lambda: BackboneConfig.of("vgg16"))
    width: float = setting(1.0, "A factor on VGG16's filters and dense units.", minimum=0.01)
    dropout: float = setting(
        0.5,
        "The rate before each dense layer. VGG16's convolutions get 0.6 of it in the first block and 0.8 after.",
        minimum=0,
        maximum=0.95,
    )
    decoder: ClassificationDecoderConfig = section(ClassificationDecoderConfig)
    upsampling: str = setting(
        "bilinear", "How images smaller than `input_size` are enlarged.", choices=("bilinear", "bicubic")
    )

    def default_decoder(self) -> str:
        return "dense" if getattr(self.backbone, "type", None) == "vgg16" else "pooling"

    def task_options(self) -> BackboneOptions:
        return BackboneOptions(tuple(self.input_size[:2]), pooled=True, width=self.width, dropout=self.dropout)


@dataclasses.dataclass
class ClassificationAugmentationConfig(AugmentationConfig):
    """Random changes to training images."""

    mixup_alpha: float = setting(0.0, "Blends each image with another by Beta(alpha, alpha); 0 is off.", minimum=0)


@dataclasses.dataclass
class ClassificationTaskConfig(config.TaskConfig):
    """One class for each image, or several."""

    multi_label: bool = setting(False, "An image may have any number of the classes, each with its own probability.")
    threshold: float = setting(
        0.5, "With `multi_label`, the probability above which a class is predicted.", minimum=0, maximum=1
    )
    use_best_threshold: bool = setting(
        True, "Score and serve at validation's best threshold instead. Setting `threshold` turns this off."
    )
    model: ClassifierConfig = section(ClassifierConfig)
    losses: ClassificationLossConfig = section(ClassificationLossConfig)
    augmentation: ClassificationAugmentationConfig = section(ClassificationAugmentationConfig)
