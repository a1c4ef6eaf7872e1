import numpy as np
import pytest
import tensorflow as tf

from official_ext.backbones import ConvNorm


@pytest.mark.parametrize(("channels", "side"), [(4, 9), (6, 16), (16, 16)])
def test_the_gradient_of_a_strided_pointwise_convolution(channels, side):
    rng = np.random.default_rng(0)
    images = rng.normal(size=(4, side, side, channels)).astype(np.float32)
    picked = images[:, ::2, ::2]
    weights = rng.normal(size=(*picked.shape[:3], 3)).astype(np.float32)
    layer = ConvNorm(3, 1, 2, activation=None)
    layer(images)

    @tf.function
    def gradient():
        return tf.gradients(tf.reduce_sum(layer(images, training=False) * weights), layer.conv.kernel)[0]

    np.testing.assert_allclose(gradient()[0, 0], np.einsum("nyxi,nyxo->io", picked, weights), rtol=1e-3, atol=1e-3)
