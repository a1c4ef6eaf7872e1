import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from official_ext import replica


def dropped(shape, seed=3, step=5, place=0, calls=1):
    with replica.keyed(tf.constant([[seed, step, place]], tf.int64)):
        return [replica.Dropout(0.25)(tf.ones(shape), training=True).numpy() for _ in range(calls)][-1]


def test_dropout_keeps_the_stated_share_and_the_mean():
    values = dropped([100, 1000])
    assert np.unique(values) == pytest.approx([0, 4 / 3])
    assert (values == 0).mean() == pytest.approx(0.25, abs=0.005)
    assert np.abs(np.corrcoef(values) - np.eye(100)).max() < 0.2


@pytest.mark.parametrize("shape", [(1,), (7,), (3, 5, 2), (16,)])
def test_an_example_has_one_mask_however_the_batch_is_split(shape):
    parts = [dropped([size, *shape], place=place) for place, size in ((0, 1), (1, 20), (21, 11))]
    np.testing.assert_array_equal(np.concatenate(parts), dropped([32, *shape]))


@pytest.mark.parametrize("change", [{"seed": 4}, {"step": 6}, {"place": 1}, {"calls": 2}])
def test_masks_are_independent_across_seeds_steps_places_and_layers(change):
    agreement = (dropped([1, 20000]) == dropped([1, 20000], **change)).mean()
    assert agreement == pytest.approx(0.25**2 + 0.75**2, abs=0.015)


def test_a_sequential_model_that_rebuilds_itself_draws_the_same_mask():
    model = tf_keras.Sequential([replica.Dropout(0.25)])
    model(tf.ones([1, 50]))
    with replica.keyed(tf.constant([[3, 5, 0]], tf.int64)):
        np.testing.assert_array_equal(model(tf.ones([4, 50]), training=True), dropped([4, 50]))


def test_dropout_is_off_in_inference_and_needs_keys_in_training():
    np.testing.assert_array_equal(replica.Dropout(0.5)(tf.ones([2, 3])), 1)
    with pytest.raises(RuntimeError, match="keyed"):
        replica.Dropout(0.5)(tf.ones([2, 3]), training=True)


class Twins(replica.Collectives):
    """Two replicas in one eager step: the other one holds `others`, and its sums are differentiable too."""

    def __init__(self, others):
        super().__init__()
        self.others = tf.cast(tf.reshape(others, [-1, others.shape[-1]]), tf.float64)

    def count(self):
        return 2

    def sum_across(self, value):
        return value + tf.stack([tf.reduce_mean(self.others, 0), tf.reduce_mean(self.others**2, 0)])


def by_hand(inputs, gamma, beta, upstream, epsilon=1e-5):
    """Batch norm's outputs and gradients, from the formulas of Ioffe and Szegedy."""
    x, dy = (each.reshape(-1, each.shape[-1]).astype(np.float64) for each in (inputs, upstream))
    deviation = np.sqrt(x.var(0) + epsilon)
    unit = (x - x.mean(0)) / deviation
    dx = gamma / deviation * (dy - dy.mean(0) - unit * (dy * unit).mean(0))
    return (gamma * unit + beta).reshape(inputs.shape), dx.reshape(inputs.shape), (dy * unit).sum(0), dy.sum(0)


@pytest.mark.parametrize("shape", [(4, 3, 5, 2), (6, 2), (2, 1, 1, 2)])
@pytest.mark.parametrize("replicas", [1, 2])
def test_batch_norm_against_its_formulas(shape, replicas):
    rng = np.random.default_rng(0)
    inputs, upstream = (rng.normal(3, 2, shape).astype(np.float32) for _ in range(2))
    own = len(inputs) // replicas
    upstream[own:] = 0
    gamma, beta = np.float32([0.5, -2]), np.float32([1, 0.25])
    layer = replica.BatchNorm(momentum=0.8)
    layer(inputs)
    layer.set_weights([gamma, beta, np.zeros(2), np.ones(2)])
    mine = tf.constant(inputs[:own])
    with replica.using(Twins(inputs[own:]) if replicas > 1 else replica.Collectives()), tf.GradientTape() as tape:
        tape.watch(mine)
        outputs = layer(mine, training=True)
    found = [outputs, *tape.gradient(outputs, [mine, layer.gamma, layer.beta], tf.constant(upstream[:own]))]
    y, dx, dgamma, dbeta = by_hand(inputs, gamma, beta, upstream)
    for value, expected in zip(found, [y[:own], dx[:own], dgamma, dbeta], strict=True):
        np.testing.assert_allclose(value, expected, atol=5e-4, rtol=1e-4)

    flat = inputs.reshape(-1, 2)
    mean, variance = 0.2 * flat.mean(0), 0.8 + 0.2 * flat.var(0, ddof=1)
    expected = gamma * (inputs - mean) / np.sqrt(variance + 1e-5) + beta
    np.testing.assert_allclose(layer(inputs), expected, atol=1e-4)
    layer.trainable = False
    np.testing.assert_allclose(layer(inputs, training=True), expected, atol=1e-4)


def test_batch_norm_stays_local_when_it_is_not_synchronised():
    inputs = np.random.default_rng(1).normal(size=(8, 2)).astype(np.float32)
    collectives = Twins(inputs + 10)
    collectives.sync_batch_norm = False
    with replica.using(collectives):
        outputs = replica.BatchNorm()(inputs, training=True)
    np.testing.assert_allclose(outputs, by_hand(inputs, 1, 0, inputs)[0], atol=1e-5)
