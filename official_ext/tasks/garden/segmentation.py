"""Model Garden's semantic segmentation, such as DeepLab."""

from typing import Any

import tensorflow as tf
import tf_keras
from official.vision import tasks
from official.vision.dataloaders import segmentation_input, tfds_factory
from official.vision.serving import semantic_segmentation

from official_ext import kinds
from official_ext.data.source import Example
from official_ext.tasks import confusion
from official_ext.tasks.garden.image_task import ImageTask, Outputs, decode_image


class Segmenter(ImageTask):
    wraps = tasks.SemanticSegmentationTask
    best_metric = "mean_iou"
    output_kinds = (kinds.Mask(),)

    @property
    def input_size(self) -> tuple[int, int]:
        height, width = self.task_config.validation_data.output_size
        return height, width

    @property
    def is_servable(self) -> bool:
        data = self.task_config.validation_data
        takes_rgb = data.image_feature.num_channels == 3 and not data.additional_dense_features
        return takes_rgb and len(data.output_size) == 2 and not data.centered_crop and len(self.info.classes) > 1

    def _outputs(self, logits: tf.Tensor, image_info: tf.Tensor, image_size: tf.Tensor) -> Outputs:
        """Takes the logits back to the raw image, without the padding, as Model Garden's IoU does."""
        if self.task_config.validation_data.preserve_aspect_ratio:
            _, padded_size, scale, _ = tf.unstack(image_info[0])
            logits = tf.image.resize(logits, tf.cast(tf.math.ceil(padded_size / scale), tf.int32))
            logits = logits[:, : image_size[0], : image_size[1]]
        else:
            logits = tf.image.resize(logits, image_size)
        return {"logits": logits, "mask": tf.argmax(logits, axis=-1, output_type=tf.int32)}

    def serve(self, model: tf_keras.Model, images: tf.Tensor) -> Outputs:
        module = self.serving_module(semantic_segmentation.SegmentationModule, model)
        # The module can resize `logits` to the raw image only at batch 1. It leaves other outputs alone.
        module.inference_step = lambda features: dict.fromkeys(("logits", "unresized"), self._logits(model, features))
        outputs = module.serve(images)
        return self._outputs(outputs["unresized"], outputs["image_info"], tf.shape(images)[1:3])

    def _logits(self, model: tf_keras.Model, features: tf.Tensor) -> tf.Tensor:
        return self.inference_step(features, model)["logits"]

    def evaluated(self, model: tf_keras.Model, features: tf.Tensor, labels: Any, image_size: tf.Tensor) -> Outputs:
        return self._outputs(self._logits(model, features), labels["image_info"], image_size)

    def decode(self, record: Any) -> dict[str, tf.Tensor]:
        data = self.task_config.validation_data
        decoder = (
            tfds_factory.get_segmentation_decoder(data.tfds_name)
            if data.tfds_name
            else segmentation_input.Decoder(data.image_feature)
        )
        decoded = decoder.decode(record)
        mask = tf.cast(decode_image(decoded["image/segmentation/class/encoded"], 1)[..., 0], tf.int32)
        is_labelled = (mask != self.task_config.losses.ignore_label) & (mask < self.task_config.model.num_classes)
        image = decode_image(decoded[data.image_feature.feature_name])
        return {"image": image, "mask": tf.where(is_labelled, mask, kinds.UNLABELLED)}

    def measure(self, example: Example, prediction: Example) -> dict[str, Any]:
        return {"confusion": confusion.count(example["mask"], prediction["mask"], self.task_config.model.num_classes)}

    def summarize(self, sums: dict[str, Any]) -> dict[str, Any]:
        return {"mean_iou": confusion.mean_iou(sums["confusion"])}
