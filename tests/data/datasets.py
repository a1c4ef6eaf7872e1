"""Opens data as an experiment does."""

import numpy as np

import official_ext
from official_ext.training import models
from tests import tiny
from tests.data.readers.writers import flat, write


def open_dataset(experiment, data, **changes):
    overrides = tiny.settings(experiment, task__data__path=str(data), **changes)
    return models.make_task(official_ext.load_config(experiment, params_override=overrides)).dataset


def class_folders(root, sizes):
    labels = np.repeat(range(len(sizes)), sizes)
    for number, label in enumerate(labels):
        write(root / f"class{label}" / f"{number}.png", flat(number))
    return root
