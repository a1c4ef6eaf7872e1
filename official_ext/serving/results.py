"""Writes predictions, each by its kind."""

import contextlib
import functools
import io
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from PIL import Image

from official_ext.common.errors import UserError
from official_ext.common.logs import log
from official_ext.kinds import Boxes, Writer, box_matching
from official_ext.kinds import outputs as output_kinds
from official_ext.kinds.overlay import Overlay
from official_ext.serving import drawing, predicting, scenes, video
from official_ext.serving.frames import Frame, frame_name
from official_ext.serving.inputs import OVERLAY, InputFile
from official_ext.serving.output_folder import OutputFolder
from official_ext.serving.predictor import Outputs, Predictor
from official_ext.serving.sink import Sink
from official_ext.serving.tables import Tables

_LONGEST_PICTURE_SIDE = 2048
COUNTS, _COUNT_COLUMNS = "counts.csv", ("file_name", "frame", "total")


def shrunk(image: np.ndarray) -> np.ndarray:
    """An image no larger than is useful to look at."""
    if max(image.shape[:2]) <= _LONGEST_PICTURE_SIDE:
        return image
    picture = Image.fromarray(drawing.picture(image))
    picture.thumbnail((_LONGEST_PICTURE_SIDE, _LONGEST_PICTURE_SIDE), Image.Resampling.BILINEAR)
    return np.asarray(picture)


def _frames_folder(source: InputFile) -> str:
    return f"{source.stem}.frames"


