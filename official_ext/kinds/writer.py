"""What a kind writes its predictions to."""

import abc
from collections.abc import Iterable, Mapping, Sequence
from typing import Any


class Writer(abc.ABC):
    """One image's place in the output folder of `predict`.

    Attributes:
        size: The image's height and width.
        class_ids: The user's own id for each class, where the data had ids.
        min_score: Predictions that score less are to be left out.
    """

    size: tuple[int, ...]
    classes: Sequence[str]
    class_ids: Sequence[int | str] | None
    min_score: float

    def class_name(self, label: int) -> str:
        return self.classes[label] if label < len(self.classes) else str(label)

    @abc.abstractmethod
    def json_rows(self, rows: Iterable[Mapping[str, Any]]) -> None:
        """Adds rows to predictions.json, each after the image's `file_name`. They may hold arrays."""

    @abc.abstractmethod
    def csv_row(self, cells: Mapping[str, str]) -> None:
        """Adds a row to predictions.csv, after the image's `file_name`. Every row has the same columns."""

    @abc.abstractmethod
    def file(self, suffix: str, content: bytes) -> str:
        """Writes the image's own file that ends in `suffix`, and returns its name."""
