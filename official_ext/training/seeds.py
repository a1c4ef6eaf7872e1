"""The process's global random generators: ours to seed for a while, and the caller's afterwards."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
from tensorflow.python.eager import context
from tf_keras.src import backend


@contextlib.contextmanager
def preserved() -> Iterator[None]:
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
