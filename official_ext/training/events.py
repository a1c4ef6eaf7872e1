"""The one stream of events that the progress bar, TensorBoard, MLflow, the report and callbacks listen to."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # A launcher imports this module, and needs no TensorFlow.
    from official.core import base_task

    from official_ext.config import ExperimentConfig
    from official_ext.training.evaluator import Evaluation
    from official_ext.training.run_directory import RunDirectory


@dataclasses.dataclass(frozen=True)
class Started:
    """A run begins or resumes at `step`. `model` is the one that is scored; it is current at each Validated.

    Attributes:
        callback_states: What the checkpoint has kept of each registered callback, by name.
        chief_callbacks: The names that are registered in the chief's process.
    """

    run: RunDirectory
    config: ExperimentConfig
    task: base_task.Task
    model: Any
    step: int
    total_steps: int
    callback_states: dict[str, Any] = dataclasses.field(default_factory=dict)
    chief_callbacks: tuple[str, ...] = ()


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
    """A validation has ended. `metric` names the score that picks the best checkpoint."""

    step: int
    evaluation: Evaluation
    metric: str
    is_best: bool


@dataclasses.dataclass(frozen=True)
class Saved:
    """The checkpoint of `step` is whole, and any validation of that step is over."""

    step: int


@dataclasses.dataclass(frozen=True)
class Ended:
    """Follows every Started. `outcome` is finished, stopped_early, stopped, interrupted, diverged or failed."""

    step: int
    outcome: str


Event = Started | Stepped | Summarised | Validated | Saved | Ended
# Only the chief has listeners. One may return `callbacks.Save()` or `callbacks.Stop()`.
Listener = Callable[[Event], object]
