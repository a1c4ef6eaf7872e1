"""VGG16's convolutions (Simonyan and Zisserman, 2015), with batch norm and dropout."""

import tensorflow as tf
import tf_keras

from official_ext import replica
from official_ext.backbones.layers import ConvNorm

_BLOCKS = ((2, 64), (2, 128), (3, 256), (3, 512), (3, 512))


class VGG16(tf_keras.layers.Layer):
    """Maps standardised images to the features after each block's pooling, by level: "1" to "5".

    Args:
        width: A factor on every layer's filters.
        first_dropout: The rate inside the first block.
        dropout: The rate inside the others. None follows a block's last convolution.
    """

    def __init__(self, width: float = 1.0, first_dropout: float = 0.3, dropout: float = 0.4) -> None:
        super().__init__(name="backbone")
        self.blocks = []
        for level, (count, filters) in enumerate(_BLOCKS, start=1):
            block = []
            for index in range(count):
                if index:
                    block.append(replica.Dropout(first_dropout if level == 1 else dropout))
                block.append(ConvNorm(max(1, round(filters * width)), name=f"level{level}_conv{index}"))
            self.blocks.append(block)

    def call(self, images: tf.Tensor, training: bool | None = None) -> dict[str, tf.Tensor]:
        maps, features = images, {}
        for level, block in enumerate(self.blocks, start=1):
            for layer in block:
                maps = layer(maps, training=training)
            maps = features[str(level)] = tf.nn.max_pool2d(maps, 2, 2, "SAME")
        return features
