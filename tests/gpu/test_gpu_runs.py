"""What a run does about the GPUs that it finds. They are mocks here."""

import re
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

import official_ext
from official_ext import UserError, callbacks, replica
from official_ext.config import RuntimeConfig, length
from official_ext.diagnosis import check_devices
from official_ext.distribute import devices
from official_ext.losses import pixels
from official_ext.replica import norm
from official_ext.reporting import listeners
from official_ext.training.trainer import Trainer
from tests import tiny


def claim(capability, **settings):
    """TensorFlow's mock, once a run has claimed two GPUs."""
    fake = mock.MagicMock(sysconfig=tf.sysconfig)
    fake.config.experimental.get_device_details.return_value = {"device_name": "Card", "compute_capability": capability}
    with mock.patch.object(devices, "tf", fake):
        devices.claim_gpus(["first", "second"], RuntimeConfig(**settings))
    return fake


@pytest.mark.parametrize(
    ("capability", "dtype", "warning"),
    [
        ((6, 1), None, None),
        ((7, 5), "float16", None),
        ((9, 0), "bfloat16", None),
        ((12, 0), None, r"capability 12\.0, but this TensorFlow has kernels for 6\.0 to 9\.0.*INVALID_PTX.*sm_120"),
        ((10, 0), None, "built for sm_100"),
        ((5, 2), None, "Use a newer GPU"),
        ((7, 5), "bfloat16", "mixed_precision_dtype=float16"),
        ((6, 1), "float16", "mixed_precision_dtype=float32"),
    ],
)
def test_a_gpu_that_does_not_suit_the_build_or_the_precision_is_named_once(capability, dtype, warning, capsys):
    claim(capability, mixed_precision_dtype=dtype)
    warnings = re.findall("warning: .*", capsys.readouterr().err)
    assert [bool(re.search(warning, each)) for each in warnings] == [True] * bool(warning)


@pytest.mark.parametrize(
    ("capability", "cudnn", "is_named"),
    [
        ((7, 0), "9.11.0.98", True),
        ((6, 1), "9.29.0.1", True),
        ((7, 0), "9.10.2.21", False),
        ((7, 5), "9.29.0.1", False),
    ],
)
def test_a_cudnn_without_code_for_the_gpu_is_named_by_a_run_and_by_doctor(
    capability, cudnn, is_named, tmp_path, monkeypatch, capsys
):
    (package := tmp_path / f"nvidia_cudnn_cu12-{cudnn}.dist-info").mkdir()
    (package / "METADATA").write_text(f"Name: nvidia-cudnn-cu12\nVersion: {cudnn}\n")
    monkeypatch.syspath_prepend(tmp_path)
    claim(capability)
    gpus = [{"device_name": "Card", "compute_capability": capability}]
    checks = check_devices({"cuda": "12.5", "cudnn": "9", "built_for": ["sm_60", "sm_90"], "gpus": gpus}, 1)
    for said in (capsys.readouterr().err, " ".join(f"{check.detail} {check.fix}" for check in checks)):
        assert bool(re.search(f"cuDNN {cudnn} has code only.*nvidia-cudnn-cu12<9.11", said)) == is_named


def test_determinism_turns_xla_off_and_says_so(capsys):
    fake = claim((8, 0), enable_xla=True, deterministic=True)
    fake.config.optimizer.set_jit.assert_called_once_with(False)
    fake.config.experimental.enable_op_determinism.assert_called_once()
    assert "turns runtime.enable_xla off" in capsys.readouterr().err


def test_masks_are_resized_as_integers_are():
    masks = np.random.default_rng(0).integers(-1, 70_000, (2, 37, 50), np.int32)
    resized = pixels.mask_like(tf.constant(masks), tf.zeros([2, 5, 13, 1]))
    assert resized.dtype == tf.int32
    np.testing.assert_array_equal(resized, tf.image.resize(masks[..., None], [5, 13], "nearest")[..., 0])


@pytest.mark.parametrize("batch", [1, None])
def test_one_value_a_channel_leaves_a_finite_variance(batch, monkeypatch):
    def as_cudnn(images, *arguments, **keywords):
        outputs, mean, _ = tf.compat.v1.nn.fused_batch_norm(images, *arguments, **keywords)
        count = tf.cast(tf.size(images[..., 0]), tf.float32)
        return outputs, mean, tf.math.reduce_variance(images, [0, 1, 2]) * count / (count - 1)

    monkeypatch.setattr(norm, "_fused", as_cudnn)
    layer = replica.BatchNorm(momentum=0.75)
    step = tf.function(lambda x: layer(x, training=True), input_signature=[tf.TensorSpec([batch, 1, 1, 2])])
    step([[[[4.0, 8.0]]]])
    np.testing.assert_allclose([layer.moving_mean, layer.moving_variance], [[1, 2], [0.75, 0.75]])


