"""A task of your own on a pretrained backbone: count the dots in a picture.

official-ext train --import=experiments/pretrained_backbone/task.py --experiment=count_dots
"""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras
from official.core import exp_factory, task_factory

from official_ext import backbones, config
from official_ext.tasks import Example, Loss, Request, Source, Split, Task


@dataclasses.dataclass
class CounterConfig(config.ModelConfig):
    backbone: backbones.BackboneConfig = config.section(lambda: backbones.BackboneConfig.of("resnet"))


@dataclasses.dataclass
class CountConfig(config.TaskConfig):
    model: CounterConfig = config.section(lambda: CounterConfig(input_size=[64, 64]))


class Counter(tf_keras.Model):
    def __init__(self, settings: CounterConfig) -> None:
        super().__init__()
        options = backbones.BackboneOptions(settings.input_size, last_level=3)
        self.backbone = backbones.build(settings.backbone, options)
        self.head = tf_keras.layers.Dense(1)

    def call(self, images: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        maps = backbones.coarsest(self.backbone(images, training=training))
        return self.head(tf.reduce_mean(maps, axis=[1, 2]))[:, 0]


def make_example(rng: np.random.Generator) -> Example:
    cells = rng.random((8, 8)) < rng.uniform(0, 0.15)
    image = rng.integers(0, 120, (64, 64, 3), np.uint8)
    image[np.kron(cells, np.pad(np.ones((4, 4), bool), 2))] = 255
    return {"image": image, "count": np.float32(cells.sum())}


@task_factory.register_task_cls(CountConfig)
class CountTask(Task):
    best_metric = "count_error"

    def read_data(self, request: Request) -> Source:
        train = Split.generated("counts", request.demo_examples, make_example, seed=1)
        validation = Split.generated("counts", max(1, request.demo_examples // 4), make_example, seed=2)
        return Source("generated dots", {"train": train, "validation": validation})

    def build_model(self) -> tf_keras.Model:
        return Counter(self.task_config.model)

    def compute_losses(self, labels: dict[str, tf.Tensor], outputs: tf.Tensor) -> dict[str, Loss]:
        return {"loss": Loss(tf.abs(outputs - labels["count"]))}

    def postprocess(self, outputs: tf.Tensor, image_size: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"count": outputs}

    def measure(self, example: Example, prediction: Example) -> dict[str, Any]:
        return {"count_error": abs(prediction["count"] - example["count"])}


@exp_factory.register_config_factory("count_dots")
def count_dots() -> config.ExperimentConfig:
    """Counting generated dots with a pretrained ResNet-18."""
    trainer = config.TrainerConfig(train_steps=200, optimizer_config=config.cosine_recipe("adam", 1e-2))
    return config.ExperimentConfig(task=CountConfig(backbone_learning_rate_scale=0.1), trainer=trainer)
