"""The function that is served, apart from any format."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from official_ext.common.errors import UserError
from official_ext.kinds import stored
from official_ext.serving.formats import INPUT
from official_ext.tasks import Task, image_ops
from official_ext.training.trained import Trained


@dataclasses.dataclass(frozen=True)
class Graph:
    """A trained model, from one input to named outputs.

    Attributes:
        shape: One input's shape, with None for a side of any length.
        takes_raw_images: False for a Model Garden task, whose preprocessing is in its input pipeline.
        calibration: Given a count, yields up to that many inputs from the training data, with no batch axis.
    """

    serve: Callable[[tf.Tensor], dict[str, tf.Tensor]]
    model: Any
    shape: tuple[int | None, ...]
    dtype: str
    takes_raw_images: bool
    quantize: str | None = None
    calibration: Callable[[int], Iterable[np.ndarray]] = lambda count: ()
    _functions: dict[int | None, Any] = dataclasses.field(default_factory=dict, init=False)

    def spec(self, batch: int | None = None) -> tf.TensorSpec:
        return tf.TensorSpec([batch, *self.shape], self.dtype, INPUT)

    def function(self, batch: int | None = None) -> Any:
        """`serve` as a `tf.function`, for batches of one size or of any."""
        if batch not in self._functions:
            self._functions[batch] = tf.function(lambda inputs: self.serve(inputs), [self.spec(batch)])
        return self._functions[batch]

    def run(self, images: np.ndarray) -> dict[str, np.ndarray]:
        return {name: value.numpy() for name, value in self.function()(images).items()}


def features_of(batch: Any) -> Any:
    """The model's part of a Model Garden batch, or of its spec."""
    return batch[0] if isinstance(batch, tuple) else batch


def _named(outputs: Any) -> dict[str, tf.Tensor]:
    paths = tf.__internal__.nest.yield_flat_paths(outputs)
    names = ["_".join(map(str, path)) for path in paths]
    leaves = zip(names, tf.nest.flatten(image_ops.as_float32(outputs)), strict=True)
    return {name if name[:1].isalpha() else f"outputs_{name}".rstrip("_"): value for name, value in leaves}


def of(trained: Trained) -> Graph:
    task, model = trained.task, trained.model
    if isinstance(task, Task):
        shape = (None, None, task.info.channels)
        return Graph(lambda images: task.serve(model, images), model, shape, task.info.dtype, True)
    spec = features_of(task.build_inputs(trained.config.task.validation_data).element_spec)
    if not isinstance(spec, tf.TensorSpec) or not spec.shape.rank:
        raise UserError(
            f"{trained.run}: its task has no `serve`, and its model does not take one tensor, so it cannot be"
            " exported as it is. Subclass official_ext.tasks.Task."
        )
    return Graph(
        lambda features: _named(task.inference_step(features, model)),
        model,
        tuple(spec.shape[1:]),
        spec.dtype.name,
        takes_raw_images=False,
    )


def describe(trained: Trained, graph: Graph, batch: int | None = None) -> dict[str, Any]:
    """The run's metadata, with what `predict` needs to drive the graph without the task's code."""
    settings = trained.config.task
    reader = {key: getattr(settings, key) for key in ("bands", "scale", "offset") if hasattr(settings, key)}
    return {
        **trained.metadata,
        **stored.describe(*(getattr(trained.task, name, None) for name in ("label_kinds", "output_kinds"))),
        "checkpoint": {"which": trained.which, "step": trained.step},
        "input": {"name": INPUT, "dtype": graph.dtype, "shape": [batch, *graph.shape]},
        "outputs": {
            name: {"dtype": value.dtype.name, "shape": list(value.shape) if value.shape.rank else None}
            for name, value in graph.function(batch).get_concrete_function().structured_outputs.items()
        },
        "holds_preprocessing": graph.takes_raw_images,
        "network_input_size": getattr(trained.task, "input_size", None),
        "margin": getattr(trained.model, "margin", None),
        "raster": reader if graph.takes_raw_images and graph.dtype != "uint8" else None,
    }
