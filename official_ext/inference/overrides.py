"""`--params_override` for a trained model: the keys that need no retraining, and no others.

Some are in the served graph, so only a run can change them. Others say how files are read, which `predict` does.
"""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from official_ext.common import files
from official_ext.common.arguments import Overrides
from official_ext.common.errors import UserError
from official_ext.config.overrides import by_dotted_key, parsed_value
from official_ext.data.images import pixel_rule
from official_ext.data.readers.parsers import raster_bands
from official_ext.inference.predictor import Predictor
from official_ext.kinds import tiler
from official_ext.serving import graph
from official_ext.training import models, stored_settings, trained
from official_ext.training.run_directory import RunDirectory

# Tiles are cut outside the graph, so any photograph's model may be given others.
_TILE_KEYS = ("task.tile_size", "task.tile_overlap")
_UNUSED = (stored_settings.LOSS, stored_settings.READER)


def _reader_keys(raster: Mapping[str, Any] | None) -> list[str]:
    return [pixel_rule.RANGE_KEY, pixel_rule.BANDS_KEY] if raster is None else [f"task.{name}" for name in raster]


def _refusal(key: str, known: Collection[str]) -> UserError:
    others = f"These can: {', '.join(known)}." if known else "It has no setting that can: leave the flag out."
    return UserError(f"--params_override: {key} cannot be changed in a trained model. {others}")


def load(
    run: RunDirectory,
    checkpoint: str | int | None,
    layers: Sequence[Overrides],
    data: files.PathLike | None = None,
    reads_files: bool = True,
) -> trained.Trained:
    """A run's model with those of the settings that are in its graph. A wrong key is refused before it is built."""
    settings = by_dotted_key(layers)
    own: list[str] = []
    if settings:
        config = trained.stored_config(run, unused=_UNUSED)
        task = models.make_task(config, str(run.path)).for_stored_run(run.read_metadata())
        raster = graph.reader_settings(task)
        reader = _reader_keys(raster)
        # A SavedModel that takes encoded images holds the pixel rule.
        own = [*graph.inference_settings(task), *(reader if raster is None and task.checks_data else ())]
        if hasattr(config.task, "tile_size") and task.input_size and not tiler.why_not(task.output_kinds or ()):
            own += _TILE_KEYS
        for key in (key for key in settings if key not in own):
            if key not in reader:
                raise _refusal(key, dict.fromkeys([*own, *reader * reads_files]))
            if not reads_files:
                raise UserError(
                    f"--params_override: an export takes values and reads no file, so it cannot honour {key}."
                    " Give that to `predict`."
                )
    in_graph = {key: value for key, value in settings.items() if key in own}
    return trained.load(run, checkpoint, data, [in_graph], unused=_UNUSED)


def _is_valid(name: str, value: Any) -> bool:
    if name in raster_bands.CHOICES:
        return value in raster_bands.CHOICES[name]
    if name == "nodata" and value is None:
        return True
    if name == "bands":
        return value is None or (isinstance(value, list | tuple) and all(isinstance(x, str | int) for x in value))
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _for_reader(name: str, value: Any) -> Any:
    if not _is_valid(name, value):
        expected = "a list of bands" if name == "bands" else " or ".join(raster_bands.CHOICES.get(name, ()))
        raise UserError(f"task.{name}: expected {expected or 'a number'}, not {value!r}.")
    return [str(band) for band in value or ()] if name == "bands" else value


def _require_built_in(metadata: Mapping[str, Any], key: str, value: Any, reader: Collection[str]) -> None:
    built_in = metadata.get(graph.SETTINGS)
    if "export_format" in metadata:
        what, fix = "this export", "Give the override to `export`, or predict from the run."
    else:
        what, fix = "this model, which is loaded already,", "Give the override to `load_model`."
    if not isinstance(built_in, dict):
        hint = f" It takes {', '.join(reader)}." if reader else ""
        raise UserError(f"--params_override: {what} cannot change {key}.{hint} {fix}")
    if key not in built_in:
        raise _refusal(key, [*built_in, *reader])
    if value != built_in[key]:
        raise UserError(f"--params_override: {what} has {key}={built_in[key]} built in. {fix}")


def applied(model: Predictor, layers: Sequence[Overrides]) -> Predictor:
    """A loaded model that reads files as the settings say. Any others must be what its graph holds."""
    raster, values = (
        model.metadata["raster"],
        {key: parsed_value(key, given) for key, given in by_dotted_key(layers).items()},
    )
    reader, tile_keys = _reader_keys(raster), [key for key in _TILE_KEYS if key in values and raster is None]
    for key in (key for key in values if key not in (*reader, *tile_keys)):
        _require_built_in(model.metadata, key, values[key], reader)
    if raster is None:
        changed = {"rules": pixel_rule.overridden(model.metadata.get("rules"), *map(values.get, reader))}
        changed.update({key.removeprefix("task."): values[key] for key in tile_keys})
    else:
        given = {name: _for_reader(name, values[f"task.{name}"]) for name in raster if f"task.{name}" in values}
        changed = {"raster": {**raster, **given}}
    return dataclasses.replace(model, metadata={**model.metadata, **changed})
