"""`track`: a detector's objects with their ids, frame by frame."""

import numbers
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from official_ext.api.predict import load_model
from official_ext.common import files
from official_ext.common.errors import UserError
from official_ext.common.logs import log, quietly
from official_ext.data.images import decoding
from official_ext.inference import frame_folders, inputs, predict_files, video
from official_ext.inference.inputs import InputFile
from official_ext.inference.predictor import Input, Predictor
from official_ext.inference.tracking import lines, tracker
from official_ext.inference.tracking.tracker import TrackedFrame, Tracker

# A frame's number, its time, and its pixels.
_Timed = tuple[int, float, np.ndarray]


def _tracked(
    model: Predictor, frames: Iterable[_Timed], own: Sequence[lines.Line], rate: float
) -> Iterator[TrackedFrame]:
    follower = None
    for number, time, image in frames:
        if not follower and (warning := model.size_warning(image)):
            log.warning("The first frame %s", warning)
        follower = follower or Tracker(model, own, image.shape[:2], rate)
        yield follower.update(image, model.run([image])[0], number, time)


def _of_iterable(model: Predictor, frames: Iterator[Input | tuple[float, Input]], rate: float) -> Iterator[_Timed]:
    for number, frame in enumerate(frames):
        time, image = frame if isinstance(frame, tuple) and len(frame) == 2 else (number / rate, frame)
        if not (isinstance(time, numbers.Real) and np.isfinite(float(time))) or isinstance(time, bool):
            raise UserError(
                f"frames: a pair is a time in seconds and an image, but frame {number} starts with {time!r:.40}."
            )
        yield number, float(time), model.read(image)


def _one_video(model: Predictor, path: files.PathLike, rate: float | None) -> InputFile:
    if files.is_remote(path):
        raise UserError(f"{path}: is no local file. Open it yourself, and pass its frames.")
    found, _ = inputs.find([path], decoding.IMAGE_SUFFIXES | video.SUFFIXES, Path(os.devnull))
    videos, _ = frame_folders.as_videos(model, predict_files.with_clips_marked(model, found), rate)
    if len(videos) > 1:
        raise UserError(f"{path}: holds {len(videos)} videos or folders of frames. Give one, or use `predict`.")
    return videos[0]


def _of_file(model: Predictor, source: InputFile, own: Sequence[lines.Line]) -> Iterator[TrackedFrame]:
    with predict_files.open_clip(model, source, 1) as clip:
        timed = ((frame.number, float(frame.time), np.asarray(image)) for frame, image in clip.frames)
        yield from _tracked(model, timed, own, float(clip.rate))


@quietly()
def track(
    run_or_export: files.PathLike | Predictor,
    frames: files.PathLike | Iterable[Input | tuple[float, Input]],
    *,
    line: lines.Lines | None = None,
    frame_rate: float | None = None,
    min_score: float | str | None = None,
) -> Iterator[TrackedFrame]:
    """Yields each frame's tracked objects before it takes the next frame, and keeps none.

    Args:
        run_or_export: A detector, or what `load_model` returned, which takes the tile size and other settings.
        frames: A video, a folder of frames, or any iterable of paths, PIL images or uint8 RGB arrays. Where their
            rate is uneven, as from a camera that drops some, give pairs of a time in seconds and an image.
        line: `x1,y1,x2,y2` in pixels, or a list of such lines, whose crossings are counted.
        frame_rate: The frames a second. By default it is a video's own, and otherwise 10.
        min_score: What an object must score for its track to start; by default the model's own threshold.
    """
    own = lines.parse(line)
    tracker.check_frame_rate(frame_rate)
    model = run_or_export if isinstance(run_or_export, Predictor) else load_model(run_or_export)
    tracker.tracked_kinds(model)
    model = model.at_threshold(min_score)
    if isinstance(frames, str | os.PathLike):
        return _of_file(model, _one_video(model, frames, frame_rate), own)
    if not isinstance(frames, Iterable) or (isinstance(frames, np.ndarray) and frames.shape[2:] == (3,)):
        raise UserError(f"frames: give a video's path or an iterable of images, not one {type(frames).__name__}.")
    rate = frame_rate or frame_folders.USUAL_RATE
    return _tracked(model, _of_iterable(model, iter(frames), rate), own, rate)
