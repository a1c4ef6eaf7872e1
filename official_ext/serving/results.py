"""Writes predictions, each by its kind."""

import contextlib
import csv
import io
import json
import re
from collections.abc import Iterable, Mapping
from typing import IO, Any

import numpy as np
from PIL import Image

from official_ext.common import files
from official_ext.common.errors import UserError
from official_ext.kinds import Writer
from official_ext.kinds import outputs as output_kinds
from official_ext.kinds.overlay import Overlay
from official_ext.serving import drawing
from official_ext.serving.inputs import OVERLAY, InputFile
from official_ext.serving.output_folder import OutputFolder
from official_ext.serving.predictor import Outputs, Predictor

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


def file_names(model: Predictor, stem: str, pictures: bool, is_scene: bool) -> list[str]:
    """The files that one input's results go to."""
    kinds = model.expected_kinds
    names = [f"{stem}.tif"] if is_scene else [name for kind in kinds for name in kind.file_names(stem)]
    return [*names, f"{stem}{OVERLAY}.jpg"] if pictures and any(kind.style for kind in kinds) else names


class Results(contextlib.ExitStack):
    """A folder of results. Tables are written row by row, and appear when the block ends well."""

    def __init__(self, folder: OutputFolder, model: Predictor, min_score: float, pictures: bool) -> None:
        super().__init__()
        self.folder, self.model, self.min_score, self.pictures = folder, model, min_score, pictures
        self.classes = model.classes
        self._table: Any = None
        self._columns: list[str] = []
        self._list: IO[str] | None = None
        self._separator = "\n"

    def add(self, source: InputFile, image: np.ndarray, outputs: Outputs) -> None:
        kinds = output_kinds.to_write(outputs, self.model.output_kinds)
        writer = _InputWriter(self, source, image.shape[:2])
        for kind in kinds:
            kind.write(writer, outputs)
        self.draw(source, image, Overlay(outputs, kinds, are_outputs=True))

    def draw(self, source: InputFile, image: np.ndarray, overlay: Overlay) -> None:
        if self.pictures and overlay.style:
            drawn = drawing.draw(shrunk(image), overlay, self.classes, self.min_score)
            # Saving straight to a file, Pillow takes a short write on a full disk for a whole one.
            Image.fromarray(drawn).save(content := io.BytesIO(), "JPEG", quality=90, subsampling=0)
            self.folder.write(f"{source.stem}{OVERLAY}.jpg", content.getvalue())

    def _open(self, name: str) -> IO[str]:
        partial = self.enter_context(self.folder.writing(name))
        return self.enter_context(open(partial, "w", encoding="utf-8", errors="backslashreplace", newline=""))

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
    def __init__(self, results: Results, source: InputFile, size: tuple[int, ...]) -> None:
        self.size, self.classes, self.min_score = size, results.classes, results.min_score
        self.class_ids = results.model.metadata.get("class_ids")
        self._results, self._source = results, source
        self._suffixes: set[str] = set()

    def json_rows(self, rows: Iterable[Mapping[str, Any]]) -> None:
        self._results.add_json_rows({"file_name": self._source.name, **row} for row in rows)

    def csv_row(self, cells: Mapping[str, str]) -> None:
        self._results.add_csv_row({"file_name": self._source.name, **cells})

    def file(self, suffix: str, content: bytes) -> str:
        if suffix in self._suffixes:
            raise UserError(f"Two of the model's kinds write a {suffix} file. Give one of them another suffix.")
        self._suffixes.add(suffix)
        self._results.folder.write(name := f"{self._source.stem}{suffix}", content)
        return name
