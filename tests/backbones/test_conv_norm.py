import numpy as np
import pytest
import tensorflow as tf

from official_ext.backbones import ConvNorm, layers
from official_ext.common import environment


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


@pytest.mark.parametrize("shape", [(4, 1, 1, 16), (5, 2, 2, 32), (12, 7, 3, 17), (8, 20, 20, 16), (4, 5, 200, 16)])
def test_the_gradients_on_small_maps(shape):
    rng = np.random.default_rng(0)
    maps, weights = rng.normal(size=shape), rng.normal(size=(*shape[:3], 5))
    kernel = rng.normal(size=(3, 3, shape[3], 5))
    by_padded, by_kernel = np.zeros(np.add(shape, (0, 2, 2, 0))), np.zeros_like(kernel)
    padded = np.pad(maps, [(0, 0), (1, 1), (1, 1), (0, 0)])
    for y, x in np.ndindex(3, 3):
        window = np.s_[:, y : y + shape[1], x : x + shape[2]]
        by_kernel[y, x] = np.einsum("nyxi,nyxo->io", padded[window], weights)
        by_padded[window] += weights @ kernel[y, x].T

    @tf.function
    def gradients(*arguments):
        return tf.gradients(layers.small_map_conv(*arguments), arguments, tf.constant(weights, tf.float32))

    found = gradients(tf.constant(maps, tf.float32), tf.constant(kernel, tf.float32))
    np.testing.assert_allclose(found[0], by_padded[:, 1:-1, 1:-1], atol=1e-4)
    np.testing.assert_allclose(found[1], by_kernel, atol=1e-2)


def test_a_layer_trains_alike_on_any_processor_and_mirrored(monkeypatch):
    rng = np.random.default_rng(0)
    maps, weights = (tf.constant(rng.normal(size=(4, 6, 5, 16)), tf.float32) for _ in range(2))
    strategy = tf.distribute.MirroredStrategy(["/cpu:0"])
    with strategy.scope():
        layer = ConvNorm(16)
        layer(maps)

    def gradient():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(layer(maps, training=True) * weights)
        return tape.gradient(loss, layer.conv.kernel)

    found = {}
    for is_avx2 in (False, True):
        monkeypatch.setattr(environment, "uses_avx2_kernels", lambda answer=is_avx2: answer)
        traced = tf.function(lambda: strategy.run(gradient)).get_concrete_function()
        assert any(op.type == "Conv2DBackpropFilter" for op in traced.graph.get_operations()) != is_avx2
        found[is_avx2] = traced()
    np.testing.assert_allclose(found[True], found[False], atol=1e-3)
