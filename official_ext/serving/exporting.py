"""Writes an export, checks it, and only then puts it in place."""

import dataclasses
import shutil
from collections.abc import Iterator

import numpy as np

from official_ext.common import files
from official_ext.common.errors import UserError
from official_ext.common.logs import log
from official_ext.serving import checking, graph, placing
from official_ext.serving.formats import Format
from official_ext.tasks import Task
from official_ext.training.trained import Trained

CALIBRATION_EXAMPLES = 200


def _open_data(trained: Trained, required: bool) -> bool:
    try:
        trained.open_data()
    except UserError as error:
        if required:
            raise
        log.warning("The run's data cannot be used, so the check is on generated inputs (--data gives it): %s", error)
        return False
    return True


def _without_gaps(image: np.ndarray) -> np.ndarray:
    """The calibrator refuses NaN, so a raster's gaps get their band's mean."""
    gaps = np.isnan(image)
    if not gaps.any():
        return image
    return np.where(gaps, np.ma.array(image, mask=gaps).mean(axis=(0, 1)).filled(0), image).astype(image.dtype)


def _calibration(trained: Trained) -> Iterator[np.ndarray]:
    """Training images where there are some, so that the score is taken on others."""
    if not isinstance(trained.task, Task):
        return checking.model_garden_inputs(trained, CALIBRATION_EXAMPLES)
    dataset = trained.task.dataset
    examples = dataset["train" if "train" in dataset.splits else "validation"]
    return (_without_gaps(example["image"]) for example in examples.sample(CALIBRATION_EXAMPLES))


def export(
    trained: Trained, location: str, form: Format, quantize: str | None, max_score_drop: float, data_given: bool
) -> checking.Check:
    module = form.module(to_write=True)
    with placing.staging(location) as folder:
        try:
            has_data = _open_data(trained, required=data_given or quantize == "int8")
        except UserError as error:
            raise error if data_given else UserError(f"int8 is calibrated on data: pass --data. {error}") from None
        served = dataclasses.replace(graph.of(trained), quantize=quantize, calibration=lambda: _calibration(trained))
        if not served.takes_raw_images:
            log.warning("This task has no `serve`: the export is its bare model, and takes preprocessed inputs.")
        module.write(served, folder / form.file)
        runtime = module.load(folder / form.file)
        check = checking.check(trained, served, runtime, form.runtime, has_data, max_score_drop)
        metadata = graph.describe(trained, served, None if form.any_batch else 1)
        limits = [] if form.any_batch else ["It takes one image a call; `predict` loops over a batch."]
        if not served.takes_raw_images:
            limits.append("It holds no preprocessing: it takes what the task's input pipeline gives.")
        own = {"export_format": form.name, "quantize": quantize, "file": form.file, "limits": limits}
        shutil.copyfile(trained.run.params, folder / "params.yaml")
        files.write_json(folder / "metadata.json", {**own, **metadata, "check": check.as_dict()})
    return check
