"""Writes predictions in the form that their keys call for."""

import contextlib
import csv
import io
import json
import re
from collections.abc import Collection, Iterator
from typing import IO, Any

import numpy as np
from PIL import Image

from official_ext.common import files
from official_ext.serving import drawing
from official_ext.serving.inputs import OVERLAY, InputFile
from official_ext.serving.output_folder import OutputFolder

Outputs = dict[str, np.ndarray]

MOST_VALUES_IN_JSON = 10_000
_LONGEST_PICTURE_SIDE = 2048
_TOP_CLASSES = 5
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


def file_names(outputs: Collection[str], stem: str, pictures: bool, is_scene: bool) -> list[str]:
    """The files that one input's results go to, from the names of the model's outputs."""
    overlay = [f"{stem}{OVERLAY}.jpg"] if pictures else []
    if "mask" in outputs:
        return [f"{stem}.tif" if is_scene else f"{stem}.png", *overlay]
    if "detection_boxes" in outputs:
        return ["predictions.json", *overlay]
    return ["predictions.csv", *overlay] if "probs" in outputs else ["predictions.json", f"{stem}.npz"]


def _encoded(picture: Image.Image, form: str, **options: Any) -> bytes:
    # Saving straight to a file, Pillow takes a short write on a full disk for a whole one.
    stream = io.BytesIO()
    picture.save(stream, form, **options)
    return stream.getvalue()


class Results(contextlib.ExitStack):
    """A folder of results. Tables are written row by row, and appear when the block ends well."""

    def __init__(self, folder: OutputFolder, metadata: dict[str, Any], min_score: float, pictures: bool) -> None:
        super().__init__()
        self.folder, self.pictures, self.classes = folder, pictures, list(metadata["classes"])
        self._class_ids, self._min_score = metadata.get("class_ids"), min_score
        self._table: Any = None
        self._list: IO[str] | None = None
        self._separator = "\n"

    def add(self, source: InputFile, image: np.ndarray, outputs: Outputs) -> None:
        known = drawing.can_draw(outputs)
        if known and "mask" in outputs:
            self._write_mask(source, outputs["mask"])
        elif known and "detection_boxes" in outputs:
            self._append(self._detections(source, image.shape[:2], outputs))
        elif known and "probs" in outputs:
            self._write_row(source, outputs["probs"])
        else:
            self._append(self._anything(source, outputs))
            return
        self.draw(source, image, outputs)

    def draw(self, source: InputFile, image: np.ndarray, outputs: Outputs) -> None:
        if self.pictures:
            drawn = drawing.draw(shrunk(image), outputs, self.classes, self._min_score)
            content = _encoded(Image.fromarray(drawn), "JPEG", quality=90, subsampling=0)
            self.folder.write(f"{source.stem}{OVERLAY}.jpg", content)

    def _open(self, name: str) -> IO[str]:
        partial = self.enter_context(self.folder.writing(name))
        return self.enter_context(open(partial, "w", encoding="utf-8", errors="backslashreplace", newline=""))

    def _write_mask(self, source: InputFile, mask: np.ndarray) -> None:
        """The pixels are the class indices; the palette only makes them visible."""
        is_small = len(self.classes) <= 256 and mask.max() < 256
        picture = Image.fromarray(mask.astype(np.uint8 if is_small else np.uint16))
        if is_small:
            picture.putpalette(drawing.palette(256).tobytes())
        self.folder.write(f"{source.stem}.png", _encoded(picture, "PNG"))

    def _name(self, index: int) -> str:
        return self.classes[index] if index < len(self.classes) else str(index)

    def _write_row(self, source: InputFile, probs: np.ndarray) -> None:
        best = np.argsort(-probs, kind="stable")[:_TOP_CLASSES]
        if self._table is None:
            self._table = csv.writer(self._open("predictions.csv"))
            runners_up = [f"{column}_{rank}" for rank in range(2, len(best) + 1) for column in ("class", "score")]
            self._table.writerow(["file_name", "class", "score", *runners_up])
        cells = [cell for index in best for cell in (as_text(self._name(index)), f"{probs[index]:.6f}")]
        self._table.writerow([as_text(source.name), *cells])

    def _append(self, rows: Iterator[dict[str, Any]]) -> None:
        if self._list is None:
            self._list = self._open("predictions.json")
            self._list.write("[")
            self.callback(self._list.write, "\n]\n")
        for row in rows:
            self._list.write(self._separator + json.dumps(files.plain(row), ensure_ascii=False))
            self._separator = ",\n"

    def _detections(self, source: InputFile, size: tuple[int, ...], outputs: Outputs) -> Iterator[dict[str, Any]]:
        scores = outputs["detection_scores"]
        for row in np.flatnonzero(scores[: int(outputs.get("num_detections", len(scores)))] >= self._min_score):
            top, left, bottom, right = (outputs["detection_boxes"][row] * [*size, *size]).round(2).tolist()
            index = int(outputs["detection_classes"][row])
            yield {
                "file_name": source.name,
                "category": self._name(index),
                **({"category_id": self._class_ids[index]} if self._class_ids else {}),
                "bbox": [left, top, round(right - left, 2), round(bottom - top, 2)],
                "score": float(str(scores[row])),  # The float32's shortest digits.
            }

    def _anything(self, source: InputFile, outputs: Outputs) -> Iterator[dict[str, Any]]:
        """Small outputs go in the row, and large ones in a NumPy file that the row names."""
        large = {name: value for name, value in outputs.items() if np.size(value) > MOST_VALUES_IN_JSON}
        if large:
            with self.folder.writing(f"{source.stem}.npz") as partial, open(partial, "wb") as file:
                np.savez_compressed(file, allow_pickle=False, **large)
        yield {"file_name": source.name, **outputs, **dict.fromkeys(large, f"{source.stem}.npz")}
