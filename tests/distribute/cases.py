"""The runs that each process of a test's cluster makes, one after another, so that TensorFlow starts only once."""

import os
import shutil
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import tensorflow as tf

import official_ext
from official_ext import callbacks
from official_ext.common import files
from official_ext.common.errors import ReportedError
from official_ext.distribute import cluster_env, strategies
from official_ext.training.callbacks import Started, Stepped, Validated
from tests import tiny
from tests.distribute import small_tasks

SGD = {
    "trainer.train_steps": 3,
    "trainer.validation_interval": 0,
    "trainer.checkpoint_interval": 0,
    "trainer.optimizer_config.optimizer.type": "sgd",
    "trainer.optimizer_config.learning_rate": {"type": "constant", "constant": {"learning_rate": 0.01}},
    "trainer.optimizer_config.warmup.type": None,
}
SHRUNK = {"task.augmentation.scale": [0.5, 1.0]}  # The margin that this leaves is ignored.
TASKS = {
    "icnet_custom": SHRUNK,
    "vgg16_custom": {},
    "segment": {"task.tile_size": 96},  # On cached features, with several tiles to merge for each image.
    "detect": {"task.nms.max_detections": 100, "task.nms.min_score": 0.0},
    "fcn_land_cover": {},
    "yolo_custom": {"task.nms.max_detections": 100, "task.nms.min_score": 0.0, "task.model.backbone.type": "resnet"},
}
EMA = {"trainer.optimizer_config.ema": {"average_decay": 0.5, "trainable_weights_only": False}}
SMALL = {
    "accumulation": {"trainer.gradient_accumulation_steps": 2, "task.norm": False, "task.gradient_clip_norm": 0.5},
    "one_example": {"task.data.demo_examples": 4, **EMA},
    # A small loss never overflows. If it did, the steps that are skipped would depend on the size of a replica's share.
    "float16": {
        "runtime.mixed_precision_dtype": "float16",
        "task.loss_factor": 0.01,
        "task.gradient_clip_norm": 0.005,
        "trainer.optimizer_config.learning_rate.constant.learning_rate": 5.0,
    },
    "new_optimizer": {"trainer.optimizer_config.optimizer.type": "sgd_experimental"},
}
EVERYWHERE = [*SMALL, "test_garden_way"]
COMPARED = [*TASKS, *EVERYWHERE]
# A task meets its strategy only through `replica`, which EVERYWHERE covers. So the strategies share the tasks out,
# and each has a large network with batch norm. Boxes and tiles are gathered both within a process and between two.
COMPARED_UNDER = {
    "mirrored": ["yolo_custom", "segment", *EVERYWHERE],
    "horovod": ["icnet_custom", "detect", *EVERYWHERE],
    "multi_worker_mirrored": ["vgg16_custom", "fcn_land_cover", "segment", *EVERYWHERE],
}
# One of each strategy's tasks has a teacher, whose run every process finds by the variable `TEACHER_OF_<name>`.
STUDENTS = ("yolo_custom", "icnet_custom", "vgg16_custom")
AS_ON_GPUS = ("accumulation", "one_example", "float16")
LONG = {"trainer.train_steps": 8, "trainer.checkpoint_interval": 2, "trainer.validation_interval": 4, **EMA}


def case(name):
    """A name's experiment and overrides. Names that are not COMPARED are runs of eight steps."""
    if name in TASKS:
        teacher = {"task.distillation.teacher": os.environ.get(f"TEACHER_OF_{name}", "")}
        return name, [tiny.settings(name), SGD, TASKS[name], teacher]
    return (name, []) if name == "test_garden_way" else ("test_colour", [SMALL.get(name, LONG)])


def train(folder, name, overrides=None, **options):
    """Without the standard listeners, which cost more than the training."""
    experiment, layers = case(name)
    # Optimising the graph of a real network also takes far longer than its three steps.
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": name in TASKS})
    try:
        with mock.patch("official_ext.api.train_in_process.standard_listeners", lambda *_, **__: []):
            layers = [*layers, overrides or {}]
            return official_ext.train(experiment, model_dir=Path(folder, name), params_override=layers, **options)
    finally:
        tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": False})


