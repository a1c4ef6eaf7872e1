"""Scores a split example by example, finds its near-duplicates, and ranks it by how likely each label is wrong."""

import collections
import csv
import dataclasses
import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from official_ext.common import logs
from official_ext.data.dataset import Dataset
from official_ext.data.images import likeness
from official_ext.data.source import BadFileError, Item
from official_ext.data.workers import threads
from official_ext.evaluation import thresholds
from official_ext.inference.output_folder import as_text
from official_ext.kinds import AuditedSplit, Kind, Review, Suspicion, dispatch
from official_ext.kinds.review import NOTHING
from official_ext.tasks.base.predictions import Observed, Observer
from official_ext.training.evaluator import Evaluation
from official_ext.training.trained import Trained

# From this score on, an example is worth a look. A near-duplicate has at least this.
LIKELY = 0.5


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
        kinds = dispatch.to_judge(one.example, one.prediction, task.label_kinds, task.output_kinds)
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


@dataclasses.dataclass(frozen=True)
class Duplicate:
    """An image of another `split`. `similarity` is a correlation, and 1 for the same picture."""

    item: Item
    split: str
    similarity: float
    is_turned: bool

    def __str__(self) -> str:
        return f"near-duplicate of {self.item.name} in the {self.split} split" + ", mirrored or turned" * self.is_turned


def _signature(item: Item) -> np.ndarray:
    try:
        return likeness.signature(item.load()["image"])
    except BadFileError:  # `check` names those. They cannot leak.
        return np.zeros(likeness.SIZE, np.uint8)


def _other_items(dataset: Dataset, split: str) -> Iterator[tuple[str, Item]]:
    own, names = dataset.source_name("validation"), set(dataset["validation"].summary.names)
    for name, other in dataset.source.splits.items():
        try:
            if name != own:
                yield from ((name, item) for item in other.items())
            elif dataset.validation_origin == "holdout":
                rest = "validation" if split == "train" else "train"
                yield from ((rest, item) for item in other.items() if item.name not in names)
        except BadFileError as error:
            logs.log.warning("Not all of the %s split was searched for duplicates: %s", name, error)


def find_duplicates(dataset: Dataset, split: str) -> dict[int, Duplicate]:
    """By index in the scored split, the most similar image of the data's other splits, where it is near enough."""
    if not (others := list(_other_items(dataset, split))):
        return {}
    examples, signatures = dataset["validation"], np.zeros((len(others), likeness.SIZE), np.uint8)
    own = np.stack([likeness.signature(examples[index]["image"]) for index in range(len(examples))])
    with logs.progress_bar("Comparing", "image") as bar:
        for index, signature in enumerate(threads.in_order(_signature, (item for _, item in others))):
            signatures[index] = signature
            bar.update()
    # The most similar comes last, and replaces the others.
    pairs = np.sort(likeness.copies(own, signatures), order="similarity")[
        ["first", "second", "similarity", "is_turned"]
    ]
    return {
        index: Duplicate(others[other][1], others[other][0], similarity, is_turned)
        for index, other, similarity, is_turned in pairs.tolist()
    }


def closest_first(found: Mapping[int, Duplicate]) -> list[tuple[int, Duplicate]]:
    return sorted(found.items(), key=lambda pair: (-pair[1].similarity, pair[0]))


def duplicates_table(found: Mapping[int, Duplicate], names: Sequence[str]) -> bytes:
    """duplicates.csv."""
    rows = ((names[index], each.item.name, each.split, each.similarity) for index, each in closest_first(found))
    return as_csv(("file_name", "duplicate_of", "split", "similarity"), rows)


@dataclasses.dataclass(frozen=True)
class Ranked:
    """`suspicion` is of the labels alone. `score` and `reason` take in the duplicate too."""

    index: int
    name: str
    suspicion: Suspicion
    duplicate: Duplicate | None

    @property
    def score(self) -> float:
        return max(self.suspicion.score, LIKELY if self.duplicate else 0)

    @property
    def reason(self) -> str:
        if not self.duplicate:
            return self.suspicion.reason
        return f"{self.suspicion.reason}; " * (self.suspicion.score >= LIKELY) + str(self.duplicate)


def _by_loss(examples: Sequence[Reviewed]) -> list[Suspicion]:
    """For labels that no kind reviews. The score is one half at three median deviations above the median."""
    losses = np.array([each.loss for each in examples])
    median = np.median(losses[np.isfinite(losses)]) if np.isfinite(losses).any() else 0
    spread = np.median(np.nan_to_num(np.abs(losses - median))) or 1
    scores = np.nan_to_num(0.5 + np.arctan((losses - median) / spread - 3) / np.pi, nan=1)
    return [
        Suspicion(float(score), f"the loss is {loss:.4g}; the median is {median:.4g}")
        for score, loss in zip(scores, losses, strict=True)
    ]


def _by_kinds(examples: Sequence[Reviewed], split: AuditedSplit) -> dict[int, Suspicion]:
    """Of an example's kinds, the most suspicious one's."""
    groups: dict[tuple[int, type], list[int]] = collections.defaultdict(list)
    for index, each in enumerate(examples):
        for place, (kind, _) in enumerate(each.reviews):
            groups[place, type(kind)].append(index)
    found: dict[int, Suspicion] = {}
    for (place, _), indices in groups.items():
        own: Kind = examples[indices[0]].reviews[place][0]
        vectors = [vector for index in indices if (vector := examples[index].embedding) is not None]
        known = dataclasses.replace(split, embeddings=np.stack(vectors) if len(vectors) == len(indices) else None)
        reviews = [examples[index].reviews[place][1] for index in indices]
        for index, suspicion in zip(indices, own.suspicions(reviews, known), strict=False):
            found[index] = max(suspicion, found.get(index, suspicion), key=lambda each: each.score)
    return found


def rank(examples: Sequence[Reviewed], split: AuditedSplit, duplicates: Mapping[int, Duplicate]) -> list[Ranked]:
    """Every example, the worst first."""
    found = _by_kinds(examples, split) or dict(enumerate(_by_loss(examples)))
    ranked = [
        Ranked(index, each.name, found.get(index, Suspicion(0, NOTHING)), duplicates.get(index))
        for index, each in enumerate(examples)
    ]
    return sorted(ranked, key=lambda each: (-each.score, -each.suspicion.score))
