"""A kind of your own: keypoints, with a task that finds two discs.

official-ext train --import=experiments/own_kind/kind.py --experiment=own_kind
"""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras
from official.core import exp_factory, task_factory

from official_ext import config, kinds, replica
from official_ext.data import augment
from official_ext.kinds import Arrays, Field
from official_ext.tasks import Draw, Example, Loss, Request, Source, Split, Task


@kinds.register("keypoints")
@dataclasses.dataclass(frozen=True)
class Keypoints(kinds.Kind):
    """One point for each class, as (y, x) in fractions of the image."""

    style = "marks"
    tolerance: float = 0.5  # Pixels by which an export may differ.

    @property
    def label_fields(self) -> dict[str, Field]:
        return {"points": Field("float", ("n", 2)), "visible": Field("bool", ("n",))}

    @property
    def output_fields(self) -> dict[str, Field]:
        return {"points": Field("float", ("n", 2))}

    def count(self, example: Arrays) -> dict[int, int]:
        return dict.fromkeys(np.flatnonzero(example["visible"]).tolist(), 1)

    def warp(self, example: Arrays, transform: kinds.Transform) -> Arrays:
        points = transform.points(example["points"])
        return {"points": points, "visible": example["visible"] & (np.abs(points - 0.5) <= 0.5).all(axis=1)}

    def draw_labels(self, canvas: kinds.Canvas, example: Arrays) -> None:
        for label in np.flatnonzero(example["visible"]):
            x, y = example["points"][label, ::-1] * canvas.image.size
            canvas.pen.ellipse((x - 5, y - 5, x + 5, y + 5), canvas.color(label), "white")
            canvas.tag(label)

    def draw_outputs(self, canvas: kinds.Canvas, outputs: Arrays) -> None:
        self.draw_labels(canvas, {**outputs, "visible": np.ones(len(outputs["points"]), bool)})

    def write(self, writer: kinds.Writer, outputs: Arrays) -> None:
        pixels = (outputs["points"] * writer.size).round(2)
        writer.json_rows({"name": writer.class_name(label), "x": x, "y": y} for label, (y, x) in enumerate(pixels))

    def compare(self, comparison: kinds.Comparison, expected: Arrays, found: Arrays, size: Any) -> list[str]:
        distances = np.linalg.norm((expected["points"] - found["points"]) * size, axis=1)
        comparison.add_difference("point_pixels", distances.max(), limit=self.tolerance)
        return ["points"]


@dataclasses.dataclass
class DiscsConfig(config.TaskConfig):
    augmentation: augment.AugmentationConfig = config.section(augment.AugmentationConfig)


def make_example(rng: np.random.Generator) -> Example:
    """A large and a small disc in noise."""
    size, points = rng.integers(48, 96, size=2), rng.uniform(0.2, 0.8, (2, 2)).astype(np.float32)
    rows, columns = np.ogrid[0.5 : size[0], 0.5 : size[1]]
    image = rng.integers(0, 80, (*size, 3), np.uint8)
    for (y, x), radius, color in zip(points * size, (7, 4), ((255, 255, 255), (255, 0, 0)), strict=True):
        image[np.hypot(rows - y, columns - x) < radius] = color
    return {"image": image, "points": points, "visible": np.ones(2, bool)}


@task_factory.register_task_cls(DiscsConfig)
class DiscsTask(Task):
    best_metric = "pixel_error"
    label_kinds = output_kinds = (Keypoints(),)

    def read_data(self, request: Request) -> Source:
        train = Split.generated("discs", request.demo_examples, make_example, seed=1)
        validation = Split.generated("discs", max(1, request.demo_examples // 4), make_example, seed=2)
        return Source("generated discs", {"train": train, "validation": validation}, classes=["large", "small"])

    def augment(self, example: Example, draw: Draw) -> Example:
        settings = self.task_config
        return augment.augment(example, settings.model.input_size, settings.augmentation, draw.rng, self.label_kinds)

    def build_model(self) -> tf_keras.Model:
        layers = []
        for _ in range(3):
            layers += [tf_keras.layers.Conv2D(16, 3, 2, "same"), replica.BatchNorm(), tf_keras.layers.ReLU()]
        head = [tf_keras.layers.Flatten(), tf_keras.layers.Dense(4, "sigmoid"), tf_keras.layers.Reshape((2, 2))]
        return tf_keras.Sequential([*layers, *head])

    def compute_losses(self, labels: dict[str, tf.Tensor], outputs: tf.Tensor) -> dict[str, Loss]:
        visible = tf.cast(labels["visible"], tf.float32)
        errors = tf.reduce_sum(tf.abs(outputs - labels["points"]), axis=2)
        return {"loss": Loss(tf.reduce_sum(errors * visible, axis=1), tf.reduce_sum(visible, axis=1))}

    def postprocess(self, outputs: tf.Tensor, image_size: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"points": outputs}

    def measure(self, example: Example, prediction: Example) -> dict[str, Any]:
        offsets = (prediction["points"] - example["points"]) * example["image"].shape[:2]
        return {"pixel_error": np.linalg.norm(offsets, axis=1).mean()}


@exp_factory.register_config_factory("own_kind")
def own_kind() -> config.ExperimentConfig:
    """Two keypoints on generated discs, as a kind of label and output."""
    augmentation = augment.AugmentationConfig(quarter_turns=True, rotation=20, scale=[1.0, 1.3])
    task = DiscsConfig(model=config.ModelConfig(input_size=[48, 48]), augmentation=augmentation)
    trainer = config.TrainerConfig(train_steps=600, optimizer_config=config.cosine_recipe("adam", 3e-3))
    return config.ExperimentConfig(task=task, trainer=trainer)