def at(step, action, kind=Stepped):
    return lambda event: action() if isinstance(event, kind) and event.step == step else None


def signal_self(number=signal.SIGTERM):
    os.kill(os.getpid(), number)


def call_the_model(event, held={}):  # noqa: B006
    """As the report does, on the chief alone."""
    if isinstance(event, Started):
        held["model"] = event.model
    elif isinstance(event, Validated):
        held["model"](held["model"].weights[0].numpy().reshape(-1, 4, 4, 3))
        held["model"].get_weights()


def run_all(folder, strategy, last=None):
    """Makes every run of one strategy in `folder`, and writes how those that must fail did, for each rank."""
    rank, errors = cluster_env.local_rank() or 0, {}
    options = {"strategy": strategy, "workers": 2}
    # Only the chief may need the run's directory.
    own = Path(folder) if rank == 0 else Path(folder, "unused")

    def expect_error(name, *arguments, **more):
        try:
            train(own, name, *arguments, **options, **more)
        except ReportedError as error:
            errors[name] = [error.exit_status, str(error)]

    for name in COMPARED_UNDER[strategy]:
        train(own, name, **options)
    train(own, "unbroken", **options, listeners=[call_the_model])
    expect_error("signalled", listeners=[at(3, signal_self)])
    if rank == 0:
        shutil.copytree(own / "signalled", own / "begun_on_two")
    for name in ("signalled", "begun_on_one"):
        train(own, name, {"runtime.max_restarts": 2, "runtime.min_workers": 1}, **options)  # A resume may change these.
    for listeners in ([at(1, callbacks.Save), at(3, callbacks.Stop)], []):
        train(own, "stopped", {"trainer.max_to_keep": 9}, **options, listeners=listeners)
    expect_error("odd_batch", {"task.train_data.global_batch_size": 5})
    expect_error("unbroken", {"task.seed": 1})
    if strategy == "horovod":
        train(own, "compressed", {"runtime.gradient_compression": "float16"}, **options)
        train_on_unprepared_tfds(folder, options)
    if strategy != "mirrored":
        expect_error("other_data", {"task.data.demo_examples": 20 + rank})
    files.write_json(Path(folder, f"errors-{rank}.json"), errors)
    while strategy != "mirrored" and not Path(folder, "errors-1.json").exists():
        time.sleep(0.05)  # The launcher ends every rank once the chief returns.
    if last:
        last(folder, strategy)


def train_as_on_gpus(folder):
    """Several runs in one process, with the strategy that GPUs get. Notes which all-reduce that has."""
    with mock.patch.object(strategies, "_cpu_strategy", strategies._collective_strategy):
        for name in AS_ON_GPUS:
            train(folder, name, strategy="mirrored", workers=2)
    chosen = strategies._collective_strategy("/cpu:0", "/cpu:1").extended._get_cross_device_ops(tf.constant(0.0))
    files.write_json(folder / "chosen.json", type(chosen).__name__)


def train_on_unprepared_tfds(folder, options):
    from tests.distribute import toy_tfds

    place = {"tfds_name": toy_tfds.ToyShades.name, "tfds_data_dir": str(Path(folder, "tfds"))}
    data = {"task.data.path": "", "task.train_data": place, "task.validation_data": place, "trainer.train_steps": 1}
    train(Path(folder, "on_tfds"), "vgg16_custom", {**data, "task.distillation.teacher": ""}, **options)


def die_midway(folder, strategy):
    """Rank 1 is killed while it makes a batch after the checkpoint of step 4."""
    augment = small_tasks.ColourTask.augment

    def fatal(task, example, draw):
        if cluster_env.local_rank() == 1 and draw.progress >= 5 / 8:
            while not Path(folder, "killed", "ckpt-4.state.json").exists():
                time.sleep(0.01)
            print("my last words", flush=True)
            signal_self(signal.SIGKILL)
        return augment(task, example, draw)

    with mock.patch.object(small_tasks.ColourTask, "augment", fatal):
        train(folder, "killed", strategy=strategy)


def run_all_and_die(folder, strategy):
    run_all(folder, strategy, last=die_midway)


if __name__ == "__main__":
    run_all(sys.argv[1], "mirrored")
    train_as_on_gpus(Path(sys.argv[1], "collective"))
