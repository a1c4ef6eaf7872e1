"""Model Garden's detectors: RetinaNet, and the boxes of the R-CNNs."""

import contextlib
import io
from typing import Any

import tensorflow as tf
import tf_keras
from official.vision import tasks
from official.vision.dataloaders import tf_example_decoder, tf_example_label_map_decoder, tfds_factory
from official.vision.serving import detection

from official_ext import kinds
from official_ext.data.source import Example
from official_ext.tasks.boxes import coco_scores, match
from official_ext.tasks.garden.image_task import ImageTask, Outputs

_NMS_FOR_ANY_BATCH = ("batched", "v2", "v3")
_NMS_KEYS = ("pre_nms_top_k", "pre_nms_score_threshold", "nms_iou_threshold", "max_num_detections")


def _outputs(detections: Outputs, image_info: tf.Tensor) -> Outputs:
    """From pixels of the resized image to fractions of the raw one. Rows past the count are zeros, as in ours."""
    raw_size, _, scale, _ = tf.unstack(image_info, axis=1)
    boxes = detections["detection_boxes"] / tf.tile(raw_size * scale, [1, 2])[:, None]
    scores, count = detections["detection_scores"], tf.cast(detections["num_detections"], tf.int32)
    is_real = tf.sequence_mask(count, tf.shape(scores)[1])
    return {
        "detection_boxes": tf.where(is_real[..., None], tf.clip_by_value(boxes, 0.0, 1.0), 0.0),
        "detection_scores": tf.where(is_real, scores, 0.0),
        "detection_classes": tf.where(is_real, tf.cast(detections["detection_classes"], tf.int32), 0),
        "num_detections": count,
    }


class Detector(ImageTask):
    """Its classes are the ids in the records, where 0 is the background."""

    wraps = tasks.RetinaNetTask
    output_kinds = (kinds.Boxes(),)
    inference_keys = tuple(f"model.detection_generator.{key}" for key in _NMS_KEYS)

    def __init__(self, task: Any) -> None:
        super().__init__(task)
        self.best_metric = getattr(
            task, "best_metric", "AP" if self.task_config.use_coco_metrics else "validation_loss"
        )

    @property
    def is_servable(self) -> bool:
        generator = self.task_config.model.detection_generator
        return generator.apply_nms and generator.nms_version in _NMS_FOR_ANY_BATCH

    # pycocotools prints its progress and its table.

    def build_metrics(self, training: bool = True) -> Any:
        with contextlib.redirect_stdout(io.StringIO()):
            return super().build_metrics(training)

    def reduce_aggregated_logs(self, aggregated_logs: Any, global_step: Any = None) -> Any:
        with contextlib.redirect_stdout(io.StringIO()):
            return super().reduce_aggregated_logs(aggregated_logs, global_step)

    def serve(self, model: tf_keras.Model, images: tf.Tensor) -> Outputs:
        detections = self.serving_module(detection.DetectionModule, model).serve(images)
        return _outputs(detections, detections["image_info"])

    def evaluated(self, model: tf_keras.Model, features: tf.Tensor, labels: Any, image_size: tf.Tensor) -> Outputs:
        info = labels["image_info"]
        detections = model(features, anchor_boxes=labels["anchor_boxes"], image_shape=info[:, 1], training=False)
        return _outputs(detections, info)

    def _decoder(self) -> Any:
        data = self.task_config.validation_data
        if data.tfds_name:
            return tfds_factory.get_detection_decoder(data.tfds_name)
        if data.decoder.type == "label_map_decoder":
            label_map = data.decoder.get().label_map
            return tf_example_label_map_decoder.TfExampleDecoderLabelMap(label_map, regenerate_source_id=True)
        return tf_example_decoder.TfExampleDecoder(regenerate_source_id=True)

    def decode(self, record: Any) -> dict[str, tf.Tensor]:
        decoded = self._decoder().decode(record)
        labels = {name: decoded[f"groundtruth_{name}"] for name in ("boxes", "classes", "is_crowd", "area")}
        return {"image": decoded["image"], **labels}

    def measure(self, example: Example, prediction: Example) -> dict[str, Any]:
        return {"matches": [match(example, prediction)]}

    def summarize(self, sums: dict[str, Any]) -> dict[str, Any]:
        return {"AP": coco_scores(sums["matches"], self.info.classes)["AP"]}


class RegionDetector(Detector):
    """Faster, Mask and Cascade R-CNN. Instance masks are scored in validation, but not served."""

    wraps = tasks.MaskRCNNTask
