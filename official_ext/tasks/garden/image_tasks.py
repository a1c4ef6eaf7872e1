"""Model Garden's classifiers, segmenters and detectors: serving raw images, and what an export is checked against."""

import abc
import contextlib
import copy
import functools
import io
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras
from official.common import dataset_fn
from official.core import base_task, config_definitions, input_reader
from official.vision import tasks
from official.vision.dataloaders import (
    classification_input,
    segmentation_input,
    tf_example_decoder,
    tf_example_label_map_decoder,
    tfds_factory,
)
from official.vision.ops import preprocess_ops
from official.vision.serving import detection, image_classification, semantic_segmentation

from official_ext import kinds
from official_ext.common.logs import log
from official_ext.data.dataset import DataInfo
from official_ext.data.source import Example
from official_ext.evaluation import confusion
from official_ext.tasks.base import init_checkpoint
from official_ext.tasks.base.predictions import first_of
from official_ext.tasks.boxes import coco_scores, match
from official_ext.tasks.garden.adapter import GardenTask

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
        start = init_checkpoint.InitCheckpoint.find(location, modules) if location else None
        if start and tf.io.gfile.exists(f"{start.prefix}.state.json"):
            init_checkpoint.load(model, start, [])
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
