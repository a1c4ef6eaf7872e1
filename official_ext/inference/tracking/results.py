"""What `predict --track` writes beside the usual results: MOTChallenge's file, the crossings, and CVAT's tracks."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import IO

import numpy as np

from official_ext.common.errors import UserError
from official_ext.common.logs import log
from official_ext.data.readers import cvat
from official_ext.data.source import BadFileError
from official_ext.inference.frame_folders import FrameFolder
from official_ext.inference.frames import Frame
from official_ext.inference.inputs import InputFile
from official_ext.inference.output_folder import OutputFolder
from official_ext.inference.predictor import Outputs, Predictor
from official_ext.inference.tracking import tracker
from official_ext.inference.tracking.lines import Line
from official_ext.inference.tracking.tracker import Counts, Crossing, TrackedFrame, Tracker
from official_ext.inference.writers import Results
from official_ext.kinds import Canvas, dispatch
from official_ext.kinds.boxes import matching
from official_ext.kinds.instances import TRACK_ID

CROSSINGS, CVAT = "crossings.csv", "cvat"
_TRACKS_ENDING, _CVAT_ENDING = ".tracks.txt", ".cvat.xml"


def _mot_lines(frame: TrackedFrame) -> Iterator[str]:
    """Its frames count from 1. The last three columns are for places in the world."""
    objects, size = matching.detections(frame.outputs, further=[TRACK_ID]), frame.image.shape[:2]
    boxes = (objects["boxes"] * (*size, *size)).round(2).tolist()
    for track_id, (top, left, bottom, right), score in zip(objects["track_id"], boxes, objects["scores"], strict=True):
        box = f"{left:.2f},{top:.2f},{right - left:.2f},{bottom - top:.2f}"
        yield f"{frame.number + 1},{track_id},{box},{score:.4f},-1,-1,-1\n"


def _file_of(source: InputFile, number: int) -> InputFile:
    return source.frames[number] if isinstance(source, FrameFolder) else source


class TrackedResults(Results):
    """Every input is a clip, with a tracker of its own.

    Attributes:
        track_count, counts: Over all the clips.
    """

    def __init__(
        self,
        folder: OutputFolder,
        model: Predictor,
        min_score: float,
        pictures: bool,
        lines: Sequence[Line],
        writes_cvat: bool,
    ) -> None:
        super().__init__(folder, model, min_score, pictures, has_clips=True)
        self.kinds = tracker.tracked_kinds(model)
        self._lines, self._writes_cvat = lines, writes_cvat
        self.track_count = 0
        self.counts: list[Counts] = tracker.no_counts(lines)
        if writes_cvat:
            cvat.TrackWriter.check(self.classes, dispatch.boxes_kind(model.expected_kinds).fields)

    def file_names(self, sources: Sequence[InputFile]) -> Iterator[str]:
        yield from super().file_names(sources)
        yield from [CROSSINGS] * bool(self._lines)
        for source in sources:
            yield source.stem + _TRACKS_ENDING
            yield from [source.stem + _CVAT_ENDING] * self._writes_cvat

    @contextlib.contextmanager
    def clip(self, source: InputFile, rate: Fraction) -> Iterator[None]:
        with super().clip(source, rate), contextlib.ExitStack() as stack:

            @functools.cache
            def open_tracks() -> IO[str]:
                """At the first frame, so that a video that cannot be read keeps its earlier results."""
                return stack.enter_context(self.folder.writing_text(source.stem + _TRACKS_ENDING))

            self._open_tracks, self._rate = open_tracks, float(rate)
            self._tracker: Tracker | None = None
            self._cvat = cvat.TrackWriter(self.classes) if self._writes_cvat else None
            if self._cvat:
                stack.callback(self._cvat.close)
            yield
            if self._tracker:
                self._end_clip(source, self._tracker.track_count)

    def _end_clip(self, source: InputFile, track_count: int) -> None:
        self.track_count += track_count
        if not track_count:
            log.warning("%s: no object scores %g in two frames, so none was tracked.", source.path, self.min_score)
        # Frames that this stride passed over lose their earlier rows too.
        for each in (source, *(source.frames if isinstance(source, FrameFolder) else ())):
            self.note(each)
        if self._cvat:
            with self.folder.writing_text(source.stem + _CVAT_ENDING) as file:
                self._cvat.write(file)

    def add(self, source: InputFile, image: np.ndarray, outputs: Outputs, frame: Frame | None = None) -> None:
        assert frame
        if not self._tracker:
            try:
                self._tracker = Tracker(self.model, self._lines, image.shape[:2], self._rate)
            except UserError as error:  # The lines may suit the other videos.
                raise BadFileError(source.path, str(error)) from None
        self._frame = tracked = self._tracker.update(image, outputs, frame.number, float(frame.time))
        super().add(_file_of(source, frame.number), image, tracked.outputs, frame)
        self._open_tracks().writelines(_mot_lines(tracked))
        self.counts = tracker.counted(self.counts, tracked.crossings)
        for crossing in tracked.crossings:
            place = {"file_name": _file_of(source, crossing.frame).name}
            self.tables.add_csv_row(CROSSINGS, place | crossing._asdict())
        if self._cvat:
            self._cvat.add(frame.number, tracked.objects, image.shape[:2])

    def painter(self, overlay: dispatch.Overlay) -> Callable[[Canvas], None]:
        return self._frame.paint

    def finish(self) -> None:
        # With no lines, the table loses the rows whose ids are gone.
        if self._lines or self.folder.is_ours(CROSSINGS):
            self.tables.start_csv(CROSSINGS, ["file_name", *Crossing._fields])
        super().finish()
