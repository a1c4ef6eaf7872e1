"""Writes predictions, each by its kind."""

import contextlib
import csv
import functools
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import IO, Any

import numpy as np
from PIL import Image

from official_ext.common import files
from official_ext.common.errors import UserError
from official_ext.common.logs import log
from official_ext.kinds import Writer
from official_ext.kinds import outputs as output_kinds
from official_ext.kinds.overlay import Overlay
from official_ext.serving import drawing, predicting, scenes, video
from official_ext.serving.frames import Frame, frame_name
from official_ext.serving.inputs import OVERLAY, InputFile
from official_ext.serving.output_folder import OutputFolder
from official_ext.serving.predictor import Outputs, Predictor
from official_ext.serving.sink import Sink

_LONGEST_PICTURE_SIDE = 2048
_PLAIN_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?")


def as_text(cell: str) -> str:
    """A CSV cell that no spreadsheet takes for a formula."""
    is_formula = cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r"))
    return f"'{cell}" if is_formula and not _PLAIN_NUMBER.fullmatch(cell) else cell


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
    """A folder of results. Tables are written row by row, and overlay videos frame by frame."""

    def __init__(
        self, folder: OutputFolder, model: Predictor, min_score: float, pictures: bool, has_clips: bool = False
    ) -> None:
        super().__init__()
        self.folder, self.model, self.min_score, self.pictures = folder, model, min_score, pictures
        self.classes, self.has_clips = model.classes, has_clips
        self._table: Any = None
        self._columns: list[str] = []
        self._list: IO[str] | None = None
        self._separator = "\n"
        self._last_added: InputFile | None = None
        self._open_video: Callable[[], video.VideoWriter] | None = None

    def file_names(self, sources: Sequence[InputFile]) -> Iterator[str]:
        kinds = self.model.expected_kinds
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
        writer = _InputWriter(self, source, image.shape[:2], frame)
        for kind in kinds:
            kind.write(writer, outputs)
        overlay, self._last_added = Overlay(outputs, kinds, are_outputs=True), source
        if frame is None:
            self.draw(source, image, overlay)
        elif self.pictures and overlay.style and self._open_video:
            self._open_video().add(drawing.draw_frame(shrunk(image), overlay, self.classes, self.min_score), frame)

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
        if self._last_added is source:  # Those of an earlier stride would pass for this model's.
            self.folder.remove_stale(self._frame_files(source))

    def is_scene(self, source: InputFile) -> bool:
        return scenes.is_scene(self.model, source.path)

    def add_scene(self, source: InputFile, tile_size: int | None) -> None:
        preview = scenes.predict_scene(self.model, source.path, self.folder, f"{source.stem}.tif", tile_size)
        self.draw(source, preview.bands, preview.overlay)

    def draw(self, source: InputFile, image: np.ndarray, overlay: Overlay) -> None:
        if self.pictures and overlay.style:
            drawn = drawing.draw(shrunk(image), overlay, self.classes, self.min_score)
            # Saving straight to a file, Pillow takes a short write on a full disk for a whole one.
            Image.fromarray(drawn).save(content := io.BytesIO(), "JPEG", quality=90, subsampling=0)
            self.folder.write(f"{source.stem}{OVERLAY}.jpg", content.getvalue())

    def _open(self, name: str) -> IO[str]:
        return self.enter_context(self.folder.writing_text(name))

    def add_csv_row(self, cells: Mapping[str, str]) -> None:
        if self._table is None:
            self._table, self._columns = csv.writer(self._open("predictions.csv")), list(cells)
            self._table.writerow(map(as_text, self._columns))
        if list(cells) != self._columns:
            raise UserError(
                f"predictions.csv has the columns {self._columns}, but a kind writes {list(cells)}."
                " Let one of the kinds write JSON rows."
            )
        self._table.writerow(as_text(str(cell)) for cell in cells.values())

    def add_json_rows(self, rows: Iterable[Mapping[str, Any]]) -> None:
        if self._list is None:
            self._list = self._open("predictions.json")
            self._list.write("[")
            self.callback(self._list.write, "\n]\n")
        for row in rows:
            self._list.write(self._separator + json.dumps(files.plain(row), ensure_ascii=False))
            self._separator = ",\n"


class _InputWriter(Writer):
    def __init__(self, results: Results, source: InputFile, size: tuple[int, ...], frame: Frame | None) -> None:
        self.size, self.classes, self.min_score = size, results.classes, results.min_score
        self.class_ids = results.model.metadata.get("class_ids")
        self._results = results
        self._place = {"file_name": source.name, **({"frame": frame.number} if frame else {})}
        self._stem = f"{_frames_folder(source)}/{frame_name(frame.number)}" if frame else source.stem
        self._suffixes: set[str] = set()

    def json_rows(self, rows: Iterable[Mapping[str, Any]]) -> None:
        self._results.add_json_rows({**self._place, **row} for row in rows)

    def csv_row(self, cells: Mapping[str, str]) -> None:
        frame = {"frame": str(self._place.get("frame", ""))} if self._results.has_clips else {}
        self._results.add_csv_row({"file_name": str(self._place["file_name"]), **frame, **cells})

    def file(self, suffix: str, content: bytes) -> str:
        if suffix in self._suffixes:
            raise UserError(f"Two of the model's kinds write a {suffix} file. Give one of them another suffix.")
        self._suffixes.add(suffix)
        self._results.folder.write(name := f"{self._stem}{suffix}", content)
        return name
