"""Writes an export, checks it, and only then puts it in place."""

import contextlib
import dataclasses
import functools
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from official_ext.common import files, plugins, safe_yaml
from official_ext.common.errors import UserError
from official_ext.common.logs import log
from official_ext.config import keys
from official_ext.data.images import pixel_rule
from official_ext.serving import checking, formats, graph, output_paths, threshold
from official_ext.training.trained import Trained


def _open_data(trained: Trained, required: bool) -> bool:
    try:
        trained.open_data()
    except UserError as error:
        if required or not trained.task.takes_raw_images:
            raise
        hint = " (--data gives it)" if trained.task.checks_data else ""
        log.warning("The run's data cannot be used, so the check is on generated inputs%s: %s", hint, error)
        return False
    return True


def _without_gaps(image: np.ndarray) -> np.ndarray:
    """The calibrator refuses NaN, so a raster's gaps get their band's mean."""
    if image.ndim != 3 or image.dtype.kind != "f" or not (gaps := np.isnan(image)).any():
        return image
    return np.where(gaps, np.ma.array(image, mask=gaps).mean(axis=(0, 1)).filled(0), image).astype(image.dtype)


@contextlib.contextmanager
def _naming_a_full_disk(location: str) -> Iterator[None]:
    """TensorFlow has its own errors for it, and Python's does not say where."""
    try:
        yield
    except (tf.errors.OpError, OSError) as error:
        if (code := files.no_space_code(str(error))) is None:
            raise
        raise OSError(code, os.strerror(code), location) from None


def _changed_settings(trained: Trained) -> dict[str, Any]:
    stored = keys.flatten(safe_yaml.read_mapping(trained.run.params))
    names = (*graph.inference_settings(trained.task), pixel_rule.RANGE_KEY, pixel_rule.BANDS_KEY)
    values = files.plain({key: keys.lookup(trained.config, key) for key in names})
    return {key: value for key, value in values.items() if stored.get(key) != value}


def _new_threshold(trained: Trained, has_data: bool) -> dict[str, Any]:
    """The metadata's entries where overrides, such as of the suppression, may have moved the best threshold."""
    if threshold.KEY not in trained.scores() or not _changed_settings(trained).keys() - {threshold.OWN_KEY}:
        return {}
    if not has_data:
        log.warning("The export's best_threshold is the run's, from before the overrides. --data finds theirs.")
        return {}
    log.info("Scoring the validation split with the overrides, for its best threshold.")
    scores = trained.evaluate().metrics
    trained.use_threshold(scores[threshold.KEY])
    return threshold.describe(scores)


def _write_params(trained: Trained, path: Path) -> None:
    """The run's own file, with what was overridden."""
    document = safe_yaml.read_mapping(trained.run.params)
    if not (changed := _changed_settings(trained)):
        shutil.copyfile(trained.run.params, path)
        return
    for key, value in changed.items():
        *parents, name = key.split(".")
        functools.reduce(lambda block, parent: block.setdefault(parent, {}), parents, document)[name] = value
    files.write_text(path, safe_yaml.dump(document))


def export(
    trained: Trained, location: str, name: str, options: Any, max_score_drop: float, data_given: bool, overwrite: bool
) -> checking.Check:
    """`name` is a registered format's, and `options` its checked block."""
    form, quantize = formats.FORMATS[name].part(), getattr(options, "quantize", None)
    with _naming_a_full_disk(location), output_paths.staging(location, overwrite) as folder:
        try:
            has_data = _open_data(trained, required=data_given or quantize == "int8")
        except UserError as error:
            raise error if data_given else UserError(f"int8 is calibrated on data: pass --data. {error}") from None

        def calibration(count: int) -> Iterator[np.ndarray]:
            if not has_data:
                raise UserError(f"The {name} format is calibrated on data: pass --data.")
            return map(_without_gaps, trained.task.typical_inputs(count))

        rescored, metadata = _new_threshold(trained, has_data), dict[str, Any]()
        served = dataclasses.replace(graph.of(trained), quantize=quantize, calibration=calibration, metadata=metadata)
        if not served.takes_raw_images:
            log.warning("This task has no `serve`: the export is its bare model, and takes preprocessed inputs.")
        # Filled in place: a copy of the graph would be traced again.
        metadata.update(graph.describe(trained, served, None if form.any_batch else 1) | rescored)
        in_float = form.write(served, folder / form.file, options)
        if not (folder / form.file).exists():
            raise UserError(f"The {name} format wrote no {form.file}. Its `write` must write to the path it is given.")
        runtime = formats.load_runtime(form, folder)
        check = checking.check(trained, served, runtime, form.runtime, has_data, max_score_drop)
        if has_data and callable(in_float):
            check = dataclasses.replace(check, latency_ms=checking.latencies(in_float, runtime, calibration))
        limits = [] if form.any_batch else ["It takes one image a call; `predict` loops over a batch."]
        if tiler := trained.task.tiler:
            limits.append("It takes tiles of {} x {}; `predict` cuts an image and merges them.".format(*tiler.shape))
        if not served.takes_raw_images:
            limits.append("It holds no preprocessing: it takes what the task's input pipeline gives.")
        own = {
            "export_format": name,
            "format_import": plugins.import_name(type(form)),
            "options": options.as_dict(),
            "quantize": quantize,
            "file": form.file,
            "limits": limits,
        }
        _write_params(trained, folder / formats.PARAMS)
        files.write_json(folder / formats.METADATA, {**own, **metadata, "check": check.as_dict()})
    return check
