"""The keys of the segmentation experiments."""

import dataclasses

from official_ext.backbones import BackboneConfig, BackboneOptions
from official_ext.config import section, setting
from official_ext.config.schema import AugmentationConfig
from official_ext.decoders.factory import NetworkConfig, SegmentationDecoderConfig
from official_ext.tasks.pixels.task import PixelTaskConfig

BINARY_MASKS = "task.binary_masks"


@dataclasses.dataclass
class SegmentationModelConfig(NetworkConfig):
    """ICNet, PSPNet or another registered decoder, on a backbone."""

    part_keys = ("dilated", "pyramid_filters", "fusion_filters", "detail_filters")

    input_size: list[int] = setting([256, 256], "Height and width that images are resized to.", minimum=16)
    type: str = setting("icnet", "The network, where `decoder.type` is empty.", choices=("icnet", "pspnet"))
    backbone: BackboneConfig = section(lambda: BackboneConfig.of("resnet"))
    dilated: bool = setting(True, "Dilate a ResNet's last two stages, as in the papers. Striding is much faster.")
    last_level: int = setting(5, "4 leaves out the backbone's last stage, and most of its weights.", choices=(4, 5))
    pyramid_filters: int = setting(128, "Filters of each grid of the pyramid pooling.", minimum=1)
    fusion_filters: int = setting(128, "Filters of ICNet's two fusions.", minimum=1)
    detail_filters: list[int] = setting([32, 64, 96], "Filters of ICNet's full-size branch.", minimum=1, length=3)
    dropout: float = setting(0.0, "Dropout before the last classifier.", minimum=0, maximum=0.95)
    decoder: SegmentationDecoderConfig = section(SegmentationDecoderConfig)

    def default_decoder(self) -> str:
        return self.type

    def task_options(self) -> BackboneOptions:
        dilated = (4, 5) if self.dilated else ()
        return BackboneOptions(tuple(self.input_size[:2]), last_level=self.last_level, dilated_levels=dilated)

    def unused_keys(self) -> dict[str, str]:
        is_overruled = self._has_registered_parts() and self.decoder_config().type != self.type
        own = {"type": f"while task.model.decoder.type is {self.decoder.type}"} if is_overruled else {}
        return {**super().unused_keys(), **own}


@dataclasses.dataclass
class SegmentationTaskConfig(PixelTaskConfig):
    """Segmentation of photographs."""

    model: SegmentationModelConfig = section(SegmentationModelConfig)
    augmentation: AugmentationConfig = section(AugmentationConfig)
    class_colors: list[list[int]] | None = setting(None, "For RGB masks: each class's [r, g, b], in index order.")
    ignore_color: list[int] | None = setting(None, "For RGB masks: the [r, g, b] of pixels to leave out.", length=3)
    foreground_from: int | None = setting(
        None, "For binary masks: the least value that is foreground; null finds it from all masks.", minimum=1
    )


@dataclasses.dataclass
class BinaryTaskConfig(SegmentationTaskConfig):
    """Segmentation of one foreground class."""

    ignore_label: int | None = setting(None, "A mask value to leave out. By default 255 is foreground.")
    threshold: float = setting(0.5, "The probability above which a pixel is foreground.", minimum=0, maximum=1)
    use_best_threshold: bool = setting(
        True, "Score and serve at validation's best threshold instead. Setting `threshold` turns this off."
    )


@dataclasses.dataclass
class AnyMasksTaskConfig(SegmentationTaskConfig):
    """Segmentation into any classes, with the binary scores and outputs where there are two."""

    binary_masks: bool = setting(False, "Read masks as a bright foreground on black, and not as class indices.")
    threshold: float = setting(
        0.5, "With two classes, the probability above which a pixel is foreground.", minimum=0, maximum=1
    )
    use_best_threshold: bool = setting(
        True, "Score and serve at validation's best threshold instead. Setting `threshold` turns this off."
    )
    upright_views: int | None = setting(
        2, "Cached views beyond this many are turned by a multiple of 90 degrees; null turns none.", minimum=1
    )
