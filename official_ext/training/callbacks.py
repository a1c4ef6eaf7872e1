"""A run's events, and users' callbacks that hear and answer them. A launcher runs it, so it loads no TensorFlow."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from official_ext.common import files
from official_ext.common.errors import UserError
from official_ext.common.registry import Registry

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


Registered = TypeVar("Registered", bound=Callable[..., Any])

CALLBACKS: Registry[Callable[..., Any]] = Registry("callback")


@dataclasses.dataclass(frozen=True)
class Save:
    """Return it from a callback to have a checkpoint saved at this step."""


@dataclasses.dataclass(frozen=True)
class Stop:
    """Return it from a callback to have the run saved and ended at this step. The same command resumes it."""

    reason: str = ""


@dataclasses.dataclass(frozen=True)
class KeepState:
    """A registered callback's state, for the next checkpoint."""

    name: str
    state: Any


Request = Save | Stop | KeepState


class Callback:
    """Override the methods of the events that you need. Each may return `Save()`, `Stop(reason)` or None."""

    def on_started(self, event: Started) -> Save | Stop | None:
        return None

    def on_stepped(self, event: Stepped) -> Save | Stop | None:
        return None

    def on_summarised(self, event: Summarised) -> Save | Stop | None:
        return None

    def on_validated(self, event: Validated) -> Save | Stop | None:
        return None

    def on_saved(self, event: Saved) -> Save | Stop | None:
        return None

    def on_ended(self, event: Ended) -> None:
        return None

    def get_state(self) -> Any:
        """What each checkpoint keeps of a registered callback, in JSON's types. It is asked for after each event."""
        return None

    def set_state(self, state: Any) -> None:
        """Takes back what `get_state` gave, before `on_started` of a resumed run."""

    def __call__(self, event: Event) -> Any:
        return getattr(self, f"on_{type(event).__name__.lower()}")(event)


def register_callback(name: str) -> Callable[[Registered], Registered]:
    """A decorator that adds a callback to every run that this process trains from then on.

    It takes a function of the event, a `Callback`, or a class, which is built with no arguments for each run.
    """
    return CALLBACKS.register(name)


def unregister_callback(name: str) -> None:
    """Takes a callback out of later runs."""
    CALLBACKS.require(name, "unregister_callback")
    CALLBACKS.remove(name)


def ask(listeners: Iterable[Listener], event: Event) -> list[Request]:
    """Calls each listener, and returns their requests. Whatever else they return means nothing."""
    answers = [listener(event) for listener in listeners]
    flat = [each for answer in answers for each in (answer if isinstance(answer, list) else [answer])]
    return [each for each in flat if isinstance(each, Request)]


def _state_of(name: str, callback: Any) -> KeepState:
    try:
        state = json.dumps(files.plain(callback.get_state() if isinstance(callback, Callback) else None))
    except TypeError as error:
        raise UserError(f"The callback '{name}': get_state must return JSON's types ({error}).") from None
    return KeepState(name, json.loads(state))


class Dispatcher:
    """One run's registered callbacks and then `listeners`, as one listener.

    Args:
        in_launcher: Leaves out the callbacks that the chief's process has registered too, and so runs itself.
    """

    def __init__(self, listeners: Sequence[Listener], in_launcher: bool = False) -> None:
        self._listeners, self._in_launcher = listeners, in_launcher
        self._callbacks: dict[str, Listener] = {}

    def __call__(self, event: Event) -> list[Request]:
        if isinstance(event, Started):
            self._start(event)
        requests = ask([*self._callbacks.values(), *self._listeners], event)
        return [*requests, *(_state_of(*each) for each in self._callbacks.items())]

    def _start(self, event: Started) -> None:
        for name, entry in CALLBACKS.items():
            if self._in_launcher and name in event.chief_callbacks:
                continue
            callback = self._callbacks[name] = entry.part() if isinstance(entry.part, type) else entry.part
            if isinstance(callback, Callback) and event.callback_states.get(name) is not None:
                callback.set_state(event.callback_states[name])


def for_launcher(listeners: Sequence[Listener]) -> list[Listener]:
    """What a launcher must relay the chief's events to; nothing if no one here listens."""
    return [Dispatcher(listeners, in_launcher=True)] if listeners or CALLBACKS else []
