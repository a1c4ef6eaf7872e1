"""ICNet (Zhao et al., 2018): a deep network on a small image, refined by shallow ones on larger images."""

import dataclasses
from collections.abc import Sequence

import tensorflow as tf
import tf_keras

from official_ext import decoders, replica
from official_ext.backbones import BackboneOptions, coarsest, layers
from official_ext.tasks.segmentation.pspnet import PyramidPooling


class Fusion(tf_keras.layers.Layer):
    """Adds a coarse map to a finer one. Returns the sum, and the enlarged coarse map for an auxiliary head."""

    def __init__(self, filters: int, name: str) -> None:
        super().__init__(name=name)
        self.coarse = layers.ConvNorm(filters, 3, dilation=2, activation=None, name="coarse")
        self.fine = layers.ConvNorm(filters, 1, activation=None, name="fine")

    def call(self, maps: Sequence[tf.Tensor], training: bool | None = None) -> tuple[tf.Tensor, tf.Tensor]:
        coarse, fine = maps
        enlarged = layers.resize(coarse, fine.shape[1:3])
        return tf.nn.relu(self.coarse(enlarged, training=training) + self.fine(fine, training=training)), enlarged


class Cascade(tf_keras.layers.Layer):
    """The full-size branch, the pyramid and both fusions. Returns what the heads read, coarsest first."""

    def __init__(self, pyramid_filters: int, fusion_filters: int, detail_filters: Sequence[int]) -> None:
        super().__init__(name="decoder")
        self.detail = [layers.ConvNorm(filters, 3, 2, name=f"detail{i}") for i, filters in enumerate(detail_filters)]
        self.pyramid = PyramidPooling(pyramid_filters)
        # As in the paper, the pooled features are narrowed before the first fusion's 3 x 3 convolution.
        self.narrow = layers.ConvNorm(2 * fusion_filters, 1, name="narrow")
        self.fusion16 = Fusion(fusion_filters, "fusion16")
        self.fusion8 = Fusion(fusion_filters, "fusion8")

    def call(self, inputs: Sequence[tf.Tensor], training: bool | None = None) -> list[tf.Tensor]:
        detail, middle, coarse = inputs
        for layer in self.detail:
            detail = layer(detail, training=training)
        coarse = self.narrow(self.pyramid(coarse, training=training), training=training)
        fused, at_16 = self.fusion16([coarse, middle], training=training)
        fused, at_8 = self.fusion8([fused, detail], training=training)
        return [at_16, at_8, fused]


class Heads(tf_keras.layers.Layer):
    """The three classifiers."""

    def __init__(self, num_classes: int, dropout: float) -> None:
        super().__init__(name="head")
        self.at_16 = tf_keras.layers.Conv2D(num_classes, 1, name="at_16")
        self.at_8 = tf_keras.layers.Conv2D(num_classes, 1, name="at_8")
        self.dropout = replica.Dropout(dropout, name="dropout")
        self.main = tf_keras.layers.Conv2D(num_classes, 1, name="main")

    def call(self, maps: Sequence[tf.Tensor], training: bool | None = None) -> dict[str, tf.Tensor]:
        at_16, at_8, fused = maps
        # Classifying and then doubling equals doubling and then classifying, for a quarter of the work.
        logits = self.main(self.dropout(fused, training=training))
        logits = layers.resize(logits, [2 * side for side in fused.shape[1:3]])
        return {"logits": logits, "aux_8": self.at_8(at_8), "aux_16": self.at_16(at_16)}


class ICNet(tf_keras.Model):
    """Returns `logits` at 1/4 of the input's size, and the auxiliary `aux_8` and `aux_16`.

    The backbone sees the half-size image: its level 3 is the middle branch, and its last level the coarse one.
    """

    def __init__(
        self,
        backbone: tf_keras.layers.Layer,
        num_classes: int,
        pyramid_filters: int = 128,
        fusion_filters: int = 128,
        detail_filters: Sequence[int] = (32, 64, 96),
        dropout: float = 0.0,
    ) -> None:
        super().__init__(name="icnet")
        self.backbone = backbone
        self.decoder = Cascade(pyramid_filters, fusion_filters, detail_filters)
        self.head = Heads(num_classes, dropout)

    def call(self, images: tf.Tensor, training: bool | None = None) -> dict[str, tf.Tensor]:
        features = self.backbone(tf.nn.avg_pool2d(images, 2, 2, "SAME"), training=training)
        maps = self.decoder([images, features["3"], coarsest(features)], training=training)
        return self.head(maps, training=training)


@dataclasses.dataclass
class ICNetConfig(decoders.SegmentationDecoderConfig):
    """ICNet."""

    model_keys = ("pyramid_filters", "fusion_filters", "detail_filters")

    def backbone_options(self, options: BackboneOptions) -> BackboneOptions:
        return dataclasses.replace(
            options, downscale=2, levels=(3,), halve_before=min(options.dilated_levels, default=None)
        )


@decoders.register("icnet", ICNetConfig)
def build_icnet(config: ICNetConfig, inputs: decoders.DecoderInputs) -> ICNet:
    model = inputs.model
    filters = model.pyramid_filters, model.fusion_filters, model.detail_filters
    return ICNet(inputs.backbone, inputs.num_classes, *filters, model.dropout)
