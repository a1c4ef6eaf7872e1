"""A field of your own: a detector whose objects each have a point, their `tip`.

official-ext train --import=experiments/own_field/field.py --experiment=own_field --data=demo

It also trains on COCO or YOLO files that have one keypoint for each object.
"""

import dataclasses

import cv2
import numpy as np
import tensorflow as tf
from official.core import exp_factory, task_factory

from official_ext import config, kinds, losses
from official_ext.tasks import Example, Request, Source, Split
from official_ext.tasks.detection import heads
from official_ext.tasks.detection.config import DetectionTaskConfig
from official_ext.tasks.detection.task import DetectionTask

# The field. Its kind moves it with the pixels, merges it across tiles, scores, draws and writes it.
TIP = kinds.Points("tip")


class TipBranch(heads.Branch):
    """Each slot gives the tip's offset from its own centre, in cells."""

    def tips(self, logits: tf.Tensor, grid: heads.Grid) -> tf.Tensor:
        """[batch, slots, 2], in fractions of the input."""
        return (grid.slot_centres + logits * grid.slot_strides[:, None]) / np.float32(grid.size)

    def loss(self, inputs: losses.LossInputs) -> losses.Loss:
        grid, known = inputs.grid, inputs.labels["slot_tip_known"]
        pixels = (self.tips(inputs.logits, grid) - inputs.labels["slot_tip"]) * np.float32(grid.size)
        errors = tf.abs(pixels) / grid.slot_strides[:, None] * known
        return losses.Loss(tf.reduce_sum(errors, axis=[1, 2]), tf.reduce_sum(known, axis=[1, 2]))

    def decode(self, logits: tf.Tensor, found: heads.Detections) -> tf.Tensor:
        return found.to_image(found.gather(self.tips(logits, found.grid)))


def make_example(rng: np.random.Generator) -> Example:
    """Up to four darts that point anywhere, each in its own quarter of a noisy picture."""
    size = rng.integers(112, 160, size=2)
    image = rng.integers(0, 90, (*size, 3), np.uint8)
    boxes, tips, classes = [], [], rng.integers(2, size=rng.integers(1, 5))
    for quarter, label in zip(rng.permutation(4), classes, strict=False):
        centre = (np.array(divmod(quarter, 2)) + rng.uniform(0.45, 0.55, 2)) * size / 2
        angles = rng.uniform(0, 2 * np.pi) + np.array([0, 2.6, -2.6])
        corners = np.rint(centre + rng.uniform(16, 24) * np.stack([np.sin(angles), np.cos(angles)], axis=1))
        cv2.fillConvexPoly(image, corners[:, ::-1].astype(np.int32), ((255, 90, 60), (70, 170, 255))[label])
        cv2.circle(image, corners[0, ::-1].astype(int).tolist(), 3, (255, 255, 255), cv2.FILLED)
        boxes.append([*corners.min(axis=0) / size, *(corners.max(axis=0) + 1) / size])
        tips.append((corners[0] + 0.5) / size)
    return {"image": image, "boxes": np.float32(boxes), "classes": classes, "tip": np.float32(tips)}


@dataclasses.dataclass
class TipConfig(DetectionTaskConfig):
    """The detector's keys. The class picks the task."""


@task_factory.register_task_cls(TipConfig)
class TipTask(DetectionTask):
    best_metric = "tip_AP"
    label_kinds = output_kinds = (kinds.Boxes(fields=[TIP]),)
    branches = (TipBranch(TIP, values=2),)

    def read_data(self, request: Request) -> Source:
        if request.location != "demo":
            return super().read_data(request)
        train = Split.generated("darts", request.demo_examples, make_example, seed=1)
        validation = Split.generated("darts", max(1, request.demo_examples // 4), make_example, seed=2)
        return Source("generated darts", {"train": train, "validation": validation}, classes=["red", "blue"])


@exp_factory.register_config_factory("own_field")
def own_field() -> config.ExperimentConfig:
    """A detector that also finds each object's tip, on the cached features of a frozen ResNet."""
    task = TipConfig()
    task.override(
        {
            "model": {
                "input_size": [160, 160],
                "backbone": {"type": "resnet"},
                "decoder": {"type": "detail"},
                "head": {"type": "anchor_free"},
            },
            "freeze_backbone": True,
            "feature_cache": {"views": 4},
            "augmentation": {"flip_vertical": True},
            "train_data": {"global_batch_size": 8},
        }
    )
    trainer = config.TrainerConfig(train_steps=600, optimizer_config=config.cosine_recipe("adamw", 4e-3))
    return config.ExperimentConfig(task=task, trainer=trainer)
