"""A task of your own: find the bright dot in a noisy picture.

official-ext train --import=experiments/own_task/task.py --experiment=own_task
"""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras
from official.core import exp_factory, task_factory

from official_ext import config, replica
from official_ext.tasks import Draw, Example, Loss, Request, Source, Split, Task


@dataclasses.dataclass
class KeypointConfig(config.TaskConfig):
    filters: int = config.setting(16, "Filters of each convolution.", minimum=1)


def make_example(rng: np.random.Generator) -> Example:
    """An image of any size, and its point as fractions of the height and width."""
    height, width = rng.integers(48, 96, size=2)
    point = rng.uniform(0.1, 0.9, size=2).astype(np.float32)
    rows, columns = np.ogrid[0.5:height, 0.5:width]
    image = rng.integers(0, 120, (height, width, 3), np.uint8)
    image[np.hypot(rows - point[0] * height, columns - point[1] * width) < 4] = 255
    return {"image": image, "point": point}


@task_factory.register_task_cls(KeypointConfig)
class KeypointTask(Task):
    best_metric = "pixel_error"

    def read_data(self, request: Request) -> Source:
        # To read files, look under request.location and give each Split an Item a file.
        train = Split.generated("dots", request.demo_examples, make_example, seed=1)
        validation = Split.generated("dots", max(1, request.demo_examples // 4), make_example, seed=2)
        return Source("generated dots", {"train": train, "validation": validation})

    def augment(self, example: Example, draw: Draw) -> Example:
        if draw.rng.random() < 0.5:
            return example
        y, x = example["point"]
        return {"image": example["image"][:, ::-1], "point": np.array([y, 1 - x], np.float32)}

    def build_model(self) -> tf_keras.Model:
        layers = []
        for _ in range(3):
            convolution = tf_keras.layers.Conv2D(self.task_config.filters, 3, 2, "same", use_bias=False)
            layers += [convolution, replica.BatchNorm(), tf_keras.layers.ReLU()]
        head = [tf_keras.layers.Flatten(), replica.Dropout(0.1), tf_keras.layers.Dense(2, "sigmoid")]
        return tf_keras.Sequential([*layers, *head])

    def compute_losses(self, labels: dict[str, tf.Tensor], outputs: tf.Tensor) -> dict[str, Loss]:
        return {"loss": Loss(tf.reduce_sum(tf.abs(outputs - labels["point"]), axis=1))}

    def postprocess(self, outputs: tf.Tensor, image_size: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"point": outputs * tf.cast(image_size, tf.float32)}

    def measure(self, example: Example, prediction: Example) -> dict[str, Any]:
        """Each of these is averaged over the validation examples."""
        distance = np.linalg.norm(prediction["point"] - example["point"] * example["image"].shape[:2])
        return {"pixel_error": distance, "within_4_pixels": distance < 4}


@exp_factory.register_config_factory("own_task")
def own_task() -> config.ExperimentConfig:
    """Keypoint regression on generated dots."""
    task = KeypointConfig(model=config.ModelConfig(input_size=[48, 48]))
    trainer = config.TrainerConfig(train_steps=600, optimizer_config=config.cosine_recipe("adam", 3e-3))
    return config.ExperimentConfig(task=task, trainer=trainer)
