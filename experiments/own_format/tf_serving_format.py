"""An export format of your own: a SavedModel in a numbered folder, as TensorFlow Serving reads it.

official-ext export RUN --import=experiments/own_format/tf_serving_format.py --format=tf_serving --options=version=3
"""

import dataclasses
from pathlib import Path

import numpy as np

from official_ext import serving


@dataclasses.dataclass
class TfServingOptions:
    version: int = serving.setting(1, "The model's version: the name of its folder.", minimum=1)


@serving.register_export_format("tf_serving", TfServingOptions)
class TfServing(serving.ExportFormat):
    file = "model"
    runtime = "TensorFlow"

    def write(self, graph: "serving.Graph", path: Path, options: TfServingOptions) -> None:
        # An installed plug-in is imported by every command, so heavy imports wait until they are needed.
        import tensorflow as tf

        root = tf.Module()
        root.weights = list(graph.model.variables)
        settings = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        tf.saved_model.save(root, str(path / str(options.version)), graph.function(), settings)

    def load(self, path: Path) -> serving.Runtime:
        import tensorflow as tf

        newest = max(int(folder.name) for folder in path.iterdir() if folder.name.isdecimal())
        model = tf.saved_model.load(str(path / str(newest)))

        def run(images: np.ndarray) -> dict[str, np.ndarray]:
            outputs = model.signatures["serving_default"](**{serving.INPUT: tf.constant(images)})
            return {name: value.numpy() for name, value in outputs.items()}

        return run
