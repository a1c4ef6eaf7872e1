"""PSPNet (Zhao et al., 2017)."""

import dataclasses

import tensorflow as tf
import tf_keras

from official_ext import decoders, replica
from official_ext.backbones import coarsest
from official_ext.tasks.segmentation.pyramid import PyramidPooling


class PSPNet(tf_keras.Model):
    """Returns `logits` at the resolution of the backbone's last stage: 1/8 if that is dilated."""

    def __init__(
        self, backbone: tf_keras.layers.Layer, num_classes: int, pyramid_filters: int = 128, dropout: float = 0.0
    ) -> None:
        super().__init__(name="pspnet")
        self.backbone = backbone
        self.decoder = PyramidPooling(pyramid_filters, name="decoder")
        self.dropout = replica.Dropout(dropout, name="dropout")
        self.head = tf_keras.layers.Conv2D(num_classes, 1, name="head")

    def call(self, images: tf.Tensor, training: bool | None = None) -> dict[str, tf.Tensor]:
        levels = self.backbone(images, training=training)
        features = self.decoder(coarsest(levels), training=training)
        return {"logits": self.head(self.dropout(features, training=training))}


@dataclasses.dataclass
class PSPNetConfig(decoders.SegmentationDecoderConfig):
    """PSPNet."""

    model_keys = ("pyramid_filters",)


@decoders.register("pspnet", PSPNetConfig)
def build_pspnet(config: PSPNetConfig, inputs: decoders.DecoderInputs) -> PSPNet:
    return PSPNet(inputs.backbone, inputs.num_classes, inputs.model.pyramid_filters, inputs.model.dropout)
