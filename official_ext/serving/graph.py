"""A trained model as the `Graph` that every format exports, and the metadata that goes with it."""

import dataclasses
import functools
from typing import Any

from official_ext.config import keys
from official_ext.data.images.pixel_rule import PixelRule, overridden
from official_ext.data.source import Rules
from official_ext.kinds import dispatch
from official_ext.serving import threshold
from official_ext.serving.formats import INPUT, Graph
from official_ext.tasks.base.interface import AnyTask
from official_ext.training.trained import Trained

SETTINGS = "inference_settings"
_READER_KEYS = ("bands", "scale", "offset", "nodata", "alpha", "unit_tags")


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
