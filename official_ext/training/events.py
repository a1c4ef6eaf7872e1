"""The one stream of events that the progress bar, TensorBoard, MLflow and the report listen to."""

import dataclasses
from collections.abc import Callable
from typing import Any

from official_ext.config import ExperimentConfig
from official_ext.training.evaluator import Evaluation
from official_ext.training.run_directory import RunDirectory


@dataclasses.dataclass(frozen=True)
class Started:
    """A run begins or resumes at `step`. `model` is the one that is scored; it is current at each Validated."""

    run: RunDirectory
    config: ExperimentConfig
    task: Any
    model: Any
    step: int
    total_steps: int


@dataclasses.dataclass(frozen=True)
class Stepped:
    """An inner loop has ended. The speed is the whole job's."""

    step: int
    loss: float
    images_per_second: float


@dataclasses.dataclass(frozen=True)
class Summarised:
    """Training metrics since the last such event, as written to metrics.jsonl."""

    step: int
    metrics: dict[str, float | None]


@dataclasses.dataclass(frozen=True)
class Validated:
    step: int
    evaluation: Evaluation
    metric: str
    is_best: bool


@dataclasses.dataclass(frozen=True)
class Saved:
    step: int


@dataclasses.dataclass(frozen=True)
class Ended:
    """Follows every Started. `outcome` is finished, stopped_early, interrupted, diverged or failed."""

    step: int
    outcome: str


Event = Started | Stepped | Summarised | Validated | Saved | Ended
# Only the chief has listeners.
Listener = Callable[[Event], None]
