"""The state of an evaluation: sums that merge across workers, and become ratios once."""

import collections
import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import sparse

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
    assembly: "Assembly | None" = None  # For a task in tiles, the image that is under way.

    def add(self, index: int, losses: np.ndarray, measures: Mapping[str, Any]) -> None:
        """Counts one example. `losses` is [terms, 2]: totals and weights."""
        self.losses[index] = losses.astype(np.float64)
        for name, value in measures.items():
            if isinstance(value, list):
                self.lists[name][index] = value
            else:
                self._add_to_sum(name, value)

    def _add_to_sum(self, name: str, value: Any) -> None:
        value = value if sparse.issparse(value) else np.asarray(value)
        self.sums[name] = self.sums.get(name, 0) + value.astype(np.float64 if value.dtype.kind == "f" else np.int64)

    def merge(self, other: "Tally") -> "Tally":
        self.scales.update(other.scales)
        self.losses.update(other.losses)
        for name, value in other.sums.items():
            self._add_to_sum(name, value)
        for name, rows in other.lists.items():
            self.lists[name].update(rows)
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
        worst = np.argsort(-(_ratio(table) @ scales), kind="stable")[:WORST_EXAMPLES]
        return {
            "num_examples": len(indices),
            "validation_loss": float(terms @ scales),
            **{name: float(value) for name, value in zip(self.scales, terms, strict=True) if name != "loss"},
            "worst_examples": [indices[place] for place in worst],
        }


def _ratio(pairs: np.ndarray) -> np.ndarray:
    totals, weights = pairs[..., 0], pairs[..., 1]
    return np.divide(totals, weights, out=np.zeros_like(totals), where=weights > 0)
