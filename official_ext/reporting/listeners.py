"""The listeners that every run has."""

import contextlib
from collections.abc import Iterator

from official_ext.common.logs import log
from official_ext.config import ExperimentConfig
from official_ext.reporting import recipe_hint
from official_ext.reporting.console import ConsoleProgress
from official_ext.reporting.mlflow.server import Server
from official_ext.reporting.mlflow.tracking import MlflowTracker
from official_ext.reporting.report.writer import ReportWriter
from official_ext.reporting.tensorboard import TensorBoard
from official_ext.training import events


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


def _warn_on_error(what: str, listener: events.Listener) -> events.Listener:
    """A training is worth more than a record of it: `listener` may fail, and warns once."""
    warned: set[str] = set()

    def listen(event: events.Event) -> None:
        with only_warning(what, warned):
            listener(event)

    return listen


def file_listeners(is_evaluator: bool = False) -> list[events.Listener]:
    """Those that only write in the run's directory."""
    return [
        _warn_on_error("A TensorBoard event", TensorBoard(is_evaluator)),
        _warn_on_error("The report", ReportWriter(is_evaluator)),
    ]


def standard_listeners(config: ExperimentConfig, is_evaluator: bool = False) -> list[events.Listener]:
    """For the chief, or for a `continuous_eval` beside it. They hear each event in this order."""
    listeners = [_warn_on_error("The progress", ConsoleProgress(is_evaluator)), *file_listeners(is_evaluator)]
    if not is_evaluator:
        listeners.append(_warn_on_error("The hint on recipes", recipe_hint.listener))
    if server := Server.of(config):
        listeners.append(_warn_on_error("The MLflow run", MlflowTracker(server, is_evaluator)))
    return listeners
