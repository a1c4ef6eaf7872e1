import numpy as np

import official_ext
from official_ext.training import models
from tests import tiny


def load(experiment, **model):
    """A tiny config, with these keys of `task.model` on top; a double underscore stands for a dot."""
    own = {f"task.model.{key.replace('__', '.')}": value for key, value in model.items()}
    settings = tiny.settings(experiment)
    if "backbone__type" in model:
        settings = {key: value for key, value in settings.items() if ".backbone." not in key}
    return official_ext.load_config(experiment, params_override={**settings, **own})


def task_and_model(experiment, **model):
    task = models.make_task(load(experiment, **model))
    return task, models.build_model(task)


def images(*shape):
    return np.random.default_rng(0).normal(size=(*shape, 3)).astype(np.float32)
