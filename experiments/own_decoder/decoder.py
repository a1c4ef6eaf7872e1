"""A segmentation decoder of your own: it goes from the coarsest level to the finest, as a U-Net does.

--import=experiments/own_decoder/decoder.py --params_override=task.model.decoder.type=own_decoder
"""

import dataclasses

import tensorflow as tf
import tf_keras

from official_ext import backbones, config, decoders


@dataclasses.dataclass
class OwnDecoderConfig(decoders.SegmentationDecoderConfig):
    filters: int = config.setting(32, "Filters of each merge.", minimum=1)
    stride: int = config.setting(4, "The finest stride that is merged; 1 takes in the image itself.", minimum=1)


@decoders.register("own_decoder", OwnDecoderConfig)
class OwnDecoder(tf_keras.layers.Layer):
    def __init__(self, settings: OwnDecoderConfig, inputs: decoders.DecoderInputs) -> None:
        super().__init__(name="decoder")
        finest = min(settings.stride, backbones.coarsest(inputs.shapes).stride)
        strides = {name: shape.stride for name, shape in inputs.shapes.items() if shape.stride >= finest}
        self.order = sorted(strides, key=strides.get)[::-1]
        self.merges = [backbones.ConvNorm(settings.filters, name=f"merge_{name}") for name in self.order]

    def call(self, features: dict[str, tf.Tensor], training: bool | None = None) -> tf.Tensor:
        maps = self.merges[0](features[self.order[0]], training=training)
        for name, merge in zip(self.order[1:], self.merges[1:], strict=True):
            enlarged = backbones.resize(maps, features[name].shape[1:3])
            maps = merge(tf.concat([enlarged, features[name]], axis=-1), training=training)
        return maps
