"""Each GPU recipe, scaled down. A new experiment joins by having one."""

import contextlib
import json
import os
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.eager import context
from tf_keras.src.mixed_precision import loss_scale_optimizer

import official_ext
from official_ext import callbacks, replica
from official_ext.config import keys
from official_ext.distribute import devices
from official_ext.training.trainer import Trainer
from tests import tiny
from tests.gpu import kernels

PRECISION, STEPS = "runtime.mixed_precision_dtype", 3
# These act on the host, or after training.
OUTSIDE_THE_STEP = (
    *("experiment", "task.data.", "task.train_data.", "task.validation_data.", "task.augmentation.", "task.nms."),
    *("task.model.num_classes", "task.ignore_label", "task.tile", "trainer.best_checkpoint", "trainer.epochs"),
)
# Others are made of the same layers and losses, and are run in half precision. These are only traced.
ONLY_TRACED = ("detect", "icnet_cityscapes", "pspnet_pets", "yolo_custom")


def scaled_down(experiment):
    known = keys.flatten(official_ext.load_config(experiment, recipe="gpu").as_dict())
    small = {key: value for key, value in tiny.settings(experiment).items() if key in known and key != PRECISION}
    if not known["task.freeze_backbone"]:
        small.pop("task.feature_cache.views", None)
    # Fewer blocks of the same ops.
    small |= {key: 1 for key in known if key.endswith("_blocks") and known[key]}
    if known.get("task.model.backbone.type", "").startswith("darknet"):
        small["task.model.backbone.type"] = "darknet_tiny"
    # What a GPU of today would choose.
    chosen = {PRECISION: "bfloat16"} if known[PRECISION] == "auto" else {}
    trainer = {"train_steps": STEPS, "steps_per_loop": 1, "checkpoint_interval": 0, "train_tf_while_loop": False}
    # With fewer images, batch norm on the last maps would magnify the rounding.
    data = {"task.train_data.global_batch_size": 16, "task.train_data.num_workers": 0}
    return {**small, **chosen, **data, **{f"trainer.{key}": value for key, value in trainer.items()}}


def distinct_experiments():
    """One for each step. Steps that differ only in a rate or a weight have the same ops, unless it is 0."""
    found = {}
    for name in tiny.SHIPPED:
        config = official_ext.load_config(name, recipe="gpu", params_override=scaled_down(name))
        settings = {
            key: bool(value) if isinstance(value, float) else value
            for key, value in keys.flatten(config.as_dict()).items()
            if not key.startswith(OUTSIDE_THE_STEP)
        }
        found.setdefault((type(config.task), json.dumps(settings, sort_keys=True)), name)
    return list(found.values())


@contextlib.contextmanager
def xla_on_the_cpu():
    """Autoclustering, which a run turns on for GPUs only. Yields a function that counts the compiled clusters."""
    options = tf.compat.v1.ConfigProto()
    options.graph_options.optimizer_options.cpu_global_jit = True
    with (
        mock.patch.object(context.context(), "_config", options),
        mock.patch.object(devices, "claim_gpus"),
        # Optimising the machine code would take most of the time.
        mock.patch.dict(os.environ, XLA_FLAGS="--xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false"),
    ):
        tf.config.optimizer.set_jit("autoclustering")
        context.enable_run_metadata()
        try:
            yield lambda: sum(
                node.op == "_XlaRun"
                for function in context.export_run_metadata().function_graphs
                for graph in function.partition_graphs
                for node in graph.node
            )
        finally:
            context.disable_run_metadata()
            tf.config.optimizer.set_jit(False)


def losses_and_update(experiment, folder, changes):
    """Each step's loss, and what the steps together added to the weights."""
    losses, models, weights = [], [], []

    def listen(event):
        if isinstance(event, callbacks.Stepped):
            losses.append(event.loss)
        if isinstance(event, callbacks.Started):
            models.append(event.model)
        if isinstance(event, callbacks.Started | callbacks.Ended):
            weights.append(np.concatenate([each.numpy().ravel() for each in models[0].trainable_variables]))

    settings = {**scaled_down(experiment), **changes}
    official_ext.train(
        experiment, recipe="gpu", model_dir=folder, mode="train", params_override=settings, listeners=[listen]
    )
    return np.array(losses), weights[1] - weights[0]


