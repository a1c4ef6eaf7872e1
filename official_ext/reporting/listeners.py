"""The listeners that every run has."""

from official_ext.config import ExperimentConfig
from official_ext.reporting.console import ConsoleProgress
from official_ext.reporting.tensorboard import TensorBoard
from official_ext.training import events


def standard_listeners(config: ExperimentConfig) -> list[events.Listener]:
    """For the chief. They hear each event in this order."""
    return [ConsoleProgress(), TensorBoard()]
