"""What one update does, against NumPy, on a linear model."""

import dataclasses
import random

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from official.core import base_task, config_definitions, exp_factory, task_factory
from tensorflow.tsl.profiler.protobuf import xplane_pb2

import official_ext
from official_ext import config
from official_ext.tasks import Loss, Source, Split, Task
from official_ext.training import models
from tests import tiny

pytestmark = pytest.mark.slow

COUNT, RATE = 8, 0.1
KERNEL = "model/backbone/kernel/.ATTRIBUTES/VARIABLE_VALUE"


def make(rng):
    return {"image": rng.random((1, 1, 3), np.float32), "weight": np.float32(rng.integers(0, 5))}


class Linear(tf_keras.Model):
    def __init__(self):
        super().__init__()
        self.backbone = tf_keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")

    def call(self, images):
        return self.backbone(tf.reshape(images, [-1, 3]))[:, 0]


@dataclasses.dataclass
class LinearConfig(config.TaskConfig):
    pass


@task_factory.register_task_cls(LinearConfig)
class LinearTask(Task):
    def read_data(self, request):
        return Source("lines", {name: Split.generated("lines", COUNT, make, 0) for name in ("train", "validation")})

    def preprocess(self, images):
        return images

    def build_model(self):
        return Linear()

    def compute_losses(self, labels, outputs):
        return {"loss/square": Loss(labels["weight"] * tf.square(outputs), labels["weight"], scale=0.5)}

    def postprocess(self, outputs, image_size):
        return {"value": outputs}


@dataclasses.dataclass
class ScalarLossConfig(config.TaskConfig):
    pass


@task_factory.register_task_cls(ScalarLossConfig)
class ScalarLossTask(LinearTask):
    def build_losses(self, labels, model_outputs, aux_losses=None):
        return tf.reduce_mean(tf.square(model_outputs)) / 2


@dataclasses.dataclass
class GardenConfig(config_definitions.TaskConfig):
    pass


@task_factory.register_task_cls(GardenConfig)
class GardenTask(base_task.Task):
    def build_model(self):
        return Linear()

    def build_inputs(self, params, input_context=None):
        pairs = tf.data.Dataset.from_tensor_slices((FEATURES, np.zeros(COUNT, np.float32)))
        return pairs.repeat().batch(COUNT) if params.is_training else pairs.batch(3)

    def train_step(self, inputs, model, optimizer, metrics=None):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(inputs[0]))) / 2
        optimizer.minimize(loss, model.trainable_variables, tape=tape)
        return {self.loss: loss}

    def validation_step(self, inputs, model, metrics=None):
        values = model(inputs[0])
        return {self.loss: tf.reduce_mean(tf.square(values)) / 2, "values": values}

    def aggregate_logs(self, state, step_logs):
        return [*(state or []), *np.concatenate(step_logs["values"])]

    def reduce_aggregated_logs(self, aggregated_logs, global_step=None):
        return {"largest": max(aggregated_logs)}


class Lookup(tf_keras.Model):
    """Every example reads row 1 of a table, whose gradient is sparse, and a bias."""

    def __init__(self):
        super().__init__()
        self.backbone = tf_keras.layers.Embedding(2, 1, "ones")
        self.bias = self.add_weight("bias", (), initializer="ones")

    def call(self, images):
        return self.backbone(tf.ones(tf.shape(images)[:1], tf.int32))[:, 0] + self.bias


@dataclasses.dataclass
class LookupConfig(config.TaskConfig):
    halves_the_rate: bool = False


@task_factory.register_task_cls(LookupConfig)
class LookupTask(LinearTask):
    def build_model(self):
        return Lookup()

    def compute_losses(self, labels, outputs):
        return {"loss": Loss(3 * outputs)}

    def learning_rate_scale(self, variable, step):
        return tf.constant(0.5) if self.task_config.halves_the_rate else 1.0


EXAMPLES = [make(np.random.default_rng([0, index])) for index in range(COUNT)]
FEATURES = np.array([example["image"].ravel() for example in EXAMPLES])
WEIGHTS = np.array([example["weight"] for example in EXAMPLES])
SGD = {"optimizer": {"type": "sgd"}, "learning_rate": {"type": "constant", "constant": {"learning_rate": RATE}}}
WHOLE_BATCH = {"train_data": {"global_batch_size": COUNT, "is_training": True}}
TRAINER = {"train_steps": 1, "optimizer_config": SGD}

