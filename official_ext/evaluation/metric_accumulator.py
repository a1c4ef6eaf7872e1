"""The state of an evaluation: sums that merge across workers, and become ratios once."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from official_ext.common.logs import log
from official_ext.data.splits.holdout import FEWEST_GROUPS
from official_ext.evaluation import thresholds
from official_ext.evaluation.intervals import GroupSums, Resampled, Resamples, Summarize, as_details, pool_of

WORST_EXAMPLES = 8

_OF_UNSEEN = ("intervals", "resamples", "resampling", "groups", "too_few_to_score")


@dataclasses.dataclass(frozen=True)
class Origin:
    """Where an example stands in its split.

    Attributes:
        is_seen: Whether the model learned from it, or from another of its group.
        classes: Those that its labels have.
    """

    group: int
    is_seen: bool = False
    classes: Iterable[int] = ()


@dataclasses.dataclass
class MetricAccumulator:
    """Rows are kept by example index, so the result does not depend on who scored what, or when.

    Attributes:
        groups: Each example's. `class_groups` are each class's first FEWEST_GROUPS.
        unseen: Where the model has seen some of the examples, the accumulator of the others.
    """

    scales: dict[str, float] = dataclasses.field(default_factory=dict)
    losses: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)
    sums: dict[str, Any] = dataclasses.field(default_factory=dict)
    lists: dict[str, dict[int, list[Any]]] = dataclasses.field(default_factory=lambda: collections.defaultdict(dict))
    group_sums: dict[str, GroupSums] = dataclasses.field(default_factory=dict)
    groups: dict[int, int] = dataclasses.field(default_factory=dict)
    class_groups: dict[int, set[int]] = dataclasses.field(default_factory=dict)
    unseen: "MetricAccumulator | None" = None

    def add(self, index: int, losses: np.ndarray, measures: Mapping[str, Any], origin: Origin | None = None) -> None:
        """Counts one example, by default as a group of its own. `losses` is [terms, 2]: totals and weights."""
        origin = origin or Origin(index)
        if self.unseen and not origin.is_seen:
            self.unseen.add(index, losses, measures, origin)
        self.losses[index], self.groups[index] = losses.astype(np.float64), origin.group
        for label in origin.classes:
            if len(groups := self.class_groups.setdefault(label, set())) < FEWEST_GROUPS:
                groups.add(origin.group)
        for name, value in measures.items():
            if isinstance(value, list):
                self.lists[name][index] = value
            else:
                self._add_to_sum(name, value := _widened(value))
                own = self.group_sums.setdefault(name, GroupSums(value.shape, sparse.issparse(value)))
                own.add(int(pool_of(origin.group)), value)

    def _add_to_sum(self, name: str, value: Any) -> None:
        self.sums[name] = self.sums.get(name, 0) + value

    def merge(self, other: "MetricAccumulator") -> "MetricAccumulator":
        self.scales.update(other.scales)
        self.losses.update(other.losses)
        self.groups.update(other.groups)
        if self.unseen and other.unseen:
            self.unseen.merge(other.unseen)
        for label, groups in other.class_groups.items():
            self.class_groups.setdefault(label, set()).update(groups)
        for name, value in other.sums.items():
            self._add_to_sum(name, value)
        for name, rows in other.lists.items():
            self.lists[name].update(rows)
        for name, sums in other.group_sums.items():
            self.group_sums.setdefault(name, GroupSums(sums.shape, sums.is_sparse)).merge(sums)
        return self

    def measures(self) -> dict[str, Any]:
        """The sums, and each list joined in the order of the examples."""
        joined = {name: [item for index in sorted(rows) for item in rows[index]] for name, rows in self.lists.items()}
        return {**self.sums, **joined, "num_examples": len(self.losses)}

    def loss_results(self) -> dict[str, Any]:
        """The count, the loss and its terms, and the indices of the examples with the highest loss."""
        indices = sorted(self.losses)
        table = np.stack([self.losses[index] for index in indices])
        scales = np.array(list(self.scales.values()))
        terms = _ratio(table.sum(axis=0))
        worst = np.argsort(-self.loss_of(table), kind="stable")[:WORST_EXAMPLES]
        return {
            "num_examples": len(indices),
            "validation_loss": float(terms @ scales),
            **{name: float(value) for name, value in zip(self.scales, terms, strict=True) if name != "loss"},
            "worst_examples": [indices[place] for place in worst],
        }

    def loss_of(self, losses: np.ndarray) -> np.ndarray:
        """The loss from totals and weights [..., terms, 2]."""
        return np.asarray(_ratio(losses) @ np.array(list(self.scales.values())))

    def intervals(self, scores: Mapping[str, Any], resample: Callable[..., Resampled]) -> dict[str, Any]:
        """The confidence intervals of `scores`, as details. `resample` is the task's."""
        indices = sorted(self.losses)
        lists = {name: [rows.get(at, []) for at in indices] for name, rows in self.lists.items()}
        draws = Resamples([self.groups[at] for at in indices], self.group_sums, lists, scores)
        with np.errstate(all="ignore"):
            losses = self.loss_of(draws.totals(np.stack([self.losses[at] for at in indices])))
            resampled: Resampled = {"validation_loss": losses}
            try:
                resampled = {**resample(self.measures(), draws), **resampled}
            except Exception:  # A subclass may measure other things than its parent resamples.
                log.debug("The scores have no intervals.", exc_info=True)
            return as_details(draws, resampled)

    def results(
        self, summarize: Summarize, resample: Callable[..., Resampled], classes: Sequence[str]
    ) -> dict[str, Any]:
        """The scores with their details; and under `unseen`, those of the examples that the model has not seen."""
        losses = self.loss_results()
        scores = {"num_examples": losses["num_examples"], **summarize(self.measures()), **losses}
        results = {**self.intervals(scores, resample), "groups": {"count": len(set(self.groups.values()))}, **scores}
        counts = {name: len(self.class_groups.get(label, ())) for label, name in enumerate(classes)}
        if self.class_groups and (few := {name: count for name, count in counts.items() if count < FEWEST_GROUPS}):
            results["too_few_to_score"] = few
        if self.unseen and len(self.unseen.losses) < len(self.losses):
            held = {name: value for name, value in scores.items() if name == thresholds.MIN_SCORE}

            def at_same_threshold(sums: dict[str, Any]) -> dict[str, Any]:
                return summarize(sums | held)

            own = (
                self.unseen.results(at_same_threshold, resample, classes) if self.unseen.losses else {"num_examples": 0}
            )
            results["unseen"] = {name: value for name, value in own.items() if name in _OF_UNSEEN or _is_score(value)}
        return results


def _is_score(value: Any) -> bool:
    return value is None or isinstance(value, int | float | np.number)


def _widened(value: Any) -> Any:
    value = value if sparse.issparse(value) else np.asarray(value)
    return value.astype(np.float64 if value.dtype.kind == "f" else np.int64)


def _ratio(pairs: np.ndarray) -> np.ndarray:
    totals, weights = pairs[..., 0], pairs[..., 1]
    return np.divide(totals, weights, out=np.zeros_like(totals), where=weights > 0)
