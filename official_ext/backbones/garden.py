"""Model Garden's backbones by name. Its vision package is slow to import, so that waits until one is built."""

import dataclasses
from typing import Any

import tensorflow as tf
import tf_keras

from official_ext import replica
from official_ext.backbones.base import POOLED, Backbone, BackboneOptions, Features, FeatureShape
from official_ext.backbones.config import BackboneConfig, InputSizes
from official_ext.backbones.factory import register
from official_ext.config import setting

_MOBILENETS = (
    *("MobileNetV1", "MobileNetV2", "MobileNetV3Small", "MobileNetV3Large", "MobileNetV3EdgeTPU"),
    *("MobileNetV4ConvSmall", "MobileNetV4ConvMedium", "MobileNetV4ConvLarge"),
)


@dataclasses.dataclass
class GardenConfig(BackboneConfig):
    """What Model Garden's backbones share. The other keys go to its config of the same names."""

    norm_momentum: float = setting(
        0.9, "Batch norm's momentum. Model Garden's 0.99 needs a long run.", minimum=0, maximum=1
    )
    norm_epsilon: float = setting(1e-3, "Batch norm's epsilon.", minimum=1e-5)

    def garden_settings(self) -> dict[str, Any]:
        return {key: value for key, value in self.as_dict().items() if key not in GardenConfig().as_dict()}


@dataclasses.dataclass
class _ResidualConfig(GardenConfig):
    stochastic_depth_drop_rate: float = setting(0.0, "How often a residual block is skipped.", minimum=0, maximum=0.95)


@dataclasses.dataclass
class _ActivatedConfig(_ResidualConfig):
    activation: str = setting("relu", "The activation.", choices=("relu", "relu6", "swish", "hard_swish", "gelu"))

    def garden_settings(self) -> dict[str, Any]:
        return {key: value for key, value in super().garden_settings().items() if key != "activation"}


@dataclasses.dataclass
class MobileNetConfig(_ResidualConfig):
    """A MobileNet."""

    model_id: str = setting("MobileNetV2", "The version.", choices=_MOBILENETS)
    filter_size_scale: float = setting(1.0, "A factor on the filters.", minimum=0.01)


@dataclasses.dataclass
class MobileDetConfig(GardenConfig):
    """A MobileDet."""

    model_id: str = setting(
        "MobileDetCPU", "The version.", choices=("MobileDetCPU", "MobileDetDSP", "MobileDetEdgeTPU", "MobileDetGPU")
    )
    filter_size_scale: float = setting(1.0, "A factor on the filters.", minimum=0.01)


@dataclasses.dataclass
class EfficientNetConfig(_ActivatedConfig):
    """An EfficientNet."""

    activation: str = "swish"
    model_id: str = setting("b0", "The size.", choices=tuple(f"b{size}" for size in range(8)))
    se_ratio: float = setting(0.25, "The squeeze-and-excitation ratio; 0 is none.", minimum=0, maximum=1)


@dataclasses.dataclass
class GardenResNetConfig(_ActivatedConfig):
    """Model Garden's ResNet, which has the options of ResNet-RS."""

    model_id: int = setting(50, "The depth.", choices=(10, 18, 26, 34, 50, 101, 152, 200, 270, 350, 420))
    depth_multiplier: float = setting(1.0, "A factor on the filters.", minimum=0.02)
    stem_type: str = setting("v0", "`v1` is three 3 x 3 convolutions.", choices=("v0", "v1"))
    se_ratio: float = setting(0.0, "The squeeze-and-excitation ratio; 0 is none.", minimum=0, maximum=1)
    resnetd_shortcut: bool = setting(False, "Pool in a strided shortcut.")
    replace_stem_max_pool: bool = setting(False, "Use a strided convolution in place of the stem's pooling.")


@dataclasses.dataclass
class DilatedResNetConfig(_ActivatedConfig):
    """DeepLab's ResNet."""

    model_id: int = setting(50, "The depth.", choices=(50, 101, 152, 200))
    output_stride: int = setting(16, "The stride of its last stage.", choices=(8, 16))


@dataclasses.dataclass
class SpineNetConfig(_ActivatedConfig):
    """A SpineNet."""

    model_id: str = setting("49S", "The size.", choices=("49S", "49", "96", "143", "190"))

    def input_sizes(self) -> InputSizes:
        return InputSizes(multiple=128)  # Its blocks go down to level 7 and up again.


