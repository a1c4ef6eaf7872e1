import cv2
import numpy as np
import tensorflow as tf

from official_ext.tasks.base import image_ops

IMAGE = np.random.default_rng(0).integers(0, 256, (48, 60, 3), np.uint8)


def test_a_whole_multiple_is_averaged():
    expected = IMAGE.reshape(16, 3, 12, 5, 3).mean(axis=(1, 3))
    np.testing.assert_allclose(image_ops.resize(tf.constant(IMAGE[None]), (16, 12))[0], expected, atol=1e-3)


def test_a_mild_change_is_bilinear():
    expected = cv2.resize(np.float32(IMAGE), (75, 30))
    np.testing.assert_allclose(image_ops.resize(tf.constant(IMAGE[None]), (30, 75))[0], expected, atol=1e-2)


def test_bicubic_enlarging_is_opencvs_and_shrinking_is_unchanged():
    any_size = tf.TensorSpec([None, None, None, 3], tf.uint8)
    for size in np.random.default_rng(0).integers(1, 130, (12, 2)).tolist():
        resize = tf.function(lambda images, size=size: image_ops.resize_bicubic(images, size), [any_size])
        shrunk = image_ops.resize(tf.constant(IMAGE[None]), np.minimum(size, IMAGE.shape[:2]).tolist())[0].numpy()
        expected = cv2.resize(shrunk, size[::-1], interpolation=cv2.INTER_CUBIC).clip(0, 255)
        np.testing.assert_allclose(resize(IMAGE[None])[0], expected, atol=1e-2, err_msg=str(size))
