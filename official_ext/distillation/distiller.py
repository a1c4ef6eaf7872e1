"""Sets a run up with its teacher: what the student will learn from, and the teacher's outputs, computed once."""

import dataclasses
import json
import math
from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np

from official_ext.common.errors import UserError
from official_ext.common.logs import log, progress_bar
from official_ext.config import ExperimentConfig, keys
from official_ext.config.schema import TEACHER, UNLABELLED_IMAGES
from official_ext.data import serialization
from official_ext.data.cache.decoded import cache_root
from official_ext.data.cache.features import image_key
from official_ext.data.cache.store import CacheFolder, Records, RecordStore, key_of
from official_ext.data.examples import CachedExamples, Examples, spread
from official_ext.data.images import resizing
from official_ext.data.splits.record import Inventory
from official_ext.data.workers import threads
from official_ext.distillation import examples, student, unlabelled
from official_ext.distillation.examples import FEATURES, PROBABILITIES
from official_ext.distillation.teacher import MapSizes, Teacher
from official_ext.distribute.cluster import Cluster
from official_ext.tasks import Task
from official_ext.tasks.base.feature_caching import SHARE_OF_THE_LIMIT
from official_ext.tasks.base.interface import AnyTask
from official_ext.training import models, session

_PROBABILITY_STRIDE = 4
_IMAGES_FOR_STATISTICS = 128
# Raise it whenever a record would hold something else.
_VERSION = 1


def for_run(config: ExperimentConfig, cluster: Cluster) -> "Distiller | None":
    return Distiller(cluster, config.gin) if keys.lookup(config, TEACHER) else None


def _as_task(task: AnyTask) -> Task:
    if not (isinstance(task, Task) and task.packs_inputs):
        raise UserError(f"{TEACHER}: this task makes its own batches, so a teacher cannot add to them. Leave it out.")
    return task


def _own_limit(task: Task) -> resizing.SizeLimit | None:
    return None if task.tiler else task.size_limit()


