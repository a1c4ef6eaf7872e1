"""A chief, two workers and a server, in real processes."""

import functools
import os
import signal
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest
import tensorflow as tf

import official_ext
from official_ext.common.errors import UserError
from official_ext.config import RuntimeConfig
from official_ext.distribute import cluster_env, launcher, strategies
from official_ext.training import callbacks
from official_ext.training.run_directory import RunDirectory
from tests import tiny
from tests.distribute import cases

STEPS = 100
VGG = {
    "task.data.demo_examples": 128,
    "task.train_data.global_batch_size": 16,
    "task.validation_data.global_batch_size": 12,
    "task.model.dropout": 0.0,
    "task.model.width": 0.125,
    "trainer.train_steps": STEPS,
    "trainer.steps_per_loop": 10,
    "trainer.summary_interval": 10,
    "trainer.validation_interval": 50,
    "trainer.checkpoint_interval": 50,
    "trainer.optimizer_config.learning_rate.cosine.initial_learning_rate": 3e-3,
}
SMALL = {"test_garden_way": {}, "accumulation": {}, "one_example": {"runtime.mixed_precision_dtype": "bfloat16"}}
STRATEGY = "parameter_server"


def most_steps_at_once(cluster):
    """Each step raises a counter on the server, works for a while, notes the counter and lowers it."""
    with cluster.scope():
        running, together = tf.Variable(0), tf.Variable(0)

    def step(seconds):
        with tf.control_dependencies([running.assign_add(1)]):
            end = tf.timestamp() + seconds
        waited = tf.while_loop(lambda now: now < end and running < 2, lambda _: [tf.timestamp()], [end - seconds])
        with tf.control_dependencies(waited):
            together.assign(tf.maximum(together, running))

    cluster.schedule(step, [tf.constant(20, tf.float64)] * 2)
    return int(together.numpy())


def job(folder):
    """Workers and servers stay in `connect` until the chief is done."""
    own = cluster_env.tf_config()
    Path(folder, f"{own.job}-{own.index}.pid").write_text(str(os.getpid()))
    cluster = strategies.connect(official_ext.load_config("test_colour", strategy=STRATEGY).runtime)
    if cluster is None:
        return None
    for name in SMALL:
        # A step at a time, so that none is stale and the result is one device's.
        cases.train(folder, name, {"trainer.steps_per_loop": 1, **SMALL[name]}, strategy=STRATEGY)
    at_once = most_steps_at_once(cluster)

    def lose_a_worker():
        os.kill(int(Path(folder, "worker-1.pid").read_text()), signal.SIGKILL)

    overrides, listeners = [tiny.settings("vgg16_custom"), VGG], [cases.at(60, lose_a_worker, callbacks.Stepped)]
    options = {"params_override": overrides, "strategy": STRATEGY, "listeners": listeners}
    return at_once, official_ext.train("vgg16_custom", model_dir=Path(folder, "vgg"), **options)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp(STRATEGY)
    return folder, *launcher.launch(STRATEGY, 2, functools.partial(job, folder=folder))


@pytest.mark.slow
def test_workers_run_at_the_same_time_and_end_with_the_chief(finished):
    folder, at_once, _ = finished
    assert at_once == 2
    assert [psutil.pid_exists(int(path.read_text())) for path in folder.glob("*.pid")] == [False] * 4


@pytest.mark.slow
def test_vgg16_learns_although_a_worker_is_lost(finished):
    folder, _, result = finished
    rows = RunDirectory(folder / "vgg").read_metrics()
    losses = [row["training_loss"] for row in rows if row["split"] == "train"]
    assert [row["step"] for row in rows if row["split"] == "validation"] == [50, STEPS]
    assert np.mean(losses[-3:]) < 0.6 * losses[0]
    assert result.metrics["accuracy"] > 0.7  # Of four classes.
    scores = official_ext.evaluate(folder / "vgg").metrics
    for name in ("num_examples", "accuracy", "validation_loss"):
        assert scores[name] == pytest.approx(result.metrics[name], abs=1e-5)


@pytest.mark.parametrize("setting", [{"mixed_precision_dtype": "float16"}, {"run_eagerly": True}])
def test_what_cannot_run_remotely_is_refused(setting):
    with launcher.process_specs(STRATEGY, 1) as specs, mock.patch.dict(os.environ, specs[0].environment):
        runtime = RuntimeConfig(distribution_strategy=STRATEGY, **setting)
        with pytest.raises(UserError, match=f"runtime.{next(iter(setting))}"):
            strategies.connect(runtime)


@pytest.mark.slow
@pytest.mark.parametrize("name", SMALL)
def test_steps_taken_one_at_a_time_are_one_devices(finished, tmp_path, name):
    cases.train(tmp_path, name, SMALL[name])
    tolerance = 2e-2 if name == "one_example" else 1e-5
    found = tiny.tensors(finished[0] / name)
    for key, value in tiny.tensors(tmp_path / name).items():
        np.testing.assert_allclose(found[key], value, atol=tolerance, err_msg=key)
    scores, expected = (RunDirectory(folder / name).read_metrics()[-1] for folder in (finished[0], tmp_path))
    for key in expected.keys() - {"split", "elapsed_s"}:
        assert scores[key] == pytest.approx(expected[key], rel=tolerance * 10), key
