import cv2
import numpy as np
import tensorflow as tf

from official_ext.tasks import image_ops

IMAGE = np.random.default_rng(0).integers(0, 256, (48, 60, 3), np.uint8)


def test_a_whole_multiple_is_averaged():
    expected = IMAGE.reshape(16, 3, 12, 5, 3).mean(axis=(1, 3))
    np.testing.assert_allclose(image_ops.resize(tf.constant(IMAGE[None]), (16, 12))[0], expected, atol=1e-3)


def test_a_mild_change_is_bilinear():
    expected = cv2.resize(np.float32(IMAGE), (75, 30))
    np.testing.assert_allclose(image_ops.resize(tf.constant(IMAGE[None]), (30, 75))[0], expected, atol=1e-2)
