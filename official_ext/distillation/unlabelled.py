"""Reads `--unlabelled`: photographs, some frames of each video, or patches of rasters."""

import dataclasses
import functools
import os
from collections.abc import Iterator

import numpy as np

from official_ext.common import display
from official_ext.common.errors import UserError
from official_ext.common.logs import log
from official_ext.config.schema import UNLABELLED_IMAGES
from official_ext.data import folders
from official_ext.data.cache.decoded import Cache, cache_root
from official_ext.data.examples import CachedExamples
from official_ext.data.images import decoding, rasters
from official_ext.data.images.resizing import SizeLimit
from official_ext.data.source import BadFileError, Example, Item, Split, fail
from official_ext.inference import frames, predict_files, video
from official_ext.inference.inputs import InputFile
from official_ext.inference.predictor import Predictor
from official_ext.serving import graph
from official_ext.tasks import Task


def _given(image: np.ndarray) -> Example:
    return {"image": image}


def _frames(reader: Predictor, path: str, per_second: float) -> Iterator[Item]:
    open_clip = functools.partial(predict_files.open_clip, reader, InputFile(path, path, folders.stem(path)))
    with open_clip(1) as clip:
        stride = max(1, round(clip.rate / per_second))
    with open_clip(stride) as clip:
        for frame, image in clip.frames:
            # A name by which grouping knows the frames of one video.
            yield Item(f"{path}#frame{frames.frame_name(frame.number)}", functools.partial(_given, np.asarray(image)))


def _patches(reader: Predictor, path: str, side: int) -> Iterator[Item]:
    with rasters.open_raster(path) as scene:
        reading = reader.band_reading(scene, path)
        for number, window in enumerate(rasters.windows(scene.height, scene.width, side)):
            if np.isfinite(bands := reader.scaled(reading.read(scene, window))).any():
                rasters.require_same_units(path, bands, reader.metadata["statistics"])
                yield Item(f"{path}#{number}", functools.partial(_given, bands), group=path)


def _items(task: Task, reader: Predictor, paths: list[str]) -> Iterator[Item]:
    for path in paths:
        try:
            if reader.takes_rasters:
                yield from _patches(reader, path, task.task_config.patch_size)
            elif folders.suffix(path) in video.NAMED_SUFFIXES or frames.has_frames(path):
                yield from _frames(reader, path, task.task_config.distillation.frames_per_second)
            else:
                yield Item(path, lambda path=path: _given(reader.read(path)))  # type: ignore[misc]
        except BadFileError as error:
            yield Item(path, functools.partial(fail, error))


def _paths(task: Task, location: str, is_raster: bool) -> list[str]:
    """The folder may hold the labelled data too, whose files, such as masks, are no unlabelled images."""
    if not os.path.exists(location):
        raise UserError(f"{UNLABELLED_IMAGES}: there is no {location}. Give a folder of images or videos.")
    suffixes = rasters.SUFFIXES if is_raster else decoding.IMAGE_SUFFIXES | video.SUFFIXES
    found = list(folders.walk(location, suffixes)) if os.path.isdir(location) else [location]
    taken = {os.path.realpath(path) for split in task.dataset.source.splits.values() for path in split.files}
    if not (paths := [path for path in found if os.path.realpath(path) not in taken]):
        what = "only files of the labelled data" if found else "no GeoTIFF" if is_raster else "no image or video"
        raise UserError(f"{UNLABELLED_IMAGES}: {location} holds {what}. Give another folder, or leave it out.")
    return paths


def read(task: Task, limit: SizeLimit | None) -> CachedExamples:
    """Decodes them into the cache, by the rules of the task's own data. Each example has only its `image`."""
    settings = task.task_config
    facts = {**dataclasses.asdict(task.info), "raster": graph.reader_settings(task)}
    reader = Predictor(lambda _: {}, facts)
    paths = _paths(task, settings.distillation.unlabelled, reader.takes_rasters)
    cuts = [settings.distillation.frames_per_second, getattr(settings, "patch_size", None)]
    split = Split(
        functools.partial(_items, task, reader, paths),
        paths,
        {"unlabelled": [*cuts, facts["rules"], facts["raster"]]},
        seekable=False,
    )
    cache = Cache(cache_root(settings.data.cache_dir), settings.data.cache_limit_gb)
    examples = cache.open("unlabelled", split, limit, advice=f"Or give {UNLABELLED_IMAGES} fewer files.")
    if problems := examples.summary.problems:
        listed = "".join(f"\n  {problem}" for problem in problems[: display.MOST_NAMED])
        if not settings.data.skip_bad_files:
            raise UserError(
                f"{UNLABELLED_IMAGES}: {len(problems)} cannot be read:{listed}\nMend or remove them, or set"
                " task.data.skip_bad_files=true."
            )
        log.warning("Left out %d unlabelled files that cannot be read:%s", len(problems), listed)
    return examples
