"""A trained run as a teacher: whether it suits the student, and what it makes of one image."""

import dataclasses
import functools
import hashlib
import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from official_ext import kinds
from official_ext.backbones import Backbone, replay
from official_ext.backbones.base import coarsest
from official_ext.common import display
from official_ext.common.errors import UserError
from official_ext.config.schema import TEACHER
from official_ext.data.images import resizing
from official_ext.data.source import Example
from official_ext.distillation.examples import FEATURES, PROBABILITIES
from official_ext.distribute.cluster import Cluster
from official_ext.kinds import dispatch
from official_ext.kinds.base import name_of
from official_ext.serving import graph
from official_ext.tasks import Task
from official_ext.training import remote, stored_settings, trained

_KINDS_WITH_LOGITS = (kinds.Class, kinds.MultiLabel, kinds.Mask)


def _describe(declared: kinds.Declared) -> str:
    """Such as `boxes with keypoints (head, tail)`. Two tasks are alike if this is."""

    def of_field(field: kinds.FieldKind) -> str:
        return field.name + (f" ({', '.join(names)})" if (names := getattr(field, "names", ())) else "")

    parts = (" with ".join([name_of(kind), *map(of_field, kind.further_fields)]) for kind in declared or ())
    return " and ".join(parts).replace("_", "-")


def _require_alike(teacher: Task, student: Task, name: object) -> None:
    theirs, ours = (_describe(task.output_kinds) for task in (teacher, student))
    if not (theirs and ours):
        raise UserError(
            f"{TEACHER}: both tasks must declare their `output_kinds`, so that their outputs can be matched."
        )
    if theirs != ours:
        raise UserError(
            f"{TEACHER}: {name} is of another task: it predicts {theirs}, and this experiment predicts {ours}."
            " Give a run of the same task."
        )
    if (known := set(teacher.info.classes)) != (wanted := set(student.info.classes)):
        odd = [(sorted(known - wanted), "only it has"), (sorted(wanted - known), "it lacks")]
        listed = "; ".join(f"{how} {display.some_names(names)}" for names, how in odd if names)
        raise UserError(f"{TEACHER}: {name} has other classes: {listed}. Train a teacher on this data's classes.")
    inputs = [(task.info.channels, task.info.dtype, graph.reader_settings(task)) for task in (teacher, student)]
    if inputs[0] != inputs[1]:
        raise UserError(
            f"{TEACHER}: {name} takes other inputs. Its bands, type and reading are {inputs[0]}, and this run's are"
            f" {inputs[1]}. Train both with the same."
        )


def _resized(values: np.ndarray, size: Sequence[int]) -> np.ndarray:
    return values if values.shape[:2] == tuple(size) else np.asarray(tf.image.resize(values, size, antialias=True))


@dataclasses.dataclass(frozen=True)
class MapSizes:
    """How many cells of each map an image gets, for each of its pixels along a side. 0 leaves a map out."""

    features: float
    probabilities: float