@dataclasses.dataclass
class MobileSpineNetConfig(SpineNetConfig):
    """A SpineNet of inverted bottlenecks."""

    model_id: str = setting("49XS", "The size.", choices=("49XS", "49S", "49"))


@dataclasses.dataclass
class VitConfig(BackboneConfig):
    """A vision transformer, with one level and a class token."""

    model_name: str = setting(
        "vit-ti16",
        "The size and the patch.",
        choices=("vit-ti16", "vit-s16", "vit-b16", "vit-b32", "vit-l16", "vit-l32"),
    )
    init_stochastic_depth_rate: float = setting(0.0, "How often the last block is skipped.", minimum=0, maximum=0.95)

    def input_sizes(self) -> InputSizes:
        return InputSizes(multiple=int(self.model_name[-2:]))

    def garden_settings(self) -> dict[str, Any]:
        rate = self.init_stochastic_depth_rate
        return {"model_name": self.model_name, "init_stochastic_depth_rate": rate, "output_2d_feature_maps": True}


class _StochasticDepth(tf_keras.layers.Layer):
    """Takes the place of Model Garden's layer, and reads its rate."""

    _drop_rate: float | None

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        if not training or not self._drop_rate:
            return inputs
        kept = replica.uniform(tf.stack([tf.shape(inputs)[0], 1])) >= self._drop_rate
        factors = tf.cast(kept, inputs.dtype) / (1 - self._drop_rate)
        return inputs * tf.reshape(factors, [-1] + [1] * (inputs.shape.rank - 1))


def _use_replica_layers(network: tf_keras.Model) -> None:
    """Makes the network's batch norm, dropout and stochastic depth exact across replicas and resumes.

    Model Garden's blocks have no option for other layers. So each of this network's own instances changes its class,
    and keeps its variables and settings, which have the same names in both.
    """
    from official.vision.modeling.layers import nn_layers

    replacements = {
        tf_keras.layers.BatchNormalization: replica.BatchNorm,
        tf_keras.layers.Dropout: replica.Dropout,
        nn_layers.StochasticDepth: _StochasticDepth,
    }
    for layer in network.submodules:
        if type(layer) in replacements:
            object.__setattr__(layer, "__class__", replacements[type(layer)])


def _garden_network(config: Any, size: tuple[int, ...]) -> tf_keras.Model:
    from official.vision.configs import backbones, common
    from official.vision.modeling.backbones import factory

    name = config.type.removeprefix("garden_")
    norm = common.NormActivation(use_sync_bn=False)
    norm.override({key: value for key, value in config.as_dict().items() if key in norm.as_dict()})
    block = backbones.Backbone({"type": name, name: config.garden_settings()})
    return factory.build_backbone(tf_keras.layers.InputSpec(shape=[None, *size, 3]), block, norm)


class GardenBackbone(Backbone):
    """A backbone from Model Garden's factory, less the layers whose outputs are not used."""

    def __init__(self, config: BackboneConfig, options: BackboneOptions) -> None:
        super().__init__()
        whole = _garden_network(config, options.image_size)
        # Each of its levels has the stride 2 ** level. A further output is what its own classifier reads.
        levels = sorted(map(int, whole.output_specs))
        levels = [level for level in levels if level <= max(options.last_level, levels[0])]
        outputs = {str(level): whole.output[str(level)] for level in levels}
        shapes = {name: FeatureShape(maps.shape[-1], 2 ** int(name)) for name, maps in outputs.items()}
        if options.pooled and (further := whole.output.keys() - whole.output_specs.keys()):
            outputs[POOLED] = whole.output[max(further)]
            shapes[POOLED] = FeatureShape(outputs[POOLED].shape[-1])
        self.network = tf_keras.Model(whole.input, outputs, name="network")
        self.output_shapes = shapes
        _use_replica_layers(self.network)

    def features(self, images: tf.Tensor, training: bool | None = None) -> Features:
        found = self.network(images, training=training)
        return {name: tf.reduce_mean(maps, axis=[1, 2]) if name == POOLED else maps for name, maps in found.items()}


for _name, _config in {
    "mobilenet": MobileNetConfig,
    "mobiledet": MobileDetConfig,
    "efficientnet": EfficientNetConfig,
    "garden_resnet": GardenResNetConfig,
    "dilated_resnet": DilatedResNetConfig,
    "spinenet": SpineNetConfig,
    "spinenet_mobile": MobileSpineNetConfig,
    "vit": VitConfig,
}.items():
    register(_name, _config)(GardenBackbone)
