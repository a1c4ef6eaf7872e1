"""What a kind keeps of each example, and what it concludes from those of a whole split."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from official_ext.kinds.fields import Arrays

NOTHING = "nothing unusual"


class Review:
    """One example's labels beside its prediction. A whole split's are held in memory, so it keeps no image."""

    def cells(self, classes: Sequence[str], threshold: float | None) -> dict[str, Any]:
        """The example's results, by column of examples.csv. `threshold` is the split's best, if it has one."""
        return {}


@dataclasses.dataclass(frozen=True)
class AuditedSplit:
    """What is known of the split as a whole.

    Attributes:
        is_training: Whether the model may have learnt these labels, wrong ones included.
        embeddings: [examples, channels] from the backbone, for a kind that `wants_embeddings`; None if there are none.
    """

    classes: Sequence[str]
    is_training: bool = False
    embeddings: np.ndarray | None = None


@dataclasses.dataclass(frozen=True)
class Suspicion:
    """How likely one example's labels are wrong.

    Attributes:
        score: From 0 to 1. It ranks the examples, and is no probability.
        region: Where to look: top, left, bottom and right, in fractions of the image.
        outputs: What to draw beside the labels. None is the model's prediction.
    """

    score: float
    reason: str = NOTHING
    region: Sequence[float] | None = None
    outputs: Arrays | None = None
