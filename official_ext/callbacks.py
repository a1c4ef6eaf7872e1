"""Events of a run, and callbacks that hear them and can ask it to save or to stop."""

from official_ext.training.callbacks import (
    Callback,
    Ended,
    Event,
    Listener,
    Save,
    Saved,
    Started,
    Stepped,
    Stop,
    Summarised,
    Validated,
    register_callback,
    unregister_callback,
)
from official_ext.training.evaluator import Evaluation
from official_ext.training.run_directory import RunDirectory

__all__ = [
    "Callback",
    "Ended",
    "Evaluation",
    "Event",
    "Listener",
    "RunDirectory",
    "Save",
    "Saved",
    "Started",
    "Stepped",
    "Stop",
    "Summarised",
    "Validated",
    "register_callback",
    "unregister_callback",
]
