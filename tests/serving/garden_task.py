"""A task written the Model Garden way, with no `serve`."""

import dataclasses

import numpy as np
import tensorflow as tf
import tf_keras
from official.core import base_task, config_definitions, exp_factory, task_factory


@dataclasses.dataclass
class BareConfig(config_definitions.TaskConfig):
    pass


@task_factory.register_task_cls(BareConfig)
class BareTask(base_task.Task):
    def build_model(self):
        return tf_keras.Sequential([tf_keras.layers.Dense(2, kernel_initializer="ones")])

    def build_inputs(self, params, input_context=None):
        pairs = tf.data.Dataset.from_tensor_slices((np.eye(3, dtype=np.float32), np.ones((3, 2), np.float32)))
        return pairs.repeat().batch(3) if params.is_training else pairs.batch(2)

    def build_losses(self, labels, model_outputs, aux_losses=None):
        return tf.reduce_mean(tf.square(labels - model_outputs))


@exp_factory.register_config_factory("test_bare")
def bare():
    optimizer = {"optimizer": {"type": "sgd"}, "learning_rate": {"type": "constant"}}
    return config_definitions.ExperimentConfig(
        task=BareConfig({"train_data": {"global_batch_size": 3, "is_training": True}}),
        trainer=config_definitions.TrainerConfig({"train_steps": 1, "optimizer_config": optimizer}),
    )