def _probability_grid(task: Task) -> list[int] | None:
    if not any(kind.is_per_pixel for kind in task.output_kinds or ()):
        return [1, 1]
    return [-(-side // _PROBABILITY_STRIDE) for side in task.input_size] if task.input_size else None


def _map_sizes(task: Task, notes: dict[str, Any], shape: Sequence[int]) -> MapSizes:
    """As fine as the student sees the image, and no finer."""
    seen = np.minimum(shape[:2], task.tiler.shape) if task.tiler else shape[:2]
    zoom = math.sqrt(math.prod(task.input_size) / math.prod(seen)) if task.input_size else 1.0
    probabilities = min(zoom / _PROBABILITY_STRIDE, 1.0) if task.input_size else 1.0
    return MapSizes(zoom / student.FEATURE_STRIDE * bool(notes["channels"]), probabilities * notes["probabilities"])


def _statistics(records: Records) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the deviation of each channel of the features."""
    sums = np.zeros(())
    for row in spread(len(records), _IMAGES_FOR_STATISTICS):
        values = records[row][FEATURES].astype(np.float64)
        sums = sums + np.stack([values.mean(axis=(0, 1)), np.square(values).mean(axis=(0, 1))])
    mean, square = sums / min(len(records), _IMAGES_FOR_STATISTICS)
    deviation = np.sqrt(np.maximum(square - mean**2, 0))
    # A channel that hardly varies must not be blown up to count like the others.
    return mean.astype(np.float32), np.maximum(deviation, 0.1 * deviation.mean() + 1e-6).astype(np.float32)


class Distiller(session.Distiller):
    """Its notes in the run's metadata are all that building the student takes, so a finished run needs no teacher."""

    def __init__(self, cluster: Cluster, gin: Sequence[str] = ()) -> None:
        self._cluster, self._gin = cluster, gin
        self._teacher: Teacher | None = None
        self._unlabelled: CachedExamples | None = None

    def _open(self, task: Task) -> Teacher:
        if self._teacher is None:
            self._teacher = teacher = Teacher(task.task_config.distillation.teacher, task, self._cluster, self._gin)
            log.info("The teacher is %s.", teacher.describe())
            if task.task_config.distillation.unlabelled:
                self._unlabelled = self._open_unlabelled(task, teacher)
        return self._teacher

    def _open_unlabelled(self, task: Task, teacher: Teacher) -> CachedExamples:
        limits = [_own_limit(each) for each in (task, teacher.task)]
        limit = max(filter(None, limits), key=lambda each: each.pixels) if all(limits) else None
        found = unlabelled.read(task, limit)
        task.dataset.divide(unlabelled=Inventory.of_scan(found.scan))
        total, usable = len(found), task.dataset.division.usable_unlabelled
        if not usable:
            raise UserError(
                f"{UNLABELLED_IMAGES}: all {total} pictures are labelled already, or in the groups of those that are"
                " scored. Give other images, or leave it out."
            )
        found.keep_only(usable)
        log.info(
            "The teacher labels %d unlabelled pictures.%s",
            len(usable),
            f" {total - len(usable)} more are left out, as repeats or as of the groups that are scored."
            * (len(usable) < total),
        )
        return found

    def _identities(self, teacher: Teacher) -> dict[str, str]:
        images = "".join(self._unlabelled.summary.identities if self._unlabelled else ())
        return {"teacher": teacher.identity, "unlabelled": key_of(images.encode())}

    def plan(self, task: AnyTask) -> dict[str, Any]:
        task = _as_task(task)
        teacher, settings = self._open(task), task.task_config.distillation
        wants_features = task.moves_placements and settings.feature_weight and teacher.feature_channels
        has_features = wants_features and student.trace_maps(task, models.build_model(task))
        notes: dict[str, Any] = {
            **self._identities(teacher),
            "channels": teacher.feature_channels if has_features else 0,
            "probabilities": bool(task.moves_placements and settings.output_weight and teacher.has_probabilities),
            "unlabelled_images": len(self._unlabelled or ()),
        }
        if not (notes["channels"] or notes["probabilities"] or self._unlabelled):
            cause = (
                "no output or feature has a weight" if task.moves_placements else "its own `augment` cannot move maps"
            )
            raise UserError(
                f"{TEACHER}: in this task {cause}, so the teacher can only label further images. Pass --unlabelled."
            )
        count, further = len(task.dataset["train"]), notes["unlabelled_images"]
        return {**notes, session.EPOCH_GROWTH: examples.repeats(count, further) + further / count}

    def student(self, task: AnyTask, notes: dict[str, Any]) -> AnyTask:
        return cast(AnyTask, student.Student(_as_task(task), notes["channels"]))

    def taught(self, task: AnyTask, notes: dict[str, Any]) -> AnyTask:
        task = _as_task(task)
        for name, identity in self._identities(self._open(task)).items():
            if identity != notes[name]:
                raise UserError(
                    f"task.distillation.{name}: has changed since this run began. Put it back to resume, or choose a"
                    " new --model_dir."
                )
        labelled, records = task.dataset["train"], self._records(task, notes)
        grids: dict[str, list[int] | None] = {FEATURES: student.feature_grid(task)} if notes["channels"] else {}
        if notes["probabilities"]:
            grids[PROBABILITIES] = _probability_grid(task)
        num_classes = len(task.info.classes) if grids else None
        train = examples.StudentExamples(
            labelled, self._unlabelled, records, _own_limit(task), task.label_kinds, num_classes
        )
        statistics = _statistics(records) if notes["channels"] else (np.zeros(()), np.ones(()))
        self._teacher = self._unlabelled = None  # Frees its memory.
        return task.with_training_examples(train, examples.TargetsWithMaps(task.targets, records, grids, *statistics))

    def _records(self, task: Task, notes: dict[str, Any]) -> Records:
        """The teacher's outputs for each labelled image and then each unlabelled one. A new image costs one image."""
        teacher, labelled, data = self._open(task), task.dataset["train"], task.task_config.data
        count, has_maps = len(labelled), notes["channels"] or notes["probabilities"]
        total = count + len(self._unlabelled or ())

        def image(row: int) -> np.ndarray:
            if row >= count:
                return cast(Examples, self._unlabelled)[row - count]["image"]
            pixels, summary = labelled[row]["image"], labelled.summary
            # The cache may have shrunk it, and a teacher's tiles are of the pixels that the file has.
            is_enlarged = teacher.task.tiler and len(summary.heights) == count
            return resizing.resize_image(pixels, (summary.heights[row], summary.widths[row])) if is_enlarged else pixels

        def key(row: int) -> str:
            if row < count and not has_maps:
                return key_of(b"nothing")
            sizes = dataclasses.astuple(_map_sizes(task, notes, (pixels := image(row)).shape))
            return key_of(f"{image_key(pixels)} {sizes} {row >= count}".encode())

        def record(row: int) -> bytes:
            if row < count and not has_maps:
                return serialization.encode({})
            pixels = image(row)
            return serialization.encode(teacher.teach(pixels, _map_sizes(task, notes, pixels.shape), row >= count))

        def make(rows: Sequence[int]) -> Iterator[bytes]:
            for row in rows:
                yield record(row)
                bar.update()
            if bar.disable:
                log.info("The teacher has gone through %d more of the %d images.", len(rows), total)

        # The last image has labels too, if any has.
        if (needed := len(record(total - 1)) * total / 1e9 / SHARE_OF_THE_LIMIT) > data.cache_limit_gb:
            raise UserError(
                f"task.data.cache_limit_gb: the teacher's outputs for {total} images need a limit of about"
                f" {needed:.3g} GB. Raise it, or set task.distillation.feature_weight=0."
            )
        name = json.dumps(["teacher", _VERSION, teacher.identity, task.task_config.distillation.temperature])
        folder = CacheFolder(cache_root(data.cache_dir) / "examples", int(data.cache_limit_gb * 1e9))
        store = RecordStore(folder, name, f"Or give {UNLABELLED_IMAGES} fewer files.", self._cluster.rank)
        with progress_bar("Running the teacher", "image", total=total) as bar:
            return store.get(
                list(threads.in_order(key, range(total))), make, None, lambda done: bar.update(done - bar.n)
            )
