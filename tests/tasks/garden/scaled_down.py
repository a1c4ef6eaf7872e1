"""Model Garden's own experiments, small enough to train in seconds on records of coloured rectangles."""

import io

import numpy as np
import tensorflow as tf
from PIL import Image

SIZES = [(48, 80), (90, 60), (64, 64), (50, 75), (72, 40)]
COLORS = {1: (230, 30, 30), 2: (30, 30, 230)}


def scene(number):
    """An image, its mask, its one class, and that rectangle as fractions: top, left, bottom, right."""
    rng = np.random.default_rng(number)
    (height, width), label = SIZES[number % len(SIZES)], 1 + number % 2
    top, left = rng.integers(2, height // 3), rng.integers(2, width // 3)
    bottom, right = top + height * 3 // 5, left + width * 3 // 5
    image, mask = rng.integers(100, 140, (height, width, 3), np.uint8), np.zeros((height, width), np.uint8)
    image[top:bottom, left:right], mask[top:bottom, left:right] = COLORS[label], label
    return image, mask, label, (top / height, left / width, bottom / height, right / width)


def encoded(array, form):
    buffer = io.BytesIO()
    Image.fromarray(array).save(buffer, form, quality=95)
    return buffer.getvalue()


def write_records(path, numbers):
    with tf.io.TFRecordWriter(str(path)) as writer:
        for number in numbers:
            image, mask, label, box = scene(number)
            record = tf.train.Example()
            features = record.features.feature
            features["image/encoded"].bytes_list.value.append(encoded(image, "JPEG"))
            features["image/segmentation/class/encoded"].bytes_list.value.append(encoded(mask, "PNG"))
            features["image/source_id"].bytes_list.value.append(str(number).encode())
            whole = {"height": len(image), "width": image.shape[1], "class/label": label, "object/class/label": label}
            for name, value in whole.items():
                features[f"image/{name}"].int64_list.value.append(value)
            for name, value in zip(("ymin", "xmin", "ymax", "xmax"), box, strict=True):
                features[f"image/object/bbox/{name}"].float_list.value.append(value)
            writer.write(record.SerializeToString())
    return str(path)


RESNET = {
    "task.model.backbone.resnet": {"model_id": 10, "depth_multiplier": 0.125},
    "task.model.norm_activation": {"norm_momentum": 0.5, "use_sync_bn": False},
    "task.model.num_classes": 3,
    "task.losses.l2_weight_decay": 0.0,
}
OWN = {
    "resnet_imagenet": {
        **RESNET,
        "task.model.input_size": [32, 32, 3],
        "task.evaluation.top_k": 2,
        "task.validation_data.center_crop_fraction": 0.7,
    },
    "seg_deeplabv3plus_pascal": {
        "task.model.backbone.type": "resnet",
        **RESNET,
        "task.model.decoder.aspp": {"level": 3, "dilation_rates": [2], "num_filters": 8},
        "task.model.head": {"level": 3, "num_convs": 1, "num_filters": 8, "low_level_num_filters": 4},
        "task.train_data.output_size": [64, 64],
        "task.validation_data": {"output_size": [64, 64], "groundtruth_padded_size": [96, 96]},
    },
    "retinanet_resnetfpn_coco": {
        **RESNET,
        "task.annotation_file": "",
        "task.model": {"input_size": [64, 64, 3], "min_level": 3, "max_level": 4},
        "task.model.anchor": {"num_scales": 1, "aspect_ratios": [1.0], "anchor_size": 2.5},
        "task.model.decoder.fpn.num_filters": 16,
        "task.model.head": {"num_convs": 1, "num_filters": 16},
        "task.model.detection_generator": {"max_num_detections": 5, "pre_nms_top_k": 20},
        "task.train_data.parser": {"aug_scale_min": 1.0, "aug_scale_max": 1.0},
    },
}


def settings(experiment, folder, steps):
    """Overrides that also clear every gs:// default."""
    shared = {
        "task.init_checkpoint": "",
        "task.train_data.input_path": write_records(folder / "train.tfrecord", range(5, 45)),
        "task.train_data.global_batch_size": 8,
        "task.train_data.shuffle_buffer_size": 40,
        "task.train_data.seed": 1,
        "task.validation_data.input_path": write_records(folder / "val.tfrecord", range(5)),
        "task.validation_data.global_batch_size": 2,
        "runtime.mixed_precision_dtype": None,
        "trainer": {"train_steps": steps},
        "trainer.optimizer_config": {
            "optimizer": {"type": "adam"},
            "learning_rate": {"type": "constant", "constant": {"learning_rate": 0.005}},
            "warmup": {"type": None},
        },
    }
    return [shared, OWN[experiment]]
