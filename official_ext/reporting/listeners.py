"""The listeners that every run has."""

import contextlib
from collections.abc import Iterator

import tensorflow as tf

from official_ext.common import files, manifest
from official_ext.common.logs import log
from official_ext.config import ExperimentConfig, keys, loading, recipes
from official_ext.reporting.console import ConsoleProgress
from official_ext.reporting.mlflow_logging import MlflowTracker, Server
from official_ext.reporting.report.history import History
from official_ext.reporting.tensorboard import TensorBoard
from official_ext.training import callbacks
from official_ext.training.run_directory import OUTCOME, REPORT


class ReportWriter:
    """A listener. It uses the run's own model, and may leave the best checkpoint's weights in it."""

    def __init__(self, is_evaluator: bool = False) -> None:
        self._is_evaluator = is_evaluator
        self._validated_step: int | None = None

    def __call__(self, event: callbacks.Event) -> None:
        match event:
            case callbacks.Started():
                self._started = event
                if not self._is_evaluator:
                    files.remove(event.run.path / OUTCOME)
            case callbacks.Validated(step=step):
                self._validated_step = step
            case callbacks.Ended(step=step, outcome=outcome):
                if not self._is_evaluator:
                    files.write_json(self._started.run.path / OUTCOME, {"outcome": outcome, "step": step})
                if self._started.config.tracking.report:
                    self._write(event)

    def _write(self, ended: callbacks.Ended) -> None:
        started = self._started
        if not manifest.may_replace_report(started.run.path / REPORT):
            log.warning(
                "%s/%s is not our report, so it stays. See `official-ext report --output`.", started.run, REPORT
            )
            return
        from official_ext.reporting.report import pages  # Matplotlib loads only for a run that wants a report.

        history = History.read(started.run)
        if ended.outcome == "failed":
            # The model's devices or peers may be what failed.
            page = pages.of_run(history, note="The run failed. `official-ext report` adds the pictures.")
        else:
            is_current = self._validated_step == ended.step and ended.outcome not in ("interrupted", "diverged")
            page = pages.of_run(history, started.task, started.model, ended.step if is_current else None)
        files.write_text(started.run.path / REPORT, page)
        log.info("The report is %s/%s", started.run, REPORT)


def has_cpu_settings(config: ExperimentConfig) -> bool:
    """Whether most of the keys that the `gpu` recipe changes are still at their defaults."""
    if "gpu" not in recipes.recipes_of(config.experiment):
        return False
    default = loading.default_config(config.experiment)
    for_gpu = loading.build_config(config.experiment, loading.from_flag("--recipe", "recipe", "gpu"))
    # A run fills in the nulls that follow from its length, so those say nothing.
    telling = {key: old for key, (old, _) in keys.differences(default, for_gpu).items() if old is not None}
    changed = keys.differences(default, config)
    return 2 * len(telling.keys() - changed.keys()) > len(telling)


def point_to_gpu_recipe(config: ExperimentConfig) -> None:
    if tf.config.get_visible_devices("GPU") and has_cpu_settings(config):
        log.info("These settings are sized for a CPU. Add --recipe=gpu for ones that make use of the GPU.")


def _hint_at_start(event: callbacks.Event) -> None:
    """A run that has begun cannot change its recipe."""
    if isinstance(event, callbacks.Started) and event.step == 0:
        point_to_gpu_recipe(event.config)


@contextlib.contextmanager
def only_warning(what: str, warned: set[str] | None = None) -> Iterator[None]:
    """Turns a failure in the block into a warning, unless `what` is in `warned` already. The log has the traceback."""
    warned = set() if warned is None else warned
    try:
        yield
    except Exception as error:
        if what not in warned:
            warned.add(what)
            log.warning("%s could not be written (%s). Nothing else is affected.", what, repr(error)[:300])
            log.debug("The cause:", exc_info=True)


def _warn_on_error(what: str, listener: callbacks.Listener) -> callbacks.Listener:
    """A training is worth more than a record of it: `listener` may fail, and warns once."""
    warned: set[str] = set()

    def listen(event: callbacks.Event) -> None:
        with only_warning(what, warned):
            listener(event)

    return listen


def file_listeners(is_evaluator: bool = False) -> list[callbacks.Listener]:
    """Those that only write in the run's directory."""
    return [
        _warn_on_error("A TensorBoard event", TensorBoard(is_evaluator)),
        _warn_on_error("The report", ReportWriter(is_evaluator)),
    ]


def standard_listeners(config: ExperimentConfig, is_evaluator: bool = False) -> list[callbacks.Listener]:
    """For the chief, or for a `continuous_eval` beside it. They hear each event in this order."""
    listeners = [_warn_on_error("The progress", ConsoleProgress(is_evaluator)), *file_listeners(is_evaluator)]
    if not is_evaluator:
        listeners.append(_warn_on_error("The hint on recipes", _hint_at_start))
    if server := Server.of(config):
        listeners.append(_warn_on_error("The MLflow run", MlflowTracker(server, is_evaluator)))
    return listeners
