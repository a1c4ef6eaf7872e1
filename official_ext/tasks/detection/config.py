"""The keys of the detection experiments."""

import dataclasses
from typing import Any, cast

from official_ext import config
from official_ext.backbones import BackboneConfig, BackboneOptions
from official_ext.common.errors import UserError
from official_ext.config import section, setting
from official_ext.config.auto import AutoConfig
from official_ext.config.schema import SWAP_HORIZONTAL_HELP, SWAP_VERTICAL_HELP
from official_ext.decoders.factory import DetectionDecoderConfig, NetworkConfig
from official_ext.losses import AnchorFreeLossConfig, AnchorLossConfig, DetectionLossConfig
from official_ext.tasks.boxes import SuppressionConfig
from official_ext.tasks.detection.assigners import most_candidates
from official_ext.tasks.detection.grid import level_of
from official_ext.tasks.detection.heads import HEADS, HeadConfig

_ANCHOR_KEYS = ("anchors_per_level", "anchors")
# These make the cached views after the first.
_VIEW_KEYS = ("mixup", "flip_horizontal", "flip_vertical", "scale", "shift", "rotation", "perspective")


@dataclasses.dataclass
class AnchorHeadConfig(HeadConfig):
    """Boxes relative to anchors, with an objectness. Its keys are in `task.model`."""

    model_keys = _ANCHOR_KEYS
    default_loss = "yolo"
    loss_base = AnchorLossConfig

    type: str = "anchor"

    def suits(self, losses: Any) -> bool:
        return hasattr(losses, "anchor_threshold")


@dataclasses.dataclass
class AnchorFreeHeadConfig(HeadConfig):
    """The distances from each cell to a box's sides, with a score for each class."""

    default_loss = "task_aligned"
    loss_base = AnchorFreeLossConfig

    type: str = "anchor_free"
    bins: int = setting(12, "The values that each distance is a distribution over.", minimum=2, maximum=64)
    max_boxes: int = setting(1000, "The most boxes that one input teaches. Further ones are ignored.", minimum=1)
    refine_sides: bool = setting(
        False, "Move each side of a box to where its object is seen to end. For large objects."
    )


@dataclasses.dataclass
class YoloConfig(NetworkConfig):
    """The network and its anchors."""

    part_keys = ("activation", "neck_filters", "neck_blocks")

    input_size: list[int] = setting([320, 320], "Height and width of the letterbox; multiples of 32.", minimum=32)
    backbone: BackboneConfig = section(lambda: BackboneConfig.of("darknet_tiny"))
    last_level: int = setting(5, "4 leaves out the backbone's last stage, and most of its weights.", choices=(4, 5))
    activation: str = setting("relu", "Used by the neck and a Darknet.", choices=("relu", "swish", "mish"))
    neck_filters: list[int] = setting([64, 96, 128], "The neck's filters at strides 8, 16, 32.", minimum=2, length=3)
    neck_blocks: int = setting(1, "Bottlenecks in each of the neck's four merges.", minimum=1)
    anchors_per_level: int = setting(3, "Anchors on each level.", minimum=1, maximum=16)
    anchors: list[list[float]] | None = setting(
        None, "Each anchor's [width, height] in input pixels, finest level first; null fits them to the training boxes."
    )
    decoder: DetectionDecoderConfig = section(DetectionDecoderConfig)
    head: HeadConfig = section(AnchorHeadConfig)

    def default_decoder(self) -> str:
        return "pan"

    @property
    def strides(self) -> tuple[int, ...]:
        """Those of the neck's maps."""
        return tuple(cast(DetectionDecoderConfig, self.decoder_config()).strides)

    def task_options(self) -> BackboneOptions:
        levels = tuple(map(level_of, self.strides))
        size = tuple(self.input_size[:2])
        return BackboneOptions(size, levels=levels, last_level=self.last_level, activation=self.activation)

    def unused_keys(self) -> dict[str, str]:
        head = self.head
        idle = {key: f"with the head {head.type}" for key in _ANCHOR_KEYS if key not in head.model_keys}
        return {**super().unused_keys(), **idle}


@dataclasses.dataclass
class BoxAugmentationConfig(config.Config):
    """Random changes to training images and their boxes."""

    mosaic: float = setting(0.7, "The share of examples that are made of four images.", minimum=0, maximum=1)
    mixup: float = setting(0.0, "The share of examples that are blended with another.", minimum=0, maximum=1)
    mosaic_until: float = setting(0.8, "Mosaic and mixup stop after this share of the run.", minimum=0, maximum=1)
    flip_horizontal: bool = setting(True, "Mirror half of the images left to right.")
    flip_vertical: bool = setting(False, "Mirror half of the images top to bottom.")
    swap_horizontal: list[list[str | int]] = setting([], SWAP_HORIZONTAL_HELP)
    swap_vertical: list[list[str | int]] = setting([], SWAP_VERTICAL_HELP)
    scale: list[float] = setting([0.7, 1.4], "Least and most zoom.", minimum=0.05, maximum=10, length=2)
    shift: float = setting(0.1, "Most translation, as a share of the size.", minimum=0, maximum=0.5)
    rotation: float = setting(0.0, "Most degrees to turn by. Turned boxes grow loose.", minimum=0, maximum=180)
    perspective: float = setting(0.0, "Most change of scale from the centre to an edge.", minimum=0, maximum=0.3)
    hue: float = setting(0.015, "Most change of hue, as a share of the colour circle.", minimum=0, maximum=0.5)
    saturation: float = setting(0.3, "Most relative change of saturation.", minimum=0, maximum=1)
    brightness: float = setting(0.2, "Most relative change of brightness.", minimum=0, maximum=1)
    min_visibility: float = setting(0.25, "A box with less of its area in view is left out.", minimum=0, maximum=1)
    cached_scale: list[float] = setting(
        [0.75, 1.33], "Least and most zoom in a mosaic of cached features.", minimum=0.25, maximum=4, length=2
    )


