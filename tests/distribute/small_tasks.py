"""Two tasks that trace in a second: one on our base task, and one written the Model Garden way."""

import dataclasses

import numpy as np
import tensorflow as tf
import tf_keras
from official.core import base_task, config_definitions, exp_factory, task_factory

from official_ext import config, replica
from official_ext.tasks import Loss, Source, Split, Task

TRAINER = {
    "train_steps": 3,
    "optimizer_config": {
        "optimizer": {"type": "sgd", "sgd": {"momentum": 0.9}},
        "learning_rate": {"type": "constant", "constant": {"learning_rate": 0.05}},
    },
}
BATCHES = {"train_data": {"global_batch_size": 4, "is_training": True}, "validation_data": {"global_batch_size": 4}}


@dataclasses.dataclass
class ColourConfig(config.TaskConfig):
    norm: bool = config.setting(True, "Whether the model has a batch norm.")
    loss_factor: float = config.setting(1.0, "Scales the loss.")


def make_example(rng):
    image = rng.integers(0, 256, (4, 4, 3), np.uint8)
    return {"image": image, "colour": (image.mean((0, 1)) / 64).astype(np.float32), "weight": np.float32(rng.random())}


@task_factory.register_task_cls(ColourConfig)
class ColourTask(Task):
    """Regresses an image's mean colour. The examples weigh differently, so replicas' shares do too."""

    def read_data(self, request):
        sizes = {"train": request.demo_examples, "validation": request.demo_examples // 4}
        return Source("colours", {name: Split.generated(name, n, make_example, seed=n) for name, n in sizes.items()})

    def augment(self, example, draw):
        return {**example, "image": np.roll(example["image"], draw.rng.integers(4), 0)}

    def build_model(self):
        layers = tf_keras.layers
        norm = [replica.BatchNorm()] if self.task_config.norm else []
        return tf_keras.Sequential([layers.Flatten(), layers.Dense(6), *norm, replica.Dropout(0.3), layers.Dense(3)])

    def compute_losses(self, labels, outputs):
        errors = tf.reduce_mean(tf.square(outputs - labels["colour"]), axis=1)
        return {"loss": Loss(errors * labels["weight"], labels["weight"], self.task_config.loss_factor)}

    def build_metrics(self, training=True):
        return [tf_keras.metrics.MeanAbsoluteError("error")]

    def process_metrics(self, metrics, labels, model_outputs):
        metrics[0].update_state(labels["colour"], model_outputs)

    def postprocess(self, outputs, image_size):
        return {"colour": outputs}

    def measure(self, example, prediction):
        return {"red": prediction["colour"][0]}


@dataclasses.dataclass
class GardenWayConfig(config_definitions.TaskConfig):
    pass


@task_factory.register_task_cls(GardenWayConfig)
class GardenWayTask(base_task.Task):
    """It has Model Garden's own steps, a pipeline that shards itself, and a score that is not a sum."""

    def build_model(self):
        return tf_keras.Sequential([tf_keras.layers.Dense(2)])

    def build_inputs(self, params, input_context=None):
        context = input_context or tf.distribute.InputContext()
        rng = np.random.default_rng(0)
        pairs = tf.data.Dataset.from_tensor_slices(tuple(rng.normal(size=(7, n)).astype(np.float32) for n in (3, 2)))
        pairs = pairs.repeat() if params.is_training else pairs
        pairs = pairs.shard(context.num_input_pipelines, context.input_pipeline_id)
        return pairs.batch(context.get_per_replica_batch_size(params.global_batch_size))

    def build_losses(self, labels, model_outputs, aux_losses=None):
        return tf.reduce_mean(tf.square(labels - model_outputs))

    def build_metrics(self, training=True):
        return [tf_keras.metrics.MeanAbsoluteError("error")]

    def validation_step(self, inputs, model, metrics=None):
        return {**super().validation_step(inputs, model, metrics), "outputs": model(inputs[0])}

    def aggregate_logs(self, state, step_logs):
        return [*(state or []), *(value for outputs in step_logs["outputs"] for value in outputs.numpy().ravel())]

    def reduce_aggregated_logs(self, aggregated_logs, global_step=None):
        return {"median": float(np.median(aggregated_logs))}


@exp_factory.register_config_factory("test_colour")
def colour():
    task = ColourConfig({**BATCHES, "model": {"input_size": [4, 4]}, "data": {"path": "demo", "demo_examples": 20}})
    return config.ExperimentConfig(task=task, trainer=config.TrainerConfig(TRAINER))


@exp_factory.register_config_factory("test_garden_way")
def garden_way():
    return config_definitions.ExperimentConfig(
        task=GardenWayConfig(BATCHES), trainer=config_definitions.TrainerConfig(TRAINER)
    )
