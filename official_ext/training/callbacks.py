"""Users' code that hears a run's events and may answer them. A launcher runs it too, so it loads no TensorFlow."""

import dataclasses
import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from official_ext.common import files
from official_ext.common.errors import UserError
from official_ext.common.registry import Registry
from official_ext.training import events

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

    def on_started(self, event: events.Started) -> Save | Stop | None:
        return None

    def on_stepped(self, event: events.Stepped) -> Save | Stop | None:
        return None

    def on_summarised(self, event: events.Summarised) -> Save | Stop | None:
        return None

    def on_validated(self, event: events.Validated) -> Save | Stop | None:
        return None

    def on_saved(self, event: events.Saved) -> Save | Stop | None:
        return None

    def on_ended(self, event: events.Ended) -> None:
        return None

    def get_state(self) -> Any:
        """What each checkpoint keeps of a registered callback, in JSON's types. It is asked for after each event."""
        return None

    def set_state(self, state: Any) -> None:
        """Takes back what `get_state` gave, before `on_started` of a resumed run."""

    def __call__(self, event: events.Event) -> Any:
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


def ask(listeners: Iterable[events.Listener], event: events.Event) -> list[Request]:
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

    def __init__(self, listeners: Sequence[events.Listener], in_launcher: bool = False) -> None:
        self._listeners, self._in_launcher = listeners, in_launcher
        self._callbacks: dict[str, events.Listener] = {}

    def __call__(self, event: events.Event) -> list[Request]:
        if isinstance(event, events.Started):
            self._start(event)
        requests = ask([*self._callbacks.values(), *self._listeners], event)
        return [*requests, *(_state_of(*each) for each in self._callbacks.items())]

    def _start(self, event: events.Started) -> None:
        for name, entry in CALLBACKS.items():
            if self._in_launcher and name in event.chief_callbacks:
                continue
            callback = self._callbacks[name] = entry.part() if isinstance(entry.part, type) else entry.part
            if isinstance(callback, Callback) and event.callback_states.get(name) is not None:
                callback.set_state(event.callback_states[name])


def for_launcher(listeners: Sequence[events.Listener]) -> list[events.Listener]:
    """What a launcher must relay the chief's events to; nothing if no one here listens."""
    return [Dispatcher(listeners, in_launcher=True)] if listeners or CALLBACKS else []
