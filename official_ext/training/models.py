"""Makes a config's task and its model, under the run's seed."""

import contextlib
import random
from collections.abc import Iterator

import gin
import numpy as np
import tf_keras
from official.core import base_task, task_factory
from tensorflow.python.eager import context
from tf_keras.src import backend

from official_ext.common.errors import UserError
from official_ext.config import ExperimentConfig
from official_ext.tasks.base.interface import AnyTask
from official_ext.tasks.garden import adapt


@contextlib.contextmanager
def preserving_random_state() -> Iterator[None]:
    """Puts back all that `tf_keras.utils.set_random_seed` sets: Python's, NumPy's, TensorFlow's and Keras' state."""
    python, numpy = random.getstate(), np.random.get_state()
    # TensorFlow and Keras have no public way to read theirs. Seeding replaces these objects.
    eager, keras = context.context(), backend._SEED_GENERATOR
    seed, op_seeds, layer_seeds = eager._seed, getattr(eager, "_rng", None), getattr(keras, "generator", None)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        eager._seed, eager._rng, keras.generator = seed, op_seeds, layer_seeds


def make_task(config: ExperimentConfig, logging_dir: str | None = None) -> AnyTask:
    """Applies the config's gin bindings, and returns its task."""
    if config.gin:
        try:
            gin.parse_config(list(config.gin))
        except (ValueError, SyntaxError, ImportError, OSError) as error:
            raise UserError(f"--gin_file or --gin_params: {error}") from None
    return adapt(task_factory.get_task(config.task, **({"logging_dir": logging_dir} if logging_dir else {})))


def build_model(task: base_task.Task, dtype: str | None = None) -> tf_keras.Model:
    """The task's model with all its variables made, from the task's seed. `dtype` is for mixed precision."""
    with preserving_random_state():
        return seed_and_build_model(adapt(task), dtype)


def seed_and_build_model(task: AnyTask, dtype: str | None = None) -> tf_keras.Model:
    """As `build_model`, but the global generators stay seeded, for a training step that draws from them."""
    policy = tf_keras.mixed_precision.global_policy()
    tf_keras.mixed_precision.set_global_policy("float32" if dtype in (None, "float32") else f"mixed_{dtype}")
    tf_keras.utils.set_random_seed(getattr(task.task_config, "seed", None) or 0)
    try:
        model = task.build_model()
        if not model.built:
            model(task.blank_features(model), training=False)
    finally:
        tf_keras.mixed_precision.set_global_policy(policy)
    if task.freezes_backbone:
        backbone_of(model, "task.freeze_backbone").trainable = False
    return model


def backbone_of(model: tf_keras.Model, key: str) -> tf_keras.layers.Layer:
    if not hasattr(model, "backbone"):
        raise UserError(f"{key}: this model has no backbone. Leave the key at its default.")
    return model.backbone
