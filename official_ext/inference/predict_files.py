"""Runs a loaded model over many files. A bad one is named, and the rest are done."""

import collections
import concurrent.futures
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from official_ext.common import logs
from official_ext.common.errors import UserError
from official_ext.data import folders
from official_ext.data.source import BadFileError, Problem
from official_ext.inference import frames, scenes, video
from official_ext.inference.frames import Clip, Frame
from official_ext.inference.inputs import InputFile
from official_ext.inference.predictor import Outputs, Predictor
from official_ext.inference.writers import PredictionWriter

_MOST_PIXELS_IN_A_BATCH = 1 << 21
_READ_AHEAD = 3

Key = TypeVar("Key")


class Counts(NamedTuple):
    """How many files were predicted whole, and how many frames of clips."""

    files: int
    frames: int


def _is_video(source: InputFile) -> bool:
    return folders.suffix(source.path) in video.NAMED_SUFFIXES


def _is_clip(model: Predictor, source: InputFile) -> bool:
    try:
        return _is_video(source) or (frames.has_frames(source.path) and not scenes.is_scene(model, source.path))
    except BadFileError:
        return False


def with_clips_marked(model: Predictor, sources: Sequence[InputFile]) -> list[InputFile]:
    """It must be known beforehand, since a table has its `frame` column from the first row."""
    return [dataclasses.replace(each, is_clip=not model.takes_rasters and _is_clip(model, each)) for each in sources]


def require_no_overwrite(writer: PredictionWriter, sources: Sequence[InputFile]) -> None:
    """Refuses, before any work, results that would replace an input or another file of the user's."""
    names = dict.fromkeys(writer.file_names(sources))
    # Some disks ignore case.
    place = writer.folder.path.resolve()
    targets = {str(place / name).casefold() for name in names}
    for source in sources:
        path = Path(source.path)
        if targets & {str(each).casefold() for each in (path.resolve(), path.parent.resolve() / path.name)}:
            raise UserError(f"--output: a result could overwrite the input {source.path}. Choose another folder.")
    writer.folder.require_free(names)


def _load(model: Predictor, writer: PredictionWriter, source: InputFile) -> np.ndarray | Problem | None:
    """None stands for a clip or a scene, which is read part by part."""
    try:
        return None if source.is_clip or writer.is_scene(source) else model.read(source.path)
    except BadFileError as error:
        return error.problem


def _read_ahead(
    model: Predictor, writer: PredictionWriter, sources: Sequence[InputFile]
) -> Iterator[tuple[InputFile, np.ndarray | Problem | None]]:
    with concurrent.futures.ThreadPoolExecutor(_READ_AHEAD) as pool:
        waiting = collections.deque(pool.submit(_load, model, writer, source) for source in sources[:_READ_AHEAD])
        for place, source in enumerate(sources):
            if place + _READ_AHEAD < len(sources):
                waiting.append(pool.submit(_load, model, writer, sources[place + _READ_AHEAD]))
            yield source, waiting.popleft().result()


def _batches(images: Iterable[tuple[Key, np.ndarray] | None], size: int) -> Iterator[list[tuple[Key, np.ndarray]]]:
    """A None among the images ends the batch."""
    batch: list[tuple[Key, np.ndarray]] = []
    for loaded in images:
        batch += [loaded] if loaded else []
        is_full = len(batch) == size or sum(image[..., 0].size for _, image in batch) >= _MOST_PIXELS_IN_A_BATCH
        if batch and (is_full or not loaded):
            yield batch
            batch = []
    if batch:
        yield batch


def _run(model: Predictor, images: list[np.ndarray]) -> list[Outputs]:
    """Images of one size go through the model together; the outputs keep the images' order."""
    places = collections.defaultdict(list)
    for place, image in enumerate(images):
        places[image.shape].append(place)
    outputs: dict[int, Outputs] = {}
    for group in places.values():
        outputs.update(zip(group, model.run_in_bounded_memory([images[place] for place in group]), strict=True))
    return [outputs[place] for place in range(len(images))]


def _predicted(
    model: Predictor, images: Iterable[tuple[Key, np.ndarray] | None], batch_size: int
) -> Iterator[tuple[Key, np.ndarray, Outputs]]:
    for batch in _batches(images, batch_size):
        for (key, image), outputs in zip(batch, _run(model, [image for _, image in batch]), strict=True):
            yield key, image, outputs


def _predict_clip(
    model: Predictor, source: InputFile, writer: PredictionWriter, batch_size: int, stride: int
) -> tuple[int, Problem | None]:
    """Returns how many frames were predicted. Where the file breaks, those before keep their results."""
    count, problem = 0, None

    def until_broken(clip: Clip) -> Iterator[tuple[Frame, np.ndarray]]:
        nonlocal problem
        try:
            for frame, picture in clip.frames:
                yield frame, model.read(picture)
        except BadFileError as error:
            problem = Problem(source.path, error.problem.message)

    with (
        (video if _is_video(source) else frames).open_clip(source.path, stride) as clip,
        writer.clip(source, clip.rate),
        logs.progress_bar(source.stem, "frame", clip.count) as bar,
    ):
        for frame, image, outputs in _predicted(model, until_broken(clip), batch_size):
            if not count and (warning := model.size_warning(image)):
                logs.log.warning("%s: %s", source.path, warning)
            writer.add(source, image, outputs, frame)
            count += 1
            bar.update()
    return count, problem


def predict_files(
    model: Predictor,
    sources: Sequence[InputFile],
    writer: PredictionWriter,
    batch_size: int,
    tile_size: int | None,
    frame_stride: int,
    report: Callable[[Problem], None],
) -> Counts:
    """`report` gets each file that was not predicted, or not to its end."""
    failures = frames = 0

    def in_parts(source: InputFile) -> Problem | None:
        nonlocal frames
        try:
            if not source.is_clip:
                writer.add_scene(source, tile_size)
                return None
            count, problem = _predict_clip(model, source, writer, batch_size, frame_stride)
        except BadFileError as error:
            return Problem(source.path, error.problem.message)
        frames += count
        return problem

    def pictures() -> Iterator[tuple[InputFile, np.ndarray] | None]:
        nonlocal failures
        warning = None
        for source, loaded in _read_ahead(model, writer, sources):
            if isinstance(loaded, np.ndarray):
                if not warning and (warning := model.size_warning(loaded)):
                    logs.log.warning("%s: %s", source.path, warning)
                yield source, loaded
                continue
            if source.is_clip:
                yield None  # So that the rows keep the order of the files.
            if problem := loaded or in_parts(source):
                failures += 1
                report(problem)
            bar.update()

    with logs.progress_bar("Predicting", "file", len(sources)) as bar:
        for source, image, outputs in _predicted(model, pictures(), batch_size):
            try:
                writer.add(source, image, outputs)
            except BadFileError as error:
                failures += 1
                report(error.problem)
            bar.update()
    writer.complete()
    return Counts(len(sources) - failures, frames)