@pytest.mark.parametrize(
    ("replicas", "synchronised", "shape", "advice"),
    [
        (8, False, [2, 1, 1, 3], "two values.*runtime.sync_batch_norm=true"),
        (1, True, [1, 3], "one value.*Raise task.train_data.global_batch_size"),
        (8, True, [2, 1, 1, 3], None),
        (8, False, [1, 2, 2, 3], None),
    ],
)
def test_too_few_values_for_batch_norm_give_one_warning(replicas, synchronised, shape, advice, capsys):
    collectives = replica.Collectives(synchronised)
    with mock.patch.object(collectives, "count", lambda: replicas), replica.using(collectives):
        for _ in range(2):
            replica.BatchNorm()(tf.ones(shape), training=True)
    warnings = re.findall("warning: .*", capsys.readouterr().err)
    assert [bool(re.search(advice, each)) for each in warnings] == [True] * bool(advice)


@pytest.mark.parametrize("experiment", tiny.SHIPPED)
def test_a_gpu_recipe_suits_eight_gpus(experiment):
    config = official_ext.load_config(experiment, recipe="gpu")
    at_once, rest = divmod(config.task.train_data.global_batch_size, 8 * config.trainer.gradient_accumulation_steps)
    assert not rest and (config.runtime.sync_batch_norm or at_once > 2)


def test_yolo_cocos_activations_fit_a_gpu_of_16_gb():
    config = official_ext.load_config("yolo_coco", recipe="gpu")
    at_once = config.task.train_data.global_batch_size / config.trainer.gradient_accumulation_steps
    assert 17 * at_once / 64 < 10  # 17 GB at 64 images. The rest is for the weights and cuDNN's workspace.


@pytest.mark.parametrize(
    ("arguments", "step", "gpus", "is_hinted"),
    [
        ({}, 0, ["GPU"], True),
        (
            {"recipe": "cpu", "params_override": "trainer.epochs=3,task.train_data.global_batch_size=32"},
            0,
            ["GPU"],
            True,
        ),
        ({"recipe": "gpu", "params_override": "task.model.input_size=[320,320]"}, 0, ["GPU"], False),
        ({"recipe": "reference"}, 0, ["GPU"], False),
        ({}, 0, [], False),
        ({}, 100, ["GPU"], False),  # A run cannot change its recipe.
    ],
)
def test_the_cpu_recipe_on_a_gpu_points_to_the_other(arguments, step, gpus, is_hinted, monkeypatch, capsys):
    config = official_ext.load_config("yolo_custom", **arguments)
    config = length.with_settings(config, length.derived_settings(config, 500))
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda _: gpus)
    monkeypatch.setattr(listeners, "file_listeners", lambda _: [])
    for listener in listeners.standard_listeners(config):
        listener(callbacks.Started(None, config, None, mock.Mock(count_params=lambda: 1), step, 200))
    assert ("--recipe=gpu" in capsys.readouterr().err) == is_hinted


def run_out_of_memory(*_):
    tf.zeros([1 << 55])


@pytest.mark.parametrize(
    ("batch", "parts", "replicas", "advice"),
    [
        (64, 2, 4, "with 8 images at a time.*accumulation_steps=4, which keeps the batch of 64.*batch_size=32"),
        (18, 1, 2, "with 9 images at a time.*accumulation_steps=3,.*batch_size=8"),
        (8, 1, 8, "with 1 image at a time. Lower task.model.input_size"),
    ],
)
def test_running_out_of_memory_names_what_halves_the_need(batch, parts, replicas, advice):
    settings = {"task.train_data.global_batch_size": batch, "trainer.gradient_accumulation_steps": parts}
    config = official_ext.load_config("yolo_custom", params_override=settings)
    with pytest.raises(UserError, match=advice), devices.explain_training_oom(config, replicas):
        # The allocator retries for ten seconds before it fails, so only the next test makes it.
        raise tf.errors.ResourceExhaustedError(None, None, "OOM when allocating tensor with shape[8,64,64]")
    with pytest.raises(tf.errors.ResourceExhaustedError), devices.explain_training_oom(config, replicas):
        raise tf.errors.ResourceExhaustedError(None, None, "ckpt-2; No space left on device")


def test_training_and_scoring_give_that_advice(tiny_run, tmp_path, monkeypatch):
    run = tiny_run("own_task")
    monkeypatch.setattr(Trainer, "run_steps", run_out_of_memory)
    with pytest.raises(UserError, match=r"trainer\.gradient_accumulation_steps=2"):
        tiny.train("own_task", tmp_path)
    monkeypatch.setattr("official_ext.training.evaluator.Evaluator.evaluate", run_out_of_memory)
    with pytest.raises(UserError, match=r"task\.validation_data\.global_batch_size=2"):
        official_ext.evaluate(run)
