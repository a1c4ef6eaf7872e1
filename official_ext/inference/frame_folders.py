"""A folder of images as one video, for tracking: their order, their times, and whether they are frames at all."""

import collections
import contextlib
import dataclasses
import itertools
import os
import re
import statistics
from collections.abc import Collection, Iterator, Sequence
from fractions import Fraction

import cv2
import numpy as np

from official_ext.common import display, manifest
from official_ext.common.errors import UserError
from official_ext.data import folders
from official_ext.data.source import BadFileError, Problem
from official_ext.inference import frames, inputs
from official_ext.inference.frames import Clip, Frame
from official_ext.inference.inputs import InputFile
from official_ext.inference.predictor import Predictor

# Between a surveillance camera's rate and a phone's, and the tracker copes with either.
USUAL_RATE = 10

_COUNTER = re.compile(r"(.*?)(?<!\d)0*(\d{1,8})(\D*)")
_SAMPLES, _THUMBNAIL = 9, (32, 32)
# Neighbouring frames differ by few grey levels, or else by clearly less than distant ones do.
_STILL_LEVELS, _NEIGHBOURS_SHARE = 4, 0.7


def _places(names: Sequence[str]) -> list[float]:
    """Each frame's distance from the first, in usual steps. A counter in the names shows where some are missing."""
    parts = [found.groups() for name in names if (found := _COUNTER.fullmatch(folders.stem(name)))]
    numbers = [int(number) for _, number, _ in parts]
    is_counter = len(set(numbers)) == len(names) > 1 and len({part[::2] for part in parts}) == 1
    # A time of day skips from 59 to 100.
    if not is_counter or (max(number % 100 for number in numbers) < 60 and numbers[0] // 100 < numbers[-1] // 100):
        return list(range(len(names)))
    step = statistics.median_low(np.diff(numbers).tolist())
    return [(number - numbers[0]) / step for number in numbers]


@dataclasses.dataclass(frozen=True)
class FrameFolder(InputFile):
    """`path` is the folder. Each of its `frames` keeps its own name in the tables."""

    frames: Sequence[InputFile] = dataclasses.field(default=(), compare=False)

    def content(self) -> str:
        return inputs.short_digest((self.frames[0].content() + self.frames[-1].content()).encode())

    def record(self, model: str) -> manifest.InputRecord:
        """Unlike a clip's, its stem may start the names of images."""
        return super().record(model)._replace(is_clip=False)

    def _read(self, model: Predictor, stride: int, rate: Fraction) -> Iterator[tuple[Frame, np.ndarray]]:
        places, lost, cause = _places([each.path for each in self.frames]), [], ""
        for number in range(0, len(self.frames), stride):
            try:
                image = model.read(self.frames[number].path)
            except BadFileError as error:
                lost.append(os.path.basename(self.frames[number].path))
                cause = cause or str(error)
            else:
                yield Frame(number, Fraction(places[number]) / rate, stride / rate), image
        if lost:
            raise BadFileError(self.path, f"the frames {display.some_names(lost)} were passed over. {cause}")

    def clip(self, model: Predictor, stride: int) -> Clip:
        rate = self.rate or Fraction(USUAL_RATE)
        return Clip(self._read(model, stride, rate), rate / stride, frames.picked(len(self.frames), stride))


def _difference(one: np.ndarray, other: np.ndarray) -> float:
    """By the median, which objects that move before a fixed camera do not alter."""
    return float(np.median(cv2.absdiff(one, other)))


def _why_unrelated(model: Predictor, images: Sequence[InputFile]) -> str | None:
    """From a few pairs of neighbours."""
    pairs, by_size = [], collections.defaultdict(set)
    for first in np.unique(np.linspace(0, len(images) - 2, _SAMPLES).astype(int)):
        with contextlib.suppress(BadFileError):  # It is reported in its turn.
            pair = {each.name: model.read(each.path) for each in images[first : first + 2]}
            for name, image in pair.items():
                by_size[image.shape].add(name)
            pairs.append([cv2.resize(each, _THUMBNAIL, interpolation=cv2.INTER_AREA) for each in pair.values()])
    usual, *others = sorted(by_size.values(), key=len, reverse=True) or [set()]
    if others and sum(map(len, others)) >= min(2, len(usual)):  # One may be a stray, such as a cover.
        return f"{min(usual)} and {min(others[0])} differ in size"
    if len(pairs) < 2:
        return None
    near = statistics.median(itertools.starmap(_difference, pairs))
    far = statistics.median(_difference(early[0], late[1]) for early, late in itertools.combinations(pairs, 2))
    return "neighbours are no more alike than others" if near > max(_STILL_LEVELS, _NEIGHBOURS_SHARE * far) else None


def _fault(model: Predictor, images: Sequence[InputFile], has_rate: bool) -> Problem | None:
    if len(images) == 1:
        return Problem(images[0].path, "is one image. Tracking needs a video, or a folder of its frames.")
    if reason := not has_rate and _why_unrelated(model, images):
        fix = "Leave out --track and --line or, if they are frames, give their --frame_rate."
        return Problem(os.path.dirname(images[0].path) or ".", f"holds unrelated images, not frames: {reason}. {fix}")
    return None


def as_videos(
    model: Predictor, sources: Sequence[InputFile], rate: float | None, earlier: Collection[manifest.InputRecord] = ()
) -> tuple[list[InputFile], list[Problem]]:
    """The clips, then each folder's images in natural order; and the images that are no video.

    Raises UserError if nothing is left. `earlier` are the inputs that the output folder has results for.
    """
    by_folder, found, problems = collections.defaultdict(list), {}, []
    for source in (source for source in sources if not source.is_clip):
        by_folder[os.path.dirname(os.path.abspath(source.path))].append(source)
    for path, images in by_folder.items():
        images.sort(key=lambda each: folders.natural_key(folders.stem(each.path)))
        if problem := _fault(model, images, rate is not None):
            problems.append(problem)
        else:
            found[path] = os.path.dirname(images[0].name) or os.path.basename(path) or "frames"
    exact = None if rate is None else Fraction(rate).limit_denominator(1001)
    clips = [dataclasses.replace(source, rate=exact) for source in sources if source.is_clip]
    if not (clips or found):
        raise UserError("\n".join(map(str, problems)))
    stems = inputs.unique_stems([f"{name}.frames" for name in found.values()])
    videos = [
        FrameFolder(path, name, stem, frames=by_folder[path], rate=exact)
        for (path, name), stem in zip(found.items(), stems, strict=True)
    ]
    taken = [*earlier, *(manifest.InputRecord(each.name, each.stem, False, "", "", "") for each in sources)]
    return [
        *clips,
        *(dataclasses.replace(each, is_clip=True) for each in inputs.beside_earlier(videos, taken)),
    ], problems
