"""What Model Garden's tasks on images share: serving raw images, and what the export is checked against."""

import abc
import copy
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras
from official.common import dataset_fn
from official.core import base_task, config_definitions, input_reader

from official_ext.common.logs import log
from official_ext.data.dataset import DataInfo
from official_ext.data.source import Example
from official_ext.tasks import transfer
from official_ext.tasks.garden.adapter import GardenTask
from official_ext.tasks.predictions import first_of

Outputs = dict[str, tf.Tensor]

# A subclass that replaces one of these may preprocess in ways that the serving modules do not know.
_PIPELINE = ("build_model", "build_inputs", "validation_step")


class ImageTask(GardenTask):
    """One of Model Garden's own tasks, served as ours are: from raw images to outputs of a declared kind.

    `serve` runs Model Garden's serving module. `evaluated_examples` runs its validation pipeline, which is
    separate code, so the export's check compares the two. `measure` and `summarize` are for that check only:
    validation reports Model Garden's own scores.

    Attributes:
        wraps: The class whose pipeline and steps a subclass of this one knows.
    """

    wraps: type
    takes_raw_images = True

    @classmethod
    def knows(cls, task: base_task.Task) -> bool:
        return all(getattr(type(task), name) is getattr(cls.wraps, name) for name in _PIPELINE)

    @property
    def is_servable(self) -> bool:
        """Whether, with these settings, the serving module can give what validation scores."""
        return True

    @property
    def input_size(self) -> tuple[int, int]:
        height, width = self.task_config.model.input_size[:2]
        return height, width

    @property
    def info(self) -> DataInfo:
        """Model Garden knows its classes only by their ids."""
        return DataInfo([str(index) for index in range(self.task_config.model.num_classes)])

    def initialize(self, model: tf_keras.Model) -> None:
        """Model Garden's loader does not know the keys of our checkpoints, so those are loaded as for our tasks."""
        location, modules = self.task_config.init_checkpoint, self.task_config.init_checkpoint_modules
        start = transfer.InitCheckpoint.find(location, modules) if location else None
        if start and tf.io.gfile.exists(f"{start.prefix}.state.json"):
            transfer.load(model, start, [])
        else:
            super().initialize(model)

    def blank_features(self, model: tf_keras.Model, side: int = 32) -> tf.Tensor:
        return tf.zeros([1, *self.input_size, 3])

    def served_input(self) -> tf.TensorSpec:
        export_config = getattr(self.task_config, "export_config", None)
        if export_config is not None and export_config != type(export_config)():
            log.warning("task.export_config has no effect: the outputs have the form that `predict` reads.")
        return tf.TensorSpec([None, None, 3], tf.uint8)

    @abc.abstractmethod
    def serve(self, model: tf_keras.Model, images: tf.Tensor) -> Outputs:
        """From uint8 images [batch, height, width, 3] to the served outputs."""

    @abc.abstractmethod
    def evaluated(self, model: tf_keras.Model, features: tf.Tensor, labels: Any, image_size: tf.Tensor) -> Outputs:
        """The same outputs, from a batch of the validation pipeline, by the call that validation makes."""

    @abc.abstractmethod
    def decode(self, record: Any) -> dict[str, tf.Tensor]:
        """A validation record as a raw `image` and its labels."""

    def serving_module(self, module_class: type, model: tf_keras.Model) -> Any:
        settings = copy.deepcopy(self.task_config)
        # The modules take their preprocessing from the training split, but it is the other that was scored.
        vars(settings)["train_data"] = settings.validation_data
        if hasattr(settings, "export_config"):
            vars(settings)["export_config"] = type(settings.export_config)()
        params = config_definitions.ExperimentConfig(task=settings)
        return module_class(params, batch_size=None, input_image_size=list(self.input_size), model=model)

    def _check_params(self) -> Any:
        """The validation data's settings, changed so that two pipelines give the same examples in turn."""
        params = copy.deepcopy(self.task_config.validation_data)
        params.override({"global_batch_size": 1, "deterministic": True, "cache": False, "dtype": "float32"})
        if hasattr(params, "decode_jpeg_only"):
            params.decode_jpeg_only = False  # Decoding only a JPEG's crop gives other colours at the crop's edge.
        return params

    def _raw_examples(self, limit: int) -> Iterator[Example]:
        params = self._check_params()
        reader = input_reader.InputReader(params, dataset_fn.pick_dataset_fn(params.file_type), self.decode)
        return map(first_of, itertools.islice(reader.read(), limit))

    def typical_inputs(self, limit: int) -> Iterator[np.ndarray]:
        return (example["image"] for example in self._raw_examples(limit))

    def evaluated_examples(self, model: tf_keras.Model, limit: int) -> Iterator[tuple[Example, Example]]:
        evaluated = tf.function(functools.partial(self.evaluated, model))
        batches = self.build_inputs(self._check_params())
        for example, (features, labels) in zip(self._raw_examples(limit), batches, strict=False):
            yield example, first_of(evaluated(features, labels, tf.constant(example["image"].shape[:2])))


def decode_image(encoded: tf.Tensor, channels: int = 3) -> tf.Tensor:
    return tf.io.decode_image(encoded, channels, expand_animations=False)
