"""The state of an evaluation: sums that merge across workers, and become ratios once."""

import collections
import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import sparse

from official_ext.common.logs import log
from official_ext.tasks import bootstrap

if TYPE_CHECKING:
    from official_ext.tasks.tiled import Assembly

WORST_EXAMPLES = 8


@dataclasses.dataclass
class Tally:
    """Rows are kept by example index, so the result does not depend on who scored what, or when."""

    scales: dict[str, float] = dataclasses.field(default_factory=dict)
    losses: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)
    sums: dict[str, Any] = dataclasses.field(default_factory=dict)
    lists: dict[str, dict[int, list[Any]]] = dataclasses.field(default_factory=lambda: collections.defaultdict(dict))
    group_sums: dict[str, bootstrap.GroupSums] = dataclasses.field(default_factory=dict)
    assembly: "Assembly | None" = None  # For a task in tiles, the image that is under way.

    def add(self, index: int, losses: np.ndarray, measures: Mapping[str, Any]) -> None:
        """Counts one example. `losses` is [terms, 2]: totals and weights."""
        self.losses[index] = losses.astype(np.float64)
        for name, value in measures.items():
            if isinstance(value, list):
                self.lists[name][index] = value
            else:
                self._add_to_sum(name, value := _widened(value))
                own = self.group_sums.setdefault(name, bootstrap.GroupSums(value.shape, sparse.issparse(value)))
                own.add(int(bootstrap.group_of(index)), value)

    def _add_to_sum(self, name: str, value: Any) -> None:
        self.sums[name] = self.sums.get(name, 0) + value

    def merge(self, other: "Tally") -> "Tally":
        self.scales.update(other.scales)
        self.losses.update(other.losses)
        for name, value in other.sums.items():
            self._add_to_sum(name, value)
        for name, rows in other.lists.items():
            self.lists[name].update(rows)
        for name, sums in other.group_sums.items():
            self.group_sums.setdefault(name, bootstrap.GroupSums(sums.shape, sums.is_sparse)).merge(sums)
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

    def intervals(self, scores: Mapping[str, Any], resample: Callable[..., bootstrap.Resampled]) -> dict[str, Any]:
        """The details that say how sure `scores` are. `resample` is the task's."""
        if len(indices := sorted(self.losses)) < 2:
            return {}
        draws, table = bootstrap.Resamples(indices, self.group_sums), np.stack([self.losses[at] for at in indices])
        with np.errstate(all="ignore"):
            resampled = {"validation_loss": self.loss_of(draws.totals(table))}
            try:
                resampled = {**resample(self.measures(), draws), **resampled}
            except Exception:  # A task of the user's may not be ready for a resample that lacks a class.
                log.debug("The scores have no intervals.", exc_info=True)
            return bootstrap.as_details(scores, resampled)


def _widened(value: Any) -> Any:
    value = value if sparse.issparse(value) else np.asarray(value)
    return value.astype(np.float64 if value.dtype.kind == "f" else np.int64)


def _ratio(pairs: np.ndarray) -> np.ndarray:
    totals, weights = pairs[..., 0], pairs[..., 1]
    return np.divide(totals, weights, out=np.zeros_like(totals), where=weights > 0)