@contextlib.contextmanager
def recording_the_step(is_run=True):
    """Yields the ops of a step, from unpacking its batch to the moving average of the weights."""
    operations, step = [], Trainer._update

    def record(self, batch):
        graph = tf.compat.v1.get_default_graph()
        before = len(graph.get_operations())
        step(self, batch)
        operations.extend(graph.get_operations()[before:])
        if not is_run:
            raise tiny.CrashError

    with mock.patch.object(Trainer, "_update", tf.autograph.experimental.do_not_convert(record)):
        yield operations


def assert_suits_a_gpu(operations):
    assert kernels.problems(operations) == []
    assert any(op.type == "Conv2D" and op.outputs[0].dtype in (tf.float16, tf.bfloat16) for op in operations)


@pytest.mark.slow
@pytest.mark.parametrize("experiment", ONLY_TRACED)
def test_the_step_has_gpu_kernels(experiment, tmp_path):
    with recording_the_step(is_run=False) as operations, pytest.raises(tiny.CrashError):
        losses_and_update(experiment, tmp_path, {"runtime.enable_xla": False})
    assert_suits_a_gpu(operations)


@pytest.mark.slow
@pytest.mark.parametrize("experiment", [name for name in distinct_experiments() if name not in ONLY_TRACED])
def test_the_step_has_gpu_kernels_and_follows_float32(experiment, tmp_path, monkeypatch):
    # A tiny model's gradients are large, and its first steps would be skipped for overflow.
    monkeypatch.setattr(loss_scale_optimizer, "_DEFAULT_INITIAL_SCALE", 128)
    uses_xla = official_ext.load_config(experiment, recipe="gpu").runtime.enable_xla
    with recording_the_step() as operations, xla_on_the_cpu() if uses_xla else contextlib.nullcontext() as clusters:
        losses, update = losses_and_update(experiment, tmp_path / "own", {})
        assert not uses_xla or clusters()
    eager_float32 = {PRECISION: None, "trainer.train_tf_function": False}
    plain_losses, plain_update = losses_and_update(experiment, tmp_path / "plain", eager_float32)
    assert_suits_a_gpu(operations)
    assert len(losses) == STEPS
    np.testing.assert_allclose(losses, plain_losses, rtol=0.005)
    # Adam makes whole steps of rounding errors in tiny gradients. No update at all would be 1 away.
    assert np.linalg.norm(update - plain_update) < 0.7 * np.linalg.norm(plain_update)


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16])
def test_synchronised_batch_norm_has_gpu_kernels(dtype):
    """One replica, as above, has no use for it."""
    collectives, layer = replica.Collectives(True), replica.BatchNorm(dtype=f"mixed_{dtype.name}")

    def gradients(images):
        return tf.gradients(layer(images, training=True), [images, *layer.trainable_variables])

    with mock.patch.multiple(collectives, count=lambda: 8, sum_across=tf.identity), replica.using(collectives):
        assert replica.collectives.batch_norm_is_synchronised()
        assert kernels.problems_of(gradients, tf.TensorSpec([2, 16, 16, 96], dtype)) == []


def test_the_search_finds_each_kind_of_problem():
    def gradient(images):
        return tf.gradients(tf.image.resize(images, [64, 64], "nearest"), images)

    def in_a_branch(masks):
        return tf.cond(masks[0, 0, 0, 0] > 0, lambda: tf.image.resize(masks, [32, 32], "nearest"), lambda: masks)

    masks, images = (tf.TensorSpec([1, 32, 32, 1], dtype) for dtype in (tf.int32, tf.float32))
    assert "ResizeNearestNeighbor(int32) has no GPU kernel" in str(kernels.problems_of(in_a_branch, masks))
    assert "Maximum(int32) computes on the host" in str(kernels.problems_of(lambda each: tf.maximum(each, 0), masks))
    assert "refuses determinism" in str(kernels.problems_of(gradient, images))
    assert kernels.problems_of(tf.nn.relu, images) == []


def test_xla_draws_the_same_dropout_numbers():
    def draw(key):
        with replica.keyed(key):
            return tf.sqrt(replica.uniform(tf.constant([4, 50])) * 2 + 1) * 3 - 1

    key = tf.constant([[3, 5, 2]], tf.int64)
    with xla_on_the_cpu() as clusters:
        compiled = tf.function(draw, autograph=False)
        drawn = [compiled(key) for _ in range(3)]  # XLA compiles a cluster once it has run.
        assert clusters()
    np.testing.assert_allclose(drawn, [draw(key)] * 3, rtol=1e-5)
