"""Model Garden's image classifiers."""

from typing import Any

import tensorflow as tf
import tf_keras
from official.vision import tasks
from official.vision.dataloaders import classification_input, tfds_factory
from official.vision.ops import preprocess_ops
from official.vision.serving import image_classification

from official_ext import kinds
from official_ext.data.source import Example
from official_ext.tasks.garden.image_task import ImageTask, Outputs, decode_image


class ValidationCropModule(image_classification.ClassificationModule):
    """The stock module ignores `center_crop_fraction` and `tf_resize_method`, which validation follows."""

    def _crop_and_resize(self, image: tf.Tensor) -> tf.Tensor:
        data = self.params.task.validation_data
        if data.aug_crop:
            image = preprocess_ops.center_crop_image(image, data.center_crop_fraction)
        return tf.image.resize(image, list(self._input_image_size), data.tf_resize_method)


class Classifier(ImageTask):
    wraps = tasks.ImageClassificationTask
    output_kinds = (kinds.Class(),)

    def __init__(self, task: Any) -> None:
        super().__init__(task)
        self._is_multilabel = self.task_config.train_data.is_multilabel
        self.best_metric = getattr(task, "best_metric", "validation_loss" if self._is_multilabel else "accuracy")

    def _outputs(self, logits: tf.Tensor) -> Outputs:
        probs = tf.sigmoid(logits) if self._is_multilabel else tf.nn.softmax(logits)
        return {"logits": logits, "probs": probs, "classes": tf.argmax(logits, axis=1, output_type=tf.int32)}

    def serve(self, model: tf_keras.Model, images: tf.Tensor) -> Outputs:
        return self._outputs(self.serving_module(ValidationCropModule, model).serve(images)["logits"])

    def evaluated(self, model: tf_keras.Model, features: tf.Tensor, labels: Any, image_size: tf.Tensor) -> Outputs:
        return self._outputs(self.inference_step(features, model))

    def decode(self, record: Any) -> dict[str, tf.Tensor]:
        keys, name = self.task_config.train_data, self.task_config.validation_data.tfds_name
        decoder = (
            tfds_factory.get_classification_decoder(name)
            if name
            else classification_input.Decoder(keys.image_field_key, keys.label_field_key, self._is_multilabel)
        )
        decoded = decoder.decode(record)
        label = {} if self._is_multilabel else {"label": decoded[keys.label_field_key]}
        return {"image": decode_image(decoded[keys.image_field_key]), **label}

    def measure(self, example: Example, prediction: Example) -> dict[str, Any]:
        return {} if self._is_multilabel else {"right": int(example["label"] == prediction["classes"])}

    def summarize(self, sums: dict[str, Any]) -> dict[str, Any]:
        return {} if self._is_multilabel else {"accuracy": sums["right"] / sums["num_examples"]}
