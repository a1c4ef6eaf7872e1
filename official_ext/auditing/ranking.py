"""Puts a split's examples in order of how likely their labels are wrong."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from official_ext.auditing.duplicates import Duplicate
from official_ext.auditing.reviewing import Reviewed
from official_ext.kinds import AuditedSplit, Kind, Suspicion
from official_ext.kinds.reviews.base import NOTHING

# From this score on, an example is worth a look. A near-duplicate has at least this.
LIKELY = 0.5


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
