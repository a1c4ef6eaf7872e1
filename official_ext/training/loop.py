"""The outer loop: train to the next interval, then summarise, save, validate, or stop."""

import contextlib
import dataclasses
import math
import signal
import time
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from official_ext.common import files
from official_ext.common.environment import deferred_signals
from official_ext.common.errors import DivergedError, StoppedBySignalError
from official_ext.common.logs import log
from official_ext.config import ExperimentConfig
from official_ext.distribute import devices
from official_ext.distribute.cluster import Cluster
from official_ext.evaluation import keras_metrics
from official_ext.training import callbacks, early_stopping, learner
from official_ext.training.checkpoints import INTERIM, Checkpoints
from official_ext.training.evaluator import Evaluator
from official_ext.training.learner import Learner
from official_ext.training.run_directory import RunDirectory
from official_ext.training.trainer import INPUT_WAIT, Trainer


@dataclasses.dataclass
class Progress:
    """The trainer's state beside its variables; a checkpoint keeps it.

    Attributes:
        window: Sums since the last summary, with the `steps` and `seconds` that they cover.
        validation_due: Whether the validation of `step` has yet to end. A resumed run begins with it.
        callback_states: Of the registered callbacks, by name. Only the chief keeps them up to date.
    """

    scoreboard: early_stopping.Scoreboard
    step: int = 0
    validated_step: int | None = None
    elapsed_s: float = 0.0
    window: keras_metrics.Sums = dataclasses.field(default_factory=dict)
    validation_due: bool = False
    callback_states: dict[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Progress":
        own = {field.name: state[field.name] for field in dataclasses.fields(cls) if field.name in state}
        return cls(**{**own, "scoreboard": early_stopping.Scoreboard(**state["scoreboard"])})


@dataclasses.dataclass
class Loop:
    """Takes a run from `progress` to its end. Every process runs it; only the chief writes.

    Attributes:
        config: With the settings that follow the length filled in.
        evaluator: None trains without validating.
        validation_interval: 0 validates only at the end.
        elapsed: The run's wall time, summed over resumes.
        upload: Copies the run to its remote place, if it has one.
    """

    config: ExperimentConfig
    run: RunDirectory
    cluster: Cluster
    learner: Learner
    trainer: Trainer
    evaluator: Evaluator | None
    validation_interval: int
    progress: Progress
    listeners: Sequence[callbacks.Listener]
    elapsed: Callable[[], float]
    upload: Callable[[], None] = lambda: None

    def __post_init__(self) -> None:
        self._total: int = self.config.trainer.train_steps or 0
        self._checkpoints, self._saved_step = Checkpoints(self.run.path), self.progress.step
        self._requests: list[callbacks.Save | callbacks.Stop] = []
        self._refreshed_step: int | None = None
        self.progress.window = keras_metrics.from_checkpoint(self.trainer.metrics, self.progress.window)
        self._profile, self._is_profiling = contextlib.ExitStack(), False

    def emit(self, event: callbacks.Event) -> None:
        """Tells the listeners, and notes their requests for the end of the step."""
        states = self.progress.callback_states
        if isinstance(event, callbacks.Started):
            event = dataclasses.replace(event, callback_states=dict(states), chief_callbacks=tuple(callbacks.CALLBACKS))
        requests = callbacks.ask(self.listeners, event)
        current = {each.name: each.state for each in requests if isinstance(each, callbacks.KeepState)}
        if (
            isinstance(event, callbacks.Started)
            and self.cluster.is_chief
            and (absent := states.keys() - current.keys())
        ):
            log.warning("The run had callbacks that are not registered: %s. Pass --import.", ", ".join(sorted(absent)))
        states.update(current)
        self._requests += [each for each in requests if not isinstance(each, callbacks.KeepState)]

    def finish(self) -> None:
        """Returns when the run is over, or a callback stops it. Raises if a signal or divergence ends it first."""
        outcome = "failed"
        self.cluster.watch(self._batches_taken)
        try:
            self.upload()
            with deferred_signals() as signals, self._profile:
                outcome = self._advance(signals)
        except (StoppedBySignalError, KeyboardInterrupt):
            outcome = "interrupted"
            raise
        except DivergedError:
            outcome = "diverged"
            raise
        finally:
            try:
                self.emit(callbacks.Ended(self.progress.step, outcome))
                self.upload()
            finally:
                self.trainer.release_input()

    def _batches_taken(self) -> int:
        return int(self.trainer.batches_taken.numpy()) + (self.evaluator.batches_taken if self.evaluator else 0)

    def _is_over(self) -> bool:
        return self.progress.step >= self._total or self.progress.scoreboard.out_of_patience

    def _is_due(self, interval: int | None) -> bool:
        return self._is_over() or bool(interval and self.progress.step % interval == 0)

    def _advance(self, signals: list[int]) -> str:
        """Returns the outcome."""
        progress = self.progress
        lacks_last_score = self._is_over() and progress.validated_step != progress.step
        if self.evaluator and (progress.validation_due or lacks_last_score):
            self.validate(self.evaluator)
            stop = self._end_step(signals)
        else:
            progress.validation_due, stop = False, self._agreed_stop()
        while not (stop or self._is_over()):
            self.train(self._next_stop() - progress.step)
            if self._is_due(self.config.trainer.summary_interval):
                self.summarise()
            if self.evaluator and self._is_due(self.validation_interval):
                # Saved first, so that a validation that fails or is killed costs no training.
                progress.validation_due = True
                self.checkpoint(is_interim=not self._is_due(self.config.trainer.checkpoint_interval))
                self.validate(self.evaluator)
            stop = self._end_step(signals)
        if stop and not self._is_over():
            reason = stop.reason and f" ({stop.reason})"
            log.info("A callback stopped the run at step %d%s. %s", progress.step, reason, self._how_to_resume())
            return "stopped"
        return "finished" if progress.step >= self._total else "stopped_early"

    def _how_to_resume(self) -> str:
        return f"To go on, train with --model_dir={self.run}"

    def _agreed_stop(self) -> callbacks.Stop | None:
        """The first request to stop, which the chief alone has heard, on every rank."""
        return self.cluster.from_chief(lambda: next((r for r in self._requests if isinstance(r, callbacks.Stop)), None))

    def _end_step(self, signals: list[int]) -> callbacks.Stop | None:
        """Saves if the interval, a signal or a callback asks for it. All ranks decide alike, at the same step."""
        step = self.progress.step
        numbers, asked = zip(*self.cluster.gather((max(signals, default=0), bool(self._requests))), strict=True)
        received, stop = max(numbers), None
        if received or any(asked) or self._is_due(self.config.trainer.checkpoint_interval):
            self.checkpoint(is_interim=False)
            self.emit(callbacks.Saved(step))
            stop, self._requests = self._agreed_stop(), []
        elif self._saved_step == step:
            self.checkpoint(is_interim=True)
        if received and not self._is_over():
            message = f"Stopped by {signal.Signals(received).name} and saved at step {step}. {self._how_to_resume()}"
            raise StoppedBySignalError(message, received)
        return stop

    def _next_stop(self) -> int:
        """Stops are multiples of the intervals, so they fall alike whether or not the run was resumed."""
        trainer, step = self.config.trainer, self.progress.step
        intervals = (
            trainer.steps_per_loop,
            trainer.summary_interval,
            trainer.checkpoint_interval,
            self.validation_interval,
        )
        stops = [(step // interval + 1) * interval for interval in intervals if interval]
        if trainer.profile_steps:
            stops += [stop for stop in (trainer.profile_steps[0] - 1, trainer.profile_steps[1]) if stop > step]
        return min(self._total, *stops)

    def _follow_profile_steps(self) -> None:
        """Starts or stops the profiler, so that its steps make one profile however many loops they span."""
        first, last = self.config.trainer.profile_steps or (0, 0)
        is_due = self.cluster.is_chief and first - 1 <= self.progress.step < min(last, self._total)
        if is_due and not self._is_profiling:
            self._profile.enter_context(tf.profiler.experimental.Profile(str(self.run.path / "train")))
        elif not is_due:
            self._profile.close()
        self._is_profiling = is_due

    def train(self, steps: int) -> None:
        self._follow_profile_steps()
        started = time.perf_counter()
        with devices.explain_training_oom(self.config, self.cluster.replicas, self.trainer.can_accumulate):
            own = self.trainer.run_steps(steps)
        sums = keras_metrics.add(self.cluster.gather(own))
        seconds = time.perf_counter() - started
        self.progress.step += steps
        self._follow_profile_steps()
        loss = float(sums[keras_metrics.LOSS]) / steps
        if not math.isfinite(loss):
            raise self._diverged(f"The loss is {loss}")
        self.progress.window = keras_metrics.add([self.progress.window, sums, {"steps": steps, "seconds": seconds}])
        images = steps * self.config.task.train_data.global_batch_size
        self.emit(callbacks.Stepped(self.progress.step, loss, images / seconds))

    def _diverged(self, what: str) -> DivergedError:
        kept = f"The checkpoint of step {self._saved_step} is kept." if self._saved_step else "Nothing was saved."
        return DivergedError(
            f"{what} at step {self.progress.step}: training diverged. {kept} Try a lower learning rate, a longer"
            " warm-up, or task.gradient_clip_norm."
        )

    def summarise(self) -> None:
        step, window = self.progress.step, self.progress.window
        logs = keras_metrics.logs_in(window)
        steps, seconds, waited = (logs.pop(name) for name in ("steps", "seconds", INPUT_WAIT))
        metrics = {
            keras_metrics.LOSS: logs.pop(keras_metrics.LOSS) / steps,
            **{name: total / steps for name, total in logs.items()},
            **keras_metrics.results(self.trainer.metrics, window),
            "learning_rate": learner.learning_rate(self.learner.optimizer, step - 1),
            "images_per_second": steps * self.config.task.train_data.global_batch_size / seconds,
            "input_wait_share": None if self.config.runtime.deterministic else waited / seconds,
        }
        self.progress.window = {}
        if self.cluster.is_chief:
            self.run.append_metrics(step, "train", self.elapsed(), metrics)
        self.emit(callbacks.Summarised(step, files.plain(metrics)))

    def _refresh(self) -> None:
        if self._refreshed_step == self.progress.step:
            return
        self._refreshed_step = self.progress.step
        self.learner.refresh_scored_model()
        # The last update can ruin the weights after a finite loss.
        if not all(self.cluster.gather(self.learner.is_finite())):
            raise self._diverged("The weights are not finite")

    def validate(self, evaluator: Evaluator, batches: int | None = None) -> None:
        progress = self.progress
        self._refresh()
        evaluation = evaluator.score(progress.step, batches)
        metrics = self.cluster.from_chief(lambda: evaluation.metrics)
        is_best = progress.scoreboard.record(progress.step, metrics)
        progress.validated_step, progress.validation_due = progress.step, False
        if self.cluster.is_chief:
            self.run.append_metrics(progress.step, "validation", self.elapsed(), metrics)
        if is_best and self.cluster.is_chief:
            state = self._state(evaluation=dataclasses.asdict(evaluation))
            Checkpoints(self.run.best).save(self.learner.checkpoint, progress.step, state, keep=1)
        self.emit(callbacks.Validated(progress.step, evaluation, progress.scoreboard.metric, is_best))
        if progress.scoreboard.out_of_patience and progress.step < self._total:
            log.info(
                "Early stopping: %s has not improved in %d validations.",
                progress.scoreboard.metric,
                progress.scoreboard.patience,
            )

    def checkpoint(self, is_interim: bool) -> None:
        """Writes this step's checkpoint, or only its state if the variables are written already."""
        step, keep = self.progress.step, self.config.trainer.max_to_keep
        is_new = self._saved_step != step
        if is_new:
            self._refresh()
        if self.cluster.is_chief:
            state = self._state(**{INTERIM: is_interim})
            if is_new:
                self._checkpoints.save(self.learner.checkpoint, step, state, keep)
            else:
                self._checkpoints.update_state(step, state, keep)
        self._saved_step = step
        self.upload()

    def _state(self, **extra: Any) -> dict[str, Any]:
        self.progress.elapsed_s = self.elapsed()
        return {**dataclasses.asdict(self.progress), **extra}
