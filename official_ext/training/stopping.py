"""The best validation of a run, and stopping when it no longer improves."""

import dataclasses
from typing import Any

from official_ext.common.errors import UserError, suggest
from official_ext.config import ExperimentConfig


@dataclasses.dataclass
class Scoreboard:
    """The best validation so far, and how long ago it last improved. An undefined score is never the best."""

    metric: str
    higher_is_better: bool
    patience: int = 0
    min_delta: float = 0.0
    best_score: float | None = None
    best_step: int | None = None
    score_to_beat: float | None = None
    validations_without_gain: int = 0

    @classmethod
    def of(cls, config: ExperimentConfig, task: Any) -> "Scoreboard":
        trainer = config.trainer
        metric = trainer.best_checkpoint_eval_metric or getattr(task, "best_metric", "validation_loss")
        is_a_cost = any(word in metric for word in ("loss", "error"))
        direction = trainer.best_checkpoint_metric_comp or ("lower" if is_a_cost else "higher")
        return cls(metric, direction == "higher", trainer.early_stopping.patience, trainer.early_stopping.min_delta)

    def _beats(self, score: float | None, other: float | None, margin: float) -> bool:
        if score is None or other is None:
            return score is not None
        return (score - other if self.higher_is_better else other - score) > margin

    def record(self, step: int, metrics: dict[str, Any]) -> bool:
        """Notes a validation, and returns whether it is the new best."""
        if self.metric not in metrics:
            raise UserError(
                f"trainer.best_checkpoint_eval_metric: no score '{self.metric}'. {suggest(self.metric, metrics)}"
            )
        score = metrics[self.metric]
        if self._beats(score, self.score_to_beat, self.min_delta):
            self.score_to_beat, self.validations_without_gain = score, 0
        else:
            self.validations_without_gain += 1
        is_best = self._beats(score, self.best_score, 0)
        if is_best:
            self.best_score, self.best_step = score, step
        return is_best

    @property
    def out_of_patience(self) -> bool:
        return 0 < self.patience <= self.validations_without_gain
