"""Settings that make any registered experiment train in seconds, with all its randomness in play."""

import functools
import json
from pathlib import Path

import numpy as np
import tensorflow as tf

import official_ext
from official_ext.common import files
from official_ext.config import auto, keys, loading

OWN_TASK = Path(__file__).parents[1] / "experiments" / "own_task" / "task.py"
official_ext.list_experiments(OWN_TASK)
SHIPPED = sorted(
    name for name, factory in loading.registered_experiments().items() if factory.__module__.startswith("official_ext.")
)

# Each is applied where an experiment has the key, so a new experiment needs no entry of its own.
SMALL = {
    "task.data.path": "demo",
    "task.data.demo_examples": 20,  # and 5 to validate on
    "task.train_data.global_batch_size": 4,
    "task.validation_data.global_batch_size": 4,
    "task.model.input_size": [64, 64],
    "task.model.dropout": 0.2,
    "task.model.backbone.pretrained": None,
    "task.model.backbone.model_id": 10,
    "task.model.backbone.width": 4,
    "task.model.pyramid_filters": 4,
    "task.model.fusion_filters": 4,
    "task.model.detail_filters": [4, 4, 4],
    "runtime.mixed_precision_dtype": None,
    "trainer.train_steps": 4,
    "trainer.validation_interval": 2,
    "trainer.checkpoint_interval": 2,
    "tracking.report": False,
    "tracking.sample_predictions": 0,
}
ICNET_FILTERS = ("pyramid_filters", "fusion_filters", "detail_filters")
# What one family of experiments needs beyond that, by the start of its name.
FAMILIES = {
    "vgg16": {"task.model.input_size": [32, 32], "task.model.width": 0.0625},
    "fcn": {"task.model.input_size": None, "task.model.filters": 4, "task.model.residual_blocks": 1},
    "segment": {"task.model.decoder.filters": 4, "task.model.decoder.fine_filters": 4},
    "detect": {"task.model.decoder.filters": 4, "task.model.decoder.fine_filters": 4, "task.nms.max_detections": 10},
    "segment_instances": {"task.masks.filters": 4, "task.masks.samples": 8, "task.nms.max_detections": 10},
    "yolo": {"task.model.neck_filters": [4, 4, 4], "task.augmentation.mixup": 0.3, "task.nms.max_detections": 10},
}
# For an experiment whose backbone is DINOv2. It trains on cached features.
DINOV2 = {
    "task.model.backbone.model_id": "small",
    "task.model.backbone.width": 8,
    "task.model.backbone.depth": 2,
    "task.model.backbone.heads": 2,
    "task.feature_cache.views": 2,
}
# After four steps a detector finds nothing, and an AP of 0 equals itself whatever is wrong.
LEARNS_TO_DETECT = {
    "trainer.optimizer_config.learning_rate.cosine.initial_learning_rate": 0.02,
    "trainer.train_steps": 120,
    "trainer.validation_interval": 0,
    "trainer.checkpoint_interval": 0,
}
DETECTORS = {
    "yolo_custom": {
        "task.model.backbone.type": "darknet_tiny",
        "task.model.backbone.width": 16,
        "task.model.neck_filters": [16, 16, 16],
        "task.augmentation.mosaic_until": 0.0,
    },
    "detect": {"task.model.decoder.filters": 16, "task.model.decoder.fine_filters": 16},
}
# `train` takes an experiment's name with this ending.
IN_TILES = "-in-tiles"
# In fewer steps, how well it places the points depends on the CPU's rounding.
DETECTORS["detect_keypoints"] = {**DETECTORS["detect"], "task.keypoints.filters": 16, "trainer.train_steps": 360}
DETECTORS["detect" + IN_TILES] = DETECTORS["detect"]
# For a test of something other than the step: tracing is most of a tiny run's time.
EAGER = {"trainer.train_tf_function": False, "trainer.train_tf_while_loop": False, "trainer.eval_tf_function": False}
# With this, `train` repeats the run that the `tiny_run` fixture gives.
AVERAGED = {"trainer__optimizer_config__ema__average_decay": 0.5}


@functools.cache
def _keys_of(experiment):
    return set(keys.flatten(official_ext.load_config(experiment).as_dict()))


ON_CACHED_FEATURES = [
    name for name in SHIPPED if "task.feature_cache.views" in auto.pending(loading.default_config(name))
]


def settings(experiment, **changes):
    """Overrides for a tiny run. In `changes`, a double underscore stands for a dot."""
    values = {key: value for key, value in SMALL.items() if key in _keys_of(experiment)}
    if "task.model.backbone.heads" in _keys_of(experiment):
        values.update(DINOV2)
    for family, own in FAMILIES.items():
        if experiment.startswith(family):
            values.update(own)
    if experiment == "segment":  # They are ICNet's.
        values = {key: value for key, value in values.items() if not key.endswith(ICNET_FILTERS)}
    return {**values, **{key.replace("__", "."): value for key, value in changes.items()}}


def train(experiment, model_dir, options=None, **changes):
    """Trains a tiny run in this process. `options` are further arguments of `official_ext.train`."""
    if experiment.endswith(IN_TILES):  # Most demo images make four.
        experiment, changes = experiment.removesuffix(IN_TILES), {"task.tile_size": 96, **changes}
    overrides = settings(experiment, **changes)
    return official_ext.train(experiment, model_dir=model_dir, params_override=overrides, **(options or {}))


def tensors(model_dir, root=""):
    """The newest checkpoint's arrays whose keys start with `root`."""
    reader = tf.compat.v1.train.NewCheckpointReader(tf.train.latest_checkpoint(files.glob_safe(model_dir)))
    names = [name for name in reader.get_variable_to_shape_map() if name.startswith(root) and name[0] != "_"]
    assert names
    return {name: np.asarray(reader.get_tensor(name)) for name in names}


def assert_same_tensors(first, second):
    """Bit for bit, in the newest checkpoints of two folders."""
    np.testing.assert_equal(tensors(first), tensors(second))


def logged(model_dir, split=None):
    """The rows of metrics.jsonl, without what depends on the clock."""
    rows = map(json.loads, (Path(model_dir) / "metrics.jsonl").read_text().splitlines())
    timed = ("elapsed_s", "images_per_second", "input_wait_share")
    return [{k: v for k, v in row.items() if k not in timed} for row in rows if split in (None, row["split"])]


class CrashError(Exception):
    pass


def crash_at(kind, step):
    """Arguments of `train` that end it with CrashError at an event."""

    def listener(event):
        if isinstance(event, kind) and event.step == step:
            raise CrashError

    return {"listeners": [listener]}
