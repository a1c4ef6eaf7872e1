"""From an uploaded file to `predict`'s rows, for many requests at once and in bounded memory."""

import base64
import contextlib
import dataclasses
import importlib.util
import io
import math
import re
import tempfile
import threading
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from PIL import TiffImagePlugin

from official_ext.common import files
from official_ext.common.errors import UserError, import_extra
from official_ext.common.logs import log
from official_ext.data.images import decoding, high_bit_depth, rasters
from official_ext.data.source import BadFileError, TooLargeError
from official_ext.inference import frames, scenes
from official_ext.inference.output_folder import OutputFolder
from official_ext.inference.predictor import Outputs, Predictor
from official_ext.kinds import Writer, dispatch
from official_ext.kinds.masks.kind import pixel_values

NAME, STEM = "The image", "prediction"
# A strip of one row would make a tile of every few hundred pixels.
MAX_SIDE = 65_535
# Images of up to this many pixels are batched. Of larger ones, only a few are held decoded.
_SMALL_PIXELS, _LARGE_AT_ONCE = 1 << 21, 3
_BANDS_IN_A_PIXEL = 4
_RASTER_SIGNATURES = (*TiffImagePlugin.PREFIXES, b"\0\0\0\x0cjP")
_SCORE_COLUMN = re.compile(r"score(_.*)?", re.DOTALL)


def _typed(column: str, cell: str) -> object:
    """A CSV file has only text, but a score is a number in JSON."""
    with contextlib.suppress(ValueError):
        return float(cell) if _SCORE_COLUMN.fullmatch(column) else cell
    return cell


class _Answer(Writer):
    """Collects what the kinds would write into `predict`'s folder."""

    def __init__(self, model: Predictor, size: tuple[int, ...]) -> None:
        self.size, self.classes, self.class_ids = size, model.classes, model.metadata.get("class_ids")
        self.min_score = model.min_score_or_default
        self.rows: list[dict[str, Any]] = []
        self._files: dict[str, str] = {}

    def json_rows(self, rows: Iterable[Mapping[str, Any]]) -> None:
        self.rows += map(dict, rows)

    def csv_row(self, cells: Mapping[str, str]) -> None:
        self.rows.append({column: _typed(column, cell) for column, cell in cells.items()})

    def file(self, suffix: str, content: bytes) -> str:
        if (name := STEM + suffix) in self._files:
            raise UserError(f"Two of the model's kinds write a {suffix} file. Give one of them another suffix.")
        self._files[name] = base64.b64encode(content).decode()
        return name

    def legend(self, areas: Mapping[int, int]) -> None:
        """A row for each class in a mask, with the value that stands for it in the file."""
        values = pixel_values(self.class_ids, max(len(self.classes), max(areas, default=0) + 1))
        self.json_rows(
            {"category": self.class_name(label), "pixel_value": values[label], "area": area}
            for label, area in areas.items()
            if area
        )

    def as_dict(self) -> dict[str, Any]:
        return {"predictions": files.plain(self.rows), **({"files": self._files} if self._files else {})}


@dataclasses.dataclass(eq=False)
class _Job:
    image: np.ndarray
    outputs: Future[Outputs] = dataclasses.field(default_factory=Future)


