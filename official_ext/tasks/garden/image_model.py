"""What Model Garden's tasks on images share: serving raw images, and what the export is checked against."""

import abc
import copy
import functools
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
import tf_keras
from official.common import dataset_fn
from official.core import config_definitions, input_reader

from official_ext import kinds
from official_ext.data.source import Example
from official_ext.tasks.garden import inputs

Outputs = dict[str, tf.Tensor]


class ImageModel(abc.ABC):
    """One of Model Garden's tasks, seen as ours are: from raw images to outputs of a declared kind.

    `serve` runs Model Garden's serving module. `validation_pairs` runs its validation pipeline, which is
    separate code, so the export's check compares the two.

    Attributes:
        garden_task: The class whose pipeline and steps a subclass of this one describes.
    """

    garden_task: type
    best_metric: str
    output_kinds: tuple[kinds.Kind, ...]

    def __init__(self, task: Any) -> None:
        self.task, self.settings = task, task.task_config

    @property
    def input_size(self) -> tuple[int, int]:
        height, width = self.settings.model.input_size[:2]
        return height, width

    @property
    def classes(self) -> list[str]:
        """Model Garden knows its classes only by their ids."""
        return [str(index) for index in range(self.settings.model.num_classes)]

    def why_not_servable(self) -> str | None:
        """The setting that keeps the serving module from giving what validation scores, if there is one."""
        return None

    @abc.abstractmethod
    def serve(self, model: tf_keras.Model, images: tf.Tensor) -> Outputs:
        """From uint8 images [batch, height, width, 3] to the served outputs."""

    @abc.abstractmethod
    def evaluated(self, model: tf_keras.Model, features: tf.Tensor, labels: Any, image_size: tf.Tensor) -> Outputs:
        """The same outputs, from a batch of the validation pipeline, by the call that validation makes."""

    @abc.abstractmethod
    def decode(self, record: Any) -> dict[str, tf.Tensor]:
        """A validation record as a raw `image` and its labels."""

    @abc.abstractmethod
    def measure(self, example: Example, prediction: Example) -> dict[str, Any]:
        """As `Task.measure`. It scores an export beside its model; validation uses Model Garden's own scores."""

    @abc.abstractmethod
    def summarize(self, sums: dict[str, Any]) -> dict[str, Any]:
        """As `Task.summarize`."""

    def serving_module(self, module_class: type, model: tf_keras.Model) -> Any:
        settings = copy.deepcopy(self.settings)
        # The modules take their preprocessing from the training split, but it is the other that was scored.
        vars(settings)["train_data"] = settings.validation_data
        if hasattr(settings, "export_config"):
            vars(settings)["export_config"] = type(settings.export_config)()
        params = config_definitions.ExperimentConfig(task=settings)
        return module_class(params, batch_size=None, input_image_size=list(self.input_size), model=model)

    def validation_pairs(self, model: tf_keras.Model, limit: int) -> Iterator[tuple[Example, Example]]:
        """The first validation examples, raw, each with the evaluated model's outputs."""
        inputs.require_files(self.settings, "validation_data")
        params = copy.deepcopy(self.settings.validation_data)
        params.override({"global_batch_size": 1, "deterministic": True, "cache": False, "dtype": "float32"})
        if hasattr(params, "decode_jpeg_only"):
            params.decode_jpeg_only = False  # Decoding only a JPEG's crop gives other colours at the crop's edge.
        raw = input_reader.InputReader(params, dataset_fn.pick_dataset_fn(params.file_type), self.decode).read()
        evaluated = tf.function(functools.partial(self.evaluated, model))
        for example, (features, labels) in zip(raw.take(limit), self.task.build_inputs(params), strict=False):
            outputs = evaluated(features, labels, tf.shape(example["image"])[1:3])
            yield _first(example), _first(outputs)


def _first(batch: Outputs) -> Example:
    return {name: value.numpy()[0] for name, value in batch.items()}


def decode_image(encoded: tf.Tensor, channels: int = 3) -> tf.Tensor:
    return tf.io.decode_image(encoded, channels, expand_animations=False)
