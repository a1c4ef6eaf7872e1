"""A TFDS data set that needs no download. It notes each process that prepares it."""

import os
import time

import numpy as np
import tensorflow_datasets as tfds


class ToyShades(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {"image": tfds.features.Image(), "label": tfds.features.ClassLabel(names=["dark", "light"])}
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, _):
        with open(self.data_dir_root / "prepared_by", "a") as file:
            print(os.getpid(), file=file)
        time.sleep(2)  # Long enough for a rank that started with this one to find it unprepared too.
        return {"train": self._generate_examples(0), "validation": self._generate_examples(100)}

    def _generate_examples(self, first):
        for number in range(first, first + 8):
            yield number, {"image": np.full((32, 32, 3), number + number % 2 * 128, np.uint8), "label": number % 2}
