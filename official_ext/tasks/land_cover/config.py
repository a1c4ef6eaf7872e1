"""The keys of the land-cover experiment."""

import dataclasses

from official_ext import config
from official_ext.common.errors import UserError
from official_ext.config import section, setting
from official_ext.config.schema import FlipsConfig
from official_ext.data.readers.parsers.raster_bands import CHOICES
from official_ext.tasks.pixels.task import PixelTaskConfig


@dataclasses.dataclass
class FcnBackboneConfig(config.Config):
    """The FCN's own first layers."""

    type: str = setting("fcn", "Always `fcn`: the registered backbones take RGB images of a fixed size.")


@dataclasses.dataclass
class FcnConfig(config.ModelConfig):
    """A fully convolutional network."""

    input_size: None = setting(None, "Always null: the model takes any size.")
    log_bands: bool = setting(False, "Take a signed logarithm of the bands before normalising them.")
    kernel_size: int = setting(5, "The side of the first and the last convolution.", choices=(1, 3, 5, 7, 9, 11))
    filters: int = setting(32, "Filters of the first convolution and the blocks.", minimum=1)
    decoder_filters: int = setting(16, "Filters of the last convolution.", minimum=1)
    residual_blocks: int = setting(0, "Blocks of two 3 x 3 convolutions between those two.", minimum=0)
    batch_norm: bool = setting(False, "Norm the first and last convolutions, and pad them instead of transposing.")
    dropout: float = setting(0.0, "Dropout before the classifier.", minimum=0, maximum=0.95)
    backbone: FcnBackboneConfig = section(FcnBackboneConfig)

    def check_keys(self) -> None:
        if isinstance(self.backbone, FcnBackboneConfig) and self.backbone.type != "fcn":
            raise UserError(
                f"task.model.backbone.type: the land-cover FCN cannot take '{self.backbone.type}'. It reads any bands"
                " at any size, and tiles a scene with no seams, which a strided RGB backbone would not allow."
                " Enlarge it with task.model.residual_blocks and task.model.filters, or use icnet_custom for RGB."
            )


@dataclasses.dataclass
class RasterAugmentationConfig(FlipsConfig):
    """Random changes to training patches."""

    gain: float = setting(0.0, "Most change of a patch's brightness, as a share.", minimum=0, maximum=0.9)
    band_gain: float = setting(0.0, "Most further change of each band's, as a share.", minimum=0, maximum=0.9)


@dataclasses.dataclass
class LandCoverTaskConfig(PixelTaskConfig):
    """Segmentation of rasters with any number of bands."""

    model: FcnConfig = section(FcnConfig)
    augmentation: RasterAugmentationConfig = section(RasterAugmentationConfig)
    bands: list[str] | None = setting(None, "Record features, or GeoTIFF band names or numbers, in order; null is all.")
    label_key: str = setting("landcover", "The record feature that holds the labels.")
    patch_size: int = setting(32, "The side of the patches cut from GeoTIFFs, and the most trained on.", minimum=1)
    scale: float = setting(1.0, "Each value is read as `value * scale + offset`.")
    offset: float = setting(0.0, "See `scale`.")
    nodata: float | None = setting(None, "A stored value that marks a gap; null takes -9999 and the like for gaps.")
    alpha: str = setting(
        "auto", "What a band tagged as alpha holds; `auto` tells from its name and values.", choices=CHOICES["alpha"]
    )
    unit_tags: str = setting(
        "auto", "Whether scale and offset tags convert scenes to one unit.", choices=CHOICES["unit_tags"]
    )
