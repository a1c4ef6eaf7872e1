"""`continuous_eval`: scores each checkpoint that a trainer in another process writes."""

import dataclasses
import time
from collections.abc import Callable, Sequence

from official_ext.common.errors import ReportedError, UserError
from official_ext.common.logs import log
from official_ext.config import ExperimentConfig
from official_ext.training import callbacks, foreign_files
from official_ext.training.checkpoints import Checkpoints, DamagedCheckpointError
from official_ext.training.early_stopping import Scoreboard, announce
from official_ext.training.run_directory import RunDirectory
from official_ext.training.trained import Trained

_POLL_S = 0.5


def wait_for(is_ready: Callable[[], object], timeout_s: float) -> bool:
    deadline = time.monotonic() + timeout_s
    while not is_ready():
        if time.monotonic() >= deadline:
            return False
        time.sleep(_POLL_S)
    return True


def watch(run: RunDirectory, config: ExperimentConfig, listeners: Sequence[callbacks.Listener]) -> None:
    """Returns after the run's last step is scored, when no checkpoint has come for the timeout, or at a `Stop`."""
    stops: list[callbacks.Stop] = []

    def emit(event: callbacks.Event) -> None:
        stops.extend(each for each in callbacks.ask(listeners, event) if isinstance(each, callbacks.Stop))

    trained, checkpoints = Trained.build(run, config), Checkpoints(run.path)
    trained.open_data()
    evaluator, scoreboard = trained.evaluator(), Scoreboard.of(config, trained.task)
    done = 0
    for row in run.read_metrics("validation"):
        scoreboard.record(done := row["step"], row)
    total, timeout_s = trained.metadata["train_steps"], config.trainer.continuous_eval_timeout
    foreign_files.require_free_steps(run, range(done + 1, total + 1))
    announce(config, trained.task)
    emit(callbacks.Started(run, config, trained.task.as_written, trained.model, done, total))
    outcome = "interrupted"

    def has_newer() -> bool:
        return max(checkpoints.steps(), default=0) > done

    try:
        while done < total and not stops and wait_for(has_newer, timeout_s):
            done = min(step for step in checkpoints.steps() if step > done)
            try:
                trained.restore(checkpoints, done)
            except DamagedCheckpointError as error:
                log.warning("%s It is not scored.", error)
                continue
            evaluation = evaluator.score(done)
            run.append_metrics(done, "validation", trained.state["elapsed_s"], evaluation.metrics)
            if is_best := scoreboard.record(done, evaluation.metrics):
                state = {
                    **trained.state,
                    "scoreboard": dataclasses.asdict(scoreboard),
                    "evaluation": dataclasses.asdict(evaluation),
                }
                try:
                    Checkpoints(run.best).copy_from(checkpoints, done, state, keep=1)
                except ReportedError:
                    log.warning("Step %d is the best, but is gone already. Raise trainer.max_to_keep.", done)
            emit(callbacks.Validated(done, evaluation, scoreboard.metric, is_best))
        if stops and done < total:
            log.info("A callback stopped the scoring at step %d. %s", done, stops[0].reason)
            outcome = "stopped"
            return
        if not done:
            raise UserError(f"{run} has no checkpoint after {timeout_s} s. Start its trainer, with --mode=train.")
        if done < total:
            log.info("No new checkpoint in %d s (trainer.continuous_eval_timeout); ending.", timeout_s)
        outcome = "finished"
    finally:
        trained.task.close_inputs()
        emit(callbacks.Ended(done, outcome))
