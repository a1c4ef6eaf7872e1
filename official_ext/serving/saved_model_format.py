"""TensorFlow's SavedModel: the weights, and signatures for pixels and for encoded images."""

import os
from pathlib import Path

import numpy as np
import tensorflow as tf

from official_ext.serving import image_bytes
from official_ext.serving.formats import INPUT, Graph, Runtime


def write(graph: Graph, path: Path, takes_encoded: bool) -> None:
    # A bare module: Keras' own saving would trace every layer for training too.
    root = tf.Module()
    root.weights = list(graph.model.variables)
    serve = graph.function()
    signatures = {"serving_default": serve}
    if takes_encoded and graph.takes_raw_images and (graph.dtype, graph.shape[-1]) == ("uint8", 3):
        signatures["image_bytes"] = image_bytes.signature(serve, graph.pixel_rule)
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(root, str(path), signatures, options)


def load(path: Path) -> Runtime:
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    model = tf.saved_model.load(str(path))

    def run(images: np.ndarray) -> dict[str, np.ndarray]:
        outputs = model.signatures["serving_default"](**{INPUT: tf.constant(images)})
        return {name: value.numpy() for name, value in outputs.items()}

    return run
