"""Progress for the user: a bar on a terminal, plain lines elsewhere."""

import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from official_ext.common import display
from official_ext.common.logs import log, progress_bar
from official_ext.config import schema
from official_ext.data.splits.holdout import FEWEST_GROUPS
from official_ext.training import callbacks

if TYPE_CHECKING:
    from official_ext.training.evaluator import Evaluation

_PLAIN_LINE_EVERY_S = 10
_MOST_SCORES_IN_A_LINE, _MOST_CLASSES_NAMED = 6, 8
_HARMFUL_WAIT_SHARE, _LEAST_SECONDS_WAITED = 0.1, 5


def format_score(value: Any) -> str:
    return "undefined" if value is None else f"{value:.4f}" if isinstance(value, float) else str(value)


def _cell(evaluation: "Evaluation", name: str) -> str:
    if name not in evaluation.metrics:
        return ""
    ends = " to ".join(map(format_score, evaluation.intervals.get(name, ())))
    parts = (
        format_score(evaluation.metrics[name]),
        ends and f"({ends})",
        "too few to score" * evaluation.is_too_few(name),
    )
    return "  ".join(filter(None, parts))


def notes(evaluation: "Evaluation") -> list[str]:
    """What a reader must know before trusting the scores."""
    lines, count = [], evaluation.metrics.get("num_examples", 0)
    if unseen := evaluation.unseen:
        if left := unseen.metrics["num_examples"]:
            lines.append(
                f"The model learned from {count - left:,} of the {count:,} examples, or from others of their groups."
                f" Expect the scores of the other {left:,}, the unseen ones, on new data."
            )
        else:
            lines.append(
                "The model learned from every one of these examples, or from others of their groups,"
                " so the scores say nothing of new data."
            )
    if few := evaluation.too_few_to_score:
        named = display.some_names([f"{name} ({number})" for name, number in few.items()], _MOST_CLASSES_NAMED)
        lines.append(
            f"Too few to be scored, with under {FEWEST_GROUPS} independent examples: {named}. Label more of each."
        )
    return lines


def interval_note(evaluation: "Evaluation") -> str:
    """What the intervals rest on."""
    groups, count = evaluation.details.get("groups", {}).get("count"), evaluation.metrics.get("num_examples")
    if groups in (None, count):
        return "over the examples"
    return f"over the {groups:,} group{'s' * (groups > 1)} that the {count:,} examples form"


def score_lines(evaluation: "Evaluation") -> list[str]:
    """The scores with their intervals, those of single classes last, beside those of the unseen examples."""
    names, unseen = sorted(evaluation.metrics_to_show(), key=lambda name: "/" in name), evaluation.unseen
    columns = [evaluation, unseen] if unseen and unseen.metrics["num_examples"] else [evaluation]
    rows = [["", "all examples", "unseen examples"]] if len(columns) > 1 else []
    rows += [[name, *(_cell(each, name) for each in columns)] for name in names]
    lines = display.table(rows).splitlines()
    if evaluation.intervals:
        lines.append(f"In brackets: the 95% confidence interval, {interval_note(evaluation)}.")
    return [f"  {line}" for line in (*lines, *map(display.printable, notes(evaluation)))]


def _headline(metrics: Mapping[str, Any], first: str) -> str:
    names = dict.fromkeys([first, "validation_loss", *(name for name in metrics if "/" not in name)])
    shown = [name for name in names if name != "num_examples"][:_MOST_SCORES_IN_A_LINE]
    return ", ".join(f"{name} {format_score(metrics[name])}" for name in shown)


def input_advice(config: Any) -> str:
    """Which settings make a run's input faster."""
    data = config.task.train_data
    if not isinstance(data, schema.DataConfig):
        return "The task's own build_inputs needs more parallel calls, or more cores."
    advice = "Raise task.train_data.num_workers, with a free core for each worker; a resume may change it."
    return advice + " In a new run, task.train_data.stream=false decodes each image only once." * data.stream


def _bar(total: int, step: int) -> tqdm:
    bar = progress_bar("Training", "step", total, step)
    # With steps/s beside images/s, 80 columns would leave no room for the bar itself.
    bar.bar_format = "{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt}, {remaining} left{postfix}"
    return bar


