"""Runs a loaded model over many files. A bad one is named, and the rest are done.

While the model has one batch, a thread decodes the next and another writes the one before.
"""

import collections
import contextlib
import dataclasses
import itertools
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from official_ext.common import logs
from official_ext.common.errors import UserError
from official_ext.data import folders
from official_ext.data.source import BadFileError, Problem
from official_ext.inference import frames, scenes, video
from official_ext.inference.frame_folders import FrameFolder
from official_ext.inference.frames import Clip, Frame
from official_ext.inference.inputs import InputFile
from official_ext.inference.predictor import Outputs, Predictor
from official_ext.inference.writers import PredictionWriter

_MOST_PIXELS_IN_A_BATCH = 1 << 21
_READ_AHEAD = 3

Key = TypeVar("Key")
# An image, or why it could not be read.
Loaded = np.ndarray | Problem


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


def _load(model: Predictor, writer: PredictionWriter, source: InputFile) -> Loaded | None:
    """None stands for a clip or a scene, which is read part by part."""
    try:
        return None if source.is_clip or writer.is_scene(source) else model.read(source.path)
    except BadFileError as error:
        return error.problem


def _read_ahead(
    model: Predictor, writer: PredictionWriter, sources: Sequence[InputFile]
) -> Generator[tuple[InputFile, Loaded | None], None, None]:
    with ThreadPoolExecutor(_READ_AHEAD, "predict-decode") as pool:
        waiting = collections.deque(pool.submit(_load, model, writer, source) for source in sources[:_READ_AHEAD])
        for place, source in enumerate(sources):
            if place + _READ_AHEAD < len(sources):
                waiting.append(pool.submit(_load, model, writer, sources[place + _READ_AHEAD]))
            yield source, waiting.popleft().result()


def _next_batch(inputs: Iterator[tuple[Key, Loaded]], size: int, stop: threading.Event) -> list[tuple[Key, Loaded]]:
    """Problems keep their place among the images, and take no room."""
    batch, count, pixels = [], 0, 0
    for key, loaded in inputs:
        batch.append((key, loaded))
        if isinstance(loaded, np.ndarray):
            count, pixels = count + 1, pixels + loaded[..., 0].size
        if count == size or pixels >= _MOST_PIXELS_IN_A_BATCH or stop.is_set():
            break
    return batch


def _run(model: Predictor, images: Sequence[Loaded]) -> list[Outputs]:
    """Images of one size go through the model together; the outputs keep the images' order. A problem has none."""
    groups = collections.defaultdict[tuple[int, ...], dict[int, np.ndarray]](dict)
    for place, image in enumerate(images):
        if isinstance(image, np.ndarray):
            groups[image.shape][place] = image
    outputs: dict[int, Outputs] = {}
    for group in groups.values():
        outputs.update(zip(group, model.run_in_bounded_memory(list(group.values())), strict=True))
    return [outputs.get(place, {}) for place in range(len(images))]


def _overlapped(
    model: Predictor, inputs: Iterator[tuple[Key, Any]], batch_size: int, write: Callable[[Key, Any, Outputs], None]
) -> None:
    """Calls `write` for each input in turn, on one other thread. No thread outlives the call.

    The model stays on the caller's thread, which hears Ctrl-C, and to which a runtime may be bound.
    """
    stop = threading.Event()

    def write_all(batch: list[tuple[Key, Loaded]], outputs: list[Outputs]) -> None:
        for (key, loaded), own in zip(batch, outputs, strict=True):
            if not stop.is_set():
                write(key, loaded, own)

    with ThreadPoolExecutor(1, "predict-read") as reader, ThreadPoolExecutor(1, "predict-write") as writer:
        try:
            reading, writing = reader.submit(_next_batch, inputs, batch_size, stop), writer.submit(write_all, [], [])
            while batch := reading.result():
                reading = reader.submit(_next_batch, inputs, batch_size, stop)
                outputs = _run(model, [loaded for _, loaded in batch])
                writing.result()
                writing = writer.submit(write_all, batch, outputs)
            writing.result()
        finally:
            stop.set()


def _retimed(clip: Clip, rate: Fraction, stride: int) -> Clip:
    timed = ((Frame(frame.number, frame.number / rate, stride / rate), image) for frame, image in clip.frames)
    return Clip(timed, rate / stride, clip.count)


@contextlib.contextmanager
def open_clip(model: Predictor, source: InputFile, stride: int) -> Iterator[Clip]:
    """Its frames are arrays, as the model takes them."""
    if isinstance(source, FrameFolder):
        yield source.clip(model, stride)
        return
    with (video if _is_video(source) else frames).open_clip(source.path, stride) as clip:
        read = dataclasses.replace(clip, frames=((frame, model.read(picture)) for frame, picture in clip.frames))
        yield _retimed(read, source.rate, stride) if source.rate else read


def _predict_clip(
    model: Predictor, source: InputFile, writer: PredictionWriter, batch_size: int, stride: int
) -> tuple[int, Problem | None]:
    """Returns how many frames were predicted. Where the file breaks, those before keep their results."""
    count, problem = 0, None

    def until_broken(clip: Clip) -> Iterator[tuple[Frame, Any]]:
        nonlocal problem
        try:
            yield from clip.frames
        except BadFileError as error:
            problem = Problem(source.path, error.problem.message)

    def write(frame: Frame, image: np.ndarray, outputs: Outputs) -> None:
        nonlocal count
        if not count and (warning := model.size_warning(image)):
            logs.log.warning("%s: %s", source.path, warning)
        writer.add(source, image, outputs, frame)
        count += 1
        bar.update()

    with (
        open_clip(model, source, stride) as clip,
        writer.clip(source, clip.rate),
        logs.progress_bar(source.stem, "frame", clip.count) as bar,
    ):
        _overlapped(model, until_broken(clip), batch_size, write)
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
    failures, frames, warning = 0, 0, None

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

    def note_done(problem: Problem | None) -> None:
        nonlocal failures
        if problem:
            failures += 1
            report(problem)
        bar.update()

    def write(source: InputFile, loaded: Loaded, outputs: Outputs) -> None:
        nonlocal warning
        if isinstance(loaded, Problem):
            return note_done(loaded)
        if not warning and (warning := model.size_warning(loaded)):
            logs.log.warning("%s: %s", source.path, warning)
        try:
            writer.add(source, loaded, outputs)
        except BadFileError as error:
            return note_done(error.problem)
        return note_done(None)

    with (
        logs.progress_bar("Predicting", "file", len(sources)) as bar,
        contextlib.closing(_read_ahead(model, writer, sources)) as inputs,
    ):
        for is_in_parts, stretch in itertools.groupby(inputs, lambda each: each[1] is None):
            if is_in_parts:
                for source, _ in stretch:
                    note_done(in_parts(source))
            else:
                _overlapped(model, stretch, batch_size, write)
    writer.complete()
    return Counts(len(sources) - failures, frames)