class Results(Sink):
    """A folder of results. Overlay videos are written frame by frame."""

    def __init__(
        self, folder: OutputFolder, model: Predictor, min_score: float, pictures: bool, has_clips: bool = False
    ) -> None:
        super().__init__(folder, model, min_score)
        self.classes, self.pictures, self.has_clips = model.classes, pictures, has_clips
        self._has_warned_of_limit = False
        self.tables = self.enter_context(Tables(folder))
        self._open_video: Callable[[], video.VideoWriter] | None = None

    def file_names(self, sources: Sequence[InputFile]) -> Iterator[str]:
        kinds = self.model.expected_kinds
        if any(isinstance(kind, Boxes) for kind in kinds):
            yield COUNTS
        for source in sources:
            if source.is_clip:
                stem = f"{_frames_folder(source)}/{frame_name(0)}"
                yield from (name for kind in kinds for name in kind.file_names(stem))
                yield from self._frame_files(source)
            elif predicting.is_scene(self.model, source):
                yield f"{source.stem}.tif"
            else:
                yield from (name for kind in kinds for name in kind.file_names(source.stem))
            if self.pictures and any(kind.style for kind in kinds):
                yield f"{source.stem}{OVERLAY}{'.mp4' if source.is_clip else '.jpg'}"

    def _frame_files(self, source: InputFile) -> Iterator[str]:
        return (name for name in self.folder.files_in(_frames_folder(source)) if re.search(r"/\d{6,}\.[^/]*$", name))

    def add(self, source: InputFile, image: np.ndarray, outputs: Outputs, frame: Frame | None = None) -> None:
        kinds = output_kinds.to_write(outputs, self.model.output_kinds)
        self.note(source)
        writer = _InputWriter(self, source, image.shape[:2], frame)
        for kind in kinds:
            kind.write(writer, outputs)
        if any(isinstance(kind, Boxes) for kind in kinds):
            self._count(source, frame, outputs)
        overlay = Overlay(outputs, kinds, are_outputs=True)
        if frame is None:
            self.draw(source, image, overlay)
        elif self.pictures and overlay.style and self._open_video:
            self._open_video().add(drawing.draw_frame(shrunk(image), overlay, self.classes, self.min_score), frame)

    def _count(self, source: InputFile, frame: Frame | None, outputs: Outputs) -> None:
        """Every image has a row, also one in which nothing is found."""
        labels = box_matching.detections(outputs, self.min_score).classes.astype(int)
        cells: dict[str, object] = dict(
            zip(_COUNT_COLUMNS, (source.name, frame.number if frame else "", len(labels)), strict=True)
        )
        for name, count in zip(self.classes, np.bincount(labels, minlength=len(self.classes)).tolist(), strict=False):
            while name in cells:  # Such as a receipt's `total`.
                name = f"{name} (class)"
            cells[name] = count
        self.tables.add_csv_row(COUNTS, cells)
        is_full = 0 < len(labels) == len(outputs["detection_scores"]) and "num_detections" in outputs
        if is_full and self.min_score and not (self.model.tiler or self._has_warned_of_limit):
            self._has_warned_of_limit = True
            log.warning(
                "%s may have more than the %d objects that this model gives. Raise task.nms.max_detections with"
                " --params_override, or pass --tile_size.",
                source.path,
                len(labels),
            )

    @contextlib.contextmanager
    def clip(self, source: InputFile, rate: Fraction) -> Iterator[None]:
        with contextlib.ExitStack() as stack:

            @functools.cache
            def open_video() -> video.VideoWriter:
                partial = stack.enter_context(self.folder.writing(f"{source.stem}{OVERLAY}.mp4"))
                return stack.enter_context(video.VideoWriter(partial, rate))

            self._open_video = open_video if video.is_installed() else None
            if self.pictures and not self._open_video:
                log.warning("%s gets no overlay video, which needs: pip install 'official-ext[video]'", source.path)
            yield
        if source.name in self.added:  # Those of an earlier stride would pass for this model's.
            self.folder.remove_stale(self._frame_files(source))

    def is_scene(self, source: InputFile) -> bool:
        return scenes.is_scene(self.model, source.path)

    def add_scene(self, source: InputFile, tile_size: int | None) -> None:
        preview = scenes.predict_scene(self.model, source.path, self.folder, f"{source.stem}.tif", tile_size)
        self.note(source)
        self.draw(source, preview.bands, preview.overlay)

    def draw(self, source: InputFile, image: np.ndarray, overlay: Overlay) -> None:
        if self.pictures and overlay.style:
            drawn = drawing.draw(shrunk(image), overlay, self.classes, self.min_score)
            # Saving straight to a file, Pillow takes a short write on a full disk for a whole one.
            Image.fromarray(drawn).save(content := io.BytesIO(), "JPEG", quality=90, subsampling=0)
            self.folder.write(f"{source.stem}{OVERLAY}.jpg", content.getvalue())

    def finish(self) -> None:
        self.tables.write(self.added)


class _InputWriter(Writer):
    def __init__(self, results: Results, source: InputFile, size: tuple[int, ...], frame: Frame | None) -> None:
        self.size, self.classes, self.min_score = size, results.classes, results.min_score
        self.class_ids = results.model.metadata.get("class_ids")
        self._results = results
        self._place = {"file_name": source.name, **({"frame": frame.number} if frame else {})}
        self._stem = f"{_frames_folder(source)}/{frame_name(frame.number)}" if frame else source.stem
        self._suffixes: set[str] = set()

    def json_rows(self, rows: Iterable[Mapping[str, Any]]) -> None:
        self._results.tables.add_json_rows("predictions.json", ({**self._place, **row} for row in rows))

    def csv_row(self, cells: Mapping[str, str]) -> None:
        frame = {"frame": str(self._place.get("frame", ""))} if self._results.has_clips else {}
        self._results.tables.add_csv_row("predictions.csv", {"file_name": self._place["file_name"], **frame, **cells})

    def file(self, suffix: str, content: bytes) -> str:
        if suffix in self._suffixes:
            raise UserError(f"Two of the model's kinds write a {suffix} file. Give one of them another suffix.")
        self._suffixes.add(suffix)
        self._results.folder.write(name := f"{self._stem}{suffix}", content)
        return name