@dataclasses.dataclass
class YoloLossConfig(AnchorLossConfig):
    """The three terms, each a mean over the anchors that were given a box."""

    box_weight: float = setting(5.0, "The factor of the CIoU term.", minimum=0)
    objectness_weight: float = setting(1.0, "The factor of the objectness term.", minimum=0)
    class_weight: float = setting(1.0, "The factor of the class term.", minimum=0)


@dataclasses.dataclass
class TaskAlignedLossConfig(AnchorFreeLossConfig):
    """The three terms, each a mean over the slots that were given a box, and the rule that picks those."""

    type: str = "task_aligned"
    box_weight: float = setting(2.5, "The factor of the CIoU term.", minimum=0)
    distribution_weight: float = setting(0.5, "The factor of the distribution focal term.", minimum=0)
    class_weight: float = setting(1.0, "The factor of the quality focal term.", minimum=0)
    slots_per_box: int = setting(10, "A box is learned by its best aligned slots.", minimum=1)
    score_power: float = setting(0.5, "The power of the class's score in the alignment.", minimum=0, maximum=10)
    iou_power: float = setting(3.0, "The power of the IoU in the alignment.", minimum=0, maximum=10)


def _auto_limits() -> AutoConfig:
    return AutoConfig(side_multiple=DetectionDecoderConfig.strides[-1])


@dataclasses.dataclass
class DetectionTaskConfig(config.TaskConfig):
    """Detection of boxes in photographs."""

    model: YoloConfig = section(YoloConfig)
    losses: DetectionLossConfig = section(YoloLossConfig)
    augmentation: BoxAugmentationConfig = section(BoxAugmentationConfig)
    nms: SuppressionConfig = section(SuppressionConfig)
    auto: AutoConfig = section(_auto_limits)
    annotation_file: str = setting("", "A COCO JSON file that replaces the validation split's own boxes.")


def loss_config(settings: DetectionTaskConfig) -> Any:
    """`task.losses`; or, while that is another head's loss with only its class weights changed, this head's own."""
    head, losses = settings.model.head, settings.losses
    if head.suits(losses):
        return losses
    name = getattr(losses, "type", None)
    is_a_default = any(getattr(entry.config, "default_loss", None) == name for entry in HEADS.values())
    if is_a_default and head.default_loss:
        usual, own = (
            DetectionLossConfig.of(each, class_weights=losses.class_weights) for each in (str(name), head.default_loss)
        )
        if losses.as_dict() == usual.as_dict():
            return own
    raise UserError(
        f"task.losses.type: the head {head.type} cannot take the loss {name}. Set it to {head.default_loss},"
        f" or to a loss whose config subclasses {head.loss_base.__name__}."
    )


def idle_augmentation(settings: DetectionTaskConfig) -> list[str]:
    """The keys of `task.augmentation` that were changed, but that this number of cached views has no use for."""
    keys = {0: ("cached_scale",), 1: _VIEW_KEYS}.get(settings.feature_cache.views, ())
    given, usual = settings.augmentation.as_dict(), type(settings)().augmentation.as_dict()
    return [key for key in keys if given.get(key, usual[key]) not in (usual[key], False)]


def check(settings: DetectionTaskConfig) -> None:
    """Raises UserError if the keys do not fit together."""
    model, losses, strides = settings.model, loss_config(settings), settings.model.strides
    if not strides or list(strides) != sorted({2 ** level_of(stride) for stride in strides}):
        raise UserError(f"task.model.decoder: its `strides` must be powers of two, the finest first, not {strides}.")
    stride = strides[-1]
    if any(side % stride for side in model.input_size[:2]):
        nearest = [round(side / stride) * stride for side in model.input_size[:2]]
        raise UserError(f"task.model.input_size: each side must be a multiple of {stride}, such as {nearest}.")
    model.check_keys()
    if any(len(pair) != 2 or min(pair) < 0 for pair in settings.nms.overlapping_classes):
        raise UserError("task.nms.overlapping_classes: give pairs of class indices, such as [[0, 2], [1, 2]].")
    count = len(strides) * model.anchors_per_level
    if model.anchors is not None and (
        len(model.anchors) != count or any(len(anchor) != 2 or min(anchor) <= 0 for anchor in model.anchors)
    ):
        raise UserError(
            f"task.model.anchors: give {count} pairs of a positive [width, height], task.model.anchors_per_level"
            f" for each of the {len(strides)} levels, or null to fit them; found {model.anchors}."
        )
    if isinstance(losses, TaskAlignedLossConfig) and losses.slots_per_box > (most := most_candidates(len(strides))):
        raise UserError(f"task.losses.slots_per_box: must be at most {most}, the candidates that a box has.")
    is_shipped = isinstance(losses, YoloLossConfig | TaskAlignedLossConfig)
    if is_shipped and not any(value for key, value in losses.as_dict().items() if key.endswith("_weight")):
        raise UserError("task.losses: every weight is 0, so nothing would be learned. Raise one.")