for name, kind in (
    ("test_linear", LinearConfig),
    ("test_scalar_loss", ScalarLossConfig),
    ("test_lookup", LookupConfig),
):
    exp_factory.register_config_factory(name)(
        lambda kind=kind: config.ExperimentConfig(
            task=kind({**WHOLE_BATCH, "model": {"input_size": None}}), trainer=config.TrainerConfig(TRAINER)
        )
    )
exp_factory.register_config_factory("test_garden")(
    lambda: config_definitions.ExperimentConfig(
        task=GardenConfig(WHOLE_BATCH), trainer=config_definitions.TrainerConfig(TRAINER)
    )
)


def gradient(kernel, weights=WEIGHTS):
    return (weights * (FEATURES @ kernel)) @ FEATURES / weights.sum()


def train(folder, override="", experiment="test_linear"):
    result = official_ext.train(experiment, model_dir=folder, params_override=[override, "tracking.report=false"])
    return tiny.tensors(folder)[KERNEL].ravel(), result


ONES = np.ones(3)
STEP = RATE * gradient(ONES)


@pytest.mark.parametrize(
    ("override", "step", "tolerance"),
    [
        ("", STEP, 1e-6),
        ("trainer.gradient_accumulation_steps=4", STEP, 1e-6),
        ("runtime.run_eagerly=true", STEP, 1e-6),
        ("task.weight_decay=0.5", STEP + RATE * 0.5, 1e-6),
        ("task.gradient_clip_norm=0.01", RATE * 0.01 * STEP / np.linalg.norm(STEP), 1e-6),
        ("task.backbone_learning_rate_scale=0.25", STEP / 4, 1e-6),
        ("task.backbone_learning_rate_scale=0.25,trainer.optimizer_config.optimizer.type=adamw", RATE / 4, 1e-5),
        ("trainer.optimizer_config.optimizer.type=adam_experimental", RATE, 1e-5),
        ("runtime.mixed_precision_dtype=float16,runtime.loss_scale=128", STEP, 1e-3),
        ("runtime.mixed_precision_dtype=float16,runtime.loss_scale=dynamic", STEP, 1e-3),
        ("runtime.mixed_precision_dtype=bfloat16", STEP, 3e-3),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_one_update(tmp_path, override, step, tolerance):
    kernel, result = train(tmp_path, override)
    np.testing.assert_allclose(kernel, ONES - step, atol=tolerance)
    loss = np.average(np.square(FEATURES @ kernel), weights=WEIGHTS) / 2
    assert result.metrics["validation_loss"] == pytest.approx(loss, rel=1e-5)


def train_lookup(folder, override):
    """How far the table's rows and the bias fell. The gradient is 3 for the second row and for the bias."""
    overrides = [override.replace("OPTIMIZER", "trainer.optimizer_config.optimizer"), "tracking.report=false"]
    official_ext.train("test_lookup", model_dir=folder, params_override=overrides, mode="train")
    found = tiny.tensors(folder)
    table, bias = (found[f"model/{path}/.ATTRIBUTES/VARIABLE_VALUE"] for path in ("backbone/embeddings", "bias"))
    return 1 - np.append(table, bias)


SLOWED = "task.backbone_learning_rate_scale=0.25"
# With so large an epsilon, Adam's first step shows the gradient's size, which it would otherwise divide out.
ADAMW = "OPTIMIZER={type: adamw, adamw: {epsilon: 1.0, beta_2: 0.0}}"


@pytest.mark.parametrize(
    ("override", "steps"),
    [
        (SLOWED, [0, 0.75, 3]),
        (f"{SLOWED},OPTIMIZER.sgd.momentum=0.9,trainer.gradient_accumulation_steps=2", [0, 0.75, 3]),
        (f"{SLOWED},OPTIMIZER.type=adam", [0, 0.25, 1]),
        (f"{SLOWED},task.weight_decay=0.5", [0.125, 0.875, 3]),
        ("task.halves_the_rate=true", [0, 1.5, 1.5]),
        ("OPTIMIZER={type: sgd_experimental, sgd_experimental: {jit_compile: false}}", [0, 3, 3]),
        (f"{ADAMW},task.gradient_clip_norm=0", [0, 0.75, 0.75]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_one_update_of_a_sparse_and_a_dense_variable(tmp_path, override, steps):
    np.testing.assert_allclose(train_lookup(tmp_path, override), RATE * np.array(steps), atol=1e-5)


def test_adamw_clips_by_default_and_in_a_config_of_format_1(tmp_path):
    stored = tmp_path / "params.yaml"
    stored.write_text("format_version: 1\ntask: {gradient_clip_norm: 0.0}")
    assert official_ext.load_config("test_linear", config_file=stored).task.gradient_clip_norm is None
    kernel, _ = train(tmp_path / "run", ADAMW.replace("OPTIMIZER", "trainer.optimizer_config.optimizer"))
    clipped = STEP / np.linalg.norm(STEP)
    assert np.linalg.norm(gradient(ONES)) > 1.1
    np.testing.assert_allclose(kernel, ONES - RATE * clipped / (clipped + 1), atol=1e-6)


def test_an_optimizer_that_cannot_scale_its_rate_is_refused(tmp_path):
    with pytest.raises(official_ext.UserError, match="cannot scale the learning rate"):
        train_lookup(tmp_path, "task.halves_the_rate=true,OPTIMIZER.type=sgd_experimental")


def test_biases_warm_up_from_their_own_rate(tmp_path):
    warmup = "trainer.optimizer_config.warmup={type: linear, linear: {warmup_steps: 4, warmup_learning_rate: 0.02}}"
    fell = train_lookup(tmp_path, f"{warmup},trainer.train_steps=5,task.bias_warmup_learning_rate=0.4")
    rates, extras = np.array([0.02, 0.04, 0.06, 0.08, 0.1]), np.array([0.4, 0.3, 0.2, 0.1, 0])
    np.testing.assert_allclose(fell, [0, 3 * rates.sum(), 3 * (rates + extras).sum()], rtol=1e-5)


def test_the_callers_random_numbers_are_left_alone(tmp_path):
    def draws(between):
        tf_keras.utils.set_random_seed(123)
        tf.random.uniform([])
        between()
        layer = tf_keras.initializers.RandomNormal()([])
        return random.random(), np.random.random(), float(tf.random.uniform([])), float(layer)

    with models.preserving_random_state():
        expected = draws(lambda: None)
        assert draws(lambda: train(tmp_path)) == expected
        assert draws(lambda: official_ext.load_model(tmp_path)) == expected


def test_the_average_is_scored_and_the_live_weights_are_untouched(tmp_path):
    ema = "trainer.optimizer_config.ema={average_decay: 0.75, dynamic_decay: false}"
    kernel, _ = train(tmp_path, f"trainer.train_steps=3,{ema}")
    live = average = ONES
    for _ in range(3):
        live = live - RATE * gradient(live)
        average = 0.75 * average + 0.25 * live
    np.testing.assert_allclose(kernel, live, atol=1e-6)
    loss = np.average(np.square(FEATURES @ average), weights=WEIGHTS) / 2
    assert official_ext.evaluate(tmp_path).metrics["validation_loss"] == pytest.approx(loss, rel=1e-5)


@pytest.mark.parametrize("experiment", ["test_scalar_loss", "test_garden"])
def test_tasks_written_the_model_garden_way(tmp_path, experiment):
    kernel, result = train(tmp_path, experiment=experiment)
    np.testing.assert_allclose(kernel, ONES - RATE * gradient(ONES, np.ones(COUNT)), atol=1e-6)
    expected = {"num_examples": COUNT, "validation_loss": np.mean(np.square(FEATURES @ kernel)) / 2}
    if experiment == "test_garden":
        expected["largest"] = (FEATURES @ kernel).max()
    assert result.metrics == pytest.approx(expected) == official_ext.evaluate(tmp_path).metrics


def test_one_profile_holds_the_chosen_steps(tmp_path):
    train(tmp_path, "trainer.train_steps=5,trainer.steps_per_loop=1,trainer.profile_steps=[2,4]")
    (path,) = (tmp_path / "train").rglob("*.xplane.pb")
    names = [
        plane.event_metadata[event.metadata_id].name
        for plane in xplane_pb2.XSpace.FromString(path.read_bytes()).planes
        for line in plane.lines
        for event in line.events
    ]
    assert names.count("loop_fn") == 3
