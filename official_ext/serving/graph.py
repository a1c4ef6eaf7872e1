"""The function that is served, apart from any format."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from official_ext.config import keys
from official_ext.data.images.pixel_rule import PixelRule, overridden
from official_ext.data.source import Rules
from official_ext.kinds import dispatch
from official_ext.serving import threshold
from official_ext.serving.formats import INPUT
from official_ext.tasks.base.interface import AnyTask
from official_ext.training.trained import Trained

SETTINGS = "inference_settings"
_READER_KEYS = ("bands", "scale", "offset", "nodata", "alpha", "unit_tags")


@dataclasses.dataclass(frozen=True)
class Graph:
    """A trained model, from one input to named outputs.

    Attributes:
        shape: One input's shape, with None for a side of any length.
        takes_raw_images: False for a task whose preprocessing is only in its own input pipeline.
        calibration: Given a count, yields up to that many inputs from the training data, with no batch axis.
        pixel_rule: How an encoded image becomes the input.
    """

    serve: Callable[[tf.Tensor], dict[str, tf.Tensor]]
    model: Any
    shape: tuple[int | None, ...]
    dtype: str
    takes_raw_images: bool
    quantize: str | None = None
    calibration: Callable[[int], Iterable[np.ndarray]] = lambda count: ()
    pixel_rule: PixelRule = PixelRule()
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


def _rules(trained: Trained) -> Rules | None:
    """Those that the run stored, with the config's overrides."""
    rules = trained.task.info.rules if trained.task.takes_raw_images else None
    data = getattr(trained.config.task, "data", None)
    return overridden(rules, data.pixel_range, data.image_bands) if data else rules


def of(trained: Trained) -> Graph:
    task, spec = trained.task, trained.task.served_input()
    serve = functools.partial(task.serve, trained.model)
    rule = PixelRule.stored_in(_rules(trained))
    return Graph(serve, trained.model, tuple(spec.shape), spec.dtype.name, task.takes_raw_images, pixel_rule=rule)


def inference_settings(task: AnyTask) -> dict[str, Any]:
    """By dotted key, the model's values that can change with no retraining."""
    starts = tuple(f"task.{key}." for key in (*task.inference_keys, *["tile_size", "tile_overlap"] * bool(task.tiler)))
    every = keys.flatten(task.task_config.as_dict(), "task.")
    return {key: value for key, value in every.items() if f"{key}.".startswith(starts)}


def reader_settings(task: AnyTask) -> dict[str, Any] | None:
    """How a raster model's files are read. None for any other model."""
    if not task.takes_raw_images or task.info.dtype == "uint8":
        return None
    return {key: getattr(task.task_config, key) for key in _READER_KEYS if hasattr(task.task_config, key)}


def describe(trained: Trained, graph: Graph, batch: int | None = None) -> dict[str, Any]:
    """The run's metadata, with what `predict` needs to drive the graph without the task's code."""
    settings = trained.config.task
    return {
        # A task that reads its own data has stored none of its facts.
        **(dataclasses.asdict(trained.task.info) if graph.takes_raw_images else {}),
        **trained.metadata,
        "rules": _rules(trained),
        **dispatch.describe(trained.task.label_kinds, trained.task.output_kinds),
        "checkpoint": {"which": trained.which, "step": trained.step},
        **threshold.describe(trained.scores()),
        "input": {"name": INPUT, "dtype": graph.dtype, "shape": [batch, *graph.shape]},
        "outputs": {
            name: {"dtype": value.dtype.name, "shape": list(value.shape) if value.shape.rank else None}
            for name, value in graph.function(batch).get_concrete_function().structured_outputs.items()
        },
        "holds_preprocessing": graph.takes_raw_images,
        "network_input_size": trained.task.input_size,
        "tile_size": getattr(settings, "tile_size", None) if trained.task.tiler else None,
        "tile_overlap": getattr(settings, "tile_overlap", None),
        "margin": getattr(trained.model, "margin", None),
        "raster": reader_settings(trained.task),
        SETTINGS: inference_settings(trained.task),
    }
