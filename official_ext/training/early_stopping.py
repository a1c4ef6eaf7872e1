"""The best validation of a run, and stopping when it no longer improves."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from official_ext.common.errors import UserError, suggest
from official_ext.common.logs import log
from official_ext.config import ExperimentConfig
from official_ext.evaluation import metric_direction
from official_ext.tasks.base.interface import AnyTask


def own_direction(metric: str, task: AnyTask) -> str | None:
    """What the task declares or the name implies, whatever the config says."""
    if declared := metric_direction.declared_direction(metric, task.score_directions):
        return declared
    # Asking for the classes may open the data, so ask only when they could matter.
    needs_classes = "/" in metric and not metric_direction.named_direction(metric.partition("/")[0])
    classes = task.info.classes if needs_classes else ()
    return metric_direction.named_direction(metric, classes)


@dataclasses.dataclass
class Scoreboard:
    """The best validation so far, and how long ago it last improved. An undefined score is never the best.

    Attributes:
        best_loss: The best one's validation loss. It decides between equal scores, which a small split often gives.
        score_directions: The task's, kept for reports, which are made without its code.
    """

    metric: str
    higher_is_better: bool
    patience: int = 0
    min_delta: float = 0.0
    best_score: float | None = None
    best_step: int | None = None
    best_loss: float | None = None
    score_to_beat: float | None = None
    validations_without_gain: int = 0
    score_directions: dict[str, str] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, config: ExperimentConfig, task: AnyTask) -> "Scoreboard":
        trainer, stopping = config.trainer, config.trainer.early_stopping
        metric = trainer.best_checkpoint_eval_metric or task.best_metric
        is_higher = (trainer.best_checkpoint_metric_comp or own_direction(metric, task)) != metric_direction.LOWER
        declared = dict(task.score_directions)
        return cls(metric, is_higher, stopping.patience, stopping.min_delta, score_directions=declared)

    @property
    def goal(self) -> str:
        return f"the {'highest' if self.higher_is_better else 'lowest'} {self.metric}"

    def is_reverse_of(self, other: "Scoreboard") -> bool:
        return self.metric == other.metric and self.higher_is_better != other.higher_is_better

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
        score, loss = metrics[self.metric], metrics.get("validation_loss")
        if self._beats(score, self.score_to_beat, self.min_delta):
            self.score_to_beat, self.validations_without_gain = score, 0
        else:
            self.validations_without_gain += 1
        is_best = self._beats(score, self.best_score, 0)
        if score == self.best_score and loss is not None and self.best_loss is not None:
            is_best = loss < self.best_loss
        if is_best:
            self.best_score, self.best_step, self.best_loss = score, step, loss
        return is_best

    @property
    def out_of_patience(self) -> bool:
        return 0 < self.patience <= self.validations_without_gain


def announce(config: ExperimentConfig, task: AnyTask) -> None:
    """Logs which way the best checkpoint is picked, with a warning if the config reverses the score's own."""
    board, chosen = Scoreboard.of(config, task), config.trainer.best_checkpoint_metric_comp
    own = own_direction(board.metric, task)
    advice = "" if own or chosen else " If lower is better, set trainer.best_checkpoint_metric_comp=lower."
    log.info("The best checkpoint is the one with %s.%s", board.goal, advice)
    if own and chosen and own != chosen:
        log.warning(
            "trainer.best_checkpoint_metric_comp is '%s', but %s is better when %s. Remove the key unless you mean it.",
            chosen,
            board.metric,
            own,
        )


def warn_if_reversed(state: Mapping[str, Any], config: ExperimentConfig, task: AnyTask) -> None:
    """For a stored best checkpoint's state. Runs of format 1 took errors such as `mae` for scores to raise."""
    stored, current = Scoreboard(**state["scoreboard"]), Scoreboard.of(config, task)
    if stored.is_reverse_of(current):
        log.warning(
            "This run kept the checkpoint with %s as its best, but the best is %s. Pass --checkpoint=last, or"
            " train it again with the same command, which replaces best/.",
            stored.goal,
            current.goal,
        )