class Teacher:
    """Its weights are those that its run scored and exports, in float32 on one device."""

    def __init__(self, location: str, student: Task, cluster: Cluster, gin: Sequence[str] = ()) -> None:
        """`cluster` and `gin` are the student's."""
        try:
            run = remote.open_run(location)
            if "export_format" in run.read_metadata():
                raise UserError(f"{location} is an export. Give the run that it was made from.")
            self._run = trained.load(run, unused=(stored_settings.LOSS, stored_settings.READER), cluster=cluster)
        except UserError as error:
            raise UserError(f"{TEACHER}: {error}") from None
        if self._run.config.gin and list(self._run.config.gin) != list(gin):
            raise UserError(f"{TEACHER}: {location} has gin bindings, which hold for a whole process. Pass the same.")
        if not isinstance(task := self._run.task, Task):
            raise UserError(f"{TEACHER}: {location} is a run of a task that is not an official_ext.tasks.Task.")
        _require_alike(task, student, location)
        self.task, self._temperature = task, student.task_config.distillation.temperature
        self._kinds = task.output_kinds or ()
        # The student's index of each of the teacher's classes.
        self._classes = np.array([student.info.classes.index(name) for name in task.info.classes], np.int64)

    def describe(self) -> str:
        return self._run.describe()

    @functools.cached_property
    def identity(self) -> str:
        """Changes with its weights, and with the settings that its outputs depend on."""
        settings = [graph.inference_settings(self.task), self.task.input_size, self.task.min_score]
        digest = hashlib.sha256(json.dumps([*settings, self._classes.tolist()]).encode())
        for values in self._run.model.get_weights():
            digest.update(np.ascontiguousarray(values).data)
        return digest.hexdigest()[:32]

    @property
    def feature_channels(self) -> int:
        """Those of its backbone's last map; 0 if it has no registered backbone."""
        backbone = getattr(self._run.model, "backbone", None)
        return coarsest(backbone.own_shapes).channels if isinstance(backbone, Backbone) else 0

    @property
    def has_probabilities(self) -> bool:
        is_by_class = len(self._kinds) == 1 and isinstance(self._kinds[0], _KINDS_WITH_LOGITS)
        return is_by_class and "logits" in self._serve.structured_outputs

    @functools.cached_property
    def _serve(self) -> Any:
        def serve(images: tf.Tensor) -> dict[str, tf.Tensor]:
            if not self.feature_channels:
                return self.task.serve(self._run.model, images)
            with replay.recording(self._run.model) as calls:
                served = self.task.serve(self._run.model, images)
            return {**served, FEATURES: tf.cast(coarsest(calls[-1]), tf.float32)}

        spec = self.task.served_input()
        return tf.function(serve).get_concrete_function(tf.TensorSpec([1, *spec.shape], spec.dtype))

    def _probabilities(self, logits: np.ndarray) -> np.ndarray:
        soften = tf.sigmoid if isinstance(self._kinds[0], kinds.MultiLabel) else tf.nn.softmax
        return np.asarray(soften(logits / self._temperature))[..., np.argsort(self._classes)]

    def _without_margins(self, features: np.ndarray, image_size: Sequence[int]) -> np.ndarray:
        """A detector's input is a letterbox, where that of other tasks is the image stretched."""
        if not (self.task.input_size and any(kind.has_objects for kind in self._kinds)):
            return features
        top, left, height, width = resizing.place(image_size, self.task.input_size)
        cell = np.divide(self.task.input_size, features.shape[:2])
        start = np.rint([top, left] / cell).astype(int)
        start = np.minimum(start, np.subtract(features.shape[:2], 1))
        end = np.maximum(np.rint([top + height, left + width] / cell).astype(int), start + 1)
        return features[start[0] : end[0], start[1] : end[1]]

    def teach(self, image: np.ndarray, sizes: MapSizes, with_labels: bool) -> Example:
        """Its maps of the whole image, in float16; and, if asked, its prediction in the form of labels."""
        size, tiler, maps = image.shape[:2], self.task.tiler, dict[str, np.ndarray]()
        places = iter(tiler.windows(size) if tiler else [kinds.Tile(size, 0, 0, size)])

        def paste(name: str, values: np.ndarray, tile: kinds.Tile, scale: float) -> None:
            grid = [max(1, round(side * scale)) for side in size]
            whole = maps.setdefault(name, np.zeros((*grid, values.shape[2]), np.float16))
            rows, columns = (
                slice(start * cells // side, math.ceil((start + length) * cells / side))
                for start, length, cells, side in zip((tile.top, tile.left), tile.size, grid, size, strict=True)
            )
            whole[rows, columns] = _resized(values, whole[rows, columns].shape[:2]).clip(-6e4, 6e4)

        def run(tiles: list[np.ndarray]) -> Iterator[Example]:
            for pixels, tile in zip(tiles, places, strict=False):
                served = {name: np.asarray(value[0]) for name, value in self._serve(tf.constant(pixels[None])).items()}
                features = served.pop(FEATURES, None)
                if sizes.features and features is not None:
                    paste(FEATURES, self._without_margins(features, pixels.shape), tile, sizes.features)
                if sizes.probabilities:
                    found = self._probabilities(served["logits"])
                    if found.ndim == 1:  # A class is of the whole image.
                        maps[PROBABILITIES] = found[None, None].astype(np.float16)
                    else:
                        paste(PROBABILITIES, found, tile, sizes.probabilities)
                yield served

        outputs = tiler.predict(image, run, 1) if tiler else next(run([image]))
        return maps | (self._as_labels(outputs, image) if with_labels else {})

    def _as_labels(self, outputs: Example, image: np.ndarray) -> Example:
        example = {"image": image}
        for kind in self._kinds:
            labels = kind.as_labels(outputs, self.task.min_score or 0.0)
            example |= labels | kind.swap_classes(labels, self._classes)
        if image.dtype.kind == "f" and "mask" in example:  # A raster's gaps.
            example["mask"] = np.where(np.isnan(image).all(axis=2), np.int16(kinds.UNLABELLED), example["mask"])
        return {name: each for name, each in dispatch.complete_labels(example, self._kinds).items() if name != "image"}