class UploadPredictor:
    """Any number of threads may call `answer`. The model has one of its own, since not every runtime can be shared."""

    def __init__(self, model: Predictor, max_pixels: int, batch_size: int, tile_size: int | None = None) -> None:
        if model.takes_rasters:
            import_extra("rasterio", "raster")
        self.model, self.max_pixels, self.batch_size, self._tile_size = model, max_pixels, batch_size, tile_size
        self._has_rasterio = importlib.util.find_spec("rasterio") is not None
        self._model_thread = ThreadPoolExecutor(1, "serve-model")
        self._large = threading.Semaphore(_LARGE_AT_ONCE)
        self._lock = threading.Lock()
        self._waiting: list[_Job] = []
        self._has_warned = False

    def close(self) -> None:
        self._model_thread.shutdown()

    def answer(self, data: bytes) -> dict[str, Any]:
        """Raises BadFileError, or its subclass TooLargeError, if the upload is at fault."""
        if not data:
            raise BadFileError(NAME, "it is empty. Send an image as the body, or as the form field `file`.")
        tags = high_bit_depth.tiff_tags(io.BytesIO(data))
        self._require_block(tags.get(high_bit_depth.TILE_HEIGHT, 0), tags.get(high_bit_depth.TILE_WIDTH, 0))
        may_be_raster = self.model.takes_rasters or (self._has_rasterio and data.startswith(_RASTER_SIGNATURES))
        if may_be_raster and (answer := self._of_raster(data, needs_gdal=high_bit_depth.needs_gdal(tags, ()))):
            return answer
        with contextlib.suppress(TooLargeError):  # Only its header was read.
            return self._of_photograph(data, min(self.max_pixels, _SMALL_PIXELS))
        with self._large:
            return self._of_photograph(data, self.max_pixels)

    def _of_photograph(self, data: bytes, max_pixels: int) -> dict[str, Any]:
        with decoding.at_most(max_pixels):
            image = self.model.read(data)
        _require_sides(*image.shape[:2])
        if frames.is_clip(io.BytesIO(data)):
            raise BadFileError(NAME, "it has several frames or pages. Send each as an image of its own.")
        return self._of_image(image)

    def _of_image(self, image: np.ndarray) -> dict[str, Any]:
        if not self._has_warned and (warning := self.model.size_warning(image)):
            self._has_warned = True
            log.warning("An upload %s", warning)
        with self._lock:
            self._waiting.append(job := _Job(image))
        self._model_thread.submit(self._run_next)
        outputs, answer = job.outputs.result(), _Answer(self.model, image.shape[:2])
        for kind in dispatch.to_write(outputs, self.model.output_kinds):
            rows_before = len(answer.rows)
            kind.write(answer, outputs)
            if kind.is_per_pixel and len(answer.rows) == rows_before:
                answer.legend(kind.count(outputs))
        return answer.as_dict()

    def _run_next(self) -> None:
        """The oldest image, with the others of its size that wait already. None is held back to fill a batch."""
        with self._lock:
            if not self._waiting:
                return
            shape = self._waiting[0].image.shape
            room = min(self.batch_size, max(_SMALL_PIXELS // math.prod(shape[:2]), 1))
            batch = [job for job in self._waiting if job.image.shape == shape][:room]
            self._waiting = [job for job in self._waiting if job not in batch]
        self._run(batch)

    def _run(self, batch: list[_Job]) -> None:
        try:
            outputs = self.model.run_in_bounded_memory([job.image for job in batch])
        except Exception as error:
            if len(batch) == 1:
                batch[0].outputs.set_exception(error)
                return
            for job in batch:  # One client's image must not fail another's.
                self._run([job])
        else:
            for job, own in zip(batch, outputs, strict=True):
                job.outputs.set_result(own)

    def _of_raster(self, data: bytes, needs_gdal: bool) -> dict[str, Any] | None:
        """None for a TIFF or a JPEG 2000 that is a plain photograph. GDAL gets a folder with no sidecar files."""
        with tempfile.TemporaryDirectory(prefix="official-ext-") as folder:
            (path := Path(folder, "upload.tif")).write_bytes(data)
            try:
                return self._of_file(path, needs_gdal)
            except BadFileError as error:
                message = error.problem.message.replace(folder + "/", "")
                raise (TooLargeError if isinstance(error, TooLargeError) else BadFileError)(NAME, message) from None

    def _of_file(self, path: Path, needs_gdal: bool) -> dict[str, Any] | None:
        try:
            dataset = rasters.open_raster(path)
        except BadFileError as error:
            if self.model.takes_rasters or needs_gdal or isinstance(error, TooLargeError):
                raise
            return None
        with dataset:
            self._require_safe(dataset)
        if scenes.is_scene(self.model, str(path)):
            with self._large:
                return self._of_scene(path)
        if not self.model.takes_rasters:
            return None
        with self._large:
            return self._of_image(self.model.read(path))

    def _require_block(self, height: int, width: int) -> None:
        """A decoder allocates a whole tile, also one that is larger than the image."""
        if height * width > max(self.max_pixels, _SMALL_PIXELS):
            raise TooLargeError(NAME, f"its tiles of {width} x {height} are over the limit. Save it in smaller ones.")

    def _require_safe(self, dataset: Any) -> None:
        """From the header alone."""
        # GDAL would open that path or URL, with any driver, whenever it looked for overviews.
        if dataset.get_tag_item("OVERVIEW_FILE", "OVERVIEWS") is not None:
            raise BadFileError(NAME, "its metadata refers to another file (OVERVIEW_FILE). Save it without that item.")
        share = max(dataset.count / _BANDS_IN_A_PIXEL, 1)
        if dataset.width * dataset.height * share > self.max_pixels:
            bands = f" in {dataset.count} bands" if share > 1 else ""
            raise TooLargeError(
                NAME,
                f"{dataset.width} x {dataset.height} is over the limit of {int(self.max_pixels / share):,} pixels"
                f"{bands}. Shrink it or cut it up.",
            )
        _require_sides(*dataset.shape)
        for height, width in set(dataset.block_shapes):
            self._require_block(math.ceil(height * share), width)

    def _of_scene(self, path: Path) -> dict[str, Any]:
        folder, name = OutputFolder(path.with_name("results")), f"{STEM}.tif"
        self._model_thread.submit(scenes.predict_scene, self.model, str(path), folder, name, self._tile_size).result()
        with rasters.open_raster(folder.path / name) as written:
            answer = _Answer(self.model, written.shape)
            counts = sum(
                np.bincount(written.read(1, window=block).ravel(), minlength=np.iinfo(written.dtypes[0]).max + 1)
                for _, block in written.block_windows(1)
            )
        answer.legend(dict(enumerate(np.take(counts, pixel_values(answer.class_ids, len(answer.classes))).tolist())))
        # A CRS that GeoTIFF's tags cannot hold is in a sidecar file.
        for each in sorted(folder.path.glob(f"{name}*")):
            answer.file(each.name.removeprefix(STEM), each.read_bytes())
        return answer.as_dict()


def _require_sides(height: int, width: int) -> None:
    if max(height, width) > MAX_SIDE:
        raise TooLargeError(NAME, f"{width} x {height} is over the limit of {MAX_SIDE:,} pixels a side. Cut it up.")
