"""Where `predict` puts what the model gives: tables, masks and overlays, each written by its kind."""

import abc
import contextlib
import functools
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from PIL import Image

from official_ext.common import display, manifest
from official_ext.common.errors import UserError, install_command
from official_ext.common.logs import log
from official_ext.data.source import BadFileError
from official_ext.inference import drawing, inputs, scenes, video
from official_ext.inference.frames import Frame, frame_name
from official_ext.inference.inputs import OVERLAY, InputFile
from official_ext.inference.output_folder import OutputFolder, Tables
from official_ext.inference.predictor import Outputs, Predictor
from official_ext.kinds import Canvas, Kind, Writer
from official_ext.kinds import dispatch as output_kinds
from official_ext.kinds.dispatch import Overlay

# What a run and its exports have in common, and another run is unlikely to.
_MODEL_KEYS = ("experiment", "classes", "data_fingerprint", "train_steps", "inference_settings")


def _becomes_geotiff(model: Predictor, source: InputFile) -> bool:
    """Whether the input becomes a GeoTIFF. One that cannot be used is reported in its turn."""
    try:
        return not source.is_clip and scenes.is_scene(model, source.path)
    except BadFileError:
        return False


class PredictionWriter(contextlib.ExitStack, abc.ABC):
    """Files that cover all the inputs appear when its block ends well. They keep the folder's earlier inputs.

    Attributes:
        added: The inputs that have a result, by name.
    """

    def __init__(self, folder: OutputFolder, model: Predictor, min_score: float) -> None:
        super().__init__()
        self.folder, self.model, self.min_score = folder, model, min_score
        self.added: dict[str, manifest.InputRecord] = {}
        facts = [*map(model.metadata.get, _MODEL_KEYS), model.metadata.get("checkpoint", {}).get("step"), min_score]
        self._model_digest = inputs.short_digest(json.dumps(facts, sort_keys=True, default=str).encode())

    @abc.abstractmethod
    def file_names(self, sources: Sequence[InputFile]) -> Iterable[str]:
        """The files that may be written, replaced or removed."""

    @abc.abstractmethod
    def add(self, source: InputFile, image: np.ndarray, outputs: Outputs, frame: Frame | None = None) -> None:
        """A frame is added within `clip`. It calls `note`."""

    @abc.abstractmethod
    def finish(self) -> None:
        """Writes the files that cover all the inputs."""

    def note(self, source: InputFile) -> None:
        if source.name not in self.added:
            self.added[source.name] = record = source.record(self._model_digest)
            if source.name not in self.folder.manifest.inputs:  # So that its names stay its own after a kill.
                self.folder.record_input(record)

    def complete(self) -> None:
        """Call it last in the block."""
        if not self.added:
            return
        with self.folder.locked():
            self.finish()
            for record in self.added.values():
                self.folder.record_input(record)
        if others := [name for name, each in self.folder.manifest.inputs.items() if each.model != self._model_digest]:
            log.warning(
                "%s keeps the results of another model or threshold for %s. Predict those again, or give each model"
                " its own --output.",
                self.folder.path,
                display.some_names(others),
            )

    def clip(self, source: InputFile, rate: Fraction) -> contextlib.AbstractContextManager[object]:
        """The block in which a clip's frames are added, `rate` of them for each second."""
        return contextlib.nullcontext()

    def is_scene(self, source: InputFile) -> bool:
        """Whether an input goes to `add_scene`, and is not read whole. May raise BadFileError."""
        return False

    def add_scene(self, source: InputFile, tile_size: int | None) -> None:
        raise NotImplementedError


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


class Results(PredictionWriter):
    """A folder of results. Overlay videos are written frame by frame."""

    def __init__(
        self, folder: OutputFolder, model: Predictor, min_score: float, pictures: bool, has_clips: bool = False
    ) -> None:
        super().__init__(folder, model, min_score)
        self.classes, self.pictures, self.has_clips = model.classes, pictures, has_clips
        self.kinds = model.output_kinds
        self._has_warned_of_limit = False
        self.tables = self.enter_context(Tables(folder))
        self._open_video: Callable[[], video.VideoWriter] | None = None

    def file_names(self, sources: Sequence[InputFile]) -> Iterator[str]:
        kinds = self.model.expected_kinds
        if any(kind.has_objects for kind in kinds):
            yield COUNTS
        for source in sources:
            if source.is_clip:
                stem = f"{_frames_folder(source)}/{frame_name(0)}"
                yield from (name for kind in kinds for name in kind.file_names(stem))
                yield from self._frame_files(source)
            elif _becomes_geotiff(self.model, source):
                yield f"{source.stem}.tif"
            else:
                yield from (name for kind in kinds for name in kind.file_names(source.stem))
            if self.pictures and any(kind.style for kind in kinds):
                yield f"{source.stem}{OVERLAY}{'.mp4' if source.is_clip else '.jpg'}"

    def _frame_files(self, source: InputFile) -> Iterator[str]:
        return (name for name in self.folder.files_in(_frames_folder(source)) if re.search(r"/\d{6,}\.[^/]*$", name))

    def add(self, source: InputFile, image: np.ndarray, outputs: Outputs, frame: Frame | None = None) -> None:
        kinds = output_kinds.to_write(outputs, self.kinds)
        self.note(source)
        writer = _InputWriter(self, source, image.shape[:2], frame)
        for kind in kinds:
            kind.write(writer, outputs)
        if counted := next((kind for kind in kinds if kind.has_objects), None):
            self._count(counted, source, frame, outputs)
        overlay = Overlay(outputs, kinds, are_outputs=True)
        if frame is None:
            self.draw(source, image, overlay)
        elif self.pictures and overlay.style and self._open_video:
            drawn = drawing.draw_frame(shrunk(image), self.painter(overlay), self.classes, self.min_score)
            self._open_video().add(drawn, frame)

    def painter(self, overlay: Overlay) -> Callable[[Canvas], None]:
        """What draws on the frame that is being added."""
        return overlay.draw

    def _count(self, kind: Kind, source: InputFile, frame: Frame | None, outputs: Outputs) -> None:
        """Every image has a row, also one in which nothing is found."""
        labels = kind.detections(outputs, self.min_score)["classes"].astype(int)
        cells: dict[str, object] = dict(
            zip(_COUNT_COLUMNS, (source.name, frame.number if frame else "", len(labels)), strict=True)
        )
        for name, count in zip(self.classes, np.bincount(labels, minlength=len(self.classes)).tolist(), strict=False):
            while name in cells:  # Such as a receipt's `total`.
                name = f"{name} (class)"
            cells[name] = count
        self.tables.add_csv_row(COUNTS, cells)
        is_full = kind.is_at_limit(outputs, self.min_score)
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
                log.warning("%s gets no overlay video, which needs: %s", source.path, install_command("video"))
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
        self._stem = f"{_frames_folder(source)}/{frame_name(frame.number)}" if frame and source.is_clip else source.stem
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
