"""Scores a split, and keeps a little of each example for its kinds to judge."""

import csv
import dataclasses
import io
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from official_ext.common import logs
from official_ext.kinds import Kind, Review, outputs
from official_ext.serving.tables import as_text
from official_ext.tasks import thresholds
from official_ext.tasks.observing import Observed, Observer
from official_ext.training.evaluator import Evaluation
from official_ext.training.trained import Trained


@dataclasses.dataclass(frozen=True, slots=True)
class Reviewed:
    """One example.

    Attributes:
        reviews: By each kind that is both labelled and predicted, and that makes any.
        numbers: Where there is no review, the plain numbers that the task's `measure` gave.
    """

    name: str
    loss: float
    reviews: list[tuple[Kind, Review]]
    numbers: dict[str, Any]
    embedding: np.ndarray | None


def review_split(model: Trained, for_audit: bool = False) -> tuple[Evaluation, list[Reviewed]]:
    """Scores the split that is open. The examples come back in the split's order."""
    task = model.task
    found: dict[int, Reviewed] = {}

    def hear(one: Observed) -> None:
        kinds = outputs.to_judge(one.example, one.prediction, task.label_kinds, task.output_kinds)
        reviews = [(kind, own) for kind in kinds if (own := kind.review(one.example, one.prediction))]
        measures = {} if reviews else one.measures
        numbers = {name: np.asarray(value).item() * 1 for name, value in measures.items() if _is_number(value)}
        found[one.index] = Reviewed(names[one.index], one.loss, reviews, numbers, one.embedding)
        bar.update()

    # The kinds of a task that declares none are known only from its examples.
    embeds = for_audit and (task.output_kinds is None or any(kind.wants_embeddings for kind in task.output_kinds))
    observed = dataclasses.replace(model, task=task.observed(Observer(hear, embeds)))
    assert task.dataset
    names = task.dataset["validation"].summary.names
    with logs.progress_bar("Scoring", "image", len(names)) as bar:
        evaluation = observed.evaluate()
    return evaluation, [found[index] for index in sorted(found)]


def _is_number(value: Any) -> bool:
    return not isinstance(value, list) and np.shape(value) == ()


def _cell(value: Any) -> str:
    return "" if value is None else as_text(f"{value:.6f}" if isinstance(value, float | np.floating) else str(value))


def as_csv(columns: Sequence[str], rows: Iterable[Iterable[Any]]) -> bytes:
    """A table in which no spreadsheet finds a formula."""
    table = csv.writer(text := io.StringIO())
    table.writerow(map(_cell, columns))
    table.writerows(map(_cell, row) for row in rows)
    return text.getvalue().encode(errors="backslashreplace")


def examples_table(evaluation: Evaluation, examples: Sequence[Reviewed], classes: Sequence[str]) -> bytes:
    """examples.csv."""
    threshold, rows = evaluation.metrics.get(thresholds.MIN_SCORE), []
    for each in examples:
        cells = [review.cells(classes, threshold) for _, review in each.reviews]
        own = {name: value for part in (each.numbers, *cells) for name, value in part.items()}
        rows.append({"file_name": each.name, **own, "loss": each.loss})
    columns = list(dict.fromkeys(name for row in rows for name in row))
    return as_csv(columns, (map(row.get, columns) for row in rows))