class ConsoleProgress:
    """A listener. The run's log gets every summary, whichever form the console shows."""

    def __init__(self, is_evaluator: bool = False) -> None:
        self._is_evaluator = is_evaluator
        self._bar: tqdm | None = None
        self._total = 0
        self._first_loop: tuple[int, float] | None = None
        self._last_line = float("-inf")
        self._summarised_step: int | None = None
        self._seconds = self._seconds_waited = 0.0
        self._config: Any = None
        self._has_advised = False

    def __call__(self, event: callbacks.Event) -> None:
        match event:
            case callbacks.Started() if self._is_evaluator:
                log.info("Scoring each new checkpoint, up to step %d.", event.total_steps)
            case callbacks.Started(step=step, total_steps=total):
                self._total, self._config = total, event.config
                if step >= total:
                    log.info("The run has done its %d steps. Raise trainer.train_steps to make it longer.", total)
                elif step:
                    log.info("Resuming at step %d of %d.", step, total)
                else:
                    steps = "1 step" if total == 1 else f"{total} steps"
                    log.info("%s to go, with %s parameters.", steps, f"{event.model.count_params():,}")
                self._bar = _bar(total, step)
            case callbacks.Stepped():
                self._show(event)
            case callbacks.Summarised(step=step, metrics=metrics):
                log.debug("Step %d: %s", step, ", ".join(f"{key} {format_score(metrics[key])}" for key in metrics))
                self._count_wait(event)
            case callbacks.Validated(step=step, evaluation=evaluation):
                scores, count = _headline(evaluation.metrics, event.metric), evaluation.metrics["num_examples"]
                if (unseen := evaluation.unseen) and event.metric in unseen.metrics:
                    own = format_score(unseen.metrics[event.metric])
                    scores += f"; on the {unseen.metrics['num_examples']} unseen, {event.metric} {own}"
                log.info("Step %d, %d validation examples: %s%s", step, count, scores, " (best)" * event.is_best)
            case callbacks.Ended():
                if self._bar is not None:
                    self._bar.close()
                if self._seconds:
                    share = 100 * self._seconds_waited / self._seconds
                    log.info("Waiting for input took %.1f%% of the training time.", share)

    def _count_wait(self, event: callbacks.Summarised) -> None:
        """The first summary is left out: its loop traces the step and fills the pipeline."""
        earlier, self._summarised_step = self._summarised_step, event.step
        share, speed = event.metrics["input_wait_share"], event.metrics["images_per_second"]
        if earlier is not None and share is not None and speed:
            seconds = (event.step - earlier) / speed  # For one image a step; the batch size cancels out.
            self._seconds += seconds
            self._seconds_waited += share * seconds
            self._advise()

    def _advise(self) -> None:
        share = self._seconds_waited / self._seconds
        if self._has_advised or self._config is None or share < _HARMFUL_WAIT_SHARE:
            return
        if self._seconds_waited * self._config.task.train_data.global_batch_size >= _LEAST_SECONDS_WAITED:
            self._has_advised = True
            log.warning("The step waits for input %.0f%% of the time. %s", 100 * share, input_advice(self._config))

    def _show(self, event: callbacks.Stepped) -> None:
        speed = f"loss {event.loss:.4f}, {event.images_per_second:.1f} images/s"
        now = time.monotonic()
        # The first loop includes tracing, so the time left is judged from those after it.
        first_step, first_time = self._first_loop = self._first_loop or (event.step, now)
        if self._bar is not None and not self._bar.disable:
            if event.step == first_step:
                self._bar.close()
                self._bar = _bar(self._total, event.step)
            self._bar.set_postfix_str(speed, refresh=False)
            self._bar.update(event.step - self._bar.n)
        elif now - self._last_line >= _PLAIN_LINE_EVERY_S or event.step == self._total:
            self._last_line, left = now, ""
            if event.step > first_step:
                seconds = (self._total - event.step) * (now - first_time) / (event.step - first_step)
                left = f", {tqdm.format_interval(seconds)} left"
            log.info("Step %d/%d: %s%s", event.step, self._total, speed, left)
